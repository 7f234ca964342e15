//! Finding the tensors inside a saved value, so that another library can hold them between the passes.

use std::fmt;

use super::{DType, Operand, QuantizedTensor, ScaledCodes, Shape, SwizzledScales, Tensor};
use crate::device::{Device, Lifetime};
use crate::error::{Result, ensure};

const NAME: &str = "assemble";

/// A value whose tensors can be visited, as the saved values of the crate's modules can.
///
/// [`impl_visit_tensors!`](crate::impl_visit_tensors) implements it for a struct.
pub trait VisitTensors {
    /// Calls `visit` with each tensor, in the same order every time.
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor));
}

/// Implements [`VisitTensors`] for a struct, from the list of its fields.
///
/// Every field must be listed, so that no tensor is forgotten. One that is not to be visited is written `name: _`. A
/// tuple struct lists names for its fields in parentheses.
///
/// ```
/// struct GateSaved {
///     input: ottava::Tensor,
///     linear: ottava::modules::LinearSaved,
///     temperature: f32,
/// }
///
/// ottava::impl_visit_tensors!(GateSaved { input, linear, temperature: _ });
/// ```
#[macro_export]
macro_rules! impl_visit_tensors {
    (@visit $visit:ident $field:ident) => {
        $crate::VisitTensors::visit_tensors($field, $visit)
    };
    (@visit $visit:ident $field:ident _) => {};
    ($value:ident { $($field:ident $(: $skipped:tt)?),* $(,)? }) => {
        impl $crate::VisitTensors for $value {
            fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut $crate::Tensor)) {
                let Self { $($field $(: $skipped)?),* } = self;
                $($crate::impl_visit_tensors!(@visit visit $field $($skipped)?);)*
            }
        }
    };
    ($value:ident($($field:ident),+)) => {
        impl $crate::VisitTensors for $value {
            fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut $crate::Tensor)) {
                let Self($($field),+) = self;
                $($crate::VisitTensors::visit_tensors($field, visit);)+
            }
        }
    };
}

impl VisitTensors for Tensor {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        visit(self);
    }
}

impl<T: VisitTensors> VisitTensors for Option<T> {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        if let Some(value) = self {
            value.visit_tensors(visit);
        }
    }
}

impl<T: VisitTensors> VisitTensors for Vec<T> {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        for value in self {
            value.visit_tensors(visit);
        }
    }
}

impl<T: VisitTensors> VisitTensors for Box<T> {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        T::visit_tensors(self, visit);
    }
}

impl_visit_tensors!(SwizzledScales { rowwise, columnwise });
impl_visit_tensors!(ScaledCodes {
    codes,
    scales,
    tensor_scale,
    transposed,
    swizzled_scales,
    columns: _,
    layout: _,
    row_form: _,
    shard_rows: _
});
impl_visit_tensors!(QuantizedTensor { rowwise, columnwise, shape: _, dtype: _, origin: _, accumulates_fast: _ });
// A compressed weight is its parameter's own memory, so taking it out would free nothing.
impl_visit_tensors!(Operand { dense, quantized, shape: _, dtype: _, compressed: _, recomputation: _ });

/// How [`Disassembled`] finds the tensors of an `S`.
pub(crate) type Visit<S> = fn(&mut S, &mut dyn FnMut(&mut Tensor));

/// A saved value without its tensors. Another library can then free, offload or recompute those until backward.
///
/// Scalars, such as per-tensor scales, stay inside. So does what adapters and the tape have saved.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let mlp = Mlp::builder(32, 64).build(Scope::new(&device, 0))?;
/// let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
/// Autocast::new(&device, Recipe::mxfp8(Format::E4M3))?.step(&mlp, |cx| {
///     let (output, saved) = mlp.forward(cx, &input)?;
///     let (rest, tensors) = ottava::Disassembled::new(saved, Mlp::visit_saved)?;
///     mlp.backward(cx, rest.assemble(&tensors)?, &output)
/// })?;
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone)]
pub struct Disassembled<S> {
    saved: S,
    visit: Visit<S>,
    /// One for each visited tensor. It is `None` for one that stayed inside.
    slots: Vec<Option<Slot>>,
    tensor_count: usize,
}

/// A tensor that was taken out.
#[derive(Clone)]
struct Slot {
    /// Which of the handed-out tensors holds its elements.
    index: usize,
    shape: Shape,
    dtype: DType,
    device: Device,
}

impl<S> Disassembled<S> {
    /// Takes the tensors out of `saved`. One that it holds several times comes once, and an empty one not at all.
    ///
    /// `visit` is a layer's [`visit_saved`](crate::train::Layer::visit_saved), or [`VisitTensors::visit_tensors`].
    pub fn new(mut saved: S, visit: Visit<S>) -> Result<(Self, Vec<Tensor>)> {
        let mut device = None;
        visit(&mut saved, &mut |tensor| {
            device.get_or_insert_with(|| tensor.device.clone());
        });
        let mut slots = Vec::new();
        let mut tensors: Vec<Tensor> = Vec::new();
        let Some(device) = device else { return Ok((Self { saved, visit, slots, tensor_count: 0 }, tensors)) };

        let placeholder = Tensor::empty_for(&device, &[0], DType::U8, Lifetime::Long)?;
        visit(&mut saved, &mut |tensor| {
            let Tensor { shape, dtype, .. } = *tensor;
            if shape.elements() == 0 {
                // An empty view would keep the whole of its buffer alive.
                *tensor = Tensor { shape, dtype, device: tensor.device.clone(), ..placeholder.clone() };
            }
            if shape.elements() == 0 || (shape.is_empty() && !tensor.buffer.is_foreign()) {
                return slots.push(None);
            }
            let taken = std::mem::replace(tensor, placeholder.clone());
            let device = taken.device.clone();
            let known = tensors.iter().position(|other| other.aliases(&taken) && other.dtype == dtype);
            let index = known.unwrap_or_else(|| {
                tensors.push(taken);
                tensors.len() - 1
            });
            slots.push(Some(Slot { index, shape, dtype, device }));
        });
        Ok((Self { saved, visit, slots, tensor_count: tensors.len() }, tensors))
    }

    /// The saved value again. `tensors` are those that were taken out, or copies of them, in any shape.
    pub fn assemble(self, tensors: &[Tensor]) -> Result<S> {
        let Self { mut saved, visit, slots, tensor_count } = self;
        let given = tensors.len();
        ensure!(given == tensor_count, State, NAME, "there are {given} tensors, but {tensor_count} were taken out");

        let fill = |slot: &Slot| {
            let Slot { index, shape, dtype, device } = slot;
            let tensor = &tensors[*index];
            let elements = tensor.reshape(&[tensor.shape.elements()])?;
            elements.check(NAME, "a saved tensor", device, &[shape.elements()], *dtype)?;
            Ok(elements.reshape(shape)?.with_handle(device))
        };
        let filled: Vec<_> = slots.iter().map(|slot| slot.as_ref().map(fill).transpose()).collect::<Result<_>>()?;
        let mut filled = filled.into_iter();
        visit(&mut saved, &mut |tensor| {
            if let Some(original) = filled.next().flatten() {
                *tensor = original;
            }
        });
        Ok(saved)
    }
}

impl<S> fmt::Debug for Disassembled<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Disassembled({} tensors taken out)", self.tensor_count)
    }
}
