//! A Llama-style decoder over bytes.

use anyhow::{Result, ensure};
use clap::Args;
use ottava::comm::Reduction;
use ottava::modules::{EmbeddingSaved, LayerNormLinearSaved, TransformerLayerSaved};
use ottava::prelude::*;

use crate::flags::at_least_one;

const BYTES: usize = 256;
const MAX_LAYERS: usize = 4096;
const TEMPERATURE: f32 = 0.6;

#[derive(Args)]
pub struct Architecture {
    /// Transformer layers
    #[arg(long, default_value_t = 3, value_parser = at_least_one)]
    num_layers: usize,
    /// The width between layers
    #[arg(long, default_value_t = 128, value_parser = at_least_one)]
    hidden_size: usize,
    /// The MLP's inner width
    #[arg(long, default_value_t = 384, value_parser = at_least_one)]
    intermediate_size: usize,
    /// Attention heads. The ranks must divide them
    #[arg(long, default_value_t = 4, value_parser = at_least_one)]
    num_attention_heads: usize,
    /// The probability of hidden and attention dropout
    #[arg(long, default_value_t = 0.0)]
    pub dropout: f32,
}

pub struct Model {
    embedding: Embedding,
    layers: Vec<TransformerLayer>,
    head: LayerNormLinear,
    parallel: Parallel,
}

struct Saved(EmbeddingSaved, Vec<TransformerLayerSaved>, LayerNormLinearSaved);

impl Architecture {
    /// Refuses a model that cannot fit before it has filled the memory layer by layer.
    pub fn check(&self, device: &Device, devices: usize) -> Result<()> {
        const LEAST_BYTES_PER_WEIGHT: f64 = 16.0;
        ensure!(self.num_layers <= MAX_LAYERS, "--num-layers is {}; the limit is {MAX_LAYERS}", self.num_layers);
        let [layers, hidden, inner] =
            [self.num_layers, self.hidden_size, self.intermediate_size].map(|size| size as f64);
        let needed = LEAST_BYTES_PER_WEIGHT * layers * hidden * (4.0 * hidden + 3.0 * inner) / devices as f64;
        let limit = device.memory().limit as f64;
        ensure!(
            needed <= limit,
            "out of memory: a model of this size needs {:.3e} bytes to train, and {device} has {limit:.3e}",
            needed
        );
        Ok(())
    }

    /// The flags that decide the weights' meaning.
    pub fn sizes(&self) -> [(&str, usize); 4] {
        [
            ("num-layers", self.num_layers),
            ("hidden-size", self.hidden_size),
            ("intermediate-size", self.intermediate_size),
            ("num-attention-heads", self.num_attention_heads),
        ]
    }

    pub fn build(&self, scope: Scope, parallel: &Parallel, recompute: Recompute) -> Result<Model> {
        let layer = TransformerLayer::builder(self.hidden_size, self.intermediate_size, self.num_attention_heads)
            .normalization(Normalization::Rms)
            .activation(Activation::SwiGlu)
            .rope(Rope::new(10_000.0))
            .bias(false)
            .hidden_dropout(self.dropout)
            .attention_dropout(self.dropout)
            .recompute(recompute)
            .parallel(parallel.clone());
        let head = LayerNormLinear::builder(self.hidden_size, BYTES)
            .normalization(Normalization::Rms)
            .replicated(parallel.clone());
        Ok(Model {
            embedding: Embedding::builder(BYTES, self.hidden_size)
                .parallel(parallel.clone())
                .build(scope.at("embedding"))?,
            layers: (0..self.num_layers)
                .map(|index| layer.clone().build(scope.at("layers").at(index)))
                .collect::<Result<_, _>>()?,
            head: head.build(scope.at("head"))?,
            parallel: parallel.clone(),
        })
    }
}

impl Model {
    /// The logits of this rank's share of `ids`.
    fn forward(&self, cx: &Context, ids: &Tensor) -> ottava::Result<(Tensor, Saved)> {
        let (mut hidden, embedding) = self.embedding.forward(cx, &ops::scatter_sequence(cx, &self.parallel, ids)?)?;
        let mut layers = Vec::new();
        for layer in &self.layers {
            let (output, saved) = layer.forward(cx, &hidden)?;
            hidden = output;
            layers.push(saved);
        }
        // The head stays out of FP8: it is small, and its error would reach the loss undiluted.
        let (logits, head) = self.head.forward(&cx.with_recipe(None)?, &hidden)?;
        Ok((logits, Saved(embedding, layers, head)))
    }

    /// Adds the gradients of `scale` times the summed loss of all tokens, and returns that sum.
    pub fn learn(&self, cx: &Context, ids: &Tensor, targets: &Tensor, scale: &Tensor) -> ottava::Result<Tensor> {
        let (logits, Saved(embedding, layers, head)) = self.forward(cx, ids)?;
        let (outputs, saved) =
            CrossEntropy::new().forward(cx, &logits, &ops::scatter_sequence(cx, &self.parallel, targets)?)?;
        let weights = ops::add(&Tensor::zeros(cx.device(), outputs.loss.shape(), DType::F32)?, scale)?;
        let mut gradient = self.head.backward(cx, head, &CrossEntropy::new().backward(cx, saved, &weights, None)?)?;
        for (layer, saved) in self.layers.iter().zip(layers).rev() {
            gradient = layer.backward(cx, saved, &gradient)?;
        }
        self.embedding.backward(cx, embedding, &gradient)?;
        let mut total = ops::sum(&outputs.loss, None)?;
        if self.parallel.shards_sequence() {
            total = cx.group(self.parallel.group()).all_reduce(&total, Reduction::Sum)?.wait()?;
        }
        Ok(total)
    }

    /// `prompt` and `length` more bytes, each drawn after reading the last `window`. All ranks draw the same.
    pub fn sample(
        &self,
        cx: &Context,
        prompt: &[u8],
        length: usize,
        window: usize,
        random: &mut fastrand::Rng,
    ) -> Result<Vec<u8>> {
        let mut text = prompt.to_vec();
        for _ in 0..length {
            let ids: Vec<_> = text[text.len().saturating_sub(window)..].iter().map(|&byte| i32::from(byte)).collect();
            let cx = cx.with_batch(Batch::default().sequence_length(ids.len()));
            let (logits, _) = self.forward(&cx, &Tensor::from_slice(cx.device(), &[ids.len(), 1], &ids)?)?;
            let last = ops::narrow(&ops::gather_sequence(&cx, &self.parallel, &logits)?, 0, ids.len() - 1..ids.len())?
                .to_f32()?;
            // The largest logit plus Gumbel noise is a draw from the softmax.
            let noisy = last.into_iter().map(|logit| logit / TEMPERATURE - (-random.f32().ln()).ln());
            text.extend((0..=u8::MAX).zip(noisy).max_by(|a, b| a.1.total_cmp(&b.1)).map(|best| best.0));
        }
        Ok(text)
    }
}

impl Module for Model {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.embedding, &self.layers, &self.head).visit(visitor);
    }
}
