//! A file of training data, tokenised once and then read in any order.

mod file_format;
mod lines;
mod masking;
mod prompt_file;
mod record;
mod store;

use std::path::Path;

use super::chat_template::on_large_stack;
use super::{TokenReader, Tokenizer, in_input};
use crate::error::{Result, ensure, warn};
use crate::models::{Example, Examples};
use file_format::{DataFile, FileFormat};
use lines::Lines;
use masking::RecordEncoder;
pub use prompt_file::PromptFile;
use record::Record;
use store::{Store, StoreWriter};

/// A token to read and one to predict.
const MIN_TOKENS: usize = 2;

/// The tokenised examples of a JSONL or plain text file. They are kept in temporary files, and not in memory.
///
/// | A line of JSONL holds | Its tokens | The loss counts |
/// |---|---|---|
/// | `text` | The text, then the end-of-text token | All |
/// | `prompt` and `completion` | Both joined, then the end-of-text token | The completion and that token |
/// | `messages` | What the chat template renders | The assistant's turns |
///
/// Plain text is one stream of tokens, which is divided into windows.
///
/// ```
/// use ottava::models::Examples;
/// use ottava::text::{Dataset, Tokenizer};
///
/// # let folder = "tests/models/fixtures/llama_tied";
/// # let scratch = tempfile::tempdir().unwrap();
/// # let path = scratch.path().join("data.jsonl");
/// std::fs::write(&path, r#"{"prompt": "One and one is", "completion": " two"}"#).unwrap();
/// let data = Dataset::open(&path, &Tokenizer::load(folder)?, 512)?;
/// assert_eq!(data.count(), 1);
/// // This tokenizer has a token for each character, and the end of the text is one more.
/// assert_eq!(data.example(0)?.predicted_count(), 5);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Debug)]
pub struct Dataset {
    store: Store,
    summary: DatasetSummary,
}

/// What a [`Dataset`] holds, after its examples were cut to the sequence length.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatasetSummary {
    /// The tokens of all examples.
    pub tokens: u64,
    /// Those that the loss counts.
    pub predicted_tokens: u64,
    /// The examples that were longer than the sequence length.
    pub cut_examples: usize,
    /// The examples that have no token to predict. They keep their places.
    pub unpredicted_examples: usize,
    /// The largest token id, which a model's vocabulary must include.
    pub largest_id: u32,
    /// The CRC-32 of the examples' lengths, ids and loss masks.
    pub checksum: u32,
}

impl Dataset {
    /// Checks and tokenises a whole file or pipe, and cuts each example to `sequence_length` tokens.
    ///
    /// Names that end in `.jsonl`, `.ndjson` or `.json` are JSONL, and `.txt` is plain text. For any other name, the
    /// first line decides. A bad line is an error with its number, and so is a file with no token to predict. One
    /// warning counts the examples that were cut, and those with nothing to predict.
    pub fn open(path: impl AsRef<Path>, tokenizer: &Tokenizer, sequence_length: usize) -> Result<Self> {
        Self::read(path.as_ref(), tokenizer, sequence_length)
    }

    fn read(path: &Path, tokenizer: &Tokenizer, sequence_length: usize) -> Result<Self> {
        ensure!(
            sequence_length >= MIN_TOKENS,
            Config,
            "Dataset",
            "the sequence length is {sequence_length}, but needs at least {MIN_TOKENS}: a token to read and one \
             to predict"
        );
        let file = DataFile::open(path)?;
        let mut writer = StoreWriter::new()?;
        match file.format {
            FileFormat::JsonLines => on_large_stack(|| add_lines(path, file, tokenizer, sequence_length, &mut writer))?,
            FileFormat::PlainText => {
                add_windows(TokenReader::from_chunks(path, file.chunks, tokenizer), sequence_length, &mut writer)?;
            }
        }
        let dataset = writer.finish()?;
        dataset.check_and_warn(path, sequence_length)?;
        Ok(dataset)
    }

    /// The counts of its tokens and examples, and its checksum.
    pub fn summary(&self) -> &DatasetSummary {
        &self.summary
    }

    /// Warns if some of the file cannot be learnt, and fails if none can.
    fn check_and_warn(&self, path: &Path, sequence_length: usize) -> Result<()> {
        let name = path.display();
        let count = self.count();
        let DatasetSummary { cut_examples, unpredicted_examples, .. } = self.summary;
        ensure!(count > 0, File, name, "it is empty or too short: it needs a token to read and one to predict");
        ensure!(
            unpredicted_examples < count || cut_examples == 0,
            File,
            name,
            "no example has a token to predict within the sequence length of {sequence_length}; raise that, since \
             {cut_examples} of {count} examples are longer"
        );
        ensure!(
            unpredicted_examples < count,
            File,
            name,
            "no example has a token to predict: each is a single token, or the chat template prints none of the \
             assistant's text"
        );

        let mut findings = Vec::new();
        if cut_examples > 0 {
            findings.push(format!("{cut_examples} of {count} examples were cut to {sequence_length} tokens"));
        }
        if unpredicted_examples > 0 {
            findings.push(format!("{unpredicted_examples} of {count} examples have no token to predict"));
        }
        if !findings.is_empty() {
            warn(&name.to_string(), findings.join(", and "));
        }
        Ok(())
    }
}

impl Examples for Dataset {
    fn count(&self) -> usize {
        self.store.count()
    }

    fn example(&self, index: usize) -> Result<Example> {
        ensure!(index < self.count(), Config, "Dataset", "there is no example {index} among {}", self.count());
        self.store.read(index)
    }
}

fn add_lines(
    path: &Path,
    file: DataFile,
    tokenizer: &Tokenizer,
    sequence_length: usize,
    writer: &mut StoreWriter,
) -> Result<()> {
    let mut encoder = RecordEncoder::new(tokenizer, sequence_length);
    let mut lines = Lines::new(path, file.chunks);
    while let Some(line) = lines.next_filled()? {
        let encoded = Record::parse(&line.text).and_then(|record| encoder.encode(record));
        let encoded = encoded.map_err(in_input(format_args!("{}: line {}", path.display(), line.number)))?;
        writer.add(&encoded.example, encoded.was_cut)?;
    }
    Ok(())
}

fn add_windows(reader: TokenReader<'_>, sequence_length: usize, writer: &mut StoreWriter) -> Result<()> {
    let was_cut = false;
    let mut window = Vec::new();
    for ids in reader {
        for id in ids? {
            window.push(id);
            if window.len() == sequence_length {
                writer.add(&Example::new(std::mem::take(&mut window)), was_cut)?;
            }
        }
    }
    if window.len() >= MIN_TOKENS {
        writer.add(&Example::new(window), was_cut)?;
    }
    Ok(())
}
