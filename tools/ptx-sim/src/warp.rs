//! 32 threads that run together until they branch apart.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};

use crate::block::Block;
use crate::compile::{Kernel, Register};
use crate::instructions::Effect;
use crate::shared::Actor;

/// One register of each lane. Readers ignore the bits above their type's.
pub type Lanes = [u64; 32];

pub struct Warp {
    pub index: usize,
    pub registers: Vec<Lanes>,
    /// Each lane's local memory, one after another. `None` was never written.
    pub local: Vec<Option<u8>>,
    pub phase: u16,
    pub copies: [Copies; 32],
    /// The lanes that have not exited.
    pub alive: u32,
    paths: Vec<Path>,
}

/// A thread's asynchronous copies, each with its shared address and length.
#[derive(Default)]
pub struct Copies {
    pub open: Vec<(u64, usize)>,
    pub committed: VecDeque<Vec<(u64, usize)>>,
}

/// Lanes at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    next: usize,
    lanes: u32,
    waiting: bool,
}

pub fn each(mut lanes: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (lanes != 0).then(|| lanes.trailing_zeros() as usize);
        lanes &= lanes.wrapping_sub(1);
        lane
    })
}

impl Warp {
    pub fn new(index: usize, kernel: &Kernel) -> Self {
        let mut registers = vec![[0xdead_beef_dead_beef; 32]; kernel.registers];
        kernel.constants.iter().for_each(|&(register, value)| registers[register] = [value; 32]);
        Self {
            index,
            registers,
            local: vec![None; 32 * kernel.local_bytes],
            phase: 0,
            copies: Default::default(),
            alive: 0,
            paths: Vec::new(),
        }
    }

    pub fn start(&mut self, lanes: u32) {
        self.local.fill(None);
        (self.copies, self.alive, self.paths) =
            (Default::default(), lanes, vec![Path { next: 0, lanes, waiting: false }]);
    }

    pub fn actor(&self, block: &Block<'_>, lane: usize) -> Actor {
        Actor { phase: block.phase, warp_phase: self.phase, thread: (32 * self.index + lane) as u16 }
    }

    /// The lanes in which `predicate` is `value`.
    pub fn holding(&self, (predicate, value): (Register, bool)) -> u32 {
        let set = self.registers[predicate].iter().rev().fold(0, |lanes, bits| lanes << 1 | (*bits as u32 & 1));
        if value { set } else { !set }
    }

    /// Runs to the block's next barrier, and returns where that is, or to the end.
    ///
    /// The path that is furthest behind goes first, so that paths meet again where their branches join.
    pub fn run(&mut self, kernel: &Kernel, block: &mut Block<'_>) -> Result<Option<usize>> {
        while let Some(index) = (0..self.paths.len())
            .filter(|&index| !self.paths[index].waiting)
            .min_by_key(|&index| self.paths[index].next)
        {
            let Path { mut next, mut lanes, .. } = self.paths.swap_remove(index);
            self.paths.retain(|other| {
                lanes |= if other.next == next { other.lanes } else { 0 };
                other.next != next
            });
            let meeting =
                self.paths.iter().map(|path| path.next).filter(|&other| other > next).min().unwrap_or(usize::MAX);
            let at_barrier = self.follow(kernel, block, &mut next, lanes, meeting);
            let instruction = &kernel.code[next];
            if at_barrier
                .with_context(|| format!("warp {}, line {}, {}", self.index, instruction.line, instruction.opcode))?
            {
                return Ok(Some(next));
            }
        }
        let stuck = self.paths.first().map(|path| (path.lanes, &kernel.code[path.next]));
        stuck.map_or(Ok(None), |(lanes, at)| {
            anyhow::bail!(
                "divergent barrier: lanes {lanes:#x} of warp {} wait at line {}, {} for others that never come",
                self.index,
                at.line,
                at.opcode
            )
        })
    }

    /// Runs `lanes` until they branch, wait or reach `meeting`. True if the whole warp is at a block barrier.
    fn follow(
        &mut self,
        kernel: &Kernel,
        block: &mut Block<'_>,
        next: &mut usize,
        lanes: u32,
        meeting: usize,
    ) -> Result<bool> {
        while *next != meeting {
            let instruction = &kernel.code[*next];
            let active = instruction.guard.map_or(lanes, |guard| lanes & self.holding(guard));
            block.counters.instructions += 1;
            let after = *next + 1;
            match &instruction.effect {
                _ if active == 0 => {}
                Effect::Each(action) => action(self, block, active)?,
                Effect::Together(members, action) => {
                    let members = each(active).fold(0, |all, lane| all | self.registers[*members][lane] as u32);
                    ensure!(active & !members == 0, "lanes {:#x} are not in the member mask", active & !members);
                    if members & self.alive & !active != 0 {
                        self.paths.push(Path { next: *next, lanes, waiting: true });
                        return Ok(false);
                    }
                    action(self, block, active)?;
                }
                Effect::Barrier => {
                    let complete = active == self.alive;
                    self.paths.push(Path { next: if complete { after } else { *next }, lanes, waiting: !complete });
                    return Ok(complete);
                }
                Effect::Branch(target) => {
                    self.resume_at(*target, active);
                    self.resume_at(after, lanes & !active);
                    return Ok(false);
                }
                Effect::Exit => {
                    self.alive &= !active;
                    self.paths.iter_mut().for_each(|path| path.waiting = false);
                    self.resume_at(after, lanes & !active);
                    return Ok(false);
                }
            }
            *next += 1;
        }
        self.resume_at(*next, lanes);
        Ok(false)
    }

    fn resume_at(&mut self, next: usize, lanes: u32) {
        if lanes != 0 {
            self.paths.push(Path { next, lanes, waiting: false });
        }
    }
}
