//! The flags that choose what each layer runs again in its backward pass.

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use ottava::prelude::Recompute;

use crate::flags::{at_least_one, name_of};

#[derive(Args)]
pub struct RecomputeFlags {
    /// Save memory by running this part of each layer again in the backward pass
    #[arg(
        long,
        value_name = "PART",
        ignore_case = true,
        num_args = 0..=1,
        default_value = "nothing",
        default_missing_value = "layer"
    )]
    recompute: RecomputeName,
    /// The same for runs of layers in their order, such as layer:12,nothing:20
    #[arg(
        long,
        value_name = "PART:N,..",
        value_delimiter = ',',
        conflicts_with = "recompute",
        value_parser = parse_run
    )]
    recompute_by_layer: Vec<LayerRun>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RecomputeName {
    Nothing,
    Attention,
    Layer,
}

/// Consecutive layers that recompute the same part.
#[derive(Clone, Copy)]
struct LayerRun {
    part: RecomputeName,
    layers: usize,
}

fn parse_run(text: &str) -> Result<LayerRun> {
    let (part, layers) = text.split_once(':').context("use a part and a count of layers, such as layer:12")?;
    let ignore_case = true;
    let part = RecomputeName::from_str(part, ignore_case).map_err(|_| anyhow!("use nothing, attention or layer"))?;
    Ok(LayerRun { part, layers: at_least_one(layers)? })
}

impl RecomputeName {
    pub fn of(recompute: Recompute) -> Self {
        Self::value_variants().iter().copied().find(|name| name.recompute() == recompute).unwrap_or(Self::Nothing)
    }

    fn recompute(self) -> Recompute {
        match self {
            Self::Nothing => Recompute::Nothing,
            Self::Attention => Recompute::Attention,
            Self::Layer => Recompute::Layer,
        }
    }
}

impl RecomputeFlags {
    /// The choice for each of a model's `layers`.
    pub fn by_layer(&self, layers: usize) -> Result<Vec<Recompute>> {
        if self.recompute_by_layer.is_empty() {
            return Ok(vec![self.recompute.recompute(); layers]);
        }
        let listed = self.recompute_by_layer.iter().fold(0, |total: usize, run| total.saturating_add(run.layers));
        ensure!(listed == layers, "--recompute-by-layer lists {listed} layers, but the model has {layers}");
        Ok(self.recompute_by_layer.iter().flat_map(|run| vec![run.part.recompute(); run.layers]).collect())
    }

    /// The value of whichever flag was given.
    pub fn describe(&self) -> String {
        let runs: Vec<_> =
            self.recompute_by_layer.iter().map(|run| format!("{}:{}", name_of(&run.part), run.layers)).collect();
        if runs.is_empty() { name_of(&self.recompute) } else { runs.join(",") }
    }
}
