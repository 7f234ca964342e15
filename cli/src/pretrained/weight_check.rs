//! Measures what `--weights` costs a model, and warns if that is much.

use std::path::Path;

use anyhow::Result;
use ottava::models::{Architecture, Model, ModelOptions, ReferenceLogits, Tokens};
use ottava::prelude::*;
use ottava::text::Tokenizer;

/// Plain prose, which any language model predicts fairly well and none has learnt by heart.
const SAMPLE: &str = "The village stands where the river leaves the hills. For most of the last century its people \
    worked in the paper mill, which closed after a fire in 1974. Today many of them travel to the city by train, and \
    the old building is used as a school. \"We were afraid that everyone would move away,\" one teacher said.";
/// A tokenizer of characters would make many more.
const MAX_SAMPLE_TOKENS: usize = 80;

/// The predictions of a model's stored weights, from before the compressed model takes up memory.
pub struct WeightCheck {
    reference: ReferenceLogits,
}

impl WeightCheck {
    /// `None` for a model that cannot predict the sample: an encoder, or one without a tokenizer that can encode it.
    pub fn prepare(
        folder: &Path,
        device: &Device,
        options: &ModelOptions,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>> {
        let architecture = Architecture::load(folder, options)?;
        let mut ids = tokenizer.encode_with_special_tokens(SAMPLE).unwrap_or_default();
        ids.retain(|&id| (id as usize) < architecture.vocabulary_size);
        ids.truncate(MAX_SAMPLE_TOKENS.min(architecture.max_tokens()));
        if !architecture.causal || ids.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self { reference: ReferenceLogits::compute(folder, device, options, Tokens::new([ids]))? }))
    }

    /// A line for the log: a warning with `advice`, if `model` has lost much in `format`.
    pub fn verdict(self, model: &Model, format: &str, advice: &str) -> Result<String> {
        let divergence = self.reference.divergence(model)?;
        if divergence.is_nan() {
            return Ok(format!("warning: --weights {format} could not be checked, since the logits are not finite"));
        }
        let cost =
            format!("about {:.0}% (KL divergence {divergence:.3} on a sample text)", 100.0 * divergence.exp_m1());
        Ok(if divergence < ReferenceLogits::POOR_DIVERGENCE {
            format!("--weights {format} raises perplexity by {cost}")
        } else {
            format!("warning: --weights {format} is poor for this model, and raises perplexity by {cost}. {advice}")
        })
    }
}
