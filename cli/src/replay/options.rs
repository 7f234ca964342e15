//! A JSON object whose every key must be used.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[derive(Clone)]
pub struct Options {
    /// What errors call a key.
    kind: &'static str,
    unused: Map<String, Value>,
}

impl Options {
    pub fn new(kind: &'static str, unused: Map<String, Value>) -> Self {
        Self { kind, unused }
    }

    /// The value of `key`. Null counts as absent.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.unused.shift_remove(key).unwrap_or_default();
        serde_json::from_value(whole(value)).with_context(|| format!("{} {key}", self.kind))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.with_context(|| format!("{} {key} is missing", self.kind))
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.take(key)?.unwrap_or(false))
    }

    /// The choice that `key` names, in any letter case.
    pub fn choose<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(name) = self.take::<String>(key)? else { return Ok(None) };
        match choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(&name)) {
            Some(choice) => Ok(Some(choice.1)),
            None => bail!(
                "{} {key} is {name:?}; use {}",
                self.kind,
                choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(", ")
            ),
        }
    }

    pub fn finish(self) -> Result<()> {
        match self.unused.keys().next() {
            Some(key) => bail!("{} {key:?} is unknown here", self.kind),
            None => Ok(()),
        }
    }
}

/// Python writes a computed size as `32.0`. An integer serves for every kind of number.
fn whole(value: Value) -> Value {
    match (value.as_f64(), value) {
        (_, Value::Array(all)) => all.into_iter().map(whole).collect(),
        (Some(number), _) if number.fract() == 0.0 && number.abs() < 2f64.powi(53) => (number as i64).into(),
        (_, other) => other,
    }
}
