//! Reads input files within a size limit.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ottava::JsonLimit;
use ottava::models::Family;
use serde_json::Value;

/// Reads all the bytes of a file or a pipe.
pub fn read_bytes(path: &Path, max_mebibytes: u64) -> Result<Vec<u8>> {
    let max_bytes = max_mebibytes << 20;
    let too_large = || format!("it is larger than the limit of {max_mebibytes} MiB");
    let file = File::open(path).context("cannot open it")?;
    ensure!(file.metadata()?.len() <= max_bytes, too_large());

    // A pipe has no length to check first, so the read itself is bounded too.
    let mut bytes = Vec::new();
    file.take(max_bytes + 1).read_to_end(&mut bytes).context("cannot read it")?;
    ensure!(bytes.len() as u64 <= max_bytes, too_large());
    Ok(bytes)
}

/// Reads and parses a JSON file that may hold long lists.
pub fn read_json(path: &Path) -> Result<Value> {
    let text = JsonLimit::LISTING.read_text(path)?;
    serde_json::from_str(&text).with_context(|| format!("{}: it is not JSON", path.display()))
}

/// Reads and parses the file of `--family`.
pub fn read_family(path: &Path) -> Result<Family> {
    let text = JsonLimit::FAMILY.read_text(path)?;
    Family::from_json(&text).with_context(|| path.display().to_string())
}
