//! Prints one line for each public item in a crate's rustdoc JSON, sorted by the item's path.

use std::collections::{BTreeSet, HashSet};
use std::error::Error;

use public_api::{Builder, PublicItem};

/// Traits that follow from private fields, and that the crate does not promise.
const INCIDENTAL: [&str; 5] = ["Freeze for", "Unpin for", "UnwindSafe for", "StructuralPartialEq for", "> !"];

fn main() -> Result<(), Box<dyn Error>> {
    let json = std::env::args_os().nth(1).ok_or("give the path of rustdoc's JSON")?;
    let api = Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let trait_impls: HashSet<_> =
        api.items().filter(|item| implementor(&item.to_string()).is_some()).map(PublicItem::id).collect();
    // The methods of a trait's implementation follow from its `impl` line.
    let is_implied = |item: &PublicItem| {
        item.to_string().starts_with("pub fn") && item.parent_id().is_some_and(|parent| trait_impls.contains(&parent))
    };
    let lines = api.items().filter(|item| !is_implied(item)).map(|item| shortened(&item.to_string()));
    let sorted: BTreeSet<_> =
        lines.filter(|line| is_promise(line)).map(|line| (subject(&line).to_owned(), line)).collect();
    for (_, line) in sorted {
        println!("{line}");
    }
    Ok(())
}

/// The type of a line `impl Trait for Type`.
fn implementor(line: &str) -> Option<&str> {
    Some(line.strip_prefix("impl")?.rsplit_once(" for ")?.1)
}

/// Whether a line belongs in the listing, as something that users may rely on.
fn is_promise(line: &str) -> bool {
    let is_heading = line.starts_with("impl") && implementor(line).is_none();
    let is_incidental = line.starts_with("impl !") || INCIDENTAL.iter().any(|words| line.contains(words));
    // The prelude repeats the members of what it names.
    let is_repeated = subject(line).strip_prefix("prelude::").is_some_and(|name| name.contains("::"));
    !(is_heading || is_incidental || is_repeated)
}

/// The path of what a line is about.
fn subject(line: &str) -> &str {
    const KEYWORDS: [&str; 11] =
        ["#[non_exhaustive]", "pub", "const", "unsafe", "fn", "struct", "enum", "trait", "type", "mod", "use"];
    let word = implementor(line).unwrap_or(line).split(' ').find(|word| !KEYWORDS.contains(word)).unwrap_or(line);
    word.split(['(', '<']).next().unwrap_or(word).trim_end_matches(':')
}

/// Without the crate's name and the standard library's modules, between which items move.
fn shortened(line: &str) -> String {
    let is_outside_path = |character: char| !(character.is_alphanumeric() || matches!(character, '_' | ':'));
    let shorten = |word| match str::split_once(word, "::") {
        Some(("core" | "alloc" | "std", _)) => word.rsplit("::").next().unwrap_or(word),
        Some(("ottava", path)) => path,
        _ => word,
    };
    line.split_inclusive(is_outside_path).map(shorten).collect()
}
