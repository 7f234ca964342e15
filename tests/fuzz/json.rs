//! Mutations of JSON values.

use std::fmt;

use fastrand::Rng;
use serde_json::Value;

use super::bytes::{extreme_number, mutate_text};
use super::pick;

/// Unlike a `Value`, it can hold a key twice, and text that is no JSON.
#[derive(Clone)]
enum Json {
    Literal(String),
    /// The keys of a list are not written.
    Group {
        is_list: bool,
        members: Vec<(String, Json)>,
    },
}

impl From<&Value> for Json {
    fn from(value: &Value) -> Self {
        let mut members: Vec<_> = match value {
            Value::Array(all) => all.iter().map(|each| (String::new(), each.into())).collect(),
            Value::Object(all) => all.iter().map(|(key, each)| (key.clone(), each.into())).collect(),
            other => return Self::Literal(other.to_string()),
        };
        // The order of a map depends on serde_json's features, and a seed's input must not.
        members.sort_by(|a, b| a.0.cmp(&b.0));
        Self::Group { is_list: value.is_array(), members }
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (is_list, members) = match self {
            Self::Literal(text) => return f.write_str(text),
            Self::Group { is_list, members } => (*is_list, members),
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
pub fn mutate(random: &mut Rng, bytes: &[u8], donors: &[&[u8]]) -> String {
    let mut json = parse(bytes);
    for _ in 0..pick(random, &[1, 1, 1, 2, 3]) {
        let donor = parse(random.choice(donors).map_or(bytes, |donor| donor));
        change_within(random, &mut json, Some(&donor), "");
    }
    json.to_string()
}

/// `donor` is what another file has at the same `path`.
fn change_within(random: &mut Rng, json: &mut Json, donor: Option<&Json>, path: &str) {
    let replaces = random.u8(..if path.is_empty() { 100 } else { 6 }) == 0;
    let members = match json {
        Json::Group { members, .. } if !replaces && !members.is_empty() => members,
        _ => {
            *json = Json::Literal(changed(random, json.to_string()));
            return eprintln!("  {path:.200} becomes {:.200}", json.to_string());
        }
    };
    let offered = if let Some(Json::Group { members, .. }) = donor { &members[..] } else { &[] };
    let index = random.usize(..members.len());
    let other = random.usize(..members.len());
    let key = members[index].0.clone();
    let inner = format!("{path}/{}", members[index].0);
    match random.u8(..20) {
        0 => {
            eprintln!("  {inner:.200} is dropped");
            members.remove(index);
        }
        1 => {
            eprintln!("  {inner:.200} comes again, with the value of {:.200}", members[other].0);
            members.push((key, members[other].1.clone()));
        }
        2 => members[index].0 = mutate_text(random, &key),
        3..6 if !offered.is_empty() => {
            let (key, mut value) = offered[random.usize(..offered.len())].clone();
            eprintln!("  {path:.200}/{key} is set to {:.200}", value.to_string());
            if random.bool() {
                change_within(random, &mut value, None, &format!("{path}/{key}"));
            }
            members.retain(|member| key.is_empty() || member.0 != key);
            members.push((key, value));
        }
        _ => {
            let donor = offered.iter().find(|member| member.0 == key).map(|member| &member.1);
            change_within(random, &mut members[index].1, donor, &inner);
        }
    }
}

fn changed(random: &mut Rng, old: String) -> String {
    match (random.u8(..16), serde_json::from_str(&old).unwrap_or(Value::Null)) {
        (0, _) => {
            let (open, close) = pick(random, &[("[", "]"), ("{\"a\":", "}")]);
            let depth = pick(random, &[1, 120, 50_000]);
            format!("{}{old}{}", open.repeat(depth), close.repeat(depth))
        }
        (1, _) => Value::from(old).to_string(),
        (2 | 3, _) => {
            pick(random, &["null", "null", "true", "false", "\"\"", "[]", "{}", "[null]", "[0,0]"]).to_owned()
        }
        (4..12, Value::String(text)) => Value::from(mutate_text(random, &text)).to_string(),
        (4..12, Value::Bool(flag)) => (!flag).to_string(),
        (4..9, Value::Number(number)) => {
            let number = number.as_f64().unwrap();
            pick(random, &[number + 1.0, number - 1.0, number * 2.0, number / 2.0, number * number]).to_string()
        }
        _ => extreme_number(random),
    }
}
