//! `Var`: a tensor with its place on a tape.

use std::fmt;

use super::graph::{BackwardFn, GradientList, Graph};
use crate::error::Result;
use crate::tensor::{DType, Shape, Tensor};
use crate::train::Context;

/// A tensor whose operations a [`Tape`](super::Tape) records. Cloning is cheap, and it may be used any number of times.
///
/// It comes from a tape, or from another variable. A plain [`Tensor`] converts to a constant, which gets no gradient,
/// so it can stand wherever an `impl Into<Var>` is asked for. Most methods are functions of [`ops`](crate::ops).
#[derive(Clone)]
pub struct Var {
    value: Tensor,
    /// `None` for a constant.
    pub(super) place: Option<Place>,
}

#[derive(Clone)]
pub(super) struct Place {
    pub graph: Graph,
    pub index: usize,
}

impl Var {
    /// The variable at `index` of `graph`, or a constant for `None`.
    pub(super) fn in_graph(value: Tensor, graph: &Graph, index: Option<usize>) -> Self {
        Self { value, place: index.map(|index| Place { graph: graph.clone(), index }) }
    }

    /// The values. No gradient flows through what is computed from them.
    pub fn value(&self) -> &Tensor {
        &self.value
    }

    /// The sizes of the axes.
    pub fn shape(&self) -> &Shape {
        self.value.shape()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.value.dtype()
    }

    /// Whether it depends on a [tape's input](super::Tape::input) or on a parameter that is not frozen. In inference
    /// nothing does.
    pub fn requires_gradient(&self) -> bool {
        self.place.is_some()
    }

    /// The same values as a constant.
    #[must_use]
    pub fn detach(&self) -> Self {
        Self::from(&self.value)
    }

    /// Records an operation that takes no context, on the tape of its inputs. Constants give constants.
    pub(super) fn record(
        operation: &str,
        inputs: &[&Self],
        outputs: Vec<Tensor>,
        backward: BackwardFn,
    ) -> Result<Vec<Self>> {
        match inputs.iter().find_map(|input| input.place.as_ref()) {
            Some(place) => place.graph.push(operation, None, inputs, outputs, backward),
            None => Ok(outputs.into_iter().map(Self::from).collect()),
        }
    }

    /// Records an operation from this variable to `output`.
    pub(super) fn unary(
        &self,
        operation: &str,
        output: Tensor,
        backward: impl FnOnce(&Tensor) -> Result<Tensor> + Send + 'static,
    ) -> Result<Self> {
        let backward = from_one_output(|_, gradient| Ok(vec![Some(backward(gradient)?)]));
        Ok(Self::record(operation, &[self], vec![output], backward)?.remove(0))
    }

    /// Records an operation from this variable and `other` to `output`.
    pub(super) fn binary(
        &self,
        operation: &str,
        other: &Self,
        output: Tensor,
        backward: impl FnOnce(&Tensor) -> Result<(Tensor, Tensor)> + Send + 'static,
    ) -> Result<Self> {
        let backward = from_one_output(|_, gradient| {
            let (grad_self, grad_other) = backward(gradient)?;
            Ok(vec![Some(grad_self), Some(grad_other)])
        });
        Ok(Self::record(operation, &[self, other], vec![output], backward)?.remove(0))
    }
}

/// The backward function of an operation with one output.
pub(super) fn from_one_output(
    backward: impl FnOnce(&Context, &Tensor) -> Result<GradientList> + Send + 'static,
) -> BackwardFn {
    Box::new(|cx, mut gradients| {
        let gradient = gradients.remove(0).expect("an operation runs backward only if an output has a gradient");
        backward(cx, &gradient)
    })
}

/// The shape and dtype of an output, from which zeros are made if it gets no gradient.
#[derive(Clone, Copy)]
pub(super) struct OutputType {
    shape: Shape,
    dtype: DType,
}

impl OutputType {
    pub fn of(output: &Tensor) -> Self {
        Self { shape: *output.shape(), dtype: output.dtype() }
    }

    pub fn gradient_or_zeros(self, cx: &Context, gradient: Option<Tensor>) -> Result<Tensor> {
        gradient.map_or_else(|| Tensor::zeros(cx.device(), &self.shape, self.dtype), Ok)
    }

    /// Fails unless `gradient` can be this output's.
    pub fn check(self, operation: &str, cx: &Context, gradient: &Tensor) -> Result<()> {
        gradient.check(operation, "the gradient", cx.device(), &self.shape, self.dtype)
    }
}

impl From<Tensor> for Var {
    fn from(value: Tensor) -> Self {
        Self { value, place: None }
    }
}

impl From<&Tensor> for Var {
    fn from(value: &Tensor) -> Self {
        Self::from(value.clone())
    }
}

impl From<&Self> for Var {
    fn from(variable: &Self) -> Self {
        variable.clone()
    }
}

impl fmt::Debug for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Var({:?}, requires_gradient: {})", self.value, self.requires_gradient())
    }
}
