//! Opening a checkpoint or plain weights on all ranks, even while a save replaces it.
//!
//! A save removes the old files once its manifest is in place, but a file that is mapped stays readable. So a reader
//! maps all files before it reads any, and starts again if a save came between the manifest and those.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::manifest::{self, Fingerprint, Manifest, TensorRecord};
use super::{NAME, Stored, StoredTensor, names};
use crate::comm::{Mesh, Settings};
use crate::error::{Result, ensure, error};
use crate::files::tensors::{self, SafetensorsFiles};
use crate::files::{file_error, refuse_other_formats_in};
use crate::tensor::{DType, Shape};

/// Mapping files takes far less time than writing them, so that even one more attempt is rare.
const MAX_ATTEMPTS: usize = 1000;

/// What one rank's attempt to map the files has found.
#[derive(PartialEq, Serialize, Deserialize)]
struct Attempt {
    /// The checksum of the manifest, if it has read one.
    checksum: Option<u32>,
    has_failed: bool,
}

impl Stored {
    /// Whether `path` is a file, or a folder with a checkpoint or weights. [`Self::open`] may still find it damaged.
    pub fn exists(path: impl AsRef<Path>) -> bool {
        let path = path.as_ref();
        let names = [manifest::FILE, tensors::WEIGHTS_FILE, tensors::SHARD_INDEX_FILE];
        path.is_file() || names.iter().any(|name| path.join(name).exists())
    }

    /// Opens a checkpoint's folder, a safetensors file, or a folder with `model.safetensors` or its index.
    ///
    /// All ranks of `mesh` must call it, and share the checking. During a save, all get the old checkpoint or all get
    /// the new.
    pub fn open(path: impl AsRef<Path>, mesh: &Mesh) -> Result<Self> {
        let path = path.as_ref();
        let stored = mesh.propagate_errors(NAME, Self::map_on_all_ranks(path, mesh)?)?;

        let description = match &stored.manifest {
            Some(manifest) => format!("one with the checksum {:08x}", manifest.crc32()),
            None => "plain weights".to_owned(),
        };
        mesh.check_settings(&Settings::default().with("the checkpoint", description))?;

        // A damaged count of steps must show now, before a rewrite has replaced anything.
        mesh.propagate_errors(NAME, stored.check_share_of_files(path, mesh).and_then(|()| stored.steps()))?;
        Ok(stored)
    }

    /// Maps the files, again and again while saves keep the ranks from getting the same ones. The inner result is this
    /// rank's own.
    fn map_on_all_ranks(path: &Path, mesh: &Mesh) -> Result<Result<Self>> {
        for _ in 0..MAX_ATTEMPTS {
            let manifest = path.join(manifest::FILE).exists().then(|| Manifest::read(path));
            let checksum = manifest.as_ref().and_then(|manifest| manifest.as_ref().ok()).map(Manifest::crc32);
            let mapped = match manifest {
                Some(manifest) => manifest.and_then(|manifest| Self::map_checkpoint(path, &manifest)),
                None => Self::map_plain_weights(path),
            };

            let attempt = Attempt { checksum, has_failed: mapped.is_err() };
            let distinct_attempts = mesh.all_gather_distinct("opening a checkpoint", &attempt)?;
            if distinct_attempts.len() == 1 && !attempt.has_failed {
                return Ok(mapped);
            }
            let was_replaced = Manifest::read(path).is_ok_and(|current| Some(current.crc32()) != checksum);
            if !mesh.all_gather_object("whether a save came between", &was_replaced)?.contains(&true) {
                return Ok(mapped);
            }
        }
        Err(error!(File, path.display(), "saves replaced it {MAX_ATTEMPTS} times while it was being opened"))
    }

    /// Maps the files that `manifest` lists, and reads only their headers.
    pub(super) fn map_checkpoint(root: &Path, manifest: &Manifest) -> Result<Self> {
        let folder = root.join(&manifest.data_folder);
        let map = || {
            let files = SafetensorsFiles::open(&folder, &manifest.files.keys().collect::<Vec<_>>(), str::to_owned)?;
            let mut listing = BTreeMap::new();
            for (name, record) in &manifest.tensors {
                listing.insert(name.clone(), check_record(root, &files, name, record)?);
            }
            Ok(Self { manifest: Some(manifest.clone()), files, listing })
        };
        map().or_else(|cause| {
            // If damage is the cause, a size or a checksum says so more plainly than a header that makes no sense.
            for (name, fingerprint) in &manifest.files {
                let path = folder.join(name);
                fingerprint.check(&path, Fingerprint::of(&path)?)?;
            }
            Err(cause)
        })
    }

    /// A checksum takes reading the whole file, so the ranks take turns.
    fn check_share_of_files(&self, root: &Path, mesh: &Mesh) -> Result<()> {
        let Some(manifest) = &self.manifest else { return Ok(()) };
        let files = manifest.files.iter().zip(self.files.mapped_files());
        for ((name, fingerprint), file) in files.skip(mesh.rank()).step_by(mesh.size()) {
            fingerprint.check(&root.join(&manifest.data_folder).join(name), Fingerprint::of_mapped(file))?;
        }
        Ok(())
    }

    fn map_plain_weights(path: &Path) -> Result<Self> {
        let is_folder = path.metadata().map_err(file_error(path))?.is_dir();
        if !Self::exists(path) {
            refuse_other_formats_in(path)?;
        }
        ensure!(
            !is_folder || Self::exists(path),
            File,
            path.display(),
            "it holds no checkpoint: there is no {} or {}",
            manifest::FILE,
            tensors::WEIGHTS_FILE
        );
        let files = match (path.parent(), path.file_name()) {
            (Some(folder), Some(file_name)) if !is_folder => {
                SafetensorsFiles::open(folder, &[file_name], str::to_owned)?
            }
            _ => SafetensorsFiles::open(path, &tensors::weight_files(path)?, str::to_owned)?,
        };
        Ok(Self::from_plain_weights(files))
    }

    fn from_plain_weights(files: SafetensorsFiles) -> Self {
        let mut listing = BTreeMap::new();
        for entry in files.entries() {
            let tensor = StoredTensor {
                dtype: entry.dtype().ok(),
                shape: entry.shape.clone(),
                bytes: entry.byte_len(),
                piece_count: 1,
            };
            listing.insert(entry.name.clone(), tensor);
        }
        Self { manifest: None, files, listing }
    }
}

/// Checks that the pieces of the tensor `name` in `files` have the dtype and total size of its `record`.
fn check_record(root: &Path, files: &SafetensorsFiles, name: &str, record: &TensorRecord) -> Result<StoredTensor> {
    let dtype = DType::named(&record.dtype);
    let piece_count = record.files.len();
    let mut bytes = 0;
    for index in 0..piece_count {
        let piece_name = names::piece(name, index, piece_count);
        let entry = files.require(&piece_name, &piece_name)?;
        let has_dtype = entry.dtype().ok() == dtype;
        ensure!(has_dtype, File, root.display(), "{piece_name} is not of the manifest's {}", record.dtype);
        bytes += entry.byte_len();
    }

    let has_size = match (dtype, Shape::new(&record.shape)) {
        (Some(dtype), Ok(shape)) => piece_count > 0 && bytes == dtype.size() * shape.elements(),
        _ => false,
    };
    ensure!(has_size, File, root.display(), "{name} does not have the manifest's size");
    Ok(StoredTensor { dtype, shape: record.shape.clone(), bytes, piece_count })
}
