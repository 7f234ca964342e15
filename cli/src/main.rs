//! The `ottava` command.

mod bench;
mod check;
mod checkpoint;
mod flags;
mod hub;
mod idle_flags;
mod output;
mod plan;
mod plot;
mod presets;
mod pretrained;
mod ranks;
mod replay;
mod text_file;
mod tolerance;
mod train;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// Runs, trains and benchmarks models on FP8 transformer layers.
///
/// Exit status: 0 for success, 1 if a check failed, 2 for bad usage or input.
#[derive(Parser)]
#[command(name = "ottava", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    shared: ranks::SharedFlags,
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
    /// Verifies, lists or rewrites a checkpoint
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
    /// Runs parity cases, and compares with what they expect
    Replay(replay::Replay),
    /// Measures speed
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Lists the layouts of --ranks on which a model trains within a budget of memory
    Plan(plan::PlanCommand),
    /// Runs every kernel and module on the device, against the CPU's scalar code
    Check(check::Check),
    /// Lists the devices, and whether each family of kernels can be used
    Report(check::Report),
}

impl Command {
    /// Whether every check passed.
    fn run(&self, shared: &ranks::Shared, typed: &idle_flags::Typed) -> Result<bool> {
        match self {
            Self::Train(train) => train.run(shared),
            Self::Eval(eval) => eval.run(shared),
            Self::Generate(generate) => generate.run(shared).map(|()| true),
            Self::Fetch(location) => location.fetch(shared).map(|()| true),
            Self::Export(export) => export.run(shared).map(|()| true),
            Self::Checkpoint(checkpoint) => checkpoint.run(shared).map(|()| true),
            Self::Replay(replay) => replay.run(shared),
            Self::Bench(bench) => bench.run(shared, typed),
            Self::Plan(plan) => plan.run(shared).map(|()| true),
            Self::Check(check) => check.run(shared),
            Self::Report(report) => report.run(shared).map(|()| true),
        }
    }
}

fn main() -> ExitCode {
    let matches = Cli::command().get_matches_from(flags::with_hyphens(std::env::args_os()));
    let Cli { command, shared } = Cli::from_arg_matches(&matches).unwrap_or_else(|cause| cause.exit());
    let typed = idle_flags::Typed::of(&matches);
    let replicas = match &command {
        Command::Train(train) => train.data_parallel,
        Command::Bench(bench) => bench.replicas(),
        _ => 1,
    };
    // The message comes before the other processes are let go, since a launcher then ends them all.
    let report = |cause: &anyhow::Error| output::log_error(format_args!("{cause:#}"));
    let passed = typed.check_command().and_then(|()| shared.connect(replicas)).inspect_err(report).and_then(|shared| {
        let passed = typed.check_device(&shared.device).and_then(|()| command.run(&shared, &typed));
        passed.inspect_err(report).inspect_err(|cause| shared.abort(&format!("{cause:#}")))
    });
    ExitCode::from(passed.map_or(2, |passed| u8::from(!passed)))
}
