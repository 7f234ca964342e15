//! Whole models, against the tiny ones that `tests/models/make_fixtures.py` wrote with `transformers`.

mod adapters;
mod block_scaled;
mod cache;
mod compression;
mod custom_blocks;
mod engine;
mod export;
mod families;
mod head;
mod import;
mod learning;
pub mod pages;
mod peft_variants;
mod refusals;
mod rope;
mod sampling;
mod training;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

pub use block_scaled::assert_decoding_matches;
pub use cache::logits_in_chunks;
pub use families::{TWO_RANK_FAMILIES, assert_family_matches};
pub use ottava::models::*;
pub use peft_variants::ADAPTER_VARIANTS;
pub use rope::assert_scaling_matches;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

use crate::common::*;

pub const DECODERS: [&str; 9] =
    ["gpt2", "gpt_neox", "gpt_neox_sequential", "llama", "llama_tied", "mistral", "mixtral", "qwen2", "qwen3"];
pub const ENCODERS: [&str; 2] = ["bert", "roberta"];
pub const STORED_IN_FP8: [&str; 3] = ["fp8_blocks", "fp8_channels", "fp8_tensors"];
pub const STORED_BLOCK_SCALED: [&str; 5] = [
    "nvfp4_modelopt",
    "nvfp4_compressed_tensors",
    "mxfp4_compressed_tensors",
    "mxfp8_compressed_tensors",
    "mxfp4_gpt_oss",
];
const VOCABULARY: u32 = 61;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("models/fixtures").join(name)
}

pub fn load(name: &str, device: &Device) -> Model {
    Model::load(fixture(name), device, &ModelOptions::default()).unwrap()
}

/// Token ids that vary without an obvious pattern.
pub fn ids(length: u32) -> Vec<u32> {
    (0..length).map(|index| (7 * index * index + 3) % VOCABULARY).collect()
}

/// The two sequences on which `make_fixtures.py` ran each model, with token types if the model has them.
pub fn tokens(model: &Model) -> Tokens {
    let tokens = Tokens::new([ids(19), vec![9, 1, 30, 12, 5]]);
    let types = model.architecture().token_types as u32;
    if types == 0 {
        return tokens;
    }
    tokens.clone().types(&tokens.ids().iter().map(|id| id % types).collect::<Vec<_>>()).unwrap()
}

/// The logits for [`tokens`], or the hidden states of an encoder.
pub fn output(model: &Model) -> Tensor {
    let cx = Context::inference(model.parameters()[0].device(), None).unwrap();
    model.forward(&cx, &tokens(model)).unwrap().0
}

/// One tensor of a safetensors file.
#[derive(Clone, PartialEq)]
struct RawTensor {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

/// The tensors of a safetensors file, by name.
type StoredTensors = BTreeMap<String, RawTensor>;

fn read_tensors(path: &Path) -> StoredTensors {
    let bytes = fs::read(path).unwrap();
    let to_owned = |(name, view): (String, TensorView<'_>)| {
        (name, RawTensor { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() })
    };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(to_owned).collect()
}

/// A tensor that `transformers` computed for the fixture called `name`.
pub fn expected(name: &str, tensor: &str) -> Tensor {
    let RawTensor { shape, bytes, .. } = &read_tensors(&fixture(name).join("expected.safetensors"))[tensor];
    Tensor::from_bytes(&cpu(), shape, DType::F32, bytes).unwrap()
}

/// Asserts that every element is within 1e-4 of what `transformers` computed.
#[track_caller]
pub fn assert_matches(found: &Tensor, expected: &Tensor, case: impl std::fmt::Debug) {
    assert_eq!(found.shape(), expected.shape());
    let largest_error = values(found).iter().zip(values(expected)).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    assert!(largest_error.is_some_and(|largest_error| largest_error <= 1e-4), "{case:?} is off by {largest_error:?}");
}

/// Runs `work` on one rank, and on three with and without sequence parallelism.
fn on_every_layout(work: impl Fn(&Device, ModelOptions) -> Result<()> + Sync) {
    work(&cpu(), ModelOptions::default()).unwrap();
    for parallelism in Parallelism::BOTH {
        on_ranks(3, parallelism, |device, parallel| work(device, ModelOptions::default().parallel(parallel.clone())))
            .unwrap();
    }
}

/// A fixture's files in a temporary folder, for a test to edit.
struct FixtureCopy(TempDir);

impl FixtureCopy {
    fn of(name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for path in
            fs::read_dir(fixture(name)).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file())
        {
            fs::write(folder.path().join(path.file_name().unwrap()), fs::read(&path).unwrap()).unwrap();
        }
        Self(folder)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn edit_json(self, file: &str, change: impl FnOnce(&mut Value)) -> Self {
        let mut value = serde_json::from_slice(&fs::read(self.path(file)).unwrap()).unwrap();
        change(&mut value);
        fs::write(self.path(file), value.to_string()).unwrap();
        self
    }

    fn set_config(self, key: &str, value: Value) -> Self {
        self.edit_json("config.json", |config| config[key] = value)
    }

    fn edit_tensors(self, file: &str, change: impl FnOnce(&mut StoredTensors)) -> Self {
        let mut tensors = read_tensors(&self.path(file));
        change(&mut tensors);
        let views = tensors.iter().map(|(name, RawTensor { dtype, shape, bytes })| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &self.path(file)).unwrap();
        self
    }

    fn edit_weights(self, change: impl FnOnce(&mut StoredTensors)) -> Self {
        self.edit_tensors("model.safetensors", change)
    }

    fn load(&self) -> Result<Model> {
        Model::load(self.0.path(), &cpu(), &ModelOptions::default())
    }
}
