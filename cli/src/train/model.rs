//! The model that `train` trains: a Llama-style decoder whose tokens are bytes.

use anyhow::{Result, ensure};
use clap::Args;
use ottava::comm::Reduction;
use ottava::modules::{EmbeddingSaved, LayerNormLinearSaved, TransformerLayerSaved};
use ottava::prelude::*;

use crate::flags::at_least_one;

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
    parallel: Parallel,
}

/// What the forward pass saves for the backward pass.
struct ByteModelSaved {
    embedding: EmbeddingSaved,
    layers: Vec<TransformerLayerSaved>,
    head: LayerNormLinearSaved,
}

impl ModelFlags {
    /// Refuses a model that cannot fit on `device_count` devices, before it has filled their memory layer by layer.
    pub fn check_size(&self, device: &Device, device_count: usize) -> Result<()> {
        ensure!(self.num_layers <= MAX_LAYERS, "--num-layers is {}; the limit is {MAX_LAYERS}", self.num_layers);
        let hidden = self.hidden_size as f64;
        // Attention has four square matrices, and a gated MLP has three.
        let parameters_per_layer = hidden * (4.0 * hidden + 3.0 * self.intermediate_size as f64);
        let needed = MIN_BYTES_PER_PARAMETER * self.num_layers as f64 * parameters_per_layer / device_count as f64;
        let limit = device.memory().limit as f64;
        ensure!(
            needed <= limit,
            "out of memory: a model of this size needs {needed:.3e} bytes to train, and {device} has {limit:.3e}"
        );
        Ok(())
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

    pub fn build(&self, scope: Scope, parallel: &Parallel, recompute: Recompute) -> Result<ByteModel> {
        let embedding = Embedding::builder(VOCABULARY_SIZE, self.hidden_size)
            .parallel(parallel.clone())
            .build(scope.at("embedding"))?;

        let layer_builder =
            TransformerLayer::builder(self.hidden_size, self.intermediate_size, self.num_attention_heads)
                .normalization(Normalization::Rms)
                .epsilon(NORM_EPSILON)
                .activation(Activation::SwiGlu)
                .rope(Rope::new(ROPE_BASE))
                .bias(false)
                .hidden_dropout(self.dropout)
                .attention_dropout(self.dropout)
                .recompute(recompute)
                .parallel(parallel.clone());
        let layers = (0..self.num_layers)
            .map(|index| layer_builder.clone().build(scope.at("layers").at(index)))
            .collect::<Result<_, _>>()?;

        let head = LayerNormLinear::builder(self.hidden_size, VOCABULARY_SIZE)
            .normalization(Normalization::Rms)
            .epsilon(NORM_EPSILON)
            .replicated(parallel.clone())
            .build(scope.at("head"))?;
        let model = ByteModel { embedding, layers, head, parallel: parallel.clone() };
        model.head_bias().set_frozen(true);
        Ok(model)
    }
}

impl ByteModel {
    pub fn parallel(&self) -> &Parallel {
        &self.parallel
    }

    /// It stays frozen at zero, because Llama has none. It exists for the checkpoints of release 0.1.0, which train it.
    pub fn head_bias(&self) -> &Parameter {
        self.head.linear().bias().expect("the head is built with a bias")
    }

    /// Call it after loading weights.
    pub fn train_head_bias_unless_zero(&self) -> Result<()> {
        let bias = self.head_bias();
        bias.set_frozen(bias.value()?.to_f32()?.iter().all(|&value| value == 0.0));
        Ok(())
    }

    /// Takes the unsharded `[seq_len, batch]` ids, and returns the logits of this rank's shard of the sequence.
    fn forward(&self, cx: &Context, ids: &Tensor) -> ottava::Result<(Tensor, ByteModelSaved)> {
        let (mut hidden, embedding_saved) =
            self.embedding.forward(cx, &ops::scatter_sequence(cx, &self.parallel, ids)?)?;
        let mut layers_saved = Vec::new();
        for layer in &self.layers {
            let (output, saved) = layer.forward(cx, &hidden)?;
            hidden = output;
            layers_saved.push(saved);
        }
        // The head stays out of FP8: it is small, and its error would reach the loss undiluted.
        let (logits, head_saved) = self.head.forward(&cx.with_recipe(None)?, &hidden)?;
        Ok((logits, ByteModelSaved { embedding: embedding_saved, layers: layers_saved, head: head_saved }))
    }

    /// Returns the loss summed over all tokens, and accumulates the gradients of `loss_scale` times that sum.
    pub fn forward_backward(
        &self,
        cx: &Context,
        ids: &Tensor,
        targets: &Tensor,
        loss_scale: &Tensor,
    ) -> ottava::Result<Tensor> {
        let criterion = CrossEntropy::new();
        let (logits, saved) = self.forward(cx, ids)?;
        let (outputs, loss_saved) =
            criterion.forward(cx, &logits, &ops::scatter_sequence(cx, &self.parallel, targets)?)?;

        // Adding to zeros broadcasts the scale to every token, without reading it on the host.
        let grad_losses = ops::add(&Tensor::zeros(cx.device(), outputs.loss.shape(), DType::F32)?, loss_scale)?;
        let mut grad_hidden =
            self.head.backward(cx, saved.head, &criterion.backward(cx, loss_saved, &grad_losses, None)?)?;
        for (layer, layer_saved) in self.layers.iter().zip(saved.layers).rev() {
            grad_hidden = layer.backward(cx, layer_saved, &grad_hidden)?;
        }
        self.embedding.backward(cx, saved.embedding, &grad_hidden)?;

        self.sum_over_sequence(cx, &outputs.loss)
    }

    /// The loss summed over all tokens, without a backward pass.
    pub fn loss(&self, cx: &Context, ids: &Tensor, targets: &Tensor) -> ottava::Result<Tensor> {
        let (logits, _) = self.forward(cx, ids)?;
        let targets = ops::scatter_sequence(cx, &self.parallel, targets)?;
        let (outputs, _) = CrossEntropy::new().forward(cx, &logits, &targets)?;
        self.sum_over_sequence(cx, &outputs.loss)
    }

    fn sum_over_sequence(&self, cx: &Context, local_losses: &Tensor) -> ottava::Result<Tensor> {
        let mut loss_sum = ops::sum(local_losses, None)?;
        if self.parallel.shards_sequence() {
            loss_sum = cx.group(self.parallel.group()).all_reduce(&loss_sum, Reduction::Sum)?.wait()?;
        }
        Ok(loss_sum)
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
        let (local_logits, _) = self.forward(&cx, &Tensor::from_slice(cx.device(), &[seq_len, 1], &ids)?)?;
        let logits = ops::gather_sequence(&cx, &self.parallel, &local_logits)?;
        ops::narrow(&logits, 0, seq_len - 1..seq_len)?.to_f32()
    }
}

impl Module for ByteModel {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.embedding, &self.layers, &self.head).visit(visitor);
    }
}
