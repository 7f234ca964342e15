//! Turns `--precision` and the flags beside it into a dtype and a recipe.

use std::fmt;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::fp8::{CurrentScaling, DelayedScaling, Format, Fp8Attention, Mxfp4Scaling, Nvfp4Scaling, Recipe};
use ottava::{DType, Device};

use crate::flags::name_of;
use crate::runtime::is_gpu;

/// The default of `--dtype` on a CPU.
const CPU_DTYPE: DType = DType::F32;
/// The default of `--dtype` on a GPU.
const GPU_DTYPE: DType = DType::BF16;
const MAX_MARGIN: i64 = DelayedScaling::MAX_MARGIN as i64;

pub fn default_dtype(device: &Device) -> DType {
    if is_gpu(device) { GPU_DTYPE } else { CPU_DTYPE }
}

/// The default of `--precision` for a pretrained model.
pub fn default_precision(device: &Device) -> Precision {
    if is_gpu(device) { Precision::Bfloat16 } else { Precision::Float32 }
}

/// The values of `--precision`.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Precision {
    /// No FP8, and everything in 32 bits: the most exact
    #[value(alias = "fp32")]
    Float32,
    /// No FP8, and everything in 16 bits with float32's range
    #[value(alias = "bf16")]
    Bfloat16,
    /// No FP8, and everything in 16 bits with finer steps, but only up to 65504
    #[value(alias = "fp16")]
    Float16,
    /// E4M3 for inputs and weights, and E5M2 for gradients: the usual choice for training
    Fp8Hybrid,
    /// E4M3 for all operands, which has finer steps: for inference, or with scales by block
    #[value(name = "fp8_e4m3", alias = "fp8e4m3")]
    Fp8E4m3,
    /// E5M2 for all operands, which has more range but twice the rounding error
    #[value(name = "fp8_e5m2", alias = "fp8e5m2")]
    Fp8E5m2,
    /// 4 bits, with an E4M3 scale per 16 values: the more exact FP4
    Nvfp4,
    /// 4 bits, with a power of two per 32 values
    Mxfp4,
}

impl Precision {
    pub fn of_format(format: Format) -> Self {
        match format {
            Format::E4M3 => Self::Fp8E4m3,
            Format::E5M2 => Self::Fp8E5m2,
            _ => Self::Fp8Hybrid,
        }
    }

    fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8Hybrid | Self::Fp8E4m3 | Self::Fp8E5m2)
    }

    fn is_fp4(self) -> bool {
        matches!(self, Self::Nvfp4 | Self::Mxfp4)
    }

    /// How SuperBench spells it in the names of metrics, such as `bf16`.
    pub fn metric_prefix(self) -> String {
        name_of(&self).replace("bfloat", "bf").replace("float", "fp")
    }
}

/// The values of `--recipe`.
#[derive(Clone, Copy, ValueEnum)]
enum RecipeName {
    /// One scale per tensor, from the amaxes of earlier steps: the fastest
    Delayed,
    /// One scale per tensor, from its own amax, so that nothing is clipped
    Current,
    /// One scale per 128 values, so that an outlier harms only its own block
    Block,
    /// One scale per 32 values
    Mxfp8,
}

/// The value of `--recipe` that selects `recipe`, or for FP4 that of `--precision`.
pub fn recipe_name(recipe: Recipe) -> &'static str {
    match recipe {
        Recipe::Delayed(_) => "delayed",
        Recipe::Current(_) => "current",
        Recipe::Block { .. } => "block",
        Recipe::Nvfp4(_) => "nvfp4",
        Recipe::Mxfp4(_) => "mxfp4",
        _ => "mxfp8",
    }
}

/// The flags that select a recipe of this kind and format.
pub fn recipe_flags(recipe: Recipe) -> String {
    match recipe.format() {
        Format::E2M1 => format!("--precision {}", recipe_name(recipe)),
        format => format!("--precision {} --recipe {}", name_of(&Precision::of_format(format)), recipe_name(recipe)),
    }
}

/// The flags that have switched off parts of an FP4 recipe.
pub fn fp4_flags(recipe: Recipe) -> Vec<&'static str> {
    if recipe.format() != Format::E2M1 {
        return Vec::new();
    }
    let transform = (!recipe.has_hadamard_transform()).then_some("--no-hadamard-transform");
    let rounding = (!recipe.rounds_stochastically()).then_some("--no-stochastic-rounding");
    transform.into_iter().chain(rounding).collect()
}

/// The values of `--fp8-attention`.
#[derive(Clone, Copy, ValueEnum)]
enum AttentionName {
    /// Cast its inputs, probabilities and output, as Transformer Engine's fp8_dpa does
    Dpa,
    /// The same, but leave the output to the projection's cast, as its fp8_mha does
    Mha,
}

/// The values of `--dtype`.
#[derive(Clone, Copy, ValueEnum)]
pub enum DTypeName {
    /// 32 bits: the most exact
    #[value(alias = "fp32")]
    Float32,
    /// 16 bits with float32's range
    #[value(alias = "bf16")]
    Bfloat16,
    /// 16 bits with finer steps, but only up to 65504
    #[value(alias = "fp16")]
    Float16,
}

impl From<DTypeName> for DType {
    fn from(name: DTypeName) -> Self {
        match name {
            DTypeName::Float32 => Self::F32,
            DTypeName::Bfloat16 => Self::BF16,
            DTypeName::Float16 => Self::F16,
        }
    }
}

/// The flags that settle what an FP8 or FP4 precision leaves open.
#[derive(Args)]
pub struct RecipeFlags {
    /// Where FP8 scales come from [default: delayed]
    #[arg(long, ignore_case = true)]
    recipe: Option<RecipeName>,
    /// The type of weights and activations around FP8 and FP4 GEMMs [default: float32 on a CPU, bfloat16 on a GPU]
    #[arg(long, ignore_case = true)]
    dtype: Option<DTypeName>,
    /// Let FP8 tensor cores keep the forward products' sums, under the delayed or the current recipe
    #[arg(long)]
    pub fast_accumulation: bool,
    /// Leave room for values up to 2^N times the amax of earlier steps, under the delayed recipe [default: 0]
    #[arg(long, allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(-MAX_MARGIN..=MAX_MARGIN))]
    margin: Option<i32>,
    /// Run attention's forward pass in FP8 too, which is faster only on Hopper [default: off]
    #[arg(long, ignore_case = true, value_name = "PART")]
    fp8_attention: Option<AttentionName>,
    /// Under FP4, cast the operands of weight gradients as they are
    #[arg(long)]
    no_hadamard_transform: bool,
    /// Under FP4, round gradients to nearest
    #[arg(long)]
    no_stochastic_rounding: bool,
}

/// A precision, with the dtype and the recipe that it stands for.
#[derive(Clone, Copy)]
pub struct Numerics {
    pub precision: Precision,
    /// The dtype of the weights and the activations. Under a recipe, the operands of GEMMs are cast from it.
    pub dtype: DType,
    pub recipe: Option<Recipe>,
}

impl RecipeFlags {
    /// Those that were given, for another command line.
    pub fn as_given(&self) -> Vec<String> {
        let recipe = self.recipe.map(|recipe| ["--recipe".to_owned(), name_of(&recipe)]);
        let dtype = self.dtype.map(|dtype| ["--dtype".to_owned(), name_of(&dtype)]);
        let margin = self.margin.map(|margin| ["--margin".to_owned(), margin.to_string()]);
        let attention = self.fp8_attention.map(|part| ["--fp8-attention".to_owned(), name_of(&part)]);
        let with_values = [recipe, dtype, margin, attention].into_iter().flatten().flatten();
        let switches = [
            self.fast_accumulation.then_some("--fast-accumulation"),
            self.no_hadamard_transform.then_some("--no-hadamard-transform"),
            self.no_stochastic_rounding.then_some("--no-stochastic-rounding"),
        ];
        with_values.chain(switches.into_iter().flatten().map(str::to_owned)).collect()
    }

    pub fn resolve(&self, device: &Device, precision: Precision) -> Result<Numerics> {
        Ok(self.resolve_all(default_dtype(device), &[precision])?[0])
    }

    /// Like [`Self::resolve`], for a GPU that this machine need not have.
    pub fn resolve_for_gpu(&self, precision: Precision) -> Result<Numerics> {
        Ok(self.resolve_all(GPU_DTYPE, &[precision])?[0])
    }

    /// Resolves each of `precisions`. A flag is an error only if it applies to none of them.
    pub fn resolve_all(&self, default_dtype: DType, precisions: &[Precision]) -> Result<Vec<Numerics>> {
        let has_per_tensor_scales = matches!(self.recipe, None | Some(RecipeName::Delayed | RecipeName::Current));
        ensure!(
            !self.fast_accumulation || has_per_tensor_scales,
            "--fast-accumulation needs one scale per tensor; use --recipe delayed or current"
        );
        let is_delayed = matches!(self.recipe, None | Some(RecipeName::Delayed));
        ensure!(self.margin.is_none() || is_delayed, "--margin is for the delayed recipe; the others clip nothing");

        let requested_dtype = self.dtype.map(DType::from);
        let resolve = |&precision: &Precision| {
            let without_fp8 = |dtype| Numerics { precision, dtype, recipe: None };
            let with_recipe = |recipe: Recipe| Numerics {
                precision,
                dtype: requested_dtype.unwrap_or(default_dtype),
                recipe: Some(recipe.with_fp8_attention(self.attention())),
            };
            let with_fp8 = |format| with_recipe(self.recipe_with(format));
            match precision {
                Precision::Float32 => without_fp8(DType::F32),
                Precision::Bfloat16 => without_fp8(DType::BF16),
                Precision::Float16 => without_fp8(DType::F16),
                Precision::Fp8Hybrid => with_fp8(Format::Hybrid),
                Precision::Fp8E4m3 => with_fp8(Format::E4M3),
                Precision::Fp8E5m2 => with_fp8(Format::E5M2),
                Precision::Nvfp4 => with_recipe(
                    Nvfp4Scaling::default()
                        .hadamard_transform(!self.no_hadamard_transform)
                        .stochastic_rounding(!self.no_stochastic_rounding)
                        .into(),
                ),
                Precision::Mxfp4 => with_recipe(
                    Mxfp4Scaling::default()
                        .hadamard_transform(!self.no_hadamard_transform)
                        .stochastic_rounding(!self.no_stochastic_rounding)
                        .into(),
                ),
            }
        };
        let resolved: Vec<_> = precisions.iter().map(resolve).collect();

        if !precisions.iter().any(|precision| precision.is_fp4()) {
            ensure!(!self.no_hadamard_transform, "--no-hadamard-transform needs --precision nvfp4 or mxfp4");
            ensure!(!self.no_stochastic_rounding, "--no-stochastic-rounding needs --precision nvfp4 or mxfp4");
        }
        if !precisions.iter().any(|precision| precision.is_fp8()) {
            ensure!(self.recipe.is_none(), "--recipe needs an FP8 --precision");
            ensure!(self.margin.is_none(), "--margin needs an FP8 --precision");
            ensure!(!self.fast_accumulation, "--fast-accumulation needs an FP8 --precision");
        }
        if resolved.iter().all(|numerics| numerics.recipe.is_none()) {
            ensure!(self.fp8_attention.is_none(), "--fp8-attention needs an FP8 or FP4 --precision");
            ensure!(
                requested_dtype.is_none_or(|dtype| resolved.iter().all(|numerics| numerics.dtype == dtype)),
                "--dtype contradicts --precision; it is for FP8 and FP4 precisions"
            );
        }
        Ok(resolved)
    }

    fn attention(&self) -> Fp8Attention {
        match self.fp8_attention {
            None => Fp8Attention::Off,
            Some(AttentionName::Dpa) => Fp8Attention::DotProduct,
            Some(AttentionName::Mha) => Fp8Attention::Multihead,
        }
    }

    fn recipe_with(&self, format: Format) -> Recipe {
        match self.recipe.unwrap_or(RecipeName::Delayed) {
            RecipeName::Delayed => DelayedScaling::new(format)
                .margin(self.margin.unwrap_or(0))
                .fast_accumulation(self.fast_accumulation)
                .into(),
            RecipeName::Current => CurrentScaling::new(format).fast_accumulation(self.fast_accumulation).into(),
            RecipeName::Block => Recipe::block(format),
            RecipeName::Mxfp8 => Recipe::mxfp8(format),
        }
    }
}

impl fmt::Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = name_of(&self.precision);
        if let Some(recipe) = self.recipe {
            let mut details = Vec::new();
            if self.precision.is_fp8() {
                details.push(recipe_name(recipe).to_owned());
            }
            if recipe.margin() != 0 {
                details.push(format!("margin {}", recipe.margin()));
            }
            details.extend(fp4_flags(recipe).into_iter().map(str::to_owned));
            match recipe.fp8_attention() {
                Fp8Attention::DotProduct => details.push("--fp8-attention dpa".to_owned()),
                Fp8Attention::Multihead => details.push("--fp8-attention mha".to_owned()),
                _ => {}
            }
            details.push(self.dtype.to_string());
            text += &format!(" ({})", details.join(", "));
        }
        f.pad(&text)
    }
}
