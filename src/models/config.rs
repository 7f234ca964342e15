//! Converting a Hugging Face `config.json` to an [`Architecture`] and back, as its family describes.
//!
//! An *option* here is a field of `Architecture`, and a *key* is where a config holds it.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::family::{self, FamilySpec, OptionSpec, deep_merge, text_model_type};
use super::quantized::QUANTIZATION_KEYS;
use super::{Architecture, Family};
use crate::error::{Result, ensure, error};
use crate::files::JsonLimit;
use crate::files::json::{parse_object, whole_floats_to_integers};

pub(super) const CONFIG_FILE: &str = "config.json";

impl Family {
    /// Converts the text of a `config.json` to an architecture. A setting that ottava does not implement is an error,
    /// and [keys that the family does not read](Self::unread_keys) get a warning.
    pub fn read_config(&self, text: &str) -> Result<Architecture> {
        let config = parse_config(text)?;
        let architecture = self.architecture_from_config(&config)?;
        self.warn_of_unread_keys(&config);
        Ok(architecture)
    }

    /// Returns the text of a `config.json` for `architecture`. It fails if this family's config cannot express all of
    /// it.
    pub fn write_config(&self, architecture: &Architecture) -> Result<String> {
        let config = self.config_from_architecture(architecture, Map::new())?;
        Ok(format!("{:#}\n", Value::from(config)))
    }

    pub(super) fn architecture_from_config(&self, config: &Map<String, Value>) -> Result<Architecture> {
        self.check_supported(config)?;
        self.check_nested_keys(config)?;

        let mut fields = Map::new();
        for (option, spec) in &self.spec().options {
            let value = match find_option(config, spec)? {
                Some((key, value)) => convert_option(option, key, &value)?,
                None if spec.is_mandatory => {
                    return Err(error!(Config, CONFIG_FILE, "it needs one of the keys {:?}", spec.keys));
                }
                None => None,
            };
            if let Some(value) = value.or_else(|| spec.default.as_ref().map(whole_floats_to_integers)) {
                fields.insert(option.clone(), value);
            }
        }
        serde_json::from_value(fields.into())
            .map_err(|cause| error!(Config, family::NAME, "a default does not fit: {cause}"))
    }

    /// Writes `architecture` into `config`, and keeps the keys there that no option reads.
    ///
    /// Each option is written only under its first key, which both old and current versions of `transformers` read.
    pub(super) fn config_from_architecture(
        &self,
        architecture: &Architecture,
        mut config: Map<String, Value>,
    ) -> Result<Map<String, Value>> {
        let spec = self.spec();
        config.retain(|top_level_key, _| !self.option_keys().any(|key| key.split('.').next() == Some(top_level_key)));
        config.insert("model_type".to_owned(), json!(spec.model_type));
        config.insert("architectures".to_owned(), json!(spec.classes[..1]));

        let fields = architecture_fields(architecture);
        let default_fields = architecture_fields(&Architecture::default());
        for (option, option_spec) in &spec.options {
            let Some(key) = option_spec.keys.first() else { continue };
            let default = option_spec.default.as_ref().unwrap_or(&default_fields[option]);
            let is_default = is_same_value(&fields[option], &canonical_value(option, default));
            // The family's own spelling of a default, such as an activation's name, is the one that other tools expect.
            let value = if is_default && default.is_string() { default } else { &fields[option] };
            // A default is left out if it is null, or if it would create a nested object such as `rope_scaling`.
            if is_default && !option_spec.is_mandatory && (value.is_null() || key.contains('.')) {
                continue;
            }
            let nested =
                key.rsplit('.').fold(option_spec.negate_if_needed(value), |inner, name| json!({ name: inner }));
            deep_merge(&mut config, nested.as_object().cloned().unwrap_or_default());
        }

        // Reading the config back finds the options that this family has no key for.
        let read_back = architecture_fields(&self.architecture_from_config(&config)?);
        for (option, value) in &fields {
            ensure!(
                read_back[option] == *value,
                Config,
                family::NAME,
                "{} cannot have {option} = {value}",
                spec.model_type
            );
        }
        Ok(config)
    }

    /// Checks the config's model type, its classes, and the keys for which only one value is implemented.
    fn check_supported(&self, config: &Map<String, Value>) -> Result<()> {
        let FamilySpec { model_type, classes, required, .. } = self.spec();
        let found = config.get("model_type").unwrap_or(&Value::Null);
        ensure!(found == model_type, Config, CONFIG_FILE, "the model_type is {found}, but the family is {model_type}");

        for class in config.get("architectures").and_then(Value::as_array).into_iter().flatten() {
            let is_known = classes.iter().any(|known| class == known);
            ensure!(is_known, Config, CONFIG_FILE, "the architecture {class} is not supported; use one of {classes:?}");
        }

        for (key, expected) in required {
            let Some(found) = get_nested(config, key) else { continue };
            let is_supported = found.is_null() || is_same_value(found, expected);
            ensure!(is_supported, Config, CONFIG_FILE, "{key} = {found} is not supported; only {expected} is");
        }
        Ok(())
    }

    /// Refuses unknown keys inside the objects that options read, such as `rope_scaling`. Ignoring one of those would
    /// silently change what the model computes.
    fn check_nested_keys(&self, config: &Map<String, Value>) -> Result<()> {
        let parents: BTreeSet<_> =
            self.option_keys().flat_map(|key| key.match_indices('.').map(|(end, _)| &key[..end])).collect();
        for &parent in &parents {
            let object = match get_nested(config, parent) {
                None | Some(Value::Null) => continue,
                Some(Value::Object(object)) => object,
                Some(other) => return Err(error!(Config, CONFIG_FILE, "{parent} = {other} is no object")),
            };
            for (name, value) in object {
                let key = format!("{parent}.{name}");
                let is_known = self.option_keys().any(|known| known == key)
                    || parents.contains(key.as_str())
                    || self.spec().required.contains_key(&key)
                    || self.spec().ignored_keys.contains(&key);
                ensure!(
                    is_known || value.is_null(),
                    Config,
                    CONFIG_FILE,
                    "{key} in {} is not supported",
                    json!(object)
                );
            }
        }
        Ok(())
    }

    /// The keys of all options.
    pub(super) fn option_keys(&self) -> impl Iterator<Item = &str> {
        self.spec().options.values().flat_map(|option| &option.keys).map(String::as_str)
    }
}

pub(super) fn parse_config(text: &str) -> Result<Map<String, Value>> {
    text_config(parse_object(CONFIG_FILE, text, JsonLimit::CONFIG)?)
}

/// The config of a multimodal model's text model. Any other config is returned as it is.
pub(super) fn text_config(mut config: Map<String, Value>) -> Result<Map<String, Value>> {
    let Some(text_type) = config.get("model_type").and_then(Value::as_str).and_then(text_model_type) else {
        return Ok(config);
    };
    let Some(Value::Object(mut text_config)) = config.remove("text_config") else {
        return Err(error!(Config, CONFIG_FILE, "it describes a multimodal model, but has no text_config"));
    };
    text_config.insert("model_type".to_owned(), json!(text_type));
    // These keys of the whole model hold for its text model too.
    for key in QUANTIZATION_KEYS.into_iter().chain(["eos_token_id", "tie_word_embeddings"]) {
        if let Some(value) = config.remove(key).filter(|value| !value.is_null()) {
            text_config.insert(key.to_owned(), value);
        }
    }
    Ok(text_config)
}

impl OptionSpec {
    /// The option's value for a config's `value`.
    fn read(&self, value: &Value) -> Value {
        match value.as_str().and_then(|word| self.aliases.get(word)) {
            Some(word) => json!(word),
            None => self.negate_if_needed(value),
        }
    }

    fn negate_if_needed(&self, value: &Value) -> Value {
        match value {
            Value::Bool(flag) if self.is_negated => json!(!flag),
            // Python treats a flag that is `None` as false.
            Value::Null if self.is_negated => json!(true),
            _ => value.clone(),
        }
    }
}

/// `value` as [`architecture_fields`] spells it for `option`.
fn canonical_value(option: &str, value: &Value) -> Value {
    match serde_json::from_value(json!({ option: value })) {
        Ok(architecture) => architecture_fields(&architecture)[option].clone(),
        Err(_) => value.clone(),
    }
}

pub(super) fn model_type_of(config: &Map<String, Value>) -> Result<&str> {
    config.get("model_type").and_then(Value::as_str).ok_or_else(|| error!(Config, CONFIG_FILE, "it has no model_type"))
}

/// The fields of `architecture` by name, as JSON.
pub(super) fn architecture_fields(architecture: &Architecture) -> Map<String, Value> {
    json!(architecture).as_object().cloned().unwrap_or_default()
}

/// Looks up a `key` whose dots stand for nesting.
fn get_nested<'a>(config: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    match key.split_once('.') {
        Some((parent, nested_key)) => get_nested(config.get(parent)?.as_object()?, nested_key),
        None => config.get(key),
    }
}

/// Equality under which 1 and 1.0 are the same.
fn is_same_value(a: &Value, b: &Value) -> bool {
    a == b || a.as_f64().is_some_and(|number| Some(number) == b.as_f64())
}

/// The first of an option's keys that `config` has, with the option's value. A null counts only if there is no other.
///
/// It fails if two of the keys disagree.
fn find_option<'a>(config: &Map<String, Value>, spec: &'a OptionSpec) -> Result<Option<(&'a str, Value)>> {
    let entries: Vec<_> = spec.keys.iter().filter_map(|key| Some((key.as_str(), get_nested(config, key)?))).collect();
    let first_not_null = entries.iter().find(|(_, value)| !value.is_null());
    let Some(&(key, value)) = first_not_null.or(entries.first()) else { return Ok(None) };

    for (other_key, other_value) in entries {
        ensure!(
            other_value.is_null() || is_same_value(&spec.read(other_value), &spec.read(value)),
            Config,
            CONFIG_FILE,
            "{key} is {value}, but {other_key} is {other_value}; keep one of them"
        );
    }
    Ok(Some((key, spec.read(value))))
}

/// Converts the `value` at the config's `key` to a value of `option`. `None` leaves the option at its default.
///
/// Each option is parsed on its own, so that an error can name the key that caused it.
fn convert_option(option: &str, key: &str, value: &Value) -> Result<Option<Value>> {
    let parse = |value: &Value| serde_json::from_value::<Architecture>(json!({ option: value }));
    let value = whole_floats_to_integers(value);
    match parse(&value) {
        Ok(architecture) => {
            architecture.check_sizes(&format!("{key} in {CONFIG_FILE}"))?;
            Ok(Some(value))
        }
        Err(_) if value.is_null() => {
            // Python treats a flag that is `None` as false.
            let is_flag = parse(&json!(false)).is_ok();
            Ok(is_flag.then_some(json!(false)))
        }
        Err(cause) => Err(error!(Config, CONFIG_FILE, "{key} = {value} is not supported: {cause}")),
    }
}
