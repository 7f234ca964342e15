//! `mbarrier.init`, `inval`, `arrive` and `try_wait.parity`.

use anyhow::{Context, Result, ensure};

use super::address::{Address, StateSpace};
use super::decoder::Decoder;
use super::effect::Effect;
use crate::block::Block;
use crate::registers::{Register, lanes_in};
use crate::shared_memory::rank_of;
use crate::syntax::Operand;
use crate::vector_clock::Epoch;
use crate::warp::Warp;

const MBARRIER_BYTES: usize = 8;

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    decoder.require_target(90)?;
    decoder.require("b64")?;
    // Whatever their scope, an arrival releases and a wait acquires.
    decoder.take_one_of(&["release", "acquire"]);
    decoder.take_one_of(&["cta", "cluster"]);
    let space = StateSpace::take(decoder);
    let operation = decoder.require_one_of(&["init", "inval", "arrive", "try_wait"])?;
    let is_in_reach = space == StateSpace::Shared || (space == StateSpace::SharedCluster && operation == "arrive");
    ensure!(is_in_reach, "unknown instruction: the mbarrier is not in shared memory");

    let result_count = usize::from(matches!(operation, "arrive" | "try_wait"));
    let (results, inputs) = decoder.operands.split_at(result_count);
    let mbarrier = Address::new(decoder, space, inputs.first().context("expected an address")?)?;
    // A count of arrivals, which is one by default, or of bytes, or a parity.
    let argument = match inputs.get(1) {
        Some(operand) => decoder.symbols.register(operand)?,
        None => decoder.symbols.constant(1),
    };

    Ok(match operation {
        "init" => Effect::per_lane(move |warp, block, lane| {
            let (_, address) = mbarrier.resolve_lane(warp, lane, MBARRIER_BYTES)?;
            block.cluster.shared.write(warp.accessor(lane), address, &[0; MBARRIER_BYTES])?;
            block.cluster.mbarriers.initialise(warp.epoch(lane), address, warp.registers[argument][lane] as u32)
        }),
        "inval" => Effect::per_lane(move |warp, block, lane| {
            let address = resolve_mbarrier(mbarrier, warp, block, lane)?;
            block.cluster.mbarriers.invalidate(address);
            Ok(())
        }),
        "arrive" => {
            ensure!(matches!(results, [Operand::Word(sink)] if sink == "_"), "unknown instruction: it returns a state");
            let expects_bytes = decoder.take("expect_tx");
            arrive(mbarrier, argument, expects_bytes)
        }
        _ => {
            decoder.require("parity")?;
            let [result] = decoder.registers(results)?;
            try_wait(result, mbarrier, argument)
        }
    })
}

fn resolve_mbarrier(operand: Address, warp: &Warp, block: &mut Block<'_, '_>, lane: usize) -> Result<u64> {
    let (_, address) = operand.resolve_lane(warp, lane, MBARRIER_BYTES)?;
    check_initialisation(address, warp, block, lane)?;
    Ok(address)
}

/// Returns when the mbarrier at `address` was initialised, which must happen before `lane` uses it.
pub fn check_initialisation(address: u64, warp: &Warp, block: &mut Block<'_, '_>, lane: usize) -> Result<Epoch> {
    let initialised_by = block.cluster.mbarriers.get(address)?.initialised_by;
    ensure!(
        !warp.accessor(lane).races_with(initialised_by),
        "race: an mbarrier is used with no barrier since it was initialised"
    );
    Ok(initialised_by)
}

/// `argument` counts bytes if `expects_bytes`, and otherwise arrivals.
fn arrive(mbarrier: Address, argument: Register, expects_bytes: bool) -> Effect {
    Effect::independent(move |warp, block, lanes| {
        // An arrival releases the accesses of the whole warp, so the other lanes must have synchronised with this one.
        let racing_lanes = warp.unsynchronised_lanes & !lanes;
        ensure!(
            racing_lanes == 0 || block.grid.is_sampled(),
            "race: lanes {racing_lanes:#x} may still use shared memory when another arrives for them"
        );
        for lane in lanes_in(lanes) {
            let address = resolve_mbarrier(mbarrier, warp, block, lane)?;
            let value = warp.registers[argument][lane] as u32;
            let arrivals = if expects_bytes { 1 } else { value };
            let expected_bytes = if expects_bytes { value } else { 0 };
            block.record_cluster_access(warp.block_rank, rank_of(address), warp.epoch(lane));
            let clock = warp.release(block);
            block.cluster.mbarriers.get(address)?.arrive(clock, arrivals, expected_bytes)?;
        }
        Ok(())
    })
}

/// It blocks until the phase completes, where a GPU may also return false after a while.
fn try_wait(result: Register, mbarrier: Address, parity: Register) -> Effect {
    let attempt = move |warp: &mut Warp, block: &mut Block<'_, '_>, lanes: u32| {
        let first_lane = lanes.trailing_zeros() as usize;
        let address = resolve_mbarrier(mbarrier, warp, block, first_lane)?;
        let is_uniform_in = |register: Register| {
            let values = &warp.registers[register];
            lanes_in(lanes).all(|lane| values[lane] as u32 == values[first_lane] as u32)
        };
        ensure!(
            is_uniform_in(mbarrier.base) && is_uniform_in(parity),
            "lanes that wait for different phases are not simulated"
        );

        let released_clock = block.cluster.mbarriers.get(address)?.try_wait(warp.registers[parity][first_lane] as u32);
        for lane in lanes_in(lanes) {
            warp.registers[result][lane] = released_clock.is_some().into();
        }
        match released_clock {
            Some(clock) => {
                warp.clock.join(clock);
                Ok(true)
            }
            None => Ok(std::mem::take(&mut warp.should_time_out)),
        }
    };
    Effect::Blocking { attempt: Box::new(attempt), success_predicate: Some(result) }
}
