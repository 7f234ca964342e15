//! The `ottava` command: its list of subcommands, and its exit status.

mod bench;
mod check;
mod checkpoint;
mod explicit_flags;
mod finetune;
mod flags;
mod health;
mod help;
mod hub;
mod keep_out;
mod layout_names;
mod output;
mod plan;
mod plot;
mod precision;
mod presets;
mod pretrained;
#[cfg(test)]
mod released_flags;
mod replay;
mod runtime;
mod signals;
mod text_file;
mod tolerance;
mod train;
mod training;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use ottava::CpuOptions;

use explicit_flags::ExplicitFlags;
use runtime::{GlobalFlags, OuterRanks, Runtime};
use signals::{Signal, StopSignals};
use training::RunFlags;

const EXIT_CHECK_FAILED: u8 = 1;
const EXIT_BAD_INPUT: u8 = 2;

/// Runs, fine-tunes, trains and benchmarks models on FP8 transformer layers.
///
/// Exit status: 0 for success, 1 if a check failed, 2 for bad usage or input, and 128 plus a signal's number if that
/// stopped the run.
#[derive(Parser)]
#[command(name = "ottava", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global_flags: GlobalFlags,
}

impl Cli {
    /// Parses `arguments`, of which the first is the program. A request for help also ends in an error.
    fn read(arguments: impl Iterator<Item = OsString>) -> Result<(Self, ExplicitFlags), clap::Error> {
        let matches = help::lay_out(Self::command()).try_get_matches_from(flags::hyphenate_flag_names(arguments))?;
        Ok((Self::from_arg_matches(&matches)?, ExplicitFlags::from_matches(&matches)))
    }
}

#[derive(Subcommand)]
enum Command {
    /// Trains a pretrained model, or a LoRA adapter on it, on your own data
    Finetune(Box<finetune::FinetuneFlags>),
    /// Trains a small byte-level language model, and ends with a sample
    Train(train::TrainFlags),
    /// Measures a pretrained model's perplexity on a text
    Eval(pretrained::EvalCommand),
    /// Continues a prompt with a pretrained model
    Generate(pretrained::GenerateCommand),
    /// Brings a model into the Hugging Face cache, and prints its folder
    Fetch(pretrained::ModelSource),
    /// Writes a model to a new folder, with any adapter merged
    Export(pretrained::ExportCommand),
    /// Verifies, lists or rewrites a checkpoint
    #[command(subcommand)]
    Checkpoint(checkpoint::CheckpointCommand),
    /// Runs parity cases, and compares with what they expect
    Replay(replay::ReplayCommand),
    /// Measures speed
    #[command(subcommand)]
    Bench(bench::BenchCommand),
    /// Lists the layouts of ranks on which a model trains within a budget of memory
    Plan(plan::PlanCommand),
    /// Runs every kernel and module on the device, against the CPU's scalar code
    Check(check::CheckCommand),
    /// Lists the devices, and whether each family of kernels can be used
    Report(check::ReportCommand),
}

/// How a command has ended, unless that was with an error.
enum Ending {
    /// Every check passed. A command that checks nothing passes.
    Passed,
    CheckFailed,
    Stopped(Signal),
}

impl Command {
    /// The flags of a command that trains.
    fn run_flags(&self) -> Option<&RunFlags> {
        match self {
            Self::Finetune(flags) => Some(&flags.run),
            Self::Train(flags) => Some(&flags.run),
            _ => None,
        }
    }

    /// Catches signals if the command has something to save when it gets one.
    fn stop_signals(&self) -> Result<StopSignals> {
        self.run_flags().map_or_else(|| Ok(StopSignals::default()), RunFlags::stop_signals)
    }

    fn outer_ranks(&self) -> OuterRanks {
        match self {
            Self::Bench(bench) => OuterRanks::data_parallel(bench.data_parallel_size()),
            _ => self.run_flags().map_or(OuterRanks::data_parallel(1), |flags| flags.layout.outer_ranks()),
        }
    }

    fn cpu_options(&self) -> CpuOptions {
        CpuOptions::default().int16_decoding(matches!(self, Self::Generate(flags) if flags.has_int16_decoding()))
    }

    fn run(&self, runtime: &Runtime, explicit_flags: &ExplicitFlags, signals: &StopSignals) -> Result<Ending> {
        explicit_flags.check_for_device(&runtime.device)?;
        runtime.check_command(explicit_flags.command())?;
        // A plan starts none of its ranks.
        if !matches!(self, Self::Plan(_)) {
            runtime.check_rank_count()?;
        }
        let has_passed = match self {
            Self::Finetune(flags) => return finetune::run(flags, runtime, signals),
            Self::Train(flags) => return train::run(flags, runtime, signals),
            Self::Eval(eval) => eval.run(runtime),
            Self::Generate(generate) => generate.run(runtime).map(|()| true),
            Self::Fetch(source) => source.fetch(runtime).map(|()| true),
            Self::Export(export) => return export.run(runtime),
            Self::Checkpoint(checkpoint) => checkpoint.run(runtime).map(|()| true),
            Self::Replay(replay) => replay.run(runtime),
            Self::Bench(bench) => bench.run(runtime, explicit_flags),
            Self::Plan(plan) => plan.run(runtime).map(|()| true),
            Self::Check(check) => check.run(runtime),
            Self::Report(report) => report.run(runtime).map(|()| true),
        }?;
        Ok(if has_passed { Ending::Passed } else { Ending::CheckFailed })
    }
}

fn main() -> ExitCode {
    ottava::text::silence_caught_panics();
    let (cli, explicit_flags) = Cli::read(std::env::args_os()).unwrap_or_else(|cause| cause.exit());
    let Cli { command, global_flags } = cli;

    let start = || -> Result<_> {
        explicit_flags.check_for_command()?;
        // Connecting may take minutes, so signals are caught first.
        let signals = command.stop_signals()?;
        Ok((signals, global_flags.connect(command.outer_ranks(), command.cpu_options())?))
    };
    let (signals, runtime) = match start() {
        Ok(started) => started,
        Err(cause) => {
            output::log_error(format_args!("{cause:#}"));
            return ExitCode::from(EXIT_BAD_INPUT);
        }
    };

    match command.run(&runtime, &explicit_flags, &signals) {
        Ok(Ending::Passed) => ExitCode::SUCCESS,
        Ok(Ending::CheckFailed) => ExitCode::from(EXIT_CHECK_FAILED),
        Ok(Ending::Stopped(signal)) => ExitCode::from(signal.exit_status()),
        Err(cause) => {
            // The message comes first, since a launcher kills every process as soon as one of the others exits.
            let message = format!("{cause:#}");
            output::log_error(&message);
            runtime.abort(&message);
            ExitCode::from(EXIT_BAD_INPUT)
        }
    }
}
