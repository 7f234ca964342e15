//! Reading JSON files, and writing folders whole or not at all.

pub mod tensors;

use std::fmt::Display;
use std::fs::{self, File};
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Error, Result, ensure, error};
use crate::sync::unique_id;

pub const MAX_JSON_BYTES: u64 = 64 << 20;

pub fn failed<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |cause| error!(File, path.display(), "{cause}")
}

/// The size of a plain file. A pipe or a device would never end.
pub fn size_of_file(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path).map_err(failed(path))?;
    ensure!(metadata.is_file(), File, path.display(), "it is not a file");
    Ok(metadata.len())
}

pub fn parse_object(name: impl Display, text: &str) -> Result<Map<String, Value>> {
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| error!(File, name, "it is damaged, or no JSON object: {cause}"))
}

pub fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let limit = MAX_JSON_BYTES >> 20;
    ensure!(size_of_file(path)? <= MAX_JSON_BYTES, File, path.display(), "it is larger than the limit of {limit} MiB");
    let bytes = fs::read(path).map_err(failed(path))?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, File, path.display(), "it is not valid {}; save it as UTF-8", encoding.name());
    parse_object(path.display(), &text)
}

pub fn write_json(path: &Path, value: impl Into<Value>) -> Result<()> {
    fs::write(path, format!("{:#}\n", value.into())).map_err(failed(path))
}

/// A hidden folder that becomes its target in one step, or else is removed.
pub struct Staging {
    pub folder: std::path::PathBuf,
    target: std::path::PathBuf,
}

impl Staging {
    pub fn new(target: &Path) -> Result<Self> {
        let target = std::path::absolute(target).map_err(failed(target))?;
        let target = target.canonicalize().unwrap_or(target);
        let is_free = !target.exists() || fs::read_dir(&target).is_ok_and(|mut entries| entries.next().is_none());
        ensure!(is_free, File, target.display(), "it exists and is no empty folder; choose a new one");
        let folder = target.with_file_name(format!(".ottava-{}-{}", std::process::id(), unique_id()));
        fs::create_dir_all(&folder).map_err(failed(&target))?;
        Ok(Self { folder, target })
    }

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
        commit().map_err(failed(&self.target))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
