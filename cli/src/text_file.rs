//! Reading text files as people save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const MAX_JSON_MEBIBYTES: u64 = 64;
/// A value of two bytes takes dozens once it is parsed.
const MAX_JSON_VALUES: usize = 1 << 22;

/// The bytes of a file or a pipe, of which there may be `mebibytes`.
pub fn read_bytes(path: &Path, mebibytes: u64) -> Result<Vec<u8>> {
    let file = File::open(path).context("cannot open it")?;
    let mut bytes = Vec::new();
    let most = mebibytes << 20;
    let too_large = || format!("it is larger than the limit of {mebibytes} MiB");
    ensure!(file.metadata()?.len() <= most, too_large());
    // A pipe has no length to check first.
    file.take(most + 1).read_to_end(&mut bytes).context("cannot read it")?;
    ensure!(bytes.len() as u64 <= most, too_large());
    Ok(bytes)
}

/// UTF-8, or UTF-16 with a byte order mark. The mark is dropped, and every line ends in a line feed.
pub fn read_text(path: &Path, mebibytes: u64) -> Result<String> {
    let read = || {
        let bytes = read_bytes(path, mebibytes)?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(
            !is_malformed && !text.contains('\0'),
            "it is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8"
        );
        Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() })
    };
    read().with_context(|| path.display().to_string())
}

pub fn read_json(path: &Path) -> Result<Value> {
    let text = read_text(path, MAX_JSON_MEBIBYTES)?;
    let fits = text.matches([',', '[', '{']).nth(MAX_JSON_VALUES).is_none();
    ensure!(fits, "{}: it has more than the limit of {MAX_JSON_VALUES} values", path.display());
    serde_json::from_str(&text).with_context(|| format!("{}: it is not JSON", path.display()))
}
