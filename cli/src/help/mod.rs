//! Lays out each subcommand's `--help`: only the flags that it takes, in groups, and examples.
//!
//! A flag's text is its doc comment. A new flag also needs a place in `groups.rs`, and a new subcommand a line in
//! `examples.rs`.

mod examples;
mod groups;
#[cfg(test)]
mod tests;

use std::any::TypeId;

use clap::{Arg, ArgAction, Command};

use crate::explicit_flags::is_ignored;

/// The flags that choose a type, which newcomers take for one another, each with what sets it apart.
const TYPE_FLAGS: [(&str, &str); 3] = [
    ("precision", "What the linears multiply in. FP8 casts the operands of each GEMM; weights stay as they are."),
    ("dtype", "What weights and activations are held in around FP8 GEMMs. Any other precision is its own dtype."),
    ("weights", "What frozen weights are compressed to, to save memory. It goes with any precision."),
];

/// `root` with the help of every subcommand laid out. It parses what `root` does.
pub fn lay_out(root: Command) -> Command {
    let help = Arg::new("help").short('h').long("help").action(ArgAction::Help).global(true);
    let version = Arg::new("version").short('V').long("version").action(ArgAction::Version);
    let root = root
        .disable_help_flag(true)
        .disable_version_flag(true)
        .arg(help.help("Print help: -h is brief, and --help also describes each value"))
        .arg(version.help("Print the version"));
    let global_flags: Vec<_> = root.get_arguments().filter(|flag| flag.is_global_set()).cloned().collect();
    lay_out_tree(root, "", &global_flags)
}

/// `path` names `command` without the program, as in `bench gemm`.
fn lay_out_tree(mut command: Command, path: &str, global_flags: &[Arg]) -> Command {
    if !path.is_empty() {
        // clap would copy them from the root as they are, but leaves those that a subcommand has of its own.
        command = command.args(global_flags);
    }

    // A flag that is refused stays, hidden, so that its refusal can give the reason.
    let leaves = leaf_paths(&command, path);
    command = command.mut_args(|flag| {
        let is_refused = leaves.iter().any(|leaf| is_ignored(leaf, flag.get_id().as_str()));
        name_numbers(if is_refused { flag.hide(true) } else { flag })
    });

    let sections: Vec<_> = compare_type_flags(&command).into_iter().chain([examples::section(path)]).collect();
    groups::arrange(command).after_help(sections.join("\n\n")).mut_subcommands(|subcommand| {
        let path = child_path(path, &subcommand);
        lay_out_tree(subcommand, &path, global_flags)
    })
}

fn child_path(parent_path: &str, child: &Command) -> String {
    format!("{parent_path} {}", child.get_name()).trim_start().to_owned()
}

/// The commands at or below `command` that run, as opposed to those that only hold others.
fn leaf_paths(command: &Command, path: &str) -> Vec<String> {
    if !command.has_subcommands() {
        return vec![path.to_owned()];
    }
    command.get_subcommands().flat_map(|child| leaf_paths(child, &child_path(path, child))).collect()
}

/// Shows a count as `N` and a real number as `X`, where clap would repeat the flag's name.
fn name_numbers(flag: Arg) -> Arg {
    let has_default_name =
        flag.get_value_names().is_some_and(|names| *names[0] == flag.get_id().as_str().to_uppercase());
    let is_any_of = |types: &[TypeId]| types.iter().any(|number| flag.get_value_parser().type_id() == *number);
    if !has_default_name {
        flag
    } else if is_any_of(&[TypeId::of::<usize>(), TypeId::of::<u64>(), TypeId::of::<i32>()]) {
        flag.value_name("N")
    } else if is_any_of(&[TypeId::of::<f32>(), TypeId::of::<f64>()]) {
        flag.value_name("X")
    } else {
        flag
    }
}

/// Sets those of [`TYPE_FLAGS`] side by side that `command` takes. Without `--precision`, as in `export`, the others
/// have meanings of their own.
fn compare_type_flags(command: &Command) -> Option<String> {
    let takes = |name: &str| command.get_arguments().any(|flag| flag.get_long() == Some(name));
    let taken = TYPE_FLAGS.iter().filter(|(name, _)| takes(name));
    let rows: Vec<_> = taken.map(|(name, meaning)| format!("  --{name:11}{meaning}")).collect();
    (takes("precision") && rows.len() > 1).then(|| format!("{}\n{}", heading("Which type is which:"), rows.join("\n")))
}

/// `text` in the style of clap's own headings.
fn heading(text: &str) -> String {
    let style = *clap::builder::Styles::default().get_header();
    format!("{style}{text}{style:#}")
}
