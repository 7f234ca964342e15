//! `ottava bench gemm`: the FLOP rate of matrix products.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::fp8::{self, FirstScale, Role};
use ottava::prelude::*;
use ottava::{Operand, Shape};

use super::benchmark::{Benchmark, RankContext, Roofline, TimedStep, random_normal};
use super::measurement::{CaseResults, Measurement, Metric, mean};
use super::ranges::{GemmShape, MAX_CASES, ShapeRange, SizeRange, without_duplicates};
use super::timing::TimingFlags;
use crate::precision::default_dtype;
use crate::runtime::{Runtime, is_gpu};
use crate::tolerance::rounding_tolerance;

const DEFAULT_CPU_SIZES: &[usize] = &[2048];
const DEFAULT_GPU_SIZES: &[usize] = &[2048, 4096, 8192];
/// `--correctness` recomputes at most this many elements of the output in f64.
const MAX_CHECKED_ELEMENTS: usize = 4096;
/// An output that rounds to the other of its two E4M3 neighbours moves by up to an eighth.
const FP8_OUTPUT_TOLERANCE: f64 = 0.125;
/// About what the handles of two operands take besides their elements, which matters in a large batch of tiny GEMMs.
const OVERHEAD_BYTES_PER_GEMM: f64 = 512.0;

#[derive(Args)]
pub struct GemmBench {
    /// Each size may be START:STOP[:FACTOR] or START:STOP:+STEP [default: 2048 cubed, and on a GPU 4096 and 8192 too]
    #[arg(long, value_name = "M,N,K", num_args = 1..)]
    shapes: Vec<ShapeRange>,
    /// Products in each step, one after another, or a range of those. 0 is one
    #[arg(long, alias = "batch", value_name = "N", default_value = "0")]
    batch_size: SizeRange,
    /// The types of the operands, each timed as a case
    #[arg(long, alias = "in-types", ignore_case = true, num_args = 1.., value_delimiter = ',')]
    #[arg(default_value = "fp8_e4m3")]
    precision: Vec<InputType>,
    /// Also compare a sample of the results with sums in float64, and on a GPU all of them with the CPU's
    #[arg(long, alias = "check")]
    correctness: bool,
    /// The allowed error, as a share of the sum of the products' magnitudes [default: by the types]
    #[arg(long, requires = "correctness", conflicts_with = "epilogue")]
    eps: Option<f64>,
    /// Follow each fp8_e4m3 product with GELU and a cast to FP8, as in an MLP
    #[arg(long, conflicts_with_all = ["precision", "batch_size"])]
    epilogue: bool,
    #[command(flatten)]
    timing: TimingFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum InputType {
    /// Both operands in 32 bits
    #[value(name = "float32", alias = "fp32")]
    Fp32,
    /// Both in 16 bits with float32's range
    #[value(name = "bfloat16", alias = "bf16")]
    Bf16,
    /// Both in 16 bits with finer steps
    #[value(name = "float16", alias = "fp16")]
    Fp16,
    /// Both in E4M3, as in a forward pass
    #[value(name = "fp8_e4m3", alias = "fp8e4m3")]
    Fp8e4m3,
    /// E5M2 times E4M3, as in a backward pass in the hybrid format
    #[value(name = "fp8_e5m2", alias = "fp8e5m2")]
    Fp8e5m2,
}

impl InputType {
    /// How SuperBench spells it in the names of metrics.
    fn metric_prefix(self) -> &'static str {
        match self {
            Self::Fp32 => "fp32",
            Self::Bf16 => "bf16",
            Self::Fp16 => "fp16",
            Self::Fp8e4m3 => "fp8e4m3",
            Self::Fp8e5m2 => "fp8e5m2",
        }
    }

    fn output_dtype(self, device: &Device) -> DType {
        match self {
            Self::Fp32 => DType::F32,
            Self::Fp16 => DType::F16,
            Self::Bf16 => DType::BF16,
            Self::Fp8e4m3 | Self::Fp8e5m2 => default_dtype(device),
        }
    }

    fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8e4m3 | Self::Fp8e5m2)
    }

    /// Casts an operand in `role` by the hybrid format, in which only a gradient is E5M2.
    fn quantizer(self, role: Role) -> ottava::Result<Quantizer> {
        if self.is_fp8() { Quantizer::standalone(Recipe::current(Format::Hybrid), role) } else { Ok(Quantizer::none()) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct GemmCase {
    input_type: InputType,
    /// The dtype of the output, and of the operands unless they are FP8.
    dtype: DType,
    /// As `--batch-size` gives it, so it may be 0.
    batch: usize,
    shape: GemmShape,
}

/// The operands of one GEMM: `a` is `[m, k]` and `b` is `[n, k]`.
struct Operands {
    a: Operand,
    b: Operand,
}

impl GemmCase {
    fn gemms_per_step(&self) -> usize {
        self.batch.max(1)
    }

    /// Fails if the operands or the outputs have more elements than a tensor can.
    fn check_sizes(&self) -> Result<()> {
        let GemmShape { m, n, k } = self.shape;
        for [rows, columns] in [[m, k], [n, k], [m, n]] {
            Shape::new(&[self.gemms_per_step(), rows, columns])?;
        }
        Ok(())
    }

    /// Refuses a case that cannot fit before its operands have filled the memory.
    fn check_memory(&self, device: &Device) -> Result<()> {
        let GemmShape { m, n, k } = self.shape;
        let element_bytes = if self.input_type.is_fp8() { 1 } else { self.dtype.size() };
        let operand_bytes = OVERHEAD_BYTES_PER_GEMM + (element_bytes * (m + n)) as f64 * k as f64;
        let output_bytes = (m * n * self.dtype.size()) as f64;
        let needed = self.gemms_per_step() as f64 * operand_bytes + output_bytes;
        let limit = device.memory().limit as f64;
        ensure!(needed <= limit, "out of memory: the matrices need {needed:.3e} bytes, and {device} has {limit:.3e}");
        Ok(())
    }

    fn random_operands(&self, scope: &Scope) -> Result<Operands> {
        let GemmShape { m, n, k } = self.shape;
        let a_role = if self.input_type == InputType::Fp8e5m2 { Role::Gradient } else { Role::Input };
        let a = self.input_type.quantizer(a_role)?.quantize(&random_normal(&scope.at("left"), &[m, k])?)?;
        let b = self.input_type.quantizer(Role::Weight)?.quantize(&random_normal(&scope.at("right"), &[n, k])?)?;
        Ok(Operands { a, b })
    }
}

impl GemmBench {
    pub fn run(&self, runtime: &Runtime) -> Result<bool> {
        ensure!(self.eps.is_none_or(|eps| eps >= 0.0), "--eps is negative or NaN; use zero or more");
        self.timing.run(self, &self.cases(&runtime.device)?, runtime)
    }

    fn cases(&self, device: &Device) -> Result<Vec<GemmCase>> {
        let mut shape_ranges = self.shapes.clone();
        if shape_ranges.is_empty() {
            let sizes = if is_gpu(device) { DEFAULT_GPU_SIZES } else { DEFAULT_CPU_SIZES };
            shape_ranges = sizes.iter().copied().map(ShapeRange::cube).collect();
        }

        let mut cases = Vec::new();
        for input_type in without_duplicates(&self.precision) {
            for shape in shape_ranges.iter().flat_map(ShapeRange::shapes) {
                for &batch in &self.batch_size.sizes {
                    let case = GemmCase { input_type, dtype: input_type.output_dtype(device), batch, shape };
                    case.check_sizes()?;
                    ensure!(cases.len() < MAX_CASES, "the ranges make more than the limit of {MAX_CASES} cases");
                    cases.push(case);
                }
            }
        }
        Ok(without_duplicates(&cases))
    }

    /// The fraction of a sample of the output's elements that are NaN, or too far from a sum in f64.
    fn error_rate(&self, Operands { a, b }: &Operands, seed: u64) -> Result<f64> {
        let output = ops::matmul(a, b)?.to_f32()?;
        let a_values = rowwise_values(a)?;
        let b_values = rowwise_values(b)?;
        let n = b.shape()[0];
        let k = b.shape()[1];
        let eps = self.eps.unwrap_or_else(|| default_eps(a));
        // Near zero, float16 rounds to a multiple of its smallest subnormal number.
        let absolute_tolerance = if a.dtype() == DType::F16 { 0.5f64.powi(24) } else { 0.0 };

        let is_right = |index: usize| {
            let a_row = &a_values[index / n * k..][..k];
            let b_row = &b_values[index % n * k..][..k];
            let mut sum = 0.0;
            let mut sum_of_magnitudes = 0.0;
            for (&a_value, &b_value) in a_row.iter().zip(b_row) {
                let product = f64::from(a_value) * f64::from(b_value);
                sum += product;
                sum_of_magnitudes += product.abs();
            }
            (f64::from(output[index]) - sum).abs() <= eps * sum_of_magnitudes + absolute_tolerance
        };

        let indices: Vec<_> = if output.len() <= MAX_CHECKED_ELEMENTS {
            (0..output.len()).collect()
        } else {
            let mut rng = fastrand::Rng::with_seed(seed);
            (0..MAX_CHECKED_ELEMENTS).map(|_| rng.usize(..output.len())).collect()
        };
        let wrong_count = indices.iter().filter(|&&index| !is_right(index)).count();
        Ok(wrong_count as f64 / indices.len() as f64)
    }
}

fn rowwise_values(operand: &Operand) -> ottava::Result<Vec<f32>> {
    match operand.quantized().and_then(|quantized| quantized.rowwise()) {
        Some(codes) => fp8::dequantize(codes, DType::F32)?.to_f32(),
        None => operand.clone().into_dense()?.to_f32(),
    }
}

/// Allows for accumulation in f32, and for half an ulp of the output's dtype. With FP8 operands it allows a second half
/// ulp, since a GPU's tensor cores accumulate those with fewer bits.
fn default_eps(a: &Operand) -> f64 {
    const F32_ACCUMULATION_ERROR: f64 = 1e-5;
    let half_ulp = match a.dtype() {
        DType::BF16 => 1.0 / 256.0,
        DType::F16 => 1.0 / 2048.0,
        _ => 0.0,
    };
    let half_ulps = if a.quantized().is_some() { 2.0 } else { 1.0 };
    F32_ACCUMULATION_ERROR + half_ulps * half_ulp
}

/// An FP8 GEMM whose epilogue applies GELU and casts the output to FP8, like the first GEMM of an MLP.
fn gemm_with_epilogue<'a>(scope: &Scope, GemmShape { m, n, k }: GemmShape) -> Result<TimedStep<'a>> {
    let recipe = Recipe::from(DelayedScaling::new(Format::E4M3).first_scale(FirstScale::One));
    let cx = Context::inference(scope.device(), recipe)?;
    let linear = Linear::builder(k, n).bias(false).build(scope.clone())?;
    let input = linear.input_quantizer(&cx).quantize(&random_normal(scope, &[m, k])?)?;
    let epilogue = Epilogue::default().activation(Activation::Gelu).next(Quantizer::standalone(recipe, Role::Input)?);
    Ok(TimedStep::with_outputs(Roofline::Flops(DType::E4M3), move || {
        let (outputs, _) = linear.forward_with(&cx, input.clone(), epilogue.clone())?;
        Ok([outputs.output])
    }))
}

impl Benchmark for GemmBench {
    type Case = GemmCase;
    const CATEGORY: &str = "micro";
    const UNIT: &str = "TFLOP/s";

    fn name(&self) -> String {
        "ottava-gemm".to_owned()
    }

    fn case_name(&self, case: &GemmCase) -> String {
        let GemmShape { m, n, k } = case.shape;
        format!("{}_{}_{m}_{n}_{k}", case.input_type.metric_prefix(), case.batch)
    }

    fn build_step<'a>(&'a self, case: &GemmCase, rank: RankContext<'a>) -> Result<TimedStep<'a>> {
        let scope = rank.scope(case.dtype);
        case.check_memory(scope.device())?;
        if self.epilogue {
            return gemm_with_epilogue(&scope, case.shape);
        }

        let batch = (0..case.gemms_per_step()).map(|_| case.random_operands(&scope)).collect::<Result<Vec<_>>>()?;
        let error_rate = if self.correctness { Some(self.error_rate(&batch[0], rank.seed)?) } else { None };
        let multiply = move || {
            // Each output is freed before the next GEMM, so that all use the same memory. Only the last is returned.
            for Operands { a, b } in &batch[1..] {
                ops::matmul(a, b)?;
            }
            Ok([ops::matmul(&batch[0].a, &batch[0].b)?])
        };
        let operand_dtype = if case.input_type.is_fp8() { DType::E4M3 } else { case.dtype };
        Ok(TimedStep { error_rate, ..TimedStep::with_outputs(Roofline::Flops(operand_dtype), multiply) })
    }

    fn tolerance(&self, case: &GemmCase, device: &Device) -> Option<f64> {
        if !self.correctness {
            None
        } else if self.epilogue {
            Some(FP8_OUTPUT_TOLERANCE)
        } else if is_gpu(device) {
            Some(rounding_tolerance(case.dtype))
        } else {
            // On a CPU the sample in f64 is the only check.
            None
        }
    }

    fn results(&self, case: &GemmCase, measurement: &Measurement, runtime: &Runtime) -> CaseResults {
        let name = self.case_name(case);
        let GemmShape { m, n, k } = case.shape;
        // Each element of the output takes k multiplications and k - 1 additions.
        let flops = m as f64 * n as f64 * (2.0 * k as f64 - 1.0) * case.gemms_per_step() as f64;
        let metrics = vec![
            Metric::new(format!("{name}_flops"), flops / mean(&measurement.step_seconds) / 1e12),
            Metric::mean_of(format!("{name}_time"), measurement.step_microseconds()),
        ];
        CaseResults {
            rate: flops / measurement.median_seconds() / 1e12,
            utilization: measurement.utilization(flops * runtime.tp_size as f64),
            metrics,
        }
    }
}
