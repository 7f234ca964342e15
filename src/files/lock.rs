//! The lock that lets one process at a time write to a folder. The system releases it if that is killed.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::file_error;
use crate::error::{Result, ensure, error};

/// The lock is on a file, since NFS shares only those among machines and Windows cannot open a folder.
const LOCK_FILE: &str = "ottava.lock";
/// On a file system whose inode numbers are not stable, no attempt would ever seem to succeed.
const MAX_ATTEMPTS: usize = 100;

/// Dropping it releases the lock, and removes its file.
pub struct FolderLock {
    path: PathBuf,
    file: File,
    /// False on a file system without locks, which is used without one.
    pub is_exclusive: bool,
}

impl FolderLock {
    /// Locks `folder`, which it makes if need be. It fails at once if the lock is taken.
    pub fn acquire(folder: &Path) -> Result<Self> {
        ensure!(!folder.as_os_str().is_empty(), File, "a folder to save in", "its name is empty");
        let name = folder.display();
        fs::create_dir_all(folder).map_err(|cause| error!(File, name, "cannot make this folder: {cause}"))?;

        // The last holder may remove the file just after it is opened here, and a lock on it then keeps no one out.
        for _ in 1..MAX_ATTEMPTS {
            let lock = Self::lock_file(folder)?;
            if lock.is_in_place() {
                return Ok(lock);
            }
        }
        Self::lock_file(folder)
    }

    fn lock_file(folder: &Path) -> Result<Self> {
        let path = folder.join(LOCK_FILE);
        let file = File::options().write(true).create(true).truncate(false).open(&path).map_err(file_error(&path))?;
        let is_exclusive = match file.try_lock() {
            Ok(()) => true,
            Err(TryLockError::Error(_)) => false,
            Err(TryLockError::WouldBlock) => {
                return Err(error!(
                    File,
                    folder.display(),
                    "another run is saving there, and has locked it; use another folder"
                ));
            }
        };
        Ok(Self { path, file, is_exclusive })
    }

    /// Whether the locked file is still the one in the folder.
    #[cfg(unix)]
    pub fn is_in_place(&self) -> bool {
        use std::os::unix::fs::MetadataExt;
        match (self.file.metadata(), fs::metadata(&self.path)) {
            (Ok(locked), Ok(current)) => locked.ino() == current.ino(),
            _ => false,
        }
    }

    /// Files have no portable identity here, so the lock's file is never removed.
    #[cfg(not(unix))]
    pub fn is_in_place(&self) -> bool {
        self.path.exists()
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        if cfg!(unix) && self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
        // Closing is not enough: a child process that is just starting holds a copy of the descriptor.
        let _ = self.file.unlock();
    }
}
