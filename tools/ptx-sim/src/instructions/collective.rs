//! Named barriers, and the warp-level instructions that pass values between lanes.

use anyhow::{Context, Result, bail, ensure};

use super::decoder::Decoder;
use super::effect::{BarrierOperands, Effect};
use crate::registers::{Register, WARP_SIZE, lanes_in, write_lanes};

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    if matches!(decoder.mnemonic, "bar" | "barrier") && !decoder.take("warp") {
        return compile_named_barrier(decoder);
    }
    decoder.require("sync")?;
    let member_mask = decoder.symbols.register(decoder.operands.last().context("expected operands")?)?;
    match decoder.mnemonic {
        "shfl" => compile_shuffle(decoder, member_mask),
        "vote" => compile_vote(decoder, member_mask),
        "redux" => compile_reduction(decoder, member_mask),
        "elect" => compile_election(decoder, member_mask),
        // This is `bar.warp.sync`.
        _ => Ok(Effect::collective(member_mask, |warp, _, _| {
            warp.warp_syncs = warp.warp_syncs.wrapping_add(1);
            warp.unsynchronised_lanes = 0;
            Ok(())
        })),
    }
}

fn compile_named_barrier(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let should_wait = decoder.require_one_of(&["sync", "arrive"])? == "sync";
    let is_aligned = decoder.take("aligned") || decoder.mnemonic == "bar";
    let (barrier, thread_count) = match decoder.symbols.registers(decoder.operands)?[..] {
        [barrier] if should_wait => (barrier, None),
        [barrier, thread_count] => (barrier, Some(thread_count)),
        _ => bail!("expected a barrier and a count"),
    };
    Ok(Effect::Barrier(BarrierOperands { barrier, thread_count, is_aligned, should_wait }))
}

fn compile_vote(decoder: &mut Decoder<'_, '_>, member_mask: Register) -> Result<Effect> {
    let tally: fn(u32, u32) -> u64 = match decoder.require_one_of(&["all", "any", "ballot"])? {
        "all" => |votes, voters| (votes == voters).into(),
        "any" => |votes, _| (votes != 0).into(),
        _ => |votes, _| votes.into(),
    };
    let [destination, predicate, _] = decoder.operands()?;
    let destination = decoder.symbols.register(destination)?;
    let predicate = decoder.symbols.predicate(predicate)?;
    decoder.require_type()?;
    Ok(Effect::collective(member_mask, move |warp, _, lanes| {
        let result = tally(warp.lanes_where(predicate) & lanes, lanes);
        write_lanes(&mut warp.registers[destination], &[result; WARP_SIZE], lanes);
        Ok(())
    }))
}

fn compile_reduction(decoder: &mut Decoder<'_, '_>, member_mask: Register) -> Result<Effect> {
    let combine: fn(i128, i128) -> i128 = match decoder.require_one_of(&["add", "min", "max"])? {
        "add" => |a, b| a + b,
        "min" => Ord::min,
        _ => Ord::max,
    };
    let int = decoder.require_type()?;
    let [destination, source, _] = decoder.registers(decoder.operands)?;
    Ok(Effect::collective(member_mask, move |warp, _, lanes| {
        let values = lanes_in(lanes).map(|lane| int.to_integer(warp.registers[source][lane]));
        let result = values.reduce(combine).unwrap_or(0) as u64;
        write_lanes(&mut warp.registers[destination], &[result; WARP_SIZE], lanes);
        Ok(())
    }))
}

/// `elect.sync`, which here always picks the lowest lane.
fn compile_election(decoder: &mut Decoder<'_, '_>, member_mask: Register) -> Result<Effect> {
    decoder.require_target(90)?;
    let [results, _] = decoder.operands()?;
    let [leader_register, is_leader_register] = decoder.symbols.register_list(results)?[..] else {
        bail!("expected a lane and a predicate")
    };
    Ok(Effect::collective(member_mask, move |warp, _, lanes| {
        let leader = lanes.trailing_zeros() as usize;
        for lane in lanes_in(lanes) {
            warp.registers[leader_register][lane] = leader as u64;
            warp.registers[is_leader_register][lane] = (lane == leader).into();
        }
        Ok(())
    }))
}

#[derive(Clone, Copy, PartialEq)]
enum ShuffleMode {
    Up,
    Down,
    Butterfly,
    Index,
}

impl ShuffleMode {
    /// The lane that `lane` reads, or `None` if that is out of range. `b` and `c` are the operands of those names.
    fn source_lane(self, lane: i32, b: i32, c: i32) -> Option<usize> {
        let offset = b & 31;
        let clamp = c & 31;
        let segment_mask = c >> 8 & 31;
        let segment_start = lane & segment_mask;
        let limit = segment_start | clamp & !segment_mask;
        let source = match self {
            Self::Up => lane - offset,
            Self::Down => lane + offset,
            Self::Butterfly => lane ^ offset,
            Self::Index => segment_start | offset & !segment_mask,
        };
        let is_in_range = if self == Self::Up { source >= limit } else { source <= limit };
        is_in_range.then_some(source as usize)
    }
}

fn compile_shuffle(decoder: &mut Decoder<'_, '_>, member_mask: Register) -> Result<Effect> {
    let mode = match decoder.require_one_of(&["up", "down", "bfly", "idx"])? {
        "up" => ShuffleMode::Up,
        "down" => ShuffleMode::Down,
        "bfly" => ShuffleMode::Butterfly,
        _ => ShuffleMode::Index,
    };
    decoder.require("b32")?;
    let [results, inputs @ .., _] = decoder.operands::<5>()?;
    let (destination, in_range_predicate) = match decoder.symbols.register_list(results)?[..] {
        [destination] => (destination, None),
        [destination, predicate] => (destination, Some(predicate)),
        _ => bail!("expected a result, and at most a predicate"),
    };
    let [a, b, c] = decoder.registers(inputs)?;
    Ok(Effect::collective(member_mask, move |warp, _, lanes| {
        let registers = &mut warp.registers[..];
        let values = registers[a];
        for lane in lanes_in(lanes) {
            let in_range_source = mode.source_lane(lane as i32, registers[b][lane] as i32, registers[c][lane] as i32);
            let source = in_range_source.unwrap_or(lane);
            ensure!(lanes >> source & 1 == 1, "uninitialised: lane {lane} reads lane {source}, which takes no part");
            registers[destination][lane] = values[source];
            if let Some(predicate) = in_range_predicate {
                registers[predicate][lane] = in_range_source.is_some().into();
            }
        }
        Ok(())
    }))
}
