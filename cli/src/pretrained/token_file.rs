//! Reads a text file or a pipe as windows of tokens, in bounded memory, for all the ranks of a model.

use std::fs::File;
use std::io::Seek;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use ottava::comm::Group;

use super::tokenizer::{EncodeStream, Tokenizer};
use crate::text_file::TextChunks;

/// The ranks exchange this many tokens at a time.
const BLOCK_TOKENS: usize = 1 << 14;

/// A text of at least two tokens, which can be read once.
pub struct TokenFile<'a> {
    path: &'a Path,
    /// A pipe can have only one reader, so the first of this process's ranks to come takes it.
    reader: Mutex<Option<TokenReader<'a>>>,
}

/// What it took to go through a text.
pub struct Reading {
    pub tokens: usize,
    /// The time spent on the windows, which leaves out reading and tokenising.
    pub work_time: Duration,
}

struct TokenReader<'a> {
    chunks: TextChunks<File>,
    /// `None` after the end of the text.
    encoder: Option<EncodeStream<'a>>,
    /// Tokens that are not in a block yet.
    ids: Vec<u32>,
    /// The length of the decoded text, unless it comes from a pipe.
    total_bytes: Option<usize>,
    read_bytes: usize,
    read_tokens: usize,
}

impl<'a> TokenReader<'a> {
    fn open(path: &Path, tokenizer: &'a Tokenizer) -> Result<Self> {
        let mut file = File::open(path).context("cannot open it")?;
        let mut total_bytes = None;
        if file.metadata()?.is_file() {
            // A first pass finds a wrong encoding now, and not after hours of work.
            total_bytes = Some(TextChunks::new(&file).map(|chunk| Ok(chunk?.len())).sum::<Result<_>>()?);
            file.rewind()?;
        }
        let mut reader = Self {
            chunks: TextChunks::new(file),
            encoder: Some(EncodeStream::new(tokenizer)),
            ids: Vec::new(),
            total_bytes,
            read_bytes: 0,
            read_tokens: 0,
        };
        reader.fill_block()?;
        Ok(reader)
    }

    fn fill_block(&mut self) -> Result<()> {
        while self.ids.len() < BLOCK_TOKENS
            && let Some(mut encoder) = self.encoder.take()
        {
            let ids = match self.chunks.next().transpose()? {
                Some(text) => {
                    self.read_bytes += text.len();
                    let ids = encoder.push(&text)?;
                    self.encoder = Some(encoder);
                    ids
                }
                None => encoder.finish()?,
            };
            self.read_tokens += ids.len();
            self.ids.extend(ids);
        }
        Ok(())
    }

    /// Returns no tokens after the end of the text.
    fn next_block(&mut self) -> Result<Vec<u32>> {
        self.fill_block()?;
        Ok(self.ids.drain(..self.ids.len().min(BLOCK_TOKENS)).collect())
    }

    /// Extrapolates from what has been read.
    fn estimated_tokens(&self) -> u64 {
        let total_bytes = self.total_bytes.unwrap_or(self.read_bytes);
        (self.read_tokens as f64 * total_bytes as f64 / self.read_bytes as f64) as u64
    }
}

impl<'a> TokenFile<'a> {
    pub fn open(path: &'a Path, tokenizer: &'a Tokenizer) -> Result<Self> {
        let reader = TokenReader::open(path, tokenizer).with_context(|| path.display().to_string())?;
        ensure!(
            reader.ids.len() > 1,
            "{} is empty or too short: it needs a token to read and one to predict",
            path.display()
        );
        Ok(Self { path, reader: Mutex::new(Some(reader)) })
    }

    /// Calls `work` on consecutive windows of `window_tokens`, of which the last may be shorter. All the ranks of
    /// `group` must call it, and those of one process must share `bar`.
    pub fn for_each_window(
        &self,
        group: &Group,
        window_tokens: usize,
        bar: &ProgressBar,
        mut work: impl FnMut(&[u32]) -> ottava::Result<()>,
    ) -> Result<Reading> {
        let mut reader = self.reader.lock().expect("nothing panics under this lock").take();
        let mut reading = Reading { tokens: 0, work_time: Duration::ZERO };
        let mut ids = Vec::new();
        loop {
            let block = self.share_block(group, reader.as_mut())?;
            let has_ended = block.is_empty();
            ids.extend(block);
            let ready_tokens = if has_ended { ids.len() } else { ids.len() - ids.len() % window_tokens };

            let start = Instant::now();
            for window in ids[..ready_tokens].chunks(window_tokens) {
                work(window)?;
                reading.tokens += window.len();
                if let Some(reader) = &reader {
                    bar.set_length(reader.estimated_tokens());
                    bar.set_position(reading.tokens as u64);
                }
            }
            reading.work_time += start.elapsed();
            if has_ended {
                return Ok(reading);
            }
            ids.drain(..ready_tokens);
        }
    }

    /// Gives every rank the next block, and checks that all the processes read the same one.
    fn share_block(&self, group: &Group, reader: Option<&mut TokenReader<'_>>) -> Result<Vec<u32>> {
        // The count in front tells the end of the text from the empty message of a rank that does not read.
        let mut message = Vec::new();
        if let Some(reader) = reader {
            let block = reader.next_block().with_context(|| self.path.display().to_string())?;
            message.extend((block.len() as u32).to_le_bytes());
            message.extend(block.into_iter().flat_map(u32::to_le_bytes));
        }
        let mut messages = group.exchange("the next tokens of a text", &message)?;
        messages.retain(|message| !message.is_empty());
        messages.dedup();
        ensure!(messages.len() == 1, "{}: the processes read different texts or tokenizers", self.path.display());
        let (numbers, _) = messages[0].as_chunks();
        Ok(numbers.iter().skip(1).copied().map(u32::from_le_bytes).collect())
    }
}
