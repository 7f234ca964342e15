//! Writes the folder that `PTX_SIM_PROFILE` names, which `tools/estimate` reads.
//!
//! `launches.jsonl` has a line for each launch, and `N.ptx` is the text of the `N`th module.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use crate::counters::Counters;
use crate::global_memory::Traffic;
use crate::kernel::Kernel;
use crate::launch::LaunchConfig;
use crate::profile::Profile;

pub struct Profiler {
    folder: PathBuf,
    launches: File,
}

/// What is known of a launch once it has run.
pub struct ProfiledLaunch<'a> {
    pub module_index: usize,
    pub file: &'a str,
    pub kernel: &'a Kernel,
    pub config: LaunchConfig,
    pub counters: Counters,
    pub profile: &'a Profile,
    pub traffic: Vec<Traffic>,
}

impl Profiler {
    pub fn new(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        Ok(Self { launches: File::create(folder.join("launches.jsonl"))?, folder })
    }

    pub fn record_module(&self, index: usize, ptx: &str) -> io::Result<()> {
        fs::write(self.folder.join(format!("{index}.ptx")), ptx)
    }

    pub fn record_launch(&self, launch: ProfiledLaunch<'_>) -> io::Result<()> {
        let ProfiledLaunch { module_index, file, kernel, config, counters, profile, traffic } = launch;
        // For each warp, pairs of a PTX line and its count. Rust prints lists of numbers as JSON does.
        let counts_by_line = |counts: &Vec<u64>| -> Vec<[u64; 2]> {
            let pairs = kernel.code.iter().zip(counts).map(|(instruction, &count)| [instruction.line as u64, count]);
            pairs.filter(|&[_, count]| count > 0).collect()
        };
        let executions: Vec<_> = profile.executions.iter().map(counts_by_line).collect();
        let traffic: Vec<_> = traffic.iter().map(|used| [used.allocation_bytes, used.moved_bytes]).collect();
        let line = format!(
            "{{\"module\":{module_index},\"file\":\"{file}\",\"kernel\":\"{}\",\"blocks\":{},\
             \"blocks_run\":{},\"sectors\":{},\"traffic\":{traffic:?},\"executions\":{executions:?}}}\n",
            kernel.name,
            config.grid_blocks(),
            profile.blocks_run,
            counters.sectors,
        );
        (&self.launches).write_all(line.as_bytes())
    }
}
