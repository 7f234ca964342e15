//! Blocks, and finding the best fit among the free ones.

/// A part of a segment. Blocks sort by size first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block {
    pub bytes: usize,
    /// The segment's id.
    pub segment: usize,
    pub offset: usize,
    pub segment_bytes: usize,
}

impl Block {
    pub fn end(self) -> usize {
        self.offset + self.bytes
    }
}

const BINS_PER_POWER_OF_TWO: usize = 8;

/// Free blocks in bins of similar sizes. One tree of them all would take twice as long, which small models would feel.
pub struct FreeBlocks {
    /// Each is in falling order, so that its best fit is the cheapest to remove.
    bins: Vec<Vec<Block>>,
}

/// It never falls as `bytes` rises.
fn bin_of(bytes: usize) -> usize {
    let shift = (bytes / BINS_PER_POWER_OF_TWO).max(1).ilog2() as usize;
    shift * BINS_PER_POWER_OF_TWO + (bytes >> shift)
}

impl FreeBlocks {
    pub fn new() -> Self {
        Self { bins: vec![Vec::new(); bin_of(usize::MAX) + 1] }
    }

    pub fn insert(&mut self, block: Block) {
        let bin = &mut self.bins[bin_of(block.bytes)];
        bin.insert(bin.partition_point(|other| *other > block), block);
    }

    pub fn remove(&mut self, block: &Block) {
        let bin = &mut self.bins[bin_of(block.bytes)];
        if let Some(index) = bin.iter().rposition(|other| other == block) {
            bin.remove(index);
        }
    }

    /// The smallest block with room for `bytes`, among those in segments of at most `max_segment_bytes`.
    pub fn best_fit(&self, bytes: usize, max_segment_bytes: usize) -> Option<Block> {
        let fits = |block: &&Block| block.bytes >= bytes && block.segment_bytes <= max_segment_bytes;
        let bins = self.bins.get(bin_of(bytes)..=bin_of(max_segment_bytes))?;
        bins.iter().find_map(|bin| bin.iter().rfind(fits)).copied()
    }
}
