//! The pointwise functions on the CPU. A task takes a range of the output's elements, whatever its shape.
//!
//! Every element passes through a 32-bit lane, which holds a float's value, or else the bits of an integer or a byte.

use bytemuck::cast_slice_mut;

use super::{Function, MAX_OPERANDS, Unary};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::broadcast::Broadcast;
use crate::kernels::cpu::{F, Floats, Lanes, U, dispatch, for_lanes, split_scratch, store};
use crate::tensor::{DType, Tensor};

/// The elements that are widened at a time.
const CHUNK: usize = 1024;
const CHUNKS_PER_TASK: usize = 16;

/// An operand that is read as if it had the output's shape.
struct Reader<'a> {
    isa: Isa,
    tensor: &'a Tensor,
    broadcast: Broadcast,
    /// Whether it has fewer elements than the output.
    repeats: bool,
}

impl Reader<'_> {
    /// As many lanes as `buffer` holds, from the output's element `start` on. They are borrowed in place if possible.
    fn get<'b>(&'b self, start: usize, buffer: &'b mut [f32]) -> &'b [f32] {
        if !self.repeats && self.tensor.dtype().size() == size_of::<f32>() {
            return &self.tensor.host()[start..][..buffer.len()];
        }
        self.broadcast.read(start, buffer, |offset, to| self.read_consecutive(offset, to));
        buffer
    }

    fn read_consecutive(&self, offset: usize, to: &mut [f32]) {
        let Self { isa, tensor, .. } = *self;
        match tensor.dtype() {
            DType::F32 | DType::I32 => to.copy_from_slice(&tensor.host()[offset..][..to.len()]),
            DType::BF16 | DType::F16 => Floats::of(isa, tensor).read(offset, to),
            _ => {
                let bytes = &tensor.host::<u8>()[offset..];
                dispatch!(isa, |s| for_lanes!(s, to.len(), |at| {
                    at.store(to, U(s, at.read(bytes, Lanes::widen_u8)).floats())
                }));
            }
        }
    }
}

/// Writes `lanes` as elements of a `dtype` that is narrower than they are.
fn store_narrow(isa: Isa, dtype: DType, lanes: &[f32], bytes: &mut [u8]) {
    if dtype.is_float() {
        return store(isa, dtype, lanes, bytes);
    }
    dispatch!(isa, |s| for_lanes!(s, lanes.len(), |at| at.write(bytes, at.load(lanes).bits().1, Lanes::narrow_u8)));
}

/// Fills `$output` with `$formula`, in which the names stand for vectors of the first `$operands`.
macro_rules! fill {
    ($isa:expr, $output:ident, $operands:ident, |$($name:ident),+| $formula:expr) => {{
        let [$($name),+, ..] = $operands;
        $(let $name = &$name[..$output.len()];)+
        dispatch!($isa, |s| for_lanes!(s, $output.len(), |at| {
            $(let $name = at.load($name);)+
            at.store($output, $formula)
        }))
    }};
}

type Operands<'a> = [&'a [f32]; MAX_OPERANDS];

#[inline(always)]
fn inverse_root<S: Lanes>(x: F<S>) -> F<S> {
    F::all(x.0, 1.0) / x.sqrt()
}

fn forward(isa: Isa, function: Unary, operands: Operands<'_>, output: &mut [f32]) {
    match function {
        Unary::Tanh => fill!(isa, output, operands, |x| x.tanh()),
        Unary::Sigmoid => fill!(isa, output, operands, |x| x.full_range_sigmoid().0),
        Unary::Exp => fill!(isa, output, operands, |x| x.full_range_exp()),
        Unary::Log => fill!(isa, output, operands, |x| x.log()),
        Unary::Sqrt => fill!(isa, output, operands, |x| x.sqrt()),
        Unary::Rsqrt => fill!(isa, output, operands, |x| inverse_root(x)),
        Unary::Abs => fill!(isa, output, operands, |x| x.abs()),
        Unary::Sin => fill!(isa, output, operands, |x| x.sin()),
        Unary::Cos => fill!(isa, output, operands, |x| x.cos()),
        Unary::Pow(exponent) => fill!(isa, output, operands, |x| x.pow(exponent)),
        Unary::AddScalar(addend) => fill!(isa, output, operands, |x| x + addend),
        Unary::Clamp { min, max } => fill!(isa, output, operands, |x| x.lt(min).select(min, x.gt(max).select(max, x))),
        Unary::SoftCap(cap) => fill!(isa, output, operands, |x| (x * cap.recip()).tanh() * cap),
    }
}

fn backward(isa: Isa, function: Unary, operands: Operands<'_>, output: &mut [f32]) {
    match function {
        Unary::Tanh => fill!(isa, output, operands, |x, dy| dy * x.tanh_slope()),
        Unary::Sigmoid => fill!(isa, output, operands, |x, dy| {
            let (sigmoid, complement) = x.full_range_sigmoid();
            dy * (sigmoid * complement)
        }),
        Unary::Exp => fill!(isa, output, operands, |x, dy| dy * x.full_range_exp()),
        Unary::Log => fill!(isa, output, operands, |x, dy| dy / x),
        Unary::Sqrt => fill!(isa, output, operands, |x, dy| dy / (x.sqrt() * 2.0)),
        Unary::Rsqrt => fill!(isa, output, operands, |x, dy| dy * -0.5 * inverse_root(x).pow(3.0)),
        Unary::Abs => fill!(isa, output, operands, |x, dy| dy * x.gt(0.0).select(1.0, x.lt(0.0).select(-1.0, 0.0))),
        Unary::Sin => fill!(isa, output, operands, |x, dy| dy * x.cos()),
        Unary::Cos => fill!(isa, output, operands, |x, dy| -dy * x.sin()),
        Unary::Pow(0.0) => output.fill(0.0),
        Unary::Pow(exponent) => fill!(isa, output, operands, |x, dy| dy * (x.pow(exponent - 1.0) * exponent)),
        Unary::AddScalar(_) => output.copy_from_slice(operands[1]),
        Unary::Clamp { min, max } => fill!(isa, output, operands, |x, dy| {
            // NaN equals nothing, so it too has no gradient.
            x.eq(x.max(min).min(max)).select(dy, 0.0)
        }),
        Unary::SoftCap(cap) => fill!(isa, output, operands, |x, dy| dy * (x * cap.recip()).tanh_slope()),
    }
}

fn evaluate(isa: Isa, function: Function, operand_dtype: DType, operands: Operands<'_>, output: &mut [f32]) {
    const SIGN_BIT: u32 = 1 << 31;
    match function {
        Function::Forward(unary) => forward(isa, unary, operands, output),
        Function::Backward(unary) => backward(isa, unary, operands, output),
        Function::Divide => fill!(isa, output, operands, |a, b| a / b),
        Function::DivisorGradient => fill!(isa, output, operands, |a, b, dy| -dy * (a / b / b)),
        // A NaN differs from itself, and replaces any other value.
        Function::Maximum => fill!(isa, output, operands, |a, b| b.eq(b).select(b.gt(a).select(b, a), b)),
        Function::Minimum => fill!(isa, output, operands, |a, b| b.eq(b).select(b.lt(a).select(b, a), b)),
        Function::GradientIfLarger => {
            fill!(isa, output, operands, |a, b, dy| a.lt(b).select(0.0, a.eq(b).select(dy * 0.5, dy)))
        }
        Function::Compare(comparison) => {
            let [less, equal, greater, neither] = comparison.outcomes().map(f32::from_bits);
            if operand_dtype == DType::I32 {
                // With their signs flipped, integers have the order of their bits.
                fill!(isa, output, operands, |a, b| {
                    let a = a.bits() ^ SIGN_BIT;
                    let b = b.bits() ^ SIGN_BIT;
                    a.lt(b).select(less, a.gt(b).select(greater, equal))
                })
            } else {
                fill!(isa, output, operands, |a, b| {
                    a.lt(b).select(less, a.gt(b).select(greater, a.eq(b).select(equal, neither)))
                })
            }
        }
        Function::Select => fill!(isa, output, operands, |condition, a, b| condition.bits().gt(0).select(a, b)),
        Function::Copy => output.copy_from_slice(operands[0]),
    }
}

pub fn apply(cpu: Cpu<'_>, function: Function, tensors: &[&Tensor], output: &mut Tensor) -> Result<()> {
    let isa = cpu.isa;
    let dtype = output.dtype();
    let elements = output.shape().elements();
    let mut readers = Vec::with_capacity(tensors.len());
    for &tensor in tensors {
        let broadcast = Broadcast::new(tensor.shape(), output.shape())?;
        readers.push(Reader { isa, tensor, broadcast, repeats: tensor.shape().elements() < elements });
    }

    let tasks = output.host_mut::<u8>()?.chunks_mut(CHUNKS_PER_TASK * CHUNK * dtype.size()).enumerate();
    cpu.for_each_with_scratch(elements, (MAX_OPERANDS + 1) * CHUNK, tasks, |(task, bytes), scratch| {
        for (chunk, bytes) in (task * CHUNKS_PER_TASK..).zip(bytes.chunks_mut(CHUNK * dtype.size())) {
            let [results, buffers @ ..] = split_scratch(scratch, [bytes.len() / dtype.size(); MAX_OPERANDS + 1]);
            let mut operands = Operands::default();
            for ((operand, reader), buffer) in operands.iter_mut().zip(&readers).zip(buffers) {
                *operand = reader.get(chunk * CHUNK, buffer);
            }
            if dtype.size() == size_of::<f32>() {
                evaluate(isa, function, tensors[0].dtype(), operands, cast_slice_mut(bytes));
            } else {
                evaluate(isa, function, tensors[0].dtype(), operands, results);
                store_narrow(isa, dtype, results, bytes);
            }
        }
    })
}
