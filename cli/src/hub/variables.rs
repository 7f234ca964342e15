//! Reading the environment as Hugging Face's own tools do.

use std::path::PathBuf;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str()))
}

/// With a leading `~` and each `$NAME` or `${NAME}` expanded, since a container's settings pass through no shell.
pub fn path_in(name: &str) -> Option<PathBuf> {
    let value = variable(name)?;
    let (literal, references) = value.split_at(value.find('$').unwrap_or(value.len()));
    let path = PathBuf::from(literal.to_owned() + &references.split('$').skip(1).map(expand).collect::<String>());
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(path))
}

/// `text` follows a `$`, and stays as it is unless it starts with the name of a variable.
fn expand(text: &str) -> String {
    let end = text.find(|each: char| !each.is_ascii_alphanumeric() && each != '_').unwrap_or(text.len());
    let (name, rest) = text.strip_prefix('{').and_then(|text| text.split_once('}')).unwrap_or(text.split_at(end));
    std::env::var(name).map_or_else(|_| format!("${text}"), |value| value + rest)
}
