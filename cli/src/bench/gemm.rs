//! The rate of matrix products.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::fp8::{self, Role};
use ottava::prelude::*;
use ottava::{Operand, Shape};

use super::ranges::{self, MAX_CASES, Sizes};
use super::report::{Metric, Results, mean};
use super::timing::{Benchmark, Limit, Measured, Place, Subject, Timing};
use super::{distinct, random};
use crate::flags::{name_of, preferred_dtype};
use crate::ranks::Shared;
use crate::tolerance::of_rounding;

const CHECKED_RESULTS: usize = 4096;
/// A result that rounds to the other E4M3 neighbour moves by up to an eighth.
const FP8_RESULT: f64 = 0.125;

#[derive(Args)]
pub struct GemmBench {
    /// Each size may be START:STOP[:FACTOR] or START:STOP:+STEP [default: 2048 cubed, and on a GPU 4096 and 8192 too]
    #[arg(long, value_name = "M,N,K", num_args = 1.., value_parser = ranges::shape)]
    shapes: Vec<[Sizes; 3]>,
    /// Products in each step, one after another, or a range of those. 0 is one
    #[arg(long, default_value = "0")]
    batch: Sizes,
    /// The operands' types. fp8e5m2 is E5M2 times E4M3
    #[arg(long, ignore_case = true, num_args = 1.., value_delimiter = ',', default_value = "fp8e4m3")]
    in_types: Vec<InType>,
    /// Also compare a sample of the results with sums in float64, and on a GPU all of them with the CPU's
    #[arg(long, alias = "check")]
    correctness: bool,
    /// The allowed error, as a share of the sum of the products' magnitudes [default: by the types]
    #[arg(long, requires = "correctness", conflicts_with = "epilogue")]
    eps: Option<f64>,
    /// Follow each fp8e4m3 product with GELU and a cast to FP8, as in an MLP
    #[arg(long, conflicts_with_all = ["in_types", "batch"])]
    epilogue: bool,
    #[command(flatten)]
    timing: Timing,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum InType {
    Fp32,
    Fp16,
    Bf16,
    Fp8e4m3,
    Fp8e5m2,
}

impl InType {
    fn dtype(self, device: &Device) -> DType {
        match self {
            Self::Fp32 => DType::F32,
            Self::Fp16 => DType::F16,
            Self::Bf16 => DType::BF16,
            Self::Fp8e4m3 | Self::Fp8e5m2 => preferred_dtype(device),
        }
    }

    /// Of the left operand, if it is FP8.
    fn role(self) -> Option<Role> {
        match self {
            Self::Fp8e4m3 => Some(Role::Input),
            Self::Fp8e5m2 => Some(Role::Gradient),
            Self::Fp32 | Self::Fp16 | Self::Bf16 => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Case {
    kind: InType,
    /// Of the result, and of the operands unless they are FP8.
    dtype: DType,
    batch: usize,
    shape: [usize; 3],
}

impl GemmBench {
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        ensure!(self.eps.is_none_or(|eps| eps >= 0.0), "--eps is negative or NaN; use zero or more");
        let cubes = [2048, 4096, 8192].map(|size| [0; 3].map(|_| Sizes(vec![size])));
        let shapes = if self.shapes.is_empty() {
            &cubes[..if shared.device.card_name().is_some() { 3 } else { 1 }]
        } else {
            &self.shapes
        };
        let mut cases = Vec::new();
        for (kind, [rows, columns, depths]) in
            distinct(&self.in_types).into_iter().flat_map(|kind| shapes.iter().map(move |shape| (kind, shape)))
        {
            let sizes = rows
                .0
                .iter()
                .flat_map(|&m| columns.0.iter().flat_map(move |&n| depths.0.iter().map(move |&k| [m, n, k])));
            for (shape @ [m, n, k], &batch) in
                sizes.flat_map(|shape| self.batch.0.iter().map(move |batch| (shape, batch)))
            {
                [[m, k], [n, k], [m, n]].iter().try_for_each(|&[a, b]| Shape::new(&[batch.max(1), a, b]).map(drop))?;
                ensure!(cases.len() < MAX_CASES, "the ranges make more than the limit of {MAX_CASES} cases");
                cases.push(Case { kind, dtype: kind.dtype(&shared.device), batch, shape });
            }
        }
        self.timing.run(self, &distinct(&cases), shared)
    }

    /// A result that is NaN is wrong.
    fn error_rate(&self, [left, right]: [&Operand; 2], seed: u64) -> Result<f64> {
        let values = |operand: &Operand| match operand.quantized().and_then(|fp8| fp8.rowwise()) {
            Some(codes) => fp8::dequantize(codes, DType::F32)?.to_f32(),
            None => operand.clone().into_dense()?.to_f32(),
        };
        let found = ops::matmul(left, right)?.to_f32()?;
        let a = values(left)?;
        let b = values(right)?;
        let columns = right.shape()[0];
        let depth = right.shape()[1];
        let mut random = fastrand::Rng::with_seed(seed);
        // Half a step of the result's type, and for FP8 on a GPU what its short sums may lose.
        let rounding = match left.dtype() {
            DType::BF16 => 1.0 / 256.0,
            DType::F16 => 1.0 / 2048.0,
            _ => 0.0,
        };
        let eps = self.eps.unwrap_or(1e-5 + if left.quantized().is_some() { 2.0 } else { 1.0 } * rounding);
        let is_right = |index: usize| {
            let products = a[index / columns * depth..][..depth]
                .iter()
                .zip(&b[index % columns * depth..])
                .map(|(&a, &b)| f64::from(a) * f64::from(b));
            let (sum, size) = products.fold((0.0, 0.0), |(sum, size), product| (sum + product, size + product.abs()));
            let least_step = if left.dtype() == DType::F16 { 0.5f64.powi(24) } else { 0.0 };
            (f64::from(found[index]) - sum).abs() <= eps * size + least_step
        };
        let count = found.len().min(CHECKED_RESULTS);
        let indices = (0..count).map(|index| if count == found.len() { index } else { random.usize(..found.len()) });
        Ok(indices.filter(|&index| !is_right(index)).count() as f64 / count as f64)
    }
}

impl Benchmark for GemmBench {
    type Case = Case;
    const UNIT: &str = "TFLOP/s";

    fn title(&self) -> (String, &'static str) {
        ("ottava-gemm".to_owned(), "micro")
    }

    fn name(&self, Case { kind, batch, shape: [m, n, k], .. }: &Case) -> String {
        format!("{}_{batch}_{m}_{n}_{k}", name_of(kind))
    }

    fn subject<'a>(
        &'a self,
        &Case { kind, dtype, batch, shape: [m, n, k] }: &Case,
        place: Place<'a>,
    ) -> Result<Subject<'a>> {
        let device = place.mesh.device();
        let role = kind.role();
        let scope = place.scope(dtype);
        let count = batch.max(1);
        let size = if role.is_some() { 1 } else { dtype.size() };
        // Each operand also takes a few hundred bytes to keep track of.
        let needed = count as f64 * (512.0 + (size * (m + n)) as f64 * k as f64) + (m * n * dtype.size()) as f64;
        let limit = device.memory().limit as f64;
        ensure!(needed <= limit, "out of memory: the matrices need {needed:.3e} bytes, and {device} has {limit:.3e}");
        if self.epilogue {
            let recipe = Recipe::from(DelayedScaling::new(Format::E4M3).first_scale(fp8::FirstScale::One));
            let cx = Context::inference(device, recipe)?;
            let linear = Linear::builder(k, n).bias(false).build(scope.clone())?;
            let input = linear.input_quantizer(&cx).quantize(&random(&scope, &[m, k])?)?;
            let epilogue =
                Epilogue::default().activation(Activation::Gelu).next(Quantizer::standalone(recipe, Role::Input)?);
            return Ok(Subject::with_results(Limit::Flops(DType::E4M3), move || {
                Ok([linear.forward_with(&cx, input.clone(), epilogue.clone())?.0.output])
            }));
        }
        let operand = |name, rows, role: Option<Role>| {
            let quantizer = role
                .map_or(Ok(Quantizer::none()), |role| Quantizer::standalone(Recipe::current(Format::Hybrid), role))?;
            quantizer.quantize(&random(&scope.at(name), &[rows, k])?)
        };
        let pairs = (0..count)
            .map(|_| Ok((operand("left", m, role)?, operand("right", n, role.map(|_| Role::Weight))?)))
            .collect::<Result<Vec<_>>>()?;
        let error_rate =
            self.correctness.then(|| self.error_rate([&pairs[0].0, &pairs[0].1], place.seed)).transpose()?;
        // Each result is freed before the next product, so that all use the same memory. The last is returned.
        let multiply = move || {
            pairs[1..].iter().try_for_each(|(left, right)| ops::matmul(left, right).map(drop))?;
            Ok([ops::matmul(&pairs[0].0, &pairs[0].1)?])
        };
        Ok(Subject { error_rate, ..Subject::with_results(Limit::Flops(role.map_or(dtype, |_| DType::E4M3)), multiply) })
    }

    fn tolerance(&self, case: &Case, device: &Device) -> Option<f64> {
        let tolerance = if self.epilogue { FP8_RESULT } else { of_rounding(case.dtype) };
        (self.correctness && (self.epilogue || device.card_name().is_some())).then_some(tolerance)
    }

    fn results(&self, case: &Case, measured: &Measured, shared: &Shared) -> Results {
        let [m, n, k] = case.shape.map(|size| size as f64);
        let operations = m * n * (2.0 * k - 1.0) * case.batch.max(1) as f64;
        let metrics = vec![
            Metric::new(format!("{}_flops", self.name(case)), operations / mean(&measured.seconds) / 1e12),
            Metric::mean_of(format!("{}_time", self.name(case)), measured.times(1e6)),
        ];
        Results {
            rate: operations / measured.median() / 1e12,
            share: measured.share(operations * shared.ranks as f64),
            metrics,
        }
    }
}
