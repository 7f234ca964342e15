//! The commands that take a pretrained model: `fetch`, `export`, `eval` and `generate`.

mod eval;
mod export;
mod generate;
mod inference;
mod loading;
mod token_file;
mod weight_check;

pub use eval::EvalCommand;
pub use export::ExportCommand;
pub use generate::GenerateCommand;
pub use inference::default_context_length;
pub use loading::{LoadFlags, ModelSource, check_same_model};
