//! Widens blocks of an operand to f32 or to pairs of bf16, in the order that the register tiles read them.

use std::ops::Range;

use super::pairs::Pairs;
use super::{Factor, Stored};
use crate::device::Isa;
use crate::kernels::compress::blocks::Rows;
use crate::kernels::cpu::{Floats, Left, MAX_LANES, Prefetch, dispatch, for_lanes, transpose};
use crate::kernels::quantize::decode::Decoder;

/// A block's rows are too short for the hardware's prefetcher to get ahead.
const ROWS_AHEAD: usize = 4;

#[derive(Clone, Copy)]
enum Source<'a> {
    Dense { floats: Floats<'a>, columns: usize },
    Fp8(Decoder<'a>),
    Compressed(Rows<'a>),
    Pairs(Pairs<'a>),
}

/// An operand. Its "lines" are the rows of the output on the left, and the columns on the right.
#[derive(Clone, Copy)]
pub struct Packer<'a> {
    isa: Isa,
    source: Source<'a>,
    rowwise: bool,
}

/// A row stride of an odd number of cache lines, which spreads the rows over the cache's sets.
pub const fn stride_for(length: usize) -> usize {
    (length.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

impl<'a> Packer<'a> {
    pub fn new(isa: Isa, Factor { stored, rowwise }: Factor<'a>) -> Self {
        let source = match stored {
            Stored::Dense(tensor) => {
                Source::Dense { floats: Floats::of(isa, tensor), columns: tensor.shape().columns() }
            }
            Stored::Fp8(codes) => Source::Fp8(Decoder::new(isa, codes)),
            Stored::Compressed(matrix) => Source::Compressed(Rows::new(isa, matrix)),
        };
        Self { isa, source, rowwise }
    }

    /// Its depth is counted in pairs.
    pub fn of_pairs(isa: Isa, pairs: Pairs<'a>) -> Self {
        Self { isa, source: Source::Pairs(pairs), rowwise: pairs.rowwise }
    }

    pub fn read(&self, row: usize, column: usize, to: &mut [f32]) {
        match &self.source {
            Source::Dense { floats, columns } => floats.read(row * columns + column, to),
            Source::Fp8(decoder) => decoder.read(row, column, to),
            Source::Compressed(rows) => rows.read(row, column, to),
            Source::Pairs(pairs) => pairs.read(row, column, to),
        }
    }

    /// The memory that packing a block will read.
    pub fn upcoming(&self, lines: Range<usize>, depth: Range<usize>) -> Prefetch {
        let (rows, columns) = if self.rowwise { (lines, depth) } else { (depth, lines) };
        let size = [rows.len(), columns.len()];
        match &self.source {
            Source::Dense { floats, columns: stride } => {
                floats.upcoming(rows.start * stride + columns.start, size, *stride)
            }
            Source::Fp8(decoder) => decoder.upcoming(rows.start, columns.start, size),
            Source::Compressed(matrix) => matrix.upcoming(rows.start, columns.start, size),
            Source::Pairs(pairs) => pairs.upcoming(rows.start, columns.start, size),
        }
    }

    /// The operand from `row` and `column` on, with its row stride, if it needs no widening.
    fn in_place(&self, row: usize, column: usize) -> Option<(&'a [f32], usize)> {
        match self.source {
            Source::Dense { floats, columns } => Some((&floats.as_f32()?[row * columns + column..], columns)),
            Source::Pairs(pairs) => pairs.in_place(row, column),
            _ => None,
        }
    }

    /// Packs a left block as it is stored.
    pub fn left<'b>(&'b self, lines: Range<usize>, depth: Range<usize>, to: &'b mut [f32]) -> Left<'b> {
        let (rows, columns) = if self.rowwise { (lines, depth) } else { (depth, lines) };
        if let Some((values, stride)) = self.in_place(rows.start, columns.start).filter(|_| self.rowwise) {
            return Left::by_rows(values, stride);
        }
        let stride = stride_for(columns.len());
        for (row, to) in rows.zip(to.chunks_mut(stride)) {
            self.read(row, columns.start, &mut to[..columns.len()]);
        }
        if self.rowwise { Left::by_rows(to, stride) } else { Left::transposed(to, stride) }
    }

    /// Packs a right block as panels of `[depth, width]`, with zeros past the last line.
    pub fn right(&self, lines: Range<usize>, depth: Range<usize>, width: usize, to: &mut [f32], staging: &mut [f32]) {
        if depth.is_empty() {
            return;
        }
        let (panel, mut ahead) = (depth.len() * width, self.upcoming(lines.clone(), depth.clone()));
        if !lines.len().is_multiple_of(width) {
            to[lines.len() / width * panel..][..panel].fill(0.0);
        }
        let rows_per_step = if matches!(self.source, Source::Pairs(_)) && !self.rowwise { 2 } else { 1 };
        ahead.fetch(ROWS_AHEAD * rows_per_step);
        if self.rowwise {
            let (stride, group) = (stride_for(depth.len()), width.min(MAX_LANES));
            for first in (0..lines.len()).step_by(group) {
                let count = group.min(lines.len() - first);
                for (index, row) in staging.chunks_mut(stride).take(count).enumerate() {
                    ahead.fetch(1);
                    self.read(lines.start + first + index, depth.start, &mut row[..depth.len()]);
                }
                transpose(
                    self.isa,
                    [count, depth.len()],
                    (staging, stride),
                    (&mut to[first / width * panel + first % width..], width),
                );
            }
            return;
        }
        for (index, row) in depth.enumerate() {
            ahead.fetch(rows_per_step);
            let values = self.in_place(row, lines.start).map(|(values, _)| values).unwrap_or_else(|| {
                self.read(row, lines.start, &mut staging[..lines.len()]);
                staging
            });
            dispatch!(self.isa, |s| for (run, to) in
                values[..lines.len()].chunks(width).zip(to[index * width..].chunks_mut(panel))
            {
                for_lanes!(s, run.len(), |at| at.store(to, at.load(run)));
            });
        }
    }
}
