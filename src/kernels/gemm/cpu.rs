//! A cache-blocked GEMM. Each task owns a block of the output, and keeps a packed block of the right operand in L2
//! while chunks of the left one pass by it.

use std::ops::Range;

use super::finish::Finish;
use super::pack::{Packer, stride_for};
use super::{Epilogue, Problem, few_rows};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{
    Arithmetic, MAX_LANES, Prefetch, STEPS_PER_FETCH, TILE_ROWS, carve, carved, multiply, tile_columns,
};
use crate::tensor::Window;

#[derive(Clone, Copy)]
struct Blocking {
    /// The lanes summed in registers before they join the total. Only this setting affects the result's bits.
    depth: usize,
    columns: usize,
    chunk_rows: usize,
}

const USUAL: Blocking = Blocking { depth: 256, columns: 384, chunk_rows: 8 * TILE_ROWS };
/// For long sums of f32 on AVX-512, whose cores have the L2 for it. It visits the totals half as often.
const DEEP: Blocking = Blocking { depth: 512, columns: 256, chunk_rows: 4 * TILE_ROWS };
const BLOCK_ROWS: usize = 1056;
#[cfg(target_arch = "x86_64")]
const _: () = assert!(2 * USUAL.depth <= super::pairs::LONGEST_RUN && USUAL.columns <= super::pairs::LONGEST_RUN);
/// Multiply-adds that take as long as one element-wise operation.
const PRODUCTS_PER_WORK: usize = 32;

pub fn gemm(
    cpu: Cpu<'_>,
    problem: Problem<'_>,
    epilogue: Epilogue<'_>,
    output: Window<'_>,
    accumulate: bool,
) -> Result<()> {
    let Problem { rows, columns, depth, .. } = problem;
    if rows == 0 || columns == 0 {
        return Ok(());
    }
    let isa = cpu.isa;
    let width = tile_columns(cpu.isa);
    let finish = Finish::new(isa, columns, epilogue, output, accumulate)?;
    if rows <= few_rows::MOST_ROWS && problem.right.rowwise && depth > 0 {
        return few_rows::gemm(cpu, problem, &finish);
    }
    let work = (rows.max(PRODUCTS_PER_WORK) * columns).saturating_mul(depth.max(1)) / PRODUCTS_PER_WORK;
    let (arithmetic, [left, right], scale) = Packer::both(isa, [problem.left, problem.right]);
    let depth = depth.div_ceil(arithmetic.products_per_lane());
    let is_deep = width == 4 * MAX_LANES && depth >= 4 * DEEP.depth && arithmetic.products_per_lane() == 1;
    let blocking = if is_deep { DEEP } else { USUAL };
    let [row_blocks, column_blocks] =
        block_counts(blocking, rows, columns.div_ceil(width), width, cpu.threads_for(work));
    let gemm = Gemm { isa, blocking, arithmetic, left, right, depth, width, finish: finish.scaled(scale) };
    let tallest = rows.div_ceil(TILE_ROWS).div_ceil(row_blocks) * TILE_ROWS;
    let widest = columns.div_ceil(width).div_ceil(column_blocks) * width;
    let deepest = depth.min(blocking.depth);
    let lengths = [
        if depth > blocking.depth { tallest } else { blocking.chunk_rows } * stride_for(widest),
        stride_for(blocking.chunk_rows) * stride_for(deepest),
        deepest * widest,
        MAX_LANES * stride_for(deepest.max(widest)),
        // An address, in the room of two floats, for each fetch that a chunk's tiles can make.
        2 * (blocking.chunk_rows / TILE_ROWS) * (widest / width) * (deepest / STEPS_PER_FETCH),
    ];
    let blocks = (0..row_blocks * column_blocks).map(|block| {
        (
            part(rows, TILE_ROWS, row_blocks, block / column_blocks),
            part(columns, width, column_blocks, block % column_blocks),
        )
    });
    cpu.for_each_with_scratch(work, carved(&lengths), blocks, |(rows, columns), scratch| {
        gemm.block(rows, columns, carve(scratch, lengths));
    })
}

/// The fewest blocks that fit the caches and give each thread as many as the others.
fn block_counts(blocking: Blocking, rows: usize, panels: usize, width: usize, threads: usize) -> [usize; 2] {
    let [mut down, mut across] = [rows.div_ceil(BLOCK_ROWS), panels.div_ceil(blocking.columns / width)];
    while !(down * across).is_multiple_of(threads) && down * across < 8 * threads {
        let can_split_rows = (down + 1) * blocking.chunk_rows <= rows;
        if across < panels && (panels * width / across >= rows / down || !can_split_rows) {
            across += 1;
        } else if can_split_rows {
            down += 1;
        } else {
            break;
        }
    }
    [down, across]
}

/// Part `index` of `0..length` cut into `parts` at multiples of `unit`.
fn part(length: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| (length.div_ceil(unit) * index / parts * unit).min(length);
    edge(index)..edge(index + 1)
}

struct Gemm<'a> {
    isa: Isa,
    blocking: Blocking,
    arithmetic: Arithmetic,
    left: Packer<'a>,
    right: Packer<'a>,
    /// In lanes.
    depth: usize,
    /// Of a panel.
    width: usize,
    finish: Finish<'a>,
}

impl Gemm<'_> {
    fn block(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        [sums, left, right, staging, addresses]: [&mut [f32]; 5],
    ) {
        let width = self.width;
        let addresses = bytemuck::cast_slice_mut(addresses);
        let panels = columns.len().div_ceil(width);
        let stride = stride_for(columns.len().next_multiple_of(width));
        for start in (0..self.depth.max(1)).step_by(self.blocking.depth) {
            let depth = start..self.depth.min(start + self.blocking.depth);
            self.right.right(columns.clone(), depth.clone(), width, right, staging);
            for first in rows.clone().step_by(self.blocking.chunk_rows) {
                let chunk = first..rows.end.min(first + self.blocking.chunk_rows);
                let sums =
                    &mut sums[if self.depth > self.blocking.depth { (first - rows.start) * stride } else { 0 }..];
                if depth.is_empty() {
                    sums.fill(0.0);
                } else {
                    let left = self.left.left(chunk.clone(), depth.clone(), left);
                    let next_rows = if self.depth > self.blocking.depth { self.blocking.chunk_rows } else { 0 };
                    let next_sums = Prefetch::new(
                        sums.as_ptr().wrapping_add(self.blocking.chunk_rows * stride),
                        next_rows,
                        4 * columns.len(),
                        4 * stride,
                    );
                    let upcoming = self.upcoming(&rows, &chunk, &columns, &depth).chain([next_sums]);
                    let listed =
                        upcoming.fold(0, |listed, block| listed + block.list(self.isa, &mut addresses[listed..]));
                    let mut shares = addresses[..listed].chunks(listed.div_ceil(panels).max(1));
                    for (index, panel) in right.chunks(depth.len() * width).take(panels).enumerate() {
                        let size = [chunk.len(), width, depth.len()];
                        let left = left.fetching(shares.next().unwrap_or_default());
                        multiply(
                            self.arithmetic,
                            size,
                            left,
                            (panel, width),
                            (&mut sums[index * width..], stride),
                            start > 0,
                        );
                    }
                }
                if depth.end == self.depth {
                    // SAFETY: the rows lie in this task's block, and blocks do not overlap.
                    unsafe { self.finish.run(chunk, columns.clone(), (sums, stride), staging) };
                }
            }
        }
    }

    /// What is needed after `chunk` is multiplied: the next chunk, and at the last depth the output and what joins it.
    fn upcoming(
        &self,
        rows: &Range<usize>,
        chunk: &Range<usize>,
        columns: &Range<usize>,
        depth: &Range<usize>,
    ) -> impl Iterator<Item = Prefetch> {
        let (first, next_depth) = match chunk.end < rows.end {
            true => (chunk.end, depth.clone()),
            false => (rows.start, depth.end..self.depth.min(depth.end + self.blocking.depth)),
        };
        let next = self.left.upcoming(first..rows.end.min(first + self.blocking.chunk_rows), next_depth);
        let finished = chunk.start..if depth.end == self.depth { chunk.end } else { chunk.start };
        [next].into_iter().chain(self.finish.upcoming(finished, columns))
    }
}
