//! The limits on the size of JSON input, for the library and for the `ottava` command.

use std::fmt::Display;
use std::path::Path;

use super::json_text::count_punctuation;
use super::text::read_text;
use crate::error::{Result, ensure};

/// Real files, checkpoint manifests included, spend more than this many bytes on each value.
const MIN_BYTES_PER_VALUE: u64 = 16;

/// How large a JSON text may be, in bytes and in the number of its values or keys.
///
/// The size alone does not bound the memory that parsing takes: a value of two bytes takes dozens once it is parsed.
///
/// ```
/// use ottava::JsonLimit;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("zeros.json");
/// std::fs::write(&path, format!("[{}0]", "0,".repeat(100_000))).unwrap();
/// assert!(JsonLimit::CONFIG.read_text(&path).is_ok());
/// assert!(JsonLimit::FAMILY.read_text(&path).is_err());
/// ```
#[derive(Clone, Copy, Debug)]
pub struct JsonLimit {
    mebibytes: u64,
    counted: Counted,
    max_count: usize,
}

/// What a limit counts besides bytes.
#[derive(Clone, Copy, Debug)]
enum Counted {
    Values,
    Keys,
}

impl JsonLimit {
    /// For the description of a [`Family`](crate::models::Family).
    pub const FAMILY: Self = Self::on_values(1);
    /// For a model's or an adapter's config.
    pub const CONFIG: Self = Self::on_values(16);
    /// For files with long lists, such as a shard index or a checkpoint's manifest, which name every tensor.
    pub const LISTING: Self = Self::on_values(64);

    const fn on_values(mebibytes: u64) -> Self {
        let max_count = ((mebibytes << 20) / MIN_BYTES_PER_VALUE) as usize;
        Self { mebibytes, counted: Counted::Values, max_count }
    }

    /// A limit for a reader that keeps objects, but not the elements of arrays. Each object counts as one more key.
    pub const fn on_keys(mebibytes: u64, max_keys: usize) -> Self {
        Self { mebibytes, counted: Counted::Keys, max_count: max_keys }
    }

    /// The largest size of a file, in MiB.
    pub(crate) const fn mebibytes(self) -> u64 {
        self.mebibytes
    }

    /// Reads the text of a JSON file or pipe, and fails if it is past this limit.
    ///
    /// It may be UTF-8, or UTF-16 with a byte order mark. The mark is dropped, and line endings become line feeds.
    pub fn read_text(self, path: impl AsRef<Path>) -> Result<String> {
        let path = path.as_ref();
        let text = read_text(path, self.mebibytes)?;
        self.check_value_count(path.display(), &text)?;
        Ok(text)
    }

    /// Fails if `text` has too many values or keys, without parsing it. The error calls the text `name`.
    pub(crate) fn check_value_count(self, name: impl Display, text: &str) -> Result<()> {
        let (count, noun) = match self.counted {
            Counted::Values => (count_punctuation(text, &[',', '[', '{']), "values"),
            Counted::Keys => (count_punctuation(text, &['{', ':']), "keys"),
        };
        ensure!(count <= self.max_count, File, name, "it has more than the limit of {} {noun}", self.max_count);
        Ok(())
    }

    pub(crate) fn bytes(self) -> u64 {
        self.mebibytes << 20
    }

    pub(super) fn check_size(self, name: impl Display, bytes: u64) -> Result<()> {
        ensure!(bytes <= self.bytes(), File, name, "it is larger than the limit of {} MiB", self.mebibytes);
        Ok(())
    }
}
