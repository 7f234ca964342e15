//! Each test walks the whole tree of commands, so it also covers those that are added later.

use std::collections::BTreeMap;

use clap::error::ErrorKind;
use clap::{Arg, Command, CommandFactory};

use super::examples::EXAMPLES;
use super::{TYPE_FLAGS, child_path, lay_out};
use crate::Cli;
use crate::explicit_flags::ExplicitFlags;

/// A command, as clap has it when it parses.
struct Node {
    path: String,
    command: Command,
}

impl Node {
    fn listed_flags(&self) -> impl Iterator<Item = &Arg> {
        self.command.get_arguments().filter(|flag| !flag.is_hide_set() && !flag.is_positional())
    }

    fn lists(&self, name: &str) -> bool {
        self.listed_flags().any(|flag| flag.get_long() == Some(name))
    }

    fn help(&self, help_flag: &str) -> String {
        let printed = parse(&format!("ottava {} {help_flag}", self.path)).err().expect("help ends the parsing");
        assert_eq!(printed.kind(), ErrorKind::DisplayHelp, "{printed}");
        printed.to_string()
    }
}

fn every_command() -> Vec<Node> {
    let mut root = lay_out(Cli::command());
    root.build();
    let mut nodes = Vec::new();
    let mut pending = vec![Node { path: String::new(), command: root }];
    while let Some(node) = pending.pop() {
        for child in node.command.get_subcommands().filter(|child| child.get_name() != "help") {
            pending.push(Node { path: child_path(&node.path, child), command: child.clone() });
        }
        nodes.push(node);
    }
    nodes
}

fn every_leaf() -> impl Iterator<Item = Node> {
    every_command().into_iter().filter(|node| !node.command.has_subcommands())
}

/// Splits `line` as a shell would, if it has no quotes but single ones.
fn parse(line: &str) -> Result<ExplicitFlags, clap::Error> {
    let mut words = Vec::new();
    for (index, part) in line.split('\'').enumerate() {
        let is_quoted = index % 2 == 1;
        if is_quoted { words.push(part) } else { words.extend(part.split_whitespace()) }
    }
    Cli::read(words.into_iter().map(Into::into)).map(|(_, explicit_flags)| explicit_flags)
}

#[test]
fn every_command_shows_an_example_and_every_example_parses() {
    for node in every_command() {
        for help in [node.help("-h"), node.help("--help")] {
            let (_, examples) = help.split_once("Examples:").unwrap();
            let start = format!("\n  ottava {}", node.path);
            assert!(examples.contains(&start), "give `{}` a line in help/examples.rs", node.path);
        }
    }
    for example in EXAMPLES {
        let line = example.command_line();
        let flags = parse(&line).unwrap_or_else(|cause| panic!("{line}: {cause}"));
        assert_eq!(flags.command(), example.command);
        flags.check_for_command().unwrap();
    }
}

#[test]
fn a_global_flag_is_listed_just_where_it_is_taken_and_parses_on_both_sides_of_the_command() {
    let global_flags = "--device=cpu --ranks=2 --sequence-parallel --comm=threads --timeout=1 --threads=1 \
                        --gemm=portable --attention-products=5 --seed=1 --json";
    let global_flags: Vec<_> = global_flags.split(' ').collect();
    assert_eq!(global_flags.len(), Cli::command().get_arguments().count());

    for node in every_leaf() {
        let path = &node.path;
        let example = EXAMPLES.iter().find(|example| example.command == path).unwrap();
        for flag in &global_flags {
            let name = flag[2..].split('=').next().unwrap();
            let mut lines = vec![format!("ottava {flag} {path} {}", example.arguments)];
            if !example.arguments.contains(&format!("--{name} ")) {
                lines.push(format!("{} {flag}", example.command_line()));
            }
            for line in lines {
                let flags = parse(&line).unwrap_or_else(|cause| panic!("{line}: {cause}"));
                assert!(flags.contains(name), "{line}");
                assert_eq!(flags.check_for_command().is_ok(), node.lists(name), "{line}");
            }
        }
    }
}

#[test]
fn no_help_names_a_flag_that_its_command_does_not_list() {
    for node in every_leaf() {
        let help = node.help("--help");
        // What is in backticks belongs to another command.
        let own_text: String = help.split('`').step_by(2).collect();
        let words = own_text.split(|character: char| !character.is_ascii_alphanumeric() && character != '-');
        for name in words.filter_map(|word| word.strip_prefix("--")) {
            assert!(node.lists(name), "the help of `{}` names --{name}", node.path);
        }
    }
}

#[test]
fn every_flag_has_a_group_and_a_description() {
    for node in every_command() {
        for flag in node.listed_flags() {
            assert!(flag.get_help_heading().is_some(), "give {flag} of `{}` a place in help/groups.rs", node.path);
            let text = flag.get_help().map(ToString::to_string).unwrap_or_default();
            assert!(!text.is_empty() && !text.starts_with('['), "describe {flag} of `{}`", node.path);
        }
    }
}

#[test]
fn the_flags_for_types_are_side_by_side_with_their_values_described() {
    for node in every_leaf() {
        let help = node.help("--help");
        let names: Vec<_> = TYPE_FLAGS.iter().map(|&(name, _)| name).filter(|name| node.lists(name)).collect();
        let listed: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next()).collect();
        assert!(names.is_empty() || listed.windows(names.len()).any(|run| run == names), "{help}");

        for flag in node.listed_flags().filter(|flag| names.contains(&flag.get_long().unwrap())) {
            for value in flag.get_possible_values() {
                assert!(value.get_help().is_some(), "describe {} of {flag} in `{}`", value.get_name(), node.path);
            }
        }
        if node.lists("precision") && names.len() > 1 {
            let (_, comparison) = help.split_once("Which type is which:").unwrap();
            assert!(names.iter().all(|name| comparison.contains(&format!("\n  --{name} "))), "{help}");
        }
    }
}

/// Each of `spellings` is a name with its hidden aliases. No alias may be listed anywhere, or stand for two names.
fn assert_one_spelling(spellings: &[(String, Vec<String>)]) {
    let mut name_by_spelling = BTreeMap::new();
    for (name, aliases) in spellings {
        for spelling in aliases.iter().chain([name]) {
            assert_eq!(*name_by_spelling.entry(spelling).or_insert(name), name, "both stand for {spelling}");
        }
    }
}

#[test]
fn one_thing_has_one_spelling() {
    let mut flags = Vec::new();
    let mut values = Vec::new();
    for node in every_command() {
        for flag in node.listed_flags() {
            assert!(flag.get_visible_aliases().is_none_or(|aliases| aliases.is_empty()), "{flag}");
            let aliases = flag.get_all_aliases().unwrap_or_default().into_iter().map(str::to_owned).collect();
            flags.push((flag.get_long().unwrap().to_owned(), aliases));
            for value in flag.get_possible_values() {
                values.push((value.get_name().to_owned(), value.get_name_and_aliases().map(str::to_owned).collect()));
            }
        }
    }
    assert_one_spelling(&flags);
    assert_one_spelling(&values);
}
