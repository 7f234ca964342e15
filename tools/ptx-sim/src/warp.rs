//! 32 threads that run together until they branch apart.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};

use crate::block::Block;
use crate::clock::{Actor, Clock, Now};
use crate::compile::{Kernel, Register};
use crate::instructions::Effect;
use crate::products::{Products, Uses};

/// One register of each lane. Readers ignore the bits above their type's.
pub type Lanes = [u64; 32];

/// An unlikely value in any type. Its bytes are equal, which makes filling fast.
const NEVER_WRITTEN: u64 = u64::from_ne_bytes([0xdf; 8]);

pub struct Warp {
    pub index: usize,
    pub registers: Vec<Lanes>,
    /// Each lane's local memory, one after another. `None` was never written.
    pub local: Vec<Option<u8>>,
    pub phase: u16,
    /// The lanes that have used shared memory since all last met.
    pub lanes_out_of_step: u32,
    time: u32,
    pub clock: Clock,
    pub copies: [Copies; 32],
    /// The shared chunks that each lane's bulk stores read.
    pub stores: [Groups<u64>; 32],
    pub products: Products,
    /// How many each lane may use.
    pub allowed_registers: u32,
    /// Whether its next wait with a time limit fails.
    pub times_out: bool,
    /// The lanes that have not exited.
    pub alive: u32,
    paths: Vec<Path>,
}

/// Asynchronous operations, which are committed in groups and waited for in order.
pub struct Groups<T> {
    pub open: Vec<T>,
    committed: VecDeque<Vec<T>>,
}

/// A thread's asynchronous copies, each with its shared address and length.
pub type Copies = Groups<(u64, usize)>;

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self { open: Vec::new(), committed: VecDeque::new() }
    }
}

impl<T> Groups<T> {
    pub fn commit(&mut self) {
        self.committed.push_back(std::mem::take(&mut self.open));
    }

    /// Ends all but the newest `left_open` groups.
    pub fn wait(&mut self, left_open: usize) -> impl Iterator<Item = Vec<T>> {
        self.committed.drain(..self.committed.len().saturating_sub(left_open))
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.committed.iter().all(Vec::is_empty)
    }
}

/// Why a warp is not running.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Ready,
    /// It will try the instruction on this line again.
    Blocked(usize),
    /// Without a `count` of threads the barrier is the whole block's. If there is a `line`, all must come to it.
    AtBarrier {
        number: usize,
        count: Option<u32>,
        line: Option<usize>,
        waits: bool,
    },
    Ended,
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
    /// Only the room of `registers` is used.
    pub fn new(index: usize, kernel: &Kernel, mut registers: Vec<Lanes>) -> Self {
        registers.resize(kernel.registers.max(registers.len()), [0; 32]);
        registers[..kernel.registers].as_flattened_mut().fill(NEVER_WRITTEN);
        kernel.constants.iter().for_each(|&(register, value)| registers[register] = [value; 32]);
        Self {
            index,
            registers,
            local: vec![None; 32 * kernel.local_bytes],
            phase: 0,
            lanes_out_of_step: 0,
            time: 0,
            clock: Clock::default(),
            copies: Default::default(),
            stores: Default::default(),
            products: Products::new(kernel),
            allowed_registers: 0,
            times_out: false,
            alive: 0,
            paths: Vec::new(),
        }
    }

    pub fn start(&mut self, lanes: u32, registers: u32) {
        self.local.fill(None);
        self.products.reset();
        self.lanes_out_of_step = 0;
        (self.time, self.clock, self.stores, self.allowed_registers) =
            (1, Clock::default(), Default::default(), registers);
        (self.copies, self.alive, self.paths) =
            (Default::default(), lanes, vec![Path { next: 0, lanes, waiting: false }]);
    }

    pub fn now(&self, lane: usize) -> Now<'_> {
        let actor = Actor { time: self.time, warp_phase: self.phase, thread: (32 * self.index + lane) as u16 };
        Now { actor, clock: &self.clock }
    }

    /// What whoever hears from this warp now may rely on. It speaks for all its lanes.
    pub fn release(&mut self, block: &mut Block<'_>) -> &Clock {
        block.time += 1;
        self.clock.done[self.index] = std::mem::replace(&mut self.time, block.time);
        &self.clock
    }

    /// Lets wgmma and TMA see all that this warp knows of. It does not order the warp's lanes among themselves.
    pub fn fence_proxy(&mut self, block: &mut Block<'_>) {
        block.time += 1;
        self.clock.fenced = std::array::from_fn(|agent| self.clock.done[agent]);
        self.clock.fenced[self.index] = std::mem::replace(&mut self.time, block.time);
    }

    pub fn is_settled(&self) -> bool {
        self.products.reads.is_empty()
            && self.stores.iter().all(Groups::is_empty)
            && self.copies.iter().all(Groups::is_empty)
    }

    /// The lanes in which `predicate` is `value`.
    pub fn holding(&self, (predicate, value): (Register, bool)) -> u32 {
        let set = self.registers[predicate].iter().rev().fold(0, |lanes, bits| lanes << 1 | (*bits as u32 & 1));
        if value { set } else { !set }
    }

    /// Runs until it must wait for another warp, or to the end.
    ///
    /// The path that is furthest behind goes first, so that paths meet again where their branches join.
    pub fn run(&mut self, kernel: &Kernel, block: &mut Block<'_>) -> Result<Stop> {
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
            let stop = self.follow(kernel, block, &mut next, lanes, meeting);
            let instruction = &kernel.code[next];
            if let Some(stop) =
                stop.with_context(|| format!("warp {}, line {}, {}", self.index, instruction.line, instruction.opcode))?
            {
                return Ok(stop);
            }
        }
        let stuck = self.paths.first().map(|path| (path.lanes, &kernel.code[path.next]));
        stuck.map_or(Ok(Stop::Ended), |(lanes, at)| {
            anyhow::bail!(
                "divergent barrier: lanes {lanes:#x} of warp {} wait at line {}, {} for others that never come",
                self.index,
                at.line,
                at.opcode
            )
        })
    }

    /// Runs `lanes` until they branch, wait or reach `meeting`. Says if the whole warp must stop.
    fn follow(
        &mut self,
        kernel: &Kernel,
        block: &mut Block<'_>,
        next: &mut usize,
        lanes: u32,
        meeting: usize,
    ) -> Result<Option<Stop>> {
        while *next != meeting {
            let instruction = &kernel.code[*next];
            let active = instruction.guard.map_or(lanes, |guard| lanes & self.holding(guard));
            block.counters.instructions += 1;
            let after = *next + 1;
            if active != 0 {
                self.products.note(&instruction.uses)?;
                if instruction.orders {
                    block.ordering.reached.insert(instruction.line);
                }
            }
            match &instruction.effect {
                _ if active == 0 => {}
                _ if instruction.orders && block.ordering.removed == Some(instruction.line) => {
                    // A wait for an mbarrier succeeds at once.
                    if let (Effect::Attempt(_), Uses::All(registers)) = (&instruction.effect, &instruction.uses) {
                        self.registers[registers[registers.len() - 1]] = [1; 32];
                    }
                }
                Effect::Each(action) => action(self, block, active)?,
                Effect::Together(members, action) => {
                    let members = each(active).fold(0, |all, lane| all | self.registers[*members][lane] as u32);
                    ensure!(active & !members == 0, "lanes {:#x} are not in the member mask", active & !members);
                    if members & self.alive & !active != 0 {
                        self.paths.push(Path { next: *next, lanes, waiting: true });
                        return Ok(None);
                    }
                    action(self, block, active)?;
                }
                Effect::Attempt(attempt) => {
                    if !attempt(self, block, active)? {
                        block.counters.instructions -= 1;
                        self.resume_at(*next, lanes);
                        return Ok(Some(Stop::Blocked(instruction.line)));
                    }
                }
                &Effect::Barrier { number, count, is_aligned, waits } => {
                    let complete = active == self.alive;
                    self.paths.push(Path { next: if complete { after } else { *next }, lanes, waiting: !complete });
                    let read = |register: Register| self.registers[register][active.trailing_zeros() as usize] as u32;
                    let line = (is_aligned && count.is_none()).then_some(*next);
                    let stop = Stop::AtBarrier { number: read(number) as usize, count: count.map(read), line, waits };
                    return Ok(complete.then_some(stop));
                }
                Effect::Branch(target) => {
                    self.resume_at(*target, active);
                    self.resume_at(after, lanes & !active);
                    return Ok(None);
                }
                Effect::Exit => {
                    self.alive &= !active;
                    self.paths.iter_mut().for_each(|path| path.waiting = false);
                    self.resume_at(after, lanes & !active);
                    return Ok(None);
                }
            }
            *next += 1;
        }
        self.resume_at(*next, lanes);
        Ok(None)
    }

    fn resume_at(&mut self, next: usize, lanes: u32) {
        if lanes != 0 {
            self.paths.push(Path { next, lanes, waiting: false });
        }
    }
}
