//! The epilogue on the CPU: it scales the f32 accumulators, adds C, the bias and the residual, and stores the result.

use std::ops::Range;

use crate::device::Isa;
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::cpu::{Floats, Prefetch, SharedRows, add_to, dispatch, for_lanes, round_to, store};
use crate::kernels::gemm::Epilogue;
use crate::tensor::{DType, SliceMut};

/// An [`Epilogue`] and its output, in a form that all tasks of a GEMM can share.
pub struct CpuEpilogue<'a> {
    isa: Isa,
    /// The row stride of `c`, `residual` and `output`.
    n: usize,
    /// Multiplies the accumulators before anything is added to them.
    alpha: f32,
    c: Option<Floats<'a>>,
    bias: Option<Floats<'a>>,
    residual: Option<Floats<'a>>,
    output: SharedRows<'a>,
    mode: OutputMode,
}

impl<'a> CpuEpilogue<'a> {
    pub fn new(isa: Isa, n: usize, epilogue: Epilogue<'a>, output: SliceMut<'a>, mode: OutputMode) -> Result<Self> {
        let floats = |tensor| Floats::of(isa, tensor);
        Ok(Self {
            isa,
            n,
            alpha: 1.0,
            c: epilogue.c.map(floats),
            bias: epilogue.bias.map(floats),
            residual: epilogue.residual.map(floats),
            output: SharedRows::from_slice_mut(output)?,
            mode,
        })
    }

    /// For the GEMM of a batch whose output starts at element `first`. There must be no addends.
    pub fn skip(&self, first: usize) -> CpuEpilogue<'_> {
        CpuEpilogue { output: self.output.skip(first), ..*self }
    }

    pub fn with_alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// The memory that [`Self::store`] will touch for this block.
    pub fn prefetch(&self, m_range: Range<usize>, n_range: &Range<usize>) -> impl Iterator<Item = Prefetch> + use<> {
        let start = m_range.start * self.n + n_range.start;
        let addend =
            self.residual.or(self.c).map(|addend| addend.prefetch_block(start, m_range.len(), n_range.len(), self.n));
        [self.output.prefetch_block(start, m_range.len(), n_range.len(), self.n)].into_iter().chain(addend)
    }

    /// Whether one pass in f32 can do it all, as nothing is converted.
    fn is_single_pass(&self) -> bool {
        let is_f32 = |addend: Floats<'_>| addend.as_f32().is_some();
        self.output.dtype == DType::F32
            && self.c.is_none_or(is_f32)
            && self.bias.is_none_or(is_f32)
            && self.residual.is_none_or(is_f32)
    }

    /// Applies the epilogue to a block of `accumulators`, whose rows lie `stride` apart, and writes it to the output.
    /// `row_buffer` must have space for one row of the block.
    ///
    /// # Safety
    /// No other task may store these elements of the output.
    pub unsafe fn store(
        &self,
        m_range: Range<usize>,
        n_range: Range<usize>,
        accumulators: &mut [f32],
        stride: usize,
        row_buffer: &mut [f32],
    ) {
        let Self { isa, alpha, mode, .. } = *self;
        let dtype = self.output.dtype;
        let length = n_range.len();
        let rows = m_range.zip(accumulators.chunks_mut(stride)).map(|(row, sums)| {
            let offset = row * self.n + n_range.start;
            // SAFETY: the caller guarantees that these elements are this task's alone.
            (offset, &mut sums[..length], unsafe { self.output.elements_mut(offset, length) })
        });

        if self.is_single_pass() {
            let c = self.c.and_then(|c| c.as_f32());
            let bias = self.bias.and_then(|bias| bias.as_f32()).map(|bias| &bias[n_range.clone()]);
            let residual = self.residual.and_then(|residual| residual.as_f32());
            return dispatch!(isa, |s| for (offset, sums, output) in rows {
                let output: &mut [f32] = bytemuck::cast_slice_mut(output);
                let c = c.map(|c| &c[offset..][..length]);
                let residual = residual.map(|residual| &residual[offset..][..length]);
                for_lanes!(s, length, |at| {
                    let mut sum = at.load(sums) * alpha;
                    if mode == OutputMode::Accumulate {
                        sum += at.load(output);
                    }
                    if let Some(c) = c {
                        sum += at.load(c);
                    }
                    if let Some(bias) = bias {
                        sum += at.load(bias);
                    }
                    if let Some(residual) = residual {
                        sum += at.load(residual);
                    }
                    at.store(output, sum);
                });
            });
        }

        let row_buffer = &mut row_buffer[..length];
        for (offset, sums, output) in rows {
            if alpha != 1.0 {
                dispatch!(isa, |s| for_lanes!(s, length, |at| at.store(sums, at.load(sums) * alpha)));
            }
            if mode == OutputMode::Accumulate {
                add_to(isa, sums, Floats::new(isa, dtype, output).get(0, row_buffer));
            }
            if let Some(c) = self.c {
                add_to(isa, sums, c.get(offset, row_buffer));
            }
            if let Some(bias) = self.bias {
                add_to(isa, sums, bias.get(n_range.start, row_buffer));
            }
            if let Some(residual) = self.residual {
                round_to(isa, dtype, sums);
                add_to(isa, sums, residual.get(offset, row_buffer));
            }
            store(isa, dtype, sums, output);
        }
    }
}
