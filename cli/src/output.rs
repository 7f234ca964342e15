//! Writes results to standard output and logs to standard error, without panicking if a pipe is closed.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;

use anyhow::{Context, Result};

/// An error message keeps this many characters at each end, since it may quote a huge value from a file.
const MAX_ERROR_END_CHARS: usize = 1000;

/// This process's rank under a launcher. Only rank 0 prints, except for errors.
static RANK: OnceLock<usize> = OnceLock::new();

pub fn set_rank(rank: usize) {
    RANK.get_or_init(|| rank);
}

fn is_silent() -> bool {
    RANK.get().is_some_and(|&rank| rank > 0)
}

/// Writes a line to standard output. It is no error if the reader, such as `head`, has closed the pipe.
pub fn print(line: impl Display) -> Result<()> {
    print_without_newline(format_args!("{line}\n"))
}

pub fn print_without_newline(text: impl Display) -> Result<()> {
    if is_silent() {
        return Ok(());
    }
    match write!(io::stdout(), "{text}").and_then(|()| io::stdout().flush()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Writes a line to standard error.
pub fn log(line: impl Display) {
    if !is_silent() {
        write_to_stderr(line);
    }
}

/// Writes an error to standard error, on whichever rank it happens. A very long message loses its middle.
pub fn log_error(cause: impl Display) {
    let mut message = cause.to_string();
    if let Some((head_end, _)) = message.char_indices().nth(MAX_ERROR_END_CHARS)
        && let Some((tail_start, _)) = message.char_indices().nth_back(MAX_ERROR_END_CHARS)
        && head_end < tail_start
    {
        message.replace_range(head_end..tail_start, " [...] ");
    }
    match RANK.get() {
        Some(rank) => write_to_stderr(format_args!("error on rank {rank}: {message}")),
        None => write_to_stderr(format_args!("error: {message}")),
    }
}

/// Writes the line with one call, so that the lines of several processes do not mix.
fn write_to_stderr(line: impl Display) {
    let _ = io::stderr().write_all(printable(&format!("{line}\n")).as_bytes());
}

/// Replaces the control characters in `text`, with which a file or a model could send commands to a terminal.
pub fn printable(text: &str) -> String {
    let is_unprintable = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    text.replace("\r\n", "\n").replace(is_unprintable, "\u{fffd}")
}

/// Formats `value` with four significant digits, or with all the digits before the point. NaN is left blank.
pub fn format_number(value: f64) -> String {
    if value.is_nan() {
        return String::new();
    }
    let decimals = if value.is_normal() { 3.0 - value.abs().log10().floor() } else { 0.0 };
    format!("{value:.*}", decimals.clamp(0.0, 9.0) as usize)
}
