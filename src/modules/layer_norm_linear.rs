//! `LayerNormLinear`: a norm fused with the linear after it.

use super::input_norm::{InputNorm, InputNormOutputs, InputNormSaved};
use super::norm::{NormSettings, norm_setters};
use super::{
    InputGradients, Linear, LinearBuilder, LinearSaved, NormOutput, OutputGradients, Outputs, impl_layer, setters,
};
use crate::comm::Parallel;
use crate::error::Result;
use crate::plan::{Cost, Workload};
use crate::tensor::Tensor;
use crate::train::{Context, Init, Module, Parameter, Scope, Visitor};

/// Computes `linear(norm(input))`. Under an FP8 recipe, the norm's kernel also casts the linear's input.
///
/// Its parameters are `layer_norm_weight`, `layer_norm_bias`, `weight` and `bias`.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let layer = LayerNormLinear::builder(32, 96).norm_output(NormOutput::Ungathered).build(Scope::new(&device, 0))?;
/// let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
/// let (outputs, _) = layer.forward_with(&cx, &input)?;
/// assert_eq!(*outputs.output.shape(), [5, 96]);
/// assert_eq!(outputs.norm_output.unwrap().shape(), input.shape());
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LayerNormLinear {
    norm: InputNorm,
    linear: Linear,
}

/// The settings of a [`LayerNormLinear`]. It cannot be row-parallel, since a norm needs all input features.
#[derive(Clone, Debug)]
#[must_use]
pub struct LayerNormLinearBuilder {
    norm: NormSettings,
    norm_output: NormOutput,
    linear: LinearBuilder,
}

/// What a [`LayerNormLinear`] saves for backward.
#[derive(Clone, Debug)]
pub struct LayerNormLinearSaved(InputNormSaved, LinearSaved);

crate::impl_visit_tensors!(LayerNormLinearSaved(norm, linear));

impl LayerNormLinearBuilder {
    norm_setters!(norm);
    setters! {
        /// Whether the norm's output is returned too, and in which form. Default: not returned.
        norm_output: NormOutput => norm_output;
        /// Whether the linear has a bias. Default: yes.
        bias: bool => linear.bias;
        /// Whether the linear's bias is returned instead of added. Default: no.
        return_bias: bool => linear.returns_bias;
        /// How the weight is initialised. Default: normal with standard deviation 0.023.
        init: Init => linear.init;
    }

    /// Shards the output features over the tensor-parallel ranks. See [`LinearBuilder::column_parallel`].
    pub fn column_parallel(self, parallel: Parallel) -> Self {
        Self { linear: self.linear.column_parallel(parallel), ..self }
    }

    /// Keeps the whole weight on every rank. See [`LinearBuilder::replicated`].
    pub fn replicated(self, parallel: Parallel) -> Self {
        Self { linear: self.linear.replicated(parallel), ..self }
    }

    /// Names consecutive ranges of the output features. See [`LinearBuilder::segments`].
    pub fn segments(self, segments: &[(&str, usize)]) -> Self {
        Self { linear: self.linear.segments(segments), ..self }
    }

    /// Gives each named range of output features its own parameters. See [`LinearBuilder::split_parameters`].
    pub fn split_parameters(self, segments: &[(&str, usize)]) -> Self {
        Self { linear: self.linear.split_parameters(segments), ..self }
    }

    /// Uses an existing parameter as the weight. See [`LinearBuilder::tied_weight`].
    pub fn tied_weight(self, weight: &Parameter) -> Self {
        Self { linear: self.linear.tied_weight(weight), ..self }
    }

    /// Estimates the module's FLOPs, memory and communication under `workload`, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        let linear = self.linear.clone().return_gathered_input(self.norm_output.is_gathered()).cost(workload)?;
        Ok(self.norm.cost(workload, self.linear.in_features).then(linear))
    }

    /// Builds the module, with its parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<LayerNormLinear> {
        let Self { norm, norm_output, linear } = self;
        let name = scope.module_name("LayerNormLinear");
        scope.transaction(|| {
            let norm = InputNorm::new(&name, &scope, linear.in_features, Some(norm), norm_output, &linear.parallel)?;
            let linear = linear.return_gathered_input(norm_output.is_gathered()).build(scope.clone())?;
            Ok(LayerNormLinear { norm, linear })
        })
    }
}

impl LayerNormLinear {
    /// Starts a builder. The sizes are global, before any tensor-parallel sharding.
    pub fn builder(in_features: usize, out_features: usize) -> LayerNormLinearBuilder {
        LayerNormLinearBuilder {
            norm: NormSettings::default(),
            norm_output: NormOutput::NotReturned,
            linear: Linear::builder(in_features, out_features),
        }
    }

    /// The linear that follows the norm.
    pub fn linear(&self) -> &Linear {
        &self.linear
    }

    /// Runs the forward pass. The outputs include the bias and the norm's output if the builder asked for them.
    pub fn forward_with(&self, cx: &Context, input: &Tensor) -> Result<(Outputs, LayerNormLinearSaved)> {
        cx.attempt(self.name(), || {
            let (InputNormOutputs { ln_out, ln_out_return, epilogue }, norm_saved) =
                self.norm.forward(cx, input, &self.linear, None)?;
            let (outputs, linear_saved) = self.linear.forward_with(cx, ln_out, epilogue)?;
            Ok((Outputs::new(outputs, ln_out_return)?, LayerNormLinearSaved(norm_saved, linear_saved)))
        })
    }

    /// Runs the backward pass, given a gradient for each output that was used. It adds to the parameters' gradients,
    /// and returns the input's.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: LayerNormLinearSaved,
        gradients: OutputGradients,
    ) -> Result<InputGradients> {
        let LayerNormLinearSaved(norm_saved, linear_saved) = saved;
        cx.attempt(self.name(), || {
            cx.batching_partial_sums(|cx| {
                let (grad_linear_output, bypass) = self.norm.split_gradients(&norm_saved, gradients)?;
                let grad_ln_out = self.linear.backward_with(cx, linear_saved, grad_linear_output)?;
                self.norm.backward(cx, norm_saved, grad_ln_out, bypass)
            })
        })
    }

    fn name(&self) -> &str {
        self.norm.module_name()
    }
}

impl Module for LayerNormLinear {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.norm, &self.linear).visit(visitor);
    }
}

impl_layer!(LayerNormLinear, LayerNormLinearSaved);
