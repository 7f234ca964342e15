//! `barrier.cluster` and `mapa`, with which the blocks of a cluster meet and find each other's shared memory.

use anyhow::{Context, Result, ensure};

use super::decoder::Decoder;
use super::effect::{Effect, check_all_lanes};
use crate::block::Block;
use crate::shared_memory::address_in_block;
use crate::warp::Warp;

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    decoder.require_target(90)?;
    if decoder.mnemonic == "mapa" {
        decoder.require("shared::cluster")?;
        decoder.require("u32")?;
        return decoder.map_vectorized(|[address, rank]| address_in_block(rank as u8 as usize, address));
    }

    decoder.require("cluster")?;
    decoder.take("aligned");
    if decoder.require_one_of(&["arrive", "wait"])? == "wait" {
        decoder.take("acquire");
        return Ok(Effect::Blocking { attempt: Box::new(wait), success_predicate: None });
    }
    let is_relaxed = decoder.take_one_of(&["release", "relaxed"]) == Some("relaxed");
    Ok(decoder.whole_warp(move |warp, block| {
        ensure!(warp.cluster_phase.is_none(), "it arrives at the cluster's barrier twice without a wait");
        // A relaxed arrival publishes only what came before the warp's last fence.
        let clock = if is_relaxed { warp.fenced_clock } else { *warp.release(block) };
        warp.cluster_phase = Some(block.cluster.barrier.arrive(warp.index, &clock));
        Ok(())
    }))
}

fn wait(warp: &mut Warp, block: &mut Block<'_, '_>, lanes: u32) -> Result<bool> {
    check_all_lanes(lanes)?;
    let phase = warp.cluster_phase.context("it waits at the cluster's barrier without having arrived")?;
    let Some(clock) = block.cluster.barrier.try_wait(phase) else { return Ok(false) };
    warp.clock.join(clock);
    warp.cluster_phase = None;
    warp.unsynchronised_lanes = 0;
    Ok(true)
}
