//! A training run's checked flags and its text, which all ranks share.

use anyhow::{Result, ensure};
use ottava::comm::Settings;
use serde_json::{Map, Value, json};

use super::flags::TrainFlags;
use super::text::TrainingText;
use crate::flags::{check_tokens_per_batch, name_of};
use crate::precision::Numerics;
use crate::runtime::Runtime;

pub struct TrainConfig<'a> {
    pub flags: &'a TrainFlags,
    pub text: TrainingText,
    pub numerics: Numerics,
    pub seed: u64,
    /// The flags other than the model's sizes that decide the losses, without their leading `--`.
    loss_settings: Settings,
    /// Names the text's size, the precision and the device, for the first line of the log.
    pub description: String,
}

impl<'a> TrainConfig<'a> {
    pub fn new(flags: &'a TrainFlags, runtime: &Runtime) -> Result<Self> {
        let numerics = flags.fp8.resolve(&runtime.device, flags.precision)?;
        check_tokens_per_batch(flags.seq_len, flags.batch_size)?;
        ensure!(flags.prompt.as_deref() != Some(""), "--prompt is empty; give at least one character");
        ensure!(!flags.health || numerics.recipe.is_some(), "--health needs an FP8 --precision");
        ensure!(
            flags.saving.file_size.max_file_size.is_none() || flags.saving.save.is_some(),
            "--max-file-size needs --save"
        );
        flags.model.check_size(&runtime.device, runtime.devices_per_model())?;

        let text = match &flags.text {
            Some(path) => TrainingText::read(path)?,
            None => TrainingText::built_in(),
        };
        let description = format!("on {} bytes in {numerics}, on {}", text.len(), runtime.describe());
        let loss_settings = Settings::default()
            .with_contents("text", text.bytes())
            .with("precision", numerics)
            .with("keep-out-of-fp8", &flags.keep_out)
            .with("seed", runtime.seed)
            .with("seq-len", flags.seq_len)
            .with("batch-size", flags.batch_size)
            .with("learning-rate", flags.learning_rate)
            .with("warmup-steps", flags.warmup_steps)
            .with("clip", flags.clip)
            .with("dropout", flags.model.dropout);

        let config = Self { flags, text, numerics, seed: runtime.seed, loss_settings, description };
        runtime.check_settings(&config.shared_settings(runtime))?;
        Ok(config)
    }

    /// The flags that all processes must agree on.
    fn shared_settings(&self, runtime: &Runtime) -> Settings {
        let flags = self.flags;
        let mut settings = Settings::default()
            .with("--steps", flags.steps)
            .with("--health", flags.health)
            .with("--fast-accumulation", flags.fp8.fast_accumulation);
        for (flag, size) in flags.model.sizes() {
            settings = settings.with(&format!("--{flag}"), size);
        }
        for (flag, value) in self.loss_settings.iter() {
            settings = settings.with(&format!("--{flag}"), value);
        }
        // These change only the collectives within a replica.
        if runtime.tp_size > 1 {
            settings = settings
                .with("--recompute", name_of(&flags.recompute))
                .with("--prompt", format_args!("{:?}", String::from_utf8_lossy(self.prompt())))
                .with("--max-new-tokens or --sample-length", flags.sample_length);
        }
        flags.saving.add_to(settings)
    }

    /// What the sample continues.
    pub fn prompt(&self) -> &[u8] {
        self.flags.prompt.as_ref().map_or_else(|| self.text.default_prompt(), String::as_bytes)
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
        let sizes = self.flags.model.sizes().map(|(flag, size)| (flag.to_owned(), json!(size)));
        let others = self.loss_settings.iter().map(|(flag, value)| (flag.to_owned(), json!(value)));
        sizes.into_iter().chain(others).collect()
    }

    /// Whether `saved` is this text's setting as release 0.1.0 stored it, which is without a checksum.
    pub fn is_size_of_text(&self, saved: &Value) -> bool {
        *saved == format!("{} bytes", self.text.len())
    }
}
