//! A family of Hugging Face models as data, and its config in both directions.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Architecture;
use super::names::Theirs;
use crate::error::{Result, ensure, error};
use crate::files::json::{Limit, parse_object, typed, whole};

const NAME: &str = "Family";
const CONFIG: &str = "config.json";
const MAX_KEYS: usize = 64;
/// Each dot of a key nests an exported config one deeper.
const MAX_KEY_BYTES: usize = 200;

macro_rules! built_in {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("families/", $name, ".json")))),+] };
}
const BUILT_IN: &[(&str, &str)] =
    built_in!("gpt2", "gpt_neox", "llama", "mistral", "mixtral", "qwen2", "qwen3", "bert", "roberta");

/// Maps one `model_type`'s config to an [`Architecture`], and its tensors' names to ours. Both maps also work backwards.
#[derive(Clone, Debug)]
pub struct Family(pub(super) Box<Description>);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Description {
    model_type: String,
    /// The first is the one that exports name.
    classes: Vec<String>,
    options: BTreeMap<String, Setting>,
    #[serde(default)]
    required: Map<String, Value>,
    #[serde(default)]
    pub prefix: String,
    #[serde(default)]
    pub transposed: bool,
    pub modules: BTreeMap<String, Theirs>,
    #[serde(default)]
    pub renamed: BTreeMap<String, String>,
    #[serde(default)]
    pub ignored: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Setting {
    /// Its spellings, with dots for nesting. The first is written.
    #[serde(default)]
    keys: Vec<String>,
    default: Option<Value>,
}

fn at<'a>(config: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    match key.split_once('.') {
        Some((outer, inner)) => at(config.get(outer)?.as_object()?, inner),
        None => config.get(key),
    }
}

/// 1 and 1.0 are the same setting.
fn same(a: &Value, b: &Value) -> bool {
    a == b || a.as_f64().is_some_and(|number| Some(number) == b.as_f64())
}

fn merge(base: &mut Map<String, Value>, changes: Map<String, Value>) {
    for (key, new) in changes {
        match (base.get_mut(&key), new) {
            (Some(Value::Object(old)), Value::Object(new)) => merge(old, new),
            (_, new) => drop(base.insert(key, new)),
        }
    }
}

pub(super) fn model_type_of(config: &Map<String, Value>) -> Result<&str> {
    config.get("model_type").and_then(Value::as_str).ok_or_else(|| error!(Config, CONFIG, "it has no model_type"))
}

fn built_in_text(model_type: &str) -> Result<&'static str> {
    BUILT_IN.iter().find(|each| each.0 == model_type).map(|each| each.1).ok_or_else(|| {
        let known = BUILT_IN.iter().map(|each| each.0).collect::<Vec<_>>().join(", ");
        error!(
            Config,
            NAME, "the model_type {model_type:?} is not supported; use one of {known}, or describe its family"
        )
    })
}

fn with_ancestors(text: &str) -> Result<Map<String, Value>> {
    let mut own = parse_object(NAME, text, Limit::FAMILY)?;
    let Some(parent) = own.remove("extends") else { return Ok(own) };
    let mut base = with_ancestors(built_in_text(parent.as_str().unwrap_or_default())?)?;
    merge(&mut base, own);
    Ok(base)
}

fn fields(architecture: &Architecture) -> Map<String, Value> {
    json!(architecture).as_object().cloned().unwrap_or_default()
}

/// What `option` becomes if the config's `key` has `value`, unless that leaves it to its default.
fn read_option(option: &str, key: &str, value: &Value) -> Result<Option<Value>> {
    let alone = |value: &Value| serde_json::from_value::<Architecture>(json!({ option: value }));
    let value = whole(value);
    match alone(&value) {
        Ok(architecture) => architecture.check_sizes(&format!("{key} in {CONFIG}")).map(|()| Some(value)),
        // To Python, a flag that is `None` is off.
        Err(_) if value.is_null() => Ok(Some(json!(false)).filter(|off| alone(off).is_ok())),
        Err(cause) => Err(error!(Config, CONFIG, "{key} = {value} is not supported: {cause}")),
    }
}

impl Family {
    /// One of `gpt2`, `gpt_neox`, `llama`, `mistral`, `mixtral`, `qwen2`, `qwen3`, `bert` and `roberta`.
    pub fn built_in(model_type: &str) -> Result<Self> {
        Self::from_json(built_in_text(model_type)?)
    }

    /// The built-in family that the text of a `config.json` names.
    pub fn of_config(text: &str) -> Result<Self> {
        Self::built_in(model_type_of(&parse_object(CONFIG, text, Limit::CONFIG)?)?)
    }

    /// A family of your own, in the format that the manual's page on models gives.
    pub fn from_json(text: &str) -> Result<Self> {
        let description = typed(&with_ancestors(text)?);
        let family = Self(description.map_err(|cause| error!(Config, NAME, "{cause}"))?);
        ensure!(!family.0.classes.is_empty(), Config, NAME, "classes is empty; name the class that exports are for");
        let known = fields(&Architecture::default());
        let unknown = family.0.options.keys().find(|option| !known.contains_key(*option));
        ensure!(
            unknown.is_none(),
            Config,
            NAME,
            "no option is called {}; use the fields of Architecture",
            json!(unknown)
        );
        for (option, Setting { keys, .. }) in &family.0.options {
            ensure!(
                keys.len() <= MAX_KEYS && keys.iter().all(|key| key.len() <= MAX_KEY_BYTES),
                Config,
                NAME,
                "the keys of {option} pass the limit of {MAX_KEYS} keys of {MAX_KEY_BYTES} bytes"
            );
        }
        Ok(family)
    }

    /// Its name in `config.json`.
    pub fn model_type(&self) -> &str {
        &self.0.model_type
    }

    /// What the text of a `config.json` describes. A setting that we cannot follow is an error.
    pub fn read_config(&self, text: &str) -> Result<Architecture> {
        self.architecture(&parse_object(CONFIG, text, Limit::CONFIG)?)
    }

    /// The text of a `config.json` for `architecture`. It fails if this family cannot say all of it.
    pub fn write_config(&self, architecture: &Architecture) -> Result<String> {
        Ok(format!("{:#}\n", Value::from(self.config(architecture, Map::new())?)))
    }

    pub(super) fn architecture(&self, config: &Map<String, Value>) -> Result<Architecture> {
        self.check_supported(config)?;
        let mut options = Map::new();
        for (option, Setting { keys, default }) in &self.0.options {
            let mut given: Vec<_> = keys.iter().filter_map(|key| Some((key.as_str(), at(config, key)?))).collect();
            given.sort_by_key(|entry| entry.1.is_null());
            let default = default.as_ref().map(whole);
            let Some(&(key, value)) = given.first() else {
                options.extend(default.map(|value| (option.clone(), value)));
                continue;
            };
            if let Some((other, differing)) = given.iter().find(|other| !other.1.is_null() && !same(other.1, value)) {
                return Err(error!(Config, CONFIG, "{key} is {value}, but {other} is {differing}; keep one of them"));
            }
            options.extend(read_option(option, key, value)?.or(default).map(|value| (option.clone(), value)));
        }
        serde_json::from_value(options.into()).map_err(|cause| error!(Config, NAME, "a default does not fit: {cause}"))
    }

    fn check_supported(&self, config: &Map<String, Value>) -> Result<()> {
        let Description { model_type, classes, required, .. } = &*self.0;
        let named = config.get("model_type").unwrap_or(&Value::Null);
        ensure!(named == model_type, Config, CONFIG, "the model_type is {named}, but the family is {model_type}");
        for class in config.get("architectures").and_then(Value::as_array).into_iter().flatten() {
            let is_known = classes.iter().any(|known| class == known);
            ensure!(is_known, Config, CONFIG, "the architecture {class} is not supported; use one of {classes:?}");
        }
        for (key, needed) in required {
            let found = at(config, key).filter(|found| !found.is_null()).unwrap_or(needed);
            ensure!(same(found, needed), Config, CONFIG, "{key} = {found} is not supported; only {needed} is");
        }
        // A nested setting that no option reads would change the maths unseen.
        for outer in self.keys().filter_map(|key| key.split_once('.')).map(|parts| parts.0) {
            let Some(nested) = config.get(outer).filter(|nested| !nested.is_null()) else { continue };
            let nested = nested.as_object().ok_or_else(|| error!(Config, CONFIG, "{outer} = {nested} is no object"))?;
            let is_known = |key: &String| self.keys().any(|known| known == key) || required.contains_key(key);
            let unknown = nested
                .iter()
                .filter(|entry| !entry.1.is_null())
                .map(|entry| format!("{outer}.{}", entry.0))
                .find(|key| !is_known(key));
            ensure!(
                unknown.is_none(),
                Config,
                CONFIG,
                "{} in {} is not supported",
                unknown.unwrap_or_default(),
                json!(nested)
            );
        }
        Ok(())
    }

    fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.options.values().flat_map(|setting| &setting.keys).map(String::as_str)
    }

    /// `config` with every spelling of the options replaced by the first, which old and current readers both know.
    pub(super) fn config(
        &self,
        architecture: &Architecture,
        mut config: Map<String, Value>,
    ) -> Result<Map<String, Value>> {
        config.retain(|held, _| !self.keys().any(|key| key.split('.').next() == Some(held)));
        config.insert("model_type".to_owned(), json!(self.0.model_type));
        config.insert("architectures".to_owned(), json!(self.0.classes[..1]));
        let values = fields(architecture);
        let plain = fields(&Architecture::default());
        for (option, Setting { keys, default }) in &self.0.options {
            let (Some(key), value) = (keys.first(), &values[option]) else { continue };
            let is_default = same(value, default.as_ref().unwrap_or(&plain[option]));
            if !(is_default && (value.is_null() || key.contains('.'))) {
                let nested = key.rsplit('.').fold(value.clone(), |inner, outer| json!({ outer: inner }));
                merge(&mut config, nested.as_object().cloned().unwrap_or_default());
            }
        }
        let again = fields(&self.architecture(&config)?);
        match values.iter().find(|(option, value)| again[*option] != **value) {
            Some((option, value)) => Err(error!(Config, NAME, "{} cannot have {option} = {value}", self.0.model_type)),
            None => Ok(config),
        }
    }
}
