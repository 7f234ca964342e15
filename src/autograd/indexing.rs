//! The operations of `ops` that move a variable's elements: views, slices, joins and lookups.

use std::ops::Range;

use super::Var;
use super::graph::BackwardFn;
use super::var::{OutputType, from_one_output};
use crate::error::{Result, ensure};
use crate::ops::{self, Permutation};
use crate::tensor::Tensor;

/// The results of [`Var::top_k`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VarTopK {
    /// The largest values, in falling order.
    pub values: Var,
    /// Their indices along the axis, as `I32`.
    pub indices: Tensor,
}

impl Var {
    /// [`Tensor::reshape`]
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let input_shape = *self.shape();
        self.unary("reshape", self.value().reshape(shape)?, move |gradient| gradient.reshape(&input_shape))
    }

    /// Inserts an axis of size one before `axis`, such as the one that a sum took away.
    pub fn unsqueeze(&self, axis: usize) -> Result<Self> {
        let shape = self.shape();
        ensure!(axis <= shape.len(), Shape, "unsqueeze", "the shape {shape} has no place for an axis {axis}");
        self.reshape(&[&shape[..axis], &[1], &shape[axis..]].concat())
    }

    /// Divides the last axis into `[heads, channels]`.
    pub fn split_heads(&self, channels: usize) -> Result<Self> {
        let heads = self.shape().columns() / channels.max(1);
        self.reshape(&[self.shape().leading(), &[heads, channels]].concat())
    }

    /// [`ops::broadcast`]
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let input_shape = *self.shape();
        let output = ops::broadcast(self.value(), shape)?;
        self.unary("broadcast", output, move |gradient| ops::add_backward(gradient, &input_shape))
    }

    /// [`ops::transpose`]
    pub fn transpose(&self, first_axis: usize, second_axis: usize) -> Result<Self> {
        let output = ops::transpose(self.value(), first_axis, second_axis)?;
        self.unary("transpose", output, move |gradient| ops::transpose_backward(gradient, first_axis, second_axis))
    }

    /// [`ops::narrow`]
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let shape = *self.shape();
        let output = ops::narrow(self.value(), axis, range.clone())?;
        self.unary("narrow", output, move |gradient| ops::narrow_backward(gradient, &shape, axis, range))
    }

    /// [`ops::split`]
    pub fn split<const PARTS: usize>(&self, axis: usize, lengths: [usize; PARTS]) -> Result<[Self; PARTS]> {
        Ok(self.split_many(axis, &lengths)?.try_into().expect("each length gives a part"))
    }

    /// [`Self::split`] into a number of parts that is known only at run time.
    pub fn split_many(&self, axis: usize, lengths: &[usize]) -> Result<Vec<Self>> {
        let parts = ops::split(self.value(), axis, lengths)?;
        let part_types: Vec<_> = parts.iter().map(OutputType::of).collect();
        let backward: BackwardFn = Box::new(move |cx, gradients| {
            let mut grad_parts = Vec::new();
            for (part_type, gradient) in part_types.into_iter().zip(gradients) {
                grad_parts.push(part_type.gradient_or_zeros(cx, gradient)?);
            }
            Ok(vec![Some(ops::split_backward(&grad_parts, axis)?)])
        });
        Self::record("split", &[self], parts, backward)
    }

    /// [`ops::concatenate`]
    pub fn concatenate(parts: &[Self], axis: usize) -> Result<Self> {
        let values: Vec<_> = parts.iter().map(|part| part.value().clone()).collect();
        let output = ops::concatenate(&values, axis)?;
        let lengths: Vec<_> = parts.iter().map(|part| part.shape()[axis]).collect();
        let backward = from_one_output(move |_, gradient| {
            Ok(ops::concatenate_backward(gradient, axis, &lengths)?.into_iter().map(Some).collect())
        });
        let inputs: Vec<_> = parts.iter().collect();
        Ok(Self::record("concatenate", &inputs, vec![output], backward)?.remove(0))
    }

    /// [`ops::take_along_axis`]
    pub fn take_along_axis(&self, indices: &Tensor, axis: usize) -> Result<Self> {
        self.record_taken(ops::take_along_axis(self.value(), indices, axis)?, indices, axis)
    }

    /// [`ops::top_k`]
    pub fn top_k(&self, k: usize, axis: usize) -> Result<VarTopK> {
        let ops::TopK { values, indices } = ops::top_k(self.value(), k, axis)?;
        Ok(VarTopK { values: self.record_taken(values, &indices, axis)?, indices })
    }

    /// The largest value along `axis`, which goes away. Of equal values, the first gets the gradient.
    pub fn max(&self, axis: usize) -> Result<Self> {
        let largest = self.top_k(1, axis)?.values;
        largest.reshape(&[&self.shape()[..axis], &self.shape()[axis + 1..]].concat())
    }

    /// Records that `taken` holds this variable's elements at `indices`.
    fn record_taken(&self, taken: Tensor, indices: &Tensor, axis: usize) -> Result<Self> {
        let shape = *self.shape();
        let indices = indices.clone();
        self.unary("take_along_axis", taken, move |gradient| {
            ops::take_along_axis_backward(gradient, &indices, &shape, axis)
        })
    }

    /// [`ops::gather_rows`]
    pub fn gather_rows(&self, indices: &Tensor) -> Result<Self> {
        let output = ops::gather_rows(self.value(), indices)?;
        let rows = self.shape().rows();
        let indices = indices.clone();
        self.unary("gather_rows", output, move |gradient| ops::gather_rows_backward(gradient, &indices, rows))
    }

    /// [`ops::scatter_rows`]
    pub fn scatter_rows(&self, indices: &Tensor, rows: usize) -> Result<Self> {
        let output = ops::scatter_rows(self.value(), indices, rows)?;
        let indices = indices.clone();
        self.unary("scatter_rows", output, move |gradient| ops::scatter_rows_backward(gradient, &indices))
    }

    /// [`ops::permute`], which sorts tokens by their experts.
    pub fn permute_tokens(&self, permutation: &Permutation) -> Result<Self> {
        let output = ops::permute(self.value(), permutation)?;
        let shape = *self.shape();
        let permutation = permutation.clone();
        self.unary("permute", output, move |gradient| ops::permute_backward(gradient, &permutation)?.reshape(&shape))
    }

    /// [`ops::unpermute`]
    pub fn unpermute_tokens(&self, permutation: &Permutation, weights: impl Into<Self>) -> Result<Self> {
        let weights = weights.into();
        let rows = self.value().clone();
        let weight_values = weights.value().clone();
        let output = ops::unpermute(&rows, permutation, &weight_values)?;
        let permutation = permutation.clone();
        self.binary("unpermute", &weights, output, move |gradient| {
            ops::unpermute_backward(&rows, &permutation, &weight_values, gradient)
        })
    }
}
