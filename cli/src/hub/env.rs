//! Reads environment variables as Hugging Face's own tools do.

use std::path::PathBuf;

/// The variable's value. An empty one counts as unset.
pub fn text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn is_true(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str()))
}

/// The variable as a path. `~`, `$NAME` and `${NAME}` are expanded, since a container's settings pass through no shell.
pub fn path(name: &str) -> Option<PathBuf> {
    let value = text(name)?;
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    let expanded = shellexpand::full_with_context_no_errors(&value, home, |name| std::env::var(name).ok());
    Some(expanded.into_owned().into())
}
