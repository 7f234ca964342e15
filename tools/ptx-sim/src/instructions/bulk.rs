//! The tensor memory accelerator's copies, and mbarriers.

use anyhow::{Context, Result, bail, ensure};

use super::memory::{Address, Space};
use super::{Effect, Parts};
use crate::block::Block;
use crate::card::Fault;
use crate::compile::Register;
use crate::syntax::Operand;
use crate::tensor_map::TensorMap;
use crate::warp::{Warp, each};

impl Address {
    fn of_lane(self, warp: &Warp, lane: usize, alignment: usize) -> Result<(Space, u64)> {
        self.resolve(warp, 1 << lane, alignment).map(|access| (access.space, access.lanes()[0].1))
    }

    /// Of an mbarrier whose initialisation `lane` knows of.
    fn of_mbarrier(self, warp: &Warp, block: &mut Block<'_>, lane: usize) -> Result<u64> {
        let address = self.of_lane(warp, lane, 8)?.1;
        let races = warp.now(lane).races(block.mbarriers.get(address)?.initialised);
        ensure!(!races, "race: an mbarrier is used with no barrier since it was initialised");
        Ok(address)
    }
}

fn for_lanes(action: impl Fn(&mut Warp, &mut Block<'_>, usize) -> Result<()> + Send + Sync + 'static) -> Effect {
    Effect::Each(Box::new(move |warp, block, lanes| each(lanes).try_for_each(|lane| action(warp, block, lane))))
}

pub fn mbarrier(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    parts.needs(90)?;
    parts.require(&["b64"])?;
    ensure!(Space::take(parts) == Space::Shared, "unknown instruction: the mbarrier is not in shared memory");
    let operation = parts.require(&["init", "inval", "arrive", "try_wait"])?;
    let (results, rest) = parts.operands.split_at(usize::from(matches!(operation, "arrive" | "try_wait")));
    let (address, value) = rest.split_first().context("expected an address")?;
    let address = Address::new(parts, Space::Shared, address)?;
    let one = parts.names.constant(1);
    let value = value.first().map_or(Ok(one), |value| parts.names.register(value))?;
    Ok(match operation {
        "init" => for_lanes(move |warp, block, lane| {
            let now = warp.now(lane);
            let at = address.of_lane(warp, lane, 8)?.1;
            block.shared.write(now, at, &[0; 8])?;
            block.mbarriers.initialise(now.actor, at, warp.registers[value][lane] as u32)
        }),
        "inval" => for_lanes(move |warp, block, lane| {
            address.of_mbarrier(warp, block, lane).map(|at| block.mbarriers.invalidate(at))
        }),
        "arrive" => {
            ensure!(matches!(results, [Operand::Word(sink)] if sink == "_"), "unknown instruction: it returns a state");
            let expects = parts.flag("expect_tx");
            Effect::Each(Box::new(move |warp, block, lanes| {
                let absent = warp.lanes_out_of_step & !lanes;
                ensure!(
                    absent == 0,
                    "race: lanes {absent:#x} may still use shared memory when another arrives for them"
                );
                each(lanes).try_for_each(|lane| {
                    let at = address.of_mbarrier(warp, block, lane)?;
                    let value = warp.registers[value][lane] as u32;
                    let (count, bytes) = if expects { (1, value) } else { (value, 0) };
                    let clock = warp.release(block);
                    block.mbarriers.get(at)?.arrive(clock, count, bytes)
                })
            }))
        }
        _ => {
            parts.require(&["parity"])?;
            let [result] = parts.registers(results)?;
            Effect::Attempt(Box::new(move |warp, block, lanes| {
                let lane = lanes.trailing_zeros() as usize;
                let at = address.of_mbarrier(warp, block, lane)?;
                let parity = warp.registers[value][lane] as u32;
                let is_uniform = each(lanes).all(|other| {
                    (address.of_lane(warp, other, 8).is_ok_and(|own| own.1 == at))
                        && warp.registers[value][other] as u32 == parity
                });
                ensure!(is_uniform, "lanes that wait for different phases are not simulated");
                let released = block.mbarriers.get(at)?.after(parity).inspect(|clock| warp.clock.merge(clock));
                each(lanes).for_each(|lane| warp.registers[result][lane] = released.is_some().into());
                Ok(released.is_some() || std::mem::take(&mut warp.times_out))
            }))
        }
    })
}

/// A tensor map among the kernel's parameters, and a box's first element.
struct Corner(Address, Vec<Register>);

impl Corner {
    fn new(parts: &mut Parts<'_, '_>, operand: &Operand, axes: usize) -> Result<Self> {
        let Operand::Element(map, indices) = operand else { bail!("expected a tensor map, not {operand:?}") };
        let indices = parts.names.list(indices)?;
        ensure!(indices.len() == axes, "expected {axes} indices");
        Ok(Self(Address::new(parts, Space::Generic, &Operand::Address(map.clone(), 0))?, indices))
    }

    fn chunks(
        &self,
        warp: &Warp,
        block: &mut Block<'_>,
        lane: usize,
        shared: Address,
    ) -> Result<Vec<(u64, u64, usize)>> {
        let (space, at) = self.0.of_lane(warp, lane, 64)?;
        let bytes = block.parameters.get(at as usize..at as usize + 128).filter(|_| space == Space::Parameter);
        let corner: Vec<_> = self.1.iter().map(|&index| i64::from(warp.registers[index][lane] as i32)).collect();
        let map = TensorMap::decode(bytes.context("the tensor map is not a parameter")?)?;
        let chunks = map.chunks(&corner, shared.of_lane(warp, lane, 16)?.1)?;
        let bytes: u64 = chunks.iter().map(|chunk| chunk.2 as u64).sum();
        let counters = &mut block.counters;
        (counters.global_bytes, counters.requests) = (counters.global_bytes + bytes, counters.requests + 1);
        counters.sectors += bytes.div_ceil(32);
        Ok(chunks)
    }
}

pub fn copy(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    parts.needs(90)?;
    if parts.flag("commit_group") {
        return Ok(for_lanes(|warp, _, lane| {
            warp.stores[lane].commit();
            Ok(())
        }));
    }
    if parts.flag("wait_group") {
        parts.flag("read");
        let left_open = Parts::number(&parts.operands::<1>()?[0])? as usize;
        return Ok(for_lanes(move |warp, block, lane| {
            let actor = warp.now(lane).actor;
            warp.stores[lane].wait(left_open).flatten().for_each(|chunk| block.shared.end_read_in_lane(actor, chunk));
            Ok(())
        }));
    }
    parts.require(&["tensor"])?;
    let axes = parts.require(&["1d", "2d", "3d", "4d", "5d"])?[..1].parse()?;
    match std::mem::take(&mut parts.modifiers)[..] {
        ["shared::cluster", "global", "mbarrier::complete_tx::bytes"] => load(parts, axes),
        ["global", "shared::cta", "bulk_group"] => store(parts, axes),
        _ => bail!("unknown instruction"),
    }
}

fn load(parts: &mut Parts<'_, '_>, axes: usize) -> Result<Effect> {
    let [to, corner, barrier] = parts.operands()?;
    let to = Address::new(parts, Space::Shared, to)?;
    let barrier = Address::new(parts, Space::Shared, barrier)?;
    let corner = Corner::new(parts, corner, axes)?;
    Ok(for_lanes(move |warp, block, lane| {
        let chunks = corner.chunks(warp, block, lane, to)?;
        let at = barrier.of_mbarrier(warp, block, lane)?;
        let initialised = block.mbarriers.get(at)?.initialised;
        let is_fenced = initialised.time <= warp.clock.fenced[initialised.agent()];
        ensure!(
            is_fenced || !block.card.needs_every_proxy_fence,
            "missing fence: no fence.proxy.async has followed the initialisation of its mbarrier"
        );
        block.time += 1;
        let bytes = if block.has_fault(Fault::Tma) { 0 } else { 16 * chunks.len() };
        let writer = block.mbarriers.get(at)?.complete(block.time, bytes);
        let now = warp.now(lane);
        chunks.into_iter().try_for_each(|(shared, global, valid)| {
            let mut bytes = [0; 16];
            if valid > 0 {
                block.global.read(global, &mut bytes[..valid])?;
            }
            block.shared.write(now, shared, &bytes)?;
            block.shared.land(writer, shared, 16, false)
        })
    }))
}

fn store(parts: &mut Parts<'_, '_>, axes: usize) -> Result<Effect> {
    let [corner, from] = parts.operands()?;
    let corner = Corner::new(parts, corner, axes)?;
    let from = Address::new(parts, Space::Shared, from)?;
    Ok(for_lanes(move |warp, block, lane| {
        for (shared, global, valid) in corner.chunks(warp, block, lane, from)?.into_iter().filter(|chunk| chunk.2 > 0) {
            block.global.write(global, &block.shared.start_read(warp.now(lane), shared)?[..valid])?;
            warp.stores[lane].open.push(shared);
        }
        Ok(())
    }))
}
