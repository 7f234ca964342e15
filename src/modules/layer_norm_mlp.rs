//! `LayerNormMlp`: a norm fused with the MLP after it.

use super::input_norm::{InputNorm, InputNormOutputs, InputNormSaved};
use super::norm::{NormSettings, norm_setters};
use super::projections::projection_setters;
use super::{
    Activation, InputGradients, Mlp, MlpBuilder, MlpSaved, NormOutput, OutputGradients, Outputs, Residual, impl_layer,
    setters,
};
use crate::error::Result;
use crate::plan::{Cost, Workload};
use crate::tensor::Tensor;
use crate::train::{Context, Module, Scope, Visitor};

/// Computes `mlp(norm(input))`. Under an FP8 recipe, the norm's kernel also casts the input of `fc1`.
///
/// Its parameters are `layer_norm_weight`, `layer_norm_bias` and those of the [`Mlp`].
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// use ottava::modules::Residual;
///
/// let mlp = LayerNormMlp::builder(32, 64).build(Scope::new(&device, 0))?;
/// let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
/// let (fused, _) = mlp.forward_with(&cx, &input, Some(Residual::from_input()))?;
/// assert_eq!(fused.output.to_f32()?, ops::add(&mlp.forward(&cx, &input)?.0, &input)?.to_f32()?);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LayerNormMlp {
    norm: InputNorm,
    mlp: Mlp,
}

/// What a [`LayerNormMlp`] saves for backward.
#[derive(Clone, Debug)]
pub struct LayerNormMlpSaved(InputNormSaved, MlpSaved);

crate::impl_visit_tensors!(LayerNormMlpSaved(norm, mlp));

/// The settings of a [`LayerNormMlp`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LayerNormMlpBuilder {
    pub(super) norm: NormSettings,
    norm_output: NormOutput,
    pub(super) mlp: MlpBuilder,
}

impl LayerNormMlpBuilder {
    norm_setters!(norm);
    projection_setters!(mlp.projections);
    setters! {
        /// The activation between the two linears. Default: GELU.
        activation: Activation => mlp.activation;
        /// Whether `fc2_bias` is returned instead of added. Default: no.
        return_bias: bool => mlp.projections.returns_bias;
        /// Whether the norm's output is returned too, and in which form. Default: not returned.
        norm_output: NormOutput => norm_output;
    }

    /// Estimates the module's FLOPs, memory and communication under `workload`, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        let mlp = self.mlp_builder().cost(workload)?;
        Ok(self.norm.cost(workload, self.mlp.hidden_size).then(mlp))
    }

    /// Builds the module, with its parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<LayerNormMlp> {
        let name = scope.module_name("LayerNormMLP");
        let hidden_size = self.mlp.hidden_size;
        let parallel = &self.mlp.projections.parallel;
        scope.transaction(|| {
            let norm = InputNorm::new(&name, &scope, hidden_size, Some(self.norm), self.norm_output, parallel)?;
            let mlp = self.mlp_builder().build(scope.clone())?;
            Ok(LayerNormMlp { norm, mlp })
        })
    }

    fn mlp_builder(&self) -> MlpBuilder {
        let mut mlp = self.mlp.clone();
        mlp.returns_gathered_input = self.norm_output.is_gathered();
        mlp
    }
}

impl LayerNormMlp {
    /// Starts a builder. `ffn_hidden_size` is the width of the activation's output. The sizes are global, before any
    /// tensor-parallel sharding.
    pub fn builder(hidden_size: usize, ffn_hidden_size: usize) -> LayerNormMlpBuilder {
        LayerNormMlpBuilder {
            norm: NormSettings::default(),
            norm_output: NormOutput::NotReturned,
            mlp: Mlp::builder(hidden_size, ffn_hidden_size),
        }
    }

    /// The MLP that follows the norm.
    pub fn mlp(&self) -> &Mlp {
        &self.mlp
    }

    /// Runs the forward pass, with an optional residual connection. The outputs include the bias and the norm's output
    /// if the builder asked for them.
    pub fn forward_with(
        &self,
        cx: &Context,
        input: &Tensor,
        residual: Option<Residual<'_>>,
    ) -> Result<(Outputs, LayerNormMlpSaved)> {
        cx.attempt(self.name(), || {
            let (InputNormOutputs { ln_out, ln_out_return, epilogue }, norm_saved) =
                self.norm.forward(cx, input, self.mlp.fc1(), residual)?;
            let (outputs, mlp_saved) = self.mlp.forward_with(cx, ln_out, epilogue)?;
            Ok((Outputs::new(outputs, ln_out_return)?, LayerNormMlpSaved(norm_saved, mlp_saved)))
        })
    }

    /// Runs the backward pass, given a gradient for each output that was used. It adds to the parameters' gradients,
    /// and returns the inputs'.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: LayerNormMlpSaved,
        gradients: OutputGradients,
    ) -> Result<InputGradients> {
        let LayerNormMlpSaved(norm_saved, mlp_saved) = saved;
        cx.attempt(self.name(), || {
            cx.batching_partial_sums(|cx| {
                let (grad_mlp_output, bypass) = self.norm.split_gradients(&norm_saved, gradients)?;
                let grad_ln_out = self.mlp.backward_with(cx, mlp_saved, grad_mlp_output)?;
                self.norm.backward(cx, norm_saved, grad_ln_out, bypass)
            })
        })
    }

    fn name(&self) -> &str {
        self.norm.module_name()
    }
}

impl Module for LayerNormMlp {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.norm, &self.mlp).visit(visitor);
    }
}

impl_layer!(LayerNormMlp, LayerNormMlpSaved, None);
