//! Reads JSON and safetensors files, and writes folders atomically.

pub mod json;
mod json_limit;
mod json_text;
pub mod tensors;

use std::fmt::Display;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, ensure, error};
use crate::sync::unique_id;
pub use json::write_json;
pub use json_limit::JsonLimit;

/// Returns a function for `map_err` that turns any cause into a file error about `path`.
pub fn file_error<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |cause| error!(File, path.display(), "{cause}")
}

/// The size in bytes of a regular file. A pipe or a device is refused, since reading one might never end.
pub fn regular_file_size(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path).map_err(file_error(path))?;
    ensure!(metadata.is_file(), File, path.display(), "it is not a file");
    Ok(metadata.len())
}

/// A hidden folder next to a target path. [`Self::commit`] renames it to the target, and dropping it removes it.
pub struct StagingFolder {
    /// Where to write the files.
    pub folder: PathBuf,
    target: PathBuf,
}

impl StagingFolder {
    /// Creates the hidden folder. `target` must be absent, or an empty folder.
    pub fn new(target: &Path) -> Result<Self> {
        let target = std::path::absolute(target).map_err(file_error(target))?;
        let target = target.canonicalize().unwrap_or(target);
        let is_free = !target.exists() || fs::read_dir(&target).is_ok_and(|mut entries| entries.next().is_none());
        ensure!(is_free, File, target.display(), "it exists and is no empty folder; choose a new one");
        if let Some(parent) = target.parent() {
            fs::create_dir_all(parent).map_err(file_error(&target))?;
        }

        // Process ids repeat in containers, so another run, killed or still alive, may already have taken a name.
        loop {
            let folder = target.with_file_name(format!(".ottava-{}-{}", std::process::id(), unique_id()));
            match fs::create_dir(&folder) {
                Ok(()) => return Ok(Self { folder, target }),
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(file_error(&target)(cause)),
            }
        }
    }

    /// Flushes the files to the disk, and then gives the folder the name of the target.
    pub fn commit(self) -> Result<()> {
        let commit = || {
            for entry in fs::read_dir(&self.folder)? {
                File::options().write(true).open(entry?.path())?.sync_all()?;
            }
            if self.target.exists() {
                fs::remove_dir(&self.target)?;
            }
            fs::rename(&self.folder, &self.target)
        };
        commit().map_err(file_error(&self.target))
    }
}

impl Drop for StagingFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
