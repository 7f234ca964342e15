//! The tile size and grid of the Hopper GEMM.

pub const TILE_M: usize = 128;
pub const NARROW_TILE_N: usize = 128;
pub const WIDE_TILE_N: usize = 256;
/// The relative time of one tile. A narrow one moves a third more bytes for each multiply-add.
const NARROW_TILE_COST: usize = 9;
const WIDE_TILE_COST: usize = 16;

/// The rows of tiles and the columns of the output, over all groups.
#[derive(Clone, Copy)]
pub struct TiledOutput {
    pub m_tiles: usize,
    pub n: usize,
}

#[derive(Clone, Copy)]
pub struct Tiling {
    pub tile_n: usize,
    /// The kernel is persistent: each block takes tiles until none is left.
    pub blocks: usize,
}

impl TiledOutput {
    /// The tile width with which the last wave of tiles ends first.
    pub fn best_tile_n(self, sm_count: usize) -> usize {
        let waves = |tile_n| self.tile_count(tile_n).div_ceil(sm_count);
        let narrow_time = waves(NARROW_TILE_N) * NARROW_TILE_COST;
        let wide_time = waves(WIDE_TILE_N) * WIDE_TILE_COST;
        if wide_time < narrow_time { WIDE_TILE_N } else { NARROW_TILE_N }
    }

    pub fn tiling(self, tile_n: usize, sm_count: usize) -> Tiling {
        Tiling { tile_n, blocks: self.tile_count(tile_n).min(sm_count) }
    }

    fn tile_count(self, tile_n: usize) -> usize {
        self.m_tiles * self.n.div_ceil(tile_n)
    }
}
