//! Replacing a checkpoint atomically.
//!
//! A checkpoint's folder holds a manifest and one data folder, `ottava-data-N`, which the manifest names. A save fills
//! a new data folder beside the old one, and then renames its manifest over the old one. Whenever it stops, the
//! manifest names a complete set of files.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::manifest::{self, Manifest};
use crate::error::{Result, ensure, error};
use crate::files::file_error;

/// A data folder's name is this and its generation, which rises with each save.
const DATA_FOLDER_PREFIX: &str = "ottava-data-";

/// Where a save puts its files.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StagingAddress {
    /// The name of the data folder that the save fills.
    pub data_folder: String,
    /// Random text in the place of that folder's manifest, which tells it from one of the same name elsewhere.
    marker: String,
}

impl StagingAddress {
    /// Fails unless `root` is the folder in which the save began.
    pub fn check_is_in(&self, root: &Path) -> Result<()> {
        let marker = fs::read_to_string(root.join(&self.data_folder).join(manifest::FILE));
        let is_same_folder = marker.is_ok_and(|marker| marker == self.marker);
        ensure!(
            is_same_folder,
            File,
            root.display(),
            "it differs from rank 0's folder; all ranks must see the same one"
        );
        Ok(())
    }
}

/// A save in progress. Dropping it removes every data folder but the one that the manifest names.
pub struct StagedSave {
    root: PathBuf,
    pub address: StagingAddress,
    /// The name of the data folder that the manifest on disk refers to, if there is a manifest.
    committed_folder: Option<String>,
    /// False while it is unknown which manifest would survive a power cut.
    may_remove_folders: bool,
}

impl StagedSave {
    /// Makes a new data folder in `root`, whose lock the caller must hold until this is dropped.
    pub fn begin(root: &Path) -> Result<Self> {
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
        let address = StagingAddress { data_folder, marker: RandomState::new().hash_one(root).to_string() };

        let save = Self { root: root.to_owned(), address, committed_folder, may_remove_folders: true };
        save.remove_unused_folders();
        fs::create_dir(save.data_path()).map_err(file_error(root))?;
        fs::write(save.data_path().join(manifest::FILE), &save.address.marker).map_err(file_error(root))?;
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

        self.committed_folder = Some(self.address.data_folder.clone());
        self.may_remove_folders = true;
        Ok(())
    }

    /// Fills the new data folder with a copy of the checkpoint that `manifest` describes, and renames it to `target`.
    pub fn commit_as_copy(self, manifest: &Manifest, target: &Path) -> Result<()> {
        let text = manifest.text()?;
        let copy = || {
            let original_files = self.root.join(&manifest.data_folder);
            let copied_files = self.data_path().join(&manifest.data_folder);
            fs::create_dir(&copied_files)?;
            for name in manifest.files.keys() {
                match link_or_copy(&original_files.join(name), &copied_files.join(name)) {
                    // What a damaged checkpoint lacks, its copy lacks too.
                    Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                    result => result?,
                }
            }
            sync_folder(&copied_files)?;
            self.stage_manifest(&text)?;
            fs::rename(self.data_path(), target)?;
            sync_folder(&self.root)
        };
        copy().map_err(file_error(target))
    }

    fn data_path(&self) -> PathBuf {
        self.root.join(&self.address.data_folder)
    }

    /// Writes the manifest durably inside the new data folder, and returns its path.
    fn stage_manifest(&self, text: &str) -> io::Result<PathBuf> {
        let staged_path = self.data_path().join(manifest::FILE);
        let mut file = File::create(&staged_path)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        sync_folder(&self.data_path())?;
        Ok(staged_path)
    }

    fn replace_manifest(&self, text: &str) -> io::Result<()> {
        let staged_path = self.stage_manifest(text)?;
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
    }
}

/// A checkpoint's files are never written again, so a hard link is as good as a copy.
fn link_or_copy(original: &Path, copy: &Path) -> io::Result<()> {
    fs::hard_link(original, copy).or_else(|_| {
        fs::copy(original, copy)?;
        File::options().write(true).open(copy)?.sync_all()
    })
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
