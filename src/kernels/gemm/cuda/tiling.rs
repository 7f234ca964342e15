//! How the Hopper kernel cuts up a product.

const ROWS: usize = 128;
pub const WIDTHS: [usize; 2] = [128, 256];
/// A tile's time, for each of [`WIDTHS`]. The narrow one moves a third more bytes for each product.
const COSTS: [usize; 2] = [9, 16];
/// Of one operand's 128 lines in one stage, and of their block scales.
const PART_BYTES: [usize; 2] = [128 * 128, 128 * 4];
const EPILOGUE_BYTES: usize = 32 << 10;
/// What Hopper gives a block, less what aligns the tiles and holds the barriers.
const SHARED_BYTES: usize = 225 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub width: usize,
    pub stages: usize,
    /// Each takes tiles until none is left.
    pub blocks: usize,
    pub shared_bytes: usize,
}

impl Tiling {
    /// The width whose last wave of tiles ends first.
    pub fn best_width([rows, columns]: [usize; 2], processors: usize) -> usize {
        let time = |index: usize| tiles([rows, columns], WIDTHS[index]).div_ceil(processors) * COSTS[index];
        WIDTHS[usize::from(time(1) < time(0))]
    }

    pub fn new(size: [usize; 2], width: usize, has_block_scales: bool, processors: usize) -> Self {
        let stage_bytes = (1 + width / 128) * (PART_BYTES[0] + usize::from(has_block_scales) * PART_BYTES[1]);
        let stages = (SHARED_BYTES - EPILOGUE_BYTES) / stage_bytes;
        let blocks = tiles(size, width).min(processors);
        let shared_bytes = stages * stage_bytes + EPILOGUE_BYTES;
        Self { width, stages, blocks, shared_bytes }
    }
}

fn tiles([rows, columns]: [usize; 2], width: usize) -> usize {
    rows.div_ceil(ROWS) * columns.div_ceil(width)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_tiles_serve_unless_they_leave_processors_idle() {
        let sizes = [[8192, 8192], [4096, 4096], [1024, 4096], [1024, 1024], [16384, 128], [2176, 2048], [5, 8]];
        assert_eq!(sizes.map(|size| Tiling::best_width(size, 132)), [256, 256, 256, 128, 128, 128, 128]);
    }

    #[test]
    fn stages_fill_shared_memory() {
        let kinds = [(128, false), (128, true), (256, false), (256, true)];
        let all = kinds.map(|(width, has_scales)| Tiling::new([300, 4096], width, has_scales, 60));
        assert_eq!(all.map(|tiling| (tiling.stages, tiling.blocks)), [(6, 60), (5, 60), (4, 48), (3, 48)]);
        assert!(all.iter().all(|tiling| tiling.shared_bytes <= SHARED_BYTES));
    }
}
