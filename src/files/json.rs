//! JSON files as Python and editors write them, within limits.

use std::fmt::Display;
use std::fs;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::ser::PrettyFormatter;
use serde_json::{Map, Serializer, Value};

use super::{failed, size_of_file};
use crate::error::{Result, ensure, error};

/// How large a text may be.
#[derive(Clone, Copy)]
pub struct Limit {
    pub mebibytes: u64,
}

impl Limit {
    pub const FAMILY: Self = Self { mebibytes: 1 };
    pub const CONFIG: Self = Self { mebibytes: 16 };
    /// For files that name every tensor.
    pub const LISTING: Self = Self { mebibytes: 64 };

    pub fn bytes(self) -> u64 {
        self.mebibytes << 20
    }

    /// A value of two bytes takes dozens once it is parsed. Every manifest has over 16 bytes for each.
    fn values(self) -> usize {
        (self.bytes() / 16) as usize
    }

    fn check(self, name: &impl Display, bytes: u64) -> Result<()> {
        ensure!(bytes <= self.bytes(), File, name, "it is larger than the limit of {} MiB", self.mebibytes);
        Ok(())
    }
}

pub fn read_object(path: &Path, limit: Limit) -> Result<Map<String, Value>> {
    limit.check(&path.display(), size_of_file(path)?)?;
    let bytes = fs::read(path).map_err(failed(path))?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, File, path.display(), "it is not valid {}; save it as UTF-8", encoding.name());
    parse_object(path.display(), &text, limit)
}

/// Python's `NaN` and `Infinity` become strings, so that only a setting that is used refuses them.
pub fn parse_object(name: impl Display, text: &str, limit: Limit) -> Result<Map<String, Value>> {
    limit.check(&name, text.len() as u64)?;
    let mut strict = String::with_capacity(text.len());
    let mut values = 0;
    let mut in_string = false;
    for piece in text.trim_start_matches('\u{feff}').split_inclusive('"') {
        if in_string {
            strict += piece;
            in_string = piece.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count() % 2 == 1;
            continue;
        }
        values += piece.matches([',', '[', '{']).count();
        ensure!(values <= limit.values(), File, name, "it has more than the limit of {} values", limit.values());
        strict += &piece.replace("NaN", "\"NaN\"").replace("Infinity", "\"Infinity\"").replace("-\"I", "\"-I");
        in_string = true;
    }
    serde_json::from_str(&strict).map_err(|cause| error!(File, name, "it is damaged, or no JSON object: {cause}"))
}

/// `object` as a `T`, or else the cause with the entry that does not fit.
pub fn typed<T: DeserializeOwned>(object: &Map<String, Value>) -> Result<T, String> {
    // Errors give no key, but they give a line, and here each entry has its own.
    let mut text = Vec::new();
    let mut lines = Serializer::with_formatter(&mut text, PrettyFormatter::with_indent(b""));
    object.serialize(&mut lines).expect("it is plain data");
    serde_json::from_slice(&text).map_err(|cause| {
        let message = cause.to_string();
        let text = String::from_utf8_lossy(&text);
        let message = message.rsplit_once(" at line ").map_or(&*message, |parts| parts.0);
        match text.lines().nth(cause.line().saturating_sub(1)).filter(|line| line.starts_with('"')) {
            Some(entry) => format!("at {}: {message}", entry.trim_end_matches(',')),
            None => message.to_owned(),
        }
    })
}

/// `value` with floats such as `4096.0` and `1e3` as integers, which any number's setting takes.
pub fn whole(value: &Value) -> Value {
    match (value, value.as_f64()) {
        (Value::Array(all), _) => all.iter().map(whole).collect(),
        (_, Some(number)) if number.fract() == 0.0 && number.abs() < 2f64.powi(53) => (number as i64).into(),
        _ => value.clone(),
    }
}

pub fn write_json(path: &Path, value: impl Into<Value>) -> Result<()> {
    fs::write(path, format!("{:#}\n", value.into())).map_err(failed(path))
}
