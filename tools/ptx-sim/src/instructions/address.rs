//! State spaces and address operands, and a warp's reads and writes through them.

use anyhow::{Context, Result, bail, ensure};

use super::decoder::Decoder;
use crate::block::Block;
use crate::counters::LaneAddress;
use crate::global_memory::AccessKind;
use crate::registers::{LaneMask, LaneValues, Register, WARP_SIZE, lanes_in};
use crate::shared_memory::rank_of;
use crate::syntax::Operand;
use crate::warp::Warp;

/// The widest access of one lane.
pub const MAX_LANE_BYTES: usize = 16;

/// Addresses in all state spaces but the global one have 32 bits.
pub const WINDOW_OFFSET_MASK: u64 = 0xffff_ffff;

#[derive(Clone, Copy, PartialEq)]
pub enum StateSpace {
    Generic,
    Global,
    Shared,
    /// The shared memory of any block of the cluster.
    SharedCluster,
    Local,
    Parameter,
}

impl StateSpace {
    /// Removes the instruction's first state space. One that names none uses generic addresses.
    pub fn take(decoder: &mut Decoder<'_, '_>) -> Self {
        match decoder.take_one_of(&["global", "shared", "shared::cta", "shared::cluster", "local", "param"]) {
            None => Self::Generic,
            Some("global") => Self::Global,
            Some("shared::cluster") => Self::SharedCluster,
            Some("local") => Self::Local,
            Some("param") => Self::Parameter,
            Some(_) => Self::Shared,
        }
    }

    /// The generic address at which this space's window starts. Global addresses are generic ones as they are.
    pub fn window_start(self) -> Option<u64> {
        match self {
            Self::Shared | Self::SharedCluster => Some(0x7100 << 32),
            Self::Local => Some(0x7200 << 32),
            Self::Parameter => Some(0x7300 << 32),
            Self::Generic | Self::Global => None,
        }
    }

    fn containing(generic_address: u64) -> Self {
        let window_start = Some(generic_address & !WINDOW_OFFSET_MASK);
        let windowed_spaces = [Self::Shared, Self::Local, Self::Parameter];
        windowed_spaces.into_iter().find(|space| space.window_start() == window_start).unwrap_or(Self::Global)
    }
}

/// An operand of the form `[base+offset]`.
#[derive(Clone, Copy)]
pub struct Address {
    pub space: StateSpace,
    pub base: Register,
    pub offset: i64,
}

/// The addresses of one instruction's active lanes, which are all in one state space.
pub struct WarpAccess {
    /// Never generic, and [`StateSpace::Shared`] for any block's shared memory.
    pub space: StateSpace,
    /// What each lane accesses: a power of two up to [`MAX_LANE_BYTES`], to which its address is aligned.
    lane_bytes: usize,
    /// The first `lane_count` are valid.
    lanes: [LaneAddress; WARP_SIZE],
    lane_count: usize,
}

/// The bytes that each lane reads or writes, as little-endian words: bytes 0 to 7, and then bytes 8 to 15.
pub type WarpData = [LaneValues; MAX_LANE_BYTES / 8];

impl Address {
    pub fn new(decoder: &mut Decoder<'_, '_>, space: StateSpace, operand: &Operand) -> Result<Self> {
        let Operand::Address { base, offset } = operand else { bail!("expected an address, not {operand:?}") };
        Ok(Self { space, base: decoder.symbols.resolve(base)?, offset: *offset })
    }

    /// The state space and the address of one lane, which must be aligned to `alignment`.
    #[inline(always)]
    pub fn resolve_lane(self, warp: &Warp, lane: usize, alignment: usize) -> Result<(StateSpace, u64)> {
        let address = warp.registers[self.base][lane].wrapping_add_signed(self.offset);
        let space = if self.space == StateSpace::Generic { StateSpace::containing(address) } else { self.space };
        let address = if space == StateSpace::Global { address } else { address & WINDOW_OFFSET_MASK };
        if address & (alignment as u64 - 1) != 0 {
            return Err(misaligned(lane, alignment, address));
        }
        if space == StateSpace::Shared && rank_of(address) != warp.block_rank {
            return Err(outside_block(lane, address));
        }
        Ok((if space == StateSpace::SharedCluster { StateSpace::Shared } else { space }, address))
    }

    #[inline(always)]
    pub fn resolve(self, warp: &Warp, lanes: LaneMask, lane_bytes: usize) -> Result<WarpAccess> {
        let mut access =
            WarpAccess { space: self.space, lane_bytes, lanes: [LaneAddress::default(); WARP_SIZE], lane_count: 0 };
        self.resolve_into(&mut access, warp, lanes)?;
        Ok(access)
    }

    fn resolve_into(self, access: &mut WarpAccess, warp: &Warp, lanes: LaneMask) -> Result<()> {
        for (index, lane) in lanes_in(lanes).enumerate() {
            let (space, address) = self.resolve_lane(warp, lane, access.lane_bytes)?;
            ensure!(index == 0 || access.space == space, "the lanes point into different spaces");
            access.space = space;
            access.lanes[index] = LaneAddress { lane, address };
        }
        access.lane_count = lanes.count_ones() as usize;
        Ok(())
    }
}

#[cold]
fn misaligned(lane: usize, bytes: usize, address: u64) -> anyhow::Error {
    anyhow::anyhow!("misaligned: lane {lane} accesses {bytes} bytes at {address:#x}")
}

#[cold]
fn outside_block(lane: usize, address: u64) -> anyhow::Error {
    anyhow::anyhow!("out of bounds: lane {lane} accesses {address:#x}, which is not in its block's shared memory")
}

#[cold]
fn in_lane(cause: anyhow::Error, lane: usize) -> anyhow::Error {
    cause.context(format!("lane {lane}"))
}

impl WarpAccess {
    pub fn lanes(&self) -> &[LaneAddress] {
        &self.lanes[..self.lane_count]
    }

    /// Adds the access to the launch's counters.
    pub fn count(&self, block: &mut Block<'_, '_>) {
        let total_bytes = (self.lane_count * self.lane_bytes) as u64;
        match self.space {
            StateSpace::Global => block.grid.counters.count_global(self.lanes(), total_bytes),
            StateSpace::Shared | StateSpace::SharedCluster => {
                block.grid.counters.count_shared(self.lanes(), self.lane_bytes)
            }
            StateSpace::Local => block.grid.counters.local_bytes += total_bytes,
            StateSpace::Generic | StateSpace::Parameter => {}
        }
    }

    /// Fails if it is in global memory and races with another block's write.
    pub fn check_between_blocks(&self, warp: &Warp, block: &mut Block<'_, '_>, kind: AccessKind) -> Result<()> {
        if self.space == StateSpace::Global && block.grid.order.is_some() {
            for &LaneAddress { lane, address } in self.lanes() {
                block.check_global(warp.accessor(lane), address, self.lane_bytes, kind)?;
            }
        }
        Ok(())
    }

    /// Counts the access, and reads each lane's bytes into `data`.
    pub fn read(&self, warp: &mut Warp, block: &mut Block<'_, '_>, data: &mut WarpData) -> Result<()> {
        self.count(block);
        // A size that is known at compile time turns each lane's copy from a call into a move.
        match self.lane_bytes {
            1 => self.read_sized::<1>(warp, block, data),
            2 => self.read_sized::<2>(warp, block, data),
            4 => self.read_sized::<4>(warp, block, data),
            8 => self.read_sized::<8>(warp, block, data),
            _ => self.read_sized::<MAX_LANE_BYTES>(warp, block, data),
        }
    }

    fn read_sized<const BYTES: usize>(
        &self,
        warp: &mut Warp,
        block: &mut Block<'_, '_>,
        data: &mut WarpData,
    ) -> Result<()> {
        for &LaneAddress { lane, address } in self.lanes() {
            let destination = &mut [0; BYTES];
            let result = match self.space {
                StateSpace::Shared | StateSpace::SharedCluster => {
                    warp.unsynchronised_lanes |= 1 << lane;
                    block.record_cluster_access(warp.block_rank, rank_of(address), warp.epoch(lane));
                    block.cluster.shared.read(warp.accessor(lane), address, destination)
                }
                StateSpace::Local => read_local(warp, lane, address, destination),
                StateSpace::Parameter => read_parameter(block, address, destination),
                StateSpace::Global | StateSpace::Generic => block.grid.global.read(address, destination),
            };
            result.map_err(|cause| in_lane(cause, lane))?;
            let mut padded = [0; MAX_LANE_BYTES];
            padded[..BYTES].copy_from_slice(destination);
            let value = u128::from_le_bytes(padded);
            data[0][lane] = value as u64;
            data[1][lane] = (value >> 64) as u64;
        }
        Ok(())
    }

    /// Counts the access, and writes each lane's bytes from `data`.
    pub fn write(&self, warp: &mut Warp, block: &mut Block<'_, '_>, data: &WarpData) -> Result<()> {
        self.count(block);
        for &LaneAddress { lane, address } in self.lanes() {
            let bytes = (u128::from(data[1][lane]) << 64 | u128::from(data[0][lane])).to_le_bytes();
            let source = &bytes[..self.lane_bytes];
            let result = match self.space {
                StateSpace::Shared | StateSpace::SharedCluster => {
                    warp.unsynchronised_lanes |= 1 << lane;
                    block.record_cluster_access(warp.block_rank, rank_of(address), warp.epoch(lane));
                    block.cluster.shared.write(warp.accessor(lane), address, source)
                }
                StateSpace::Local => write_local(warp, lane, address, source),
                StateSpace::Parameter => bail!("parameters cannot be written"),
                StateSpace::Global | StateSpace::Generic => block.grid.global.write(address, source),
            };
            result.map_err(|cause| in_lane(cause, lane))?;
        }
        Ok(())
    }
}

#[inline(always)]
fn read_parameter(block: &Block<'_, '_>, address: u64, destination: &mut [u8]) -> Result<()> {
    let start = address as usize;
    let source =
        block.grid.parameters.get(start..start + destination.len()).context("out of bounds: the parameters")?;
    destination.copy_from_slice(source);
    Ok(())
}

fn local_bytes(warp: &mut Warp, lane: usize, address: u64, length: usize) -> Result<&mut [Option<u8>]> {
    let bytes_per_lane = warp.local_memory.len() / WARP_SIZE;
    let lane_memory = &mut warp.local_memory[lane * bytes_per_lane..][..bytes_per_lane];
    let start = address as usize;
    lane_memory.get_mut(start..start + length).context("out of bounds: local memory")
}

fn read_local(warp: &mut Warp, lane: usize, address: u64, destination: &mut [u8]) -> Result<()> {
    for (stored, byte) in local_bytes(warp, lane, address, destination.len())?.iter().zip(destination) {
        *byte = stored.context("uninitialised: local memory")?;
    }
    Ok(())
}

fn write_local(warp: &mut Warp, lane: usize, address: u64, source: &[u8]) -> Result<()> {
    for (stored, &byte) in local_bytes(warp, lane, address, source.len())?.iter_mut().zip(source) {
        *stored = Some(byte);
    }
    Ok(())
}
