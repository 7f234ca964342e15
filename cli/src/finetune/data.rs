//! The files of `--data` and `--eval-data`, as batches for one model.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use ottava::models::{Architecture, Batches, Example, Examples};
use ottava::text::{Dataset, Tokenizer};

use super::flags::FinetuneFlags;
use crate::flags::check_tokens_per_batch;
use crate::pretrained::default_context_length;

pub struct Data<'a> {
    flags: &'a FinetuneFlags,
    /// The most tokens in an example.
    pub seq_len: usize,
    pub training: Dataset,
    pub held_out: Option<Dataset>,
    /// One batch from all over `training`, by whose loss checkpoints are judged.
    pub fixed_examples: Vec<Example>,
}

impl<'a> Data<'a> {
    /// Checks and tokenises both files.
    pub fn open(flags: &'a FinetuneFlags, architecture: &Architecture, tokenizer: &Tokenizer) -> Result<Self> {
        let seq_len = flags.seq_len.unwrap_or(default_context_length(architecture));
        let max_tokens = architecture.max_tokens();
        ensure!(seq_len > 1, "--seq-len needs at least 2: a token to read and one to predict");
        ensure!(seq_len <= max_tokens, "--seq-len is {seq_len}, but the model has only {max_tokens} positions");

        let open = |path: &Path| {
            let dataset = Dataset::open(path, tokenizer, seq_len)?;
            let largest_id = dataset.summary().largest_id;
            let vocabulary_size = architecture.vocabulary_size;
            ensure!(
                (largest_id as usize) < vocabulary_size,
                "the tokenizer gives {} the token id {largest_id}, but the model has only {vocabulary_size} tokens",
                path.display()
            );
            Ok(dataset)
        };
        let training = open(&flags.data).context("--data")?;
        let held_out = flags.eval_data.as_deref().map(open).transpose().context("--eval-data")?;

        let batch_size = flags.optimization.batch_size.min(training.count());
        check_tokens_per_batch(training.summary().tokens as usize / training.count(), batch_size)?;
        // Any seed that the run is unlikely to have. One huge update can learn its own batch at the cost of all others.
        let fixed_examples = Batches::new(&training, batch_size)?.shuffle(u64::MAX).batch(0)?;
        Ok(Self { flags, seq_len, training, held_out, fixed_examples })
    }

    /// `examples` in their own order, in batches and passes of the flags' sizes.
    pub fn batches<'b>(&self, examples: &'b impl Examples) -> Result<Batches<'b>> {
        let mut batches = Batches::new(examples, self.flags.optimization.batch_size)?;
        if let Some(size) = self.flags.run.micro_batch_size {
            batches = batches.micro_batch_size(size);
        }
        Ok(if self.flags.packing { batches.packing(self.seq_len) } else { batches })
    }

    /// The updates of the whole run.
    pub fn total_steps(&self) -> Result<usize> {
        let optimization = &self.flags.optimization;
        let steps_per_epoch = self.batches(&self.training)?.per_epoch();
        Ok(optimization.steps.unwrap_or(steps_per_epoch.saturating_mul(optimization.epochs.unwrap_or(1))))
    }
}

/// Tells one file's tokens from another's, whatever their paths.
pub fn identify(dataset: &Dataset) -> String {
    format!("{} examples with the checksum {:08x}", dataset.count(), dataset.summary().checksum)
}
