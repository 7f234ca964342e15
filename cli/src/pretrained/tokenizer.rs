//! A model's `tokenizer.json`, behind calls that return an error where the `tokenizers` crate would panic.

use std::panic::{AssertUnwindSafe, catch_unwind, set_hook, take_hook};
use std::path::Path;

use anyhow::{Result, anyhow};

use crate::text_file::read_text;

const MAX_MEBIBYTES: u64 = 256;
/// Decoded text leaves out tokens such as the end of text.
const SKIP_SPECIAL_TOKENS: bool = true;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
}

/// Whether encoding adds the tokens that the model expects around a text, such as a beginning of text.
#[derive(Clone, Copy, PartialEq)]
pub enum SpecialTokens {
    Add,
    Omit,
}

/// Turns a panic into an error, without printing it. The `tokenizers` crate panics on some damaged files.
fn catch_panic<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let hook = take_hook();
    set_hook(Box::new(|_| ()));
    let result = catch_unwind(AssertUnwindSafe(work));
    set_hook(hook);
    result.unwrap_or_else(|_| Err("it is damaged".into())).map_err(|cause| anyhow!("tokenizer.json: {cause}"))
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self> {
        let text = read_text(&folder.join("tokenizer.json"), MAX_MEBIBYTES)?;
        catch_panic(|| {
            let mut inner: tokenizers::Tokenizer = text.parse()?;
            inner.with_padding(None).with_truncation(None)?;
            Ok(Self { inner })
        })
    }

    pub fn encode(&self, text: &str, special_tokens: SpecialTokens) -> Result<Vec<u32>> {
        catch_panic(|| Ok(self.inner.encode_fast(text, special_tokens == SpecialTokens::Add)?.get_ids().to_vec()))
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        catch_panic(|| self.inner.decode(ids, SKIP_SPECIAL_TOKENS))
    }

    /// Returns a function that takes one token after another, and gives the text that each adds. It gives `None` while
    /// a character is incomplete.
    pub fn incremental_decoder(&self) -> impl FnMut(u32) -> Result<Option<String>> {
        let mut stream = self.inner.decode_stream(SKIP_SPECIAL_TOKENS);
        move |id| catch_panic(|| stream.step(id))
    }
}
