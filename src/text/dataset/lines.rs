//! Divides decoded text into numbered lines of a bounded length.

use std::path::Path;

use super::file_format::Chunks;
use crate::error::{Result, ensure};
use crate::files::JsonLimit;

/// The limit on one line. Its 16 MiB are several million tokens.
pub const LINE_LIMIT: JsonLimit = JsonLimit::CONFIG;

pub struct Line {
    /// From 1, as editors count.
    pub number: usize,
    pub text: String,
}

pub struct Lines<'a> {
    path: &'a Path,
    chunks: Chunks,
    chunk: String,
    /// How many bytes of `chunk` belong to earlier lines.
    consumed: usize,
    line_count: usize,
}

impl<'a> Lines<'a> {
    pub fn new(path: &'a Path, chunks: Chunks) -> Self {
        Self { path, chunks, chunk: String::new(), consumed: 0, line_count: 0 }
    }

    /// The next line that is not blank.
    pub fn next_filled(&mut self) -> Result<Option<Line>> {
        while let Some(mut text) = self.next_line()? {
            // Files that were joined keep their byte order marks.
            text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
            if !text.trim().is_empty() {
                return Ok(Some(Line { number: self.line_count, text }));
            }
        }
        Ok(None)
    }

    fn next_line(&mut self) -> Result<Option<String>> {
        self.line_count += 1;
        let mut line = String::new();
        loop {
            let rest = &self.chunk[self.consumed..];
            let line_feed = rest.find('\n');
            line += &rest[..line_feed.unwrap_or(rest.len())];
            ensure!(
                line.len() as u64 <= LINE_LIMIT.bytes(),
                File,
                self.path.display(),
                "line {}: it is longer than the limit of {} MiB; put one example on each line",
                self.line_count,
                LINE_LIMIT.mebibytes()
            );
            if let Some(offset) = line_feed {
                self.consumed += offset + 1;
                return Ok(Some(line));
            }

            self.consumed = 0;
            self.chunk.clear();
            match self.chunks.next() {
                Some(chunk) => self.chunk = chunk?,
                None => return Ok(Some(line).filter(|line| !line.is_empty())),
            }
        }
    }
}
