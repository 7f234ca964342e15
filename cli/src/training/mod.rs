//! What `train` and `finetune` add to the library's trainer: saving and resuming, signals, progress and reports.

mod compare;
mod divergence;
mod flags;
mod out_folder;
mod progress;
mod report;
mod run;
mod saving;
mod settings;

pub use flags::{RunFlags, clip_limit};
pub use out_folder::{check_out_folder, write_result};
pub use report::Report;
pub use run::{Outcome, Run, RunConfig, StepMade, Task};
pub use saving::Saver;
pub use settings::{OnChange, RunSettings};
