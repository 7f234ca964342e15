//! The tile size and grid of the Hopper GEMM.

pub const TILE_M: usize = 128;
pub const NARROW_TILE_N: usize = 128;
pub const WIDE_TILE_N: usize = 256;
/// The relative time of one tile. A narrow one moves a third more bytes for each multiply-add.
const NARROW_TILE_COST: usize = 9;
const WIDE_TILE_COST: usize = 16;
/// The blocks that take wide tiles come in clusters of this many.
const CLUSTER_BLOCKS: usize = 2;

/// The rows of tiles and the columns of the output, over all groups.
#[derive(Clone, Copy)]
pub struct TiledOutput {
    pub m_tiles: usize,
    pub n: usize,
}

#[derive(Clone, Copy)]
pub struct Tiling {
    pub tile_n: usize,
    /// Whether the blocks of a cluster take tiles that lie below each other, and share their loads of B.
    pub multicasts: bool,
}

impl TiledOutput {
    /// The tile width with which the last wave of tiles ends first.
    pub fn best_tile_n(self, sm_count: usize) -> usize {
        let waves = |tile_n| self.tile_count(Tiling { tile_n, multicasts: false }).div_ceil(sm_count);
        let narrow_time = waves(NARROW_TILE_N) * NARROW_TILE_COST;
        let wide_time = waves(WIDE_TILE_N) * WIDE_TILE_COST;
        if wide_time < narrow_time { WIDE_TILE_N } else { NARROW_TILE_N }
    }

    /// Wide tiles multicast, unless the spare tiles that complete their last row of clusters would cost another wave.
    pub fn best_tiling(self, tile_n: usize, sm_count: usize) -> Tiling {
        let waves = |multicasts| self.tile_count(Tiling { tile_n, multicasts }).div_ceil(sm_count);
        Tiling { tile_n, multicasts: tile_n == WIDE_TILE_N && self.m_tiles > 1 && waves(true) == waves(false) }
    }

    /// The size of the grid. The kernel is persistent: each block takes tiles until none is left.
    pub fn blocks(self, tiling: Tiling, sm_count: usize) -> usize {
        let cluster_blocks = if tiling.tile_n == WIDE_TILE_N { CLUSTER_BLOCKS } else { 1 };
        let clusters = self.tile_count(tiling).div_ceil(cluster_blocks).min(sm_count / cluster_blocks);
        clusters.max(1) * cluster_blocks
    }

    fn tile_count(self, tiling: Tiling) -> usize {
        let m_tiles = if tiling.multicasts { self.m_tiles.next_multiple_of(CLUSTER_BLOCKS) } else { self.m_tiles };
        m_tiles * self.n.div_ceil(tiling.tile_n)
    }
}
