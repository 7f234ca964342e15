//! Replacing a checkpoint atomically.
//!
//! A checkpoint's folder holds a manifest and one data folder, `ottava-data-N`, which the manifest names. A save fills
//! a new data folder beside the old one, and then renames its manifest over the old one. Whenever it stops, the
//! manifest names a complete set of files.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::NAME;
use super::manifest::{self, Manifest};
use crate::error::{Result, ensure, error};
use crate::files::file_error;

/// A data folder's name is this and its generation, which rises with each save.
const DATA_FOLDER_PREFIX: &str = "ottava-data-";

/// A save in progress. Dropping it removes every data folder but the one that the manifest names.
pub struct StagedSave {
    root: PathBuf,
    /// The name of the data folder that this save fills.
    pub data_folder: String,
    /// The name of the data folder that the manifest on disk refers to, if there is a manifest.
    committed_folder: Option<String>,
    /// False while it is unknown which manifest would survive a power cut.
    may_remove_folders: bool,
    /// The root folder, locked so that two runs cannot save there at once.
    lock: Option<File>,
}

impl StagedSave {
    /// Locks `root`, which it makes if need be, and makes an empty data folder in it.
    pub fn begin(root: &Path) -> Result<Self> {
        ensure!(!root.as_os_str().is_empty(), File, NAME, "the folder's name is empty");
        fs::create_dir_all(root).map_err(|cause| error!(File, root.display(), "cannot make this folder: {cause}"))?;

        // Some network file systems have no locks, and are used without.
        let lock = File::open(root).ok();
        let is_taken = lock.as_ref().is_some_and(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock)));
        ensure!(!is_taken, File, root.display(), "another run is saving there");

        let names = entry_names(root).map_err(file_error(root))?;
        let committed_folder = if names.iter().any(|name| name == manifest::FILE) {
            let old_manifest = Manifest::read(root)
                .map_err(|cause| error!(File, root.display(), "what is there will not be replaced: {cause}"))?;
            Some(old_manifest.data_folder)
        } else {
            None
        };
        let last_generation = names.iter().filter_map(|name| generation(name)).max().unwrap_or(0);
        let data_folder = format!("{DATA_FOLDER_PREFIX}{}", last_generation.wrapping_add(1));

        let save = Self { root: root.to_owned(), data_folder, committed_folder, may_remove_folders: true, lock };
        save.remove_unused_folders();
        fs::create_dir(root.join(&save.data_folder)).map_err(file_error(root))?;
        Ok(save)
    }

    /// Makes `manifest` the checkpoint's. The files that it lists must be durable already.
    pub fn commit(mut self, manifest: &Manifest) -> Result<()> {
        self.replace_manifest(&manifest.text()?).map_err(file_error(&self.root))?;

        // Until the new manifest is durable, a power cut could bring back the old, so both data folders stay.
        self.may_remove_folders = false;
        sync_folder(&self.root).map_err(file_error(&self.root))?;
        // The root itself may be new, but its parent may not be ours to read.
        let _ = sync_folder(&self.root.join(".."));

        self.committed_folder = Some(self.data_folder.clone());
        self.may_remove_folders = true;
        Ok(())
    }

    /// Writes the manifest durably inside the new data folder, and then renames it over the old one.
    fn replace_manifest(&self, text: &str) -> io::Result<()> {
        let data_path = self.root.join(&self.data_folder);
        let staged_path = data_path.join(manifest::FILE);
        let mut file = File::create(&staged_path)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        sync_folder(&data_path)?;
        sync_folder(&self.root)?;
        fs::rename(staged_path, self.root.join(manifest::FILE))
    }

    /// Errors are ignored, since the next save removes whatever is left.
    fn remove_unused_folders(&self) {
        for name in entry_names(&self.root).unwrap_or_default() {
            let is_data_folder = generation(&name).is_some();
            if is_data_folder && Some(&name) != self.committed_folder.as_ref() {
                let _ = fs::remove_dir_all(self.root.join(name));
            }
        }
    }
}

impl Drop for StagedSave {
    fn drop(&mut self) {
        if self.may_remove_folders {
            self.remove_unused_folders();
        }
        // Closing is not enough: a child process that is just starting holds a copy of the descriptor.
        if let Some(lock) = &self.lock {
            let _ = lock.unlock();
        }
    }
}

fn entry_names(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// The number in a data folder's name, or `None` for any other name.
fn generation(name: &str) -> Option<u64> {
    name.strip_prefix(DATA_FOLDER_PREFIX)?.parse().ok()
}

/// Makes a folder's entries durable. Windows cannot open a folder, and does not need to.
fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}
