//! Our parameters' paths as a family's names.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Family;
use crate::error::{Result, error};
use crate::modules::Linear;
use crate::train::Placement;

pub const HEAD: &str = "head";
/// How the path of a router ends.
pub const ROUTER: &str = ".router";

/// What a family calls one of our modules, with `{}` for the layer's number and `{expert}` for an expert's.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a module takes a name, or an object with a name for each segment")]
pub enum Theirs {
    Whole(String),
    Segments(BTreeMap<String, String>),
}

/// One of their modules: all of one of ours, or a segment of it.
pub struct Piece {
    pub segment: Option<String>,
    /// Without the family's prefix.
    pub name: String,
}

/// A parameter's module, and `weight` or `bias`.
pub fn split_path(path: &str) -> (&str, &str) {
    path.rsplit_once(['.', '_']).unwrap_or((path, ""))
}

impl Family {
    /// Their modules that make up ours at `path`, in the order of `segments`.
    pub(super) fn pieces<'a>(&self, path: &str, segments: impl Iterator<Item = &'a str>) -> Result<Vec<Piece>> {
        let layer = path.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
        let (number, key) =
            layer.map_or_else(|| ("", path.to_owned()), |(number, rest)| (number, format!("layers.{{}}.{rest}")));
        let piece = |segment: Option<&str>, name: &String| Piece {
            segment: segment.map(str::to_owned),
            name: name.replace("{}", number),
        };
        let pieces = match self.0.modules.get(&key) {
            Some(Theirs::Whole(name)) => Some(vec![piece(None, name)]),
            Some(Theirs::Segments(names)) => {
                segments.map(|segment| Some(piece(Some(segment), names.get(segment)?))).collect()
            }
            None => None,
        };
        pieces.filter(|pieces| !pieces.is_empty()).ok_or_else(|| {
            error!(Config, "Family", "{} has no name for {key}, or not for each of its segments", self.model_type())
        })
    }

    /// Those for the parameter at `path`, and its kind without an expert's number.
    pub(super) fn pieces_of_parameter<'a>(
        &self,
        path: &'a str,
        placement: &Placement,
    ) -> Result<(Vec<Piece>, &'a str)> {
        let (module, numbered) = split_path(path);
        let kind = numbered.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let mut pieces = self.pieces(module, placement.segments().iter().map(|segment| segment.name.as_str()))?;
        pieces.iter_mut().for_each(|piece| piece.name = piece.name.replace("{expert}", &numbered[kind.len()..]));
        Ok((pieces, kind))
    }

    pub(super) fn pieces_of(&self, linear: &Linear) -> Result<Vec<Piece>> {
        self.pieces(linear.path(), linear.weight().placement().segments().iter().map(|segment| segment.name.as_str()))
    }

    /// Whether the matrix of our module at `path` is stored as `[in, out]`.
    pub(super) fn is_transposed(&self, path: &str) -> bool {
        self.0.transposed && path.starts_with("layers.")
    }

    /// A name in a file as the family lists it.
    pub(super) fn normalised(&self, stored: &str) -> String {
        let name = stored.strip_prefix(&self.0.prefix).unwrap_or(stored);
        let renamed = self.0.renamed.iter().find_map(|(old, new)| Some(format!("{}{new}", name.strip_suffix(old)?)));
        renamed.unwrap_or_else(|| name.to_owned())
    }

    /// The name to store. Only a model with a head has the prefix, and then on all but that head.
    pub(super) fn stored(&self, path: &str, name: &str, has_head: bool) -> String {
        format!("{}{name}", if has_head && path != HEAD { self.0.prefix.as_str() } else { "" })
    }

    /// A pattern that ends in a dot starts a name, and any other ends one.
    pub(super) fn ignores(&self, name: &str) -> bool {
        self.0
            .ignored
            .iter()
            .any(|pattern| if pattern.ends_with('.') { name.starts_with(pattern) } else { name.ends_with(pattern) })
    }
}
