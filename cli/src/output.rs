//! Printing that survives a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};

/// Writes a line to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(line: impl Display) -> Result<()> {
    print_part(format_args!("{line}\n"))
}

/// Likewise without a line feed.
pub fn print_part(text: impl Display) -> Result<()> {
    match write!(io::stdout(), "{text}").and_then(|()| io::stdout().flush()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

/// Writes a line to standard error.
pub fn log(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&line.to_string()));
}

/// `text` without the control characters that would steer a terminal.
pub fn printable(text: &str) -> String {
    let steers = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    text.replace("\r\n", "\n").replace(steers, "\u{fffd}")
}
