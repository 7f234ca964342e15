//! Gathering values that most ranks have in common, without a copy from every rank on every rank.

use std::hash::{DefaultHasher, Hasher};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Result, error};

/// A value, and the ranks that gave it.
pub(crate) struct Held<T> {
    pub value: T,
    /// They ascend, and there is at least one.
    pub ranks: Vec<usize>,
}

/// The distinct ones among the ranks' values, in the order of their first ranks. `exchange` gathers bytes.
///
/// The ranks compare hashes first, and only the first rank with each value sends it.
pub(super) fn all_gather_distinct<T: Serialize + DeserializeOwned>(
    label: &str,
    rank: usize,
    value: &T,
    exchange: impl Fn(&[u8]) -> Result<Vec<Vec<u8>>>,
) -> Result<Vec<Held<T>>> {
    let damaged = |cause| error!(Communication, label, "a message is damaged: {cause}");
    let json = serde_json::to_vec(value).map_err(damaged)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(&json);

    let mut hashes: Vec<Held<Vec<u8>>> = Vec::new();
    for (source, hash) in exchange(&hasher.finish().to_le_bytes())?.into_iter().enumerate() {
        match hashes.iter_mut().find(|held| held.value == hash) {
            Some(held) => held.ranks.push(source),
            None => hashes.push(Held { value: hash, ranks: vec![source] }),
        }
    }

    let is_first_holder = hashes.iter().any(|held| held.ranks[0] == rank);
    let messages = exchange(if is_first_holder { &json } else { &[] })?;
    let parse = |Held { ranks, .. }| {
        let value = serde_json::from_slice(&messages[ranks[0]]).map_err(damaged)?;
        Ok(Held { value, ranks })
    };
    hashes.into_iter().map(parse).collect()
}
