//! The CPU's epilogue: the sums that join a product, and its store.

use std::ops::Range;

use super::Epilogue;
use crate::device::Isa;
use crate::error::Result;
use crate::kernels::cpu::{Floats, Prefetch, SharedRows, add_to, dispatch, for_lanes, round_to, store};
use crate::tensor::{DType, Window};

pub struct Finish<'a> {
    isa: Isa,
    columns: usize,
    scale: f32,
    addend: Option<Floats<'a>>,
    bias: Option<Floats<'a>>,
    residual: Option<Floats<'a>>,
    output: SharedRows<'a>,
    accumulate: bool,
}

impl<'a> Finish<'a> {
    pub fn new(isa: Isa, columns: usize, epilogue: Epilogue<'a>, output: Window<'a>, accumulate: bool) -> Result<Self> {
        let [addend, bias, residual] = [epilogue.accumulate, epilogue.bias, epilogue.residual]
            .map(|tensor| tensor.map(|tensor| Floats::of(isa, tensor)));
        Ok(Self { isa, columns, scale: 1.0, addend, bias, residual, output: SharedRows::within(output)?, accumulate })
    }

    /// Multiplies the sums first.
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The memory that finishing a block will touch.
    pub fn upcoming(&self, rows: Range<usize>, columns: &Range<usize>) -> impl Iterator<Item = Prefetch> + use<> {
        let start = rows.start * self.columns + columns.start;
        let size = [rows.len(), columns.len()];
        let added = self.residual.or(self.addend).map(|added| added.upcoming(start, size, self.columns));
        [self.output.upcoming(start, size, self.columns)].into_iter().chain(added)
    }

    /// `sums` comes with its row stride, and `room` holds one row.
    ///
    /// # Safety
    /// No other task may finish these elements.
    pub unsafe fn run(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        (sums, stride): (&mut [f32], usize),
        room: &mut [f32],
    ) {
        let Self { isa, scale, accumulate, .. } = *self;
        let dtype = self.output.dtype;
        let length = columns.len();
        let rows = rows.map(|row| row * self.columns + columns.start).zip(sums.chunks_mut(stride));
        // SAFETY: the caller's promise.
        let rows = rows.map(|(first, sums)| (first, &mut sums[..length], unsafe { self.output.run(first, length) }));
        let in_f32 = |term: Option<Floats<'a>>| term.map_or(Some(None), |term| term.as_f32().map(Some));
        if let (DType::F32, false, None, Some(bias), Some(residual)) =
            (dtype, accumulate, self.addend, in_f32(self.bias), in_f32(self.residual))
        {
            let bias = bias.map(|bias| &bias[columns.clone()]);
            return dispatch!(isa, |s| for (first, sums, output) in rows {
                let output = bytemuck::cast_slice_mut(output);
                let residual = residual.map(|all| &all[first..][..length]);
                for_lanes!(s, length, |at| {
                    let mut sum = at.load(sums) * scale;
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
        let room = &mut room[..length];
        for (first, sums, output) in rows {
            if scale != 1.0 {
                dispatch!(isa, |s| for_lanes!(s, length, |at| at.store(sums, at.load(sums) * scale)));
            }
            if accumulate {
                add_to(isa, sums, Floats::new(isa, dtype, output).get(0, room));
            }
            if let Some(addend) = self.addend {
                add_to(isa, sums, addend.get(first, room));
            }
            if let Some(bias) = self.bias {
                add_to(isa, sums, bias.get(columns.start, room));
            }
            if let Some(residual) = self.residual {
                round_to(isa, dtype, sums);
                add_to(isa, sums, residual.get(first, room));
            }
            store(isa, dtype, sums, output);
        }
    }
}
