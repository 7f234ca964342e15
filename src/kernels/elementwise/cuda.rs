use super::{Operation, strides_for};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::AfterEmit;
use crate::kernels::cuda::{padded, words};
use crate::kernels::quantize::cuda::{emit_tiles, over_tiles};
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{Shape, Tensor, Window};

fn broadcast(tensor: &Tensor, shape: &Shape) -> Result<Vec<u64>> {
    let strides = strides_for(tensor, shape)?;
    let leading = shape.leading();
    let from_last =
        |values: &[usize]| padded(values.iter().rev().map(|&value| value as u64).collect(), Shape::MAX_AXES - 1);
    Ok(words![tensor, strides[leading.len()], from_last(leading), from_last(&strides[..leading.len()])])
}

pub fn combine(
    cuda: Cuda<'_>,
    operation: Operation,
    [a, b]: [&Tensor; 2],
    shape: &Shape,
    emit: &Emit,
) -> Result<Emitted> {
    assert!(!emit.column_sums, "only backward passes ask for column sums, and none ends in this kernel");
    let arguments = words![matches!(operation, Operation::Multiply), broadcast(a, shape)?, broadcast(b, shape)?];
    emit_tiles(cuda, over_tiles("elementwise", "combine", shape), shape, emit, |emit| AfterEmit(emit, arguments))
}

/// `target * factor`, or nothing unless it `keeps`, plus each row of `terms`.
pub fn in_place(
    cuda: Cuda<'_>,
    target: Window<'_>,
    keeps: bool,
    factor: Option<&Tensor>,
    terms: Option<&Tensor>,
) -> Result<()> {
    let elements = target.elements.len();
    let rows = terms.map_or(0, |terms| terms.shape().elements() / elements.max(1));
    Launch::grid_stride("elementwise", "in_place", elements.div_ceil(4))
        .run(cuda, words![target.writable()?, factor, terms, elements, rows, keeps])
}
