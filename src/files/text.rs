//! Decodes text in the encodings and with the line endings that editors save.

use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs::DecoderResult;

use super::file_error;
use crate::error::{Result, ensure, error};

const CHUNK_BYTES: usize = 1 << 16;

/// Reads a whole file or pipe, as [`TextChunks`] decodes it.
pub fn read_text(path: &Path, max_mebibytes: u64) -> Result<String> {
    let max_bytes = max_mebibytes.saturating_mul(1 << 20);
    let check_size = |bytes: u64| {
        ensure!(bytes <= max_bytes, File, path.display(), "it is larger than the limit of {max_mebibytes} MiB");
        Ok(())
    };
    let file = open(path)?;
    let file_bytes = file.metadata().map_err(file_error(path))?.len();
    check_size(file_bytes)?;

    // A pipe has no length to check first, so the read itself is bounded too.
    let mut chunks = TextChunks::new(path, file);
    let mut text = String::with_capacity(file_bytes as usize);
    while let Some(chunk) = chunks.next() {
        text += &chunk?;
        check_size(chunks.read_bytes)?;
    }
    Ok(text)
}

/// Opens a file or a pipe for reading.
pub fn open(path: &Path) -> Result<std::fs::File> {
    std::fs::File::open(path).map_err(|cause| error!(File, path.display(), "cannot open it: {cause}"))
}

/// Reads UTF-8, or UTF-16 with a byte order mark, a chunk at a time. The mark is dropped, and every line ending becomes
/// a line feed. It ends after an error.
pub struct TextChunks<R> {
    path: PathBuf,
    reader: R,
    decoder: encoding_rs::Decoder,
    read_bytes: u64,
    line_feeds: usize,
    /// Whether the last character was a carriage return, whose line feed may start the next chunk.
    is_after_carriage_return: bool,
    has_ended: bool,
}

impl<R: Read> TextChunks<R> {
    /// Errors call the text `path`.
    pub fn new(path: &Path, reader: R) -> Self {
        Self {
            path: path.to_owned(),
            reader,
            decoder: encoding_rs::UTF_8.new_decoder(),
            read_bytes: 0,
            line_feeds: 0,
            is_after_carriage_return: false,
            has_ended: false,
        }
    }

    fn read_chunk(&mut self) -> Result<String> {
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        let reading = self.reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut bytes);
        reading.map_err(|cause| error!(File, self.path.display(), "cannot read it: {cause}"))?;
        self.read_bytes += bytes.len() as u64;
        self.has_ended = bytes.len() < CHUNK_BYTES;

        let capacity = self.decoder.max_utf8_buffer_length_without_replacement(bytes.len()).expect("a chunk is small");
        let mut decoded = String::with_capacity(capacity);
        let (outcome, _) = self.decoder.decode_to_string_without_replacement(&bytes, &mut decoded, self.has_ended);
        // UTF-16 without a mark can pass as UTF-8 that is full of NUL characters.
        let first_nul = decoded.find('\0');
        let valid = &decoded[..first_nul.unwrap_or(decoded.len())];

        let valid = valid.strip_prefix('\n').filter(|_| self.is_after_carriage_return).unwrap_or(valid);
        self.is_after_carriage_return = valid.ends_with('\r');
        let text = with_line_feeds(valid);
        self.line_feeds += text.matches('\n').count();
        ensure!(
            outcome == DecoderResult::InputEmpty && first_nul.is_none(),
            File,
            self.path.display(),
            "it is neither UTF-8 nor UTF-16 with a byte order mark (see line {}); save it as UTF-8",
            self.line_feeds + 1
        );
        Ok(text)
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
