//! Reading a checkpoint, or plain weights, without a model.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use super::manifest::{self, Manifest};
use super::writer::{self, SaveEntry, SaveRole, TensorSummary};
use super::{LockedFolder, NAME, names};
use crate::comm::Mesh;
use crate::device::Device;
use crate::error::{Result, error};
use crate::files::tensors::{self, SafetensorsFiles};
use crate::kernels::copy;
use crate::tensor::{DType, Tensor};

/// A checkpoint on disk whose checksums hold, or plain safetensors weights.
///
/// Its files must not be written to while it is open. A save in its folder does not: this stays the old checkpoint.
pub struct Stored {
    /// Absent for plain weights.
    pub(super) manifest: Option<Manifest>,
    /// The open files, in which a large tensor may lie in several pieces.
    pub(super) files: SafetensorsFiles,
    /// The whole tensors, by name.
    pub(super) listing: BTreeMap<String, StoredTensor>,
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
    pub(super) piece_count: usize,
}

impl Stored {
    /// The version of its format, unless it is plain weights.
    pub fn version(&self) -> Option<u64> {
        self.manifest.as_ref().map(|_| manifest::VERSION)
    }

    /// The number of ranks of the run that saved it.
    pub fn ranks(&self) -> usize {
        self.manifest.as_ref().map_or(1, |manifest| manifest.ranks)
    }

    /// A checksum of all that it holds, by which ranks can compare what they have opened. Plain weights have none
    /// stored, so their files are read.
    pub fn checksum(&self) -> u32 {
        if let Some(manifest) = &self.manifest {
            return manifest.crc32();
        }
        let mut hasher = crc32fast::Hasher::new();
        for entry in self.files.entries() {
            hasher.update(entry.name.as_bytes());
            self.files.with_bytes(entry, |bytes| hasher.update(bytes));
        }
        hasher.finalize()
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
        writer::check_max_file_bytes(max_file_bytes)?;
        self.rewrite_in(&mut LockedFolder::open(folder, mesh)?, max_file_bytes)
    }

    /// [`Self::rewrite`] in a folder that you have locked, by the ranks that have locked it.
    pub fn rewrite_in(&self, folder: &mut LockedFolder, max_file_bytes: u64) -> Result<()> {
        let host = &folder.mesh().device().host()?;
        let entries = self.listing.iter().map(|(name, tensor)| SaveEntry {
            // The ranks have opened the same checkpoint, so they have no descriptions to compare.
            summary: TensorSummary { name: name.clone(), bytes: tensor.bytes, description: String::new() },
            fetch: Box::new(move |role| match role {
                SaveRole::Writer => self.read(name, host).map(Some),
                SaveRole::Contributor => Ok(None),
            }),
        });
        writer::write(folder, entries.collect(), max_file_bytes, self.ranks())
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stored")
            .field("version", &self.version())
            .field("tensors", &self.listing.len())
            .finish_non_exhaustive()
    }
}
