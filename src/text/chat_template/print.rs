//! Writes values as Python's `str`, `repr` and `json.dumps` do.

use minijinja::Value;
use minijinja::value::{Rest, ValueKind};

use super::arguments::{bind, optional};
use super::budget::check_size;
use super::value::{
    CollectionType, Dict, Result, as_dict, as_float, collection_type, expect_count, expect_str, failure, is_sequence,
    iterate, type_name,
};
use super::{collections, text};

/// Python's `str`. An undefined value gives no text.
pub fn str(value: &Value) -> Result<String> {
    match value.as_str() {
        Some(text) => Ok(text.to_owned()),
        None if value.is_undefined() => Ok(String::new()),
        None => repr(value),
    }
}

pub fn repr(value: &Value) -> Result<String> {
    let items = || Ok::<_, minijinja::Error>(iterate(value)?.iter().map(repr).collect::<Result<Vec<_>>>()?.join(", "));
    Ok(match (value.kind(), collection_type(value), as_dict(value)) {
        (ValueKind::Undefined, ..) => "Undefined".to_owned(),
        (ValueKind::None, ..) => "None".to_owned(),
        (ValueKind::Bool, ..) => if value.is_true() { "True" } else { "False" }.to_owned(),
        (ValueKind::Number, ..) if value.is_integer() => value.to_string(),
        (ValueKind::Number, ..) => float_repr(as_float(value).unwrap_or(f64::NAN)),
        (ValueKind::String, ..) => string_repr(expect_str(value)?),
        (_, Some(CollectionType::Tuple), _) if value.len() == Some(1) => format!("({},)", items()?),
        (_, Some(CollectionType::Tuple), _) => format!("({})", items()?),
        (_, Some(CollectionType::View(name)), _) => format!("{name}([{}])", items()?),
        (ValueKind::Seq | ValueKind::Iterable, None, _) => format!("[{}]", items()?),
        (_, _, Some(dict)) => {
            let entries = dict.iter().map(|(key, item)| Ok(format!("{}: {}", repr(key)?, repr(item)?)));
            format!("{{{}}}", entries.collect::<Result<Vec<_>>>()?.join(", "))
        }
        _ => return Err(failure(format!("printing {} is not supported", type_name(value)))),
    })
}

fn float_repr(float: f64) -> String {
    // Rust has the same shortest digits, and changes to an exponent at the same sizes.
    let text = format!("{float:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn string_repr(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut repr = String::from(quote);
    for character in text.chars() {
        match (character, u32::from(character)) {
            ('\\' | '\n' | '\r' | '\t', _) => repr.extend(character.escape_default()),
            _ if character == quote => repr.extend(['\\', quote]),
            _ if text::is_printable(character) => repr.push(character),
            (_, code @ ..0x100) => repr += &format!("\\x{code:02x}"),
            (_, code @ ..0x10000) => repr += &format!("\\u{code:04x}"),
            (_, code) => repr += &format!("\\U{code:08x}"),
        }
    }
    repr.push(quote);
    repr
}

/// The filter of `transformers`, which replaces Jinja's.
pub fn tojson(value: &Value, arguments: Rest<Value>) -> Result<String> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(&arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = optional(&indent, indentation)?;
    let [item_separator, key_separator] = match optional(&separators, iterate)?.as_deref() {
        Some([item, key]) => [expect_str(item)?, expect_str(key)?].map(str::to_owned),
        Some(_) => return Err(failure("the separators of tojson must be two strings")),
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned),
    };
    let mut writer = JsonWriter {
        json: String::new(),
        ensure_ascii: ensure_ascii.is_true(),
        sort_keys: sort_keys.is_true(),
        indent,
        item_separator,
        key_separator,
    };
    writer.value(value, 0)?;
    Ok(writer.json)
}

/// A string as it is, or a number as that many spaces.
pub fn indentation(width: &Value) -> Result<String> {
    if let Some(text) = width.as_str() {
        return Ok(text.to_owned());
    }
    let count = expect_count(width)?;
    check_size(count)?;
    Ok(" ".repeat(count))
}

struct JsonWriter {
    json: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        if let Some(dict) = as_dict(value) {
            self.object(dict, depth)?;
        } else if is_sequence(value) {
            let items = iterate(value)?;
            self.json.push('[');
            for (index, item) in items.iter().enumerate() {
                self.start_item(index, depth + 1)?;
                self.value(item, depth + 1)?;
            }
            self.close(']', items.len(), depth)?;
        } else if let Some(text) = value.as_str() {
            self.string(text);
        } else {
            self.json += &json_scalar(value)?;
        }
        check_size(self.json.len())
    }

    fn object(&mut self, dict: &Dict, depth: usize) -> Result<()> {
        let mut keys: Vec<_> = dict.keys().cloned().collect();
        if self.sort_keys {
            keys = collections::sorted(keys, |key| Ok(key.clone()), false)?;
        }
        self.json.push('{');
        for (index, key) in keys.iter().enumerate() {
            self.start_item(index, depth + 1)?;
            match key.as_str() {
                Some(text) => self.string(text),
                None => self.string(&json_scalar(key)?),
            }
            self.json += &self.key_separator;
            self.value(dict.get(key).unwrap_or(&Value::UNDEFINED), depth + 1)?;
        }
        self.close('}', keys.len(), depth)
    }

    fn start_item(&mut self, index: usize, depth: usize) -> Result<()> {
        if index > 0 {
            self.json += &self.item_separator;
        }
        self.break_line(depth)
    }

    fn close(&mut self, bracket: char, item_count: usize, depth: usize) -> Result<()> {
        if item_count > 0 {
            self.break_line(depth)?;
        }
        self.json.push(bracket);
        Ok(())
    }

    fn break_line(&mut self, depth: usize) -> Result<()> {
        if let Some(indent) = &self.indent {
            check_size(self.json.len() + indent.len() * depth)?;
            self.json.push('\n');
            self.json += &indent.repeat(depth);
        }
        Ok(())
    }

    fn string(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    self.json += &format!("\\u{unit:04x}");
                }
            } else {
                self.json.push(character);
            }
        }
    }
}

fn json_scalar(value: &Value) -> Result<String> {
    match value.kind() {
        ValueKind::None => Ok("null".to_owned()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number => Ok(repr(value)?.replace("nan", "NaN").replace("inf", "Infinity")),
        _ => Err(failure(format!("{} cannot be written as JSON", type_name(value)))),
    }
}
