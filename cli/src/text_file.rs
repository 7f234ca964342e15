//! Reads input files within a size limit, in the encodings and with the line endings that editors save.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ottava::JsonLimit;
use ottava::models::Family;
use serde_json::Value;

const CHUNK_BYTES: usize = 1 << 16;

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
    let mut text = String::with_capacity(bytes.len());
    for chunk in TextChunks::new(bytes) {
        text += &chunk?;
    }
    Ok(text)
}

/// Reads the same text as [`read_text`], a chunk at a time. It ends after an error.
pub struct TextChunks<R> {
    reader: R,
    decoder: encoding_rs::Decoder,
    /// Whether the last character was a carriage return, whose line feed may start the next chunk.
    is_after_carriage_return: bool,
    has_ended: bool,
}

impl<R: Read> TextChunks<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, decoder: encoding_rs::UTF_8.new_decoder(), is_after_carriage_return: false, has_ended: false }
    }

    fn read_chunk(&mut self) -> Result<String> {
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        self.reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut bytes).context("cannot read it")?;
        self.has_ended = bytes.len() < CHUNK_BYTES;

        let capacity = self.decoder.max_utf8_buffer_length(bytes.len()).expect("a chunk is small");
        let mut decoded = String::with_capacity(capacity);
        let (_, _, is_malformed) = self.decoder.decode_to_string(&bytes, &mut decoded, self.has_ended);
        // UTF-16 without a mark can pass as UTF-8 that is full of NUL characters.
        ensure!(
            !is_malformed && !decoded.contains('\0'),
            "it is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8"
        );

        let text = decoded.strip_prefix('\n').filter(|_| self.is_after_carriage_return).unwrap_or(&decoded);
        self.is_after_carriage_return = text.ends_with('\r');
        Ok(with_line_feeds(text))
    }
}

impl<R: Read> Iterator for TextChunks<R> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        if self.has_ended {
            return None;
        }
        Some(self.read_chunk().inspect_err(|_| self.has_ended = true))
    }
}

/// Turns every line ending into a line feed.
pub fn with_line_feeds(text: &str) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.to_owned() }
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
