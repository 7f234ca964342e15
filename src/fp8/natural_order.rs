//! The order in which people expect paths.

use std::cmp::Ordering;

/// Compares runs of digits as numbers, so that `layers.2` comes before `layers.10`.
pub(crate) fn natural_order(a: &str, b: &str) -> Ordering {
    runs(a).cmp(runs(b)).then_with(|| a.cmp(b))
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Run<'a> {
    /// Without leading zeros, the number with more digits is the larger.
    Number {
        length: usize,
        digits: &'a [u8],
    },
    Text(&'a [u8]),
}

fn runs(text: &str) -> impl Iterator<Item = Run<'_>> {
    text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(|run| {
        if !run[0].is_ascii_digit() {
            return Run::Text(run);
        }
        let digits = &run[run.iter().take_while(|&&digit| digit == b'0').count()..];
        Run::Number { length: digits.len(), digits }
    })
}
