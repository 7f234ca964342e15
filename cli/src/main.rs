//! The `ottava` command.

mod bench;
mod check;
mod flags;
mod hub;
mod output;
mod pretrained;
mod replay;
mod text_file;
mod train;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs, trains and benchmarks models on FP8 transformer layers.
///
/// Exit status: 0 for success, 1 if a check failed, 2 for bad usage or input.
#[derive(Parser)]
#[command(name = "ottava", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    shared: flags::Shared,
}

#[derive(Subcommand)]
enum Command {
    /// Trains a small byte-level language model, and ends with a sample
    Train(train::Train),
    /// Measures a pretrained model's perplexity on a text
    Eval(pretrained::Eval),
    /// Continues a prompt with a pretrained model
    Generate(pretrained::Generate),
    /// Brings a model into the Hugging Face cache, and prints its folder
    Fetch(pretrained::Location),
    /// Writes a model to a new folder, with any adapter merged
    Export(pretrained::Export),
    /// Runs parity cases, and compares with what they expect
    Replay(replay::Replay),
    /// Measures speed
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Runs every kernel and module on the device, against the CPU's scalar code
    Check,
    /// Lists the devices, and whether each family of kernels can be used
    Report,
}

fn main() -> ExitCode {
    let Cli { command, shared } = Cli::parse_from(flags::with_hyphens(std::env::args_os()));
    let passed = match command {
        Command::Train(train) => train.run(&shared),
        Command::Eval(eval) => eval.run(&shared),
        Command::Generate(generate) => generate.run(&shared).map(|()| true),
        Command::Fetch(location) => location.fetch(&shared).map(|()| true),
        Command::Export(export) => export.run(&shared).map(|()| true),
        Command::Replay(replay) => replay.run(&shared),
        Command::Bench(bench) => bench.run(&shared).map(|()| true),
        Command::Check => check::check(&shared),
        Command::Report => check::report(&shared).map(|()| true),
    };
    match passed {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(cause) => {
            output::log(format_args!("error: {cause:#}"));
            ExitCode::from(2)
        }
    }
}
