//! Consecutive runs of a matrix's rows, whose lengths a GPU need not tell the host.
//!
//! An operand that was cast by groups has one scale for each in place of one for all. Tiles restart at each group, and
//! [`Run::scale_rows`] says where their scales lie.

use std::ops::Range;
use std::sync::Arc;

use super::cuda::{args, to_words};
use crate::device::Cuda;
use crate::error::{Result, error};
use crate::tensor::{Operand, QuantizedTensor, ScaleLayout, ScaledCodes, Shape, Tensor};

/// `I32` offsets, from zero to `rows`. Others are a data error.
#[derive(Clone, Debug)]
pub struct Groups {
    pub offsets: Tensor,
    pub rows: usize,
}

/// One group.
#[derive(Clone, Debug)]
pub struct Run {
    pub index: usize,
    pub rows: Range<usize>,
}

impl Groups {
    pub fn count(&self) -> usize {
        self.offsets.shape().elements() - 1
    }

    /// The host waits for the offsets.
    pub fn runs(&self) -> Result<Vec<Run>> {
        let offsets = self.offsets.to_vec::<i32>()?;
        let rows = self.rows as i64;
        let is_valid = |at: usize| match (at, i64::from(offsets[at])) {
            (0, first) => first == 0,
            (_, offset) => (offsets[at - 1].into()..=rows).contains(&offset) && (at < self.count() || offset == rows),
        };
        if let Some(at) = (0..offsets.len()).find(|&at| !is_valid(at)) {
            return Err(error!(
                Data,
                "groups", "offset {} at position {at} does not fit; offsets rise from 0 to {rows}", offsets[at]
            ));
        }
        let run = |(index, pair): (usize, &[i32])| Run { index, rows: pair[0] as usize..pair[1] as usize };
        Ok(offsets.windows(2).enumerate().map(run).collect())
    }

    /// Enough bands of `height` rows for each group to have its own.
    pub fn bands(&self, height: usize) -> usize {
        if height == 1 { self.rows } else { self.rows / height + self.count() }
    }

    pub(super) fn words(&self, cuda: Cuda<'_>) -> Vec<u64> {
        to_words(&self.argument(cuda))
    }

    /// The groups as a CUDA kernel takes them.
    pub(super) fn argument(&self, cuda: Cuda<'_>) -> args::Groups {
        args::Groups { offsets: (&self.offsets).into(), count: self.count(), rows: self.rows, fault: cuda.into() }
    }
}

impl Run {
    /// Its entries on the first axis of the scales.
    pub fn scale_rows(&self, layout: ScaleLayout) -> Range<usize> {
        match layout {
            ScaleLayout::PerTensor => self.index..self.index + 1,
            ScaleLayout::Tiles { rows: 1, .. } => self.rows.clone(),
            ScaleLayout::Tiles { rows: height, .. } => {
                let first = self.rows.start / height + self.index;
                first..first + self.rows.len().div_ceil(height)
            }
        }
    }

    /// Its part of a matrix, without a copy.
    pub fn of(&self, all: &Operand) -> Result<Operand> {
        let own = |tensor: &Tensor| tensor.leading_rows(self.rows.clone());
        let of_codes = |all: &ScaledCodes| {
            let codes = own(&all.codes)?;
            let scales = all.scales.leading_rows(self.scale_rows(all.layout))?;
            Ok(ScaledCodes { scales: scales.reshape(&all.layout.scales_shape(codes.shape()))?, codes, ..all.clone() })
        };
        let shape = Shape::new(&[self.rows.len(), all.shape.columns()])?;
        let of_copies = |fp8: &QuantizedTensor| {
            let [rowwise, columnwise] = [fp8.rowwise(), fp8.columnwise()].map(|copy| copy.map(of_codes).transpose());
            Ok(QuantizedTensor { shape, rowwise: rowwise?, columnwise: columnwise?, ..*fp8 })
        };
        Ok(Operand {
            shape,
            dtype: all.dtype,
            dense: all.dense().map(own).transpose()?,
            quantized: all.quantized().map(of_copies).transpose()?,
            compressed: all
                .compressed
                .as_ref()
                .map(|all| all.with_rows(|part| own(part(all))).map(Arc::new))
                .transpose()?,
        })
    }
}
