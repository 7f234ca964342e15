//! Launches `cuda/reduce.cu`.

use std::ops::Range;

use super::Reduction;
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::{MAX_GRID_STRIDE_BLOCKS, kernel_argument, padded_array};
use crate::tensor::{DType, Tensor};

/// The tensors that one launch combines.
const MAX_INPUTS: usize = 8;
/// The columns that one block of `sum_axis` takes.
const COLUMNS_PER_BLOCK: usize = 32;

kernel_argument! {
    struct SumAxis {
        input: Array,
        output: Array,
        length: usize,
        inner: usize,
        factor: f32,
    }

    struct ReduceTensors {
        partial_result: Array,
        output: Array,
        rows: usize,
        columns: usize,
        input_columns: usize,
        first_column: usize,
        is_max: bool,
        input_count: usize,
        inputs: [Array; MAX_INPUTS],
    }

    struct AddSquares {
        input: Array,
        block_sums: Array,
        elements: usize,
    }

    struct RootOfSum {
        block_sums: Array,
        output: Array,
        count: usize,
    }

    struct ClippingFactor {
        norm: Array,
        output: Array,
        max_norm: f32,
    }
}

pub fn sum_axis(cuda: Cuda<'_>, input: &Tensor, axis: usize, factor: f32, dtype: DType) -> Result<Tensor> {
    let outer = input.shape().outer_size(axis);
    let inner = input.shape().inner_size(axis);
    let output = Tensor::empty(cuda.device, &[outer, inner], dtype)?;
    let arguments =
        SumAxis { input: input.into(), output: Array::from(&output), length: input.shape()[axis], inner, factor };
    cuda.launch(Launch::new("reduce", "sum_axis", outer * inner.div_ceil(COLUMNS_PER_BLOCK)), &arguments)?;
    Ok(output)
}

/// Combines `columns` of the inputs, which are seen as matrices with rows of `input_columns`.
pub fn reduce_tensors(
    cuda: Cuda<'_>,
    reduction: Reduction,
    inputs: &[&Tensor],
    input_columns: usize,
    columns: Range<usize>,
    output: &Tensor,
) -> Result<()> {
    let rows = output.shape().elements() / columns.len().max(1);
    let launches = inputs.len().div_ceil(MAX_INPUTS);
    // Between launches the result stays in f32, so that it is rounded only once.
    let partial_result =
        if launches > 1 { Some(Tensor::empty(cuda.device, output.shape(), DType::F32)?) } else { None };
    let partial = Array::from(partial_result.as_ref());

    for (index, inputs) in inputs.chunks(MAX_INPUTS).enumerate() {
        let arguments = ReduceTensors {
            partial_result: if index == 0 { Array::NONE } else { partial },
            output: if index + 1 == launches { output.into() } else { partial },
            rows,
            columns: columns.len(),
            input_columns,
            first_column: columns.start,
            is_max: reduction == Reduction::Max,
            input_count: inputs.len(),
            inputs: padded_array(inputs.iter().copied().map(Array::from)),
        };
        cuda.launch(Launch::grid_stride("reduce", "across", rows * columns.len().div_ceil(4)), &arguments)?;
    }
    Ok(())
}

pub fn euclidean_norm(cuda: Cuda<'_>, inputs: &[Tensor]) -> Result<Tensor> {
    // An f64 for each block, which no `DType` stands for.
    let sums = Tensor::zeros(cuda.device, &[MAX_GRID_STRIDE_BLOCKS, 2], DType::I32)?;
    let block_sums = Array::from(&sums);
    let norm = Tensor::empty(cuda.device, &[], DType::F32)?;
    for input in inputs {
        let elements = input.shape().elements();
        let arguments = AddSquares { input: input.into(), block_sums, elements };
        cuda.launch(Launch::grid_stride("reduce", "add_squares", elements.div_ceil(4)), &arguments)?;
    }
    let arguments = RootOfSum { block_sums, output: Array::from(&norm), count: MAX_GRID_STRIDE_BLOCKS };
    cuda.launch(Launch::new("reduce", "root_of_sum", 1), &arguments)?;
    Ok(norm)
}

pub fn clipping_factor(cuda: Cuda<'_>, norm: &Tensor, max_norm: f32) -> Result<Tensor> {
    let factor = Tensor::empty(cuda.device, &[], DType::F32)?;
    let arguments = ClippingFactor { norm: norm.into(), output: Array::from(&factor), max_norm };
    cuda.launch(Launch::one_thread("reduce", "clipping_factor"), &arguments)?;
    Ok(factor)
}
