//! Mutations of safetensors files. The header's length stays right, and mostly so do its offsets, so that a mutation
//! gets past the first checks.

use std::collections::BTreeMap;

use fastrand::Rng;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::bytes::mutate_text;
use super::pick;

/// Each safetensors dtype with its size in bytes.
const DTYPES: [(&str, usize); 11] = [
    ("F32", 4),
    ("I32", 4),
    ("BF16", 2),
    ("F16", 2),
    ("F8_E4M3", 1),
    ("F8_E5M2", 1),
    ("F8_E8M0", 1),
    ("U8", 1),
    ("BOOL", 1),
    ("I64", 8),
    ("F64", 8),
];

#[derive(Clone)]
struct Tensor {
    dtype: String,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

#[derive(Default)]
struct File {
    metadata: BTreeMap<String, String>,
    tensors: BTreeMap<String, Tensor>,
}

impl File {
    fn add(&mut self, bytes: &[u8]) {
        let (_, header) = SafeTensors::read_metadata(bytes).unwrap();
        self.metadata.extend(header.metadata().clone().unwrap_or_default());
        for (name, view) in SafeTensors::deserialize(bytes).unwrap().tensors() {
            let tensor =
                Tensor { dtype: view.dtype().to_string(), shape: view.shape().to_vec(), bytes: view.data().to_vec() };
            self.tensors.insert(name, tensor);
        }
    }

    fn write(&self, edit_header: impl FnOnce(String) -> String) -> Vec<u8> {
        let mut header = json!({ "__metadata__": self.metadata });
        let mut data = Vec::<u8>::new();
        for (name, Tensor { dtype, shape, bytes }) in &self.tensors {
            header[name] =
                json!({ "dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()] });
            data.extend(bytes);
        }
        let text = edit_header(header.to_string());
        [&(text.len() as u64).to_le_bytes(), text.as_bytes(), &data].concat()
    }
}

/// One file with the tensors of several.
pub fn join_safetensors<'a>(files: impl Iterator<Item = &'a Vec<u8>>) -> Vec<u8> {
    let mut joined = File::default();
    for bytes in files {
        joined.add(bytes);
    }
    joined.write(|text| text)
}

/// `donors` are for JSON in the metadata or in a tensor of bytes.
pub fn mutate(rng: &mut Rng, bytes: &[u8], donors: &[&[u8]]) -> Vec<u8> {
    let mut file = File::default();
    file.add(bytes);
    let json_metadata = file.metadata.values_mut().find(|text| serde_json::from_str::<Value>(text).is_ok());
    // A checkpoint of the command keeps its settings so.
    let json_tensor = file.tensors.values_mut().find(|tensor| tensor.holds_json_object());
    match (rng.u8(..10), json_metadata, json_tensor) {
        (0, ..) => return file.write(|text| super::json::mutate(rng, text.as_bytes(), &[])),
        (1..6, Some(text), _) => *text = super::json::mutate(rng, text.as_bytes(), donors),
        (1..5, None, Some(tensor)) => {
            tensor.bytes = super::json::mutate(rng, &tensor.bytes, donors).into_bytes();
            tensor.shape = vec![tensor.bytes.len()];
        }
        _ => mutate_tensors(rng, &mut file.tensors),
    }
    file.write(|text| text)
}

fn mutate_tensors(rng: &mut Rng, tensors: &mut BTreeMap<String, Tensor>) {
    let name = rng.choice(tensors.keys()).unwrap().clone();
    let mut tensor = tensors[&name].clone();
    let size = pick(rng, &[0, 1, 2, 3, 7, 129, 1000]);
    match rng.u8(..12) {
        0 => {
            eprintln!("  {name} is dropped");
            tensors.remove(&name);
            return;
        }
        1 => {
            tensors.insert(mutate_text(rng, &name), tensor);
            return;
        }
        2 | 3 => tensor.dtype = pick(rng, &DTYPES).0.to_owned(),
        4 => rng.shuffle(&mut tensor.shape),
        5 => tensor.shape = [vec![1; rng.usize(..8)], vec![tensor.shape.iter().product()]].concat(),
        6 => drop(tensor.shape.pop()),
        7 | 8 => return resize_axis_everywhere(rng, tensors, &tensor.shape, size),
        _ => {
            // As f32, the last three are infinity, the largest finite value and -1.
            let word = pick(rng, &[0, 1, u32::MAX, 1 << 31, i32::MAX as u32, 0x7f80_0000, 0x7f7f_ffff, 0xbf80_0000]);
            let start = rng.usize(..=tensor.bytes.len() / 4);
            let count = pick(rng, &[1, usize::MAX]);
            let start = if rng.bool() { start } else { 0 };
            eprintln!("  from word {start} on, up to {count} are {word:#x}");
            for chunk in tensor.bytes.chunks_mut(4).skip(start).take(count) {
                chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]);
            }
        }
    }
    tensor.fit_bytes();
    eprintln!("  {name} is {} of {:?}", tensor.dtype, tensor.shape);
    tensors.insert(name, tensor);
}

/// Tensors must agree in their sizes to get far, so one of the sizes in `shape` changes in all that have it.
///
/// It becomes `small_size`, or else huge. A huge tensor has another of its axes set to zero, so it needs no bytes.
fn resize_axis_everywhere(rng: &mut Rng, tensors: &mut BTreeMap<String, Tensor>, shape: &[usize], small_size: usize) {
    let Some(&old_size) = rng.choice(shape) else { return };
    let zeroed_size = *rng.choice(shape).unwrap();
    let is_huge = rng.bool() && old_size != zeroed_size;
    let new_size = if is_huge { 1 << pick(rng, &[16, 24, 31, 40, 62]) } else { small_size };
    eprintln!("  the size {old_size} becomes {new_size}");
    if is_huge {
        eprintln!("  the size {zeroed_size} becomes 0");
    }

    for tensor in tensors.values_mut() {
        let Some(axis) = tensor.shape.iter().position(|&size| size == old_size) else { continue };
        if is_huge {
            if !tensor.shape.contains(&zeroed_size) {
                continue;
            }
            for size in tensor.shape.iter_mut().filter(|size| **size == zeroed_size) {
                *size = 0;
            }
        }
        tensor.shape[axis] = new_size;
        tensor.fit_bytes();
    }
}

impl Tensor {
    fn holds_json_object(&self) -> bool {
        self.dtype == "U8" && serde_json::from_slice::<Value>(&self.bytes).is_ok_and(|value| value.is_object())
    }

    /// Repeats or cuts the bytes to fit the dtype and the shape.
    fn fit_bytes(&mut self) {
        let &(_, size) = DTYPES.iter().find(|(name, _)| *name == self.dtype).unwrap();
        let length = self.shape.iter().fold(size, |length, &axis| length.saturating_mul(axis));
        self.bytes = self.bytes.iter().copied().cycle().take(length).collect();
    }
}
