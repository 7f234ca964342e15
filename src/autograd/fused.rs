//! The modules with optional inputs and outputs on a tape, through their `forward_with` and `backward_with`.

use super::graph::{BackwardFn, GradientList};
use super::inputs::OptionalInput;
use super::var::OutputType;
use super::{Inputs, Tape, Var};
use crate::error::Result;
use crate::modules::{
    InputGradients, LayerNormLinear, LayerNormMlp, Linear, LinearGradients, Mlp, Moe, MultiheadAttention,
    OutputGradients, Outputs, Router, Routing, TransformerLayer,
};
use crate::ops;
use crate::tensor::{Tensor, VisitTensors};
use crate::train::{Context, Module};

/// A built-in module that [`Tape::forward_with`] runs. The trait is sealed.
pub trait FusedModule: Module {
    #[doc(hidden)]
    fn run(&self, tape: &Tape, inputs: Inputs<'_>, _: Sealed) -> Result<VarOutputs>;
}

/// No other crate can name this type, and so implement [`FusedModule`].
#[derive(Debug)]
#[allow(unnameable_types)]
pub struct Sealed;

/// The results of [`Tape::forward_with`], which are a module's [`Outputs`] as variables. Any of them may go unused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VarOutputs {
    /// The main output. That of a [`Router`] is its [weights](Routing::weights).
    pub output: Var,
    /// The last linear's bias, if the module returns it instead of adding it.
    pub bias: Option<Var>,
    /// The first norm's output, if the module [returns it](crate::modules::NormOutput). For a [`Linear`] it is the
    /// gathered input. If it is gathered, the ranks' gradients are summed.
    pub norm_output: Option<Var>,
    /// How this rank's tokens were routed, if there are experts.
    pub routing: Option<Routing>,
    /// The [load-balancing loss](Routing::balancing_loss), if there are experts. It is `None` in inference.
    pub balancing_loss: Option<Var>,
    /// The [probability sums](crate::modules::ExpertLoad::probability_sums) that it comes from, for a loss of your own.
    pub probability_sums: Option<Var>,
}

impl Tape {
    /// Runs a built-in module with its optional [`Inputs`], and returns all its outputs.
    ///
    /// ```
    /// # use ottava::prelude::*;
    /// # let device = Device::cpu()?;
    /// # let tape = Tape::new(&Context::inference(&device, None)?);
    /// use ottava::modules::Residual;
    ///
    /// let mlp = LayerNormMlp::builder(32, 64).norm_output(NormOutput::Gathered).build(Scope::new(&device, 0))?;
    /// let x = tape.input(&ops::random_normal(&device, &[5, 32], DType::F32, 0)?)?;
    /// let outputs = tape.forward_with(&mlp, Inputs::new(&x).residual(Residual::from_input()))?;
    /// assert_eq!(outputs.norm_output.unwrap().shape(), outputs.output.shape());
    /// # Ok::<(), ottava::Error>(())
    /// ```
    pub fn forward_with<'a>(&self, module: &impl FusedModule, inputs: impl Into<Inputs<'a>>) -> Result<VarOutputs> {
        module.run(self, inputs.into(), Sealed)
    }

    /// Records a call of `module` that gave `outputs`. `backward` gets a clone of the module.
    fn record_fused<M: Module + Clone + 'static, S: VisitTensors + Send + 'static>(
        &self,
        module: &M,
        inputs: &Inputs<'_>,
        outputs: Outputs,
        saved: S,
        backward: impl FnOnce(&M, &Context, S, OutputGradients) -> Result<InputGradients> + Send + 'static,
    ) -> Result<VarOutputs> {
        let saved = self.context().keep(saved, S::visit_tensors)?;
        let Outputs { output, bias, norm_output, routing } = outputs;
        let load = routing.as_ref().and_then(|routing| routing.load.as_ref());
        let probability_sums = load.map(|load| load.probability_sums.clone());

        // Only the inputs and outputs that exist are recorded, in these orders.
        let optional_inputs = [&inputs.accumulated, &inputs.encoder_output, &inputs.attention_bias];
        let optional_outputs = [bias, norm_output, probability_sums];
        let has_input = optional_inputs.map(Option::is_some);
        let optional_types = optional_outputs.each_ref().map(|output| output.as_ref().map(OutputType::of));
        let output_type = OutputType::of(&output);
        let all_inputs: Vec<_> = [&inputs.input].into_iter().chain(optional_inputs.into_iter().flatten()).collect();
        let all_outputs = [output].into_iter().chain(optional_outputs.into_iter().flatten()).collect();

        let make_backward = || -> BackwardFn {
            let module = module.clone();
            Box::new(move |cx, gradients| {
                let grad_outputs = output_gradients(cx, output_type, optional_types, gradients)?;
                let InputGradients { input, accumulated, encoder_output, attention_bias } =
                    backward(&module, cx, saved.take()?, grad_outputs)?;
                let optional = [accumulated, encoder_output, attention_bias].into_iter().zip(has_input);
                let given = optional.filter_map(|(gradient, is_given)| is_given.then_some(gradient));
                Ok([Some(input)].into_iter().chain(given).collect())
            })
        };
        let mut variables = self.record(module, &all_inputs, all_outputs, make_backward)?.into_iter();
        let output = variables.next().expect("the main output comes first");
        let [bias, norm_output, probability_sums] = optional_types.map(|exists| exists.and_then(|_| variables.next()));

        let mut balancing_loss = None;
        if let Some((routing, probability_sums)) = routing.as_ref().zip(probability_sums.as_ref()) {
            balancing_loss = self.record_balancing_loss(routing, probability_sums)?;
        }
        Ok(VarOutputs { output, bias, norm_output, routing, balancing_loss, probability_sums })
    }

    /// [`Self::record_fused`] for a module that routes tokens. `backward` gets the gradients of `output` and of the
    /// routing's probability sums.
    fn record_routed<M: Module + Clone + 'static, S: VisitTensors + Send + 'static>(
        &self,
        module: &M,
        inputs: &Inputs<'_>,
        output: Tensor,
        routing: Routing,
        saved: S,
        backward: impl FnOnce(&M, &Context, S, &Tensor, Option<&Tensor>) -> Result<Tensor> + Send + 'static,
    ) -> Result<VarOutputs> {
        let outputs = Outputs { output, bias: None, norm_output: None, routing: Some(routing) };
        self.record_fused(module, inputs, outputs, saved, |module, cx, saved, gradients| {
            let OutputGradients { output, balancing_loss, .. } = gradients;
            backward(module, cx, saved, &output, balancing_loss.as_ref()).map(InputGradients::from_grad_input)
        })
    }
}

/// Names the `gradients` of the recorded outputs. The optional ones are the bias, the norm's output and the probability
/// sums.
fn output_gradients(
    cx: &Context,
    output_type: OutputType,
    optional_types: [Option<OutputType>; 3],
    gradients: GradientList,
) -> Result<OutputGradients> {
    let mut gradients = gradients.into_iter();
    let output = output_type.gradient_or_zeros(cx, gradients.next().flatten())?;
    let [mut bias, norm_output, balancing_loss] = optional_types.map(|exists| exists.and_then(|_| gradients.next()?));
    // A module requires the gradient of a bias that it returned.
    if let [Some(bias_type), ..] = optional_types {
        bias = Some(bias_type.gradient_or_zeros(cx, bias)?);
    }
    Ok(OutputGradients { output, bias, is_norm_output_unused: norm_output.is_none(), norm_output, balancing_loss })
}

impl FusedModule for LayerNormLinear {
    fn run(&self, tape: &Tape, inputs: Inputs<'_>, _: Sealed) -> Result<VarOutputs> {
        inputs.check("LayerNormLinear", &[])?;
        let (outputs, saved) = self.forward_with(tape.context(), inputs.input.value())?;
        tape.record_fused(self, &inputs, outputs, saved, Self::backward_with)
    }
}

impl FusedModule for LayerNormMlp {
    fn run(&self, tape: &Tape, inputs: Inputs<'_>, _: Sealed) -> Result<VarOutputs> {
        inputs.check("LayerNormMlp", &[OptionalInput::Residual])?;
        let (outputs, saved) = self.forward_with(tape.context(), inputs.input.value(), inputs.whole_residual())?;
        tape.record_fused(self, &inputs, outputs, saved, Self::backward_with)
    }
}

impl FusedModule for MultiheadAttention {
    fn run(&self, tape: &Tape, inputs: Inputs<'_>, _: Sealed) -> Result<VarOutputs> {
        inputs.check("MultiheadAttention", &[OptionalInput::Attention, OptionalInput::Residual])?;
        let attention = inputs.attention_inputs();
        let (outputs, saved) =
            self.forward_with(tape.context(), inputs.input.value(), &attention, inputs.whole_residual())?;
        tape.record_fused(self, &inputs, outputs, saved, Self::backward_with)
    }
}

impl FusedModule for TransformerLayer {
    fn run(&self, tape: &Tape, inputs: Inputs<'_>, _: Sealed) -> Result<VarOutputs> {
        inputs.check("TransformerLayer", &[OptionalInput::Attention])?;
        let (outputs, saved) = self.forward_with(tape.context(), inputs.input.value(), &inputs.attention_inputs())?;
        tape.record_fused(self, &inputs, outputs, saved, Self::backward_with)
    }
}

/// Implements [`FusedModule`] for modules that take an epilogue.
macro_rules! impl_for_linears {
    ($($module:ident),+) => {$(
        impl FusedModule for $module {
            fn run(&self, tape: &Tape, inputs: Inputs<'_>, _: Sealed) -> Result<VarOutputs> {
                inputs.check(stringify!($module), &[OptionalInput::Residual, OptionalInput::Epilogue])?;
                let (outputs, saved) = self.forward_with(tape.context(), inputs.input.value(), inputs.epilogue())?;
                let has_residual = inputs.residual.is_some();
                let outputs = Outputs::new(outputs, None)?;
                tape.record_fused(self, &inputs, outputs, saved, move |module, cx, saved, gradients| {
                    linear_backward(gradients, has_residual, |gradients| module.backward_with(cx, saved, gradients))
                })
            }
        }
    )+};
}

impl_for_linears!(Linear, Mlp);

/// Runs a linear's or an MLP's `backward`, which leaves the gradient of a residual to its caller.
fn linear_backward(
    gradients: OutputGradients,
    has_residual: bool,
    backward: impl FnOnce(LinearGradients) -> Result<InputGradients>,
) -> Result<InputGradients> {
    let OutputGradients { output, bias, norm_output, .. } = gradients;
    let grad_residual = has_residual.then(|| output.clone());
    let is_gathered_input_unused = norm_output.is_none();
    let mut grad_inputs =
        backward(LinearGradients { output, bias, gathered_input: norm_output, is_gathered_input_unused })?;
    if let Some(grad_residual) = grad_residual {
        grad_inputs.input = ops::add(&grad_inputs.input, &grad_residual)?;
    }
    Ok(grad_inputs)
}

impl FusedModule for Moe {
    fn run(&self, tape: &Tape, inputs: Inputs<'_>, _: Sealed) -> Result<VarOutputs> {
        inputs.check("Moe", &[])?;
        let (output, routing, saved) = self.forward_with(tape.context(), inputs.input.value())?;
        tape.record_routed(self, &inputs, output, routing, saved, Self::backward_with)
    }
}

impl FusedModule for Router {
    fn run(&self, tape: &Tape, inputs: Inputs<'_>, _: Sealed) -> Result<VarOutputs> {
        inputs.check("Router", &[])?;
        let (routing, saved) = self.forward(tape.context(), inputs.input.value())?;
        tape.record_routed(self, &inputs, routing.weights.clone(), routing, saved, Self::backward)
    }
}
