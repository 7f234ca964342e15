//! A model's tokenizer and chat template, read as `transformers` 5 reads them, and files of training data.
//!
//! This module needs the feature `text`.
//!
//! ```
//! use ottava::text::{Message, Tokenizer};
//!
//! # let folder = "tests/models/fixtures/llama_tied";
//! let tokenizer = Tokenizer::load(folder)?;
//! assert_eq!(tokenizer.decode(&tokenizer.encode("Hello")?)?, "Hello");
//!
//! let prompt = tokenizer.encode_chat(&[Message::new("user", "Hello")])?;
//! assert_eq!(tokenizer.decode(&prompt)?, "USER Hello\n");
//! # Ok::<(), ottava::Error>(())
//! ```

mod chat_template;
mod dataset;
mod panics;
mod token_reader;
mod tokenizer;

use std::fmt::Display;

use crate::error::{Error, error};
pub use chat_template::Message;
pub use dataset::{Dataset, DatasetSummary, PromptFile};
pub use panics::silence_caught_panics;
pub use token_reader::TokenReader;
pub use tokenizer::{DecodeStream, EncodeStream, Tokenizer};

/// The operation of the errors that are about no particular file.
const TOKENIZER: &str = "Tokenizer";

/// Returns a function for `map_err` that says which input, such as a file or a line of one, an error came from.
fn in_input(input: impl Display) -> impl Fn(Error) -> Error {
    move |cause| match cause.details() {
        details if details.operation == TOKENIZER => error!(File, input, "{}", details.message),
        details => error!(File, input, "{details}"),
    }
}
