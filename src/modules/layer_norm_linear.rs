//! A norm and a linear.

use super::input_norm::{InputNorm, InputNormSaved, plain_layer};
use super::norm::{NormSettings, norm_setters};
use super::{InputGradients, Linear, LinearBuilder, LinearSaved, NormOutput, OutputGradients, Outputs, setters};
use crate::comm::Parallel;
use crate::error::Result;
use crate::plan::{Cost, Workload};
use crate::tensor::Tensor;
use crate::train::{Context, Init, Module, Parameter, Scope, Visitor};

/// A norm that writes FP8 for the linear after it. Its parameters are `layer_norm_weight`, `layer_norm_bias`, `weight`
/// and `bias`.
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

/// What a [`LayerNormLinear`] keeps for backward.
#[derive(Debug)]
pub struct LayerNormLinearSaved(InputNormSaved, LinearSaved);

impl LayerNormLinearBuilder {
    norm_setters!(norm);
    setters! {
        /// Default: not returned.
        norm_output: NormOutput => norm_output;
        /// Whether the linear has a bias. Default: yes.
        bias: bool => linear.bias;
        /// Whether that bias is returned instead of added. Default: no.
        return_bias: bool => linear.returns_bias;
        /// The weight's first values. Default: normal with deviation 0.023.
        init: Init => linear.init;
    }

    /// See [`LinearBuilder::column_parallel`].
    pub fn column_parallel(self, parallel: Parallel) -> Self {
        Self { linear: self.linear.column_parallel(parallel), ..self }
    }

    /// See [`LinearBuilder::replicated`].
    pub fn replicated(self, parallel: Parallel) -> Self {
        Self { linear: self.linear.replicated(parallel), ..self }
    }

    /// See [`LinearBuilder::segments`].
    pub fn segments(self, segments: &[(&str, usize)]) -> Self {
        Self { linear: self.linear.segments(segments), ..self }
    }

    /// See [`LinearBuilder::split_parameters`].
    pub fn split_parameters(self, segments: &[(&str, usize)]) -> Self {
        Self { linear: self.linear.split_parameters(segments), ..self }
    }

    /// See [`LinearBuilder::tied_weight`].
    pub fn tied_weight(self, weight: &Parameter) -> Self {
        Self { linear: self.linear.tied_weight(weight), ..self }
    }

    /// What it would need, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        let linear =
            self.linear.clone().return_gathered_input(self.norm_output == NormOutput::Gathered).cost(workload)?;
        Ok(workload.norm(self.linear.in_features, self.norm.kind.vectors()).then(linear))
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<LayerNormLinear> {
        let Self { norm, norm_output, linear } = self;
        scope.building(|| {
            let norm = InputNorm::new(
                &scope.label("LayerNormLinear"),
                &scope,
                linear.in_features,
                Some(norm),
                norm_output,
                &linear.parallel,
            )?;
            Ok(LayerNormLinear {
                norm,
                linear: linear.return_gathered_input(norm_output == NormOutput::Gathered).build(scope.clone())?,
            })
        })
    }
}

impl LayerNormLinear {
    /// The sizes are those over all ranks.
    pub fn builder(in_features: usize, out_features: usize) -> LayerNormLinearBuilder {
        LayerNormLinearBuilder {
            norm: NormSettings::default(),
            norm_output: NormOutput::NotReturned,
            linear: Linear::builder(in_features, out_features),
        }
    }

    /// The linear.
    pub fn linear(&self) -> &Linear {
        &self.linear
    }

    /// The forward pass, with the bias and the norm's output if those are returned.
    pub fn forward_with(&self, cx: &Context, input: &Tensor) -> Result<(Outputs, LayerNormLinearSaved)> {
        let (outputs, norm, linear) = self.norm.forward(cx, input, &self.linear, None, |normed, epilogue| {
            self.linear.forward_with(cx, normed, epilogue)
        })?;
        Ok((outputs, LayerNormLinearSaved(norm, linear)))
    }

    /// The backward pass, with a gradient for each output that was used.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: LayerNormLinearSaved,
        gradients: OutputGradients,
    ) -> Result<InputGradients> {
        self.norm.backward(cx, saved.0, gradients, |gradients| self.linear.backward_with(cx, saved.1, gradients))
    }

    fn name(&self) -> &str {
        self.norm.name()
    }
}

impl Module for LayerNormLinear {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.norm, &self.linear).visit(visitor);
    }
}

plain_layer!(LayerNormLinear, LayerNormLinearSaved);
