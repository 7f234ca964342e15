//! The backward pass: running a tape's operations in reverse, and adding up the gradients of each variable's uses.

use std::collections::BTreeMap;
use std::fmt;

use super::graph::{GradientList, Graph, Node};
use super::var::OutputType;
use super::{Tape, Var};
use crate::error::{Result, ensure, error};
use crate::ops;
use crate::tensor::Tensor;
use crate::train::Context;

const NAME: &str = "Tape::backward";

/// The gradients of a [tape's inputs](Tape::input). Those of parameters are added to the parameters' own.
pub struct Gradients {
    graph: Graph,
    /// By the input's index. `None` if the loss does not depend on it.
    by_input: BTreeMap<usize, Option<Tensor>>,
}

/// Where a backward pass starts: a variable, without its values, and its gradient.
#[derive(Debug)]
pub(crate) struct Seed {
    /// `None` for a constant, whose gradient goes nowhere.
    index: Option<usize>,
    gradient: Tensor,
}

/// A variable that a later backward pass starts from. It does not keep the variable's memory alive.
#[derive(Clone, Copy)]
pub(crate) struct OutputHandle {
    index: Option<usize>,
    output_type: OutputType,
}

impl Gradients {
    /// The gradient of `input`, which is zero if the loss does not depend on it.
    pub fn of(&self, input: &Var) -> Result<Tensor> {
        const NAME: &str = "Gradients::of";
        let index = self.graph.index_of(NAME, input)?;
        match index.and_then(|index| self.by_input.get(&index)) {
            Some(Some(gradient)) => Ok(gradient.clone()),
            Some(None) => Tensor::zeros(input.value().device(), input.shape(), input.dtype()),
            None => Err(error!(State, NAME, "only a variable that Tape::input returned keeps its gradient")),
        }
    }

    /// The gradient of the input `handle`, unless the loss does not depend on it.
    pub(crate) fn take(&mut self, handle: OutputHandle) -> Option<Tensor> {
        self.by_input.remove(&handle.index?)?
    }
}

impl OutputHandle {
    /// Starts a backward pass here. Errors say `operation`.
    pub fn seed(self, operation: &str, cx: &Context, gradient: Tensor) -> Result<Seed> {
        self.output_type.check(operation, cx, &gradient)?;
        Ok(Seed { index: self.index, gradient })
    }

    pub fn zeros(self, cx: &Context) -> Result<Tensor> {
        self.output_type.gradient_or_zeros(cx, None)
    }
}

impl Tape {
    /// Runs the backward pass from `loss`, which has one element. It adds to the parameters' gradients, and returns
    /// those of the [inputs](Self::input).
    ///
    /// Each module's saved activations are freed as soon as it has run. So a second backward pass is an error.
    pub fn backward(&self, loss: &Var) -> Result<Gradients> {
        let one = self.context().attempt(NAME, || {
            let shape = loss.shape();
            ensure!(
                shape.elements() == 1,
                Shape,
                NAME,
                "the loss has shape {shape}; reduce it to one element, or give its gradient to backward_with"
            );
            Tensor::full(self.context().device(), shape, loss.dtype(), 1.0)
        })?;
        self.backward_with(&[(loss, &one)])
    }

    /// [`Self::backward`] from any variables, each with its gradient. That may be a
    /// [loss scale](crate::optim::AdamW::loss_scaling), or what the next stage of a pipeline sent.
    pub fn backward_with(&self, outputs: &[(&Var, &Tensor)]) -> Result<Gradients> {
        let cx = self.context();
        cx.attempt(NAME, || {
            cx.step(NAME)?;
            ensure!(
                outputs.iter().any(|(output, _)| output.requires_gradient()),
                State,
                NAME,
                "the loss is a constant: it depends on no input of the tape, and on no parameter that is not frozen"
            );
            let mut seeds = Vec::new();
            for &(output, gradient) in outputs {
                seeds.push(self.handle(NAME, output)?.seed(NAME, cx, gradient.clone())?);
            }
            self.run_backward(NAME, cx, seeds)
        })
    }

    pub(crate) fn handle(&self, operation: &str, variable: &Var) -> Result<OutputHandle> {
        let index = self.graph.index_of(operation, variable)?;
        Ok(OutputHandle { index, output_type: OutputType::of(variable.value()) })
    }

    /// Runs the backward pass in the step of `cx`. The seeds come by value, so that each is freed after its use.
    pub(crate) fn run_backward(&self, operation: &str, cx: &Context, seeds: Vec<Seed>) -> Result<Gradients> {
        cx.unwrap_saved(operation, self.context().saves().then_some(()))?;
        let mut record = self.graph.lock_for_recording(operation)?;
        record.has_run_backward = true;
        let nodes = std::mem::take(&mut record.nodes);
        let inputs = std::mem::take(&mut record.inputs);
        let mut gradients: GradientList = vec![None; record.variable_count];
        drop(record);

        for Seed { index, gradient } in seeds {
            accumulate(&mut gradients, index, Some(gradient))?;
        }
        // An operation is recorded after its inputs, so all uses of its outputs have run by the time that it does.
        for node in nodes.into_iter().rev() {
            run_node(cx, node, &mut gradients)?;
        }
        let by_input = inputs.into_iter().map(|index| (index, gradients[index].take())).collect();
        Ok(Gradients { graph: self.graph.clone(), by_input })
    }
}

fn run_node(cx: &Context, node: Node, gradients: &mut GradientList) -> Result<()> {
    let grad_outputs: GradientList = gradients[node.outputs].iter_mut().map(Option::take).collect();
    if grad_outputs.iter().all(Option::is_none) {
        return Ok(());
    }
    let grad_inputs = match &node.cx {
        Some(forward_cx) => (node.backward)(&cx.for_backward_of(forward_cx), grad_outputs)?,
        None => (node.backward)(cx, grad_outputs)?,
    };
    for (index, gradient) in node.inputs.into_iter().zip(grad_inputs) {
        accumulate(gradients, index, gradient)?;
    }
    Ok(())
}

/// Adds `gradient` to that of the variable at `index`. A constant has none.
fn accumulate(gradients: &mut GradientList, index: Option<usize>, gradient: Option<Tensor>) -> Result<()> {
    let (Some(index), Some(gradient)) = (index, gradient) else { return Ok(()) };
    gradients[index] = Some(match gradients[index].take() {
        Some(sum) => ops::add(&sum, &gradient)?,
        None => gradient,
    });
    Ok(())
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gradients(inputs: {})", self.by_input.len())
    }
}

impl fmt::Debug for OutputHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OutputHandle({:?})", self.index)
    }
}
