//! Mutations that know no format.

use fastrand::Rng;

use super::pick;

/// Around the ends of every integer and float type.
pub fn extreme_number(random: &mut Rng) -> String {
    let odd = "0 1 -1 -0.0 0.5 1e3 2.0 1e9 1e-45 1e-320 3e38 1e39 1e308 -1e308 1e999 NaN Infinity -Infinity";
    let power = 1i128 << pick(random, &[7, 8, 12, 16, 20, 24, 30, 31, 32, 40, 53, 56, 62, 63, 64]);
    match random.u8(..8) {
        0..3 => pick(random, &odd.split(' ').collect::<Vec<_>>()).to_owned(),
        3 => (-power).to_string(),
        _ => (power + random.i128(-1..=1)).to_string(),
    }
}

pub fn mutate(random: &mut Rng, bytes: &mut Vec<u8>) {
    // Headers come first, so early bytes are likelier.
    let end = random.usize(..=bytes.len());
    let start = random.usize(..=end);
    let span = start..bytes.len().min(start + random.usize(1..=8));
    let new = match random.u8(..6) {
        0 => {
            eprintln!("  it is cut at byte {end}");
            return bytes.truncate(end);
        }
        1 => Vec::new(),
        2 => bytes[span.clone()].repeat(pick(random, &[2, 1000])),
        3 => vec![pick(random, &[0, 0x7f, 0x80, 0xff]); span.len()],
        _ => bytes[span.clone()].iter().map(|byte| byte ^ (u8::from(random.bool()) << random.u8(..8))).collect(),
    };
    eprintln!("  the bytes {span:?} become {:?}, of {}", &new[..new.len().min(8)], new.len());
    bytes.splice(span, new);
}

/// Replaces a number or a few characters. The result holds no NUL, so it can be an argument or a variable.
pub fn mutate_text(random: &mut Rng, text: &str) -> String {
    let mut letters: Vec<_> = text.chars().collect();
    let start = random.usize(..=letters.len());
    let digits = letters[start..].iter().take_while(|letter| letter.is_ascii_digit()).count();
    let end = letters.len().min(start + if digits > 0 { digits } else { random.usize(..4) });
    let marks = ["", " ", "\n", "\r", ",", ":", ".", "..", "/", "-", "+", "x", "[", "]", "(", "{}", "é", "\u{feff}"];
    let new = match random.u8(..8) {
        0 => String::from_iter(&letters[start..end]).repeat(pick(random, &[2, 20_000 / (end - start).max(1)])),
        1 => pick(random, &marks).repeat(20_000),
        2 | 3 => extreme_number(random),
        4 => random.u8(..10).to_string(),
        _ => pick(random, &marks).to_owned(),
    };
    letters.splice(start..end, new.chars());
    let text = String::from_iter(letters);
    eprintln!("  text becomes {:?}", format!("{text:.200}"));
    text
}
