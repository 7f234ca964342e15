//! Reads a text file or a pipe as windows of tokens, in bounded memory, for all the ranks of a model.

use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use ottava::comm::Group;
use ottava::text::{TokenReader, Tokenizer};

/// The ranks exchange this many tokens at a time.
const BLOCK_TOKENS: usize = 1 << 14;

/// A text of at least two tokens, which can be read once.
pub struct TokenFile<'a> {
    path: &'a Path,
    /// A pipe can have only one reader, so the first of this process's ranks to come takes it.
    reader: Mutex<Option<BlockReader<'a>>>,
}

/// What it took to go through a text.
pub struct Reading {
    pub tokens: usize,
    /// The time spent on the windows, which leaves out reading and tokenising.
    pub work_time: Duration,
}

struct BlockReader<'a> {
    tokens: TokenReader<'a>,
    /// Tokens that are not in a block yet.
    ids: Vec<u32>,
}

impl BlockReader<'_> {
    fn fill_block(&mut self) -> Result<()> {
        while self.ids.len() < BLOCK_TOKENS
            && let Some(ids) = self.tokens.next()
        {
            self.ids.extend(ids?);
        }
        Ok(())
    }

    /// Returns no tokens after the end of the text.
    fn next_block(&mut self) -> Result<Vec<u32>> {
        self.fill_block()?;
        Ok(self.ids.drain(..self.ids.len().min(BLOCK_TOKENS)).collect())
    }
}

impl<'a> TokenFile<'a> {
    pub fn open(path: &'a Path, tokenizer: &'a Tokenizer) -> Result<Self> {
        let mut reader = BlockReader { tokens: TokenReader::open(path, tokenizer)?, ids: Vec::new() };
        reader.fill_block()?;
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
                    bar.set_length(reader.tokens.estimated_tokens());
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
    fn share_block(&self, group: &Group, reader: Option<&mut BlockReader<'_>>) -> Result<Vec<u32>> {
        // The count in front tells the end of the text from the empty message of a rank that does not read.
        let mut message = Vec::new();
        if let Some(reader) = reader {
            let block = reader.next_block()?;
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
