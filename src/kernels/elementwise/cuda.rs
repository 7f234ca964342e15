//! Launches `cuda/elementwise.cu`.

use super::{Accumulation, Operation};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::broadcast::BroadcastArray;
use crate::kernels::cuda::args::{self, Array};
use crate::kernels::cuda::{kernel_argument, padded_array};
use crate::kernels::quantize::cuda::{emit_tiles, over_tiles};
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{DType, Shape, SliceMut, Tensor};

const MAX_PARTIAL_SUMS: usize = 16;
/// The columns of partial sums that one block adds up.
const SUMMED_COLUMNS: usize = 32;

kernel_argument! {
    struct Elementwise {
        emit: args::Emit,
        first: BroadcastArray,
        second: BroadcastArray,
        is_product: bool,
    }

    struct ScaleAndAdd {
        target: Array,
        factor: Array,
        terms: Array,
        elements: usize,
        should_accumulate: bool,
    }

    #[derive(Default)]
    struct PartialSums {
        target: Array,
        terms: Array,
        rows: usize,
        columns: usize,
        should_accumulate: bool,
    }

    struct PartialSumsBatch {
        sums: [PartialSums; MAX_PARTIAL_SUMS],
    }
}

pub fn binary(
    cuda: Cuda<'_>,
    operation: Operation,
    a: &Tensor,
    b: &Tensor,
    shape: &Shape,
    emit: &Emit,
) -> Result<Emitted> {
    assert!(!emit.column_sums, "only backward passes ask for column sums, and none ends in this kernel");
    let first = BroadcastArray::new(a, shape)?;
    let second = BroadcastArray::new(b, shape)?;
    let is_product = matches!(operation, Operation::Multiply);
    let launch = over_tiles("elementwise", "combine", shape);
    emit_tiles(cuda, launch, shape, emit, |emit| Elementwise { emit, first, second, is_product })
}

pub fn accumulate(cuda: Cuda<'_>, target: SliceMut<'_>, terms: &Tensor, mode: OutputMode) -> Result<()> {
    let elements = target.elements.len();
    let target = target.writable()?;
    let arguments = ScaleAndAdd {
        target: Array::from(&target),
        factor: Array::NONE,
        terms: terms.into(),
        elements,
        should_accumulate: mode == OutputMode::Accumulate,
    };
    launch_in_place(cuda, &arguments)
}

/// Kernels write partial sums as a matrix of f32. Even one row of them is worth a share of a launch, unless it is long.
pub fn are_partial_sums(accumulation: &Accumulation<'_>) -> bool {
    const MAX_SINGLE_ROW: usize = 1 << 16;
    let Accumulation { target, terms, .. } = accumulation;
    let columns = target.elements.len();
    terms.shape().elements() != columns || (terms.dtype() == DType::F32 && columns <= MAX_SINGLE_ROW)
}

pub fn add_partial_sums(cuda: Cuda<'_>, accumulations: Vec<Accumulation<'_>>) -> Result<()> {
    let mut all_sums = Vec::new();
    for Accumulation { target, terms, mode } in accumulations {
        let columns = target.elements.len();
        all_sums.push(PartialSums {
            target: Array::from(&target.writable()?),
            terms: terms.into(),
            rows: terms.shape().elements() / columns.max(1),
            columns,
            should_accumulate: mode == OutputMode::Accumulate,
        });
    }
    for batch in all_sums.chunks(MAX_PARTIAL_SUMS) {
        let blocks = batch.iter().map(|sums| sums.columns.div_ceil(SUMMED_COLUMNS)).sum();
        let arguments = PartialSumsBatch { sums: padded_array(batch.iter().copied()) };
        cuda.launch(Launch::new("elementwise", "add_partial_sums", blocks), &arguments)?;
    }
    Ok(())
}

pub fn scale_in_place(cuda: Cuda<'_>, target: SliceMut<'_>, factor: &Tensor) -> Result<()> {
    let elements = target.elements.len();
    let target = target.writable()?;
    let arguments = ScaleAndAdd {
        target: Array::from(&target),
        factor: factor.into(),
        terms: Array::NONE,
        elements,
        should_accumulate: true,
    };
    launch_in_place(cuda, &arguments)
}

fn launch_in_place(cuda: Cuda<'_>, arguments: &ScaleAndAdd) -> Result<()> {
    cuda.launch(Launch::grid_stride("elementwise", "in_place", arguments.elements.div_ceil(4)), arguments)
}
