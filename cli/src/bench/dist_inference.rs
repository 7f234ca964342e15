//! `ottava bench dist-inference`: layers of one computation, one collective and one activation. As in SuperBench, every
//! layer reads the same input.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::prelude::*;

use super::benchmark::{Benchmark, RankContext, Roofline, TimedStep, random_normal};
use super::collectives::Collective;
use super::measurement::{CaseResults, Measurement, Metric};
use super::timing::TimingFlags;
use crate::explicit_flags::ExplicitFlags;
use crate::flags::at_least_one;
use crate::output::log;
use crate::precision::{Numerics, Precision, RecipeFlags};
use crate::runtime::Runtime;

const MAX_LAYERS: usize = 4096;

#[derive(Args)]
pub struct DistInferenceBench {
    /// The input's rows
    #[arg(long, default_value_t = 64, value_parser = at_least_one)]
    batch_size: usize,
    /// The input's columns
    #[arg(long, default_value_t = 1024, value_parser = at_least_one)]
    input_size: usize,
    /// The product's columns
    #[arg(long, default_value_t = 1024, value_parser = at_least_one)]
    hidden_size: usize,
    /// Layers in each step
    #[arg(long, default_value_t = 1, value_parser = at_least_one)]
    num_layers: usize,
    /// matmul is a GEMM, addmm a GEMM and a bias, and mul the input squared element by element
    #[arg(long, ignore_case = true, default_value = "matmul")]
    computation_kernel: Computation,
    /// The collective
    #[arg(long, alias = "communication-kernel", ignore_case = true, default_value = "all-reduce")]
    collective: Collective,
    /// The activation
    #[arg(long, ignore_case = true, default_value = "relu")]
    activation_kernel: ActivationKernel,
    /// The type of the product's operands
    #[arg(long, ignore_case = true, default_value = "float32")]
    precision: Precision,
    #[command(flatten)]
    recipe: RecipeFlags,
    #[command(flatten)]
    timing: TimingFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Computation {
    Matmul,
    Addmm,
    Mul,
}

#[derive(Clone, Copy, ValueEnum)]
enum ActivationKernel {
    Relu,
    Sigmoid,
    Tanh,
}

impl ActivationKernel {
    /// The library has no kernel for sigmoid or tanh alone, since no transformer needs one. They are composed from GLU
    /// in several passes, with tanh(x) = 2 sigmoid(2x) - 1.
    fn apply(self, input: &Tensor) -> ottava::Result<Tensor> {
        let activate =
            |activation, input: &Tensor| ops::activation(activation, input, &Quantizer::none())?.into_dense();
        let constant = |shape: &[usize], value| Tensor::full(input.device(), shape, input.dtype(), value);
        let scaled_sigmoid = |factor, gate| {
            let gate_and_factor = ops::concatenate(&[gate, constant(input.shape(), factor)?], 1)?;
            activate(Activation::Glu, &gate_and_factor)
        };
        match self {
            Self::Relu => activate(Activation::Relu, input),
            Self::Sigmoid => scaled_sigmoid(1.0, input.clone()),
            Self::Tanh => ops::add(&scaled_sigmoid(2.0, ops::scale(input, 2.0)?)?, &constant(&[], -1.0)?),
        }
    }
}

impl DistInferenceBench {
    pub fn run(&self, runtime: &Runtime, explicit_flags: &ExplicitFlags) -> Result<bool> {
        let has_gemm = self.computation_kernel != Computation::Mul;
        // SuperBench's command lines give every size to every kernel, so the unused flag is no error.
        if !has_gemm && explicit_flags.contains("hidden-size") {
            log(format_args!(
                "mul keeps the input's {} columns, whatever --hidden-size (SuperBench's --hidden_size) is",
                self.input_size
            ));
        }
        let numerics = self.recipe.resolve(&runtime.device, self.precision)?;
        ensure!(self.num_layers <= MAX_LAYERS, "--num-layers is {}; the limit is {MAX_LAYERS}", self.num_layers);
        ensure!(has_gemm || numerics.recipe.is_none(), "mul has no matrix product to run in FP8");
        self.timing.run(self, &[numerics], runtime)
    }
}

impl Benchmark for DistInferenceBench {
    type Case = Numerics;
    const CATEGORY: &str = "micro";
    const UNIT: &str = "samples/s";

    fn name(&self) -> String {
        "ottava-dist-inference".to_owned()
    }

    fn case_name(&self, _: &Numerics) -> String {
        "step_times".to_owned()
    }

    fn build_step<'a>(&'a self, numerics: &Numerics, rank: RankContext<'a>) -> Result<TimedStep<'a>> {
        let scope = rank.scope(numerics.dtype);
        let group = rank.parallel.group();
        let input = random_normal(&scope, &[self.batch_size, self.input_size])?;
        let cx = Context::inference(scope.device(), numerics.recipe)?;
        let builder = Linear::builder(self.input_size, self.hidden_size);
        let linear = match self.computation_kernel {
            Computation::Matmul => Some(builder.bias(false).build(scope)?),
            Computation::Addmm => Some(builder.bias(true).build(scope)?),
            Computation::Mul => None,
        };

        let gathered_rows = self.batch_size * group.size();
        Ok(TimedStep::new(Roofline::None, move || {
            for _ in 0..self.num_layers {
                let product = match &linear {
                    Some(linear) => linear.forward(&cx, &input).map(|(output, _)| output)?,
                    None => ops::multiply(&input, &input)?,
                };
                let received = self.collective.run(group, &product, gathered_rows)?;
                self.activation_kernel.apply(&received)?;
            }
            Ok(())
        }))
    }

    fn results(&self, case: &Numerics, measurement: &Measurement, _: &Runtime) -> CaseResults {
        let metrics = Metric::mean_of(self.case_name(case), measurement.step_milliseconds()).with_percentiles();
        CaseResults { rate: self.batch_size as f64 / measurement.median_seconds(), utilization: None, metrics }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_composed_activations_are_right() {
        let input = Tensor::from_slice(&Device::cpu().unwrap(), &[1, 3], &[-2.0f32, 0.0, 0.5]).unwrap();
        for (activation, expected) in [
            (ActivationKernel::Sigmoid, [0.119_203, 0.5, 0.622_459]),
            (ActivationKernel::Tanh, [-0.964_028, 0.0, 0.462_117]),
        ] {
            let actual = activation.apply(&input).unwrap().to_f32().unwrap();
            assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5));
        }
    }
}
