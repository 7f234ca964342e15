//! Reads input files within a size limit, in the encodings and with the line endings that editors save.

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

/// Reads UTF-8, or UTF-16 with a byte order mark. The mark is dropped, and every line ending becomes a line feed.
pub fn read_text(path: &Path, max_mebibytes: u64) -> Result<String> {
    read_bytes(path, max_mebibytes).and_then(|bytes| decode(&bytes)).with_context(|| path.display().to_string())
}

fn decode(bytes: &[u8]) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // UTF-16 without a mark can pass as UTF-8 that is full of NUL characters.
    ensure!(
        !is_malformed && !text.contains('\0'),
        "it is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8"
    );
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() })
}

/// Reads the text of a JSON file, and checks that it is small enough to parse.
pub fn read_json_text(path: &Path, limit: JsonLimit) -> Result<String> {
    let text = read_text(path, limit.mebibytes())?;
    limit.check_value_count(path.display(), &text)?;
    Ok(text)
}

/// Reads and parses a JSON file that may hold long lists.
pub fn read_json(path: &Path) -> Result<Value> {
    let text = read_json_text(path, JsonLimit::LISTING)?;
    serde_json::from_str(&text).with_context(|| format!("{}: it is not JSON", path.display()))
}

/// Reads and parses the file of `--family`.
pub fn read_family(path: &Path) -> Result<Family> {
    let text = read_text(path, JsonLimit::FAMILY.mebibytes())?;
    Family::from_json(&text).with_context(|| path.display().to_string())
}
