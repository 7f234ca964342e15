//! The rows of a projection that has fewer key/value heads than tensor-parallel ranks.
//!
//! Each key/value head is then replicated on consecutive ranks, which shard its query heads. With four query heads, two
//! key/value heads and four ranks:
//!
//! ```text
//! the parameter:  q0 q1 q2 q3 k0 k1 v0 v1,  or interleaved  q0 q1 k0 v0 q2 q3 k1 v1
//! the ranks:      q0 k0 v0 | q1 k0 v0 | q2 k1 v1 | q3 k1 v1
//! ```

use std::ops::Range;

use crate::comm::split;

/// Which rows of a parameter each rank holds, when some rows are on several.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ReplicatedHeads {
    /// How many consecutive ranks hold each key/value head.
    pub copies: usize,
    /// The rows are this many equal blocks, each on ranks of its own. An interleaved weight has one for each key/value
    /// head, and any other has just one.
    pub blocks: usize,
    /// The rows of one block, in order.
    pub parts: Vec<HeadRows>,
}

/// The rows of the queries, the keys or the values in one block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct HeadRows {
    pub rows: usize,
    pub is_replicated: bool,
}

impl ReplicatedHeads {
    /// For a parameter that holds only the part at `index`, if that is replicated. There must be only one block.
    pub fn of_part(&self, index: usize) -> Option<Self> {
        let part = self.parts[index];
        part.is_replicated.then(|| Self { parts: vec![part], ..*self })
    }

    /// The rows over all ranks.
    pub fn rows(&self) -> usize {
        self.blocks * self.parts.iter().map(|part| part.rows).sum::<usize>()
    }

    /// The global rows that `rank` of `ranks` holds. There is one range for each part.
    pub fn ranges_of_rank(&self, ranks: usize, rank: usize) -> Vec<Range<usize>> {
        let ranks_per_block = ranks / self.blocks;
        let rank_in_block = rank % ranks_per_block;
        let block_rows = self.rows() / self.blocks;

        let mut ranges = Vec::with_capacity(self.parts.len());
        let mut part_start = rank / ranks_per_block * block_rows;
        for part in &self.parts {
            let copies = if part.is_replicated { self.copies } else { 1 };
            let shard = split(part.rows, ranks_per_block / copies, rank_in_block / copies);
            ranges.push(part_start + shard.start..part_start + shard.end);
            part_start += part.rows;
        }
        ranges
    }

    /// What each of `ranks` ranks holds of each part. The heads divide evenly, so it is the same on all.
    pub fn local_parts(&self, ranks: usize) -> impl Iterator<Item = HeadRows> {
        let ranges = self.ranges_of_rank(ranks, 0);
        self.parts.iter().zip(ranges).map(|(part, range)| HeadRows { rows: range.len(), ..*part })
    }
}
