//! Mutations of raw bytes and of plain text, which need no knowledge of a file format.

use fastrand::Rng;

use super::pick;

/// The text of a number at or next to a limit of some integer or float type.
pub fn extreme_number(rng: &mut Rng) -> String {
    let special = "0 1 -1 -0.0 0.5 1e3 2.0 1e9 1e-45 1e-320 3e38 1e39 1e308 -1e308 1e999 NaN Infinity -Infinity";
    let power = 1i128 << pick(rng, &[7, 8, 12, 16, 20, 24, 30, 31, 32, 40, 53, 56, 62, 63, 64]);
    match rng.u8(..8) {
        0..3 => pick(rng, &special.split(' ').collect::<Vec<_>>()).to_owned(),
        3 => (-power).to_string(),
        _ => (power + rng.i128(-1..=1)).to_string(),
    }
}

/// Truncates the bytes, or deletes, repeats, overwrites or flips bits in up to eight of them.
pub fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>) {
    // Headers come first, so early bytes are likelier.
    let end = rng.usize(..=bytes.len());
    let start = rng.usize(..=end);
    let span = start..bytes.len().min(start + rng.usize(1..=8));
    let replacement = match rng.u8(..6) {
        0 => {
            eprintln!("  it is cut at byte {end}");
            return bytes.truncate(end);
        }
        1 => Vec::new(),
        2 => bytes[span.clone()].repeat(pick(rng, &[2, 1000])),
        3 => vec![pick(rng, &[0, 0x7f, 0x80, 0xff]); span.len()],
        _ => bytes[span.clone()].iter().map(|byte| byte ^ (u8::from(rng.bool()) << rng.u8(..8))).collect(),
    };
    eprintln!("  the bytes {span:?} become {:?}, of {}", &replacement[..replacement.len().min(8)], replacement.len());
    bytes.splice(span, replacement);
}

/// Replaces a number or a few characters. The result holds no NUL, so it can be an argument or a variable.
pub fn mutate_text(rng: &mut Rng, text: &str) -> String {
    let mut characters: Vec<_> = text.chars().collect();
    let start = rng.usize(..=characters.len());
    let digits = characters[start..].iter().take_while(|character| character.is_ascii_digit()).count();
    let end = characters.len().min(start + if digits > 0 { digits } else { rng.usize(..4) });
    let separators =
        ["", " ", "\n", "\r", ",", ":", ".", "..", "/", "-", "+", "x", "[", "]", "(", "{}", "é", "\u{feff}"];
    let replacement = match rng.u8(..8) {
        0 => String::from_iter(&characters[start..end]).repeat(pick(rng, &[2, 20_000 / (end - start).max(1)])),
        1 => pick(rng, &separators).repeat(20_000),
        2 | 3 => extreme_number(rng),
        4 => rng.u8(..10).to_string(),
        _ => pick(rng, &separators).to_owned(),
    };
    characters.splice(start..end, replacement.chars());
    let text = String::from_iter(characters);
    eprintln!("  text becomes {:?}", format!("{text:.200}"));
    text
}
