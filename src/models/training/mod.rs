//! The training loop: batches of examples, and the updates that a model makes from them.

mod batches;
mod language_model;
mod options;
mod trainer;

pub use batches::Batches;
pub use options::TrainerOptions;
pub use trainer::{Trainer, Update};

const NAME: &str = "Trainer";
