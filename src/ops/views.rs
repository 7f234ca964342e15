//! Cutting, joining and reordering tensors of any dtype. [`Tensor::reshape`] is its own backward.

use std::ops::Range;

use crate::error::{Result, ensure, error};
use crate::kernels::copy;
use crate::tensor::{Shape, Tensor};

/// Fails unless `range` lies within `axis`, and returns the length of that axis.
fn check_range(shape: &Shape, axis: usize, range: &Range<usize>) -> Result<usize> {
    let length = shape.size_of("narrow", axis)?;
    ensure!(
        range.start <= range.end && range.end <= length,
        Shape,
        "narrow",
        "{range:?} is not within axis {axis} of the shape {shape}"
    );
    Ok(length)
}

/// The slice `range` of `axis`.
pub fn narrow(input: &Tensor, axis: usize, range: Range<usize>) -> Result<Tensor> {
    if check_range(input.shape(), axis, &range)? == range.len() {
        return Ok(input.clone());
    }
    copy::narrow(input.device(), input, axis, range)
}

/// The gradient of [`narrow`]'s input, which had `shape`.
pub fn narrow_backward(gradient: &Tensor, shape: &[usize], axis: usize, range: Range<usize>) -> Result<Tensor> {
    let device = gradient.device();
    let shape = Shape::new(shape)?;
    let trailing = check_range(&shape, axis, &range)? - range.end;
    gradient.check("narrow", "the gradient", device, &shape.with(axis, range.len())?, gradient.dtype())?;
    if range.len() == shape[axis] {
        return Ok(gradient.clone());
    }

    // One tensor of zeros pads both sides.
    let zeros = Tensor::zeros(device, &shape.with(axis, range.start.max(trailing))?, gradient.dtype())?;
    copy::join(device, axis, &[(&zeros, 0..range.start), (gradient, 0..range.len()), (&zeros, 0..trailing)])
}

/// Consecutive parts of `axis` with these `lengths`.
pub fn split(input: &Tensor, axis: usize, lengths: &[usize]) -> Result<Vec<Tensor>> {
    let shape = input.shape();
    let total = lengths.iter().copied().fold(0, usize::saturating_add);
    ensure!(
        shape.size_of("split", axis)? == total,
        Shape,
        "split",
        "the lengths {lengths:?} do not add up to axis {axis} of the shape {shape}"
    );
    if lengths.len() == 1 {
        return Ok(vec![input.clone()]);
    }

    let mut ranges = Vec::with_capacity(lengths.len());
    let mut start = 0;
    for length in lengths {
        ranges.push(start..start + length);
        start += length;
    }
    copy::split(input.device(), input, axis, &ranges)
}

/// The gradient of [`split`]'s input.
pub fn split_backward(gradients: &[Tensor], axis: usize) -> Result<Tensor> {
    concatenate(gradients, axis)
}

/// Joins `parts` along `axis`.
pub fn concatenate(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    const NAME: &str = "concatenate";
    let first = parts.first().ok_or_else(|| error!(Shape, NAME, "there are no tensors; give at least one"))?;
    for part in parts {
        let expected_shape = first.shape().with(axis, part.shape().size_of(NAME, axis)?)?;
        part.check(NAME, "a part", first.device(), &expected_shape, first.dtype())?;
    }
    if parts.len() == 1 {
        return Ok(first.clone());
    }
    copy::concatenate(first.device(), axis, &parts.iter().collect::<Vec<_>>())
}

/// The gradients of [`concatenate`]'s parts, which had these `lengths`.
pub fn concatenate_backward(gradient: &Tensor, axis: usize, lengths: &[usize]) -> Result<Vec<Tensor>> {
    split(gradient, axis, lengths)
}

/// Swaps two axes.
pub fn transpose(input: &Tensor, first: usize, second: usize) -> Result<Tensor> {
    input.shape().size_of("transpose", first.max(second))?;
    if first == second {
        return Ok(input.clone());
    }
    copy::swap_axes(input.device(), input, first.min(second), first.max(second))
}

/// The gradient of [`transpose`]'s input.
pub fn transpose_backward(gradient: &Tensor, first: usize, second: usize) -> Result<Tensor> {
    transpose(gradient, first, second)
}
