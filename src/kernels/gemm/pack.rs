//! Widens blocks of an operand to f32 or to pairs of bf16, in the order that the register tiles read them.

use std::ops::Range;

#[cfg(target_arch = "x86_64")]
use super::pairs::Pairs;
use super::{Factor, Stored};
use crate::device::Isa;
use crate::kernels::compress::blocks::Rows;
use crate::kernels::cpu::{Arithmetic, Floats, Left, MAX_LANES, Prefetch, dispatch, for_lanes, transpose};
use crate::kernels::quantize::decode::Decoder;

/// A block's rows are too short for the hardware's prefetcher to get ahead.
const ROWS_AHEAD: usize = 4;

#[derive(Clone, Copy)]
enum Source<'a> {
    Dense {
        floats: Floats<'a>,
        columns: usize,
    },
    Fp8(Decoder<'a>),
    Compressed(Rows<'a>),
    #[cfg(target_arch = "x86_64")]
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

    /// Both operands for the fastest arithmetic that loses nothing, and the scale that it leaves to the sums.
    pub fn both(isa: Isa, factors: [Factor<'a>; 2]) -> (Arithmetic, [Self; 2], f32) {
        #[cfg(target_arch = "x86_64")]
        if let (Some(dot), [Some(left), Some(right)]) = (isa.bf16_dot(), factors.map(|factor| Pairs::new(isa, factor)))
            && (left.scale * right.scale).is_normal()
        {
            let packers = [left, right].map(|pairs| Self { isa, source: Source::Pairs(pairs), rowwise: pairs.rowwise });
            return (Arithmetic::Pairs(dot), packers, left.scale * right.scale);
        }
        (isa.into(), factors.map(|factor| Self::new(isa, factor)), 1.0)
    }

    pub fn read(&self, row: usize, column: usize, to: &mut [f32]) {
        self.read_block(row..row + 1, column..column + to.len(), (to, usize::MAX));
    }

    /// Fills the start of each `stride` of `to` with `columns` of one of `rows`.
    fn read_block(&self, rows: Range<usize>, columns: Range<usize>, (to, stride): (&mut [f32], usize)) {
        let first = columns.start;
        let length = columns.len();
        match self.source {
            Source::Dense { floats, columns } => {
                dispatch!(self.isa, |s| for (row, to) in rows.zip(to.chunks_mut(stride)) {
                    floats.read_with(s, row * columns + first, &mut to[..length]);
                })
            }
            Source::Fp8(decoder) => dispatch!(self.isa, |s| for (row, to) in rows.zip(to.chunks_mut(stride)) {
                decoder.read_with(s, row, first, &mut to[..length]);
            }),
            Source::Compressed(matrix) => {
                rows.zip(to.chunks_mut(stride)).for_each(|(row, to)| matrix.read(row, first, &mut to[..length]))
            }
            #[cfg(target_arch = "x86_64")]
            Source::Pairs(pairs) => pairs.read(rows, columns, (to, stride)),
        }
    }

    /// Like [`Self::read_block`], but what needs no widening stays in place.
    fn get<'b>(&self, rows: Range<usize>, columns: Range<usize>, room: &'b mut [f32]) -> (&'b [f32], usize)
    where
        'a: 'b,
    {
        self.in_place(rows.start, columns.start).unwrap_or_else(|| {
            let stride = stride_for(columns.len());
            self.read_block(rows, columns, (room, stride));
            (room, stride)
        })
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
            #[cfg(target_arch = "x86_64")]
            Source::Pairs(pairs) => pairs.upcoming(rows.start, columns.start, size),
        }
    }

    /// The operand from `row` and `column` on, with its row stride, if it needs no widening.
    fn in_place(&self, row: usize, column: usize) -> Option<(&'a [f32], usize)> {
        match self.source {
            Source::Dense { floats, columns } => Some((&floats.as_f32()?[row * columns + column..], columns)),
            #[cfg(target_arch = "x86_64")]
            Source::Pairs(pairs) => pairs.in_place(row, column),
            _ => None,
        }
    }

    /// Packs a left block as it is stored.
    pub fn left<'b>(&'b self, lines: Range<usize>, depth: Range<usize>, to: &'b mut [f32]) -> Left<'b> {
        if self.rowwise {
            let (values, stride) = self.get(lines, depth, to);
            return Left::by_rows(values, stride);
        }
        let stride = stride_for(lines.len());
        self.read_block(depth, lines, (to, stride));
        Left::transposed(to, stride)
    }

    /// Packs a right block as panels of `[depth, width]`, with zeros past the last line.
    ///
    /// `staging` holds [`MAX_LANES`] stored rows of the block.
    pub fn right(&self, lines: Range<usize>, depth: Range<usize>, width: usize, to: &mut [f32], staging: &mut [f32]) {
        if depth.is_empty() {
            return;
        }
        let panel = depth.len() * width;
        if !lines.len().is_multiple_of(width) {
            to[lines.len() / width * panel..][..panel].fill(0.0);
        }
        let (all, group) = if self.rowwise { (&lines, width.min(MAX_LANES)) } else { (&depth, ROWS_AHEAD) };
        for first in (0..all.len()).step_by(group) {
            let rows = all.start + first..all.end.min(all.start + first + group);
            let count = rows.len();
            let next = rows.end..all.end.min(rows.end + group);
            if self.rowwise {
                self.upcoming(next, depth.clone()).fetch(usize::MAX);
                let to = &mut to[first / width * panel + first % width..];
                transpose(self.isa, [count, depth.len()], self.get(rows, depth.clone(), staging), (to, width));
                continue;
            }
            self.upcoming(lines.clone(), next).fetch(usize::MAX);
            let (values, stride) = self.get(rows, lines.clone(), staging);
            dispatch!(self.isa, |s| for row in 0..count {
                let panels = to[(first + row) * width..].chunks_mut(panel);
                for (run, to) in values[row * stride..][..lines.len()].chunks(width).zip(panels) {
                    for_lanes!(s, run.len(), |at| at.store(to, at.load(run)));
                }
            });
        }
    }
}
