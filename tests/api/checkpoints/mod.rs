//! Saving and loading checkpoints. This file has the small training run that the tests save.

mod damage;
mod names;
mod resuming;
mod sharing;

use std::path::{Path, PathBuf};

use ottava::checkpoint::{Checkpoint, Stored, UserState};
use ottava::optim::LossScaling;

use crate::common::*;

/// A small run in FP8 with dropout, fused QKV with groups, and a gated MLP.
pub struct TrainingRun<'a> {
    mesh: &'a Mesh,
    parallel: Parallel,
    layer: TransformerLayer,
    autocast: Autocast,
    optimizer: AdamW,
}

impl<'a> TrainingRun<'a> {
    pub fn new(mesh: &'a Mesh, dtype: DType) -> Self {
        let device = mesh.device();
        let data_group = mesh.group("data").unwrap_or_default();
        let parallel = Parallel::sequence(mesh.group("tensor").unwrap_or_default());
        let builder = TransformerLayer::builder(8, 12, 8)
            .gqa_groups(4)
            .kv_channels(2)
            .activation(Activation::SwiGlu)
            .init(Init::Normal(0.2));
        let layer = builder.parallel(parallel.clone()).build(Scope::new(device, 0).with_dtype(dtype)).unwrap();
        let recipe = Recipe::from(DelayedScaling::new(Format::Hybrid).history_len(4));
        let scaling = LossScaling::default().initial(2.0).growth_interval(3);
        let optimizer = AdamW::new([ParameterGroup::new(&layer)])
            .unwrap()
            .loss_scaling(scaling)
            .unwrap()
            .data_parallel(data_group.clone());
        Self {
            mesh,
            parallel,
            layer,
            autocast: Autocast::new(device, recipe).unwrap().data_parallel(data_group),
            optimizer,
        }
    }

    /// Each step's output over the whole sequence, and then the weights.
    pub fn train(&mut self, steps: usize) -> Vec<Tensor> {
        let device = self.mesh.device();
        let dtype = self.layer.parameters()[0].dtype();
        let mut results = Vec::new();
        for _ in 0..steps {
            let input = ops::cast(&random(device, &[6, 2, 8], self.autocast.steps()), dtype).unwrap();
            let output = self.autocast.step(&self.layer, |cx| {
                let input = ops::scatter_sequence(cx, &self.parallel, &input)?;
                let gradient = scaled(&input, self.optimizer.loss_scale().to_scalar()?);
                ops::gather_sequence(cx, &self.parallel, &forward_backward(cx, &self.layer, &input, &gradient)?[0])
            });
            self.optimizer.step(0.01).unwrap();
            results.push(output.unwrap());
        }
        [results, weights(&self.layer)].concat()
    }

    pub fn checkpoint(&mut self) -> Checkpoint<'_> {
        Checkpoint::new(&self.layer).optimizer(&mut self.optimizer).autocast(&self.autocast).mesh(self.mesh)
    }

    fn save(&mut self, folder: impl AsRef<Path>) {
        self.checkpoint().save(folder, &UserState::default()).unwrap();
    }
}

fn single_rank_mesh() -> Mesh {
    Mesh::new(&cpu(), Vec::new()).unwrap()
}

#[derive(Debug, PartialEq)]
struct StoredTensor {
    name: String,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

/// Every tensor of the checkpoint in `folder`, joined from its shards.
fn contents(folder: impl AsRef<Path>) -> Vec<StoredTensor> {
    let mesh = single_rank_mesh();
    let stored = Stored::open(folder, &mesh).unwrap();
    let read = |name| stored.read(name, mesh.device()).unwrap().to_bytes().unwrap();
    stored
        .tensors()
        .iter()
        .map(|(name, tensor)| StoredTensor { name: name.clone(), shape: tensor.shape.clone(), bytes: read(name) })
        .collect()
}

/// The paths of all files in and below `folder`, sorted.
fn files(folder: &Path) -> Vec<PathBuf> {
    let expand = |path: PathBuf| if path.is_dir() { files(&path) } else { vec![path] };
    let mut paths: Vec<_> =
        std::fs::read_dir(folder).unwrap().flat_map(|entry| expand(entry.unwrap().path())).collect();
    paths.sort();
    paths
}
