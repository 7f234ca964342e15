//! Scans JSON text before it is parsed, without being misled by what its strings contain.

/// A stretch of JSON text that ends with a quotation mark, or with the text.
struct Span<'a> {
    text: &'a str,
    is_in_string: bool,
}

fn spans(text: &str) -> impl Iterator<Item = Span<'_>> {
    let mut is_in_string = false;
    text.split_inclusive('"').map(move |text| {
        let span = Span { text, is_in_string };
        is_in_string = !is_in_string || ends_with_escaped_quote(text);
        span
    })
}

fn ends_with_escaped_quote(text: &str) -> bool {
    let backslashes = text.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
    backslashes % 2 == 1
}

/// Counts how often any of `punctuation` occurs outside strings.
pub fn count_punctuation(text: &str, punctuation: &[char]) -> usize {
    spans(text).filter(|span| !span.is_in_string).map(|span| span.text.matches(punctuation).count()).sum()
}

/// What `NaN`, `Infinity` and `-Infinity` become.
#[derive(Clone, Copy)]
pub enum NonFinite {
    /// A string with that name.
    Quoted,
    #[cfg(feature = "text")]
    Null,
}

/// Replaces the numbers that Python writes although JSON does not allow them.
pub fn replace_non_finite_numbers(text: &str, replacement: NonFinite) -> String {
    let mut standard = String::with_capacity(text.len());
    for span in spans(text) {
        if span.is_in_string {
            standard += span.text;
            continue;
        }
        standard += &match replacement {
            // The last replacement moves a minus sign inside the quotes.
            NonFinite::Quoted => {
                span.text.replace("NaN", "\"NaN\"").replace("Infinity", "\"Infinity\"").replace("-\"I", "\"-I")
            }
            #[cfg(feature = "text")]
            NonFinite::Null => {
                span.text.replace("NaN", "null").replace("-Infinity", "null").replace("Infinity", "null")
            }
        };
    }
    standard
}
