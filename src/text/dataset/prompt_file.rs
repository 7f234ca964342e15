//! A file of prompts, checked and tokenised once.

use std::path::Path;

use serde_json::Value;

use super::Dataset;
use super::lines::Lines;
use super::record::{parse_json, type_name};
use super::store::StoreWriter;
use crate::error::{Result, ensure, error};
use crate::files::text::{TextChunks, open};
use crate::models::{Example, Examples};
use crate::text::{TOKENIZER, in_input};

/// The tokenised prompts of a file that has one JSON string on each line. They are kept in temporary files, and memory
/// holds only their line numbers.
///
/// ```
/// use ottava::text::{PromptFile, Tokenizer};
///
/// # let folder = "tests/models/fixtures/llama_tied";
/// # let scratch = tempfile::tempdir().unwrap();
/// # let path = scratch.path().join("prompts.jsonl");
/// std::fs::write(&path, "\"Hello\"\n\n\"Two\\nlines\"\n").unwrap();
/// let tokenizer = Tokenizer::load(folder)?;
/// let prompts = PromptFile::open(&path, |text| tokenizer.encode(text))?;
/// assert_eq!(prompts.line_numbers(), [1, 3]);
/// assert_eq!(tokenizer.decode(&prompts.ids(1)?)?, "Two\nlines");
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Debug)]
pub struct PromptFile {
    prompts: Dataset,
    line_numbers: Vec<usize>,
}

impl PromptFile {
    /// Reads a whole file or pipe, and has `encode` tokenise each prompt. It may be UTF-8, or UTF-16 with a byte order
    /// mark, and blank lines are skipped. A bad line is an error with its number, and so is a file without a prompt.
    pub fn open(path: impl AsRef<Path>, mut encode: impl FnMut(&str) -> Result<Vec<u32>>) -> Result<Self> {
        let path = path.as_ref();
        let mut lines = Lines::new(path, Box::new(TextChunks::new(path, open(path)?)));
        let mut writer = StoreWriter::new()?;
        let mut line_numbers = Vec::new();
        while let Some(line) = lines.next_filled()? {
            let ids = parse_prompt(&line.text).and_then(|text| encode(&text));
            let ids = ids.map_err(in_input(format_args!("{}: line {}", path.display(), line.number)))?;
            let was_cut = false;
            writer.add(&Example::new(ids), was_cut)?;
            line_numbers.push(line.number);
        }
        ensure!(!line_numbers.is_empty(), File, path.display(), "it is empty; put one JSON string on each line");
        Ok(Self { prompts: writer.finish()?, line_numbers })
    }

    /// For each prompt, its line in the file, from 1.
    pub fn line_numbers(&self) -> &[usize] {
        &self.line_numbers
    }

    /// The tokens of the prompt at `index`.
    pub fn ids(&self, index: usize) -> Result<Vec<u32>> {
        Ok(self.prompts.example(index)?.ids().to_vec())
    }

    /// The CRC-32 of all the prompts' tokens, with which processes can check that they read the same.
    pub fn checksum(&self) -> u32 {
        self.prompts.summary().checksum
    }
}

fn parse_prompt(line: &str) -> Result<String> {
    let not_a_string = |found: &str, command: &str| {
        error!(File, TOKENIZER, "it is {found}, not a JSON string such as \"Hello\"; {command} converts such a file")
    };
    let line = line.trim();
    match parse_json(line) {
        Ok(Value::String(text)) => Ok(text),
        Ok(object @ Value::Object(_)) => Err(not_a_string(type_name(&object), "jq .KEY FILE")),
        Err(cause) if line.starts_with(['"', '{']) => Err(cause),
        _ if line.starts_with('[') => Err(not_a_string("a list", "jq '.[]' FILE")),
        _ => Err(not_a_string("plain text", "jq -R . FILE")),
    }
}
