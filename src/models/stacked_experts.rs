//! Checkpoints that hold all of a layer's experts in one tensor, as gpt-oss's do.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::error::{Result, ensure};
use crate::files::tensors::{NamedTensor, TensorEntry};
use crate::ops;
use crate::tensor::Tensor;

/// One expert's slice of such a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Stacked {
    /// Its index on the first axis.
    pub expert: usize,
    /// How many segments take the slice's rows in turn. It is 1 if they lie one after another.
    pub interleaved_segments: usize,
}

impl Stacked {
    /// This expert's slice of `entry`, which must hold `experts` of `shape`.
    pub fn slice_of(self, entry: &TensorEntry, experts: usize, shape: &[usize]) -> Result<TensorEntry> {
        ensure!(self.expert < experts, Config, entry.name, "the config has {experts} experts, but a layer has more");
        entry.check_shape(&[&[experts], shape].concat())?;
        Ok(entry.slice(self.expert))
    }

    /// The `rows` of a parameter with `row_count` rows, which must lie in one segment. `read` gives the stored rows.
    pub fn read_rows(
        self,
        rows: Range<usize>,
        row_count: usize,
        read: impl FnOnce(Range<usize>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let segments = self.interleaved_segments;
        if segments == 1 || rows.is_empty() {
            return read(rows);
        }
        let rows_per_segment = row_count / segments;
        let segment = rows.start / rows_per_segment;
        let first = rows.start % rows_per_segment;
        let stored = read(first * segments..(first + rows.len()) * segments)?;
        let columns = stored.shape().columns();
        let by_segment = stored.reshape(&[rows.len(), segments, columns])?;
        ops::narrow(&by_segment, 1, segment..segment + 1)?.reshape(&[rows.len(), columns])
    }

    /// The rows of `parameter` in their stored order.
    pub fn interleave(self, parameter: &Tensor) -> Result<Tensor> {
        let shape = parameter.shape();
        let segments = self.interleaved_segments;
        let by_segment = parameter.reshape(&[segments, shape[0] / segments, shape.inner_size(0)])?;
        ops::transpose(&by_segment, 0, 1)?.reshape(shape)
    }
}

/// Collects the experts' slices during an export, until a tensor has them all.
pub struct Stacker {
    experts: usize,
    slices_by_name: BTreeMap<String, Vec<Tensor>>,
}

impl Stacker {
    pub fn new(experts: usize) -> Self {
        Self { experts, slices_by_name: BTreeMap::new() }
    }

    /// Adds the next expert's slice, and returns the whole tensor if that was the last.
    pub fn push(&mut self, NamedTensor { name, tensor }: NamedTensor) -> Result<Option<NamedTensor>> {
        let slices = self.slices_by_name.entry(name.clone()).or_default();
        slices.push(tensor.reshape(&[&[1], &tensor.shape()[..]].concat())?);
        if slices.len() < self.experts {
            return Ok(None);
        }
        let tensor = ops::concatenate(slices, 0)?;
        self.slices_by_name.remove(&name);
        Ok(Some(NamedTensor { name, tensor }))
    }

    /// Fails if a tensor still lacks slices.
    pub fn finish(&self) -> Result<()> {
        let incomplete = self.slices_by_name.keys().next();
        ensure!(incomplete.is_none(), Config, "export", "{incomplete:?} has other than {} experts", self.experts);
        Ok(())
    }
}
