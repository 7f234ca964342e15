//! Packing: widens blocks of A and B to f32 or to pairs of bf16, in the order in which the micro-kernel reads them.
//!
//! "Rows" and "columns" here are those of the stored matrix, whichever of them is `k`.

use std::ops::Range;

#[cfg(target_arch = "x86_64")]
use super::bf16_pairs::Bf16Pairs;
use crate::device::Isa;
use crate::kernels::compress::blocks::CompressedRows;
use crate::kernels::cpu::{Arithmetic, Floats, MAX_LANES, MatrixA, Prefetch, Strided, dispatch, for_lanes, transpose};
use crate::kernels::gemm::{GemmOperand, Storage};
use crate::kernels::quantize::decode::Decoder;
use crate::tensor::{DType, Tensor};

/// How many rows ahead to prefetch. A block's rows are too short for the hardware's prefetcher to get ahead.
const PREFETCH_ROWS: usize = 4;

/// Pads a row to an odd number of cache lines, which spreads the rows of a block over the cache's sets.
pub const fn padded_stride(length: usize) -> usize {
    (length.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

/// The packers of both operands, and the arithmetic that they pack for.
pub struct Packers<'a> {
    pub arithmetic: Arithmetic,
    pub a: Packer<'a>,
    pub b: Packer<'a>,
    /// The scale that packing leaves out, and that the epilogue must apply.
    pub alpha: f32,
}

impl<'a> Packers<'a> {
    /// Picks the fastest arithmetic in which every product is exact.
    pub fn new(isa: Isa, a: GemmOperand<'a>, b: GemmOperand<'a>) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(dot) = isa.bf16_dot()
            && let Some(a_pairs) = Bf16Pairs::new(isa, a)
            && let Some(b_pairs) = Bf16Pairs::new(isa, b)
            && (a_pairs.scale * b_pairs.scale).is_normal()
        {
            let packer = |operand, pairs| Packer { source: Source::Bf16Pairs(pairs), ..Packer::new(isa, operand) };
            return Self {
                arithmetic: Arithmetic::Bf16Pairs(dot),
                a: packer(a, a_pairs),
                b: packer(b, b_pairs),
                alpha: a_pairs.scale * b_pairs.scale,
            };
        }
        Self { arithmetic: isa.into(), a: Packer::new(isa, a), b: Packer::new(isa, b), alpha: 1.0 }
    }
}

/// The reader for each way in which an operand can be stored.
#[derive(Clone, Copy)]
enum Source<'a> {
    Dense {
        floats: Floats<'a>,
        row_stride: usize,
    },
    Quantized(Decoder<'a>),
    Compressed(CompressedRows<'a>),
    #[cfg(target_arch = "x86_64")]
    Bf16Pairs(Bf16Pairs<'a>),
}

/// Packs blocks of one operand.
#[derive(Clone, Copy)]
pub struct Packer<'a> {
    isa: Isa,
    source: Source<'a>,
    /// The values or codes that `source` reads.
    elements: &'a Tensor,
    is_k_major: bool,
}

impl<'a> Packer<'a> {
    /// A packer that widens to f32, and applies any scales as it does.
    pub fn new(isa: Isa, operand: GemmOperand<'a>) -> Self {
        let source = match operand.storage {
            Storage::Dense(tensor) => {
                Source::Dense { floats: Floats::of(isa, tensor), row_stride: tensor.shape().columns() }
            }
            Storage::Quantized(codes) => Source::Quantized(Decoder::new(isa, codes)),
            Storage::Compressed(matrix) => Source::Compressed(CompressedRows::new(isa, matrix)),
        };
        Self { isa, source, elements: operand.elements(), is_k_major: operand.is_k_major }
    }

    /// The stored bytes of those of `rows` that exist.
    pub fn stored_rows(&self, rows: Range<usize>) -> &'a [u8] {
        let shape = self.elements.shape();
        let offset = |row: usize| row.min(shape.rows()) * shape.columns() * self.elements.dtype().size();
        &self.elements.host()[offset(rows.start)..offset(rows.end)]
    }

    /// The operand from `row` and the even `column` on, with two values in each lane, if it is bf16 that would be
    /// widened to f32 and its rows are whole lanes.
    pub fn borrow_bf16_block(&self, row: usize, column: usize) -> Option<Strided<&'a [f32]>> {
        let Source::Dense { row_stride, .. } = self.source else { return None };
        if self.elements.dtype() != DType::BF16 || !row_stride.is_multiple_of(2) {
            return None;
        }
        let lanes: &[f32] = bytemuck::try_cast_slice(self.elements.host::<u8>()).ok()?;
        Some(Strided { values: &lanes[(row * row_stride + column) / 2..], stride: row_stride / 2 })
    }

    /// Widens the first `output.len()` values of a row.
    pub fn read_row(&self, row: usize, output: &mut [f32]) {
        self.read_block(row..row + 1, 0..output.len(), output, usize::MAX);
    }

    /// Widens a block into `output`, whose rows lie `stride` apart.
    fn read_block(&self, rows: Range<usize>, columns: Range<usize>, output: &mut [f32], stride: usize) {
        let first_column = columns.start;
        let length = columns.len();
        match self.source {
            Source::Dense { floats, row_stride } => {
                dispatch!(self.isa, |s| for (row, output) in rows.zip(output.chunks_mut(stride)) {
                    floats.read_with(s, row * row_stride + first_column, &mut output[..length]);
                })
            }
            Source::Quantized(decoder) => {
                dispatch!(self.isa, |s| for (row, output) in rows.zip(output.chunks_mut(stride)) {
                    decoder.read_with(s, row, first_column, &mut output[..length]);
                })
            }
            Source::Compressed(matrix) => {
                for (row, output) in rows.zip(output.chunks_mut(stride)) {
                    matrix.read(row, first_column, &mut output[..length]);
                }
            }
            #[cfg(target_arch = "x86_64")]
            Source::Bf16Pairs(pairs) => pairs.read_block(rows, columns, output, stride),
        }
    }

    /// The operand from `row` and `column` on, if it needs no widening.
    fn borrow_block(&self, row: usize, column: usize) -> Option<Strided<&'a [f32]>> {
        match self.source {
            Source::Dense { floats, row_stride } => {
                Some(Strided { values: &floats.as_f32()?[row * row_stride + column..], stride: row_stride })
            }
            #[cfg(target_arch = "x86_64")]
            Source::Bf16Pairs(pairs) => pairs.borrow_block(row, column),
            _ => None,
        }
    }

    /// A block of the operand: in place if it needs no widening, and else widened into `buffer`.
    pub fn borrow_or_read_block<'b>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        buffer: &'b mut [f32],
    ) -> Strided<&'b [f32]>
    where
        'a: 'b,
    {
        self.borrow_block(rows.start, columns.start).unwrap_or_else(|| {
            let stride = padded_stride(columns.len());
            self.read_block(rows, columns, buffer, stride);
            Strided { values: &*buffer, stride }
        })
    }

    /// The memory that packing a block will read. `mn_range` runs along `m` in A, and along `n` in B.
    pub fn prefetch(&self, mn_range: Range<usize>, k_range: Range<usize>) -> Prefetch {
        let (rows, columns) = if self.is_k_major { (mn_range, k_range) } else { (k_range, mn_range) };
        match &self.source {
            Source::Dense { floats, row_stride } => {
                floats.prefetch_block(rows.start * row_stride + columns.start, rows.len(), columns.len(), *row_stride)
            }
            Source::Quantized(decoder) => decoder.prefetch_block(rows.start, columns.start, rows.len(), columns.len()),
            Source::Compressed(matrix) => matrix.prefetch_block(rows.start, columns.start, rows.len(), columns.len()),
            #[cfg(target_arch = "x86_64")]
            Source::Bf16Pairs(pairs) => pairs.prefetch(rows, columns),
        }
    }

    /// Packs a block of A without transposing it. The micro-kernel broadcasts A by elements, so it takes either layout.
    pub fn pack_a<'b>(&'b self, m_range: Range<usize>, k_range: Range<usize>, packed: &'b mut [f32]) -> MatrixA<'b> {
        if self.is_k_major {
            let Strided { values, stride } = self.borrow_or_read_block(m_range, k_range, packed);
            return MatrixA::k_major(values, stride);
        }
        let stride = padded_stride(m_range.len());
        self.read_block(k_range, m_range, packed, stride);
        MatrixA::m_major(packed, stride)
    }

    /// Packs a block of B as panels of `[k_range.len(), nr]`, and pads the last panel with zeros.
    ///
    /// `staging` must have space for [`MAX_LANES`] stored rows of the block.
    pub fn pack_b(
        &self,
        n_range: Range<usize>,
        k_range: Range<usize>,
        nr: usize,
        packed: &mut [f32],
        staging: &mut [f32],
    ) {
        if k_range.is_empty() {
            return;
        }
        let panel_length = k_range.len() * nr;
        if !n_range.len().is_multiple_of(nr) {
            packed[n_range.len() / nr * panel_length..][..panel_length].fill(0.0);
        }

        let block_rows = if self.is_k_major { &n_range } else { &k_range };
        let rows_per_step = if self.is_k_major { nr.min(MAX_LANES) } else { PREFETCH_ROWS };
        for offset in (0..block_rows.len()).step_by(rows_per_step) {
            let first_row = block_rows.start + offset;
            let rows = first_row..block_rows.end.min(first_row + rows_per_step);
            let row_count = rows.len();
            let next_rows = rows.end..block_rows.end.min(rows.end + rows_per_step);
            if self.is_k_major {
                // Each stored row becomes a column of one panel.
                self.prefetch(next_rows, k_range.clone()).fetch(usize::MAX);
                let source = self.borrow_or_read_block(rows, k_range.clone(), staging);
                let panel_columns = &mut packed[offset / nr * panel_length + offset % nr..];
                transpose(self.isa, row_count, k_range.len(), source, Strided { values: panel_columns, stride: nr });
            } else {
                // Each stored row gives one row to every panel.
                self.prefetch(n_range.clone(), next_rows).fetch(usize::MAX);
                let Strided { values, stride } = self.borrow_or_read_block(rows, n_range.clone(), staging);
                dispatch!(self.isa, |s| for row in 0..row_count {
                    let panel_rows = packed[(offset + row) * nr..].chunks_mut(panel_length);
                    for (source, panel_row) in values[row * stride..][..n_range.len()].chunks(nr).zip(panel_rows) {
                        for_lanes!(s, source.len(), |at| at.store(panel_row, at.load(source)));
                    }
                });
            }
        }
    }
}
