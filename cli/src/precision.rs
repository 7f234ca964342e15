//! Turns `--precision`, `--recipe`, `--dtype` and `--fast-accumulation` into a dtype and an FP8 recipe.

use std::fmt;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::fp8::{CurrentScaling, DelayedScaling, Format, Recipe};
use ottava::{DType, Device};

use crate::flags::name_of;
use crate::runtime::is_gpu;

/// The default of `--dtype` on a CPU.
const CPU_DTYPE: DType = DType::F32;
/// The default of `--dtype` on a GPU.
const GPU_DTYPE: DType = DType::BF16;

pub fn default_dtype(device: &Device) -> DType {
    if is_gpu(device) { GPU_DTYPE } else { CPU_DTYPE }
}

/// The values of `--precision`.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Precision {
    #[value(alias = "fp32")]
    Float32,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(alias = "fp16")]
    Float16,
    Fp8Hybrid,
    #[value(name = "fp8_e4m3")]
    Fp8E4m3,
    #[value(name = "fp8_e5m2")]
    Fp8E5m2,
}

impl Precision {
    /// How SuperBench spells it in the names of metrics, such as `bf16`.
    pub fn metric_prefix(self) -> String {
        name_of(&self).replace("bfloat", "bf").replace("float", "fp")
    }
}

/// The values of `--recipe`.
#[derive(Clone, Copy, ValueEnum)]
enum RecipeName {
    Delayed,
    Current,
    Block,
    Mxfp8,
}

/// The value of `--recipe` that selects `recipe`.
pub fn recipe_name(recipe: Recipe) -> &'static str {
    match recipe {
        Recipe::Delayed(_) => "delayed",
        Recipe::Current(_) => "current",
        Recipe::Block { .. } => "block",
        _ => "mxfp8",
    }
}

/// The values of `--dtype`.
#[derive(Clone, Copy, ValueEnum)]
pub enum DTypeName {
    Float32,
    Bfloat16,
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

/// The flags that settle what an FP8 precision leaves open.
#[derive(Args)]
pub struct Fp8Flags {
    /// Where FP8 scales come from [default: delayed]
    #[arg(long, ignore_case = true)]
    recipe: Option<RecipeName>,
    /// The type around the FP8 GEMMs [default: float32 on a CPU, bfloat16 on a GPU]
    #[arg(long, ignore_case = true)]
    dtype: Option<DTypeName>,
    /// Let FP8 tensor cores keep the forward products' sums, under the delayed or the current recipe
    #[arg(long)]
    pub fast_accumulation: bool,
}

/// A precision, with the dtype and the recipe that it stands for.
#[derive(Clone, Copy)]
pub struct Numerics {
    pub precision: Precision,
    /// The dtype of the weights and the activations. Under a recipe, the operands of GEMMs are cast from it.
    pub dtype: DType,
    pub recipe: Option<Recipe>,
}

impl Fp8Flags {
    pub fn resolve(&self, device: &Device, precision: Precision) -> Result<Numerics> {
        Ok(self.resolve_all(default_dtype(device), &[precision])?[0])
    }

    /// Like [`Self::resolve`], for a GPU that this machine need not have.
    pub fn resolve_for_gpu(&self, precision: Precision) -> Result<Numerics> {
        Ok(self.resolve_all(GPU_DTYPE, &[precision])?[0])
    }

    /// Resolves each of `precisions`. An FP8 flag is an error only if none of them is FP8.
    pub fn resolve_all(&self, default_dtype: DType, precisions: &[Precision]) -> Result<Vec<Numerics>> {
        let has_per_tensor_scales = matches!(self.recipe, None | Some(RecipeName::Delayed | RecipeName::Current));
        ensure!(
            !self.fast_accumulation || has_per_tensor_scales,
            "--fast-accumulation needs one scale per tensor; use --recipe delayed or current"
        );

        let requested_dtype = self.dtype.map(DType::from);
        let resolve = |&precision: &Precision| {
            let without_fp8 = |dtype| Numerics { precision, dtype, recipe: None };
            let with_fp8 = |format| Numerics {
                precision,
                dtype: requested_dtype.unwrap_or(default_dtype),
                recipe: Some(self.recipe_with(format)),
            };
            match precision {
                Precision::Float32 => without_fp8(DType::F32),
                Precision::Bfloat16 => without_fp8(DType::BF16),
                Precision::Float16 => without_fp8(DType::F16),
                Precision::Fp8Hybrid => with_fp8(Format::Hybrid),
                Precision::Fp8E4m3 => with_fp8(Format::E4M3),
                Precision::Fp8E5m2 => with_fp8(Format::E5M2),
            }
        };
        let resolved: Vec<_> = precisions.iter().map(resolve).collect();

        let uses_fp8 = resolved.iter().any(|numerics| numerics.recipe.is_some());
        if !uses_fp8 {
            ensure!(self.recipe.is_none(), "--recipe needs an FP8 --precision");
            ensure!(!self.fast_accumulation, "--fast-accumulation needs an FP8 --precision");
            ensure!(
                requested_dtype.is_none_or(|dtype| resolved.iter().all(|numerics| numerics.dtype == dtype)),
                "--dtype contradicts --precision; it is for FP8 precisions"
            );
        }
        Ok(resolved)
    }

    fn recipe_with(&self, format: Format) -> Recipe {
        match self.recipe.unwrap_or(RecipeName::Delayed) {
            RecipeName::Delayed => DelayedScaling::new(format).fast_accumulation(self.fast_accumulation).into(),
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
            text += &format!(" ({}, {})", recipe_name(recipe), self.dtype);
        }
        f.pad(&text)
    }
}
