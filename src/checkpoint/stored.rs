//! Reading a checkpoint, or plain weights, without a model.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use super::manifest::{self, Manifest, TensorRecord};
use super::writer::{self, SaveEntry, SaveRole, TensorSummary};
use super::{NAME, names};
use crate::comm::Mesh;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::files::file_error;
use crate::files::tensors::{self, SafetensorsFiles};
use crate::kernels::copy;
use crate::tensor::{DType, Shape, Tensor};

/// A checkpoint on disk whose checksums hold, or plain safetensors weights. Its files must not change while it is open.
pub struct Stored {
    /// Absent for plain weights.
    manifest: Option<Manifest>,
    /// The open files, in which a large tensor may lie in several pieces.
    files: SafetensorsFiles,
    /// The whole tensors, by name.
    listing: BTreeMap<String, StoredTensor>,
}

/// One tensor of a [`Stored`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredTensor {
    /// `None` if ottava has no such type.
    pub dtype: Option<DType>,
    /// The shape over all ranks.
    pub shape: Vec<usize>,
    /// Its size in bytes.
    pub bytes: usize,
    /// More than one if it was too large for one file.
    piece_count: usize,
}

impl Stored {
    /// Opens a checkpoint's folder, a safetensors file, or a folder with `model.safetensors` or its index.
    ///
    /// All ranks of `mesh` must call it, and share the checking.
    pub fn open(path: impl AsRef<Path>, mesh: &Mesh) -> Result<Self> {
        let opened = Self::open_on_this_rank(path.as_ref(), mesh).and_then(|stored| {
            // A damaged count of steps must show now, before a rewrite has replaced anything.
            stored.steps()?;
            Ok(stored)
        });
        let stored = mesh.propagate_errors(NAME, opened)?;

        // Ranks compare the names of their calls, so this fails if they have opened different checkpoints.
        let checksum = stored.manifest.as_ref().map_or(0, Manifest::crc32);
        mesh.exchange(&format!("opening the checkpoint {checksum:08x}"), &[])?;
        Ok(stored)
    }

    fn open_on_this_rank(path: &Path, mesh: &Mesh) -> Result<Self> {
        let is_folder = path.metadata().map_err(file_error(path))?.is_dir();
        if is_folder && path.join(manifest::FILE).exists() {
            return Self::open_checkpoint(path, mesh);
        }

        let has_weights =
            [tensors::WEIGHTS_FILE, tensors::SHARD_INDEX_FILE].iter().any(|name| path.join(name).exists());
        ensure!(
            !is_folder || has_weights,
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

    fn open_checkpoint(root: &Path, mesh: &Mesh) -> Result<Self> {
        let manifest = Manifest::read(root)?;
        let folder = root.join(&manifest.data_folder);

        // A checksum takes reading the whole file, so the ranks take turns.
        for (file_name, fingerprint) in manifest.files.iter().skip(mesh.rank()).step_by(mesh.size()) {
            fingerprint.check(&folder.join(file_name))?;
        }

        let files = SafetensorsFiles::open(&folder, &manifest.files.keys().collect::<Vec<_>>(), str::to_owned)?;
        let mut listing = BTreeMap::new();
        for (name, record) in &manifest.tensors {
            listing.insert(name.clone(), check_record(root, &files, name, record)?);
        }
        Ok(Self { manifest: Some(manifest), files, listing })
    }

    /// The version of its format, unless it is plain weights.
    pub fn version(&self) -> Option<u64> {
        self.manifest.as_ref().map(|_| manifest::VERSION)
    }

    /// The number of ranks of the run that saved it.
    pub fn ranks(&self) -> usize {
        self.manifest.as_ref().map_or(1, |manifest| manifest.ranks)
    }

    /// A checkpoint's files of tensors, each with its size.
    pub fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        let files = self.manifest.iter().flat_map(|manifest| &manifest.files);
        files.map(|(name, fingerprint)| (name.as_str(), fingerprint.bytes))
    }

    /// The steps that had finished, if they were saved.
    pub fn steps(&self) -> Result<Option<u64>> {
        if !self.contains(names::STEPS) {
            return Ok(None);
        }
        let bytes =
            self.bytes(names::STEPS)?.try_into().map_err(|_| error!(File, names::STEPS, "it is not eight bytes"))?;
        Ok(Some(u64::from_le_bytes(bytes)))
    }

    /// See [`UserState::global`](super::UserState::global).
    pub fn global(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let name = names::global_user_state(key);
        if self.contains(&name) { self.bytes(&name).map(Some) } else { Ok(None) }
    }

    /// All tensors, by name.
    pub fn tensors(&self) -> &BTreeMap<String, StoredTensor> {
        &self.listing
    }

    /// One tensor, whole.
    pub fn read(&self, name: &str, device: &Device) -> Result<Tensor> {
        let mut flat_pieces = Vec::new();
        for entry in self.pieces(name)? {
            let piece = self.files.read_tensor(device, entry)?;
            flat_pieces.push(piece.reshape(&[piece.shape().elements()])?);
        }
        let flat = match &flat_pieces[..] {
            [only] => only.clone(),
            several => copy::concatenate(device, 0, &several.iter().collect::<Vec<_>>())?,
        };
        flat.reshape(&self.listing[name].shape)
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.listing.contains_key(name)
    }

    /// One tensor's raw bytes.
    pub(super) fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        Ok(self.pieces(name)?.into_iter().flat_map(|entry| self.files.with_bytes(entry, <[u8]>::to_vec)).collect())
    }

    /// The entries of the files that make up one tensor, in order.
    fn pieces(&self, name: &str) -> Result<Vec<&tensors::TensorEntry>> {
        let tensor = self.listing.get(name).ok_or_else(|| error!(File, NAME, "the tensor {name} is missing"))?;
        let piece_count = tensor.piece_count;
        (0..piece_count).map(|index| self.files.require(&names::piece(name, index, piece_count), name)).collect()
    }

    /// Writes the same tensors as a checkpoint in `folder`, with the files shared among the ranks of `mesh`.
    ///
    /// Loading never needs this: any number of ranks reads any checkpoint.
    pub fn rewrite(&self, folder: impl AsRef<Path>, mesh: &Mesh, max_file_bytes: u64) -> Result<()> {
        let host = &mesh.device().host()?;
        let entries = self.listing.iter().map(|(name, tensor)| SaveEntry {
            // The ranks have opened the same checkpoint, so they have no descriptions to compare.
            summary: TensorSummary { name: name.clone(), bytes: tensor.bytes, description: String::new() },
            fetch: Box::new(move |role| match role {
                SaveRole::Writer => self.read(name, host).map(Some),
                SaveRole::Contributor => Ok(None),
            }),
        });
        writer::write(mesh, folder.as_ref(), entries.collect(), max_file_bytes, self.ranks())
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

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stored")
            .field("version", &self.version())
            .field("tensors", &self.listing.len())
            .finish_non_exhaustive()
    }
}
