//! The methods of Python's `str`. Its indices count characters.

use std::collections::BTreeSet;

use minijinja::Value;

use super::arguments::{bind, optional};
use super::budget::{check_item_count, check_size};
use super::value::{
    CollectionType, Result, collect, collection, expect_count, expect_integer, expect_str, failure, iterate,
};
use super::{format, methods};

#[derive(Clone, Copy)]
pub enum Alignment {
    Left,
    Center,
    Right,
}

pub fn call(text: &str, name: &str, arguments: &[Value]) -> Result<Value> {
    match name {
        "center" | "ljust" | "rjust" | "zfill" => justify(text, name, arguments).map(Value::from),
        "count" | "endswith" | "find" | "index" | "rfind" | "rindex" | "startswith" => search(text, name, arguments),
        "format" => format::method(text, arguments),
        "join" => {
            let [items] = bind(arguments, ["iterable"])?;
            let items = iterate(&items)?;
            join(&items.iter().map(expect_str).collect::<Result<Vec<_>>>()?, text).map(Value::from)
        }
        "lstrip" | "rstrip" | "strip" => strip(text, name, arguments).map(Value::from),
        "partition" | "rpartition" => partition(text, name, arguments),
        "removeprefix" | "removesuffix" => {
            let [affix] = bind(arguments, ["affix"])?;
            let affix = expect_str(&affix)?;
            let rest = if name == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) };
            Ok(Value::from(rest.unwrap_or(text)))
        }
        "replace" => {
            let [old, new, count] = bind(arguments, ["old", "new", "count"])?;
            replace(text, expect_str(&old)?, expect_str(&new)?, &count).map(Value::from)
        }
        "rsplit" | "split" => split(text, name, arguments).map(Value::from),
        "splitlines" => {
            let [keep_ends] = bind(arguments, ["keepends"])?;
            collect(split_lines(text, keep_ends.is_true())?.into_iter()).map(Value::from)
        }
        _ => {
            let result = change_case(text, name).map(Value::from).or_else(|| classify(text, name).map(Value::from));
            let result = result.ok_or_else(|| methods::unsupported("str", name))?;
            bind(arguments, []).map(|[]| result)
        }
    }
}

/// Python also counts four separators of ASCII as whitespace.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Whether `repr` writes the character as it is.
pub fn is_printable(character: char) -> bool {
    // Rust draws the same line, but escapes a combining mark if it comes first.
    character.is_ascii_graphic() || format!("a{character}").escape_debug().count() == 2
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

fn change_case(text: &str, name: &str) -> Option<String> {
    Some(match name {
        "capitalize" => capitalize(text),
        "lower" => text.to_lowercase(),
        "swapcase" => {
            let swap = |character: char| match character.is_lowercase() {
                true => character.to_uppercase().to_string(),
                false => character.to_lowercase().to_string(),
            };
            text.chars().map(swap).collect()
        }
        "title" => text.split_inclusive(|character| !is_cased(character)).map(capitalize).collect(),
        "upper" => text.to_uppercase(),
        _ => return None,
    })
}

pub fn capitalize(text: &str) -> String {
    let mut characters = text.chars();
    // A letter such as ß has two capitals, of which only the first stays one.
    let mut capitals = characters.next().into_iter().flat_map(char::to_uppercase);
    let first = capitals.next().map(String::from).unwrap_or_default();
    first + &capitals.chain(characters).collect::<String>().to_lowercase()
}

fn classify(text: &str, name: &str) -> Option<bool> {
    let all = |test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    let any = |test: fn(char) -> bool| text.chars().any(test);
    Some(match name {
        "isalnum" => all(char::is_alphanumeric),
        "isalpha" => all(char::is_alphabetic),
        "isascii" => text.is_ascii(),
        "isdecimal" | "isdigit" | "isnumeric" => all(char::is_numeric),
        "islower" => any(char::is_lowercase) && !any(char::is_uppercase),
        "isspace" => all(is_space),
        "isupper" => any(char::is_uppercase) && !any(char::is_lowercase),
        _ => return None,
    })
}

pub fn pad(text: &str, width: usize, fill: char, alignment: Alignment) -> Result<String> {
    check_size(width)?;
    let missing = width.saturating_sub(text.chars().count());
    let left = match alignment {
        Alignment::Left => 0,
        Alignment::Center => missing / 2,
        Alignment::Right => missing,
    };
    let fill = fill.to_string();
    Ok(fill.repeat(left) + text + &fill.repeat(missing - left))
}

fn justify(text: &str, name: &str, arguments: &[Value]) -> Result<String> {
    let [width, fill] = bind(arguments, ["width", "fillchar"])?;
    let width = expect_count(&width)?;
    let fill = optional(&fill, expect_str)?.unwrap_or(" ").parse().map_err(|_| failure("expected one character"))?;
    match name {
        "ljust" => pad(text, width, fill, Alignment::Left),
        "rjust" => pad(text, width, fill, Alignment::Right),
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            Ok(sign.to_owned() + &pad(digits, width.saturating_sub(sign.len()), '0', Alignment::Right)?)
        }
        _ => {
            // Unlike a format, `center` puts the spare character on the left if the width is odd.
            let length = text.chars().count();
            let has_spare_on_left = width > length && width % 2 == 1 && length.is_multiple_of(2);
            let text = pad(text, length + usize::from(has_spare_on_left), fill, Alignment::Right)?;
            pad(&text, width, fill, Alignment::Center)
        }
    }
}

/// The methods that look for a substring between two optional indices.
fn search(text: &str, name: &str, arguments: &[Value]) -> Result<Value> {
    let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
    let length = text.chars().count() as i128;
    let from_start = |index: i128| if index < 0 { (index + length).max(0) } else { index };
    let start = optional(&start, expect_integer)?.map_or(0, from_start);
    let end = optional(&end, expect_integer)?.map_or(length, from_start).min(length);
    let offset_of = |index: i128| text.char_indices().nth(index as usize).map_or(text.len(), |(offset, _)| offset);
    let part = (start <= end).then(|| &text[offset_of(start)..if end == length { text.len() } else { offset_of(end) }]);

    if let "startswith" | "endswith" = name {
        let affixes = if wanted.as_str().is_some() { vec![wanted] } else { iterate(&wanted)? };
        let affixes = affixes.iter().map(expect_str).collect::<Result<Vec<_>>>()?;
        let has =
            |part: &str, affix: &str| if name == "endswith" { part.ends_with(affix) } else { part.starts_with(affix) };
        return Ok(Value::from(part.is_some_and(|part| affixes.iter().any(|affix| has(part, affix)))));
    }
    let wanted = expect_str(&wanted)?;
    if name == "count" {
        return Ok(Value::from(part.map_or(0, |part| part.matches(wanted).count())));
    }
    let index = part.and_then(|part| {
        let offset = if name.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) }?;
        Some(start as usize + part[..offset].chars().count())
    });
    match index {
        Some(index) => Ok(Value::from(index)),
        None if name.ends_with("find") => Ok(Value::from(-1)),
        None => Err(failure(format!("{name}: the substring is not found"))),
    }
}

pub fn join(parts: &[impl AsRef<str>], separator: &str) -> Result<String> {
    let parts: Vec<_> = parts.iter().map(AsRef::as_ref).collect();
    let separators_bytes = separator.len().saturating_mul(parts.len().saturating_sub(1));
    check_size(parts.iter().map(|part| part.len()).sum::<usize>().saturating_add(separators_bytes))?;
    Ok(parts.join(separator))
}

fn strip<'a>(mut text: &'a str, name: &str, arguments: &[Value]) -> Result<&'a str> {
    let [characters] = bind(arguments, ["chars"])?;
    let characters: Option<BTreeSet<char>> = optional(&characters, expect_str)?.map(|list| list.chars().collect());
    let is_stripped = |character: char| characters.as_ref().map_or(is_space(character), |set| set.contains(&character));
    if name != "rstrip" {
        text = text.trim_start_matches(is_stripped);
    }
    if name != "lstrip" {
        text = text.trim_end_matches(is_stripped);
    }
    Ok(text)
}

fn partition(text: &str, name: &str, arguments: &[Value]) -> Result<Value> {
    let [separator] = bind(arguments, ["sep"])?;
    let separator = expect_separator(&separator)?;
    let parts = if name == "partition" {
        text.split_once(separator).map_or([text, "", ""], |(before, after)| [before, separator, after])
    } else {
        text.rsplit_once(separator).map_or(["", "", text], |(before, after)| [before, separator, after])
    };
    Ok(collection(CollectionType::Tuple, parts.map(Value::from)))
}

fn expect_separator(value: &Value) -> Result<&str> {
    Some(expect_str(value)?).filter(|separator| !separator.is_empty()).ok_or_else(|| failure("the separator is empty"))
}

/// A count for which None and any negative number mean no limit.
fn max_count(value: &Value) -> Result<usize> {
    Ok(optional(value, expect_integer)?.and_then(|count| usize::try_from(count).ok()).unwrap_or(usize::MAX))
}

pub fn replace(text: &str, old: &str, new: &str, count: &Value) -> Result<String> {
    let count = text.matches(old).take(max_count(count)?).count();
    check_size((text.len() - count * old.len()).saturating_add(count.saturating_mul(new.len())))?;
    Ok(text.replacen(old, new, count))
}

fn split(text: &str, name: &str, arguments: &[Value]) -> Result<Vec<Value>> {
    let [separator, max_splits] = bind(arguments, ["sep", "maxsplit"])?;
    let max_parts = max_count(&max_splits)?.saturating_add(1);
    let is_from_end = name == "rsplit";
    let mut parts = match optional(&separator, expect_separator)? {
        Some(separator) if is_from_end => collect(text.rsplitn(max_parts, separator))?,
        Some(separator) => collect(text.splitn(max_parts, separator))?,
        None => split_at_spaces(text, max_parts, is_from_end)?,
    };
    if is_from_end {
        parts.reverse();
    }
    Ok(parts)
}

/// Returns the parts in the order in which it splits them off. The last keeps its spaces, apart from the nearest.
fn split_at_spaces(mut rest: &str, max_parts: usize, is_from_end: bool) -> Result<Vec<Value>> {
    let mut parts = Vec::new();
    loop {
        rest = if is_from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        if rest.is_empty() {
            return Ok(parts);
        }
        let part_and_rest = if is_from_end {
            rest.rsplit_once(is_space).map(|(rest, part)| (part, rest))
        } else {
            rest.split_once(is_space)
        };
        let part;
        (part, rest) = part_and_rest.filter(|_| parts.len() + 1 < max_parts).unwrap_or((rest, ""));
        parts.push(Value::from(part));
        check_item_count(parts.len())?;
    }
}

pub fn split_lines(mut rest: &str, keep_ends: bool) -> Result<Vec<&str>> {
    let is_line_end =
        |character| matches!(character, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !rest.is_empty() {
        let (length, ending) = rest.match_indices(is_line_end).next().unwrap_or((rest.len(), ""));
        let end = length + if rest[length..].starts_with("\r\n") { 2 } else { ending.len() };
        lines.push(&rest[..if keep_ends { end } else { length }]);
        check_item_count(lines.len())?;
        rest = &rest[end..];
    }
    Ok(lines)
}
