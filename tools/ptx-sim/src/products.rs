//! The registers and shared chunks that a warp's wgmma are using.

use anyhow::{Result, ensure};

use crate::compile::{Kernel, Register};
use crate::warp::Groups;

/// The registers that an instruction names.
pub enum Uses {
    /// The assembler merges the two, so this is no access.
    Move {
        to: Register,
        from: Register,
    },
    All(Vec<Register>),
}

/// Both count from one.
#[derive(Clone, Copy, Default)]
struct LastUse {
    /// The group of the last wgmma that had the register.
    group: u32,
    /// The fence that must follow its last access by any other instruction.
    fence: u32,
}

pub struct Products {
    /// Empty in a kernel without wgmma.
    registers: Vec<LastUse>,
    pub reads: Groups<u64>,
    committed: u32,
    finished: u32,
    fences: u32,
}

impl Products {
    pub fn new(kernel: &Kernel) -> Self {
        let registers = vec![LastUse::default(); if kernel.has_wgmma { kernel.registers } else { 0 }];
        Self { registers, reads: Groups::default(), committed: 0, finished: 0, fences: 0 }
    }

    pub fn reset(&mut self) {
        self.registers.fill(LastUse::default());
        (self.reads, self.committed, self.finished, self.fences) = (Groups::default(), 0, 0, 0);
    }

    pub fn note(&mut self, uses: &Uses) -> Result<()> {
        const EARLY: &str = "a register is used before its wgmma was waited for";
        match *uses {
            _ if self.registers.is_empty() => {}
            Uses::Move { to, from } => {
                let [is_busy, brings_busy] = [to, from].map(|register| self.registers[register].group > self.finished);
                ensure!(!is_busy || brings_busy, EARLY);
                self.registers[to] = self.registers[from];
            }
            Uses::All(ref all) => {
                for &register in all {
                    ensure!(self.registers[register].group <= self.finished, EARLY);
                    self.registers[register].fence = self.fences + 1;
                }
            }
        }
        Ok(())
    }

    pub fn fence(&mut self) {
        self.fences += 1;
    }

    pub fn start(&mut self, registers: impl Iterator<Item = Register>) -> Result<()> {
        for register in registers {
            let is_fenced = self.registers[register].fence.max(1) <= self.fences;
            ensure!(is_fenced, "missing fence: no wgmma.fence has followed the last access to its registers");
            self.registers[register].group = self.committed + 1;
        }
        Ok(())
    }

    pub fn commit(&mut self) {
        self.committed += 1;
        self.reads.commit();
    }

    /// Returns the chunks that are no longer being read.
    pub fn wait(&mut self, left_open: usize) -> Vec<u64> {
        self.finished = self.finished.max(self.committed.saturating_sub(left_open as u32));
        self.reads.wait(left_open).flatten().collect()
    }
}
