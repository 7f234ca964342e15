//! A model's tokenizer, put together from its files as `AutoTokenizer` of `transformers` 5 does.

mod class;
mod config;
mod decode_stream;
mod encode_stream;
#[cfg(test)]
mod encode_stream_tests;
mod special_tokens;
mod viterbi;
mod word_encoder;
mod word_stream;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use tokenizers::{AddedVocabulary, ModelWrapper};

use super::panics::catch_panic;
use crate::text_file::read_text;
use class::TokenizerClass;
pub use config::ConfigFile;
pub use decode_stream::DecodeStream;
pub use encode_stream::EncodeStream;
use special_tokens::DeclaredTokens;

const MAX_MEBIBYTES: u64 = 256;
/// Decoded text leaves out tokens such as the end of text.
const SKIP_SPECIAL_TOKENS: bool = true;
/// The keys of the config with which `transformers` may tokenise by other rules than those of `tokenizer.json`.
const UNSUPPORTED_KEYS: [&str; 3] = ["auto_map", "fast_tokenizer_files", "fix_mistral_regex"];
/// What `clean_up_tokenization_spaces` takes the spaces out of, in this order.
const SPACED_PUNCTUATION: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    config: ConfigFile,
    named_tokens: BTreeMap<String, String>,
    cleans_up_spaces: bool,
}

/// Calls into the `tokenizers` crate, which panics on some damaged files.
fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    catch_panic(work).unwrap_or_else(|| Err("it is damaged".into())).map_err(|cause| anyhow!("tokenizer.json: {cause}"))
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self> {
        let text = read_text(&folder.join("tokenizer.json"), MAX_MEBIBYTES)?;
        let mut inner: tokenizers::Tokenizer = guarded(|| text.parse())?;
        let config = ConfigFile::read(&folder.join("tokenizer_config.json"))?;
        let class = TokenizerClass::find(&config, &ConfigFile::read(&folder.join("config.json"))?, &inner)?;
        let declared = DeclaredTokens::read(folder, &config, class, &inner)?;

        class.configure(&mut inner, &config)?;
        guarded(|| {
            inner.with_padding(None).with_truncation(None)?;
            // The list has the file's own tokens too, with the options that the configs give them.
            inner.with_added_vocabulary(AddedVocabulary::new());
            inner.add_tokens(declared.added)?;
            Ok(())
        })?;
        inner.set_encode_special_tokens(config.is_true("split_special_tokens")?);

        let is_bpe = matches!(inner.get_model(), ModelWrapper::BPE(_));
        let cleans_up_spaces = config.is_true("clean_up_tokenization_spaces")?
            && (!is_bpe
                || config.is_true("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")?);
        Ok(Self { inner, config, named_tokens: declared.named, cleans_up_spaces })
    }

    /// The content of `tokenizer_config.json`.
    pub fn config(&self) -> &ConfigFile {
        &self.config
    }

    /// The text of `bos_token` and the other special tokens that have a name.
    pub fn named_tokens(&self) -> &BTreeMap<String, String> {
        &self.named_tokens
    }

    /// The keys that the config sets and that this tokenizer does not follow.
    pub fn unsupported_keys(&self) -> impl Iterator<Item = &'static str> {
        UNSUPPORTED_KEYS.into_iter().filter(|key| self.config.is_set(key))
    }

    /// Encodes a prompt, with the tokens that the model expects around it, such as a beginning of text.
    pub fn encode_with_special_tokens(&self, text: &str) -> Result<Vec<u32>> {
        guarded(|| Ok(self.inner.encode_fast(text, true)?.get_ids().to_vec()))
    }

    /// Encodes `text` and puts nothing around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut stream = EncodeStream::new(self);
        let mut ids = stream.push(text)?;
        ids.extend(stream.finish()?);
        Ok(ids)
    }

    /// Fails if `message` holds a control token that the config wants encoded as plain text.
    pub fn check_chat_message(&self, message: &str) -> Result<()> {
        if !self.config.is_true("sanitize_control_tokens")? {
            return Ok(());
        }
        let listed: Vec<String> = self.config.get("chat_control_tokens")?.unwrap_or_default();
        for token in listed.iter().chain(self.inner.get_added_vocabulary().get_vocab().keys()) {
            ensure!(
                !message.contains(token),
                "a message holds the token {token:?}, and sanitize_control_tokens of tokenizer_config.json is not \
                 supported"
            );
        }
        Ok(())
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        Ok(self.clean_up(self.decode_without_clean_up(ids)?))
    }

    fn decode_without_clean_up(&self, ids: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(ids, SKIP_SPECIAL_TOKENS))
    }

    fn clean_up(&self, mut text: String) -> String {
        if self.cleans_up_spaces {
            for spaced in SPACED_PUNCTUATION {
                text = text.replace(spaced, spaced.trim());
            }
        }
        text
    }
}
