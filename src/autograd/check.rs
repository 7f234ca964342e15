//! A gradient checker, which compares a tape's gradients with finite differences.

use super::{Tape, Var};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::modules::setters;
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Autocast, Batch, Module, Parameter};

const NAME: &str = "GradientCheck";
/// The steps of the differences, relative to a tensor's root mean square. A large one suits a function that barely
/// changes, and a small one a function with kinks, such as ReLU. The best of them counts.
const STEPS: [f64; 4] = [1e-2, 1e-3, 1e-4, 1e-5];
/// What stands for the root mean square of a tensor of zeros, such as a new bias.
const SIZE_OF_ZEROS: f64 = 0.1;
/// How many roundings of the output a difference may be off by. Without this a gradient of zero could never pass.
const ROUNDINGS: f64 = 8.0;

/// Checks the gradients of a function on a [`Tape`] against central differences, like PyTorch's `gradcheck`.
///
/// Each input and each parameter that is not frozen is moved along a few random directions, so every element takes
/// part. The function runs in float32 without FP8, on one rank, with the same dropout masks each time. Afterwards the
/// parameters have the values and gradients that they had before.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// use ottava::autograd::GradientCheck;
///
/// let linear = Linear::builder(8, 4).build(Scope::new(&device, 0))?;
/// let input = ops::random_normal(&device, &[5, 8], DType::F32, 0)?;
/// GradientCheck::new().run(&linear, [&input], |tape, [x]| tape.forward(&linear, &x)?.softmax(1))?;
///
/// let wrong = GradientCheck::new().run(&linear, [&input], |tape, [x]| tape.forward(&linear, x.multiply(x.detach())?));
/// assert!(wrong.unwrap_err().to_string().contains("input 0"));
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GradientCheck {
    tolerance: f64,
    directions: usize,
    seed: u64,
    batch: Batch,
}

/// How well one tensor's gradient agreed with the differences.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CheckedGradient {
    /// A parameter's path, or `input N`.
    pub name: String,
    /// The median distance between the tape's directional derivatives and the differences, over their median size.
    pub relative_error: f64,
}

/// The function under test.
struct Function<'a> {
    device: Device,
    batch: &'a Batch,
    module: &'a dyn Module,
    forward: &'a dyn Fn(&Tape, Vec<Var>) -> Result<Var>,
    inputs: Vec<Tensor>,
    /// Those that are not frozen.
    parameters: Vec<Parameter>,
    seed: u64,
}

/// An input or a parameter, by its index.
#[derive(Clone, Copy)]
enum Argument {
    Input(usize),
    Parameter(usize),
}

/// What the tape computes for the weighted sum of the function's output.
struct Analytic {
    output_weights: Vec<f32>,
    output_norm: f64,
    /// One for each of [`Function::arguments`].
    gradients: Vec<Vec<f32>>,
}

impl Default for GradientCheck {
    fn default() -> Self {
        Self { tolerance: 1e-2, directions: 7, seed: 0, batch: Batch::default() }
    }
}

impl GradientCheck {
    /// A check with the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The largest [relative error](CheckedGradient::relative_error) that passes. Default: 0.01.
        tolerance: f64 => tolerance;
        /// How many directions each tensor is moved along. Default: 7.
        directions: usize => directions;
        /// The seed of the directions. Default: 0.
        seed: u64 => seed;
        /// How the inputs' tokens are laid out. Default: [`Batch::default`].
        batch: Batch => batch;
    }

    /// Checks `forward`, which uses the parameters of `module` and may return a variable of any shape. A function
    /// without parameters passes `&()`. The error names each tensor whose gradient is wrong.
    pub fn run<const INPUTS: usize>(
        &self,
        module: &impl Module,
        inputs: [&Tensor; INPUTS],
        forward: impl Fn(&Tape, [Var; INPUTS]) -> Result<Var>,
    ) -> Result<Vec<CheckedGradient>> {
        let forward = |tape: &Tape, inputs: Vec<Var>| forward(tape, inputs.try_into().expect("one for each input"));
        self.run_on_list(module, inputs.map(Tensor::clone).into(), &forward)
    }

    fn run_on_list(
        &self,
        module: &dyn Module,
        inputs: Vec<Tensor>,
        forward: &dyn Fn(&Tape, Vec<Var>) -> Result<Var>,
    ) -> Result<Vec<CheckedGradient>> {
        let &Self { tolerance, directions, seed, .. } = self;
        ensure!(tolerance > 0.0, Config, NAME, "the tolerance is {tolerance}; use a positive number");
        ensure!(directions > 0, Config, NAME, "there are 0 directions; use at least 1");
        let parameters: Vec<_> = module.parameters().into_iter().filter(|parameter| !parameter.is_frozen()).collect();
        let device = inputs.first().map(Tensor::device).or(parameters.first().map(Parameter::device));
        let device =
            device.ok_or_else(|| error!(Config, NAME, "there is no input, and no parameter to train"))?.clone();
        let mut function = Function { device, batch: &self.batch, module, forward, inputs, parameters, seed };
        function.check_arguments()?;

        let earlier_gradients = function.parameters.iter().map(Parameter::gradient).collect::<Result<Vec<_>>>()?;
        let checked = self.check_all(&mut function);
        for (parameter, gradient) in function.parameters.iter().zip(earlier_gradients) {
            parameter.clear_gradient();
            if let Some(gradient) = gradient {
                parameter.set_gradient(&gradient)?;
            }
        }

        let checked = checked?;
        let is_wrong =
            |gradient: &&CheckedGradient| gradient.relative_error.is_nan() || gradient.relative_error > tolerance;
        let describe = |gradient: &CheckedGradient| format!("{} by {:.3}", gradient.name, gradient.relative_error);
        let wrong: Vec<_> = checked.iter().filter(is_wrong).map(describe).collect();
        ensure!(
            wrong.is_empty(),
            Data,
            NAME,
            "gradients differ from finite differences by more than {tolerance} of their size: {}",
            wrong.join(", ")
        );
        Ok(checked)
    }

    fn check_all(&self, function: &mut Function<'_>) -> Result<Vec<CheckedGradient>> {
        let analytic = function.analytic()?;
        let mut checked = Vec::new();
        for (argument, gradient) in function.arguments().into_iter().zip(&analytic.gradients) {
            let original = function.value(argument)?;
            let relative_error = self.relative_error(function, argument, &original, gradient, &analytic);
            function.set_value(argument, &original)?;
            checked.push(CheckedGradient { name: function.name(argument), relative_error: relative_error? });
        }
        Ok(checked)
    }

    /// The smallest error of any step. It leaves `argument` changed.
    fn relative_error(
        &self,
        function: &mut Function<'_>,
        argument: Argument,
        original: &Tensor,
        gradient: &[f32],
        analytic: &Analytic,
    ) -> Result<f64> {
        let values = original.to_f32()?;
        let root_mean_square = (dot(&values, &values) / values.len() as f64).sqrt();
        let size = if root_mean_square.is_normal() { root_mean_square } else { SIZE_OF_ZEROS };

        let mut smallest_error = f64::NAN;
        for (step_index, step) in STEPS.into_iter().enumerate() {
            let mut distances = Vec::new();
            let mut sizes = Vec::new();
            for index in 0..self.directions {
                let seed = self.seed.wrapping_add(1 + index as u64);
                let direction = ops::random_normal(&function.device, original.shape(), DType::F32, seed)?;
                let offset = ops::scale(&direction, (step * size) as f32)?;

                // Both changes are taken between the rounded points, so that their rounding is no error.
                let mut by_tape = 0.0;
                let mut by_difference = 0.0;
                for (sign, point) in [(1.0, ops::add(original, &offset)?), (-1.0, ops::subtract(original, &offset)?)] {
                    function.set_value(argument, &point)?;
                    by_tape += sign * dot(gradient, &point.to_f32()?);
                    by_difference += sign * dot(&analytic.output_weights, &function.output()?);
                }

                // Under a small step, rounding is so large a part of a difference that it would hide wrong gradients.
                let rounding = ROUNDINGS * f64::from(f32::EPSILON) * analytic.output_norm;
                let allowance = if step_index == 0 { rounding } else { 0.0 };
                let distance = (by_tape - by_difference).abs();
                distances.push(distance - distance.min(allowance));
                sizes.push(by_tape.abs().max(by_difference.abs()));
            }
            // A step across a kink spoils a few directions, and a wrong gradient all of them.
            let distance = median(distances);
            let error = if distance == 0.0 { 0.0 } else { distance / median(sizes) };
            smallest_error = smallest_error.min(error);
            if smallest_error <= self.tolerance / 10.0 {
                break;
            }
        }
        Ok(smallest_error)
    }
}

impl Function<'_> {
    fn arguments(&self) -> Vec<Argument> {
        (0..self.inputs.len()).map(Argument::Input).chain((0..self.parameters.len()).map(Argument::Parameter)).collect()
    }

    fn name(&self, argument: Argument) -> String {
        match argument {
            Argument::Input(index) => format!("input {index}"),
            Argument::Parameter(index) => self.parameters[index].path().to_owned(),
        }
    }

    fn value(&self, argument: Argument) -> Result<Tensor> {
        match argument {
            Argument::Input(index) => Ok(self.inputs[index].clone()),
            Argument::Parameter(index) => self.parameters[index].value(),
        }
    }

    fn set_value(&mut self, argument: Argument, value: &Tensor) -> Result<()> {
        match argument {
            Argument::Input(index) => self.inputs[index] = value.clone(),
            Argument::Parameter(index) => self.parameters[index].set_value(value)?,
        }
        Ok(())
    }

    fn check_arguments(&self) -> Result<()> {
        for argument in self.arguments() {
            let dtype = self.value(argument)?.dtype();
            ensure!(dtype == DType::F32, DType, NAME, "{} is {dtype}; differences need float32", self.name(argument));
        }
        for parameter in &self.parameters {
            let is_on_one_rank = parameter.placement().spreads().next().is_none();
            ensure!(is_on_one_rank, Config, NAME, "{} lies on several ranks; check on one", parameter.path());
        }
        Ok(())
    }

    /// Runs the function in a first training step, and hands its inputs and its output to `then`.
    fn run<T>(&self, then: impl FnOnce(&Tape, &[Var], &Var) -> Result<T>) -> Result<T> {
        Autocast::new(&self.device, None)?.step(self.module, |cx| {
            let tape = Tape::new(&cx.with_batch(self.batch.clone()));
            let inputs = self.inputs.iter().map(|input| tape.input(input)).collect::<Result<Vec<_>>>()?;
            let output = (self.forward)(&tape, inputs.clone())?;
            then(&tape, &inputs, &output)
        })
    }

    fn output(&self) -> Result<Vec<f32>> {
        self.run(|_, _, output| output.value().to_f32())
    }

    fn analytic(&self) -> Result<Analytic> {
        for parameter in &self.parameters {
            parameter.clear_gradient();
        }
        let mut analytic = self.run(|tape, inputs, output| {
            let dtype = output.dtype();
            ensure!(dtype == DType::F32, DType, NAME, "the output is {dtype}; differences need float32");
            let values = output.value().to_f32()?;
            ensure!(values.iter().all(|value| value.is_finite()), Data, NAME, "the output is not finite");

            // Random weights, since a plain sum would be constant after a softmax or a norm.
            let weights = ops::random_normal(&self.device, output.shape(), DType::F32, self.seed)?;
            let gradients = tape.backward_with(&[(output, &weights)])?;
            Ok(Analytic {
                output_weights: weights.to_f32()?,
                output_norm: dot(&values, &values).sqrt(),
                gradients: inputs.iter().map(|input| gradients.of(input)?.to_f32()).collect::<Result<_>>()?,
            })
        })?;
        for parameter in &self.parameters {
            analytic.gradients.push(match parameter.gradient()? {
                Some(gradient) => gradient.to_f32()?,
                None => vec![0.0; parameter.shape().elements()],
            });
        }
        Ok(analytic)
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
