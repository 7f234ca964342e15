// `make` appends this to the release's `main.rs`, since its help shows no aliases.

/// If `LIST_FLAGS` is set, prints one line of JSON for each flag of each command, and ends the process.
fn list_flags_if_asked() {
    if std::env::var_os("LIST_FLAGS").is_some() {
        list_flags(&Cli::command(), "");
        std::process::exit(0);
    }
}

/// The global flags are listed once, under the empty `path` of the root.
fn list_flags(command: &clap::Command, path: &str) {
    let mut built = command.clone();
    built.build();
    for flag in built.get_arguments() {
        let Some(name) = flag.get_long().filter(|name| !["help", "version"].contains(name)) else { continue };
        let names = [vec![name], flag.get_all_aliases().unwrap_or_default()].concat();
        let possible_values = flag.get_possible_values();
        let values: Vec<_> = possible_values.iter().flat_map(|value| value.get_name_and_aliases()).collect();
        let defaults: Vec<_> = flag.get_default_values().iter().map(|value| value.to_string_lossy()).collect();
        let counts = flag.get_num_args().unwrap();
        let description = serde_json::json!({
            "command": path,
            "names": names,
            "values": values,
            "defaults": defaults,
            "min_values": counts.min_values(),
            "max_values": counts.max_values().min(2),
            "delimiter": flag.get_value_delimiter(),
            "required": flag.is_required_set(),
        });
        println!("{description}");
    }
    for child in command.get_subcommands() {
        list_flags(child, format!("{path} {}", child.get_name()).trim_start());
    }
}
