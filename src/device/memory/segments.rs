//! The caching allocator's bookkeeping: where a request goes, and what goes back to the system.
//!
//! As in PyTorch, a segment is one allocation from the system, and a block is a part of one. Free blocks are split to
//! fit a request, and merged with their neighbours again. The segments stay within a budget that follows the live peak.
//! A request takes the first of these:
//!
//! 1. The best fit in a segment that is not much larger. A tensor that lives long keeps its whole segment from being
//!    released, and the next longer batch may have no use for the rest of it.
//! 2. A new segment, if releasing stale ones makes room for it in the budget.
//! 3. The best fit in any segment.
//! 4. A new segment, for which smaller empty ones are released too.
//!
//! A request is new if there have never been as many live blocks of its size. An empty segment is stale if it has not
//! been used since the last new request. A step of fixed size soon makes no new requests. Its segments are then only
//! ever replaced by larger ones, which ends, so that a warm step never goes to the system.

use std::collections::BTreeMap;

use super::blocks::{Block, FreeBlocks};

/// Blocks start at multiples of this within their segment, which is what `cuMemAlloc` promises and cuBLASLt assumes.
const BLOCK_ALIGNMENT: usize = 256;
/// The unit of a segment's size, which is a cache line.
const SEGMENT_UNIT: usize = 64;
/// A request first looks in segments of up to this many times its size.
const MAX_SEGMENT_RATIO: usize = 3;
/// Under this live peak, a kernel's scratch memory can be much of the pool. If a smaller tensor takes part of its
/// segment, the budget has no room for a second one.
const SMALL_PEAK_BYTES: usize = 4 << 20;
/// So under that peak, the segment may also exceed the request by no more than this share of the peak. In a large pool,
/// this rule would triple the allocations from the system while the lengths vary.
const MAX_SURPLUS_SHARE: f64 = 0.05;
/// A request that is not new also looks in segments of up to this share of the live peak. Tensors that outlive their
/// step, such as cached weight casts, shift the free blocks from step to step, and that should cost no new segments.
const SMALL_SEGMENT_SHARE: f64 = 0.25;
/// What the segments should stay within, over the live peak.
const BUDGET: f64 = 1.25;
/// More sizes than any one step asks for. Past this many, those without a live block are forgotten.
const MAX_IDLE_SIZES: usize = 1 << 14;

/// Segments, each of which owns a `Memory` that goes back to the system when it is dropped.
pub struct Segments<Memory> {
    /// By id. A released segment leaves a gap.
    segments: Vec<Option<Segment<Memory>>>,
    unused_ids: Vec<usize>,
    free_blocks: FreeBlocks,
    /// By the size that was asked for.
    demands: BTreeMap<usize, Demand>,
    /// Counts events, and gives all times here.
    clock: u64,
    last_new_request_at: u64,
    reserved_bytes: usize,
    /// The size of the segments that are wholly free.
    empty_bytes: usize,
    stale_bytes: usize,
    live_blocks: usize,
    /// What the requests for the blocks in use asked for.
    live_bytes: usize,
    peak_live_bytes: usize,
}

/// What the caller knows of how long a block will be in use.
#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    Unknown,
    /// It outlives many steps, as a KV cache does. So it first looks only in segments that it fills.
    Long,
}

/// The live blocks of one size.
#[derive(Default)]
struct Demand {
    count: usize,
    max_count: usize,
}

struct Segment<Memory> {
    memory: Memory,
    bytes: usize,
    /// In the order of their offsets. No two touch.
    free_blocks: Vec<Block>,
    /// When it became wholly free, if it is.
    emptied_at: Option<u64>,
}

/// A block that is in use.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub block: Block,
    requested_bytes: usize,
}

/// The size of a new segment for `bytes`. There are eight sizes per power of two, so at most an eighth is wasted, and
/// slowly growing lengths seldom need new segments.
pub fn segment_size(bytes: usize) -> usize {
    let units = bytes.div_ceil(SEGMENT_UNIT);
    let spacing = (units.next_power_of_two() / 16).max(1);
    units.next_multiple_of(spacing).saturating_mul(SEGMENT_UNIT)
}

/// The largest block that a request of `bytes` takes whole, since the rest would be of little use.
pub fn max_unsplit_bytes(bytes: usize) -> usize {
    segment_size(bytes.div_ceil(BLOCK_ALIGNMENT).saturating_mul(BLOCK_ALIGNMENT))
}

impl<Memory> Segments<Memory> {
    pub fn new() -> Self {
        Self {
            segments: Vec::new(),
            unused_ids: Vec::new(),
            free_blocks: FreeBlocks::new(),
            demands: BTreeMap::new(),
            clock: 0,
            last_new_request_at: 0,
            reserved_bytes: 0,
            empty_bytes: 0,
            stale_bytes: 0,
            live_blocks: 0,
            live_bytes: 0,
            peak_live_bytes: 0,
        }
    }

    /// The size of all segments.
    pub fn reserved_bytes(&self) -> usize {
        self.reserved_bytes
    }

    pub fn memory(&self, allocation: Allocation) -> &Memory {
        &self.segment(allocation.block.segment).memory
    }

    /// Serves a request from a free block. If it should get a new segment instead, this makes room in the budget for
    /// one of [`segment_size`], and returns `None`.
    pub fn allocate_or_make_room(&mut self, bytes: usize, lifetime: Lifetime) -> Option<Allocation> {
        let is_new = self.is_new_request(bytes);
        if is_new {
            self.last_new_request_at = self.tick();
            self.stale_bytes = self.empty_bytes;
            self.forget_idle_sizes();
        }

        let max_segment_bytes = match lifetime {
            Lifetime::Long => max_unsplit_bytes(bytes),
            Lifetime::Unknown if is_new => self.max_similar_bytes(bytes),
            Lifetime::Unknown => self.max_similar_bytes(bytes).max(self.share_of_peak(SMALL_SEGMENT_SHARE)),
        };
        if let Some(allocation) = self.allocate_best_fit(bytes, max_segment_bytes) {
            return Some(allocation);
        }

        let excess_bytes = self.excess_bytes(bytes);
        if self.stale_bytes < excess_bytes
            && let Some(allocation) = self.allocate_anywhere(bytes)
        {
            return Some(allocation);
        }

        // Either the stale segments are enough, or no free block fits and so all empty segments are too small.
        self.release_least_recently_used(excess_bytes);
        None
    }

    /// Serves a request from the smallest free block that fits, whatever the size of its segment.
    pub fn allocate_anywhere(&mut self, bytes: usize) -> Option<Allocation> {
        self.allocate_best_fit(bytes, usize::MAX)
    }

    /// Adds `memory`, which has `segment_bytes`, and serves a request from it.
    pub fn allocate_in_new_segment(&mut self, memory: Memory, segment_bytes: usize, bytes: usize) -> Allocation {
        let id = self.unused_ids.pop().unwrap_or_else(|| {
            self.segments.push(None);
            self.segments.len() - 1
        });
        let block = Block { bytes: segment_bytes, segment: id, offset: 0, segment_bytes };
        self.segments[id] = Some(Segment { memory, bytes: segment_bytes, free_blocks: vec![block], emptied_at: None });
        self.reserved_bytes += segment_bytes;
        self.take(block, bytes)
    }

    /// Frees a block, and merges it with its free neighbours.
    pub fn free(&mut self, allocation: Allocation) {
        let Allocation { mut block, requested_bytes } = allocation;
        self.live_blocks -= 1;
        self.live_bytes -= requested_bytes;
        if let Some(demand) = self.demands.get_mut(&requested_bytes) {
            demand.count -= 1;
        }
        let now = self.tick();
        let segment = self.segments[block.segment].as_mut().expect("a segment outlives its blocks");

        let mut index = segment.free_blocks.partition_point(|other| other.offset < block.offset);
        if segment.free_blocks.get(index).is_some_and(|next| next.offset == block.end()) {
            let next = segment.free_blocks.remove(index);
            self.free_blocks.remove(&next);
            block.bytes += next.bytes;
        }
        if index > 0 && segment.free_blocks[index - 1].end() == block.offset {
            index -= 1;
            let previous = segment.free_blocks.remove(index);
            self.free_blocks.remove(&previous);
            block = Block { bytes: previous.bytes + block.bytes, ..previous };
        }
        segment.free_blocks.insert(index, block);
        self.free_blocks.insert(block);

        if block.bytes == segment.bytes {
            segment.emptied_at = Some(now);
            self.empty_bytes += segment.bytes;
        }
    }

    /// Releases every segment that is wholly free.
    pub fn release_empty(&mut self) {
        self.release_least_recently_used(usize::MAX);
    }

    /// Frees a block and gives up its segment, if the block starts that segment and is alone in it.
    #[cfg(feature = "candle-0_11-cuda")]
    pub fn take_segment(&mut self, allocation: Allocation) -> Option<Memory> {
        let block = allocation.block;
        let free_bytes: usize = self.segment(block.segment).free_blocks.iter().map(|free| free.bytes).sum();
        if block.offset > 0 || block.bytes + free_bytes < block.segment_bytes {
            return None;
        }
        self.free(allocation);
        Some(self.remove_empty(block.segment))
    }

    fn segment(&self, id: usize) -> &Segment<Memory> {
        self.segments[id].as_ref().expect("a segment outlives its blocks")
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn is_new_request(&self, bytes: usize) -> bool {
        self.demands.get(&bytes).is_none_or(|demand| demand.count == demand.max_count)
    }

    /// The largest segment that is not much larger than a request of `bytes`.
    fn max_similar_bytes(&self, bytes: usize) -> usize {
        let by_ratio = bytes.max(BLOCK_ALIGNMENT).saturating_mul(MAX_SEGMENT_RATIO);
        if self.peak_live_bytes >= SMALL_PEAK_BYTES {
            return by_ratio;
        }
        let by_surplus = bytes.saturating_add(self.share_of_peak(MAX_SURPLUS_SHARE));
        by_ratio.min(by_surplus).max(max_unsplit_bytes(bytes))
    }

    fn share_of_peak(&self, share: f64) -> usize {
        (share * self.peak_live_bytes as f64) as usize
    }

    fn forget_idle_sizes(&mut self) {
        if self.demands.len() > self.live_blocks + MAX_IDLE_SIZES {
            self.demands.retain(|_, demand| demand.count > 0);
        }
    }

    fn allocate_best_fit(&mut self, bytes: usize, max_segment_bytes: usize) -> Option<Allocation> {
        let block = self.free_blocks.best_fit(bytes, max_segment_bytes)?;
        Some(self.take(block, bytes))
    }

    /// Serves a request from the start of the free `block`.
    fn take(&mut self, mut block: Block, requested_bytes: usize) -> Allocation {
        let demand = self.demands.entry(requested_bytes).or_default();
        demand.count += 1;
        demand.max_count = demand.max_count.max(demand.count);
        self.live_blocks += 1;
        self.live_bytes += requested_bytes;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
        self.free_blocks.remove(&block);
        self.unmark_empty(block.segment);
        let segment = self.segments[block.segment].as_mut().expect("a segment outlives its blocks");

        let index = segment.free_blocks.partition_point(|other| other.offset < block.offset);
        let needed_bytes = requested_bytes.next_multiple_of(BLOCK_ALIGNMENT);
        if block.bytes > max_unsplit_bytes(requested_bytes) {
            let rest = Block { bytes: block.bytes - needed_bytes, offset: block.offset + needed_bytes, ..block };
            segment.free_blocks[index] = rest;
            self.free_blocks.insert(rest);
            block.bytes = needed_bytes;
        } else {
            segment.free_blocks.remove(index);
        }
        Allocation { block, requested_bytes }
    }

    /// How far a new segment for a request of `bytes` would go over the budget.
    fn excess_bytes(&self, bytes: usize) -> usize {
        let peak_bytes = self.peak_live_bytes.max(self.live_bytes.saturating_add(bytes));
        let reserved_bytes = self.reserved_bytes.saturating_add(segment_size(bytes));
        reserved_bytes.saturating_sub((BUDGET * peak_bytes as f64) as usize)
    }

    /// Stops counting a segment as empty or stale.
    fn unmark_empty(&mut self, id: usize) {
        let Some(segment) = &mut self.segments[id] else { return };
        let Some(emptied_at) = segment.emptied_at.take() else { return };
        self.empty_bytes -= segment.bytes;
        if emptied_at < self.last_new_request_at {
            self.stale_bytes -= segment.bytes;
        }
    }

    /// Releases empty segments of at least `bytes` in all, or as many as there are.
    fn release_least_recently_used(&mut self, bytes: usize) {
        if bytes == 0 || self.empty_bytes == 0 {
            return;
        }
        let emptied_at = |id: &usize| self.segments[*id].as_ref()?.emptied_at;
        let mut empty_ids: Vec<_> = (0..self.segments.len()).filter(|id| emptied_at(id).is_some()).collect();
        empty_ids.sort_unstable_by_key(emptied_at);

        let target_bytes = self.reserved_bytes.saturating_sub(bytes);
        for id in empty_ids {
            if self.reserved_bytes <= target_bytes {
                break;
            }
            self.remove_empty(id);
        }
    }

    fn remove_empty(&mut self, id: usize) -> Memory {
        self.unmark_empty(id);
        let segment = self.segments[id].take().expect("a segment is released once");
        self.unused_ids.push(id);
        self.free_blocks.remove(&segment.free_blocks[0]);
        self.reserved_bytes -= segment.bytes;
        segment.memory
    }
}
