//! `ottava checkpoint`: verifies, lists and reshards a checkpoint.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use ottava::checkpoint::{Checkpoint, Stored};
use serde_json::{Map, json};

use crate::flags::byte_size;
use crate::output::{print, printable};
use crate::runtime::Runtime;

#[derive(Subcommand)]
pub enum CheckpointCommand {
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
        file_size: FileSizeFlag,
    },
}

#[derive(Args)]
pub struct FileSizeFlag {
    /// The size that no file of a checkpoint's tensors exceeds, such as 500MB [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = byte_size)]
    pub max_file_size: Option<u64>,
}

impl FileSizeFlag {
    pub fn max_bytes(&self) -> u64 {
        self.max_file_size.unwrap_or(Checkpoint::DEFAULT_FILE_BYTES)
    }
}

impl CheckpointCommand {
    pub fn run(&self, runtime: &Runtime) -> Result<()> {
        // Opening a checkpoint verifies its checksums.
        let mut by_rank = runtime.run_on_mesh(&runtime.device, runtime.tp_size, |mesh, _| match self {
            Self::Inspect { path } => Ok(Stored::open(path, mesh)?),
            Self::Reshard { path, out, file_size } => {
                Stored::open(path, mesh)?.rewrite(out, mesh, file_size.max_bytes())?;
                Ok(Stored::open(out, mesh)?)
            }
        })?;
        let stored = by_rank.swap_remove(0);

        if runtime.wants_json {
            return print_json(&stored);
        }
        if let Self::Inspect { .. } = self {
            print_tensors(&stored)?;
        }
        print(summary(&stored)?)
    }
}

fn total_bytes(stored: &Stored) -> usize {
    stored.tensors().values().map(|tensor| tensor.bytes).sum()
}

fn print_tensors(stored: &Stored) -> Result<()> {
    for (name, tensor) in stored.tensors() {
        let dtype = tensor.dtype.map_or("other".to_owned(), |dtype| dtype.to_string());
        print(format_args!("{:<80} {dtype:<9} {:?}", printable(name), tensor.shape))?;
    }
    Ok(())
}

fn summary(stored: &Stored) -> Result<String> {
    let contents = format!("{} tensors of {} bytes", stored.tensors().len(), total_bytes(stored));
    let Some(version) = stored.version() else { return Ok(format!("Plain weights without checksums: {contents}")) };
    let ranks = stored.ranks();
    let files = stored.files().count();
    let after_steps = stored.steps()?.map(|steps| format!(" after {steps} steps")).unwrap_or_default();
    Ok(format!(
        "Version {version}, saved on {ranks} rank(s){after_steps}: {contents} in {files} file(s). All checksums hold."
    ))
}

fn print_json(stored: &Stored) -> Result<()> {
    let files: Map<_, _> = stored.files().map(|(name, bytes)| (name.to_owned(), json!(bytes))).collect();
    let mut tensors = Map::new();
    for (name, tensor) in stored.tensors() {
        let dtype = tensor.dtype.map(|dtype| dtype.to_string());
        tensors.insert(name.clone(), json!({ "dtype": dtype, "shape": tensor.shape }));
    }
    print(json!({
        "version": stored.version(),
        "ranks": stored.ranks(),
        "steps": stored.steps()?,
        "bytes": total_bytes(stored),
        "files": files,
        "tensors": tensors,
    }))
}
