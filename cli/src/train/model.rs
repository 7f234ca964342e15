//! The model that `train` trains: a Llama-style decoder whose tokens are bytes.

use std::ops::Range;

use anyhow::{Result, ensure};
use clap::Args;
use ottava::comm::Reduction;
use ottava::parallel::{StageInput, StageOutput};
use ottava::prelude::*;

use super::text::TokenBatch;
use crate::flags::at_least_one;
use crate::training::layout::RankLayout;

pub const VOCABULARY_SIZE: usize = 256;
const MAX_LAYERS: usize = 4096;
pub const ROPE_BASE: f64 = 10_000.0;
pub const NORM_EPSILON: f32 = 1e-5;
const SAMPLING_TEMPERATURE: f32 = 0.6;
/// A weight, its gradient and AdamW's two moments, in f32. Activations come on top.
const MIN_BYTES_PER_PARAMETER: f64 = 16.0;

#[derive(Args)]
pub struct ModelFlags {
    /// Transformer layers
    #[arg(long, default_value_t = 3, value_parser = at_least_one)]
    pub num_layers: usize,
    /// The width between layers
    #[arg(long, default_value_t = 128, value_parser = at_least_one)]
    pub hidden_size: usize,
    /// The MLP's inner width
    #[arg(long, default_value_t = 384, value_parser = at_least_one)]
    pub intermediate_size: usize,
    /// Attention heads. The ranks must divide them
    #[arg(long, default_value_t = 4, value_parser = at_least_one)]
    pub num_attention_heads: usize,
    /// The probability of hidden and attention dropout
    #[arg(long, default_value_t = 0.0)]
    pub dropout: f32,
}

pub struct ByteModel {
    embedding: Embedding,
    layers: Vec<TransformerLayer>,
    head: LayerNormLinear,
    layout: RankLayout,
    /// The layers of each pipeline stage.
    stages: Vec<Range<usize>>,
}

impl ModelFlags {
    /// Refuses a model whose `share` cannot fit on `device`, before it has filled the memory layer by layer.
    pub fn check_size(&self, device: &Device, share: f64) -> Result<()> {
        ensure!(self.num_layers <= MAX_LAYERS, "--num-layers is {}; the limit is {MAX_LAYERS}", self.num_layers);
        let needed = MIN_BYTES_PER_PARAMETER * self.parameters_in_layers() * share;
        let limit = device.memory().limit as f64;
        ensure!(
            needed <= limit,
            "out of memory: a model of this size needs {needed:.3e} bytes to train, and {device} has {limit:.3e}"
        );
        Ok(())
    }

    /// The elements of all layers' matrices. As a float, it cannot overflow.
    pub fn parameters_in_layers(&self) -> f64 {
        let hidden = self.hidden_size as f64;
        // Attention has four square matrices, and a gated MLP has three.
        self.num_layers as f64 * hidden * (4.0 * hidden + 3.0 * self.intermediate_size as f64)
    }

    /// The flags that a checkpoint's weights depend on, each with its value.
    pub fn sizes(&self) -> [(&str, usize); 4] {
        [
            ("num-layers", self.num_layers),
            ("hidden-size", self.hidden_size),
            ("intermediate-size", self.intermediate_size),
            ("num-attention-heads", self.num_attention_heads),
        ]
    }

    /// `recompute` has an entry for each layer.
    pub fn build(&self, scope: Scope, layout: &RankLayout, recompute: &[Recompute]) -> Result<ByteModel> {
        let RankLayout { parallel, sharding, pipeline, .. } = layout;
        let stages = pipeline.split_layers(self.num_layers)?;
        let scope_of = |stage| pipeline.stage_scope(&scope.with_sharding(sharding), stage);

        let embedding = Embedding::builder(VOCABULARY_SIZE, self.hidden_size)
            .parallel(parallel.clone())
            .build(scope_of(0).at("embedding"))?;

        let layer_builder =
            TransformerLayer::builder(self.hidden_size, self.intermediate_size, self.num_attention_heads)
                .normalization(Normalization::Rms)
                .epsilon(NORM_EPSILON)
                .activation(Activation::SwiGlu)
                .rope(Rope::new(ROPE_BASE))
                .bias(false)
                .hidden_dropout(self.dropout)
                .attention_dropout(self.dropout)
                .parallel(parallel.clone());
        let mut layers = Vec::new();
        for (stage, indices) in stages.iter().enumerate() {
            for index in indices.clone() {
                layers.push(
                    layer_builder.clone().recompute(recompute[index]).build(scope_of(stage).at("layers").at(index))?,
                );
            }
        }

        let head = LayerNormLinear::builder(self.hidden_size, VOCABULARY_SIZE)
            .normalization(Normalization::Rms)
            .epsilon(NORM_EPSILON)
            .replicated(parallel.clone())
            .build(scope_of(pipeline.last_stage()).at("head"))?;
        let model = ByteModel { embedding, layers, head, layout: layout.clone(), stages };
        model.head_bias().set_frozen(true);
        Ok(model)
    }
}

impl ByteModel {
    pub fn layout(&self) -> &RankLayout {
        &self.layout
    }

    /// It stays frozen at zero, because Llama has none. It exists for the checkpoints of release 0.1.0, which train it.
    pub fn head_bias(&self) -> &Parameter {
        self.head.linear().bias().expect("the head is built with a bias")
    }

    /// Call it after loading weights.
    pub fn train_head_bias_unless_zero(&self) -> Result<()> {
        let bias = self.head_bias();
        let pipeline = &self.layout.pipeline;
        let is_trained =
            pipeline.holds(pipeline.last_stage()) && bias.value()?.to_f32()?.iter().any(|&value| value != 0.0);
        let by_stage = pipeline.group().exchange("whether the head's bias trains", &[is_trained.into()])?;
        bias.set_frozen(!by_stage.contains(&vec![1]));
        Ok(())
    }

    /// Runs one pipeline stage on the output of the one before. The first takes the unsharded `[seq_len, batch]` ids,
    /// and the last gives the logits of this rank's shard of the sequence.
    fn forward_stage(&self, tape: &Tape, ids: &Tensor, stage: usize, input: Option<Var>) -> ottava::Result<Var> {
        let mut hidden = match input {
            Some(input) => input,
            None => {
                tape.embedding(&self.embedding, &ops::scatter_sequence(tape.context(), &self.layout.parallel, ids)?)?
            }
        };
        for layer in &self.layers[self.stages[stage].clone()] {
            hidden = tape.forward(layer, hidden)?;
        }
        if stage < self.layout.pipeline.last_stage() {
            return Ok(hidden);
        }
        // The head stays out of FP8: it is small, and its error would reach the loss undiluted.
        tape.with_recipe(None)?.forward(&self.head, hidden)
    }

    /// Accumulates the gradients of `loss_scale` times the sum of the tokens' losses, for one of `windows` in each of
    /// `contexts`. It returns those sums on the last stage of a pipeline, and none on the others.
    pub fn learn(
        &self,
        contexts: &[Context],
        windows: &[TokenBatch],
        loss_scale: &Tensor,
    ) -> ottava::Result<Vec<Tensor>> {
        let pipeline = &self.layout.pipeline;
        let mut loss_sums = Vec::new();
        pipeline.learn(contexts, 1, |StageInput { stage, micro_batch, tape, mut activations, .. }| {
            let TokenBatch { ids, targets } = &windows[micro_batch];
            let output = self.forward_stage(&tape, ids, stage, activations.pop())?;
            if stage < pipeline.last_stage() {
                return Ok(StageOutput::Activations(vec![output]));
            }
            let losses = self.token_losses(&tape, &output, targets)?;
            loss_sums.push(self.sum_over_sequence(tape.context(), losses.value())?);
            let gradient = ops::broadcast(loss_scale, losses.shape())?;
            Ok(StageOutput::Gradients(vec![(losses, gradient)]))
        })?;
        Ok(loss_sums)
    }

    /// The loss summed over all tokens, without a backward pass.
    pub fn loss(&self, cx: &Context, TokenBatch { ids, targets }: &TokenBatch) -> ottava::Result<Tensor> {
        self.infer(cx, ids, |tape, logits| {
            self.sum_over_sequence(cx, self.token_losses(tape, logits, targets)?.value())
        })
    }

    /// What `finish` makes of the logits, on every stage.
    fn infer(
        &self,
        cx: &Context,
        ids: &Tensor,
        finish: impl Fn(&Tape, &Var) -> ottava::Result<Tensor>,
    ) -> ottava::Result<Tensor> {
        let pipeline = &self.layout.pipeline;
        let tape = Tape::new(cx);
        pipeline.infer(cx, |stage, input| {
            let output = self.forward_stage(&tape, ids, stage, input.map(Var::from))?;
            if stage == pipeline.last_stage() { finish(&tape, &output) } else { Ok(output.value().clone()) }
        })
    }

    fn token_losses(&self, tape: &Tape, logits: &Var, targets: &Tensor) -> ottava::Result<Var> {
        let targets = ops::scatter_sequence(tape.context(), &self.layout.parallel, targets)?;
        Ok(tape.cross_entropy(&CrossEntropy::new(), logits, &targets)?.loss)
    }

    fn sum_over_sequence(&self, cx: &Context, local_losses: &Tensor) -> ottava::Result<Tensor> {
        let parallel = &self.layout.parallel;
        let mut loss_sum = ops::sum(local_losses, None)?;
        if parallel.shards_sequence() {
            loss_sum = cx.group(parallel.group()).all_reduce(&loss_sum, Reduction::Sum)?.wait()?;
        }
        cx.group(parallel.context()).all_reduce(&loss_sum, Reduction::Sum)?.wait()
    }

    /// Samples the byte that follows `text`. Ranks whose `rng` has the same state sample the same one.
    pub fn sample_byte(&self, cx: &Context, text: &[u8], rng: &mut fastrand::Rng) -> Result<u8> {
        let logits = self.next_byte_logits(cx, text)?;
        // The argmax of the logits plus Gumbel noise is a sample from their softmax.
        let scores = logits.into_iter().map(|logit| logit / SAMPLING_TEMPERATURE - (-rng.f32().ln()).ln());
        let best = (0..=u8::MAX).zip(scores).max_by(|(_, a), (_, b)| a.total_cmp(b));
        Ok(best.map_or(0, |(byte, _)| byte))
    }

    fn next_byte_logits(&self, cx: &Context, text: &[u8]) -> ottava::Result<Vec<f32>> {
        let seq_len = text.len();
        let ids: Vec<_> = text.iter().copied().map(i32::from).collect();
        let cx = cx.with_batch(Batch::default().sequence_length(seq_len));
        let last_logits =
            self.infer(&cx, &Tensor::from_slice(cx.device(), &[seq_len, 1], &ids)?, |_, local_logits| {
                let logits = ops::gather_sequence(&cx, &self.layout.parallel, local_logits.value())?;
                ops::narrow(&logits, 0, seq_len - 1..seq_len)
            })?;
        last_logits.to_f32()
    }
}

impl Module for ByteModel {
    fn visit(&self, visitor: &mut Visitor) {
        let pipeline = &self.layout.pipeline;
        pipeline.holds(0).then_some(&self.embedding).visit(visitor);
        for (_, layers) in self.stages.iter().enumerate().filter(|&(stage, _)| pipeline.holds(stage)) {
            self.layers[layers.clone()].visit(visitor);
        }
        pipeline.holds(pipeline.last_stage()).then_some(&self.head).visit(visitor);
    }
}
