//! The performance counters of a launch, like those that Nsight Compute reports.

use crate::registers::WARP_SIZE;

const SECTOR_BYTES: u64 = 32;
const BANKS: usize = 32;
const BANK_BYTES: usize = 4;

/// The totals of one launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Instructions, each counted once per warp.
    pub instructions: u64,
    /// The bytes that threads read from and wrote to global memory.
    pub global_bytes: u64,
    /// Global accesses, each counted once per warp.
    pub requests: u64,
    /// The distinct 32-byte sectors of each request, summed.
    pub sectors: u64,
    /// The extra wavefronts that shared-memory accesses took.
    pub bank_conflicts: u64,
    /// Bytes of local memory that threads touched.
    pub local_bytes: u64,
}

/// The address that one lane accesses.
#[derive(Clone, Copy, Default)]
pub(crate) struct LaneAddress {
    pub lane: usize,
    pub address: u64,
}

impl Counters {
    /// Counts one warp's access to global memory, which moves `bytes` over all its lanes.
    pub(crate) fn count_global(&mut self, lanes: &[LaneAddress], bytes: u64) {
        let mut sectors = [0; WARP_SIZE];
        let sectors = &mut sectors[..lanes.len()];
        for (sector, lane) in sectors.iter_mut().zip(lanes) {
            *sector = lane.address / SECTOR_BYTES;
        }
        sectors.sort_unstable();
        self.global_bytes += bytes;
        self.requests += u64::from(!lanes.is_empty());
        self.sectors += sectors.chunk_by(|a, b| a == b).count() as u64;
    }

    /// Counts one TMA copy, which is taken to be perfectly coalesced.
    pub(crate) fn count_bulk_copy(&mut self, bytes: u64) {
        self.global_bytes += bytes;
        self.requests += 1;
        self.sectors += bytes.div_ceil(SECTOR_BYTES);
    }

    /// Counts one warp's access to shared memory, of `lane_bytes` in each lane, which is a power of two.
    ///
    /// Lanes are served in groups that ask for 128 bytes together. Within a group, each further distinct word in the
    /// same bank costs a wavefront. An access wider than a bank is treated as one word of a wider bank.
    pub(crate) fn count_shared(&mut self, lanes: &[LaneAddress], lane_bytes: usize) {
        let word_shift = lane_bytes.max(BANK_BYTES).ilog2();
        let group_shift = (BANKS * BANK_BYTES).ilog2() - word_shift;
        let bank_mask = (1 << group_shift) - 1;
        for group in lanes.chunk_by(|a, b| a.lane >> group_shift == b.lane >> group_shift) {
            let mut words_in_bank = [0u8; BANKS];
            let mut first_word_in_bank = [0; BANKS];
            let mut wavefronts = 1;
            for (index, lane) in group.iter().enumerate() {
                let word = lane.address >> word_shift;
                let bank = word as usize & bank_mask;
                if words_in_bank[bank] == 0 {
                    words_in_bank[bank] = 1;
                    first_word_in_bank[bank] = word;
                    continue;
                }
                let is_broadcast = word == first_word_in_bank[bank]
                    || group[..index].iter().any(|earlier| earlier.address >> word_shift == word);
                if !is_broadcast {
                    words_in_bank[bank] += 1;
                    wavefronts = wavefronts.max(words_in_bank[bank]);
                }
            }
            self.bank_conflicts += u64::from(wavefronts - 1);
        }
    }
}
