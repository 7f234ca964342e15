//! Reading a checkpoint, or plain weights, without a model.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use super::manifest::{self, Manifest};
use super::writer::{self, Entry};
use super::{NAME, names};
use crate::comm::Mesh;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::files::failed;
use crate::files::tensors::{self, Tensors};
use crate::kernels::copy;
use crate::tensor::{DType, Shape, Tensor};

/// A checkpoint on disk whose checksums hold, or plain safetensors weights. Its files must not change while it is open.
pub struct Stored {
    manifest: Option<Manifest>,
    tensors: Tensors,
    listing: BTreeMap<String, StoredTensor>,
}

/// One tensor of a [`Stored`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredTensor {
    /// Unless ottava has no such type.
    pub dtype: Option<DType>,
    /// Over all ranks.
    pub shape: Vec<usize>,
    /// Its size.
    pub bytes: usize,
    pieces: usize,
}

impl Stored {
    /// Opens a checkpoint's folder, a safetensors file, or a folder with `model.safetensors` or its index.
    ///
    /// All ranks of `mesh` must call it, and share the checking.
    pub fn open(path: impl AsRef<Path>, mesh: &Mesh) -> Result<Self> {
        // A damaged count must show now, before a rewrite has replaced anything.
        let checked = Self::open_alone(path.as_ref(), mesh).and_then(|stored| stored.steps().map(|_| stored));
        let stored = mesh.agree(NAME, checked)?;
        mesh.exchange(
            &format!("opening the checkpoint {:08x}", stored.manifest.as_ref().map_or(0, Manifest::crc32)),
            &[],
        )?;
        Ok(stored)
    }

    fn open_alone(path: &Path, mesh: &Mesh) -> Result<Self> {
        let is_folder = path.metadata().map_err(failed(path))?.is_dir();
        if is_folder && path.join(manifest::FILE).exists() {
            return Self::of_manifest(path, Manifest::read(path)?, mesh);
        }
        let has_weights = [tensors::SINGLE, tensors::INDEX].iter().any(|name| path.join(name).exists());
        ensure!(
            !is_folder || has_weights,
            File,
            path.display(),
            "it holds no checkpoint: there is no {} or {}",
            manifest::FILE,
            tensors::SINGLE
        );
        let tensors = match path.parent().zip(path.file_name()).filter(|_| !is_folder) {
            Some((folder, name)) => Tensors::open(folder, &[name], str::to_owned)?,
            None => Tensors::open(path, &tensors::weight_files(path)?, str::to_owned)?,
        };
        let describe = |entry: &tensors::Entry| {
            (
                entry.name.clone(),
                StoredTensor {
                    dtype: entry.dtype().ok(),
                    shape: entry.shape.clone(),
                    bytes: entry.byte_len(),
                    pieces: 1,
                },
            )
        };
        Ok(Self { manifest: None, listing: tensors.entries().map(describe).collect(), tensors })
    }

    fn of_manifest(root: &Path, manifest: Manifest, mesh: &Mesh) -> Result<Self> {
        let folder = root.join(&manifest.data);
        let mut listing = BTreeMap::new();
        for (name, fingerprint) in manifest.files.iter().skip(mesh.rank()).step_by(mesh.size()) {
            fingerprint.check(&folder.join(name))?;
        }
        let tensors = Tensors::open(&folder, &manifest.files.keys().collect::<Vec<_>>(), str::to_owned)?;
        for (name, listed) in &manifest.tensors {
            let dtype = DType::named(&listed.dtype);
            let pieces = listed.files.len();
            let mut bytes = 0;
            for key in (0..pieces).map(|index| names::piece(name, index, pieces)) {
                let entry = tensors.get(&key, &key)?;
                ensure!(
                    entry.dtype().ok() == dtype,
                    File,
                    root.display(),
                    "{key} is not of the manifest's {}",
                    listed.dtype
                );
                bytes += entry.byte_len();
            }
            let expected =
                dtype.zip(Shape::new(&listed.shape).ok()).map(|(dtype, shape)| dtype.size() * shape.elements());
            ensure!(
                pieces > 0 && expected == Some(bytes),
                File,
                root.display(),
                "{name} does not have the manifest's size"
            );
            listing.insert(name.clone(), StoredTensor { dtype, shape: listed.shape.clone(), bytes, pieces });
        }
        Ok(Self { manifest: Some(manifest), tensors, listing })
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
        self.manifest.iter().flat_map(|manifest| &manifest.files).map(|(name, each)| (name.as_str(), each.bytes))
    }

    /// The steps that had finished, if they were saved.
    pub fn steps(&self) -> Result<Option<u64>> {
        let read =
            || self.bytes(names::STEPS)?.try_into().map_err(|_| error!(File, names::STEPS, "it is not eight bytes"));
        self.listing.contains_key(names::STEPS).then(|| read().map(u64::from_le_bytes)).transpose()
    }

    /// See [`UserState::global`](super::UserState::global).
    pub fn global(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let name = format!("{}{key}", names::USER);
        self.listing.contains_key(&name).then(|| self.bytes(&name)).transpose()
    }

    /// All tensors, by name.
    pub fn tensors(&self) -> &BTreeMap<String, StoredTensor> {
        &self.listing
    }

    /// One tensor, whole.
    pub fn read(&self, name: &str, device: &Device) -> Result<Tensor> {
        let pieces = self
            .pieces(name)?
            .into_iter()
            .map(|entry| self.tensors.whole(device, entry))
            .collect::<Result<Vec<_>>>()?;
        let flat = pieces.iter().map(|piece| piece.reshape(&[piece.shape().elements()])).collect::<Result<Vec<_>>>()?;
        match &flat[..] {
            [only] => only.clone(),
            all => copy::concatenate(device, 0, &all.iter().collect::<Vec<_>>())?,
        }
        .reshape(&self.listing[name].shape)
    }

    pub(super) fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        Ok(self.pieces(name)?.into_iter().flat_map(|entry| self.tensors.with_bytes(entry, <[u8]>::to_vec)).collect())
    }

    fn pieces(&self, name: &str) -> Result<Vec<&tensors::Entry>> {
        let count = self.listing.get(name).map_or(1, |listed| listed.pieces);
        ensure!(self.listing.contains_key(name), File, NAME, "the tensor {name} is missing");
        (0..count).map(|index| self.tensors.get(&names::piece(name, index, count), name)).collect()
    }

    /// Writes the same tensors as a checkpoint in `folder`, with the files shared among the ranks of `mesh`.
    ///
    /// Loading never needs this: any number of ranks reads any checkpoint.
    pub fn rewrite(&self, folder: impl AsRef<Path>, mesh: &Mesh, max_file_bytes: u64) -> Result<()> {
        let host = &mesh.device().host()?;
        let entries = self.listing.iter().map(|(name, listed)| Entry {
            name: name.clone(),
            bytes: listed.bytes,
            description: String::new(),
            whole: Box::new(move |writes| writes.then(|| self.read(name, host)).transpose()),
        });
        writer::write(mesh, folder.as_ref(), entries.collect(), max_file_bytes, self.ranks())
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
