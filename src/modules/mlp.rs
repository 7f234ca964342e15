//! Two linears around an activation, with or without a norm in front.

use super::input_norm::{InputNorm, InputNormSaved, plain_layer};
use super::norm::{NormSettings, norm_setters};
use super::projections::{Projections, projection_setters};
use super::{
    Activation, Epilogue, InputGradients, Linear, LinearBuilder, LinearGradients, LinearOutputs, LinearSaved,
    NormOutput, OutputGradients, Outputs, Residual, setters,
};
use crate::error::{Result, ensure};
use crate::plan::{Cost, Workload};
use crate::tensor::{Operand, Tensor};
use crate::train::{Context, Layer, Module, Scope, Visitor};

/// `fc2(activation(fc1(input)))`, with the parameters `fc1_weight`, `fc1_bias`, `fc2_weight` and `fc2_bias`.
///
/// For a gated activation, `fc1` has the segments `gate` and `up`.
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

/// What an [`Mlp`] keeps for backward.
#[derive(Debug)]
pub struct MlpSaved(LinearSaved, LinearSaved);

/// A norm that writes FP8 for the [`Mlp`] after it. It adds the parameters `layer_norm_weight` and `layer_norm_bias`.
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

/// What a [`LayerNormMlp`] keeps for backward.
#[derive(Debug)]
pub struct LayerNormMlpSaved(InputNormSaved, MlpSaved);

/// The settings of an [`Mlp`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MlpBuilder {
    hidden: usize,
    inner: usize,
    activation: Activation,
    projections: Projections,
}

impl MlpBuilder {
    projection_setters!(projections);
    setters! {
        /// Default: GELU.
        activation: Activation => activation;
        /// Whether `fc2_bias` is returned instead of added. Default: no.
        return_bias: bool => projections.return_bias;
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<Mlp> {
        scope.building(|| self.assemble(&scope, false))
    }

    /// What it would need, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        self.cost_with(workload, false)
    }

    fn cost_with(&self, workload: &Workload, returns_input: bool) -> Result<Cost> {
        let [fc1, fc2] = self.linears("MLP", returns_input)?.map(|linear| linear.cost(workload));
        Ok(fc1?.then(workload.activation(self.inner, self.activation.is_gated())).then(fc2?))
    }

    fn linears(&self, name: &str, returns_input: bool) -> Result<[LinearBuilder; 2]> {
        let &Self { hidden, inner, activation, .. } = self;
        activation.check(name)?;
        ensure!(inner <= usize::MAX / 2, Memory, name, "the inner size {inner} overflows");
        let fc1 = match activation.is_gated() {
            true => self.projections.inward(hidden, 2 * inner).segments(&[("gate", inner), ("up", inner)]),
            false => self.projections.inward(hidden, inner),
        };
        Ok([fc1.return_gathered_input(returns_input), self.projections.outward(inner, hidden)])
    }

    fn assemble(&self, scope: &Scope, returns_input: bool) -> Result<Mlp> {
        let name = scope.label("MLP");
        let [fc1, fc2] = self.linears(&name, returns_input)?;
        let fc1 = fc1.build(scope.prefixed("fc1_"))?;
        let fc2 = fc2.build(scope.prefixed("fc2_"))?;
        Ok(Mlp { name, fc1, activation: self.activation, fc2 })
    }
}

impl Mlp {
    /// The sizes are those over all ranks. `ffn_hidden_size` is the activation's output width.
    pub fn builder(hidden_size: usize, ffn_hidden_size: usize) -> MlpBuilder {
        MlpBuilder {
            hidden: hidden_size,
            inner: ffn_hidden_size,
            activation: Activation::default(),
            projections: Projections::default(),
        }
    }

    /// The first linear, whose quantiser a producer takes.
    pub fn fc1(&self) -> &Linear {
        &self.fc1
    }

    /// The second linear.
    pub fn fc2(&self) -> &Linear {
        &self.fc2
    }

    /// The forward pass, with an `epilogue` for the second linear.
    pub fn forward_with(
        &self,
        cx: &Context,
        input: impl Into<Operand>,
        epilogue: Epilogue<'_>,
    ) -> Result<(LinearOutputs, MlpSaved)> {
        let between = Epilogue::default().activation(self.activation).next(self.fc2.input_quantizer(cx));
        let (inner, fc1) = self.fc1.forward_with(cx, input, between)?;
        let (outputs, fc2) = self.fc2.forward_with(cx, inner.output, epilogue)?;
        Ok((LinearOutputs { gathered_input: inner.gathered_input, ..outputs }, MlpSaved(fc1, fc2)))
    }

    /// The backward pass, with a gradient for each output.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: MlpSaved,
        mut gradients: LinearGradients,
    ) -> Result<InputGradients> {
        let gathered_input = gradients.gathered_input.take();
        let InputGradients { input: output, accumulated, .. } = self.fc2.backward_with(cx, saved.1, gradients)?;
        Ok(InputGradients {
            accumulated,
            ..self.fc1.backward_with(cx, saved.0, LinearGradients { output, bias: None, gathered_input })?
        })
    }
}

impl Module for Mlp {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.fc1, &self.fc2).visit(visitor);
    }
}

impl Layer for Mlp {
    type Saved = MlpSaved;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, MlpSaved)> {
        let (outputs, saved) = self.forward_with(cx, input, Epilogue::default())?;
        Ok((cx.attempt(&self.name, || outputs.only_output(&self.name))?, saved))
    }

    fn backward(&self, cx: &Context, saved: MlpSaved, gradient: &Tensor) -> Result<Tensor> {
        let gradients = self.backward_with(cx, saved, LinearGradients::new(gradient))?;
        cx.attempt(&self.name, || gradients.only_input(&self.name))
    }
}

/// The settings of a [`LayerNormMlp`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LayerNormMlpBuilder {
    norm: NormSettings,
    norm_output: NormOutput,
    mlp: MlpBuilder,
}

impl LayerNormMlpBuilder {
    norm_setters!(norm);
    projection_setters!(mlp.projections);
    setters! {
        /// Default: GELU.
        activation: Activation => mlp.activation;
        /// Whether `fc2_bias` is returned instead of added. Default: no.
        return_bias: bool => mlp.projections.return_bias;
        /// Default: not returned.
        norm_output: NormOutput => norm_output;
    }

    /// What it would need, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        let mlp = self.mlp.cost_with(workload, self.norm_output == NormOutput::Gathered)?;
        Ok(workload.norm(self.mlp.hidden, self.norm.kind.vectors()).then(mlp))
    }

    pub(super) fn sharing(self, norm: NormSettings, projections: Projections) -> Self {
        Self { norm, mlp: MlpBuilder { projections, ..self.mlp }, ..self }
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<LayerNormMlp> {
        let Self { norm, norm_output, mlp } = self;
        scope.building(|| {
            let norm = InputNorm::new(
                &scope.label("LayerNormMLP"),
                &scope,
                mlp.hidden,
                Some(norm),
                norm_output,
                &mlp.projections.parallel,
            )?;
            Ok(LayerNormMlp { norm, mlp: mlp.assemble(&scope, norm_output == NormOutput::Gathered)? })
        })
    }
}

impl LayerNormMlp {
    /// The sizes are those over all ranks. `ffn_hidden_size` is the activation's output width.
    pub fn builder(hidden_size: usize, ffn_hidden_size: usize) -> LayerNormMlpBuilder {
        LayerNormMlpBuilder {
            norm: NormSettings::default(),
            norm_output: NormOutput::NotReturned,
            mlp: Mlp::builder(hidden_size, ffn_hidden_size),
        }
    }

    /// The part after the norm.
    pub fn mlp(&self) -> &Mlp {
        &self.mlp
    }

    /// The forward pass, with an optional skip connection, and with the bias and the norm's output if those are returned.
    pub fn forward_with(
        &self,
        cx: &Context,
        input: &Tensor,
        residual: Option<Residual<'_>>,
    ) -> Result<(Outputs, LayerNormMlpSaved)> {
        let (outputs, norm, mlp) = self.norm.forward(cx, input, &self.mlp.fc1, residual, |normed, epilogue| {
            self.mlp.forward_with(cx, normed, epilogue)
        })?;
        Ok((outputs, LayerNormMlpSaved(norm, mlp)))
    }

    /// The backward pass, with a gradient for each output that was used.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: LayerNormMlpSaved,
        gradients: OutputGradients,
    ) -> Result<InputGradients> {
        self.norm.backward(cx, saved.0, gradients, |gradients| self.mlp.backward_with(cx, saved.1, gradients))
    }

    fn name(&self) -> &str {
        self.norm.name()
    }
}

impl Module for LayerNormMlp {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.norm, &self.mlp).visit(visitor);
    }
}

plain_layer!(LayerNormMlp, LayerNormMlpSaved, None);
