//! Launches `cuda/elementwise.cu`.

use super::{Operation, broadcast_strides};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::cuda::args::{self, Array};
use crate::kernels::cuda::{kernel_argument, padded_array};
use crate::kernels::quantize::cuda::{emit_tiles, over_tiles};
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{Shape, SliceMut, Tensor};

const LEADING_AXES: usize = Shape::MAX_AXES - 1;

kernel_argument! {
    struct Broadcast {
        values: Array,
        column_stride: usize,
        sizes: [usize; LEADING_AXES],
        strides: [usize; LEADING_AXES],
    }

    struct Elementwise {
        emit: args::Emit,
        first: Broadcast,
        second: Broadcast,
        is_product: bool,
    }

    struct ScaleAndAdd {
        target: Array,
        factor: Array,
        terms: Array,
        elements: usize,
        term_rows: usize,
        should_accumulate: bool,
    }
}

impl Broadcast {
    fn new(tensor: &Tensor, shape: &Shape) -> Result<Self> {
        let strides = broadcast_strides(tensor, shape)?;
        let leading = shape.leading();
        Ok(Self {
            values: tensor.into(),
            column_stride: strides[leading.len()],
            sizes: padded_array(leading.iter().rev().copied()),
            strides: padded_array(strides[..leading.len()].iter().rev().copied()),
        })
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
    let first = Broadcast::new(a, shape)?;
    let second = Broadcast::new(b, shape)?;
    let is_product = matches!(operation, Operation::Multiply);
    let launch = over_tiles("elementwise", "combine", shape);
    emit_tiles(cuda, launch, shape, emit, |emit| Elementwise { emit, first, second, is_product })
}

/// Sums the rows of `terms`, each as long as `target`, and either adds that to `target` or overwrites it.
pub fn accumulate(cuda: Cuda<'_>, target: SliceMut<'_>, terms: &Tensor, mode: OutputMode) -> Result<()> {
    let elements = target.elements.len();
    let target = target.writable()?;
    let arguments = ScaleAndAdd {
        target: Array::from(&target),
        factor: Array::NONE,
        terms: terms.into(),
        elements,
        term_rows: terms.shape().elements() / elements.max(1),
        should_accumulate: mode == OutputMode::Accumulate,
    };
    launch_in_place(cuda, &arguments)
}

pub fn scale_in_place(cuda: Cuda<'_>, target: SliceMut<'_>, factor: &Tensor) -> Result<()> {
    let elements = target.elements.len();
    let target = target.writable()?;
    let arguments = ScaleAndAdd {
        target: Array::from(&target),
        factor: factor.into(),
        terms: Array::NONE,
        elements,
        term_rows: 0,
        should_accumulate: true,
    };
    launch_in_place(cuda, &arguments)
}

fn launch_in_place(cuda: Cuda<'_>, arguments: &ScaleAndAdd) -> Result<()> {
    cuda.launch(Launch::grid_stride("elementwise", "in_place", arguments.elements.div_ceil(4)), arguments)
}
