//! Whole models, against the tiny ones that `tests/models/make_fixtures.py` wrote with `transformers`.

mod adapters;
mod cache;
mod export;
mod import;
mod refusals;
mod sampling;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

pub use cache::in_chunks;
pub use ottava::models::*;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

use crate::common::*;

pub const DECODERS: [&str; 9] =
    ["gpt2", "gpt_neox", "gpt_neox_sequential", "llama", "llama_tied", "mistral", "mixtral", "qwen2", "qwen3"];
pub const ENCODERS: [&str; 2] = ["bert", "roberta"];
pub const STORED_IN_FP8: [&str; 3] = ["fp8_blocks", "fp8_channels", "fp8_tensors"];
const VOCABULARY: u32 = 61;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("models/fixtures").join(name)
}

pub fn load(name: &str, device: &Device) -> Model {
    Model::load(fixture(name), device, &ModelOptions::default()).unwrap()
}

pub fn ids(length: u32) -> Vec<u32> {
    (0..length).map(|index| (7 * index * index + 3) % VOCABULARY).collect()
}

/// The script's sequences.
pub fn tokens(model: &Model) -> Tokens {
    let tokens = Tokens::new([ids(19), vec![9, 1, 30, 12, 5]]);
    let Some(types) = Some(model.architecture().token_types as u32).filter(|&types| types > 0) else { return tokens };
    tokens.clone().types(&tokens.ids().iter().map(|id| id % types).collect::<Vec<_>>()).unwrap()
}

pub fn output(model: &Model) -> Tensor {
    let cx = Context::inference(model.parameters()[0].device(), None).unwrap();
    model.forward(&cx, &tokens(model)).unwrap().0
}

type Stored = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn read(path: &Path) -> Stored {
    let bytes = fs::read(path).unwrap();
    let own =
        |(name, view): (String, TensorView<'_>)| (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()));
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(own).collect()
}

pub fn expected(name: &str, tensor: &str) -> Tensor {
    let (_, shape, bytes) = &read(&fixture(name).join("expected.safetensors"))[tensor];
    Tensor::from_bytes(&cpu(), shape, DType::F32, bytes).unwrap()
}

/// Every element within 1e-4.
#[track_caller]
pub fn assert_matches(found: &Tensor, expected: &Tensor, what: impl std::fmt::Debug) {
    assert_eq!(found.shape(), expected.shape());
    let worst = values(found).iter().zip(values(expected)).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    assert!(worst.is_some_and(|worst| worst <= 1e-4), "{what:?} is off by {worst:?}");
}

/// Runs `work` on one rank, and on three in both layouts.
fn on_every_layout(work: impl Fn(&Device, ModelOptions) -> Result<()> + Sync) {
    work(&cpu(), ModelOptions::default()).unwrap();
    for layout in [Parallel::tensor, Parallel::sequence] {
        let run = |mesh: &Mesh| work(mesh.device(), ModelOptions::default().parallel(layout(mesh.group("tensor")?)));
        Mesh::run(&cpu(), &[("tensor", 3)], run).unwrap();
    }
}

/// A fixture's files, to change.
struct Copy(TempDir);

impl Copy {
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

    fn json(self, file: &str, change: impl FnOnce(&mut Value)) -> Self {
        let mut value = serde_json::from_slice(&fs::read(self.path(file)).unwrap()).unwrap();
        change(&mut value);
        fs::write(self.path(file), value.to_string()).unwrap();
        self
    }

    fn set(self, key: &str, value: Value) -> Self {
        self.json("config.json", |config| config[key] = value)
    }

    fn tensors(self, file: &str, change: impl FnOnce(&mut Stored)) -> Self {
        let mut all = read(&self.path(file));
        change(&mut all);
        let views = all
            .iter()
            .map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
        safetensors::serialize_to_file(views, None, &self.path(file)).unwrap();
        self
    }

    fn weights(self, change: impl FnOnce(&mut Stored)) -> Self {
        self.tensors("model.safetensors", change)
    }

    fn load(&self) -> Result<Model> {
        Model::load(self.0.path(), &cpu(), &ModelOptions::default())
    }
}
