//! Reading the `adapter_config.json` of a PEFT LoRA adapter.

use std::path::Path;

use serde_json::{Value, json};

use crate::error::{Result, ensure, error};
use crate::files::JsonLimit;
use crate::files::json::read_object;
use crate::modules::{Lora, LoraBuilder};

pub const CONFIG_FILE: &str = "adapter_config.json";
/// PEFT's defaults for `r` and `lora_alpha`.
const DEFAULT_RANK: f64 = 8.0;
const DEFAULT_ALPHA: f64 = 8.0;
/// The keys that ottava implements, or that do not affect the result. Any other key must be null, false or empty.
const KNOWN_KEYS: [&str; 24] = [
    "peft_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "bias",
    "init_lora_weights",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
    "task_type",
    "auto_mapping",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
];

/// An adapter's config, checked to describe plain LoRA.
pub struct PeftConfig {
    json: Value,
}

impl PeftConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let config = read_object(&folder.join(CONFIG_FILE), JsonLimit::CONFIG)?;
        for (key, value) in &config {
            if !value.is_null() {
                check_supported(key, value)?;
            }
        }
        Ok(Self { json: config.into() })
    }

    /// Whether the config says for certain that the module `name` has an adapter, so that its tensors must exist.
    ///
    /// It does not if it restricts the layers or excludes modules, or if `target_modules` is a regular expression. The
    /// tensors in the adapter's file then decide.
    pub fn requires_adapter(&self, name: &str) -> bool {
        let is_restricted = !self.json["layers_to_transform"].is_null() || !self.json["exclude_modules"].is_null();
        let mut patterns = self.json["target_modules"].as_array().into_iter().flatten().filter_map(Value::as_str);
        !is_restricted && patterns.any(|pattern| matches_pattern(name, pattern))
    }

    /// The settings of the adapter of the module `name`.
    pub fn lora_builder(&self, name: &str) -> Result<LoraBuilder> {
        let rank = parse_number("r", self.setting_for(name, "r", "rank_pattern"), DEFAULT_RANK)?;
        let mut alpha =
            parse_number("lora_alpha", self.setting_for(name, "lora_alpha", "alpha_pattern"), DEFAULT_ALPHA)?;
        let is_valid_rank = rank >= 1.0 && rank.fract() == 0.0;
        ensure!(is_valid_rank, Config, CONFIG_FILE, "r = {rank} is no rank; use a whole number from 1 on");
        if self.json["use_rslora"] == true {
            // Rank-stabilised LoRA scales by alpha / √rank, and `Lora` by alpha / rank.
            alpha *= rank.sqrt();
        }
        let dropout = parse_number("lora_dropout", &self.json["lora_dropout"], 0.0)?;
        Ok(Lora::builder(rank as usize).alpha(alpha as f32).dropout(dropout as f32))
    }

    /// The value of `key`, unless the object at `overrides_key` has a pattern that matches the module `name`.
    fn setting_for(&self, name: &str, key: &str, overrides_key: &str) -> &Value {
        for (pattern, value) in self.json[overrides_key].as_object().into_iter().flatten() {
            if matches_pattern(name, pattern) {
                return value;
            }
        }
        &self.json[key]
    }
}

/// PEFT's rule: a pattern matches a module if it is the module's whole name, or its last dot-separated parts.
pub fn matches_pattern(name: &str, pattern: &str) -> bool {
    name.strip_suffix(pattern).is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
}

fn parse_number(key: &str, value: &Value, default: f64) -> Result<f64> {
    if value.is_null() {
        return Ok(default);
    }
    value.as_f64().ok_or_else(|| error!(Config, CONFIG_FILE, "{key} = {value} is no number"))
}

fn check_supported(key: &str, value: &Value) -> Result<()> {
    let mut advice = "only plain LoRA is";
    let is_supported = match key {
        "peft_type" => value == "LORA",
        "bias" => value == "none",
        // Other initialisations, such as PiSSA, also change the base weights.
        "init_lora_weights" => value.as_str().is_none_or(|init| ["gaussian", "eva", "orthogonal"].contains(&init)),
        "use_rslora" => {
            advice = "use true or false";
            value.is_boolean()
        }
        // PEFT reads these patterns as regular expressions, which ottava does not.
        "rank_pattern" | "alpha_pattern" => {
            advice = "use plain names, each with its number";
            value.as_object().is_some_and(|overrides| overrides.keys().all(|pattern| is_plain_name(pattern)))
        }
        _ => KNOWN_KEYS.contains(&key) || [json!(false), json!({}), json!([])].contains(value),
    };
    ensure!(is_supported, Config, CONFIG_FILE, "{key} = {value} is not supported; {advice}");
    Ok(())
}

fn is_plain_name(pattern: &str) -> bool {
    pattern.chars().all(|character| character.is_alphanumeric() || "._".contains(character))
}
