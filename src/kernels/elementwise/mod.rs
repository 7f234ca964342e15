//! Element-wise arithmetic in f32. Operands may differ in type, and broadcast as in NumPy.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::{Result, error};
use crate::kernels::quantize::{self, Emit, Emitted};
use crate::kernels::{OutputMode, reduce};
use crate::tensor::{DType, Shape, SliceMut, Tensor};

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Add,
    Multiply,
}

/// The shape that both broadcast to.
pub fn broadcast_shape(operation: &str, a: &Shape, b: &Shape) -> Result<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut sizes = long.to_vec();
    for (size, &other) in sizes.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        }
    }
    short
        .broadcast_strides(&sizes)
        .ok_or_else(|| error!(Shape, operation, "the shapes {a} and {b} do not broadcast"))?;
    Shape::new(&sizes)
}

/// The sum or product of `a` and `b`, which must broadcast to `shape`.
pub fn binary(
    device: &Device,
    operation: Operation,
    a: &Tensor,
    b: &Tensor,
    shape: &Shape,
    emit: &Emit,
) -> Result<Emitted> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::binary(cpu, operation, a, b, shape, emit),
        Backend::Cuda(cuda) => cuda::binary(cuda, operation, a, b, shape, emit),
    }
}

/// `a + b`, with the shape of `a`.
pub fn add(device: &Device, a: &Tensor, b: &Tensor, emit: &Emit) -> Result<Emitted> {
    binary(device, Operation::Add, a, b, a.shape(), emit)
}

/// Undoes a broadcast: sums `input` down to `shape`, which must broadcast to it.
pub fn sum_to(device: &Device, input: &Tensor, shape: &[usize], dtype: DType) -> Result<Tensor> {
    let mut sum = input.clone();
    let missing_axes = input.shape().len() - shape.len();
    for (axis, &size) in input.shape().iter().enumerate() {
        if size != 1 && (axis < missing_axes || shape[axis - missing_axes] == 1) {
            sum = reduce::sum_axis(device, &sum, axis, 1.0, DType::F32)?;
        }
    }
    quantize::convert(device, &sum, dtype)?.reshape(shape)
}

/// Adds `terms` to a slice of a tensor, or overwrites it with them, as `mode` says.
pub fn accumulate(device: &Device, target: SliceMut<'_>, terms: &Tensor, mode: OutputMode) -> Result<()> {
    let SliceMut { tensor, elements } = target;
    match device.backend() {
        Backend::Cpu(cpu) => {
            if mode == OutputMode::Overwrite {
                super::copy::assign(device, SliceMut { tensor, elements: elements.clone() }, None)?;
            }
            cpu::in_place(cpu, Operation::Add, SliceMut { tensor, elements }, terms)
        }
        Backend::Cuda(cuda) => cuda::accumulate(cuda, SliceMut { tensor, elements }, terms, mode),
    }
}

/// The arguments of one [`accumulate`].
pub struct Accumulation<'a> {
    pub target: SliceMut<'a>,
    /// They may be partial sums from one of this back end's kernels. Those have several rows, which are summed first.
    pub terms: &'a Tensor,
    pub mode: OutputMode,
}

/// Runs them all. On a GPU, those with partial sums share a launch.
pub fn accumulate_all(accumulations: Vec<Accumulation<'_>>) -> Result<()> {
    let mut partial_sums = Vec::new();
    for accumulation in accumulations {
        let device = accumulation.terms.device();
        if device.is_gpu() && cuda::are_partial_sums(&accumulation) {
            partial_sums.push(accumulation);
        } else {
            accumulate(device, accumulation.target, accumulation.terms, accumulation.mode)?;
        }
    }
    match partial_sums.first().map(|first| first.terms.device().backend()) {
        Some(Backend::Cuda(cuda)) => cuda::add_partial_sums(cuda, partial_sums),
        _ => Ok(()),
    }
}

/// `target *= factor` for a scalar factor.
pub fn scale_in_place(device: &Device, target: SliceMut<'_>, factor: &Tensor) -> Result<()> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::in_place(cpu, Operation::Multiply, target, factor),
        Backend::Cuda(cuda) => cuda::scale_in_place(cuda, target, factor),
    }
}
