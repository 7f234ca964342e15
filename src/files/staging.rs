//! Writing a folder so that it never looks complete before it is.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::{FolderLock, file_error};
use crate::error::{Error, Result, ensure, error};

/// The name of a staging folder inside its target, and the end of the name of one beside its target.
const STAGING_NAME: &str = "ottava-incomplete";
/// A file system's root has this folder even when it is empty.
const LOST_AND_FOUND: &str = "lost+found";
const CONTENT_FOLDER: &str = "content";

/// A folder in which files are collected until [`Self::commit`] moves them to the target. Dropping it removes it.
///
/// If the target exists, this lies inside it, because the target may be a mount point or someone's working directory
/// and so must not be replaced. Otherwise it lies beside the target. If a killed process has left one behind, the next
/// writer of that target takes it over.
pub struct StagingFolder {
    folder: PathBuf,
    target: PathBuf,
    _lock: FolderLock,
}

impl StagingFolder {
    /// Creates the staging folder. `target` must be absent, or an empty folder.
    pub fn new(target: &Path) -> Result<Self> {
        let target = std::path::absolute(target).map_err(file_error(target))?;
        check_is_free(&target)?;
        let folder = if target.exists() {
            target.join(STAGING_NAME)
        } else {
            let mut name = OsString::from(target.file_name().unwrap_or_default());
            name.push(format!(".{STAGING_NAME}"));
            target.with_file_name(name)
        };

        let lock = FolderLock::acquire(&folder).inspect_err(|_| {
            // This removes only an empty folder, so never that of another run.
            let _ = fs::remove_dir(&folder);
        })?;
        let staging = Self { folder, target, _lock: lock };
        check_is_free(&staging.target)?;
        let content = staging.content();
        if content.exists() {
            fs::remove_dir_all(&content).map_err(file_error(&content))?;
        }
        fs::create_dir(&content).map_err(|cause| staging.write_error(&cause))?;
        Ok(staging)
    }

    /// Lets `write` create the file `name` at the path that it is given, and flushes that file to the disk.
    pub fn write(&self, name: impl AsRef<Path>, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let path = self.content().join(name);
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent).map_err(|cause| self.write_error(&cause))?;
        }
        // The user knows the target, and not the staging folder.
        write(&path).map_err(|error| match error {
            Error::File(cause) => self.write_error(&cause.message),
            other => other,
        })?;
        let flushed = File::options().write(true).open(&path).and_then(|file| file.sync_all());
        flushed.map_err(|cause| self.write_error(&cause))
    }

    /// Renames a file that has been written.
    pub fn rename(&self, name: &str, new_name: &str) -> Result<()> {
        let content = self.content();
        fs::rename(content.join(name), content.join(new_name)).map_err(|cause| self.write_error(&cause))
    }

    /// Moves the files to the target. The file `last_name`, by which readers recognise the folder, arrives last.
    pub fn commit(self, last_name: &str) -> Result<()> {
        check_is_free(&self.target)?;
        let moved = if self.target.exists() {
            self.move_each_file(last_name)
        } else {
            fs::rename(self.content(), &self.target)
        };
        moved.map_err(|cause| self.write_error(&cause))
    }

    /// Moves either all files into the target, or none.
    fn move_each_file(&self, last_name: &str) -> io::Result<()> {
        let content = self.content();
        let mut names = fs::read_dir(&content)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        names.sort_by_key(|name| name == last_name);
        for (index, name) in names.iter().enumerate() {
            if let Err(cause) = fs::rename(content.join(name), self.target.join(name)) {
                for moved in &names[..index] {
                    let _ = fs::rename(self.target.join(moved), content.join(moved));
                }
                return Err(cause);
            }
        }
        Ok(())
    }

    fn content(&self) -> PathBuf {
        self.folder.join(CONTENT_FOLDER)
    }

    fn write_error(&self, cause: &dyn std::fmt::Display) -> Error {
        error!(File, self.target.display(), "it cannot be written: {cause}")
    }
}

fn check_is_free(target: &Path) -> Result<()> {
    let is_no_content = |name: &OsStr| name == STAGING_NAME || name == LOST_AND_FOUND;
    let is_empty = |entries: fs::ReadDir| entries.flatten().all(|entry| is_no_content(&entry.file_name()));
    let is_free = !target.exists() || fs::read_dir(target).is_ok_and(is_empty);
    ensure!(is_free, File, target.display(), "it exists and is no empty folder; choose a new one");
    Ok(())
}

impl Drop for StagingFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
