//! The flags that several commands take.

use std::ffi::OsString;
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use ottava::fp8::{CurrentScaling, DelayedScaling, Format, Recipe};
use ottava::{DType, Device};

/// Lets `--seq_len` stand for `--seq-len`.
pub fn with_hyphens(arguments: impl Iterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    let mut only_values = false;
    let mut is_text = false;
    arguments.map(move |argument| {
        let is_value = only_values || is_text;
        only_values |= argument == "--" && !is_text;
        is_text = !is_value && (argument == "--prompt" || argument == "--system");
        match argument.to_str().filter(|text| text.starts_with("--") && !is_value) {
            Some(flag) => {
                let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
                (name.replace('_', "-") + value).into()
            }
            None => argument,
        }
    })
}

pub fn at_least_one(text: &str) -> Result<usize> {
    let number = text.parse()?;
    ensure!(number > 0, "use at least 1");
    Ok(number)
}

/// For `--seq-len` and `--batch-size`.
pub fn check_batch(seq_len: usize, batch_size: usize) -> Result<()> {
    const MAX_TOKENS: usize = 1 << 24;
    ensure!(
        seq_len.saturating_mul(batch_size) <= MAX_TOKENS,
        "--seq-len times --batch-size is too large; the limit is {MAX_TOKENS} tokens"
    );
    Ok(())
}

/// The default for `--dtype`.
pub fn preferred_dtype(device: &Device) -> DType {
    default_dtype(device.card_name().is_some())
}

fn default_dtype(on_gpu: bool) -> DType {
    if on_gpu { DType::BF16 } else { DType::F32 }
}

/// Such as `4096`, `500MB` or `1.5GiB`.
pub fn byte_size(text: &str) -> Result<u64> {
    Ok(text.parse::<bytesize::ByteSize>().map_err(|_| anyhow!("use a size such as 4096, 500MB or 2GiB"))?.as_u64())
}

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
    /// As SuperBench spells it.
    pub fn in_metrics(self) -> String {
        name_of(&self).replace("bfloat", "bf").replace("float", "fp")
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum RecipeName {
    Delayed,
    Current,
    Block,
    Mxfp8,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum FloatName {
    Float32,
    Bfloat16,
    Float16,
}

impl From<FloatName> for DType {
    fn from(name: FloatName) -> Self {
        match name {
            FloatName::Float32 => Self::F32,
            FloatName::Bfloat16 => Self::BF16,
            FloatName::Float16 => Self::F16,
        }
    }
}

/// What an FP8 precision leaves open.
#[derive(Args)]
pub struct Fp8Flags {
    /// Where FP8 scales come from [default: delayed]
    #[arg(long, ignore_case = true)]
    recipe: Option<RecipeName>,
    /// The type around the FP8 GEMMs [default: float32 on a CPU, bfloat16 on a GPU]
    #[arg(long, ignore_case = true)]
    dtype: Option<FloatName>,
    /// Let FP8 tensor cores keep the forward products' sums, under the delayed or the current recipe
    #[arg(long)]
    fast_accumulation: bool,
}

/// A precision, spelt out.
#[derive(Clone, Copy)]
pub struct Numerics {
    pub precision: Precision,
    pub dtype: DType,
    pub recipe: Option<Recipe>,
}

impl Fp8Flags {
    pub fn resolve(&self, device: &Device, precisions: &[Precision]) -> Result<Vec<Numerics>> {
        self.resolve_for(device.card_name().is_some(), precisions)
    }

    pub fn resolve_for(&self, on_gpu: bool, precisions: &[Precision]) -> Result<Vec<Numerics>> {
        let around = self.dtype.map(DType::from);
        let name = self.recipe.unwrap_or(RecipeName::Delayed);
        let is_fast = self.fast_accumulation;
        ensure!(
            !is_fast || matches!(name, RecipeName::Delayed | RecipeName::Current),
            "--fast-accumulation needs one scale per tensor; use --recipe delayed or current"
        );
        let recipe = |format| match name {
            RecipeName::Delayed => DelayedScaling::new(format).fast_accumulation(is_fast).into(),
            RecipeName::Current => CurrentScaling::new(format).fast_accumulation(is_fast).into(),
            RecipeName::Block => Recipe::block(format),
            RecipeName::Mxfp8 => Recipe::mxfp8(format),
        };
        let spell_out = |&precision: &Precision| {
            let fp8 = |format| (around.unwrap_or(default_dtype(on_gpu)), Some(recipe(format)));
            let (dtype, recipe) = match precision {
                Precision::Float32 => (DType::F32, None),
                Precision::Bfloat16 => (DType::BF16, None),
                Precision::Float16 => (DType::F16, None),
                Precision::Fp8Hybrid => fp8(Format::Hybrid),
                Precision::Fp8E4m3 => fp8(Format::E4M3),
                Precision::Fp8E5m2 => fp8(Format::E5M2),
            };
            Numerics { precision, dtype, recipe }
        };
        let all: Vec<_> = precisions.iter().map(spell_out).collect();
        if all.iter().all(|each| each.recipe.is_none()) {
            ensure!(self.recipe.is_none(), "--recipe needs an FP8 --precision");
            ensure!(!is_fast, "--fast-accumulation needs an FP8 --precision");
            ensure!(
                all.iter().all(|each| around.is_none_or(|dtype| dtype == each.dtype)),
                "--dtype contradicts --precision; it is for FP8 precisions"
            );
        }
        Ok(all)
    }
}

pub fn recipe_name(recipe: Recipe) -> &'static str {
    match recipe {
        Recipe::Delayed(_) => "delayed",
        Recipe::Current(_) => "current",
        Recipe::Block { .. } => "block",
        _ => "mxfp8",
    }
}

impl fmt::Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let details = self.recipe.map(recipe_name).map(|recipe| format!(" ({recipe}, {})", self.dtype));
        f.pad(&(name_of(&self.precision) + &details.unwrap_or_default()))
    }
}

/// A value as it is typed.
pub fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
