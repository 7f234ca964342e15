//! Refusing the flags that a command or its device would ignore.
//!
//! `--device`, `--threads` and `--seed` pass everywhere, so that a script can give them to every command.

use anyhow::{Result, bail, ensure};
use clap::ArgMatches;
use clap::parser::ValueSource;
use ottava::Device;

/// Commands, the flags that they take along with others but do not read, and why not.
const IDLE: [(&[&str], &[&str], &str); 7] = [
    (
        &["fetch", "bench compare"],
        &["ranks", "sequence-parallel", "comm", "timeout", "gemm"],
        "runs nothing on a device",
    ),
    (&["plan"], &["comm", "timeout", "gemm"], "runs nothing on a device"),
    (&["plan"], &["sequence-parallel"], "compares layouts with and without it"),
    (&["plan"], &["fast-accumulation"], "counts the same operations and bytes either way"),
    (&["export", "checkpoint inspect", "checkpoint reshard"], &["sequence-parallel"], "handles only weights"),
    (
        &["bench gemm", "bench kernels", "bench collectives", "bench dist-inference"],
        &["sequence-parallel"],
        "shards no sequence",
    ),
    (
        &["checkpoint inspect", "checkpoint reshard", "bench kernels", "bench collectives"],
        &["gemm", "tune"],
        "runs no GEMM",
    ),
];
const FOR_GPUS: [&str; 4] = ["gemm", "tune", "graph", "fast-accumulation"];

/// A command with its subcommand, and the flags that were typed for it.
pub struct Typed {
    command: String,
    flags: Vec<String>,
}

impl Typed {
    pub fn of(mut matches: &ArgMatches) -> Self {
        let mut names = Vec::new();
        while let Some((name, inner)) = matches.subcommand() {
            names.push(name);
            matches = inner;
        }
        let typed = matches.ids().filter(|id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine));
        Self { command: names.join(" "), flags: typed.map(|id| id.as_str().replace('_', "-")).collect() }
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|typed| typed == flag)
    }

    pub fn refuse<'a>(&self, idle: impl IntoIterator<Item = &'a &'a str>, reason: &str) -> Result<()> {
        match idle.into_iter().find(|flag| self.has(flag)) {
            Some(flag) => bail!("--{flag} does nothing for `{}`, which {reason}; leave it out", self.command),
            None => Ok(()),
        }
    }

    pub fn check_command(&self) -> Result<()> {
        for (_, flags, reason) in IDLE.iter().filter(|row| row.0.contains(&self.command.as_str())) {
            self.refuse(*flags, reason)?;
        }
        ensure!(!(self.has("tune") && self.has("gemm")), "--gemm leaves --tune nothing to choose; use one of them");
        Ok(())
    }

    pub fn check_device(&self, device: &Device) -> Result<()> {
        match FOR_GPUS.iter().find(|flag| self.has(flag)) {
            Some(flag) if device.card_name().is_none() => bail!("--{flag} needs a GPU, but the device is {device}"),
            _ => Ok(()),
        }
    }
}
