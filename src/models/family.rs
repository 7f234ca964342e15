//! A family of Hugging Face models, such as Llama, described as JSON.
//!
//! This file parses the description. `config.rs` uses it to convert `config.json`, and `names.rs` to name tensors.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Architecture;
use super::config::{architecture_fields, model_type_of, parse_config};
use crate::error::{Result, ensure, error};
use crate::files::JsonLimit;
use crate::files::json::{deserialize_object, parse_object};

pub(super) const NAME: &str = "Family";
/// The limit on the config keys of one option.
const MAX_KEYS: usize = 64;
/// Each dot in a key nests an exported config one level deeper, so this also limits that depth.
const MAX_KEY_BYTES: usize = 200;

macro_rules! built_in {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("families/", $name, ".json")))),+] };
}
/// The `model_type` and the JSON of each built-in family.
const BUILT_IN: &[(&str, &str)] = built_in!(
    "bert",
    "deepseek_v3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "gpt_oss",
    "gptj",
    "llama",
    "mistral",
    "mixtral",
    "modernbert",
    "olmo2",
    "opt",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "roberta"
);
/// Multimodal models whose text model is read alone: each `model_type`, with the family of its `text_config`.
const MULTIMODAL: [(&str, &str); 1] = [("gemma3", "gemma3_text")];

/// Describes one Hugging Face `model_type`: how its `config.json` maps to an [`Architecture`], and how the names of its
/// tensors map to ottava's parameter paths. Both mappings also work in reverse, for export.
#[derive(Clone, Debug)]
pub struct Family(Box<FamilySpec>);

/// A family's JSON, whose keys docs/models.md describes for users.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FamilySpec {
    pub model_type: String,
    /// The classes that a config's `architectures` may name. Exports name the first.
    pub classes: Vec<String>,
    /// For a field of [`Architecture`], where a config holds its value.
    pub options: BTreeMap<String, OptionSpec>,
    /// Config keys that must be absent or have this value, because ottava implements no other.
    #[serde(default)]
    pub required: Map<String, Value>,
    /// Config keys that no option reads, and that do not change the model's outputs.
    #[serde(default)]
    pub ignored_keys: Vec<String>,
    /// What the names of tensors may start with, such as `model.`.
    #[serde(default)]
    pub prefix: String,
    /// What they may start with instead. The longest that fits is taken off.
    #[serde(default)]
    pub other_prefixes: Vec<String>,
    /// Whether the layers' matrices are stored as `[in, out]`, as in GPT-2's `Conv1D`.
    #[serde(default, rename = "transposed")]
    pub is_transposed: bool,
    /// The Hugging Face name for each of ottava's module paths, in which `{}` stands for the layer's index.
    pub modules: BTreeMap<String, HfName>,
    /// For a flag of [`Architecture`], the entries that replace those of `modules` if it is set.
    #[serde(default)]
    pub modules_if: BTreeMap<String, BTreeMap<String, HfName>>,
    /// The tensors of the parameters that are not a module's `weight` or `bias` there, by the parameter's path.
    #[serde(default)]
    pub parameters: BTreeMap<String, ParameterSpec>,
    /// Legacy endings of tensor names, each with the ending that replaced it.
    #[serde(default)]
    pub renamed: BTreeMap<String, String>,
    /// Patterns of tensors that a checkpoint may hold, but that the model does not use.
    #[serde(default)]
    pub ignored: Vec<String>,
    #[serde(skip)]
    pub is_built_in: bool,
}

/// Where a config holds one field of [`Architecture`].
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OptionSpec {
    /// The keys that may hold it, with dots for nesting. Exports write the first.
    #[serde(default)]
    pub keys: Vec<String>,
    /// The value if the config has none of them. `None` leaves that of [`Architecture::default`].
    pub default: Option<Value>,
    /// Whether a config must have one of the keys. Exports then always write it.
    #[serde(default, rename = "mandatory")]
    pub is_mandatory: bool,
    /// Whether the keys hold the opposite of this flag. The default is the flag's own.
    #[serde(default, rename = "negated")]
    pub is_negated: bool,
    /// Legacy words that the keys may hold, each with the word that it stands for.
    #[serde(default)]
    pub aliases: BTreeMap<String, String>,
}

/// The tensor that holds a parameter.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ParameterSpec {
    /// Its whole name, with `{}` for the layer's index.
    pub name: String,
    /// Whether its first axis holds this parameter of every expert.
    #[serde(default, rename = "stacked")]
    pub is_stacked: bool,
    /// Whether a matrix is stored as `[in, out]`.
    #[serde(default, rename = "transposed")]
    pub is_transposed: bool,
    /// Whether a stacked parameter's segments, such as gate and up, take its rows in turn.
    #[serde(default, rename = "interleaved")]
    pub is_interleaved: bool,
}

/// What Hugging Face calls one of ottava's modules, with `{}` for the layer's index and `{expert}` for an expert's.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a module takes a name, or an object with a name for each segment")]
pub(super) enum HfName {
    /// It is one module there too.
    Module(String),
    /// It is a fused linear, each of whose segments is a module there, such as `q_proj` for `query`.
    Segments(BTreeMap<String, String>),
}

impl Family {
    /// Returns the built-in family of a `model_type`, such as `llama`. The manual's page on models lists them.
    pub fn built_in(model_type: &str) -> Result<Self> {
        let Self(mut spec) = Self::from_json(built_in_json(model_type)?)?;
        spec.is_built_in = true;
        Ok(Self(spec))
    }

    /// Returns the built-in family that the text of a `config.json` names in its `model_type`.
    pub fn of_config(text: &str) -> Result<Self> {
        Self::built_in(model_type_of(&parse_config(text)?)?)
    }

    /// Parses a family of your own, in the JSON format that the manual's page on models describes.
    pub fn from_json(text: &str) -> Result<Self> {
        let spec: Box<FamilySpec> =
            deserialize_object(&parse_with_ancestors(text)?).map_err(|cause| error!(Config, NAME, "{cause}"))?;
        spec.check()?;
        Ok(Self(spec))
    }

    /// The family's `model_type` in `config.json`.
    pub fn model_type(&self) -> &str {
        &self.spec().model_type
    }

    /// This family with the names that hold for `architecture`.
    pub(super) fn for_architecture(&self, architecture: &Architecture) -> Self {
        let Self(mut spec) = self.clone();
        let fields = architecture_fields(architecture);
        for (flag, modules) in &self.spec().modules_if {
            if fields[flag] == true {
                spec.modules.extend(modules.clone());
            }
        }
        for pattern in &mut spec.ignored {
            *pattern = pattern.replace("{layers}", &architecture.layers.to_string());
        }
        Self(spec)
    }

    pub(super) fn spec(&self) -> &FamilySpec {
        let Self(spec) = self;
        spec
    }
}

impl FamilySpec {
    fn check(&self) -> Result<()> {
        ensure!(!self.classes.is_empty(), Config, NAME, "classes is empty; name the class that exports are for");
        let fields = architecture_fields(&Architecture::default());
        if let Some(option) = self.options.keys().find(|option| !fields.contains_key(*option)) {
            return Err(error!(Config, NAME, "no option is called {}; use the fields of Architecture", json!(option)));
        }
        let negated_options = self.options.iter().filter(|(_, spec)| spec.is_negated).map(|(option, _)| option);
        for flag in self.modules_if.keys().chain(negated_options) {
            let is_flag = fields.get(flag).is_some_and(Value::is_boolean);
            ensure!(is_flag, Config, NAME, "modules_if and negated need a flag of Architecture, and {flag:?} is none");
        }
        for ParameterSpec { name, is_stacked, is_interleaved, .. } in self.parameters.values() {
            ensure!(name.contains('.'), Config, NAME, "the tensor {name:?} needs a module's name and a dot before it");
            ensure!(*is_stacked || !is_interleaved, Config, NAME, "{name} is interleaved, so it must be stacked");
        }
        for (option, OptionSpec { keys, .. }) in &self.options {
            ensure!(
                keys.len() <= MAX_KEYS && keys.iter().all(|key| key.len() <= MAX_KEY_BYTES),
                Config,
                NAME,
                "the keys of {option} pass the limit of {MAX_KEYS} keys of {MAX_KEY_BYTES} bytes"
            );
        }
        Ok(())
    }
}

/// The `model_type` of a multimodal model's text model.
pub(super) fn text_model_type(model_type: &str) -> Option<&'static str> {
    MULTIMODAL.iter().find(|(name, _)| *name == model_type).map(|(_, text_type)| *text_type)
}

fn built_in_json(model_type: &str) -> Result<&'static str> {
    let model_type = text_model_type(model_type).unwrap_or(model_type);
    if let Some((_, json)) = BUILT_IN.iter().find(|(name, _)| *name == model_type) {
        return Ok(json);
    }
    let known = BUILT_IN.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    Err(error!(
        Config,
        NAME,
        "the model_type {model_type:?} is not supported; use one of {known}. If its layers are like one of those, \
         describe its family in a JSON file that extends that one, and pass it with --family or ModelOptions::family. \
         If they are not, also write its block, for ModelOptions::blocks. See \"Adding a family\" in the manual"
    ))
}

/// Parses a family's JSON, and merges it over that of the built-in family that it `extends`, if any.
fn parse_with_ancestors(text: &str) -> Result<Map<String, Value>> {
    let mut family: Map<String, Value> = parse_object(NAME, text, JsonLimit::FAMILY)?;
    let Some(parent) = family.remove("extends") else { return Ok(family) };
    let mut merged = parse_with_ancestors(built_in_json(parent.as_str().unwrap_or_default())?)?;

    // What the parent requires for lack of an option no longer holds once an option reads it.
    let options = family.get("options").and_then(Value::as_object).into_iter().flat_map(Map::values);
    let keys = options.filter_map(|option| option["keys"].as_array()).flatten().filter_map(Value::as_str);
    if let Some(Value::Object(required)) = merged.get_mut("required") {
        for key in keys {
            required.remove(key);
        }
    }
    deep_merge(&mut merged, family);
    Ok(merged)
}

/// Writes `overrides` into `base`. Where both hold an object under one key, those objects are merged in turn.
pub(super) fn deep_merge(base: &mut Map<String, Value>, overrides: Map<String, Value>) {
    for (key, value) in overrides {
        match (base.get_mut(&key), value) {
            (Some(Value::Object(base)), Value::Object(overrides)) => deep_merge(base, overrides),
            (_, value) => {
                base.insert(key, value);
            }
        }
    }
}
