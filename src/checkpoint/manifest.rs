//! The file that lists a checkpoint's files and tensors. Replacing it is what makes a save happen.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::error::{Result, ensure, error};
use crate::files::json::{Limit, read_object, typed};
use crate::files::{failed, size_of_file};

pub const FILE: &str = "manifest.json";
pub const VERSION: u64 = 1;
const FORMAT: &str = "ottava checkpoint";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    /// The folder beside it that holds the files.
    pub data: String,
    /// How many saved it.
    pub ranks: usize,
    pub files: BTreeMap<String, Fingerprint>,
    pub tensors: BTreeMap<String, Listed>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fingerprint {
    pub bytes: u64,
    pub crc32: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listed {
    pub dtype: String,
    pub shape: Vec<usize>,
    /// Where each of its pieces is.
    pub files: Vec<String>,
}

impl Fingerprint {
    pub fn of(path: &Path) -> Result<Self> {
        let mut file = File::open(path).map_err(failed(path))?;
        let mut buffer = vec![0; 1 << 18];
        let mut hasher = crc32fast::Hasher::new();
        let mut bytes = 0;
        while let count @ 1.. = file.read(&mut buffer).map_err(failed(path))? {
            hasher.update(&buffer[..count]);
            bytes += count as u64;
        }
        Ok(Self { bytes, crc32: hasher.finalize() })
    }

    pub fn check(self, path: &Path) -> Result<()> {
        let found = size_of_file(path)?;
        let bytes = self.bytes;
        ensure!(found >= bytes, File, path.display(), "it is cut short (truncated), at {found} of {bytes} bytes");
        ensure!(
            found == bytes && Self::of(path)? == self,
            File,
            path.display(),
            "it is damaged (corrupt): its checksum differs"
        );
        Ok(())
    }
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let mut fields = read_object(&path, Limit::LISTING)?;
        let name = path.display();
        let [format, version, crc32] = ["format", "version", "crc32"].map(|key| fields.remove(key).unwrap_or_default());
        ensure!(format == FORMAT, File, name, "it is damaged, or not that of an {FORMAT}");
        let is_newer = version.as_u64().is_some_and(|version| version > VERSION);
        ensure!(
            !is_newer,
            File,
            name,
            "its version is {version}, which is newer than the {VERSION} that this release reads; upgrade ottava"
        );
        ensure!(version == VERSION, File, name, "it is damaged: its version is {version}");
        let manifest: Self = typed(&fields).map_err(|cause| error!(File, name, "it is damaged: {cause}"))?;
        ensure!(crc32 == manifest.crc32(), File, name, "it is damaged (corrupt): its checksum differs");
        let is_plain = |name: &&String| Path::new(name).file_name().is_some_and(|last| last == name.as_str());
        let stray = manifest.files.keys().chain([&manifest.data]).find(|name| !is_plain(name)).cloned();
        stray.map_or(Ok(manifest), |stray| Err(error!(File, name, "{stray:?} is no name of a file in this folder")))
    }

    /// Of its JSON without spaces, with the fields in the order above.
    pub fn crc32(&self) -> u32 {
        crc32fast::hash(&serde_json::to_vec(self).expect("it is plain data"))
    }

    pub fn text(&self) -> Result<String> {
        let mut fields = json!({ "format": FORMAT, "version": VERSION, "crc32": self.crc32() });
        json!(self).as_object().into_iter().flatten().for_each(|(key, value)| fields[key] = value.clone());
        let text = format!("{fields:#}\n");
        let limit = Limit::LISTING.mebibytes;
        ensure!(
            text.len() as u64 <= Limit::LISTING.bytes(),
            Config,
            FILE,
            "it would pass its limit of {limit} MiB; allow larger files"
        );
        Ok(text)
    }
}
