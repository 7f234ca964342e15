//! The tokenizer classes of `transformers`, which have default special tokens and read options of their own.

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::sequence::Sequence;
use tokenizers::decoders::strip::Strip;
use tokenizers::normalizers::Replace;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer};

use super::config::ConfigFile;
use super::guarded;
use crate::error::Result;

/// What SentencePiece writes for a space.
const METASPACE: char = '▁';

#[derive(Clone, Copy, PartialEq)]
pub enum TokenizerClass {
    /// `PreTrainedTokenizerFast`, which takes `tokenizer.json` as it is. It also stands for any class not listed here.
    Generic,
    Gemma,
    Gpt2,
    GptNeoX,
    Llama,
    Qwen2,
}

impl TokenizerClass {
    /// The class that `AutoTokenizer` picks.
    pub fn find(config: &ConfigFile, model_config: &ConfigFile, tokenizer: &Tokenizer) -> Result<Self> {
        let name: Option<String> = config.get("tokenizer_class")?.or(model_config.get("tokenizer_class")?);
        let model_type = model_config.entries().get("model_type").and_then(|value| value.as_str());
        let class = match (model_type, name) {
            // For these families it distrusts the class that the files name.
            (Some("granite" | "mistral" | "mixtral" | "phi3"), _) => Self::Generic,
            (Some("qwen2"), _) => Self::Qwen2,
            (_, Some(name)) => Self::from_name(&name),
            (Some("gemma" | "gemma2"), None) => Self::Gemma,
            (Some("gpt2"), None) => Self::Gpt2,
            (Some("gpt_neox"), None) => Self::GptNeoX,
            (Some("qwen2_moe" | "qwen3" | "qwen3_moe"), None) => Self::Qwen2,
            (_, None) => Self::Generic,
        };
        Ok(if class == Self::Llama && is_byte_level(tokenizer) { Self::Generic } else { class })
    }

    fn from_name(name: &str) -> Self {
        match name.trim_end_matches("Fast") {
            "GemmaTokenizer" => Self::Gemma,
            "GPT2Tokenizer" => Self::Gpt2,
            "GPTNeoXTokenizer" => Self::GptNeoX,
            "LlamaTokenizer" => Self::Llama,
            "Qwen2Tokenizer" => Self::Qwen2,
            _ => Self::Generic,
        }
    }

    /// The text of a special token such as `bos_token`, for when no file mentions it.
    pub fn default_token(self, name: &str) -> Option<&'static str> {
        Some(match (self, name) {
            (Self::Gemma | Self::Llama, "unk_token") => "<unk>",
            (Self::Gemma, "bos_token") => "<bos>",
            (Self::Gemma, "eos_token") => "<eos>",
            (Self::Gemma, "pad_token") => "<pad>",
            (Self::Gemma, "mask_token") => "<mask>",
            (Self::Gpt2 | Self::GptNeoX, "bos_token" | "eos_token" | "unk_token") => "<|endoftext|>",
            (Self::GptNeoX, "pad_token") => "<|padding|>",
            (Self::Llama, "bos_token") => "<s>",
            (Self::Llama, "eos_token") => "</s>",
            (Self::Qwen2, "eos_token" | "pad_token" | "unk_token") => "<|endoftext|>",
            _ => return None,
        })
    }

    /// Applies the options that the class reads from `config`.
    pub fn configure(self, tokenizer: &mut Tokenizer, config: &ConfigFile) -> Result<()> {
        match self {
            Self::Generic | Self::Gemma => {}
            Self::Gpt2 | Self::GptNeoX | Self::Qwen2 => {
                let mut pre_tokenizer = tokenizer.get_pre_tokenizer().cloned();
                if let Some(pre_tokenizer) = &mut pre_tokenizer {
                    set_byte_level_prefix_space(pre_tokenizer, config.is_true("add_prefix_space")?);
                }
                tokenizer.with_pre_tokenizer(pre_tokenizer);
            }
            Self::Llama => configure_llama(tokenizer, config)?,
        }
        if self == Self::GptNeoX {
            // This class alone drops the tokens that the file puts around a text.
            tokenizer.with_post_processor(None::<PostProcessorWrapper>);
        }
        Ok(())
    }
}

fn is_byte_level(tokenizer: &Tokenizer) -> bool {
    fn has_byte_level(pre_tokenizer: &PreTokenizerWrapper) -> bool {
        match pre_tokenizer {
            PreTokenizerWrapper::Sequence(steps) => steps.as_ref().iter().any(has_byte_level),
            step => matches!(step, PreTokenizerWrapper::ByteLevel(_)),
        }
    }
    tokenizer.get_pre_tokenizer().is_some_and(has_byte_level)
        || matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_)))
}

fn set_byte_level_prefix_space(pre_tokenizer: &mut PreTokenizerWrapper, add_prefix_space: bool) {
    match pre_tokenizer {
        PreTokenizerWrapper::ByteLevel(step) => step.add_prefix_space = add_prefix_space,
        PreTokenizerWrapper::Sequence(steps) => {
            for step in steps.as_mut() {
                set_byte_level_prefix_space(step, add_prefix_space);
            }
        }
        _ => {}
    }
}

/// Replaces the file's handling of spaces by the one that `add_prefix_space` and `legacy` ask for.
fn configure_llama(tokenizer: &mut Tokenizer, config: &ConfigFile) -> Result<()> {
    let add_prefix_space = config.get("add_prefix_space")?.unwrap_or(true);
    let prepend_scheme = match (add_prefix_space, config.is_true("legacy")?) {
        (false, _) => PrependScheme::Never,
        (true, false) => PrependScheme::First,
        // The text after each special token gets a space too.
        (true, true) => PrependScheme::Always,
    };
    let splits_at_spaces = false;
    guarded(|| tokenizer.with_normalizer(None::<NormalizerWrapper>).map(drop))?;
    tokenizer.with_pre_tokenizer(Some(Metaspace::new(METASPACE, prepend_scheme, splits_at_spaces)));

    let restore_spaces = guarded(|| Replace::new(METASPACE.to_string(), " "))?;
    let mut decoders = vec![restore_spaces.into(), ByteFallback::new().into(), Fuse::new().into()];
    if add_prefix_space {
        decoders.push(Strip::new(' ', 1, 0).into());
    }
    tokenizer.with_decoder(Some(Sequence::new(decoders)));
    Ok(())
}
