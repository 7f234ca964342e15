//! The list of checks: each workload with its types, its recipe and its tolerance.

use std::fmt;

use ottava::prelude::*;
use ottava::{GemmKernel, Result};

use super::workloads::{self, Inputs};
use crate::flags::recipe_name;
use crate::tolerance::{FP8_LAYER, of_rounding};

#[derive(Clone, Copy)]
pub struct Probe {
    pub family: &'static str,
    pub dtype: DType,
    pub recipe: Option<Recipe>,
    /// The GEMM kernel that it pins.
    pub gemm: Option<GemmKernel>,
    /// The allowed error, as a share of each result's norm. Unless it is zero, that of FP8 sums is added.
    pub tolerance: f64,
    pub run: Run,
}

type Run = fn(&Inputs<'_>) -> Result<Vec<Tensor>>;

/// Those that are mostly products run again with each of `pins`.
pub fn all(pins: &[GemmKernel]) -> Vec<Probe> {
    let mut all = without_recipe();
    all.extend(under_recipes());
    let products: Vec<_> =
        all.iter().copied().filter(|probe| ["gemm", "fp8 gemm", "fp8 mlp"].contains(&probe.family)).collect();
    for &kernel in pins {
        all.extend(products.iter().map(|&probe| Probe { gemm: Some(kernel), ..probe }));
    }
    all
}

impl Probe {
    fn new(family: &'static str, run: Run, dtype: DType) -> Self {
        Self { family, dtype, recipe: None, gemm: None, tolerance: of_rounding(dtype), run }
    }

    fn under(self, recipe: Recipe) -> Self {
        Self { recipe: Some(recipe), ..self }
    }

    fn within(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }
}

fn without_recipe() -> Vec<Probe> {
    let in_every_dtype: [(_, Run); 12] = [
        ("gemm", workloads::gemm),
        ("compressed gemm", workloads::compressed_gemm),
        ("norm", workloads::norm),
        ("activation", workloads::activation),
        ("attention", workloads::attention),
        ("decoding", workloads::decoding),
        ("operations", workloads::operations),
        ("embedding, loss", workloads::embedding_and_loss),
        ("experts", workloads::experts),
        ("optimiser", workloads::optimiser),
        ("layer", workloads::layer),
        ("graph", workloads::graph),
    ];
    let mut all = Vec::new();
    for (family, run) in in_every_dtype {
        all.extend([DType::F32, DType::BF16, DType::F16].map(|dtype| Probe::new(family, run, dtype)));
    }
    all.push(Probe::new("dropout", workloads::dropout, DType::F32).within(0.0));
    all.push(Probe::new("shards", workloads::shards, DType::F32));
    all.push(Probe::new("peak rates", workloads::peak_rates, DType::F32));
    all
}

fn under_recipes() -> Vec<Probe> {
    let recipes = [
        Recipe::delayed(Format::Hybrid),
        Recipe::current(Format::E5M2),
        Recipe::block(Format::E4M3),
        Recipe::mxfp8(Format::Hybrid),
    ];
    let in_every_recipe = [
        Probe::new("cast", workloads::cast, DType::F32).within(0.0),
        Probe::new("fp8 gemm", workloads::gemm, DType::F32),
        Probe::new("fp8 experts", workloads::experts, DType::F32).within(FP8_LAYER),
        Probe::new("fp8 layer", workloads::layer, DType::F32).within(FP8_LAYER),
    ];
    let mut all: Vec<_> =
        in_every_recipe.into_iter().flat_map(|probe| recipes.map(|recipe| probe.under(recipe))).collect();
    all.push(Probe::new("fp8 mlp", workloads::mlp, DType::BF16).under(recipes[0]).within(FP8_LAYER));
    all.push(Probe::new("fp8 norm", workloads::norm_and_linear, DType::BF16).under(recipes[0]).within(FP8_LAYER));
    all.push(Probe::new("health", workloads::health, DType::F32).under(recipes[0]).within(0.0));
    all
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.recipe {
            Some(recipe) => write!(f, "{} ({}, {:?})", self.family, recipe_name(recipe), recipe.format())?,
            None => write!(f, "{} ({})", self.family, self.dtype)?,
        }
        self.gemm.map_or(Ok(()), |kernel| write!(f, " through {kernel}"))
    }
}
