//! A `Trainer` of a causal `Model` on batches of examples.

use super::batches::MicroBatch;
use super::{Batches, NAME, Trainer, Update};
use crate::error::{Result, ensure};
use crate::models::{Example, Loss, LossOptions, LossReduction, Model, Tokens};
use crate::train::{Batch, Context};

impl Trainer<'_, Model> {
    /// Sets the label smoothing and the z-loss of training. An update's loss is the mean over all of its predicted
    /// tokens, so any other [reduction](LossOptions::reduction) is an error.
    ///
    /// Unless they give a balancing weight, experts follow `transformers`: an update's loss includes their
    /// load-balancing loss only if the model's config sets `output_router_logits`.
    pub fn loss_options(mut self, options: LossOptions) -> Result<Self> {
        let reduction = options.reduction;
        ensure!(
            reduction == LossReduction::Mean,
            Config,
            NAME,
            "the reduction is {reduction:?}, but an update takes the mean over all of its tokens; leave it out"
        );
        self.loss_options = options;
        Ok(self)
    }

    /// Makes the rest of the run's updates, and shows each to `on_update`. It fails if a loss is not finite.
    pub fn fit(&mut self, batches: &Batches<'_>, mut on_update: impl FnMut(&Update)) -> Result<()> {
        while self.steps() < self.total_steps() {
            let update = self.learn(batches)?;
            on_update(&update);
            let Update { step, loss, .. } = update;
            ensure!(loss.is_finite(), Data, NAME, "the loss of step {step} is {loss}; try a lower learning rate");
        }
        Ok(())
    }

    /// Makes the next update. The number of steps so far decides its batch, so a resumed run reads on where it stopped.
    pub fn learn(&mut self, batches: &Batches<'_>) -> Result<Update> {
        let model = self.model();
        let balancing_weight = self.loss_options.balancing_weight.unwrap_or(model.balancing_weight_in_transformers());
        let options = self.loss_options.reduction(LossReduction::Sum).balancing_weight(balancing_weight);
        let micro_batches = self.micro_batches(batches, &batches.batch(self.steps())?)?;
        // The model finds the loss scale by itself.
        self.update_together(micro_batches.len(), |contexts, _loss_scale| {
            let place = |(cx, MicroBatch { tokens, place }): (&Context, _)| (cx.with_batch(place), tokens);
            let (contexts, tokens): (Vec<_>, Vec<_>) = contexts.iter().zip(micro_batches).map(place).unzip();
            let loss = model.learn_micro_batches(&contexts, &tokens, options)?;
            Ok(Loss::new(loss.sum + balancing_weight * loss.balancing_sum, loss.tokens))
        })
    }

    /// The cross-entropy over one epoch of `batches`. It runs without dropout and without FP8, as the exported model
    /// would, and changes nothing.
    pub fn evaluate(&self, batches: &Batches<'_>) -> Result<Loss> {
        let cx = Context::inference(self.autocast().device(), None)?;
        let cx = if self.autocast().is_batch_invariant() { cx.batch_invariant()? } else { cx };
        let mut total = Loss::default();
        for examples in batches.in_order() {
            let mut local_loss = Loss::default();
            for MicroBatch { tokens, .. } in self.micro_batches(batches, &examples?)? {
                local_loss = local_loss + self.model().loss(&cx, &tokens)?;
            }
            // After each batch, so that a replica with smaller shares never waits long enough to time out.
            total = total + local_loss.sum_over(&self.replicas)?;
        }
        Ok(total)
    }

    /// This rank's share of `examples`, and as many empty micro-batches as it needs to keep up with the others.
    fn micro_batches(&self, batches: &Batches<'_>, examples: &[Example]) -> Result<Vec<MicroBatch>> {
        let mut micro_batches = batches.micro_batches(examples, &self.replicas)?;
        let empty = || MicroBatch { tokens: Tokens::new([[0; 0]]), place: Batch::default() };
        micro_batches.resize_with(self.passes_for(micro_batches.len())?, empty);
        Ok(micro_batches)
    }
}
