//! Tracks the registers and the shared memory that a warp's pending wgmma are using.
//!
//! A register of a wgmma may not be touched until that was waited for, and a wgmma may use a register only if a
//! `wgmma.fence` has followed the last other access to it.

use anyhow::{Result, ensure};

use crate::async_groups::AsyncGroups;
use crate::registers::Register;

/// The registers that an instruction accesses.
pub enum RegisterUse {
    /// A `mov` between two registers. The assembler merges the two, so it is no access.
    Move { destination: Register, source: Register },
    /// Any other instruction, with all the registers that it reads or writes.
    Access(Vec<Register>),
}

/// Groups and fences are numbered from one, so that zero means none.
#[derive(Clone, Copy, Default)]
struct RegisterState {
    /// The commit group of the last wgmma that used the register.
    group: u32,
    /// The `wgmma.fence` that must follow its last access by any other instruction.
    required_fence: u32,
}

#[derive(Default)]
pub struct WgmmaTracker {
    /// Empty in a kernel without wgmma.
    registers: Vec<RegisterState>,
    /// The addresses of the chunks of shared memory that are being read.
    pub shared_reads: AsyncGroups<u64>,
    committed_groups: u32,
    completed_groups: u32,
    fences: u32,
}

impl WgmmaTracker {
    pub fn new(register_count: usize) -> Self {
        Self { registers: vec![RegisterState::default(); register_count], ..Self::default() }
    }

    /// Forgets everything, for the next block.
    pub fn reset(&mut self) {
        *self = Self::new(self.registers.len());
    }

    /// Checks and records the registers of an instruction other than wgmma.
    #[inline]
    pub fn record_use(&mut self, register_use: &RegisterUse) -> Result<()> {
        const TOO_EARLY: &str = "a register is used before its wgmma was waited for";
        if self.registers.is_empty() {
            return Ok(());
        }
        match *register_use {
            RegisterUse::Move { destination, source } => {
                ensure!(!self.is_pending(destination) || self.is_pending(source), TOO_EARLY);
                self.registers[destination] = self.registers[source];
            }
            RegisterUse::Access(ref registers) => {
                for &register in registers {
                    ensure!(!self.is_pending(register), TOO_EARLY);
                    self.registers[register].required_fence = self.fences + 1;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn is_pending(&self, register: Register) -> bool {
        self.registers[register].group > self.completed_groups
    }

    pub fn fence(&mut self) {
        self.fences += 1;
    }

    /// Checks and records that a wgmma starts to use `registers`.
    pub fn start_wgmma(&mut self, registers: &[Register]) -> Result<()> {
        for &register in registers {
            // Even a register that nothing has touched needs the warp's first fence.
            let is_fenced = self.registers[register].required_fence.max(1) <= self.fences;
            ensure!(is_fenced, "missing fence: no wgmma.fence has followed the last access to its registers");
            self.registers[register].group = self.committed_groups + 1;
        }
        Ok(())
    }

    pub fn commit(&mut self) {
        self.committed_groups += 1;
        self.shared_reads.commit();
    }

    /// Completes all but the newest `max_pending` groups, and returns the addresses of the chunks that they read.
    pub fn wait(&mut self, max_pending: usize) -> impl Iterator<Item = u64> {
        self.completed_groups = self.completed_groups.max(self.committed_groups.saturating_sub(max_pending as u32));
        self.shared_reads.wait(max_pending)
    }
}
