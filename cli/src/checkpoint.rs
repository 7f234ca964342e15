//! `ottava checkpoint`, which verifies, lists and reshards a checkpoint, and what commands that write one share.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, Subcommand};
use ottava::checkpoint::{Checkpoint, Kept, LockedFolder, Stored};
use ottava::comm::Settings;
use ottava::prelude::Mesh;
use serde_json::{Map, json};

use crate::flags::byte_size;
use crate::output::{log, print, printable};
use crate::runtime::Runtime;

#[derive(Subcommand)]
pub enum CheckpointCommand {
    /// Verifies a checkpoint's checksums, and lists its tensors
    Inspect {
        /// A checkpoint's folder, or safetensors weights
        path: PathBuf,
    },
    /// Writes the same tensors again, in files of another size that the ranks share
    Reshard {
        /// A checkpoint's folder, or safetensors weights
        path: PathBuf,
        /// The folder to write. Another checkpoint that is there is kept in a subfolder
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
        if let Self::Reshard { file_size, .. } = self {
            runtime.check_settings(&Settings::default().with("--max-file-size", file_size.max_bytes()))?;
        }
        // Opening a checkpoint verifies its checksums.
        let mut by_rank = runtime.run_on_mesh(&runtime.device, runtime.tp_size, |mesh, _| match self {
            Self::Inspect { path } => Ok(Stored::open(path, mesh)?),
            Self::Reshard { path, out, file_size } => reshard(path, out, file_size.max_bytes(), mesh),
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

/// Returns the new checkpoint.
fn reshard(path: &Path, out: &Path, max_file_bytes: u64, mesh: &Mesh) -> Result<Stored> {
    if is_same_folder_on_any_rank(path, out, mesh)? {
        // The lock comes first, or this could put an old checkpoint in the place of one that was saved meanwhile.
        let mut folder = lock_folder(out, mesh)?;
        Stored::open(path, mesh)?.rewrite_in(&mut folder, max_file_bytes)?;
        return Ok(Stored::open(out, mesh)?);
    }
    let stored = Stored::open(path, mesh)?;
    let mut folder = lock_folder(out, mesh)?;
    keep_and_warn(&mut folder, mesh, "that would be replaced")?;
    stored.rewrite_in(&mut folder, max_file_bytes)?;
    Ok(Stored::open(out, mesh)?)
}

/// Locks a folder to save in, and warns if its file system has no locks.
pub fn lock_folder(path: &Path, mesh: &Mesh) -> Result<LockedFolder> {
    let folder = LockedFolder::open(path, mesh)?;
    if !folder.is_exclusive() {
        log(format_args!("warning: {} cannot be locked, so make sure that no other run saves there", path.display()));
    }
    Ok(folder)
}

/// Keeps any checkpoint in `folder` from being replaced, and says where. `reason` follows the words "a checkpoint".
pub fn keep_and_warn(folder: &mut LockedFolder, mesh: &Mesh, reason: &str) -> Result<Option<Kept>> {
    let kept = folder.keep()?;
    if let Some(Kept { path, steps, .. }) = &kept
        && mesh.rank() == 0
    {
        let of_step = steps.map(|steps| format!(" of step {steps}")).unwrap_or_default();
        let folder = folder.path().display();
        log(format_args!("warning: {folder} holds a checkpoint{of_step} {reason}. It is kept in {}", path.display()));
    }
    Ok(kept)
}

/// Whether both paths lead to one folder that exists. All ranks must call it, and get the same answer.
pub fn is_same_folder_on_any_rank(first: &Path, second: &Path, mesh: &Mesh) -> Result<bool> {
    let is_same = matches!((first.canonicalize(), second.canonicalize()), (Ok(first), Ok(second)) if first == second);
    let answers = mesh.exchange("whether two folders are one", &[is_same.into()])?;
    Ok(answers.concat().contains(&true.into()))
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
