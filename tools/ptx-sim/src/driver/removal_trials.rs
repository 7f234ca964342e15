//! Tries each launch again without one of its fences, waits or barriers, for `tools/ptx-sim/remove_barriers.py`.
//!
//! The file that `PTX_SIM_REMOVALS` names has a line `FILE KERNEL LINE` for each instruction that needs no more trials.
//! Each process appends those whose removal made a launch fail.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use crate::block::SyncRemoval;
use crate::gpu::Gpu;
use crate::kernel::Kernel;
use crate::launch::LaunchConfig;

/// For each instruction in one process. One that nothing needs would otherwise repeat every launch of its kernel.
const MAX_TRIALS: usize = 6;

pub struct RemovalTrials {
    results_path: PathBuf,
    /// For each instruction's name, the launches that it was tried on. Their counts of instructions tell them apart.
    tried_launches: HashMap<String, HashSet<u64>>,
}

impl RemovalTrials {
    pub fn new(results_path: PathBuf) -> Self {
        Self { results_path, tried_launches: HashMap::new() }
    }

    /// Runs the trials that this launch can add, on snapshots of `gpu`. `file` is the name of the kernel's module.
    pub fn run(
        &mut self,
        gpu: &Gpu,
        file: &str,
        kernel: &Kernel,
        config: LaunchConfig,
        parameters: &[u8],
    ) -> Result<()> {
        let results = fs::read_to_string(&self.results_path)?;
        let decided_names: HashSet<_> = results.lines().collect();
        let mut candidates = Vec::new();
        for instruction in kernel.code.iter().filter(|instruction| instruction.is_sync) {
            let name = format!("{file} {} {}", kernel.name, instruction.line - kernel.line);
            let trial_count = self.tried_launches.get(&name).map_or(0, HashSet::len);
            if !decided_names.contains(name.as_str()) && trial_count < MAX_TRIALS {
                candidates.push((instruction.line, name));
            }
        }
        if candidates.is_empty() {
            return Ok(());
        }

        // A launch that fails as it is can show nothing. The real one will report it.
        let mut baseline = SyncRemoval::default();
        let Ok(counters) = gpu.snapshot().launch_packed(kernel, config, parameters, &mut baseline) else {
            return Ok(());
        };

        for (line, name) in candidates {
            if !baseline.reached_lines.contains(&line) {
                continue;
            }
            let is_new_launch = self.tried_launches.entry(name.clone()).or_default().insert(counters.instructions);
            let mut removal = SyncRemoval { removed_line: Some(line), ..SyncRemoval::default() };
            if is_new_launch && gpu.snapshot().launch_packed(kernel, config, parameters, &mut removal).is_err() {
                File::options().append(true).open(&self.results_path)?.write_all(format!("{name}\n").as_bytes())?;
            }
        }
        Ok(())
    }
}
