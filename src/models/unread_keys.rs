//! Finding the keys of a `config.json` that a family drops, although they may change what the model computes.

use serde_json::{Map, Value};

use super::Family;
use super::config::{CONFIG_FILE, parse_config};
use super::quantized::QUANTIZATION_KEYS;
use crate::error::{Result, warn};

/// Keys that `transformers` and the tools around it write for any model, and that do not change its outputs.
const INERT_KEYS: [&str; 36] = [
    "architectures",
    "attn_implementation",
    "auto_map",
    "bos_token_id",
    "chunk_size_feed_forward",
    "classifier_dropout",
    "dtype",
    "eos_token_id",
    "finetuning_task",
    "gradient_checkpointing",
    "id2label",
    "initializer_range",
    "is_encoder_decoder",
    "label2id",
    "model_type",
    "output_attentions",
    "output_hidden_states",
    "output_past",
    "output_router_logits",
    "pretraining_tp",
    "problem_type",
    "return_dict",
    "sep_token_id",
    "summary_activation",
    "summary_first_dropout",
    "summary_proj_to_labels",
    "summary_type",
    "summary_use_proj",
    "task_specific_params",
    "tokenizer_class",
    "torch_dtype",
    "torchscript",
    "transformers.js_config",
    "transformers_version",
    "unsloth_version",
    "use_cache",
];

impl Family {
    /// The keys in the text of a `config.json` that this family does not read, and that may change the model's outputs.
    /// Loading a model warns of them.
    ///
    /// A built-in family reads all that `transformers` does, so it lists keys only if the config names code of its own
    /// in `auto_map`.
    pub fn unread_keys(&self, text: &str) -> Result<Vec<String>> {
        Ok(self.unread_keys_of(&parse_config(text)?))
    }

    pub(super) fn warn_of_unread_keys(&self, config: &Map<String, Value>) {
        let settings: Vec<_> =
            self.unread_keys_of(config).iter().map(|key| format!("{key} = {}", config[key])).collect();
        if settings.is_empty() {
            return;
        }
        warn(
            CONFIG_FILE,
            format_args!(
                "the family {} does not read {}. If the model depends on any of them, its results are wrong. A \
                 family's ignored_keys lists those that do not matter",
                self.model_type(),
                settings.join(", ")
            ),
        );
    }

    fn unread_keys_of(&self, config: &Map<String, Value>) -> Vec<String> {
        let spec = self.spec();
        if spec.is_built_in && !config.contains_key("auto_map") {
            return Vec::new();
        }
        let family_keys = self.option_keys().chain(spec.required.keys().chain(&spec.ignored_keys).map(String::as_str));
        let top_level = |key| str::split(key, '.').next().unwrap_or(key);
        let known: Vec<_> = family_keys.map(top_level).chain(INERT_KEYS).chain(QUANTIZATION_KEYS).collect();

        // `transformers` keeps its own records under keys that start with an underscore.
        let is_unread = |key: &str, value: &Value| !value.is_null() && !key.starts_with('_') && !known.contains(&key);
        let mut keys: Vec<_> =
            config.iter().filter(|(key, value)| is_unread(key, value)).map(|(key, _)| key.clone()).collect();
        keys.sort_unstable();
        keys
    }
}
