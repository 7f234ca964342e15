//! Renders a model's Jinja chat template, as `apply_chat_template` of `transformers` does.
//!
//! MiniJinja parses the template and runs its control flow. Its values behave like Rust's, though, and nothing limits
//! their size. So [`rewrite`] turns every operation into a call of a filter, and those filters follow Python and draw
//! on a [`budget`].

mod arguments;
mod budget;
mod chat;
mod collections;
mod environment;
mod filters;
mod format;
mod functions;
mod methods;
mod operators;
mod print;
mod renderer;
mod rewrite;
mod sources;
mod syntax;
mod text;
mod trace;
mod turns;
mod value;

pub use chat::{ASSISTANT, Chat, Message};
pub use renderer::{Ending, Renderer, on_large_stack};
pub use sources::TemplateSources;
pub use turns::TurnFinder;
