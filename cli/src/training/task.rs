//! What a command brings to a run: its model's passes, and its data.

use anyhow::Result;
use ottava::checkpoint::{Loaded, UserState};
use ottava::models::{Trainer, Update};
use ottava::prelude::Module;

/// What one command trains, and on which data. All ranks make each call.
pub trait Task {
    type Model: Module;
    /// Whether checkpoints hold the frozen weights too.
    const SAVES_FROZEN: bool;
    /// What to tell a user who resumes on other data.
    const NEW_DATA_ADVICE: Option<&'static str> = None;

    /// Makes the next update. If `is_monitored`, it must go through [`Trainer::update`].
    fn update(&mut self, trainer: &mut Trainer<'_, Self::Model>, is_monitored: bool) -> Result<StepMade>;
    /// The mean cross-entropy on a batch that never changes. It is the same on all ranks, and changes no state.
    fn fixed_batch_loss(&self, trainer: &Trainer<'_, Self::Model>) -> Result<f32>;
    fn vocabulary_size(&self) -> usize;

    /// The loss on held-out data, if that is due after the steps that `trainer` has made. It is always due at the end.
    fn held_out_loss(&self, _trainer: &Trainer<'_, Self::Model>) -> Result<Option<f64>> {
        Ok(None)
    }

    /// What a checkpoint needs besides the trainer's state, such as the place in the data.
    fn user_state(&self) -> UserState {
        UserState::default()
    }

    /// Takes on that state again, after the trainer has.
    fn restore(&mut self, _loaded: &Loaded) -> Result<()> {
        Ok(())
    }
}

pub struct StepMade {
    pub update: Update,
    /// The tokens that all ranks have read, whether or not they count in the loss.
    pub tokens: usize,
}
