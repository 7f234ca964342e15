//! The commands that take a pretrained model: `fetch`, `export`, `eval` and `generate`.

mod chat_template;
mod eval;
mod export;
mod generate;
mod inference;
mod loading;
mod panics;
mod token_file;
mod tokenizer;

pub use eval::EvalCommand;
pub use export::ExportCommand;
pub use generate::GenerateCommand;
pub use loading::ModelSource;
