//! Reads a text file or a pipe as tokens, in bounded memory.

use std::fmt;
use std::io::Seek;
use std::path::{Path, PathBuf};

use super::{EncodeStream, Tokenizer, in_input};
use crate::error::Result;
use crate::files::file_error;
use crate::files::text::{TextChunks, open};

/// The tokens of a text of any length, a few thousand at a time, with nothing put around them.
///
/// The text is UTF-8, or UTF-16 with a byte order mark. Every line ending counts as a line feed. An item may be empty,
/// and none follows an error.
///
/// ```
/// use ottava::text::{TokenReader, Tokenizer};
///
/// # let (folder, path) = ("tests/models/fixtures/llama_tied", "LICENSE-MIT");
/// let tokenizer = Tokenizer::load(folder)?;
/// let mut count = 0;
/// for ids in TokenReader::open(path, &tokenizer)? {
///     count += ids?.len();
/// }
/// assert!(count > 100);
/// # Ok::<(), ottava::Error>(())
/// ```
pub struct TokenReader<'a> {
    path: PathBuf,
    chunks: Box<dyn Iterator<Item = Result<String>> + Send>,
    /// `None` after the end of the text.
    encoder: Option<EncodeStream<'a>>,
    /// The length of the decoded text, unless it comes from a pipe.
    total_bytes: Option<usize>,
    read_bytes: usize,
    read_tokens: usize,
}

impl<'a> TokenReader<'a> {
    /// Opens a file or a pipe. A file's encoding is checked now, and a pipe's as it is read.
    pub fn open(path: impl AsRef<Path>, tokenizer: &'a Tokenizer) -> Result<Self> {
        let path = path.as_ref();
        let mut file = open(path)?;
        let mut total_bytes = None;
        if file.metadata().map_err(file_error(path))?.is_file() {
            // A first pass finds a wrong encoding now, and not after hours of work.
            total_bytes = Some(TextChunks::new(path, &file).map(|chunk| Ok(chunk?.len())).sum::<Result<_>>()?);
            file.rewind().map_err(file_error(path))?;
        }
        Ok(Self { total_bytes, ..Self::from_chunks(path, TextChunks::new(path, file), tokenizer) })
    }

    pub(super) fn from_chunks(
        path: &Path,
        chunks: impl Iterator<Item = Result<String>> + Send + 'static,
        tokenizer: &'a Tokenizer,
    ) -> Self {
        Self {
            path: path.to_owned(),
            chunks: Box::new(chunks),
            encoder: Some(EncodeStream::new(tokenizer)),
            total_bytes: None,
            read_bytes: 0,
            read_tokens: 0,
        }
    }

    /// The number of tokens in the whole text, extrapolated from those so far. For a pipe it is just those so far.
    pub fn estimated_tokens(&self) -> u64 {
        let total_bytes = self.total_bytes.unwrap_or(self.read_bytes);
        (self.read_tokens as f64 * total_bytes as f64 / self.read_bytes as f64) as u64
    }

    fn read_tokens(&mut self, mut encoder: EncodeStream<'a>) -> Result<Vec<u32>> {
        let ids = match self.chunks.next().transpose()? {
            Some(text) => {
                self.read_bytes += text.len();
                let ids = encoder.push(&text).map_err(in_input(self.path.display()))?;
                self.encoder = Some(encoder);
                ids
            }
            None => encoder.finish().map_err(in_input(self.path.display()))?,
        };
        self.read_tokens += ids.len();
        Ok(ids)
    }
}

impl Iterator for TokenReader<'_> {
    type Item = Result<Vec<u32>>;

    fn next(&mut self) -> Option<Self::Item> {
        let encoder = self.encoder.take()?;
        Some(self.read_tokens(encoder))
    }
}

impl fmt::Debug for TokenReader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenReader").field("path", &self.path).finish_non_exhaustive()
    }
}
