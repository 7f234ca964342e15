//! The file that lists a checkpoint's files and tensors. A save takes effect when it replaces this file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::device::MappedFile;
use crate::error::{Result, ensure, error};
use crate::files::JsonLimit;
use crate::files::json::{deserialize_object, read_object};
use crate::files::{file_error, regular_file_size};

pub const FILE: &str = "manifest.json";
/// The version of the format that this release reads and writes.
pub const VERSION: u64 = 1;
const FORMAT: &str = "ottava checkpoint";
/// A file's checksum is computed in reads of this size.
const READ_BUFFER_BYTES: usize = 1 << 18;
/// No more than this of a mapped file is resident while its checksum is computed.
const MAPPED_CHUNK_BYTES: usize = 1 << 24;

/// The contents of the manifest, apart from its format, version and checksum.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    /// The name of the folder beside the manifest that holds the files.
    #[serde(rename = "data")]
    pub data_folder: String,
    /// The number of ranks that saved it.
    pub ranks: usize,
    pub files: BTreeMap<String, Fingerprint>,
    pub tensors: BTreeMap<String, TensorRecord>,
}

/// The size and checksum of a file, by which damage is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fingerprint {
    pub bytes: u64,
    pub crc32: u32,
}

/// One tensor, with its global shape.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TensorRecord {
    pub dtype: String,
    pub shape: Vec<usize>,
    /// The file that holds each of its pieces, in order.
    pub files: Vec<String>,
}

impl Fingerprint {
    pub fn of(path: &Path) -> Result<Self> {
        regular_file_size(path)?;
        let mut file = File::open(path).map_err(file_error(path))?;
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        let mut hasher = crc32fast::Hasher::new();
        let mut bytes = 0;
        while let count @ 1.. = file.read(&mut buffer).map_err(file_error(path))? {
            hasher.update(&buffer[..count]);
            bytes += count as u64;
        }
        Ok(Self { bytes, crc32: hasher.finalize() })
    }

    pub fn of_mapped(file: &MappedFile) -> Self {
        let mut hasher = crc32fast::Hasher::new();
        for chunk in file.bytes().chunks(MAPPED_CHUNK_BYTES) {
            hasher.update(chunk);
            file.evict_pages();
        }
        Self { bytes: file.bytes().len() as u64, crc32: hasher.finalize() }
    }

    /// Fails unless this is the fingerprint that was `found` for the file at `path`.
    pub fn check(self, path: &Path, found: Self) -> Result<()> {
        let name = path.display();
        ensure!(
            found.bytes >= self.bytes,
            File,
            name,
            "it is cut short (truncated), at {} of {} bytes",
            found.bytes,
            self.bytes
        );
        ensure!(found == self, File, name, "it is damaged (corrupt): its checksum differs");
        Ok(())
    }
}

impl Manifest {
    /// Reads and checks the manifest of the checkpoint in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let mut fields = read_object(&path, JsonLimit::LISTING)?;
        let name = path.display();
        let format = fields.remove("format").unwrap_or_default();
        let version = fields.remove("version").unwrap_or_default();
        let crc32 = fields.remove("crc32").unwrap_or_default();

        ensure!(format == FORMAT, File, name, "it is damaged, or not that of an {FORMAT}");
        let is_newer = version.as_u64().is_some_and(|version| version > VERSION);
        ensure!(
            !is_newer,
            File,
            name,
            "its version is {version}, which is newer than the {VERSION} that this release reads; upgrade ottava"
        );
        ensure!(version == VERSION, File, name, "it is damaged: its version is {version}");

        let manifest: Self =
            deserialize_object(&fields).map_err(|cause| error!(File, name, "it is damaged: {cause}"))?;
        ensure!(crc32 == manifest.crc32(), File, name, "it is damaged (corrupt): its checksum differs");

        // A name with a path in it could lead out of the checkpoint's folder.
        for listed in manifest.files.keys().chain([&manifest.data_folder]) {
            let is_bare_name = Path::new(listed).file_name().is_some_and(|last| last == listed.as_str());
            ensure!(is_bare_name, File, name, "{listed:?} is no name of a file in this folder");
        }
        Ok(manifest)
    }

    /// The checksum of its JSON without spaces, with the fields in the order of their declaration.
    pub fn crc32(&self) -> u32 {
        crc32fast::hash(&serde_json::to_vec(self).expect("it is plain data"))
    }

    /// The text of the file. It fails if that is too long for [`Self::read`].
    pub fn text(&self) -> Result<String> {
        let mut fields = json!({ "format": FORMAT, "version": VERSION, "crc32": self.crc32() });
        if let Value::Object(contents) = json!(self) {
            for (key, value) in contents {
                fields[key] = value;
            }
        }
        let text = format!("{fields:#}\n");
        let limit = JsonLimit::LISTING.mebibytes();
        ensure!(
            text.len() as u64 <= JsonLimit::LISTING.bytes(),
            Config,
            FILE,
            "it would pass its limit of {limit} MiB; allow larger files"
        );
        Ok(text)
    }
}
