//! Launches `cuda/copy.cu`, which does every layout change as a few strided copies.

use std::ops::Range;

use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::{kernel_argument, padded_array};
use crate::tensor::{SliceMut, Tensor};

const COPY_AXES: usize = 5;
/// The copies that one launch takes.
const MAX_COPIES: usize = 4;

kernel_argument! {
    #[derive(Default)]
    struct StridedCopy {
        from: u64,
        to: u64,
        word_bytes: usize,
        words: usize,
        sizes: [usize; COPY_AXES],
        from_strides: [usize; COPY_AXES],
        to_strides: [usize; COPY_AXES],
    }

    struct CopyBatch {
        copies: [StridedCopy; MAX_COPIES],
    }
}

/// One axis of a copy. The strides are in bytes.
struct Axis {
    size: usize,
    from_stride: usize,
    to_stride: usize,
}

/// A tensor, and the index along some axis at which a copy starts in it.
struct SliceStart<'a> {
    tensor: &'a Tensor,
    index: usize,
}

impl StridedCopy {
    /// Copies `contiguous_bytes` for each index of `outer_axes`, which are listed from the innermost.
    fn new(from: u64, to: u64, contiguous_bytes: usize, outer_axes: &[Axis]) -> Self {
        // The widest word that every address and stride is a multiple of.
        let mut address_bits = from as usize | to as usize | contiguous_bytes;
        for axis in outer_axes {
            address_bits |= axis.from_stride | axis.to_stride;
        }
        let word_bytes = [16, 4, 2].into_iter().find(|&bytes| address_bits.is_multiple_of(bytes)).unwrap_or(1);

        let innermost = Axis { size: contiguous_bytes / word_bytes, from_stride: word_bytes, to_stride: word_bytes };
        let axes = || std::iter::once(&innermost).chain(outer_axes);
        Self {
            from,
            to,
            word_bytes,
            words: axes().map(|axis| axis.size).product(),
            sizes: padded_array(axes().map(|axis| axis.size)),
            from_strides: padded_array(axes().map(|axis| axis.from_stride / word_bytes)),
            to_strides: padded_array(axes().map(|axis| axis.to_stride / word_bytes)),
        }
    }

    /// Copies `length` indices of `axis` between two tensors that agree in their other axes.
    fn of_slice(axis: usize, length: usize, from: SliceStart<'_>, to: SliceStart<'_>) -> Self {
        let outer = from.tensor.shape().outer_size(axis);
        let inner = from.tensor.shape().inner_size(axis);
        let index_bytes = inner * from.tensor.dtype().size();
        let address = |start: &SliceStart<'_>| start.tensor.address() + (start.index * index_bytes) as u64;
        let outer_axis = Axis {
            size: outer,
            from_stride: from.tensor.shape()[axis] * index_bytes,
            to_stride: to.tensor.shape()[axis] * index_bytes,
        };
        Self::new(address(&from), address(&to), length * index_bytes, &[outer_axis])
    }
}

fn launch_copies(cuda: Cuda<'_>, copies: &[StridedCopy]) -> Result<()> {
    for batch in copies.chunks(MAX_COPIES) {
        let max_words = batch.iter().map(|copy| copy.words).max().unwrap_or(0);
        let mut launch = Launch::grid_stride("copy", "copy", max_words);
        launch.blocks_y = batch.len();
        cuda.launch(launch, &CopyBatch { copies: padded_array(batch.iter().copied()) })?;
    }
    Ok(())
}

pub fn join(cuda: Cuda<'_>, axis: usize, pieces: &[(&Tensor, Range<usize>)], output: &Tensor) -> Result<()> {
    let mut copies = Vec::with_capacity(pieces.len());
    let mut output_index = 0;
    for (tensor, range) in pieces {
        let from = SliceStart { tensor, index: range.start };
        let to = SliceStart { tensor: output, index: output_index };
        copies.push(StridedCopy::of_slice(axis, range.len(), from, to));
        output_index += range.len();
    }
    launch_copies(cuda, &copies)
}

pub fn split(cuda: Cuda<'_>, input: &Tensor, axis: usize, ranges: &[Range<usize>]) -> Result<Vec<Tensor>> {
    let mut outputs = Vec::with_capacity(ranges.len());
    let mut copies = Vec::with_capacity(ranges.len());
    for range in ranges {
        let output = Tensor::empty(cuda.device, &input.shape().with(axis, range.len())?, input.dtype())?;
        let from = SliceStart { tensor: input, index: range.start };
        let to = SliceStart { tensor: &output, index: 0 };
        copies.push(StridedCopy::of_slice(axis, range.len(), from, to));
        outputs.push(output);
    }
    launch_copies(cuda, &copies)?;
    Ok(outputs)
}

/// Copies `[outer, first, between, second, inner]` to `[outer, second, between, first, inner]`.
pub fn swap_axes(cuda: Cuda<'_>, input: &Tensor, first: usize, second: usize, output: &Tensor) -> Result<()> {
    let shape = input.shape();
    let outer = shape.outer_size(first);
    let inner = shape.inner_size(second);
    let inner_bytes = inner * input.dtype().size();
    let between = shape[first + 1..second].iter().product::<usize>();
    let outer_stride = shape[first] * between * shape[second] * inner_bytes;
    // In the output's order, so that neighbouring threads write neighbouring words.
    let axes = [
        Axis { size: shape[first], from_stride: between * shape[second] * inner_bytes, to_stride: inner_bytes },
        Axis { size: between, from_stride: shape[second] * inner_bytes, to_stride: shape[first] * inner_bytes },
        Axis { size: shape[second], from_stride: inner_bytes, to_stride: between * shape[first] * inner_bytes },
        Axis { size: outer, from_stride: outer_stride, to_stride: outer_stride },
    ];
    launch_copies(cuda, &[StridedCopy::new(input.address(), output.address(), inner_bytes, &axes)])
}

pub fn assign(cuda: Cuda<'_>, target: SliceMut<'_>, source: Option<&Tensor>) -> Result<()> {
    let target = target.writable()?;
    let gpu = cuda.gpu;
    match source {
        Some(source) => gpu.copy(target.address(), gpu, source.address(), target.byte_len()),
        None => gpu.clear(target.address(), target.byte_len()),
    }
}
