//! Refuses flags that the user gave, but that the command or its device would ignore.
//!
//! `--device`, `--threads` and `--seed` are accepted everywhere, so that a script can give them to every command.

use anyhow::{Result, bail, ensure};
use clap::ArgMatches;
use clap::parser::ValueSource;
use ottava::Device;

use crate::runtime::is_gpu;

/// Flags that some commands accept, because they share them with others, but never read. Their help leaves
/// these out.
struct IgnoredFlags {
    commands: &'static [&'static str],
    flags: &'static [&'static str],
    /// Completes "does nothing for the command, which ...".
    reason: &'static str,
}

const IGNORED_FLAGS: [IgnoredFlags; 13] = [
    IgnoredFlags {
        commands: &["fetch", "bench compare"],
        flags: &["ranks", "sequence-parallel", "comm", "timeout", "gemm"],
        reason: "runs nothing on a device",
    },
    IgnoredFlags { commands: &["plan"], flags: &["comm", "timeout", "gemm"], reason: "runs nothing on a device" },
    IgnoredFlags { commands: &["plan"], flags: &["sequence-parallel"], reason: "compares layouts with and without it" },
    IgnoredFlags {
        commands: &["plan"],
        flags: &["fast-accumulation", "margin", "no-stochastic-rounding"],
        reason: "counts the same operations and bytes either way",
    },
    IgnoredFlags { commands: &["plan"], flags: &["fp8-attention"], reason: "counts attention in --dtype" },
    IgnoredFlags { commands: &["generate"], flags: &["fp8-attention"], reason: "attends through a KV cache" },
    IgnoredFlags { commands: &["bench dist-inference"], flags: &["fp8-attention"], reason: "runs no attention" },
    IgnoredFlags {
        commands: &["eval", "generate", "bench dist-inference"],
        flags: &["no-hadamard-transform", "no-stochastic-rounding"],
        reason: "computes no gradients",
    },
    IgnoredFlags {
        commands: &["export", "checkpoint inspect", "checkpoint reshard"],
        flags: &["sequence-parallel"],
        reason: "handles only weights",
    },
    IgnoredFlags { commands: &["export"], flags: &["no-weight-check"], reason: "handles only weights" },
    IgnoredFlags {
        commands: &["bench gemm", "bench kernels", "bench collectives", "bench dist-inference"],
        flags: &["sequence-parallel"],
        reason: "shards no sequence",
    },
    IgnoredFlags {
        commands: &["checkpoint inspect", "checkpoint reshard", "bench kernels", "bench collectives"],
        flags: &["gemm", "tune"],
        reason: "runs no GEMM",
    },
    IgnoredFlags {
        commands: &[
            "eval",
            "generate",
            "fetch",
            "export",
            "checkpoint inspect",
            "checkpoint reshard",
            "plan",
            "report",
            "bench gemm",
            "bench collectives",
            "bench dist-inference",
            "bench compare",
        ],
        flags: &["attention-products"],
        reason: "runs no backward pass of attention",
    },
];
const GPU_ONLY_FLAGS: [&str; 5] = ["gemm", "attention-products", "tune", "graph", "fast-accumulation"];

/// Whether `command`, such as `bench gemm`, refuses the flag that clap knows as `id`.
pub fn is_ignored(command: &str, id: &str) -> bool {
    let flag = flag_name(id);
    IGNORED_FLAGS.iter().any(|ignored| ignored.commands.contains(&command) && ignored.flags.contains(&flag.as_str()))
}

fn flag_name(id: &str) -> String {
    id.replace('_', "-")
}

/// The flags that were given on the command line, as opposed to those that have their defaults.
pub struct ExplicitFlags {
    /// With its subcommand, as in `bench gemm`.
    command: String,
    /// Without their leading `--`.
    flags: Vec<String>,
}

impl ExplicitFlags {
    pub fn from_matches(mut matches: &ArgMatches) -> Self {
        let mut command_names = Vec::new();
        while let Some((name, subcommand_matches)) = matches.subcommand() {
            command_names.push(name);
            matches = subcommand_matches;
        }
        let flags = matches
            .ids()
            .filter(|id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine))
            .map(|id| flag_name(id.as_str()))
            .collect();
        Self { command: command_names.join(" "), flags }
    }

    pub fn command(&self) -> &str {
        &self.command
    }

    pub fn contains(&self, flag: &str) -> bool {
        self.flags.iter().any(|given| given == flag)
    }

    /// Fails if any of `ignored_flags` was given. `reason` says why the command would ignore it.
    pub fn refuse(&self, ignored_flags: &[&str], reason: &str) -> Result<()> {
        if let Some(flag) = ignored_flags.iter().find(|flag| self.contains(flag)) {
            bail!("--{flag} does nothing for `{}`, which {reason}; leave it out", self.command);
        }
        Ok(())
    }

    pub fn check_for_command(&self) -> Result<()> {
        for IgnoredFlags { commands, flags, reason } in IGNORED_FLAGS {
            if commands.contains(&self.command.as_str()) {
                self.refuse(flags, reason)?;
            }
        }
        ensure!(
            !(self.contains("tune") && self.contains("gemm")),
            "--gemm leaves --tune nothing to choose; use one of them"
        );
        Ok(())
    }

    pub fn check_for_device(&self, device: &Device) -> Result<()> {
        if let Some(flag) = GPU_ONLY_FLAGS.iter().find(|flag| self.contains(flag)) {
            ensure!(is_gpu(device), "--{flag} needs a GPU, but the device is {device}");
        }
        Ok(())
    }
}
