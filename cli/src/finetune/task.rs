//! The steps of `finetune`, and its held-out loss.

use anyhow::Result;
use ottava::models::{Batches, Model, Trainer};

use super::data::Data;
use super::flags::FinetuneFlags;
use crate::training::{StepMade, Task};

pub struct FinetuneTask<'a> {
    training: Batches<'a>,
    held_out: Option<Batches<'a>>,
    fixed_batch: Batches<'a>,
    eval_every: Option<usize>,
    vocabulary_size: usize,
}

impl<'a> FinetuneTask<'a> {
    pub fn new(flags: &FinetuneFlags, data: &'a Data<'_>, model: &Model, seed: u64) -> Result<Self> {
        let training = data.batches(&data.training)?;
        Ok(Self {
            training: if flags.no_shuffle { training } else { training.shuffle(seed) },
            held_out: data.held_out.as_ref().map(|examples| data.batches(examples)).transpose()?,
            fixed_batch: data.batches(&data.fixed_examples)?,
            eval_every: flags.eval_every,
            vocabulary_size: model.architecture().vocabulary_size,
        })
    }
}

impl Task for FinetuneTask<'_> {
    type Model = Model;
    /// The model's own folder has them.
    const SAVES_FROZEN: bool = false;
    const NEW_DATA_ADVICE: Option<&'static str> = Some(
        "warning: the steps so far count as batches of the new data, which are skipped. To read it from its start, \
         give the earlier --out as --model or --lora, and leave out --resume",
    );

    fn update(&mut self, trainer: &mut Trainer<'_, Model>, _is_monitored: bool) -> Result<StepMade> {
        let examples = self.training.batch(trainer.steps())?;
        let learnt = examples.iter().filter(|example| example.predicted_count() > 0);
        Ok(StepMade { tokens: learnt.map(|example| example.ids().len()).sum(), update: trainer.learn(&self.training)? })
    }

    fn fixed_batch_loss(&self, trainer: &Trainer<'_, Model>) -> Result<f32> {
        Ok(trainer.evaluate(&self.fixed_batch)?.mean() as f32)
    }

    fn vocabulary_size(&self) -> usize {
        self.vocabulary_size
    }

    fn held_out_loss(&self, trainer: &Trainer<'_, Model>) -> Result<Option<f64>> {
        let steps = trainer.steps();
        let is_due = steps == trainer.total_steps() || self.eval_every.is_some_and(|every| steps.is_multiple_of(every));
        let Some(held_out) = self.held_out.as_ref().filter(|_| is_due) else { return Ok(None) };
        Ok(Some(trainer.evaluate(held_out)?.mean()))
    }
}
