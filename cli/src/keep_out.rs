//! `--keep-out-of-fp8`: the linears that stay in `--dtype` under a recipe.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use ottava::Device;
use ottava::comm::Mesh;
use ottava::parallel::Pipeline;
use ottava::train::{Module, keep_out_of_fp8_across};

use crate::precision::Numerics;

/// The flag for linears that run in `--dtype` under an FP8 or FP4 precision.
#[derive(Args)]
pub struct KeepOutFlags {
    /// Run these linears without FP8 or FP4: a layer (layers.3), a linear (layers.3.self_attention.proj), or '*.fc2'
    #[arg(long, value_name = "PATH", num_args = 1.., value_delimiter = ',')]
    keep_out_of_fp8: Vec<String>,
}

impl KeepOutFlags {
    /// The part of [`Self::apply`] that can fail before a model has been loaded.
    pub fn check(&self, numerics: Numerics) -> Result<()> {
        let has_recipe = numerics.recipe.is_some();
        ensure!(has_recipe || self.keep_out_of_fp8.is_empty(), "--keep-out-of-fp8 needs an FP8 or FP4 --precision");
        Ok(())
    }

    /// Every rank calls it on its shard of the model.
    pub fn apply(&self, model: &impl Module, numerics: Numerics, pipeline: &Pipeline, device: &Device) -> Result<()> {
        self.check(numerics)?;
        let stages = Mesh::new(device, vec![pipeline.group().clone()])?;
        let kept_out = keep_out_of_fp8_across(model, &self.keep_out_of_fp8, &stages);
        kept_out.map(drop).map_err(|cause| anyhow!("--keep-out-of-fp8: {}", cause.details().message))
    }
}

/// The same for any order of the same patterns.
impl fmt::Display for KeepOutFlags {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let patterns: BTreeSet<_> = self.keep_out_of_fp8.iter().map(String::as_str).collect();
        if patterns.is_empty() { f.pad("not given") } else { f.pad(&Vec::from_iter(patterns).join(" ")) }
    }
}
