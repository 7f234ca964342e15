//! Reads JSON files as Python and text editors write them, and refuses those that are too large to parse safely.

use std::fmt::Display;
use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::JsonLimit;
use super::json_text::{NonFinite, replace_non_finite_numbers};
use super::{file_error, regular_file_size, text};
use crate::error::{Result, error};

/// Reads the JSON object in a file.
pub fn read_object(path: &Path, limit: JsonLimit) -> Result<Map<String, Value>> {
    parse_object(path.display(), &read_text(path, limit)?, limit)
}

/// Reads the text of a JSON file that belongs to a model or a checkpoint, and so is no pipe.
pub fn read_text(path: &Path, limit: JsonLimit) -> Result<String> {
    regular_file_size(path)?;
    text::read_text(path, limit.mebibytes())
}

/// Parses a JSON object into a map or a struct. Errors call the text `name`.
///
/// Python's `NaN` and `Infinity` become strings, so they are errors only in a setting that is used.
pub fn parse_object<T: DeserializeOwned>(name: impl Display, text: &str, limit: JsonLimit) -> Result<T> {
    limit.check_size(&name, text.len() as u64)?;
    limit.check_value_count(&name, text)?;
    let standard_json = replace_non_finite_numbers(text.trim_start_matches('\u{feff}'), NonFinite::Quoted);
    serde_json::from_str(&standard_json)
        .map_err(|cause| error!(File, name, "it is damaged, or no JSON object: {cause}"))
}

/// Deserialises `object`. The error starts with the path of the entry that does not fit, such as `options.heads.keys`.
pub fn deserialize_object<T: DeserializeOwned>(object: &Map<String, Value>) -> Result<T, String> {
    serde_path_to_error::deserialize(object).map_err(|cause| cause.to_string())
}

/// Turns floats such as `4096.0` and `1e3` into integers, which both integer and float settings accept.
pub fn whole_floats_to_integers(value: &Value) -> Value {
    if let Value::Array(elements) = value {
        return elements.iter().map(whole_floats_to_integers).collect();
    }
    match value.as_f64() {
        // From 2^53 on, an f64 cannot hold every integer.
        Some(number) if number.fract() == 0.0 && number.abs() < 2f64.powi(53) => (number as i64).into(),
        _ => value.clone(),
    }
}

/// Writes `value` with indentation and a final line feed.
pub fn write_json(path: &Path, value: impl Into<Value>) -> Result<()> {
    fs::write(path, format!("{:#}\n", value.into())).map_err(file_error(path))
}
