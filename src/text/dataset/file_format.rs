//! Tells JSONL from plain text, and recognises the other files that people have their data in.

use std::io::{Cursor, Read};
use std::iter;
use std::path::Path;

use super::lines::LINE_LIMIT;
use super::record::Record;
use crate::error::{Result, ensure, error, warn};
use crate::files::text::{TextChunks, open};

/// Enough of a file to hold any of the signatures.
const SIGNATURE_BYTES: u64 = 32;
/// How much of the text, from its first visible character on, the format is judged by.
const SAMPLE_BYTES: usize = 4096;
/// A first line that lists only names, with one of these among them, is the header of a table.
const COLUMN_NAMES: [&str; 12] = [
    "answer",
    "completion",
    "content",
    "id",
    "input",
    "instruction",
    "label",
    "messages",
    "output",
    "prompt",
    "response",
    "text",
];

const ARRAY_ADVICE: &str = "it is a JSON array, not an object; put one example on each line, as jq -c '.[]' FILE does";
const TABLE_ADVICE: &str = "it is a table (CSV or TSV), not JSONL; convert it in Python, with \
    pandas.read_csv(FILE).to_json(NEW_FILE, orient='records', lines=True)";
const PARQUET_ADVICE: &str = "it is a Parquet file; convert it to JSONL in Python, with \
    pandas.read_parquet(FILE).to_json(NEW_FILE, orient='records', lines=True)";
const ARROW_ADVICE: &str = "it is an Arrow file; convert it to JSONL in Python, with to_json of the datasets package";
const ZIP_ADVICE: &str = "it is a ZIP archive or an office document; unpack it, or save it as JSONL or plain text";
const LFS_ADVICE: &str = "it is a Git LFS pointer; fetch the data with git lfs pull";

/// Decoded text, in pieces that may end anywhere.
pub type Chunks = Box<dyn Iterator<Item = Result<String>> + Send>;

#[derive(Clone, Copy, PartialEq)]
pub enum FileFormat {
    JsonLines,
    PlainText,
}

pub struct DataFile {
    pub format: FileFormat,
    /// All of its text.
    pub chunks: Chunks,
}

impl DataFile {
    /// What is read to find the format is kept, since a pipe cannot be rewound.
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = open(path)?;
        let mut signature = Vec::new();
        let reading = file.by_ref().take(SIGNATURE_BYTES).read_to_end(&mut signature);
        reading.map_err(|cause| error!(File, path.display(), "cannot read it: {cause}"))?;
        if let Some(advice) = binary_format_advice(&signature) {
            return Err(error!(File, path.display(), "{advice}"));
        }

        let mut chunks = TextChunks::new(path, Cursor::new(signature).chain(file));
        let mut start = String::new();
        let mut blank_bytes = 0;
        while start.len() - blank_bytes < SAMPLE_BYTES
            && let Some(chunk) = chunks.next()
        {
            start += &chunk?;
            blank_bytes = start.len() - start[blank_bytes..].trim_start().len();
            ensure!(
                blank_bytes as u64 <= LINE_LIMIT.bytes(),
                File,
                path.display(),
                "it starts with more than the limit of {} MiB of whitespace",
                LINE_LIMIT.mebibytes()
            );
        }
        let (blank, sample) = start.split_at(blank_bytes);
        ensure!(!sample.is_empty(), File, path.display(), "it is empty");
        let format = find_format(path, sample).map_err(|advice| {
            let line_number = blank.matches('\n').count() + 1;
            error!(File, path.display(), "line {line_number}: {advice}")
        })?;
        if format == FileFormat::PlainText && sample.lines().next().is_some_and(|line| Record::parse(line).is_ok()) {
            warn(
                &path.display().to_string(),
                "it looks like JSONL, but its name ends in .txt, so it is learnt as text",
            );
        }
        Ok(Self { format, chunks: Box::new(iter::once(Ok(start)).chain(chunks)) })
    }
}

fn binary_format_advice(signature: &[u8]) -> Option<String> {
    let compressed = |tool| format!("it is compressed with {tool}; unpack it, or pipe it in with {tool} -dc FILE");
    Some(match signature {
        [0x1f, 0x8b, ..] => compressed("gzip"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => compressed("zstd"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => compressed("xz"),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => compressed("bzip2"),
        // A word that starts with these letters goes on with no control character.
        [b'P', b'A', b'R', b'1', 0..=8 | 0x0e..=0x1f, ..] => PARQUET_ADVICE.to_owned(),
        [0xff, 0xff, 0xff, 0xff, ..] | [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] => ARROW_ADVICE.to_owned(),
        [b'P', b'K', 3, 4, ..] => ZIP_ADVICE.to_owned(),
        _ if signature.starts_with(b"version https://git-lfs") => LFS_ADVICE.to_owned(),
        _ => return None,
    })
}

/// `sample` starts with the first line that is not blank. The error is advice on a format that is not read.
fn find_format(path: &Path, sample: &str) -> Result<FileFormat, &'static str> {
    let extension = path.extension().map(|extension| extension.to_string_lossy().to_lowercase());
    // Prose may start with a bracket too, but then goes on differently.
    let opens = |bracket: char, next: &[char]| {
        sample.strip_prefix(bracket).is_some_and(|rest| rest.trim_start().starts_with(next))
    };
    match extension.as_deref() {
        Some("txt") => Ok(FileFormat::PlainText),
        _ if opens('{', &['"', '\'', '}']) => Ok(FileFormat::JsonLines),
        Some("csv" | "tsv") => Err(TABLE_ADVICE),
        Some("parquet") => Err(PARQUET_ADVICE),
        _ if is_table_header(sample.lines().next().unwrap_or_default()) => Err(TABLE_ADVICE),
        Some("jsonl" | "ndjson" | "json") if sample.starts_with('[') => Err(ARRAY_ADVICE),
        Some("jsonl" | "ndjson" | "json") => Ok(FileFormat::JsonLines),
        _ if opens('[', &['{', '"', ']']) || sample.starts_with("[[{") => Err(ARRAY_ADVICE),
        _ => Ok(FileFormat::PlainText),
    }
}

fn is_table_header(line: &str) -> bool {
    let names: Vec<_> = line.split([',', ';', '\t']).map(|name| name.trim().trim_matches('"').to_lowercase()).collect();
    let is_name =
        |name: &String| name.chars().all(|character| character.is_alphanumeric() || "_-.".contains(character));
    // A lone word is more likely a title, unless it is spelled just as a key of JSONL is.
    let has_columns = names.len() > 1 || line.trim_matches('"') == "text";
    has_columns && names.iter().all(is_name) && names.iter().any(|name| COLUMN_NAMES.contains(&name.as_str()))
}
