//! The tensors of safetensors files, mapped into memory so that each rank reads only its part.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use super::json::{Limit, read_object};
use super::{failed, size_of_file};
use crate::device::{Device, MappedFile};
use crate::error::{Result, ensure, error};
use crate::sync::lock;
use crate::tensor::{DType, Tensor};

pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
const DTYPES: [(Dtype, DType); 9] = [
    (Dtype::F32, DType::F32),
    (Dtype::BF16, DType::BF16),
    (Dtype::F16, DType::F16),
    (Dtype::F8_E4M3, DType::E4M3),
    (Dtype::F8_E5M2, DType::E5M2),
    (Dtype::F8_E8M0, DType::E8M0),
    (Dtype::I32, DType::I32),
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
];

pub struct Tensors {
    folder: PathBuf,
    files: Vec<MappedFile>,
    entries: BTreeMap<String, Entry>,
    used: Mutex<BTreeSet<String>>,
}

#[derive(Clone)]
pub struct Entry {
    /// As it is in the file.
    pub name: String,
    pub shape: Vec<usize>,
    dtype: Dtype,
    file: usize,
    bytes: Range<usize>,
}

impl Entry {
    pub fn dtype(&self) -> Result<DType> {
        DTYPES.iter().find(|each| each.0 == self.dtype).map(|each| each.1).ok_or_else(|| {
            error!(DType, self.name, "the dtype {} is not supported; use F32, BF16, F16 or F8_E4M3", self.dtype)
        })
    }

    pub fn byte_len(&self) -> usize {
        self.bytes.len()
    }

    pub fn check_shape(&self, expected: &[usize]) -> Result<()> {
        ensure!(
            self.shape == expected,
            Shape,
            self.name,
            "it has shape {:?}, but the config gives {expected:?}",
            self.shape
        );
        Ok(())
    }
}

/// The safetensors files of the model in `folder`.
pub fn weight_files(folder: &Path) -> Result<Vec<String>> {
    let index = folder.join(INDEX);
    if folder.join(SINGLE).exists() {
        return Ok(vec![SINGLE.to_owned()]);
    }
    if !index.exists() {
        let pickles = ["pytorch_model.bin", "pytorch_model.bin.index.json"];
        let pickle = pickles.into_iter().find(|name| folder.join(name).exists());
        ensure!(
            pickle.is_none(),
            File,
            folder.display(),
            "it has only pickled weights ({}), which can run code and are never read; convert them to safetensors",
            pickle.unwrap_or_default()
        );
        return Err(error!(File, folder.display(), "it has neither {SINGLE} nor {INDEX}"));
    }
    let listing = read_object(&index, Limit::LISTING)?;
    let map = listing.get("weight_map").and_then(Value::as_object);
    let file = |name: &Value| match name.as_str() {
        Some(name) if Path::new(name).file_name().is_some_and(|last| last == name) => Ok(name.to_owned()),
        _ => Err(error!(File, index.display(), "{name} is no name of a file in this folder")),
    };
    let names = map.ok_or_else(|| error!(File, index.display(), "it has no weight_map"))?.values().map(file);
    Ok(names.collect::<Result<BTreeSet<_>>>()?.into_iter().collect())
}

impl Tensors {
    /// Lists each tensor under what `normalise` makes of its name.
    pub fn open(folder: &Path, names: &[impl AsRef<Path>], normalise: impl Fn(&str) -> String) -> Result<Self> {
        let mut files = Vec::new();
        let mut entries = BTreeMap::<_, Entry>::new();
        for (file, path) in names.iter().map(|name| folder.join(name)).enumerate() {
            let size = size_of_file(&path)?;
            let mapped = MappedFile::open(&path).map_err(failed(&path))?;
            let is_pointer = mapped.bytes().starts_with(b"version https://git-lfs");
            ensure!(!is_pointer, File, path.display(), "it is a Git LFS pointer; fetch the weights with git lfs pull");
            let (header, metadata) = SafeTensors::read_metadata(mapped.bytes()).map_err(|cause| {
                error!(File, path.display(), "it is cut short or damaged, at {size} bytes: {cause}")
            })?;
            for (name, info) in metadata.tensors() {
                let bytes = 8 + header + info.data_offsets.0..8 + header + info.data_offsets.1;
                let entry = Entry { name: name.clone(), shape: info.shape.clone(), dtype: info.dtype, file, bytes };
                let twin = entries.insert(normalise(&name), entry).map(|twin| twin.name);
                ensure!(
                    twin.is_none(),
                    File,
                    path.display(),
                    "{name} is stored twice, once as {}",
                    twin.unwrap_or_default()
                );
            }
            files.push(mapped);
        }
        Ok(Self { folder: folder.to_owned(), files, entries, used: Mutex::default() })
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// The tensor, which then counts as used.
    pub fn find(&self, name: &str) -> Option<&Entry> {
        lock(&self.used).insert(name.to_owned());
        self.entries.get(name)
    }

    /// `shown` is the name that the user knows.
    pub fn get(&self, name: &str, shown: &str) -> Result<&Entry> {
        self.find(name).ok_or_else(|| error!(File, self.folder.display(), "the tensor {shown} is missing"))
    }

    pub fn rename(&mut self, old: &str, new: &str) {
        if let Some(entry) = self.entries.remove(old) {
            self.entries.insert(new.to_owned(), entry);
        }
    }

    /// Fails if a tensor was neither used nor is one to ignore.
    pub fn check_all_used(&self, ignores: impl Fn(&str) -> bool) -> Result<()> {
        let used = lock(&self.used);
        match self.entries.iter().find(|(name, _)| !used.contains(*name) && !ignores(name)) {
            Some((_, entry)) => Err(error!(
                File,
                self.folder.display(),
                "the tensor {} has no place in what the config describes",
                entry.name
            )),
            None => Ok(()),
        }
    }

    /// Lets `read` see a tensor's bytes, and then gives back the pages that it touched.
    pub fn with_bytes<T>(&self, entry: &Entry, read: impl FnOnce(&[u8]) -> T) -> T {
        let file = &self.files[entry.file];
        let result = read(&file.bytes()[entry.bytes.clone()]);
        file.release();
        result
    }

    /// A block of a matrix, or a run of a vector's one column, on the CPU `host`.
    pub fn block(&self, host: &Device, entry: &Entry, rows: Range<usize>, columns: Range<usize>) -> Result<Tensor> {
        let dtype = entry.dtype()?;
        let width = entry.shape.iter().skip(1).product::<usize>();
        let mut block = Tensor::empty(host, &[rows.len(), columns.len()], dtype)?;
        let lines = rows.zip(block.host_mut::<u8>()?.chunks_mut((columns.len() * dtype.size()).max(1)));
        self.with_bytes(entry, |bytes| {
            lines.for_each(|(row, to)| {
                to.copy_from_slice(&bytes[(row * width + columns.start) * dtype.size()..][..to.len()])
            })
        });
        Ok(block)
    }

    pub fn whole(&self, device: &Device, entry: &Entry) -> Result<Tensor> {
        self.with_bytes(entry, |bytes| Tensor::from_bytes(device, &entry.shape, entry.dtype()?, bytes))
    }
}

/// Writes tensors of a CPU to a new file.
pub fn write(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let mut names = BTreeSet::new();
    if let Some((name, _)) = tensors.iter().find(|each| !names.insert(&each.0)) {
        return Err(error!(Config, name, "two tensors would be stored under this name; give each its own"));
    }
    let views = tensors.iter().map(|(name, tensor)| {
        let dtype = DTYPES.iter().find(|each| each.1 == tensor.dtype()).expect("every type is listed").0;
        TensorView::new(dtype, tensor.shape().to_vec(), tensor.host()).map(|view| (name, view))
    });
    // `transformers` refuses a file that does not say whose layout it has.
    let metadata = [("format".to_owned(), "pt".to_owned())].into();
    let views = views.collect::<Result<Vec<_>, _>>().map_err(failed(path))?;
    // The crate writes through a temporary file, which only its owner could read.
    let permissions = File::create_new(path).and_then(|file| file.metadata()).map_err(failed(path))?.permissions();
    safetensors::serialize_to_file(views, Some(metadata), path).map_err(failed(path))?;
    fs::set_permissions(path, permissions).map_err(failed(path))
}
