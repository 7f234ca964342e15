//! Attention and an MLP, each inside a skip connection.

use super::attention::{attention_setters, multihead_setters};
use super::feed_forward::{FeedForward, FeedForwardSaved, Sparse};
use super::input_norm::plain_layer;
use super::norm::norm_setters;
use super::projections::projection_setters;
use super::{
    Activation, AttentionInputs, Experts, InputGradients, LayerNormMlp, LayerNormMlpBuilder, MaskType, Moe, MoeBuilder,
    MultiheadAttention, MultiheadAttentionBuilder, MultiheadAttentionSaved, Norm, NormOutput, NormSaved,
    OutputGradients, Outputs, Residual, Window, setters,
};
use crate::error::{Result, ensure};
use crate::ops::{self, Dropout};
use crate::plan::{Cost, Workload};
use crate::tensor::Tensor;
use crate::train::{Context, Layer, Module, Replay, Scope, Visitor};

/// One block of a transformer, with its parameters under `self_attention`, `inter_attention`, `layernorm_mlp` and
/// `layernorm`. By default it is GPT's: pre-norm, with causal self-attention.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let llama = TransformerLayer::builder(64, 176, 8)
///     .gqa_groups(2)
///     .rope(Rope::new(500000.0))
///     .normalization(Normalization::Rms)
///     .activation(Activation::SwiGlu)
///     .bias(false)
///     .build(Scope::new(&device, 0).at("layers.0"))?;
/// assert!(llama.parameters().iter().any(|each| each.path() == "layers.0.layernorm_mlp.fc1_weight"));
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TransformerLayer {
    name: String,
    self_attention: MultiheadAttention,
    cross_attention: Option<MultiheadAttention>,
    mlp: FeedForward,
    final_norm: Option<Norm>,
    /// After self-attention, cross-attention and the MLP.
    dropouts: [Dropout; 3],
    residual_from_norm: bool,
    side_by_side: bool,
    recompute: Recompute,
}

/// What a [`TransformerLayer`] runs again in its backward pass, so as to keep less. The results are the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recompute {
    /// It keeps all that it needs.
    #[default]
    Nothing,
    /// Self-attention, with its norm and projections.
    Attention,
    /// All of it, so that it keeps only its input.
    Layer,
}

/// What a [`TransformerLayer`] keeps for backward.
#[derive(Debug)]
pub struct TransformerLayerSaved(Kept<Parts>);

/// What a pass saved, or the means to run it again.
#[derive(Debug)]
enum Kept<S> {
    Saved(S),
    Inputs(Box<(Replay, Tensor, AttentionInputs)>),
}

impl<S> Kept<S> {
    /// Runs `forward`, and keeps only its inputs if there is a module `to_recompute`.
    fn run(
        cx: &Context,
        to_recompute: Option<&impl Module>,
        (input, inputs): (&Tensor, &AttentionInputs),
        forward: impl FnOnce(&Context, &Tensor, &AttentionInputs) -> Result<(Outputs, S)>,
    ) -> Result<(Outputs, Self)> {
        let replay = to_recompute.and_then(|module| Replay::record(cx, module));
        let (outputs, saved) = forward(cx, input, inputs)?;
        Ok((
            outputs,
            replay.map_or(Self::Saved(saved), |replay| Self::Inputs(Box::new((replay, input.clone(), inputs.clone())))),
        ))
    }

    fn restore(
        self,
        cx: &Context,
        module: &impl Module,
        forward: impl FnOnce(&Context, &Tensor, &AttentionInputs) -> Result<(Outputs, S)>,
    ) -> Result<S> {
        match self {
            Self::Saved(saved) => Ok(saved),
            Self::Inputs(kept) => Ok(forward(&kept.0.context(cx, module)?, &kept.1, &kept.2)?.1),
        }
    }
}

#[derive(Debug)]
struct Parts {
    self_attention: Kept<MultiheadAttentionSaved>,
    cross_attention: Option<MultiheadAttentionSaved>,
    mlp: FeedForwardSaved,
    final_norm: Option<NormSaved>,
}

/// The settings of a [`TransformerLayer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TransformerLayerBuilder {
    attention: MultiheadAttentionBuilder,
    inner: usize,
    experts: Option<Experts>,
    mlp_bias: Option<bool>,
    activation: Activation,
    hidden_dropout: f32,
    drop_path: f32,
    decoder: bool,
    cross_mask_type: MaskType,
    cross_window: Window,
    cross_fused: Option<bool>,
    residual_from_norm: bool,
    output_norm: bool,
    side_by_side: bool,
    recompute: Recompute,
}

impl TransformerLayerBuilder {
    multihead_setters!(attention);
    attention_setters!(attention.attention);
    projection_setters!(attention.projections);
    norm_setters!(attention.norm);
    setters! {
        /// The MLP's. Default: GELU.
        activation: Activation => activation;
        /// Puts a [`Moe`] in the MLP's place, whose every expert has that size. Default: none.
        experts: Experts => experts;
        /// Whether the MLP's linears have biases. Default: as the others.
        mlp_bias: bool => mlp_bias;
        /// The probability of dropping an element before each skip connection. Default: 0.1.
        hidden_dropout: f32 => hidden_dropout;
        /// The probability of dropping a sample's self-attention or MLP branch. Default: 0.
        drop_path_rate: f32 => drop_path;
        /// Whether cross-attention on an encoder output follows self-attention. Default: no.
        decoder: bool => decoder;
        /// Cross-attention's mask type. Default: no mask.
        cross_mask_type: MaskType => cross_mask_type;
        /// Cross-attention's window. Default: no limit.
        cross_window: Window => cross_window;
        /// Whether cross-attention's parameters are fused. Default: as self-attention's.
        fuse_cross_params: bool => cross_fused;
        /// Whether skip connections start after their norm. Default: no.
        residual_post_norm: bool => residual_from_norm;
        /// Whether the first norm moves to the end, as in BERT. Default: no.
        output_layernorm: bool => output_norm;
        /// Whether attention and the MLP both read the input, as in GPT-NeoX. Default: no.
        parallel_attention_mlp: bool => side_by_side;
        /// What the backward pass computes again. Default: nothing.
        recompute: Recompute => recompute;
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<TransformerLayer> {
        let name = scope.label("TransformerLayer");
        let shared = &self.attention;
        self.check(&name)?;
        scope.building(|| {
            let dropout = |branch, drop_path| Dropout::new(scope.at(branch), self.hidden_dropout)?.drop_path(drop_path);
            let final_norm = || shared.norm.build(&scope.at("layernorm"), shared.hidden, &shared.projections.parallel);
            let dropouts = [
                dropout("self_attention", self.drop_path)?,
                dropout("inter_attention", 0.0)?,
                dropout("layernorm_mlp", self.drop_path)?,
            ];
            Ok(TransformerLayer {
                name: name.clone(),
                self_attention: shared.clone().input_norm(!self.output_norm).build(scope.at("self_attention"))?,
                cross_attention: self
                    .decoder
                    .then(|| self.cross_attention().build(scope.at("inter_attention")))
                    .transpose()?,
                mlp: self.feed_forward(scope.at("layernorm_mlp"), &dropouts[2])?,
                final_norm: self.output_norm.then(final_norm).transpose()?,
                dropouts,
                residual_from_norm: self.residual_from_norm,
                side_by_side: self.side_by_side,
                recompute: self.recompute,
            })
        })
    }

    /// What it would need, without building it. An encoder output counts as long as the input.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        self.check("TransformerLayer")?;
        let shared = &self.attention;
        let hidden = self.attention.hidden;
        let mut cost = shared.clone().input_norm(!self.output_norm).cost(workload)?;
        let input = workload.between(hidden);
        if self.side_by_side {
            cost.forward_traffic = cost.forward_traffic - workload.reduction(hidden as f64);
        }
        if self.recompute == Recompute::Attention {
            cost = cost.recomputed(input);
        }
        // The gradients of the layer's output and of attention's.
        cost = cost.holding(2.0 * input);
        if self.decoder {
            cost = cost.then(self.cross_attention().cost(workload)?.holding(2.0 * input));
        }
        let norm = workload.norm(hidden, shared.norm.kind.vectors());
        let mut mlp = self
            .moe()
            .map_or_else(|| self.mlp().cost(workload), |moe| Ok(norm.then(moe.cost(workload)?)))?
            .holding(input);
        if self.side_by_side {
            // Both norms keep the same input.
            mlp.saved_bytes = mlp.saved_bytes.saturating_sub(input as u64);
        }
        cost = cost.then(mlp);
        if self.output_norm {
            cost = cost.then(norm);
        }
        Ok(if self.recompute == Recompute::Layer { cost.recomputed(input) } else { cost })
    }

    fn feed_forward(&self, scope: Scope, dropout: &Dropout) -> Result<FeedForward> {
        let Some(moe) = self.moe() else { return self.mlp().build(scope).map(|mlp| FeedForward::Dense(Box::new(mlp))) };
        let shared = &self.attention;
        let parallel = &self.attention.projections.parallel;
        Ok(FeedForward::Sparse(Box::new(Sparse {
            norm: shared.norm.build(&scope.prefixed("layer_norm_"), shared.hidden, parallel)?,
            moe: moe.build(scope)?,
            dropout: dropout.clone().parallel(parallel.clone()),
            skips_from_norm: self.residual_from_norm,
        })))
    }

    fn moe(&self) -> Option<MoeBuilder> {
        let mut moe =
            Moe::builder(self.attention.hidden, self.inner, self.experts.clone()?).activation(self.activation);
        moe.projections = self.attention.projections.clone();
        Some(moe.bias(self.mlp_bias.unwrap_or(self.attention.projections.bias)))
    }

    fn mlp(&self) -> LayerNormMlpBuilder {
        let shared = &self.attention;
        let mlp = LayerNormMlp::builder(shared.hidden, self.inner).activation(self.activation);
        mlp.sharing(shared.norm, shared.projections.clone()).bias(self.mlp_bias.unwrap_or(shared.projections.bias))
    }

    fn check(&self, name: &str) -> Result<()> {
        let has_first_norm = !self.output_norm || self.attention.norm_output == NormOutput::NotReturned;
        ensure!(
            has_first_norm,
            Config,
            name,
            "the norm output cannot be returned with output_layernorm, which removes the first norm"
        );
        let sequential = self.decoder || self.output_norm || self.residual_from_norm || self.experts.is_some();
        ensure!(
            !(self.side_by_side && sequential),
            Config,
            name,
            "parallel_attention_mlp excludes decoder, output_layernorm, residual_post_norm and experts"
        );
        let sets_cross = self.cross_mask_type != MaskType::NoMask
            || self.cross_window != Window::default()
            || self.cross_fused.is_some();
        ensure!(self.decoder || !sets_cross, Config, name, "options for cross-attention need a decoder");
        Dropout::check_probability(name, "the hidden dropout", self.hidden_dropout)?;
        Dropout::check_probability(name, "the drop path rate", self.drop_path).map(drop)
    }

    fn cross_attention(&self) -> MultiheadAttentionBuilder {
        let fused = self.cross_fused.unwrap_or(self.attention.fused);
        let builder = MultiheadAttentionBuilder {
            rope: None,
            norm_output: NormOutput::NotReturned,
            fused,
            ..self.attention.clone()
        };
        builder.cross_attention(true).input_norm(true).mask_type(self.cross_mask_type).window(self.cross_window)
    }
}

impl TransformerLayer {
    /// The sizes are those over all ranks.
    pub fn builder(hidden_size: usize, ffn_hidden_size: usize, heads: usize) -> TransformerLayerBuilder {
        TransformerLayerBuilder {
            attention: MultiheadAttention::builder(hidden_size, heads),
            inner: ffn_hidden_size,
            experts: None,
            mlp_bias: None,
            activation: Activation::default(),
            hidden_dropout: 0.1,
            drop_path: 0.0,
            decoder: false,
            cross_mask_type: MaskType::NoMask,
            cross_window: Window::default(),
            cross_fused: None,
            residual_from_norm: false,
            output_norm: false,
            side_by_side: false,
            recompute: Recompute::Nothing,
        }
    }

    /// The forward pass on `[tokens.., hidden]`. The mask and the bias of `inputs` are self-attention's.
    pub fn forward_with(
        &self,
        cx: &Context,
        input: &Tensor,
        inputs: &AttentionInputs,
    ) -> Result<(Outputs, TransformerLayerSaved)> {
        let whole = (self.recompute == Recompute::Layer).then_some(self);
        let forward = |cx: &_, input: &_, inputs: &_| self.run_forward(cx, input, inputs);
        let (outputs, kept) = cx.attempt(&self.name, || Kept::run(cx, whole, (input, inputs), forward))?;
        Ok((outputs, TransformerLayerSaved(kept)))
    }

    fn skip(&self, branch: usize) -> Residual<'_> {
        if self.residual_from_norm { Residual::from_norm() } else { Residual::from_input() }
            .dropout(&self.dropouts[branch])
    }

    fn attend(
        &self,
        cx: &Context,
        input: &Tensor,
        inputs: &AttentionInputs,
    ) -> Result<(Outputs, MultiheadAttentionSaved)> {
        match self.side_by_side {
            true => self.self_attention.forward_unreduced(cx, input, inputs),
            false => self.self_attention.forward_with(cx, input, inputs, Some(self.skip(0))),
        }
    }

    fn run_forward(&self, cx: &Context, input: &Tensor, inputs: &AttentionInputs) -> Result<(Outputs, Parts)> {
        let mut own = inputs.clone();
        let cross = self.cross_attention.as_ref().map(|module| {
            (
                module,
                AttentionInputs {
                    encoder_output: own.encoder_output.take(),
                    mask: own.encoder_mask.take(),
                    ..Default::default()
                },
            )
        });
        let to_recompute = (self.recompute == Recompute::Attention).then_some(&self.self_attention);
        let (attended, self_attention) =
            Kept::run(cx, to_recompute, (input, &own), |cx, input, own| self.attend(cx, input, own))?;
        let crossed =
            cross.map(|(module, inputs)| module.forward_with(cx, &attended.output, &inputs, Some(self.skip(1))));
        let (crossed, cross_attention) = crossed.transpose()?.unzip();
        let hidden = &crossed.as_ref().unwrap_or(&attended).output;
        let (output, routing, mlp) = match self.side_by_side {
            true => self.mlp.forward(cx, input, self.skip(2).accumulate_unreduced(hidden))?,
            false => self.mlp.forward(cx, hidden, self.skip(2))?,
        };
        let (normed, final_norm) = self.final_norm.as_ref().map(|norm| norm.forward(cx, &output)).transpose()?.unzip();
        Ok((
            Outputs { output: normed.unwrap_or(output), routing, ..attended },
            Parts { self_attention, cross_attention, mlp, final_norm },
        ))
    }

    /// The backward pass, with a gradient for each output that was used.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: TransformerLayerSaved,
        gradients: OutputGradients,
    ) -> Result<InputGradients> {
        let forward = |cx: &_, input: &_, inputs: &_| self.run_forward(cx, input, inputs);
        cx.attempt(&self.name, || self.run_backward(cx, saved.0.restore(cx, self, forward)?, gradients))
    }

    fn run_backward(&self, cx: &Context, saved: Parts, mut gradients: OutputGradients) -> Result<InputGradients> {
        if let Some((norm, saved)) = self.final_norm.as_ref().zip(saved.final_norm) {
            gradients.output = norm.backward(cx, saved, &gradients.output)?;
        }
        let mlp = self.mlp.backward(cx, saved.mlp, &gradients.output, gradients.balancing_loss.take())?;
        let beside = mlp.accumulated.as_ref().map(|_| mlp.input.clone());
        gradients.output = mlp.accumulated.unwrap_or(mlp.input);
        let mut encoder_output = None;
        if let Some((module, saved)) = self.cross_attention.as_ref().zip(saved.cross_attention) {
            let cross = module.backward_with(cx, saved, OutputGradients::new(&gradients.output))?;
            (gradients.output, encoder_output) = (cross.input, cross.encoder_output);
        }
        let attended =
            saved.self_attention.restore(cx, &self.self_attention, |cx, input, own| self.attend(cx, input, own))?;
        let mut result = self.self_attention.backward_with(cx, attended, gradients)?;
        if let Some(beside) = beside {
            result.input = ops::add(&result.input, &beside)?;
        }
        Ok(InputGradients { encoder_output, ..result })
    }

    fn name(&self) -> &str {
        &self.name
    }
}

impl Module for TransformerLayer {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.self_attention, &self.cross_attention, &self.mlp, &self.final_norm).visit(visitor);
    }
}

plain_layer!(TransformerLayer, TransformerLayerSaved, &AttentionInputs::default());
