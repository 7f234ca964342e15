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
const BUILT_IN: &[(&str, &str)] =
    built_in!("gpt2", "gpt_neox", "llama", "mistral", "mixtral", "qwen2", "qwen3", "bert", "roberta");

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
    /// Whether the layers' matrices are stored as `[in, out]`, as in GPT-2's `Conv1D`.
    #[serde(default, rename = "transposed")]
    pub is_transposed: bool,
    /// The Hugging Face name for each of ottava's module paths, in which `{}` stands for the layer's index.
    pub modules: BTreeMap<String, HfName>,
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
    /// Returns the built-in family of a `model_type`: `gpt2`, `gpt_neox`, `llama`, `mistral`, `mixtral`, `qwen2`,
    /// `qwen3`, `bert` or `roberta`.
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

fn built_in_json(model_type: &str) -> Result<&'static str> {
    if let Some((_, json)) = BUILT_IN.iter().find(|(name, _)| *name == model_type) {
        return Ok(json);
    }
    let known = BUILT_IN.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    Err(error!(
        Config,
        NAME, "the model_type {model_type:?} is not supported; use one of {known}, or describe its family"
    ))
}

/// Parses a family's JSON, and merges it over that of the built-in family that it `extends`, if any.
fn parse_with_ancestors(text: &str) -> Result<Map<String, Value>> {
    let mut family: Map<String, Value> = parse_object(NAME, text, JsonLimit::FAMILY)?;
    let Some(parent) = family.remove("extends") else { return Ok(family) };
    let mut merged = parse_with_ancestors(built_in_json(parent.as_str().unwrap_or_default())?)?;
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
