//! Reads text, JSON and safetensors files, and writes folders atomically.

pub mod json;
mod json_limit;
pub mod json_text;
mod lock;
mod other_formats;
mod staging;
pub mod tensors;
pub mod text;

use std::fmt::Display;
use std::fs;
use std::path::Path;

use crate::error::{Error, Result, ensure, error};
pub use json::write_json;
pub use json_limit::JsonLimit;
pub use lock::FolderLock;
pub use other_formats::{refuse_other_formats, refuse_other_formats_in};
pub use staging::StagingFolder;

/// Returns a function for `map_err` that turns any cause into a file error about `path`.
pub fn file_error<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |cause| error!(File, path.display(), "{cause}")
}

/// The size in bytes of a regular file. A pipe or a device is refused, since reading one might never end.
pub fn regular_file_size(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path).map_err(file_error(path))?;
    ensure!(metadata.is_file(), File, path.display(), "it is not a file");
    Ok(metadata.len())
}
