//! How often each instruction of a launch runs, and which blocks stand for a grid that is too large to interpret.
//!
//! A sampled launch gives no results: it skips the other blocks, the tensor cores' arithmetic and TMA's copies. It
//! takes the same branches as the real one, as long as those do not depend on the data.

/// A grid of more blocks than this is sampled. The probes that kernels must pass are smaller, and so run in full.
const MAX_UNSAMPLED_BLOCKS: u64 = 16;
const MAX_SAMPLES: u64 = 64;
/// If its blocks all run equally many instructions, a sample can end early, once it has this many.
const ENOUGH_INSTRUCTIONS: u64 = 500_000;

/// What a byte that was never written holds under sampling. Such bytes are small positive numbers in every float type.
/// They differ, since the norm of a constant row would be zero, and an amax of zero starts no history.
pub fn filler_byte(address: u64) -> u8 {
    0x3a + (address / 4 % 3) as u8
}

/// The execution counts of one launch.
#[derive(Default)]
pub struct Profile {
    /// Indexed by a warp's position in its block, and then by the instruction.
    pub executions: Vec<Vec<u64>>,
    pub blocks_run: u64,
    pub is_sampled: bool,
}

impl Profile {
    pub fn start(&mut self, grid_blocks: u64, warps: usize, instructions: usize) {
        self.executions = vec![vec![0; instructions]; warps];
        self.blocks_run = 0;
        self.is_sampled = grid_blocks > MAX_UNSAMPLED_BLOCKS;
    }
}

/// Picks the blocks of a sampled launch.
pub struct Sample {
    population: u64,
    stride: u64,
    max_samples: u64,
    taken: u64,
    first_block_instructions: u64,
    are_blocks_alike: bool,
}

impl Sample {
    /// A grid that fits the GPU at once lasts as long as its busiest block, which in a persistent kernel is the first.
    pub fn new(population: u64, fits_at_once: bool) -> Self {
        // The golden ratio spreads the sample evenly. An odd stride meets each remainder of a power of two equally
        // often, and with it each amount of work that a causal mask leaves.
        let stride = (population as f64 * 0.618) as u64 | 1;
        let max_samples = if fits_at_once { 1 } else { MAX_SAMPLES.min(population) };
        Self { population, stride, max_samples, taken: 0, first_block_instructions: 0, are_blocks_alike: true }
    }

    /// The index to run next, given the `instructions` that all so far have run together.
    pub fn next(&mut self, instructions: u64) -> Option<u64> {
        let taken = self.taken;
        if taken == 1 {
            self.first_block_instructions = instructions;
        }
        // One block may do a little more than the others, such as storing a scale.
        self.are_blocks_alike &= instructions.abs_diff(taken * self.first_block_instructions) <= instructions / 100;
        let has_enough = self.are_blocks_alike && taken >= 2 && instructions >= ENOUGH_INSTRUCTIONS;
        self.taken += 1;
        (taken < self.max_samples && !has_enough).then(|| taken * self.stride % self.population)
    }
}
