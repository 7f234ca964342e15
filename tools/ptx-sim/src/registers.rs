//! A warp's registers, and masks of its lanes.

pub const WARP_SIZE: usize = 32;

/// An index into a warp's registers. Literals, addresses of variables and special registers have one too.
pub type Register = usize;

/// One register's value in each lane. An instruction ignores the bits above those of its type.
pub type LaneValues = [u64; WARP_SIZE];

/// A set of lanes, with bit `i` for lane `i`.
pub type LaneMask = u32;

pub const ALL_LANES: LaneMask = u32::MAX;

/// The registers that every kernel starts with, by index. `_` is PTX's sink, for results that nothing reads.
pub const SPECIAL_REGISTERS: [&str; 18] = [
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
    "%laneid",
    "%clusterid.x",
    "%clusterid.y",
    "%clusterid.z",
    "%cluster_ctarank",
    "_",
];

// Indices into `SPECIAL_REGISTERS`. The y and z components follow the x component.
pub const THREAD_INDEX_X: Register = 0;
pub const BLOCK_DIM_X: Register = 3;
pub const BLOCK_INDEX_X: Register = 6;
pub const GRID_DIM_X: Register = 9;
pub const LANE_INDEX: Register = 12;
pub const CLUSTER_INDEX_X: Register = 13;
pub const CLUSTER_RANK: Register = 16;

/// A predicate operand: `p` or `!p`.
#[derive(Clone, Copy)]
pub struct Predicate {
    pub register: Register,
    pub is_negated: bool,
}

/// The lanes in `mask`, from the lowest up.
#[inline]
pub fn lanes_in(mut mask: LaneMask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        if mask == 0 {
            return None;
        }
        let lane = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        Some(lane)
    })
}

/// Copies the lanes in `mask`, and leaves the others as they are.
#[inline(always)]
pub fn write_lanes(destination: &mut LaneValues, values: &LaneValues, mask: LaneMask) {
    for lane in 0..WARP_SIZE {
        let selected_bits = (u64::from(mask) >> lane & 1).wrapping_neg();
        destination[lane] = values[lane] & selected_bits | destination[lane] & !selected_bits;
    }
}
