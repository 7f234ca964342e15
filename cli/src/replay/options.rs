//! Reads a JSON object key by key, and refuses any key that is left over, so that a misspelt option cannot pass.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[derive(Clone)]
pub struct Options {
    /// What error messages call a key, such as "the option".
    key_noun: &'static str,
    unread: Map<String, Value>,
}

impl Options {
    pub fn new(key_noun: &'static str, object: Map<String, Value>) -> Self {
        Self { key_noun, unread: object }
    }

    /// Removes `key` and returns its value. Null counts as absent.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.unread.shift_remove(key).unwrap_or_default();
        serde_json::from_value(whole_floats_to_integers(value)).with_context(|| format!("{} {key}", self.key_noun))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.with_context(|| format!("{} {key} is missing", self.key_noun))
    }

    /// A boolean that is false if it is absent.
    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.take(key)?.unwrap_or(false))
    }

    /// The one of `choices` that the value of `key` names, in upper or lower case.
    pub fn choose<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(given_name) = self.take::<String>(key)? else { return Ok(None) };
        if let Some(&(_, choice)) = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&given_name)) {
            return Ok(Some(choice));
        }
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        bail!("{} {key} is {given_name:?}; use {}", self.key_noun, names.join(", "))
    }

    pub fn check_all_read(&self) -> Result<()> {
        if let Some(key) = self.unread.keys().next() {
            bail!("{} {key:?} is unknown here", self.key_noun);
        }
        Ok(())
    }
}

/// Python writes a computed size as `32.0`. As an integer it can be read into both integer and float types.
fn whole_floats_to_integers(value: Value) -> Value {
    if let Value::Array(elements) = value {
        return elements.into_iter().map(whole_floats_to_integers).collect();
    }
    match value.as_f64() {
        // From 2^53 on, an f64 cannot hold every integer.
        Some(number) if number.fract() == 0.0 && number.abs() < 2f64.powi(53) => (number as i64).into(),
        _ => value,
    }
}
