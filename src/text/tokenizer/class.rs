//! The tokenizer classes of `transformers`, which have default special tokens and rules of their own.
//!
//! Each class but the generic one builds a new tokenizer from the vocabulary, the merges and the post-processor of
//! `tokenizer.json`, and ignores the rest of that file. Most files hold the same rules, but not all: SmolLM2's names
//! the class of GPT-2, and so loses its rule for digits.

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::sequence::Sequence;
use tokenizers::decoders::strip::Strip;
use tokenizers::normalizers::{NFC, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence as PreTokenizerSequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, SplitDelimiterBehavior,
    Tokenizer,
};

use super::config::ConfigFile;
use super::guarded;
use crate::error::Result;

/// What SentencePiece writes for a space.
const METASPACE: char = '▁';
/// How Qwen2's class splits a text into words.
const QWEN2_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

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
            (Some("granite" | "mistral" | "mixtral" | "modernbert" | "olmo2" | "phi3"), _) => Self::Generic,
            (Some("qwen2"), _) => Self::Qwen2,
            (_, Some(name)) => Self::from_name(&name),
            (Some("gemma" | "gemma2" | "gemma3" | "gemma3_text"), None) => Self::Gemma,
            (Some("gpt2" | "gptj" | "opt"), None) => Self::Gpt2,
            (Some("gpt_neox" | "olmo"), None) => Self::GptNeoX,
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

    /// Replaces the file's rules by those of the class, with the options that it reads from `config`.
    pub fn configure(self, tokenizer: &mut Tokenizer, config: &ConfigFile) -> Result<()> {
        match self {
            Self::Generic => return Ok(()),
            Self::Gemma => configure_gemma(tokenizer)?,
            Self::Llama => configure_llama(tokenizer, config)?,
            // Byte-level rules would garble a vocabulary that is spelled otherwise.
            Self::Gpt2 | Self::GptNeoX | Self::Qwen2 if !is_byte_level(tokenizer) => {}
            Self::Gpt2 | Self::GptNeoX | Self::Qwen2 => self.configure_byte_level(tokenizer, config)?,
        }
        if self == Self::GptNeoX {
            // This class alone drops the tokens that the file puts around a text.
            tokenizer.with_post_processor(None::<PostProcessorWrapper>);
        }
        reset_merging(tokenizer);
        Ok(())
    }

    fn configure_byte_level(self, tokenizer: &mut Tokenizer, config: &ConfigFile) -> Result<()> {
        guarded(|| tokenizer.with_normalizer((self != Self::Gpt2).then_some(NFC)).map(drop))?;
        let byte_level = ByteLevel::default().add_prefix_space(config.is_true("add_prefix_space")?);
        if self == Self::Qwen2 {
            let pattern = SplitPattern::Regex(QWEN2_PATTERN.to_owned());
            let inverts = false;
            let split = guarded(|| Split::new(pattern, SplitDelimiterBehavior::Isolated, inverts))?;
            let steps = vec![split.into(), byte_level.use_regex(false).into()];
            tokenizer.with_pre_tokenizer(Some(PreTokenizerSequence::new(steps)));
        } else {
            tokenizer.with_pre_tokenizer(Some(byte_level));
        }
        tokenizer.with_decoder(Some(ByteLevel::default()));
        Ok(())
    }
}

/// The classes apply every merge to every word, whatever the file says.
fn reset_merging(tokenizer: &mut Tokenizer) {
    if let ModelWrapper::BPE(bpe) = tokenizer.get_model()
        && (bpe.ignore_merges || bpe.dropout.is_some())
    {
        let mut bpe = bpe.clone();
        bpe.ignore_merges = false;
        bpe.dropout = None;
        tokenizer.with_model(bpe);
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

fn configure_gemma(tokenizer: &mut Tokenizer) -> Result<()> {
    guarded(|| tokenizer.with_normalizer(Some(Replace::new(" ", METASPACE.to_string())?)).map(drop))?;
    // The class splits at spaces, of which the normaliser leaves none.
    tokenizer.with_pre_tokenizer(None::<PreTokenizerWrapper>);
    tokenizer.with_decoder(Some(Sequence::new(sentence_piece_decoders()?)));
    Ok(())
}

fn sentence_piece_decoders() -> Result<Vec<DecoderWrapper>> {
    let restore_spaces = guarded(|| Replace::new(METASPACE.to_string(), " "))?;
    Ok(vec![restore_spaces.into(), ByteFallback::new().into(), Fuse::new().into()])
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

    let mut decoders = sentence_piece_decoders()?;
    if add_prefix_space {
        decoders.push(Strip::new(' ', 1, 0).into());
    }
    tokenizer.with_decoder(Some(Sequence::new(decoders)));
    Ok(())
}
