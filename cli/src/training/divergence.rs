//! Judges weights by their loss on a fixed batch, before they replace a checkpoint.
//!
//! A step's own loss cannot tell: it comes from before the update, and varies with the batch.

/// A loss that has risen by this much has doubled the perplexity.
const SPIKE_LOSS: f32 = std::f32::consts::LN_2;
/// A loss counts as exploded only from this multiple of that of guessing uniformly.
const EXPLOSION_FACTOR: f32 = 2.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Usable,
    /// Much worse than the run's best checkpoint, but it may recover.
    Spiked,
    /// Much worse than both guessing and the run's start.
    Exploded,
}

pub struct LossMonitor {
    /// Any higher loss has exploded.
    explosion_limit: f32,
    /// The lowest loss among the run's checkpoints.
    lowest_saved: f32,
    /// The loss of guessing uniformly.
    uniform_loss: f32,
}

impl LossMonitor {
    /// `initial_loss` is that of the weights that the run starts from, which on a new text may be high.
    pub fn new(initial_loss: f32, vocabulary_size: usize) -> Self {
        let uniform_loss = (vocabulary_size as f32).ln();
        let explosion_limit = (EXPLOSION_FACTOR * uniform_loss).max(initial_loss + SPIKE_LOSS);
        Self { explosion_limit, lowest_saved: f32::INFINITY, uniform_loss }
    }

    pub fn judge(&self, loss: f32) -> Verdict {
        if loss > self.explosion_limit {
            Verdict::Exploded
        } else if loss > self.lowest_saved + SPIKE_LOSS {
            Verdict::Spiked
        } else {
            Verdict::Usable
        }
    }

    /// Like [`Self::judge`], after a loss that had exploded. Weights that go on growing overflow the last norm and give
    /// logits of zero, so a fall to the loss of guessing is no recovery.
    pub fn judge_after_explosion(&self, loss: f32) -> Verdict {
        let has_recovered = self.judge(loss) == Verdict::Usable && loss < self.uniform_loss - SPIKE_LOSS;
        if has_recovered { Verdict::Usable } else { Verdict::Exploded }
    }

    /// Notes that the run's folder holds weights with this loss.
    pub fn record_checkpoint(&mut self, loss: f32) {
        self.lowest_saved = self.lowest_saved.min(loss);
    }
}
