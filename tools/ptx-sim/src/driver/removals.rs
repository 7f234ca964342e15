//! Tries each launch again without one of its fences, waits or barriers, for `tools/ptx-sim/remove_barriers.py`.
//!
//! The file that `PTX_SIM_REMOVALS` names has a line `FILE KERNEL LINE` for each instruction that needs no more tries.
//! Each process appends those whose removal it caught.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use crate::block::OrderingInstructions;
use crate::{Gpu, Kernel, Launch};

/// In one process. An instruction that nothing needs would otherwise repeat every launch of its kernel.
const MOST_TRIES: usize = 6;

pub struct Removals {
    settled: PathBuf,
    /// For each instruction, the launches that it was tried on. Their counts of instructions tell them apart.
    tries: HashMap<String, HashSet<u64>>,
}

impl Removals {
    pub fn new(settled: PathBuf) -> Self {
        Self { settled, tries: HashMap::new() }
    }

    /// It leaves `gpu` as it is.
    pub fn try_each(
        &mut self,
        gpu: &Gpu,
        file: &str,
        kernel: &Kernel,
        launch: Launch,
        mut argument: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        let settled = fs::read_to_string(&self.settled)?;
        let settled: HashSet<_> = settled.lines().collect();
        let name = |line: usize| format!("{file} {} {}", kernel.name, line - kernel.line);
        let is_open = |name: &String| {
            !settled.contains(name.as_str()) && self.tries.get(name).is_none_or(|tries| tries.len() < MOST_TRIES)
        };
        let lines = kernel.code.iter().filter(|instruction| instruction.orders).map(|instruction| instruction.line);
        let open: Vec<_> = lines.filter(|&line| is_open(&name(line))).collect();
        if open.is_empty() {
            return Ok(());
        }
        let mut whole = OrderingInstructions::default();
        let Ok(counters) = gpu.copy().launch_with(kernel, launch, &mut argument, &mut whole) else { return Ok(()) };
        for line in open.into_iter().filter(|line| whole.reached.contains(line)) {
            if !self.tries.entry(name(line)).or_default().insert(counters.instructions) {
                continue;
            }
            let mut without = OrderingInstructions { removed: Some(line), ..Default::default() };
            if gpu.copy().launch_with(kernel, launch, &mut argument, &mut without).is_err() {
                File::options().append(true).open(&self.settled)?.write_all((name(line) + "\n").as_bytes())?;
            }
        }
        Ok(())
    }
}
