//! `ottava checkpoint`: checking and rewriting what a run has saved.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use ottava::checkpoint::{Checkpoint, Stored};
use serde_json::{Map, json};

use crate::flags::byte_size;
use crate::output::{print, printable};
use crate::ranks::Shared;

#[derive(Subcommand)]
pub enum Command {
    /// Verifies a checkpoint's checksums, and lists its tensors
    Inspect {
        /// A checkpoint's folder, or safetensors weights
        path: PathBuf,
    },
    /// Writes the same tensors again, in files of another size that --ranks share
    Reshard {
        /// A checkpoint's folder, or safetensors weights
        path: PathBuf,
        /// The folder to write. A checkpoint there is replaced
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        #[command(flatten)]
        files: FileSize,
    },
}

#[derive(Args)]
pub struct FileSize {
    /// The size that no file of a checkpoint's tensors exceeds, such as 500MB [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = byte_size)]
    pub max_file_size: Option<u64>,
}

impl FileSize {
    pub fn bytes(&self) -> u64 {
        self.max_file_size.unwrap_or(Checkpoint::DEFAULT_FILE_BYTES)
    }
}

impl Command {
    pub fn run(&self, shared: &Shared) -> Result<()> {
        let mut by_rank = shared.on_mesh(&shared.device, shared.ranks, |mesh, _| match self {
            Self::Inspect { path } => Ok(Stored::open(path, mesh)?),
            Self::Reshard { path, out, files } => {
                Stored::open(path, mesh)?.rewrite(out, mesh, files.bytes())?;
                Ok(Stored::open(out, mesh)?)
            }
        })?;
        let stored = by_rank.swap_remove(0);
        if shared.json {
            return print_json(&stored);
        }
        for (name, tensor) in stored.tensors().iter().filter(|_| matches!(self, Self::Inspect { .. })) {
            let dtype = tensor.dtype.map_or("other".to_owned(), |dtype| dtype.to_string());
            print(format_args!("{:<80} {dtype:<9} {:?}", printable(name), tensor.shape))?;
        }
        print(summary(&stored)?)
    }
}

fn bytes(stored: &Stored) -> usize {
    stored.tensors().values().map(|tensor| tensor.bytes).sum()
}

fn summary(stored: &Stored) -> Result<String> {
    let contents = format!("{} tensors of {} bytes", stored.tensors().len(), bytes(stored));
    let Some(version) = stored.version() else { return Ok(format!("Plain weights without checksums: {contents}")) };
    let files = stored.files().count();
    let steps = stored.steps()?.map(|steps| format!(" after {steps} steps"));
    Ok(format!(
        "Version {version}, saved on {} rank(s){}: {contents} in {files} file(s). All checksums hold.",
        stored.ranks(),
        steps.unwrap_or_default()
    ))
}

fn print_json(stored: &Stored) -> Result<()> {
    let tensors = stored.tensors().iter().map(|(name, tensor)| {
        (name.clone(), json!({ "dtype": tensor.dtype.map(|dtype| dtype.to_string()), "shape": tensor.shape }))
    });
    print(json!({
        "version": stored.version(),
        "ranks": stored.ranks(),
        "steps": stored.steps()?,
        "bytes": bytes(stored),
        "files": stored.files().map(|(name, bytes)| (name.to_owned(), json!(bytes))).collect::<Map<_, _>>(),
        "tensors": tensors.collect::<Map<_, _>>(),
    }))
}
