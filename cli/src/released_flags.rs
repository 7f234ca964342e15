//! Holds today's flags against those that release 0071590 listed in `tests/release-0071590/flags.jsonl`.

use std::fs;

use clap::error::ErrorKind;
use clap::{Command, CommandFactory};
use serde::Deserialize;

use crate::{Cli, help};

#[derive(Debug, Deserialize)]
struct ReleasedFlag {
    /// Such as `bench gemm`. It is empty for a global flag.
    command: String,
    /// Its name and its aliases.
    names: Vec<String>,
    /// The values that it listed, with their aliases. It is empty if the flag takes a number, a path or any text.
    values: Vec<String>,
    defaults: Vec<String>,
    min_values: usize,
    /// 2 stands for any number.
    max_values: usize,
    delimiter: Option<char>,
    required: bool,
}

fn released_flags() -> Vec<ReleasedFlag> {
    let text = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/release-0071590/flags.jsonl"));
    text.unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn command_tree() -> Command {
    let mut root = help::lay_out(Cli::command());
    root.build();
    root
}

fn subcommand<'a>(root: &'a mut Command, path: &str) -> &'a mut Command {
    path.split_whitespace().fold(root, |parent, name| parent.find_subcommand_mut(name).expect(path))
}

fn find_flag<'a>(command: &'a Command, name: &str) -> &'a clap::Arg {
    let has_name = |flag: &&clap::Arg| {
        flag.get_long() == Some(name) || flag.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
    };
    command.get_arguments().find(has_name).unwrap_or_else(|| panic!("`{command}` has lost --{name}"))
}

#[test]
fn each_name_takes_as_many_values_as_it_did() {
    let mut root = command_tree();
    for released in released_flags() {
        for name in &released.names {
            let flag = find_flag(subcommand(&mut root, &released.command), name);
            let counts = flag.get_num_args().unwrap();
            assert!(counts.min_values() <= released.min_values, "{released:?}");
            assert_eq!(counts.max_values().min(2), released.max_values, "{released:?}");
            assert_eq!(flag.get_value_delimiter(), released.delimiter, "{released:?}");
            assert!(released.required || !flag.is_required_set(), "{released:?}");
            assert!(flag.is_global_set() || !released.command.is_empty(), "{released:?}");
        }
    }
}

#[test]
fn each_value_parses_in_either_letter_case() {
    let mut root = command_tree();
    for released in released_flags().into_iter().filter(|released| released.max_values > 0) {
        let command = subcommand(&mut root, &released.command);
        for value in released.values.iter().flat_map(|value| [value.clone(), value.to_uppercase()]) {
            let parsed = command.try_get_matches_from_mut(["ottava", &format!("--{}={value}", released.names[0])]);
            // clap looks for what is missing only once it has parsed what is there.
            let is_incomplete =
                |kind| [ErrorKind::MissingRequiredArgument, ErrorKind::MissingSubcommand].contains(&kind);
            assert!(parsed.as_ref().err().is_none_or(|cause| is_incomplete(cause.kind())), "{released:?}: {parsed:?}");
        }
    }
}

#[test]
fn each_default_is_the_same() {
    let mut root = command_tree();
    for released in released_flags().into_iter().filter(|released| !released.defaults.is_empty()) {
        let flag = find_flag(subcommand(&mut root, &released.command), &released.names[0]);
        let defaults: Vec<_> = flag.get_default_values().iter().map(|value| value.to_str().unwrap()).collect();
        assert_eq!(defaults.len(), released.defaults.len(), "{released:?}");
        for (now, then) in defaults.into_iter().zip(&released.defaults) {
            let ignore_case = false;
            let spells_both = |value: &clap::builder::PossibleValue| {
                value.matches(now, ignore_case) && value.matches(then, ignore_case)
            };
            let is_off_in_both = now == "false" && then == "0";
            assert!(
                now == then || is_off_in_both || flag.get_possible_values().iter().any(spells_both),
                "{released:?}"
            );
        }
    }
}
