//! The tile size, pipeline depth and grid of the Hopper GEMM. `cuda/gemm_hopper.cu` describes its shared memory.

const TILE_M: usize = 128;
const NARROW_TILE_N: usize = 128;
pub const WIDE_TILE_N: usize = 256;
/// The relative time of one tile. A narrow one moves a third more bytes for each multiply-add.
const NARROW_TILE_COST: usize = 9;
const WIDE_TILE_COST: usize = 16;

/// A stage is made of slabs, each this many along `m` or `n` by 128 bytes along `k`.
const SLAB_MN: usize = 128;
const SLAB_BYTES: usize = SLAB_MN * 128;
const SLAB_SCALE_BYTES: usize = SLAB_MN * size_of::<f32>();
const EPILOGUE_BYTES: usize = 32 << 10;
/// What Hopper gives a block, less what aligns the tiles and holds the barriers.
const MAX_SHARED_BYTES: usize = 225 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub tile_n: usize,
    pub stages: usize,
    /// The kernel is persistent: each block takes tiles until none is left.
    pub blocks: usize,
    pub shared_bytes: usize,
}

impl Tiling {
    /// The tile width with which the last wave of tiles ends first.
    pub fn best_tile_n(m: usize, n: usize, sm_count: usize) -> usize {
        let waves = |tile_n| tile_count(m, n, tile_n).div_ceil(sm_count);
        let narrow_time = waves(NARROW_TILE_N) * NARROW_TILE_COST;
        let wide_time = waves(WIDE_TILE_N) * WIDE_TILE_COST;
        if wide_time < narrow_time { WIDE_TILE_N } else { NARROW_TILE_N }
    }

    /// Takes as many stages as shared memory has space for.
    pub fn new(m: usize, n: usize, tile_n: usize, has_block_scales: bool, sm_count: usize) -> Self {
        let slabs = (TILE_M + tile_n) / SLAB_MN;
        let scale_bytes = if has_block_scales { SLAB_SCALE_BYTES } else { 0 };
        let stage_bytes = slabs * (SLAB_BYTES + scale_bytes);
        let stages = (MAX_SHARED_BYTES - EPILOGUE_BYTES) / stage_bytes;
        let blocks = tile_count(m, n, tile_n).min(sm_count);
        Self { tile_n, stages, blocks, shared_bytes: stages * stage_bytes + EPILOGUE_BYTES }
    }
}

fn tile_count(m: usize, n: usize, tile_n: usize) -> usize {
    m.div_ceil(TILE_M) * n.div_ceil(tile_n)
}
