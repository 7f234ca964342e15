//! `Mlp`: the linears `fc1` and `fc2` around an activation.

use super::projections::{ProjectionSettings, projection_setters};
use super::{
    Activation, Epilogue, InputGradients, Linear, LinearBuilder, LinearGradients, LinearOutputs, LinearSaved, setters,
};
use crate::error::{Result, ensure};
use crate::plan::{Cost, Workload};
use crate::tensor::{Operand, Tensor};
use crate::train::{Context, Layer, Module, Scope, Visitor};

/// Computes `fc2(activation(fc1(input)))`, with the parameters `fc1_weight`, `fc1_bias`, `fc2_weight` and `fc2_bias`.
///
/// With a gated activation, `fc1` is twice as wide, and has the segments `gate` and `up`.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let mlp = Mlp::builder(32, 64).activation(Activation::SwiGlu).build(Scope::new(&device, 0))?;
/// assert_eq!(*mlp.fc1().weight().shape(), [2 * 64, 32]);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Mlp {
    name: String,
    fc1: Linear,
    activation: Activation,
    fc2: Linear,
}

/// What an [`Mlp`] saves for backward.
#[derive(Clone, Debug)]
pub struct MlpSaved(LinearSaved, LinearSaved);

crate::impl_visit_tensors!(MlpSaved(fc1, fc2));

/// The settings of an [`Mlp`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MlpBuilder {
    pub(super) hidden_size: usize,
    ffn_hidden_size: usize,
    pub(super) activation: Activation,
    pub(super) projections: ProjectionSettings,
    /// Whether `fc1` returns its all-gathered input, which is the gathered norm output of a `LayerNormMlp`.
    pub(super) returns_gathered_input: bool,
}

impl MlpBuilder {
    projection_setters!(projections);
    setters! {
        /// The activation between the two linears. Default: GELU.
        activation: Activation => activation;
        /// Whether `fc2_bias` is returned instead of added. Default: no.
        return_bias: bool => projections.returns_bias;
    }

    /// Builds the MLP, with its parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<Mlp> {
        let name = scope.module_name("MLP");
        self.check(&name)?;
        scope.transaction(|| {
            let fc1 = self.fc1().build(scope.prefixed("fc1_"))?;
            let fc2 = self.fc2().build(scope.prefixed("fc2_"))?;
            Ok(Mlp { name, fc1, activation: self.activation, fc2 })
        })
    }

    /// Estimates the MLP's FLOPs, memory and communication under `workload`, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        self.check("MLP")?;
        let fc1 = self.fc1().cost(workload)?;
        let activation = workload.activation(self.ffn_hidden_size, self.activation.is_gated());
        let fc2 = self.fc2().cost(workload)?;
        Ok(fc1.then(activation).then(fc2))
    }

    fn check(&self, name: &str) -> Result<()> {
        let size = self.ffn_hidden_size;
        self.activation.check(name)?;
        ensure!(size <= usize::MAX / 2, Memory, name, "the FFN hidden size {size} overflows");
        Ok(())
    }

    fn fc1(&self) -> LinearBuilder {
        let &Self { hidden_size, ffn_hidden_size, .. } = self;
        let fc1 = if self.activation.is_gated() {
            let segments = [("gate", ffn_hidden_size), ("up", ffn_hidden_size)];
            self.projections.input_projection(hidden_size, 2 * ffn_hidden_size).segments(&segments)
        } else {
            self.projections.input_projection(hidden_size, ffn_hidden_size)
        };
        fc1.return_gathered_input(self.returns_gathered_input)
    }

    fn fc2(&self) -> LinearBuilder {
        self.projections.output_projection(self.ffn_hidden_size, self.hidden_size)
    }
}

impl Mlp {
    /// Starts a builder. `ffn_hidden_size` is the width of the activation's output. The sizes are global, before any
    /// tensor-parallel sharding.
    pub fn builder(hidden_size: usize, ffn_hidden_size: usize) -> MlpBuilder {
        MlpBuilder {
            hidden_size,
            ffn_hidden_size,
            activation: Activation::default(),
            projections: ProjectionSettings::default(),
            returns_gathered_input: false,
        }
    }

    /// The first linear. Hand its [quantiser](Linear::input_quantizer) to the module that produces the MLP's input.
    pub fn fc1(&self) -> &Linear {
        &self.fc1
    }

    /// The second linear.
    pub fn fc2(&self) -> &Linear {
        &self.fc2
    }

    /// Runs the forward pass, with `epilogue` applied by `fc2`.
    pub fn forward_with(
        &self,
        cx: &Context,
        input: impl Into<Operand>,
        epilogue: Epilogue<'_>,
    ) -> Result<(LinearOutputs, MlpSaved)> {
        // fc1 applies the activation, and casts the result for fc2.
        let fc1_epilogue = Epilogue::default().activation(self.activation).next(self.fc2.input_quantizer(cx));
        let (fc1_outputs, fc1_saved) = self.fc1.forward_with(cx, input, fc1_epilogue)?;
        let LinearOutputs { output: act_out, gathered_input, .. } = fc1_outputs;

        let (fc2_outputs, fc2_saved) = self.fc2.forward_with(cx, act_out, epilogue)?;
        Ok((LinearOutputs { gathered_input, ..fc2_outputs }, MlpSaved(fc1_saved, fc2_saved)))
    }

    /// Runs the backward pass, given a gradient for each output. It adds to the parameters' gradients, and returns
    /// those of the input and of any tensor that the epilogue accumulated.
    pub fn backward_with(&self, cx: &Context, saved: MlpSaved, gradients: LinearGradients) -> Result<InputGradients> {
        let MlpSaved(fc1_saved, fc2_saved) = saved;
        // fc1's epilogue was the activation, which fc2's dgrad takes its result back through.
        cx.batching_partial_sums(|cx| self.fc2.backward_into(cx, fc2_saved, gradients, &self.fc1, fc1_saved))
    }
}

impl Module for Mlp {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.fc1, &self.fc2).visit(visitor);
    }
}

impl Layer for Mlp {
    type Saved = MlpSaved;

    fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
        crate::VisitTensors::visit_tensors(saved, visit);
    }

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, MlpSaved)> {
        let (outputs, saved) = self.forward_with(cx, input, Epilogue::default())?;
        let output = cx.attempt(&self.name, || outputs.into_output(&self.name))?;
        Ok((output, saved))
    }

    fn backward(&self, cx: &Context, saved: MlpSaved, grad_output: &Tensor) -> Result<Tensor> {
        let gradients = self.backward_with(cx, saved, LinearGradients::new(grad_output))?;
        cx.attempt(&self.name, || gradients.into_grad_input(&self.name))
    }
}
