//! `ottava bench`, whose results follow those of Microsoft's SuperBench. That tool's flags work too, some as aliases.
//!
//! Each benchmark implements [`benchmark::Benchmark`]. `timing` runs its cases, and `report` prints their metrics.

mod benchmark;
mod case_runner;
mod collectives;
mod compare;
mod dist_inference;
mod gemm;
mod kernels;
mod layer;
mod measurement;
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

use crate::explicit_flags::ExplicitFlags;
use crate::runtime::Runtime;
pub use metrics::read_metrics;

#[derive(Subcommand)]
pub enum BenchCommand {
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
    Compare(compare::CompareCommand),
}

impl BenchCommand {
    /// Returns whether every case ran and passed its checks.
    pub fn run(&self, runtime: &Runtime, explicit_flags: &ExplicitFlags) -> Result<bool> {
        match self {
            Self::Layer(bench) => bench.run(runtime),
            Self::Model(bench) => bench.run(runtime),
            Self::Gemm(bench) => bench.run(runtime),
            Self::Kernels(bench) => bench.run(runtime, explicit_flags),
            Self::Collectives(bench) => bench.run(runtime),
            Self::DistInference(bench) => bench.run(runtime, explicit_flags),
            Self::Compare(compare) => compare.run(runtime),
        }
    }

    pub fn data_parallel_size(&self) -> usize {
        if let Self::Model(bench) = self { bench.data_parallel } else { 1 }
    }
}
