//! Launches `cuda/attention.cu`, which runs on every GPU.

use super::Side;
use super::argument::Attention;
use crate::device::{Cuda, Launch};
use crate::error::{Result, error};
use crate::kernels::attention::Problem;

/// There are kernels for these head dimensions. A smaller one is padded to the next.
const HEAD_DIMS: [usize; 3] = [64, 128, MAX_HEAD_DIM];
const MAX_HEAD_DIM: usize = 256;
const RESIDENT_ROWS_PER_WARP: usize = 16;
/// The backward pass has one row of its grid for each of dQ, dK and dV.
const BACKWARD_TARGETS: usize = 3;

/// A kernel's variant and the size of its blocks.
struct BlockConfig {
    padded_head_dim: usize,
    resident_rows: usize,
    threads: u32,
    shared_bytes: usize,
}

impl BlockConfig {
    /// Takes as many warps as shared memory has space for, with `resident_tiles` tiles of their rows.
    fn new(cuda: Cuda<'_>, problem: &Problem, resident_tiles: usize) -> Result<Self> {
        let head_dim = problem.head_dim_qk().max(problem.head_dim_v());
        let padded_head_dim = HEAD_DIMS.into_iter().find(|&padded| head_dim <= padded).ok_or_else(|| {
            error!(Shape, "attention", "a head has {head_dim} channels; the limit on a GPU is {MAX_HEAD_DIM}")
        })?;

        let element_size = problem.query.dtype().size();
        let streamed_rows = 64 / element_size;
        let padded_row_bytes = |columns: usize| columns * element_size + 16;
        let shared_bytes = |warps: usize| {
            let resident_rows = warps * RESIDENT_ROWS_PER_WARP;
            let input_bytes = (resident_tiles * resident_rows + 2 * streamed_rows) * padded_row_bytes(padded_head_dim);
            let score_bytes = resident_rows * padded_row_bytes(streamed_rows);
            input_bytes + score_bytes
        };
        let warps = [4, 2].into_iter().find(|&warps| shared_bytes(warps) <= cuda.gpu.max_shared_bytes).unwrap_or(1);
        Ok(Self {
            padded_head_dim,
            resident_rows: warps * RESIDENT_ROWS_PER_WARP,
            threads: 32 * warps as u32,
            shared_bytes: shared_bytes(warps),
        })
    }

    fn launch<'a>(&self, kernel: &'a str, blocks: usize) -> Launch<'a> {
        let launch = Launch::new("attention", kernel, blocks);
        Launch { threads: self.threads, shared_bytes: self.shared_bytes, ..launch }
    }
}

pub fn forward(cuda: Cuda<'_>, problem: &Problem, argument: &Attention) -> Result<()> {
    // Only Q is resident.
    let resident_tiles = 1;
    let config = BlockConfig::new(cuda, problem, resident_tiles)?;
    let kernel = format!("forward_{}_{}", problem.query.dtype(), config.padded_head_dim);
    let blocks = problem.block_count(Side::Queries, config.resident_rows);
    cuda.launch(config.launch(&kernel, blocks), argument)
}

pub fn backward(cuda: Cuda<'_>, problem: &Problem, argument: &Attention) -> Result<()> {
    // Either Q and dO are resident, or K and V.
    let resident_tiles = 2;
    let config = BlockConfig::new(cuda, problem, resident_tiles)?;
    let kernel = format!("backward_{}_{}", problem.query.dtype(), config.padded_head_dim);
    // The spare blocks of the smaller side return at once.
    let query_blocks = problem.block_count(Side::Queries, config.resident_rows);
    let key_blocks = problem.block_count(Side::Keys, config.resident_rows);
    let launch = config.launch(&kernel, query_blocks.max(key_blocks));
    cuda.launch(Launch { blocks_y: BACKWARD_TARGETS, ..launch }, argument)
}
