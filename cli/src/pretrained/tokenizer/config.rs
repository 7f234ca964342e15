//! The JSON files beside `tokenizer.json`, any of which a model may lack.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ottava::JsonLimit;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::text_file::read_json_text;

/// A JSON object whose errors name the file and the key.
#[derive(Default)]
pub struct ConfigFile {
    path: PathBuf,
    entries: Map<String, Value>,
}

impl ConfigFile {
    /// A file that does not exist has no entries.
    pub fn read(path: &Path) -> Result<Self> {
        if !path.exists() {
            return Ok(Self::default());
        }
        let text = without_non_finite_numbers(&read_json_text(path, JsonLimit::LISTING)?);
        let entries = serde_json::from_str(&text)
            .with_context(|| format!("{}: it is damaged, or no JSON object", path.display()))?;
        Ok(Self { path: path.to_owned(), entries })
    }

    /// In the order of the file.
    pub fn entries(&self) -> &Map<String, Value> {
        &self.entries
    }

    /// Returns `None` for a key that is missing or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.entries.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value).with_context(|| format!("{}: {key}", self.path.display()))
    }

    pub fn is_true(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// Whether `key` holds anything but null or false.
    pub fn is_set(&self, key: &str) -> bool {
        !matches!(self.entries.get(key), None | Some(Value::Null | Value::Bool(false)))
    }
}

/// Turns Python's `NaN` and `Infinity`, which stand for no limit in keys such as `model_max_length`, into null.
fn without_non_finite_numbers(json: &str) -> String {
    let mut standard = String::with_capacity(json.len());
    let mut is_in_string = false;
    for part in json.split_inclusive('"') {
        if is_in_string {
            standard += part;
            let backslashes = part.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
            is_in_string = backslashes % 2 == 1;
        } else {
            standard += &part.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
            is_in_string = true;
        }
    }
    standard
}
