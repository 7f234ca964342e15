//! Layers of one computation, one collective and one activation. As in SuperBench, each reads the same input.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::prelude::*;

use super::collectives::Operation;
use super::random;
use super::report::{Metric, Results};
use super::timing::{Benchmark, Limit, Measured, Place, Subject, Timing};
use crate::flags::{Fp8Flags, Numerics, Precision, at_least_one};
use crate::idle_flags::Typed;
use crate::output::log;
use crate::ranks::Shared;

const MAX_LAYERS: usize = 4096;

#[derive(Args)]
pub struct DistInferenceBench {
    /// The input's rows
    #[arg(long, default_value_t = 64, value_parser = at_least_one)]
    batch_size: usize,
    /// Its columns
    #[arg(long, default_value_t = 1024, value_parser = at_least_one)]
    input_size: usize,
    /// The product's columns
    #[arg(long, default_value_t = 1024, value_parser = at_least_one)]
    hidden_size: usize,
    /// Layers in each step
    #[arg(long, default_value_t = 1, value_parser = at_least_one)]
    num_layers: usize,
    /// A product, one with a bias, or the input's square
    #[arg(long, ignore_case = true, default_value = "matmul")]
    computation_kernel: Computation,
    /// The collective
    #[arg(long, ignore_case = true, default_value = "allreduce")]
    communication_kernel: Operation,
    /// The activation
    #[arg(long, ignore_case = true, default_value = "relu")]
    activation_kernel: Curve,
    /// The type of the product's operands
    #[arg(long, ignore_case = true, default_value = "float32")]
    precision: Precision,
    #[command(flatten)]
    fp8: Fp8Flags,
    #[command(flatten)]
    timing: Timing,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Computation {
    Matmul,
    Addmm,
    Mul,
}

#[derive(Clone, Copy, ValueEnum)]
enum Curve {
    Relu,
    Sigmoid,
    Tanh,
}

impl Curve {
    /// No transformer needs the last two alone, so they are made of a gated unit, in several passes.
    fn apply(self, input: &Tensor) -> ottava::Result<Tensor> {
        let activate =
            |activation, input: &Tensor| ops::activation(activation, input, &Quantizer::none())?.into_dense();
        let constant = |shape: &[usize], value| Tensor::full(input.device(), shape, input.dtype(), value);
        let sigmoid_times =
            |factor, gate| activate(Activation::Glu, &ops::concatenate(&[gate, constant(input.shape(), factor)?], 1)?);
        match self {
            Self::Relu => activate(Activation::Relu, input),
            Self::Sigmoid => sigmoid_times(1.0, input.clone()),
            Self::Tanh => ops::add(&sigmoid_times(2.0, ops::scale(input, 2.0)?)?, &constant(&[], -1.0)?),
        }
    }
}

impl DistInferenceBench {
    /// SuperBench's command lines give every size to every kernel, so this is no error.
    pub fn note_idle_flags(&self, typed: &Typed) {
        if self.computation_kernel == Computation::Mul && typed.has("hidden-size") {
            log(format_args!("mul keeps the input's {} columns, whatever --hidden_size is", self.input_size));
        }
    }

    pub fn run(&self, shared: &Shared) -> Result<bool> {
        let numerics = self.fp8.resolve(&shared.device, &[self.precision])?;
        ensure!(self.num_layers <= MAX_LAYERS, "--num_layers is {}; the limit is {MAX_LAYERS}", self.num_layers);
        ensure!(
            self.computation_kernel != Computation::Mul || numerics[0].recipe.is_none(),
            "mul has no matrix product to run in FP8"
        );
        self.timing.run(self, &numerics, shared)
    }
}

impl Benchmark for DistInferenceBench {
    type Case = Numerics;
    const UNIT: &str = "samples/s";

    fn title(&self) -> (String, &'static str) {
        ("ottava-dist-inference".to_owned(), "micro")
    }

    fn name(&self, _: &Numerics) -> String {
        "step_times".to_owned()
    }

    fn subject<'a>(&'a self, numerics: &Numerics, place: Place<'a>) -> Result<Subject<'a>> {
        let scope = place.scope(numerics.dtype);
        let group = place.parallel.group();
        let kernel = self.computation_kernel;
        let input = random(&scope, &[self.batch_size, self.input_size])?;
        let cx = Context::inference(scope.device(), numerics.recipe)?;
        let linear = Linear::builder(self.input_size, self.hidden_size).bias(kernel == Computation::Addmm);
        let linear = (kernel != Computation::Mul).then(|| linear.build(scope)).transpose()?;
        let layer = move || {
            let own = linear
                .as_ref()
                .map_or_else(|| ops::multiply(&input, &input), |linear| Ok(linear.forward(&cx, &input)?.0))?;
            self.activation_kernel.apply(&self.communication_kernel.call(
                group,
                &own,
                self.batch_size * group.size(),
            )?)
        };
        Ok(Subject::new(Limit::None, move || (0..self.num_layers).try_for_each(|_| layer().map(drop))))
    }

    fn results(&self, case: &Numerics, measured: &Measured, _: &Shared) -> Results {
        let metrics = Metric::mean_of(self.name(case), measured.times(1e3)).with_percentiles();
        Results { rate: self.batch_size as f64 / measured.median(), share: None, metrics }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_composed_curves_are_right() {
        let input = Tensor::from_slice(&Device::cpu().unwrap(), &[1, 3], &[-2.0f32, 0.0, 0.5]).unwrap();
        for (curve, expected) in
            [(Curve::Sigmoid, [0.119_203, 0.5, 0.622_459]), (Curve::Tanh, [-0.964_028, 0.0, 0.462_117])]
        {
            assert!(
                curve.apply(&input).unwrap().to_f32().unwrap().iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5)
            );
        }
    }
}
