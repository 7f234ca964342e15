//! Parses and checks the flags that several commands take.

use std::ffi::OsString;
use std::fmt::Display;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;

/// The value of these flags is free text, which may itself look like a flag.
const FREE_TEXT_FLAGS: [&str; 2] = ["--prompt", "--system"];
const MAX_TOKENS_PER_BATCH: usize = 1 << 24;

/// Rewrites `--seq_len` as `--seq-len`, and so on, so that both spellings work. Values stay as they are.
pub fn hyphenate_flag_names(mut arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut rewritten = Vec::new();
    while let Some(argument) = arguments.next() {
        match argument.to_str() {
            Some("--") => {
                rewritten.push(argument);
                rewritten.extend(arguments.by_ref());
            }
            Some(flag) if FREE_TEXT_FLAGS.contains(&flag) => {
                rewritten.push(argument);
                rewritten.extend(arguments.next());
            }
            Some(flag) if flag.starts_with("--") => {
                let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
                rewritten.push((name.replace('_', "-") + value).into());
            }
            _ => rewritten.push(argument),
        }
    }
    rewritten
}

/// Parses a count that must be positive.
pub fn at_least_one(text: &str) -> Result<usize> {
    let number = text.parse()?;
    ensure!(number > 0, "use at least 1");
    Ok(number)
}

/// Parses a finite number that is zero or more.
pub fn not_negative(text: &str) -> Result<f32> {
    let number = text.parse()?;
    ensure!((0.0..f32::INFINITY).contains(&number), "use a finite number that is zero or more");
    Ok(number)
}

/// Parses a size such as `4096`, `500MB` or `1.5GiB`.
pub fn byte_size(text: &str) -> Result<u64> {
    let size: bytesize::ByteSize = text.parse().map_err(|_| anyhow!("use a size such as 4096, 500MB or 2GiB"))?;
    Ok(size.as_u64())
}

pub fn check_tokens_per_batch(seq_len: usize, batch_size: usize) -> Result<()> {
    ensure!(
        seq_len.saturating_mul(batch_size) <= MAX_TOKENS_PER_BATCH,
        "--seq-len times --batch-size is too large; the limit is {MAX_TOKENS_PER_BATCH} tokens"
    );
    Ok(())
}

/// How a message shows a flag that has no default.
pub fn given_or_not(value: Option<impl Display>) -> String {
    value.map_or("not given".to_owned(), |value| value.to_string())
}

/// How `value` is spelt on the command line.
pub fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
