//! `ottava bench`, whose flags and results follow SuperBench's.

mod collectives;
mod compare;
mod dist_inference;
mod gemm;
mod kernels;
mod layer;
mod metrics;
mod model;
mod ranges;
mod reference;
mod report;
mod sensors;
mod steps;
mod timing;

use anyhow::Result;
use clap::Subcommand;
use ottava::prelude::*;
use ottava::train::Placement;

use crate::idle_flags::Typed;
use crate::ranks::Shared;
pub use metrics::read_metrics;

#[derive(Subcommand)]
pub enum Bench {
    /// Times one TransformerLayer, without dropout or optimiser. The defaults are GPT-2's
    Layer(layer::LayerBench),
    /// Times the training or inference of BERT, GPT-2 or Llama
    Model(model::ModelBench),
    /// Times matrix products
    Gemm(gemm::GemmBench),
    /// Times a launch, copies, casts, norms, activations and attention
    Kernels(kernels::KernelsBench),
    /// Times the collectives over a range of sizes
    Collectives(collectives::CollectivesBench),
    /// Times layers of one computation, one collective and one activation
    #[command(alias = "dist_inference")]
    DistInference(dist_inference::DistInferenceBench),
    /// Lists the metrics of a result that are worse than a baseline's
    Compare(compare::Compare),
}

impl Bench {
    /// Whether every case ran and passed its checks.
    pub fn run(&self, shared: &Shared, typed: &Typed) -> Result<bool> {
        match self {
            Self::Layer(bench) => bench.run(shared),
            Self::Model(bench) => bench.run(shared),
            Self::Gemm(bench) => bench.run(shared),
            Self::Kernels(bench) => bench.check_flags(typed).and_then(|()| bench.run(shared)),
            Self::Collectives(bench) => bench.run(shared),
            Self::DistInference(bench) => {
                bench.note_idle_flags(typed);
                bench.run(shared)
            }
            Self::Compare(compare) => compare.run(shared),
        }
    }

    pub fn replicas(&self) -> usize {
        if let Self::Model(bench) = self { bench.data_parallel } else { 1 }
    }
}

/// Standard normal values, which the scope's path decides.
fn random(scope: &Scope, shape: &[usize]) -> ottava::Result<Tensor> {
    scope.parameter("random", shape, Init::Normal(1.0), Placement::default())?.value()
}

fn distinct<T: Copy + PartialEq>(values: &[T]) -> Vec<T> {
    values
        .iter()
        .enumerate()
        .filter(|(index, value)| !values[..*index].contains(value))
        .map(|(_, &value)| value)
        .collect()
}
