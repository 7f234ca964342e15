//! A training run's checked flags and its text, which all ranks share.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::flags::TrainFlags;
use super::text::TrainingText;
use crate::flags::check_tokens_per_batch;
use crate::precision::Numerics;
use crate::runtime::Runtime;

pub struct TrainConfig<'a> {
    pub flags: &'a TrainFlags,
    pub text: TrainingText,
    pub numerics: Numerics,
    pub seed: u64,
    /// Names the text's size, the precision and the device, for the first line of the log.
    pub description: String,
}

impl<'a> TrainConfig<'a> {
    pub fn new(flags: &'a TrainFlags, runtime: &Runtime) -> Result<Self> {
        let numerics = flags.fp8.resolve(&runtime.device, flags.precision)?;
        check_tokens_per_batch(flags.seq_len, flags.batch_size)?;
        ensure!(flags.prompt.as_deref() != Some(""), "--prompt is empty; give at least one character");
        ensure!(!flags.health || numerics.recipe.is_some(), "--health needs an FP8 --precision");
        ensure!(flags.file_size.max_file_size.is_none() || flags.save.is_some(), "--max-file-size needs --save");
        flags.model.check_size(&runtime.device, runtime.devices_per_model())?;

        let text = match &flags.text {
            Some(path) => TrainingText::read(path)?,
            None => TrainingText::built_in(),
        };
        let description = format!("on {} bytes in {numerics}, on {}", text.len(), runtime.describe());
        Ok(Self { flags, text, numerics, seed: runtime.seed, description })
    }

    /// The tokens of one step, over all ranks.
    pub fn tokens_per_step(&self) -> usize {
        self.flags.seq_len * self.flags.batch_size
    }

    /// Rises linearly during the warm-up, and then falls with the inverse square root of `step`, which counts from 1.
    pub fn learning_rate(&self, step: usize) -> f32 {
        let warmup_fraction = step as f32 / self.flags.warmup_steps.max(1) as f32;
        self.flags.learning_rate * warmup_fraction.min(warmup_fraction.sqrt().recip())
    }

    /// The flags that decide the losses, by name. A checkpoint stores them, so that a resumed run can list changes.
    pub fn settings(&self) -> Map<String, Value> {
        let flags = self.flags;
        let mut settings = Map::new();
        for (flag, size) in flags.model.sizes() {
            settings.insert(flag.to_owned(), json!(size));
        }
        for (flag, value) in [
            ("text", format!("{} bytes", self.text.len())),
            ("precision", self.numerics.to_string()),
            ("seed", self.seed.to_string()),
            ("seq-len", flags.seq_len.to_string()),
            ("batch-size", flags.batch_size.to_string()),
            ("learning-rate", flags.learning_rate.to_string()),
            ("warmup-steps", flags.warmup_steps.to_string()),
            ("clip", flags.clip.to_string()),
            ("dropout", flags.model.dropout.to_string()),
        ] {
            settings.insert(flag.to_owned(), json!(value));
        }
        settings
    }
}
