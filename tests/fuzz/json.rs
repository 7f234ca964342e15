//! Mutations of JSON that mostly keep its syntax, so that they get past the parser.

use std::fmt;

use fastrand::Rng;
use serde_json::Value;

use super::bytes::{extreme_number, mutate_text};
use super::pick;

/// A JSON tree. Unlike a `Value`, it can hold a key twice, and text that is no JSON.
#[derive(Clone)]
enum Json {
    Literal(String),
    /// An object or a list. The members of a list have keys too, which are not written.
    Container {
        is_list: bool,
        members: Vec<(String, Json)>,
    },
}

impl From<&Value> for Json {
    fn from(value: &Value) -> Self {
        let mut members: Vec<_> = match value {
            Value::Array(items) => items.iter().map(|item| (String::new(), item.into())).collect(),
            Value::Object(items) => items.iter().map(|(key, item)| (key.clone(), item.into())).collect(),
            scalar => return Self::Literal(scalar.to_string()),
        };
        // The order of a map depends on serde_json's features, and a seed's input must not.
        members.sort_by(|(a, _), (b, _)| a.cmp(b));
        Self::Container { is_list: value.is_array(), members }
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (is_list, members) = match self {
            Self::Literal(text) => return f.write_str(text),
            Self::Container { is_list, members } => (*is_list, members),
        };
        f.write_str(if is_list { "[" } else { "{" })?;
        for (index, (key, value)) in members.iter().enumerate() {
            let key = if is_list { String::new() } else { format!("{}:", Value::from(key.as_str())) };
            write!(f, "{}{key}{value}", if index > 0 { "," } else { "" })?;
        }
        f.write_str(if is_list { "]" } else { "}" })
    }
}

fn parse(bytes: &[u8]) -> Json {
    (&serde_json::from_slice::<Value>(bytes).unwrap()).into()
}

/// Makes one to three changes.
pub fn mutate(rng: &mut Rng, bytes: &[u8], donors: &[&[u8]]) -> String {
    let mut json = parse(bytes);
    for _ in 0..pick(rng, &[1, 1, 1, 2, 3]) {
        let donor = parse(rng.choice(donors).map_or(bytes, |donor| donor));
        mutate_within(rng, &mut json, Some(&donor), "");
    }
    json.to_string()
}

/// Changes one line of JSONL. The other lines are its donors.
pub fn mutate_line(rng: &mut Rng, bytes: &[u8]) -> String {
    let text = str::from_utf8(bytes).unwrap();
    let donors: Vec<_> = text.lines().map(str::as_bytes).collect();
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    let index = rng.usize(..lines.len());
    lines[index] = mutate(rng, donors[index], &donors);
    lines.join("\n")
}

/// Makes one change at or below `json`. `donor` is what another file has at the same `path`.
fn mutate_within(rng: &mut Rng, json: &mut Json, donor: Option<&Json>, path: &str) {
    // Replacing the root teaches little, so that is rare.
    let replaces_whole_value = rng.u8(..if path.is_empty() { 100 } else { 6 }) == 0;
    let members = match json {
        Json::Container { members, .. } if !replaces_whole_value && !members.is_empty() => members,
        _ => {
            *json = Json::Literal(mutate_literal(rng, json.to_string()));
            return eprintln!("  {path:.200} becomes {:.200}", json.to_string());
        }
    };
    let donor_members = if let Some(Json::Container { members, .. }) = donor { &members[..] } else { &[] };
    let index = rng.usize(..members.len());
    let other_index = rng.usize(..members.len());
    let key = members[index].0.clone();
    let member_path = format!("{path}/{key}");
    match rng.u8(..20) {
        0 => {
            eprintln!("  {member_path:.200} is dropped");
            members.remove(index);
        }
        1 => {
            let (other_key, other_value) = members[other_index].clone();
            eprintln!("  {member_path:.200} comes again, with the value of {other_key:.200}");
            members.push((key, other_value));
        }
        2 => members[index].0 = mutate_text(rng, &key),
        3..6 if !donor_members.is_empty() => {
            let (key, mut value) = donor_members[rng.usize(..donor_members.len())].clone();
            eprintln!("  {path:.200}/{key} is set to {:.200}", value.to_string());
            if rng.bool() {
                mutate_within(rng, &mut value, None, &format!("{path}/{key}"));
            }
            members.retain(|(existing, _)| key.is_empty() || *existing != key);
            members.push((key, value));
        }
        _ => {
            let donor = donor_members.iter().find(|(donor_key, _)| *donor_key == key).map(|(_, value)| value);
            mutate_within(rng, &mut members[index].1, donor, &member_path);
        }
    }
}

/// The text that replaces the JSON text `old`: nested deeply, of another type, or of another value.
fn mutate_literal(rng: &mut Rng, old: String) -> String {
    match (rng.u8(..16), serde_json::from_str(&old).unwrap_or(Value::Null)) {
        (0, _) => {
            let (open, close) = pick(rng, &[("[", "]"), ("{\"a\":", "}")]);
            let depth = pick(rng, &[1, 120, 50_000]);
            format!("{}{old}{}", open.repeat(depth), close.repeat(depth))
        }
        (1, _) => Value::from(old).to_string(),
        (2 | 3, _) => pick(rng, &["null", "null", "true", "false", "\"\"", "[]", "{}", "[null]", "[0,0]"]).to_owned(),
        (4..12, Value::String(text)) => Value::from(mutate_text(rng, &text)).to_string(),
        (4..12, Value::Bool(flag)) => (!flag).to_string(),
        (4..9, Value::Number(number)) => {
            let number = number.as_f64().unwrap();
            pick(rng, &[number + 1.0, number - 1.0, number * 2.0, number / 2.0, number * number]).to_string()
        }
        _ => extreme_number(rng),
    }
}
