//! Picking elements along an axis: the largest, or those at given indices.

use super::{narrow, narrow_backward};
use crate::error::{Result, ensure};
use crate::kernels::embedding::check_indices;
use crate::kernels::{self, take_along_axis as kernel};
use crate::tensor::{Shape, Tensor};

const TAKE: &str = "take_along_axis";

/// The results of [`top_k`]. Both have the input's shape, with `k` elements along the axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopK {
    /// In falling order.
    pub values: Tensor,
    /// Where each value lies along the axis, in `I32`.
    pub indices: Tensor,
}

/// The length of `axis`, which must exist and be short enough for `I32` indices.
fn indexable_length(name: &str, shape: &Shape, axis: usize) -> Result<usize> {
    let length = shape.size_of(name, axis)?;
    let limit = i32::MAX as usize;
    ensure!(length <= limit, Shape, name, "axis {axis} of the shape {shape} is too long; the limit is {limit}");
    Ok(length)
}

/// The `k` largest elements along `axis`. Ties go to the lower index, and NaN is larger than any number.
///
/// Its backward is [`take_along_axis_backward`] with the indices.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let best = ops::top_k(&Tensor::from_slice(&device, &[4], &[1.0f32, 5.0, 3.0, 5.0])?, 3, 0)?;
/// assert_eq!(best.values.to_f32()?, [5.0, 5.0, 3.0]);
/// assert_eq!(best.indices.to_vec::<i32>()?, [1, 3, 2]);
/// # Ok::<(), ottava::Error>(())
/// ```
pub fn top_k(input: &Tensor, k: usize, axis: usize) -> Result<TopK> {
    const NAME: &str = "top_k";
    let device = input.device();
    input.check_float(NAME, "the input", device)?;
    let length = indexable_length(NAME, input.shape(), axis)?;
    ensure!(k <= length, Shape, NAME, "k is {k}, but axis {axis} of the shape {} has {length} elements", input.shape());
    let indices = kernels::top_k::indices(device, input, k, axis)?;
    Ok(TopK { values: kernel::take(device, NAME, input, &indices, axis)?, indices })
}

/// Checks that `indices` can pick along `axis` of an input of `shape`, and returns the other axes.
fn check_shapes(shape: &Shape, indices: &Tensor, axis: usize) -> Result<impl Iterator<Item = usize> + use<>> {
    indexable_length(TAKE, shape, axis)?;
    let other_axes = (0..shape.len()).filter(move |&other| other != axis);
    let index_shape = indices.shape();
    ensure!(
        index_shape.len() == shape.len() && other_axes.clone().all(|other| index_shape[other] <= shape[other]),
        Shape,
        TAKE,
        "the indices have shape {index_shape} and the input {shape}; use as many axes, and no longer ones beside \
         axis {axis}"
    );
    indexable_length(TAKE, index_shape, axis)?;
    Ok(other_axes)
}

/// The elements of `input`, of any dtype, at `I32` `indices` along `axis`, as in `torch.gather`.
///
/// The result has the shape of the indices. Along axis 1 of a matrix, it is `input[i][indices[i][j]]`. The indices do
/// not broadcast: where another of their axes is shorter than the input's, the rest of the input is not read.
pub fn take_along_axis(input: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor> {
    check_indices(TAKE, "the indices", input.device(), indices)?;
    let mut covered = input.clone();
    for other in check_shapes(input.shape(), indices, axis)? {
        covered = narrow(&covered, other, 0..indices.shape()[other])?;
    }
    kernel::take(input.device(), TAKE, &covered, indices, axis)
}

/// The gradient of [`take_along_axis`]'s input. Gradients with the same index add up, in f32 and in their order.
pub fn take_along_axis_backward(
    gradient: &Tensor,
    indices: &Tensor,
    input_shape: &[usize],
    axis: usize,
) -> Result<Tensor> {
    let device = gradient.device();
    check_indices(TAKE, "the indices", device, indices)?;
    let other_axes = check_shapes(&Shape::new(input_shape)?, indices, axis)?;
    gradient.check_float(TAKE, "the gradient", device)?;
    gradient.check(TAKE, "the gradient", device, indices.shape(), gradient.dtype())?;

    let mut sums = kernel::add(device, TAKE, gradient, indices, axis, input_shape[axis])?;
    for other in other_axes {
        let padded_shape = sums.shape().with(other, input_shape[other])?;
        sums = narrow_backward(&sums, &padded_shape, other, 0..indices.shape()[other])?;
    }
    Ok(sums)
}
