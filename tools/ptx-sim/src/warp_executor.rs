//! Runs one warp until it must wait for another, following its lanes as they diverge and reconverge.

use anyhow::{Context, Result, bail, ensure};

use crate::block::Block;
use crate::instructions::{BarrierOperands, Effect};
use crate::kernel::Kernel;
use crate::registers::{LaneMask, Register, WARP_SIZE, lanes_in};
use crate::warp::{Path, Warp};

#[derive(Clone, Copy, PartialEq)]
pub enum WarpStatus {
    Ready,
    /// It will try the instruction on this PTX line again.
    Blocked {
        line: usize,
    },
    /// It has read the same flag in global memory again, on this PTX line, and found no change.
    Polling {
        line: usize,
    },
    AtBarrier(BarrierArrival),
    Exited,
}

/// A whole warp's arrival at a named barrier.
#[derive(Clone, Copy, PartialEq)]
pub struct BarrierArrival {
    pub barrier: usize,
    /// `None` means all the threads of the block.
    pub thread_count: Option<u32>,
    /// The index of the instruction, if all warps must arrive through the same one.
    pub required_pc: Option<usize>,
    /// It is false for `bar.arrive`.
    pub should_wait: bool,
}

/// Runs `warp` until it must wait for another one, or to its end.
///
/// The path that is furthest behind goes first, so that paths meet again where their branches join.
pub fn run_warp(kernel: &Kernel, warp: &mut Warp, block: &mut Block<'_, '_>) -> Result<WarpStatus> {
    while let Some(mut path) = take_earliest_path(&mut warp.paths) {
        let later_pcs = warp.paths.iter().map(|other| other.pc).filter(|&pc| pc > path.pc);
        let reconvergence_pc = later_pcs.min().unwrap_or(usize::MAX);
        let status = run_path(kernel, warp, block, &mut path, reconvergence_pc).with_context(|| {
            let instruction = &kernel.code[path.pc];
            format!("warp {}, line {}, {}", warp.index, instruction.line, instruction.opcode)
        })?;
        if status != WarpStatus::Ready {
            return Ok(status);
        }
    }

    let Some(Path { pc, lanes, .. }) = warp.paths.first() else { return Ok(WarpStatus::Exited) };
    bail!(
        "divergent barrier: lanes {lanes:#x} of warp {} wait at line {}, {} for others that never come",
        warp.index,
        kernel.code[*pc].line,
        kernel.code[*pc].opcode
    )
}

/// Removes the path that can run and is furthest behind, and merges into it all others at the same instruction.
fn take_earliest_path(paths: &mut Vec<Path>) -> Option<Path> {
    let index = (0..paths.len()).filter(|&index| !paths[index].is_waiting).min_by_key(|&index| paths[index].pc)?;
    let mut path = paths.swap_remove(index);
    while let Some(index) = paths.iter().position(|other| other.pc == path.pc) {
        path.lanes |= paths.remove(index).lanes;
    }
    Some(path)
}

/// Runs `path` until it branches, waits or reaches `reconvergence_pc`, and gives its lanes back to the warp.
///
/// After an error, `path.pc` is the instruction that failed.
fn run_path(
    kernel: &Kernel,
    warp: &mut Warp,
    block: &mut Block<'_, '_>,
    path: &mut Path,
    reconvergence_pc: usize,
) -> Result<WarpStatus> {
    let lanes = path.lanes;
    while path.pc != reconvergence_pc {
        let pc = path.pc;
        let instruction = &kernel.code[pc];
        block.count_instruction(warp.index, pc, 1);
        let active_lanes = instruction.guard.map_or(lanes, |guard| lanes & warp.lanes_where(guard));
        if active_lanes == 0 {
            path.pc += 1;
            continue;
        }

        warp.wgmma.record_use(&instruction.register_use)?;
        let is_removed = block.grid.sync_removal.removed_line == Some(instruction.line);
        if instruction.is_sync {
            block.grid.sync_removal.reached_lines.insert(instruction.line);
            if is_removed && !matches!(instruction.effect, Effect::Poll(_)) {
                skip_removed_instruction(&instruction.effect, warp);
                path.pc += 1;
                continue;
            }
        }

        match &instruction.effect {
            Effect::Independent(action) => action(warp, block, active_lanes)?,
            Effect::Collective { member_mask, action } => {
                if !have_members_arrived(warp, *member_mask, active_lanes)? {
                    warp.wait_at(pc, lanes);
                    return Ok(WarpStatus::Ready);
                }
                action(warp, block, active_lanes)?;
            }
            Effect::Blocking { attempt, .. } => {
                if !attempt(warp, block, active_lanes)? {
                    // A failed attempt is no progress, which is how a deadlock shows.
                    block.count_instruction(warp.index, pc, -1);
                    warp.continue_at(pc, lanes);
                    return Ok(WarpStatus::Blocked { line: instruction.line });
                }
            }
            Effect::Poll(load) => {
                let poll = load(warp, block, active_lanes)?;
                block.grid.polls += 1;
                // Removing this instruction leaves a load that does not acquire.
                if let Some(order) = block.grid.order.as_mut().filter(|_| !is_removed) {
                    let epoch = warp.epoch(active_lanes.trailing_zeros() as usize);
                    order.acquire(block.cluster.index, epoch, poll.address);
                }
                if warp.last_poll.replace(poll) == Some(poll) {
                    warp.continue_at(pc + 1, lanes);
                    return Ok(WarpStatus::Polling { line: instruction.line });
                }
            }
            Effect::Barrier(operands) => {
                if active_lanes != warp.live_lanes {
                    warp.wait_at(pc, lanes);
                    return Ok(WarpStatus::Ready);
                }
                warp.continue_at(pc + 1, lanes);
                return Ok(WarpStatus::AtBarrier(barrier_arrival(warp, operands, pc)));
            }
            Effect::Branch { target } => {
                warp.continue_at(*target, active_lanes);
                warp.continue_at(pc + 1, lanes & !active_lanes);
                return Ok(WarpStatus::Ready);
            }
            Effect::Exit => {
                warp.live_lanes &= !active_lanes;
                // Lanes that waited for these may be able to go on.
                for other in &mut warp.paths {
                    other.is_waiting = false;
                }
                warp.continue_at(pc + 1, lanes & !active_lanes);
                return Ok(WarpStatus::Ready);
            }
        }
        path.pc += 1;
    }
    warp.continue_at(path.pc, lanes);
    Ok(WarpStatus::Ready)
}

/// A removed instruction does nothing, except that a wait for an mbarrier reports success at once.
fn skip_removed_instruction(effect: &Effect, warp: &mut Warp) {
    if let Effect::Blocking { success_predicate: Some(predicate), .. } = effect {
        warp.registers[*predicate] = [1; WARP_SIZE];
    }
}

/// Whether all the live lanes that a `.sync` instruction's member mask names are among `active_lanes`.
fn have_members_arrived(warp: &Warp, member_mask: Register, active_lanes: LaneMask) -> Result<bool> {
    let masks = &warp.registers[member_mask];
    let members = lanes_in(active_lanes).fold(0, |members, lane| members | masks[lane] as LaneMask);
    ensure!(active_lanes & !members == 0, "lanes {:#x} are not in the member mask", active_lanes & !members);
    Ok(members & warp.live_lanes & !active_lanes == 0)
}

fn barrier_arrival(warp: &Warp, operands: &BarrierOperands, pc: usize) -> BarrierArrival {
    let first_lane = warp.live_lanes.trailing_zeros() as usize;
    let read = |register: Register| warp.registers[register][first_lane] as u32;
    let needs_same_instruction = operands.is_aligned && operands.thread_count.is_none();
    BarrierArrival {
        barrier: read(operands.barrier) as usize,
        thread_count: operands.thread_count.map(read),
        required_pc: needs_same_instruction.then_some(pc),
        should_wait: operands.should_wait,
    }
}
