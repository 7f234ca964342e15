//! `ottava bench`.

mod layer;

use anyhow::Result;
use clap::Subcommand;

use crate::ranks::Shared;

#[derive(Subcommand)]
pub enum Bench {
    /// Times one TransformerLayer, without dropout or optimiser. The defaults are GPT-2's
    Layer(layer::LayerBench),
}

impl Bench {
    pub fn run(&self, shared: &Shared) -> Result<()> {
        match self {
            Self::Layer(bench) => bench.run(shared),
        }
    }
}
