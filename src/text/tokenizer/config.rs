//! The JSON files beside `tokenizer.json`, any of which a model may lack.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Result, error};
use crate::files::JsonLimit;
use crate::files::json::read_object;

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
        Ok(Self { path: path.to_owned(), entries: read_object(path, JsonLimit::LISTING)? })
    }

    /// In the order of the file.
    pub fn entries(&self) -> &Map<String, Value> {
        &self.entries
    }

    /// Returns `None` for a key that is missing or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.entries.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value).map_err(|cause| error!(File, self.path.display(), "{key}: {cause}"))
    }

    pub fn is_true(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// Whether `key` holds anything but null or false.
    pub fn is_set(&self, key: &str) -> bool {
        !matches!(self.entries.get(key), None | Some(Value::Null | Value::Bool(false)))
    }
}
