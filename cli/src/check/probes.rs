//! The list of probes. A probe is one workload with a dtype, a recipe and a tolerance.

use std::fmt;

use anyhow::Result;
use ottava::fp8::Fp8Attention;
use ottava::prelude::*;
use ottava::{AttentionProducts, GemmKernel};

use super::operations;
use super::workloads::{self, Setup, Workload};
use crate::precision::recipe_name;
use crate::runtime::Runtime;
use crate::tolerance::{FP8_LAYER_TOLERANCE, rounding_tolerance};

/// The families that consist mostly of GEMMs, and so run again with each pinned kernel.
const GEMM_FAMILIES: [&str; 4] = ["gemm", "fp8 gemm", "fp8 mlp", "fp4 gemm"];
/// The tolerance of results that must be the same on every device.
const EXACT: f64 = 0.0;
/// A tiny difference in a probability or an output can make it round to the other of its two E4M3 neighbours, which is
/// up to an eighth of the value away.
const FP8_ATTENTION_TOLERANCE: f64 = 0.04;

#[derive(Clone, Copy)]
pub struct Probe {
    /// The family of kernels that it tests, which starts its name.
    pub family: &'static str,
    workload: Workload,
    dtype: DType,
    pub recipe: Option<Recipe>,
    pub pinned_gemm: Option<GemmKernel>,
    pub attention_products: Option<AttentionProducts>,
    /// Relative to each result's norm. Unless it is zero, the error of the device's FP8 accumulation is added to it.
    pub tolerance: f64,
}

impl Probe {
    fn new(family: &'static str, workload: Workload, dtype: DType) -> Self {
        Self {
            family,
            workload,
            dtype,
            recipe: None,
            pinned_gemm: None,
            attention_products: None,
            tolerance: rounding_tolerance(dtype),
        }
    }

    fn with_recipe(self, recipe: Recipe) -> Self {
        Self { recipe: Some(recipe), ..self }
    }

    fn with_tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    /// Runs the workload on `device`, and returns the values of every result of every rank in this process.
    pub fn run(&self, runtime: &Runtime, device: &Device) -> Result<Vec<Vec<f32>>> {
        let by_rank = runtime.run_on_ranks(device, runtime.tp_size, |device, parallel| {
            let setup = Setup { device, parallel, seed: runtime.seed, dtype: self.dtype, recipe: self.recipe };
            let results = (self.workload)(&setup)?;
            Ok(results.iter().map(Tensor::to_f32).collect::<Result<Vec<_>, _>>()?)
        })?;
        Ok(by_rank.concat())
    }
}

/// Every probe, followed by those of [`GEMM_FAMILIES`] again for each of `gemm_kernels`.
pub fn all_probes(gemm_kernels: &[GemmKernel]) -> Vec<Probe> {
    let mut probes = high_precision_probes();
    probes.extend(fp8_probes());
    probes.extend(fp4_probes());
    let gemm_probes: Vec<_> = probes.iter().copied().filter(|probe| GEMM_FAMILIES.contains(&probe.family)).collect();
    for &kernel in gemm_kernels {
        probes.extend(gemm_probes.iter().map(|&probe| Probe { pinned_gemm: Some(kernel), ..probe }));
    }
    if gemm_kernels.contains(&GemmKernel::Multistage) {
        let pin = |probe| Probe { pinned_gemm: Some(GemmKernel::Multistage), ..probe };
        probes.extend(other_multistage_probes().into_iter().map(pin));
    }
    if gemm_kernels.contains(&GemmKernel::Hopper) {
        let experts =
            Probe::new("fp8 experts", workloads::aligned_experts, DType::F32).with_tolerance(FP8_LAYER_TOLERANCE);
        probes.push(Probe {
            pinned_gemm: Some(GemmKernel::Hopper),
            ..experts.with_recipe(Recipe::mxfp8(Format::Hybrid))
        });
    }
    probes
}

/// The multistage kernels that [`GEMM_FAMILIES`] do not reach. Each pair of FP8 types has its own for each recipe.
fn other_multistage_probes() -> Vec<Probe> {
    let gemm = Probe::new("fp8 gemm", workloads::gemm, DType::F32);
    let fast = |format| {
        Probe { family: "fast fp8 gemm", ..gemm }
            .with_recipe(CurrentScaling::new(format).fast_accumulation(true).into())
    };
    let experts = Probe::new("fp8 experts", workloads::experts, DType::F32).with_tolerance(FP8_LAYER_TOLERANCE);
    // On sm_120, only grouped GEMMs take Ada's kernels for MXFP8.
    let aligned_experts = Probe { workload: workloads::aligned_experts, ..experts };
    vec![
        gemm.with_recipe(Recipe::block(Format::Hybrid)),
        gemm.with_recipe(Recipe::block(Format::E5M2)),
        gemm.with_recipe(Recipe::mxfp8(Format::E5M2)),
        fast(Format::E4M3),
        fast(Format::E5M2),
        Probe::new("attention", workloads::attention, DType::BF16),
        Probe::new("attention", workloads::attention, DType::F16),
        experts.with_recipe(Recipe::block(Format::E4M3)),
        aligned_experts.with_recipe(Recipe::mxfp8(Format::Hybrid)),
        aligned_experts.with_recipe(Recipe::mxfp8(Format::E5M2)),
    ]
}

/// Attention again, in the dtypes for which Hopper has a backward pass with five products.
pub fn five_product_probes() -> [Probe; 2] {
    [DType::BF16, DType::F16].map(|dtype| Probe {
        attention_products: Some(AttentionProducts::Five),
        ..Probe::new("attention", workloads::attention, dtype)
    })
}

fn high_precision_probes() -> Vec<Probe> {
    let in_every_dtype: [(_, Workload); 18] = [
        ("gemm", workloads::gemm),
        ("compressed gemm", workloads::compressed_gemm),
        ("norm", workloads::norm),
        ("activation", workloads::activation),
        ("attention", workloads::attention),
        ("decoding", workloads::decoding),
        ("operations", workloads::operations),
        ("rope angles", workloads::rope_angles),
        ("functions", operations::functions),
        ("along an axis", operations::along_axis),
        ("batched gemm", operations::batched_gemm),
        ("embedding, loss", workloads::embedding_and_loss),
        ("experts", workloads::experts),
        ("routing", workloads::routing),
        ("optimiser", workloads::optimizer),
        ("small optimisers", workloads::small_optimizers),
        ("layer", workloads::layer),
        ("graph", workloads::graph),
    ];
    let mut probes = Vec::new();
    for (family, workload) in in_every_dtype {
        probes.extend([DType::F32, DType::BF16, DType::F16].map(|dtype| Probe::new(family, workload, dtype)));
    }
    probes.extend([
        Probe::new("dropout", workloads::dropout, DType::F32).with_tolerance(EXACT),
        Probe::new("dropout", workloads::dropout, DType::BF16).with_tolerance(EXACT),
        Probe::new("dropout", workloads::dropout, DType::F16).with_tolerance(EXACT),
        Probe::new("shards", workloads::shards, DType::F32),
        Probe::new("peak rates", workloads::peak_rates, DType::F32),
    ]);
    probes
}

fn fp8_probes() -> Vec<Probe> {
    let delayed = Recipe::delayed(Format::Hybrid);
    let recipes = [delayed, Recipe::current(Format::E5M2), Recipe::block(Format::E4M3), Recipe::mxfp8(Format::Hybrid)];
    let in_every_recipe = [
        Probe::new("cast", workloads::cast, DType::F32).with_tolerance(EXACT),
        Probe::new("bfloat16 cast", workloads::cast, DType::BF16).with_tolerance(EXACT),
        Probe::new("float16 cast", workloads::cast, DType::F16).with_tolerance(EXACT),
        Probe::new("fp8 gemm", workloads::gemm, DType::F32),
        Probe::new("fp8 experts", workloads::experts, DType::F32).with_tolerance(FP8_LAYER_TOLERANCE),
        Probe::new("fp8 layer", workloads::layer, DType::F32).with_tolerance(FP8_LAYER_TOLERANCE),
    ];
    let only_delayed = [
        Probe::new("fp8 mlp", workloads::mlp, DType::BF16).with_tolerance(FP8_LAYER_TOLERANCE),
        Probe::new("fp8 norm", workloads::norm_and_linear, DType::BF16).with_tolerance(FP8_LAYER_TOLERANCE),
        Probe::new("health", workloads::health, DType::F32).with_tolerance(EXACT),
    ];
    let mut probes = Vec::new();
    for probe in in_every_recipe {
        probes.extend(recipes.map(|recipe| probe.with_recipe(recipe)));
    }
    probes.extend(only_delayed.map(|probe| probe.with_recipe(delayed)));
    for dtype in [DType::BF16, DType::F16] {
        let family = if dtype == DType::BF16 { "fp8 attention" } else { "float16 fp8 attention" };
        let attention = Probe::new(family, workloads::fp8_attention, dtype);
        probes.push(
            attention
                .with_recipe(delayed.with_fp8_attention(Fp8Attention::Multihead))
                .with_tolerance(FP8_ATTENTION_TOLERANCE),
        );
    }
    probes
}

fn fp4_probes() -> Vec<Probe> {
    let in_both_recipes = [
        Probe::new("fp4 cast", workloads::cast, DType::F32).with_tolerance(EXACT),
        Probe::new("bfloat16 fp4 cast", workloads::cast, DType::BF16).with_tolerance(EXACT),
        Probe::new("fp4 gemm", workloads::fp4_gemm, DType::F32),
        Probe::new("fp4 experts", workloads::experts, DType::F32).with_tolerance(FP8_LAYER_TOLERANCE),
    ];
    in_both_recipes
        .iter()
        .flat_map(|probe| [Recipe::nvfp4(), Recipe::mxfp4()].map(|recipe| probe.with_recipe(recipe)))
        .collect()
}

/// The name that `ottava check` prints, and that `--only` searches.
impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.recipe {
            Some(recipe) => write!(f, "{} ({}, {:?})", self.family, recipe_name(recipe), recipe.format())?,
            None => write!(f, "{} ({})", self.family, self.dtype)?,
        }
        if let Some(kernel) = self.pinned_gemm {
            write!(f, " through {kernel}")?;
        }
        if let Some(products) = self.attention_products {
            write!(f, " with {products} products")?;
        }
        Ok(())
    }
}
