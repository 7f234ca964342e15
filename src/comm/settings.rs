//! Checking that all ranks were given the same settings.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::gather::{Held, all_gather_distinct};
use crate::error::{Result, ensure};

const NAME: &str = "settings";

/// Named values that all ranks must have in common, such as a seed, a learning rate or the training data.
///
/// Collectives compare only shapes and types, so ranks that differ in such values would train on together.
///
/// ```
/// use ottava::comm::Settings;
/// use ottava::prelude::*;
///
/// let error = Mesh::run(&Device::cpu()?, &[("data", 2)], |mesh| {
///     mesh.check_settings(&Settings::default().with("seed", mesh.rank()).with_contents("text", b"Call me Ishmael"))
/// });
/// assert!(error.unwrap_err().to_string().ends_with("seed is 0 on rank 0, but 1 on rank 1"));
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Settings {
    values: BTreeMap<String, String>,
}

impl Settings {
    /// Adds a value, which is compared as it prints. It replaces an earlier one of that name.
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.values.insert(name.to_owned(), value.to_string());
        self
    }

    /// Adds data, such as a file's, which is compared by its size and checksum.
    pub fn with_contents(self, name: &str, bytes: &[u8]) -> Self {
        self.with(name, format_args!("{} bytes with the checksum {:08x}", bytes.len(), crc32fast::hash(bytes)))
    }

    /// Each name with its value, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Fails on every rank, naming each setting that differs. `exchange` gathers a labelled message from all ranks.
    pub(super) fn check(&self, rank: usize, exchange: impl Fn(&str, &[u8]) -> Result<Vec<Vec<u8>>>) -> Result<()> {
        let variants = all_gather_distinct(NAME, rank, &self.values, |message| exchange(NAME, message))?;
        let names: BTreeSet<_> = variants.iter().flat_map(|variant| variant.value.keys()).collect();
        let differences: Vec<_> = names.into_iter().filter_map(|name| describe_difference(name, &variants)).collect();
        ensure!(differences.is_empty(), Config, NAME, "the ranks disagree: {}", differences.join("; "));
        Ok(())
    }
}

/// Compares rank 0's value of `name` with that of the first rank that has another, if there is one.
fn describe_difference(name: &str, variants: &[Held<BTreeMap<String, String>>]) -> Option<String> {
    let first = variants.first()?;
    let other = variants.iter().find(|variant| variant.value.get(name) != first.value.get(name))?;
    let describe = |variant: &Held<BTreeMap<String, String>>| {
        let value = variant.value.get(name).map_or("not given", String::as_str);
        format!("{value} on rank {}", variant.ranks[0])
    };
    Some(format!("{name} is {}, but {}", describe(first), describe(other)))
}
