//! Printing that survives a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;

use anyhow::{Context, Result};

/// This process's number under a launcher. Only the first prints, except for errors.
static RANK: OnceLock<usize> = OnceLock::new();

pub fn set_rank(rank: usize) {
    RANK.get_or_init(|| rank);
}

fn is_silent() -> bool {
    RANK.get().is_some_and(|&rank| rank > 0)
}

/// Writes a line to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(line: impl Display) -> Result<()> {
    print_part(format_args!("{line}\n"))
}

/// Likewise without a line feed.
pub fn print_part(text: impl Display) -> Result<()> {
    if is_silent() {
        return Ok(());
    }
    match write!(io::stdout(), "{text}").and_then(|()| io::stdout().flush()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

/// Writes a line to standard error.
pub fn log(line: impl Display) {
    if !is_silent() {
        write_line(line);
    }
}

/// Likewise on every rank. A cause that quotes a long value loses its middle.
pub fn log_error(cause: impl Display) {
    const KEPT: usize = 1000;
    let mut cause = cause.to_string();
    let start = cause.char_indices().nth(KEPT);
    let end = cause.char_indices().nth_back(KEPT);
    if let Some(((start, _), (end, _))) = start.zip(end).filter(|(start, end)| start.0 < end.0) {
        cause.replace_range(start..end, " [...] ");
    }
    write_line(format_args!("error{}: {cause}", RANK.get().map(|rank| format!(" on rank {rank}")).unwrap_or_default()));
}

/// In one piece, so that the lines of several processes do not mix.
fn write_line(line: impl Display) {
    let _ = io::stderr().write_all(printable(&format!("{line}\n")).as_bytes());
}

/// `text` without the control characters that would steer a terminal.
pub fn printable(text: &str) -> String {
    let steers = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    text.replace("\r\n", "\n").replace(steers, "\u{fffd}")
}

/// With four digits that matter, or as many as it has before the point. NaN is left blank.
pub fn figure(value: f64) -> String {
    let decimals = if value.is_normal() { 3.0 - value.abs().log10().floor() } else { 0.0 };
    if value.is_nan() { String::new() } else { format!("{value:.*}", decimals.clamp(0.0, 9.0) as usize) }
}
