//! Mutations of safetensors files. The header's length always fits, and mostly so do its offsets.

use std::collections::BTreeMap;

use fastrand::Rng;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::bytes::mutate_text;
use super::pick;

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
        self.metadata.extend(SafeTensors::read_metadata(bytes).unwrap().1.metadata().clone().unwrap_or_default());
        self.tensors.extend(SafeTensors::deserialize(bytes).unwrap().tensors().into_iter().map(|(name, view)| {
            (
                name,
                Tensor { dtype: view.dtype().to_string(), shape: view.shape().to_vec(), bytes: view.data().to_vec() },
            )
        }));
    }

    fn write(&self, header_text: impl FnOnce(String) -> String) -> Vec<u8> {
        let mut header = json!({ "__metadata__": self.metadata });
        let mut data = Vec::<u8>::new();
        for (name, Tensor { dtype, shape, bytes }) in &self.tensors {
            header[name] =
                json!({ "dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()] });
            data.extend(bytes);
        }
        let text = header_text(header.to_string());
        [&(text.len() as u64).to_le_bytes(), text.as_bytes(), &data].concat()
    }
}

/// One file with the tensors of several.
pub fn join<'a>(files: impl Iterator<Item = &'a Vec<u8>>) -> Vec<u8> {
    let mut all = File::default();
    files.for_each(|bytes| all.add(bytes));
    all.write(|text| text)
}

/// `donors` are for JSON in the metadata.
pub fn mutate(random: &mut Rng, bytes: &[u8], donors: &[&[u8]]) -> Vec<u8> {
    let mut file = File::default();
    file.add(bytes);
    let described = file.metadata.values_mut().find(|text| serde_json::from_str::<Value>(text).is_ok());
    match (random.u8(..10), described) {
        (0, _) => return file.write(|text| super::json::mutate(random, text.as_bytes(), &[])),
        (1..6, Some(text)) => *text = super::json::mutate(random, text.as_bytes(), donors),
        _ => change_tensors(random, &mut file.tensors),
    }
    file.write(|text| text)
}

fn change_tensors(random: &mut Rng, tensors: &mut BTreeMap<String, Tensor>) {
    let name = random.choice(tensors.keys()).unwrap().clone();
    let mut tensor = tensors[&name].clone();
    let size = pick(random, &[0, 1, 2, 3, 7, 129, 1000]);
    match random.u8(..12) {
        0 => {
            eprintln!("  {name} is dropped");
            return drop(tensors.remove(&name));
        }
        1 => return drop(tensors.insert(mutate_text(random, &name), tensor)),
        2 | 3 => tensor.dtype = pick(random, &DTYPES).0.to_owned(),
        4 => random.shuffle(&mut tensor.shape),
        5 => tensor.shape = [vec![1; random.usize(..8)], vec![tensor.shape.iter().product()]].concat(),
        6 => drop(tensor.shape.pop()),
        7 | 8 => {
            // Tensors must agree in their sizes to get far, so one size changes in all that have it.
            let old = random.choice(&tensor.shape).copied();
            let emptied = random.choice(&tensor.shape).copied();
            let huge = (random.bool() && old != emptied).then(|| 1 << pick(random, &[16, 24, 31, 40, 62]));
            eprintln!("  the size {old:?} becomes {}, and {:?} zero", huge.unwrap_or(size), huge.and(emptied));
            for tensor in tensors.values_mut() {
                let new = huge.map_or(Some(size), |huge| tensor.shape.contains(&emptied?).then_some(huge));
                let Some(new) = new else { continue };
                if let Some(axis) = tensor.shape.iter().position(|&length| Some(length) == old) {
                    let others = tensor.shape.iter_mut().filter(|length| huge.is_some() && Some(**length) == emptied);
                    others.for_each(|length| *length = 0);
                    tensor.shape[axis] = new;
                    tensor.fill();
                }
            }
            return;
        }
        _ => {
            let word = pick(random, &[0, 1, u32::MAX, 1 << 31, i32::MAX as u32, 0x7f80_0000, 0x7f7f_ffff, 0xbf80_0000]);
            let start = random.usize(..=tensor.bytes.len() / 4);
            let count = pick(random, &[1, usize::MAX]);
            let start = if random.bool() { start } else { 0 };
            eprintln!("  from word {start} on, up to {count} are {word:#x}");
            for chunk in tensor.bytes.chunks_mut(4).skip(start).take(count) {
                chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]);
            }
        }
    }
    tensor.fill();
    eprintln!("  {name} is {} of {:?}", tensor.dtype, tensor.shape);
    tensors.insert(name, tensor);
}

impl Tensor {
    /// Repeats or cuts the bytes to fit the dtype and the shape.
    fn fill(&mut self) {
        let size = DTYPES.iter().find(|each| each.0 == self.dtype).unwrap().1;
        let length = self.shape.iter().fold(size, |length, &axis| length.saturating_mul(axis));
        self.bytes = self.bytes.iter().copied().cycle().take(length).collect();
    }
}
