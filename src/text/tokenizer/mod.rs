//! A model's tokenizer, put together from its files as `AutoTokenizer` of `transformers` 5 does.

mod class;
mod config;
mod decode_stream;
mod encode_stream;
mod spans;
mod special_tokens;
mod viterbi;
mod word_encoder;
mod word_stream;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::{AddedVocabulary, ModelWrapper};

use super::TOKENIZER;
use super::chat_template::{Chat, Ending, Message, Renderer, TemplateSources, on_large_stack};
use super::panics::catch_panic;
use crate::error::{Result, ensure, error, warn};
use crate::files::json::whole_floats_to_integers;
use crate::files::regular_file_size;
use crate::files::text::read_text;
use class::TokenizerClass;
pub use config::ConfigFile;
pub use decode_stream::DecodeStream;
pub use encode_stream::EncodeStream;
pub use spans::SpannedToken;
use special_tokens::DeclaredTokens;

const MAX_MEBIBYTES: u64 = 256;
/// Decoded text leaves out tokens such as the end of text.
const SKIP_SPECIAL_TOKENS: bool = true;
/// The keys of the config with which `transformers` may tokenise by other rules than those of `tokenizer.json`.
const UNSUPPORTED_KEYS: [&str; 3] = ["auto_map", "fast_tokenizer_files", "fix_mistral_regex"];
/// What `clean_up_tokenization_spaces` takes the spaces out of, in this order.
const SPACED_PUNCTUATION: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

/// A model's tokenizer and chat template. It gives the ids that `AutoTokenizer` of `transformers` 5 gives.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    config: ConfigFile,
    /// The text of `bos_token` and the other special tokens that have a name.
    named_tokens: BTreeMap<String, String>,
    /// These two are errors only for a caller that needs them.
    templates: Result<TemplateSources>,
    end_of_text: Result<u32>,
    cleans_up_spaces: bool,
}

/// Calls into the `tokenizers` crate, which panics on some damaged files.
fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    catch_panic(work)
        .unwrap_or_else(|| Err("it is damaged".into()))
        .map_err(|cause| error!(File, "tokenizer.json", "{cause}"))
}

impl Tokenizer {
    /// Reads `tokenizer.json` in a model's folder, and the configs and chat templates beside it.
    ///
    /// It warns of each key of `tokenizer_config.json` that it cannot follow.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        Self::read(folder.as_ref())
    }

    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        regular_file_size(&path)?;
        let text = read_text(&path, MAX_MEBIBYTES)?;
        let mut inner: tokenizers::Tokenizer = guarded(|| text.parse())?;
        let config = ConfigFile::read(&folder.join("tokenizer_config.json"))?;
        let model_config = ConfigFile::read(&folder.join("config.json"))?;
        let class = TokenizerClass::find(&config, &model_config, &inner)?;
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

        for key in UNSUPPORTED_KEYS.into_iter().filter(|key| config.is_set(key)) {
            warn(key, "this key of tokenizer_config.json is not supported, so tokenizer.json is used as it is");
        }
        Ok(Self {
            templates: TemplateSources::read(folder, &config),
            end_of_text: find_end_of_text(&inner, &declared.named, &model_config),
            inner,
            config,
            named_tokens: declared.named,
            cleans_up_spaces,
        })
    }

    /// The id of the token that ends a text: the tokenizer's `eos_token`, or else the `eos_token_id` of `config.json`.
    pub fn end_of_text(&self) -> Result<u32> {
        self.end_of_text.clone()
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

    /// The tokens that the model reads after `messages`, up to where its answer begins. This is `apply_chat_template`
    /// with `add_generation_prompt`.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        ensure!(!messages.is_empty(), Config, TOKENIZER, "the chat is empty; give at least one message");
        let messages: Vec<_> = messages.iter().map(Message::to_json).collect();
        self.refuse_control_tokens(messages.iter().flat_map(Map::values))?;
        let chat = Chat::new(&messages, &[], &Map::new());
        let prompt = on_large_stack(|| self.renderer()?.render(&chat, Ending::GenerationPrompt))?;
        // The template writes the special tokens itself.
        self.encode(&prompt.text)
    }

    pub(super) fn renderer(&self) -> Result<Renderer<'_>> {
        Ok(Renderer::new(self.templates.as_ref().map_err(Clone::clone)?, &self.named_tokens))
    }

    /// Fails if a string in the `parts` of a chat holds a control token that the config wants encoded as plain text.
    pub(super) fn refuse_control_tokens<'a>(&self, parts: impl Iterator<Item = &'a Value>) -> Result<()> {
        if !self.config.is_true("sanitize_control_tokens")? {
            return Ok(());
        }
        let listed: Vec<String> = self.config.get("chat_control_tokens")?.unwrap_or_default();
        let tokens: Vec<_> = listed.iter().chain(self.inner.get_added_vocabulary().get_vocab().keys()).collect();
        let mut unchecked: Vec<_> = parts.collect();
        while let Some(part) = unchecked.pop() {
            unchecked.extend(part.as_array().into_iter().flatten());
            unchecked.extend(part.as_object().into_iter().flat_map(Map::values));
            if let Some(token) = part.as_str().and_then(|text| tokens.iter().find(|token| text.contains(**token))) {
                return Err(error!(
                    Data,
                    TOKENIZER,
                    "a message holds the token {token:?}, and sanitize_control_tokens of tokenizer_config.json is not \
                     supported"
                ));
            }
        }
        Ok(())
    }

    /// The text of `ids`, without special tokens. Bytes that are not UTF-8 become U+FFFD.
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

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("named_tokens", &self.named_tokens).finish_non_exhaustive()
    }
}

/// Of a list in `eos_token_id`, the first counts.
fn find_end_of_text(
    tokenizer: &tokenizers::Tokenizer,
    named_tokens: &BTreeMap<String, String>,
    model_config: &ConfigFile,
) -> Result<u32> {
    if let Some(id) = named_tokens.get("eos_token").and_then(|token| tokenizer.token_to_id(token)) {
        return Ok(id);
    }
    let ids = whole_floats_to_integers(&model_config.get("eos_token_id")?.unwrap_or_default());
    let id = ids.get(0).unwrap_or(&ids).as_u64().and_then(|id| u32::try_from(id).ok());
    id.ok_or_else(|| {
        error!(File, TOKENIZER, "the model has no end-of-text token; set eos_token in its tokenizer_config.json")
    })
}
