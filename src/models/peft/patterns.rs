//! PEFT's ways of matching the names of modules.

use std::fmt;

use regex_lite::{Regex, RegexBuilder};
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;

use super::config::CONFIG_FILE;
use crate::error::{Result, ensure, error};

/// The limit on the entries of `rank_pattern` and of `alpha_pattern`. PEFT writes at most one for each module.
const MAX_OVERRIDES: usize = 4096;
/// The limit on the memory of one compiled regular expression.
const MAX_REGEX_BYTES: usize = 1 << 16;

/// Whether `pattern` is a module's whole `name`, or its last dot-separated parts.
pub(super) fn ends_with_parts(name: &str, pattern: &str) -> bool {
    name.strip_suffix(pattern).is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
}

/// Compiles a regular expression that must match a whole name.
fn compile(pattern: &str) -> Result<Regex, regex_lite::Error> {
    RegexBuilder::new(&format!("^(?:{pattern})$")).size_limit(MAX_REGEX_BYTES).build()
}

/// The modules that a setting such as `target_modules` names.
pub(super) enum ModuleSet {
    /// Those whose names [end with](ends_with_parts) one of these.
    Endings(Vec<String>),
    Expression(Regex),
    /// A setting that ottava cannot evaluate, such as `all-linear` or an expression with a lookahead.
    Unknown,
}

impl ModuleSet {
    pub fn parse(setting: &Value) -> Self {
        let is_all_linear = |name: &Value| name.as_str().is_some_and(|name| name.eq_ignore_ascii_case("all-linear"));
        match setting {
            Value::Array(names) if names.iter().any(is_all_linear) => Self::Unknown,
            Value::Null => Self::Endings(Vec::new()),
            Value::Array(endings) => {
                Self::Endings(endings.iter().filter_map(Value::as_str).map(str::to_owned).collect())
            }
            Value::String(pattern) if !is_all_linear(setting) => {
                compile(pattern).map_or(Self::Unknown, Self::Expression)
            }
            _ => Self::Unknown,
        }
    }

    /// `None` if that is not known.
    pub fn contains(&self, name: &str) -> Option<bool> {
        match self {
            Self::Endings(endings) => Some(endings.iter().any(|ending| ends_with_parts(name, ending))),
            Self::Expression(regex) => Some(regex.is_match(name)),
            Self::Unknown => None,
        }
    }
}

/// The entries of `rank_pattern` or `alpha_pattern`. Each key is a regular expression for the end of a module's name.
pub(super) struct Overrides(Vec<Override>);

struct Override {
    regex: Regex,
    value: Value,
}

impl Overrides {
    /// Compiles the `patterns` of the config's `key`, whose values are in `object`.
    pub fn parse(key: &str, patterns: Option<OrderedKeys>, object: &Value) -> Result<Self> {
        let OrderedKeys(patterns) = patterns.unwrap_or_default();
        let count = patterns.len();
        ensure!(count <= MAX_OVERRIDES, Config, CONFIG_FILE, "{key} has {count} entries; the limit is {MAX_OVERRIDES}");

        let mut overrides = Vec::new();
        for pattern in patterns {
            let regex = compile(&format!(r"(?:.*\.)?(?:{pattern})")).map_err(|cause| {
                error!(Config, CONFIG_FILE, "the regular expression {pattern:?} in {key} is not supported: {cause}")
            })?;
            overrides.push(Override { regex, value: object[&pattern].clone() });
        }
        Ok(Self(overrides))
    }

    /// The value of the first entry that matches the module `name`.
    pub fn find(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|entry| entry.regex.is_match(name)).map(|entry| &entry.value)
    }
}

/// The keys of a JSON object in the file's order, which a `serde_json::Map` does not keep.
#[derive(Default)]
pub(super) struct OrderedKeys(Vec<String>);

impl<'de> Deserialize<'de> for OrderedKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for OrderedKeys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, IgnoredAny)) = entries.next_entry()? {
            self.0.push(key);
        }
        Ok(self)
    }
}
