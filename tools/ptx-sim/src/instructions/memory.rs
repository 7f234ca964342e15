//! Loads, stores, atomics and asynchronous copies.

use anyhow::{Context, Result, bail, ensure};

use super::{Effect, Parts};
use crate::block::Block;
use crate::compile::Register;
use crate::syntax::Operand;
use crate::warp::{Warp, each};

#[derive(Clone, Copy, PartialEq)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Parameter,
}

/// Where the small spaces lie among generic addresses, as their upper halves.
const WINDOWS: [(Space, u64); 3] = [(Space::Shared, 0x7100), (Space::Local, 0x7200), (Space::Parameter, 0x7300)];

impl Space {
    pub fn take(parts: &mut Parts<'_, '_>) -> Self {
        match parts.one_of(&["global", "shared", "shared::cta", "local", "param"]) {
            None => Self::Generic,
            Some("global") => Self::Global,
            Some("local") => Self::Local,
            Some("param") => Self::Parameter,
            Some(_) => Self::Shared,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Address {
    space: Space,
    base: Register,
    offset: i64,
}

/// The addresses of one instruction's lanes, all in one space.
pub struct Access {
    pub space: Space,
    lanes: [(usize, u64); 32],
    count: usize,
}

impl Access {
    pub fn lanes(&self) -> &[(usize, u64)] {
        &self.lanes[..self.count]
    }

    pub fn count(&self, block: &mut Block<'_>, width: usize) {
        match self.space {
            Space::Global => block.counters.global(self.lanes(), (self.count * width) as u64),
            Space::Shared => block.counters.shared(self.lanes(), width),
            Space::Local => block.counters.local_bytes += (self.count * width) as u64,
            _ => {}
        }
    }
}

impl Address {
    pub fn new(parts: &mut Parts<'_, '_>, space: Space, operand: &Operand) -> Result<Self> {
        let Operand::Address(base, offset) = operand else { bail!("expected an address, not {operand:?}") };
        Ok(Self { space, base: parts.names.named(base)?, offset: *offset })
    }

    pub fn resolve(self, warp: &Warp, lanes: u32, width: usize) -> Result<Access> {
        let mut access = Access { space: self.space, lanes: [(0, 0); 32], count: 0 };
        for lane in each(lanes) {
            let address = warp.registers[self.base][lane].wrapping_add_signed(self.offset);
            if self.space == Space::Generic {
                let space = WINDOWS
                    .into_iter()
                    .find(|window| window.1 == address >> 32)
                    .map_or(Space::Global, |window| window.0);
                ensure!(access.count == 0 || access.space == space, "the lanes point into different spaces");
                access.space = space;
            }
            let address = if access.space == Space::Global { address } else { address & 0xffff_ffff };
            ensure!(
                address & (width as u64 - 1) == 0,
                "misaligned: lane {lane} accesses {width} bytes at {address:#x}"
            );
            access.lanes[access.count] = (lane, address);
            access.count += 1;
        }
        Ok(access)
    }
}

fn local(warp: &mut Warp, lane: usize, address: u64, length: usize) -> Result<&mut [Option<u8>]> {
    let size = warp.local.len() / 32;
    warp.local[lane * size..][..size]
        .get_mut(address as usize..address as usize + length)
        .context("out of bounds: local memory")
}

pub fn read(
    warp: &mut Warp,
    block: &mut Block<'_>,
    space: Space,
    (lane, address): (usize, u64),
    to: &mut [u8],
) -> Result<()> {
    match space {
        Space::Shared => {
            warp.lanes_out_of_step |= 1 << lane;
            block.shared.read(warp.now(lane), address, to)
        }
        Space::Local => local(warp, lane, address, to.len())?
            .iter()
            .zip(to)
            .try_for_each(|(from, to)| from.map(|byte| *to = byte))
            .context("uninitialised: local memory"),
        Space::Parameter => {
            let from = block.parameters.get(address as usize..address as usize + to.len());
            from.map(|from| to.copy_from_slice(from)).context("out of bounds: the parameters")
        }
        _ => block.global.read(address, to),
    }
    .with_context(|| format!("lane {lane}"))
}

pub fn write(
    warp: &mut Warp,
    block: &mut Block<'_>,
    space: Space,
    (lane, address): (usize, u64),
    from: &[u8],
) -> Result<()> {
    match space {
        Space::Shared => {
            warp.lanes_out_of_step |= 1 << lane;
            block.shared.write(warp.now(lane), address, from)
        }
        Space::Local => local(warp, lane, address, from.len())
            .map(|to| to.iter_mut().zip(from).for_each(|(to, &byte)| *to = Some(byte))),
        Space::Parameter => bail!("parameters cannot be written"),
        _ => block.global.write(address, from),
    }
    .with_context(|| format!("lane {lane}"))
}

fn from_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

pub fn compile(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    // Blocks run one at a time on memory without caches, so neither ordering nor caching hints change anything.
    parts.one_of(&["volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
    parts.one_of(&["cta", "gpu", "gl", "sys"]);
    parts.modifiers.retain(|modifier| {
        !["nc", "cs", "cg", "ca", "wb"].contains(modifier)
            && !modifier.starts_with("L1::")
            && !modifier.starts_with("L2::")
    });
    let name = parts.name;
    match name {
        "ld" | "st" => transfer(parts),
        "cp" => asynchronous(parts),
        "atom" | "red" => atomic(parts),
        "cvta" => {
            let inward = parts.flag("to");
            let space = Space::take(parts);
            parts.require(&["u64"])?;
            match WINDOWS.into_iter().find(|window| window.0 == space) {
                Some((_, window)) => parts
                    .map(move |[a]| if inward { a.wrapping_sub(window << 32) } else { a & 0xffff_ffff | window << 32 }),
                None => parts.map(|[a]| a),
            }
        }
        "fence" if parts.flag("proxy") => {
            parts.require(&["async"])?;
            parts.flag("shared::cta");
            parts.needs(90)?;
            Ok(Effect::Each(Box::new(|warp, block, _| {
                warp.fence_proxy(block);
                Ok(())
            })))
        }
        _ => Ok(Effect::Each(Box::new(|_, _, _| Ok(())))),
    }
}

fn transfer(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    let space = Space::take(parts);
    let kind = parts.kind()?;
    let loads = parts.name == "ld";
    let count = parts.one_of(&["v2", "v4"]).map_or(1, |vector| if vector == "v2" { 2 } else { 4 });
    let [first, second] = parts.operands()?;
    let (values, address) = if loads { (first, second) } else { (second, first) };
    let values = parts.names.list(values)?;
    let address = Address::new(parts, space, address)?;
    let size = kind.bits as usize / 8;
    let width = count * size;
    ensure!(
        values.len() == count && (1..=16).contains(&width),
        "unknown instruction: {} values of {size} bytes",
        values.len()
    );
    Ok(Effect::Each(Box::new(move |warp, block, lanes| {
        let access = address.resolve(warp, lanes, width)?;
        let bytes = &mut [0; 16][..width];
        access.count(block, width);
        for &(lane, address) in access.lanes() {
            if loads {
                read(warp, block, access.space, (lane, address), bytes)?;
                values
                    .iter()
                    .zip(bytes.chunks(size))
                    .for_each(|(&to, from)| warp.registers[to][lane] = kind.extend(from_bytes(from)));
            } else {
                values
                    .iter()
                    .zip(bytes.chunks_mut(size))
                    .for_each(|(&from, to)| to.copy_from_slice(&warp.registers[from][lane].to_le_bytes()[..size]));
                write(warp, block, access.space, (lane, address), bytes)?;
            }
        }
        Ok(())
    })))
}

/// Integer atomics on global memory.
fn atomic(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    let space = Space::take(parts);
    let kind = parts.kind()?;
    ensure!(kind.kind != b'f' && kind.bits >= 32, "unknown instruction");
    let combine: fn(i128, i128, i128) -> i128 =
        match parts.require(&["add", "min", "max", "or", "and", "exch", "inc", "cas"])? {
            "add" => |old, a, _| old + a,
            "min" => |old, a, _| old.min(a),
            "max" => |old, a, _| old.max(a),
            "or" => |old, a, _| old | a,
            "and" => |old, a, _| old & a,
            "exch" => |_, a, _| a,
            "inc" => |old, a, _| if old >= a { 0 } else { old + 1 },
            _ => |old, a, b| if old == a { b } else { old },
        };
    let (result, rest) =
        parts.operands.split_at_checked(usize::from(parts.name == "atom")).context("expected operands")?;
    let [address, first, ..] = rest else { bail!("expected an address and a value") };
    let result = result.first().map(|result| parts.names.register(result)).transpose()?;
    let address = Address::new(parts, space, address)?;
    let a = parts.names.register(first)?;
    let b = parts.names.register(&rest[rest.len() - 1])?;
    Ok(Effect::Each(Box::new(move |warp, block, lanes| {
        let bytes = &mut [0; 8][..kind.bits as usize / 8];
        let access = address.resolve(warp, lanes, bytes.len())?;
        ensure!(access.space == Space::Global, "atomics are supported only on global memory");
        access.count(block, bytes.len());
        for &(lane, address) in access.lanes() {
            block.global.read(address, bytes)?;
            let [old, a, b] =
                [from_bytes(bytes), warp.registers[a][lane], warp.registers[b][lane]].map(|bits| kind.value(bits));
            block.global.write(address, &combine(old, a, b).to_le_bytes()[..bytes.len()])?;
            result.inspect(|&result| warp.registers[result][lane] = old as u64);
        }
        Ok(())
    })))
}

fn asynchronous(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    parts.require(&["async"])?;
    parts.needs(80)?;
    if parts.flag("bulk") {
        return super::bulk::copy(parts);
    }
    let (commits, left_open) = match parts.one_of(&["commit_group", "wait_group", "wait_all"]) {
        None => return copy(parts),
        Some("commit_group") => (true, usize::MAX),
        Some("wait_group") => (false, Parts::number(&parts.operands::<1>()?[0])? as usize),
        Some(_) => (true, 0),
    };
    Ok(Effect::Each(Box::new(move |warp, block, lanes| {
        for lane in each(lanes) {
            let actor = warp.now(lane).actor;
            let copies = &mut warp.copies[lane];
            if commits {
                copies.commit();
            }
            for (address, length) in copies.wait(left_open).flatten() {
                warp.lanes_out_of_step |= 1 << lane;
                block.shared.land(actor, address, length, block.card.needs_every_proxy_fence)?;
            }
        }
        Ok(())
    })))
}

fn copy(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    ensure!(Space::take(parts) == Space::Shared && Space::take(parts) == Space::Global, "unknown instruction");
    let ([to, from, width] | [to, from, width, _]) = parts.operands else { bail!("expected 3 or 4 operands") };
    let to = Address::new(parts, Space::Shared, to)?;
    let from = Address::new(parts, Space::Global, from)?;
    let width = Parts::number(width)? as usize;
    let valid = parts.names.register(&parts.operands[parts.operands.len() - 1])?;
    ensure!([4, 8, 16].contains(&width), "unknown instruction: a copy of {width} bytes");
    Ok(Effect::Each(Box::new(move |warp, block, lanes| {
        let length = |warp: &Warp, lane: usize| warp.registers[valid][lane] as u32 as usize;
        let reading = each(lanes).filter(|&lane| length(warp, lane) > 0).fold(0, |all, lane| all | 1 << lane);
        let sources = from.resolve(warp, reading, width)?;
        let targets = to.resolve(warp, lanes, width)?;
        let mut bytes = [[0; 16]; 32];
        block.counters.global(sources.lanes(), each(reading).map(|lane| length(warp, lane) as u64).sum());
        targets.count(block, width);
        for &(lane, address) in sources.lanes() {
            ensure!(
                length(warp, lane) <= width,
                "lane {lane} reads {} bytes for a copy of {width}",
                length(warp, lane)
            );
            block.global.read(address, &mut bytes[lane][..length(warp, lane)])?;
        }
        for &(lane, address) in targets.lanes() {
            block.shared.start_copy(warp.now(lane), address, &bytes[lane][..width])?;
            warp.copies[lane].open.push((address, width));
        }
        Ok(())
    })))
}
