//! A new checkpoint beside the old one, which it replaces in one step or not at all.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::manifest::{self, Manifest};
use crate::error::{Result, ensure, error};
use crate::files::failed;

const DATA: &str = "ottava-data-";

/// Dropping it removes every folder of data but the one that the manifest names.
pub struct Draft {
    root: PathBuf,
    /// The new folder's name.
    pub data: String,
    kept: Option<String>,
    lock: Option<File>,
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn generation(name: &str) -> Option<u64> {
    name.strip_prefix(DATA)?.parse().ok()
}

/// Makes a folder's entries durable. Windows cannot open one, and does not need to.
fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

impl Draft {
    pub fn new(root: &Path) -> Result<Self> {
        ensure!(!root.as_os_str().is_empty(), File, "Checkpoint", "the folder's name is empty");
        fs::create_dir_all(root).map_err(|cause| error!(File, root.display(), "cannot make this folder: {cause}"))?;
        // Some network file systems have no locks, and are used without.
        let lock = File::open(root).ok();
        let is_taken = lock.as_ref().is_some_and(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock)));
        ensure!(!is_taken, File, root.display(), "another run is saving there");
        let names = names_in(root).map_err(failed(root))?;
        let kept = names.iter().any(|name| name == manifest::FILE).then(|| Manifest::read(root)).transpose();
        let kept = kept.map_err(|cause| error!(File, root.display(), "what is there will not be replaced: {cause}"))?;
        let data =
            format!("{DATA}{}", names.iter().filter_map(|name| generation(name)).max().unwrap_or(0).wrapping_add(1));
        let draft = Self { root: root.to_owned(), data, kept: kept.map(|old| old.data), lock };
        draft.sweep();
        fs::create_dir(root.join(&draft.data)).map(|()| draft).map_err(failed(root))
    }

    /// The files must be durable already.
    pub fn commit(mut self, manifest: &Manifest) -> Result<()> {
        let data = self.root.join(&self.data);
        let text = manifest.text()?;
        let stage = || {
            let mut file = File::create(data.join(manifest::FILE))?;
            file.write_all(text.as_bytes())?;
            file.sync_all().and_then(|()| sync_folder(&data)).and_then(|()| sync_folder(&self.root))?;
            fs::rename(data.join(manifest::FILE), self.root.join(manifest::FILE))
        };
        stage().map_err(failed(&self.root))?;
        // Until the new manifest is durable, a power cut could bring back the old, so both sets of data stay.
        let root = std::mem::take(&mut self.root);
        sync_folder(&root).map_err(failed(&root))?;
        // The folder itself may be new. Its parent may not be ours to read.
        let _ = sync_folder(&root.join(".."));
        (self.root, self.kept) = (root, Some(self.data.clone()));
        Ok(())
    }

    /// What cannot be removed now goes with the next save.
    fn sweep(&self) {
        for name in names_in(&self.root).unwrap_or_default() {
            if generation(&name).is_some() && Some(&name) != self.kept.as_ref() {
                let _ = fs::remove_dir_all(self.root.join(name));
            }
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.sweep();
        // Closing is not enough: a child process that is just starting holds a copy.
        self.lock.iter().for_each(|lock| drop(lock.unlock()));
    }
}
