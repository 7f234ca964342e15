//! The record of a forward pass: its operations in order, each with the function that runs it backward.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use super::Var;
use crate::error::{Result, ensure};
use crate::modules::ExpertLoad;
use crate::sync::lock;
use crate::tensor::Tensor;
use crate::train::Context;

/// One entry for each input or output of an operation. `None` is a gradient of zero.
pub(super) type GradientList = Vec<Option<Tensor>>;

/// Maps the gradients of an operation's outputs to those of its inputs.
pub(super) type BackwardFn = Box<dyn FnOnce(&Context, GradientList) -> Result<GradientList> + Send>;

/// The record that a tape and its variables share. It holds no [`Var`], so it is freed with the last of them.
#[derive(Clone, Default)]
pub(super) struct Graph(Arc<Mutex<Record>>);

#[derive(Default)]
pub(super) struct Record {
    pub nodes: Vec<Node>,
    /// The variables so far. Each is known by its index.
    pub variable_count: usize,
    /// The indices of the variables that [`Tape::input`](super::Tape::input) made.
    pub inputs: Vec<usize>,
    /// One for each router that has run.
    pub expert_loads: Vec<RecordedLoad>,
    pub has_run_backward: bool,
}

/// One operation or module.
pub(super) struct Node {
    /// The context of the forward pass. An operation of `ops` that takes none has none.
    pub cx: Option<Context>,
    /// The index of each input, or `None` for a constant.
    pub inputs: Vec<Option<usize>>,
    pub outputs: Range<usize>,
    pub backward: BackwardFn,
}

/// How a router's tokens used its experts.
#[derive(Clone)]
pub(super) struct RecordedLoad {
    pub load: ExpertLoad,
    pub top_k: usize,
    /// The index of the variable that holds the probability sums, unless they are constant.
    pub probability_sums: Option<usize>,
}

impl Graph {
    pub fn lock(&self) -> MutexGuard<'_, Record> {
        lock(&self.0)
    }

    /// The record, if it can still take operations.
    pub fn lock_for_recording(&self, operation: &str) -> Result<MutexGuard<'_, Record>> {
        let record = self.lock();
        ensure!(
            !record.has_run_backward,
            State,
            operation,
            "this tape has already run backward, which freed what it had saved; start a new tape, or go on from a \
             variable's value"
        );
        Ok(record)
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The index of `variable` in this graph, or `None` for a constant.
    pub fn index_of(&self, operation: &str, variable: &Var) -> Result<Option<usize>> {
        let Some(place) = &variable.place else { return Ok(None) };
        ensure!(
            self.is_same(&place.graph),
            State,
            operation,
            "a variable belongs to another tape; detach it, or pass its value to this tape's input"
        );
        Ok(Some(place.index))
    }

    /// Records an operation, and returns its `outputs` as variables.
    pub fn push(
        &self,
        operation: &str,
        cx: Option<&Context>,
        inputs: &[&Var],
        outputs: Vec<Tensor>,
        backward: BackwardFn,
    ) -> Result<Vec<Var>> {
        let inputs = inputs.iter().map(|input| self.index_of(operation, input)).collect::<Result<_>>()?;
        let mut record = self.lock_for_recording(operation)?;
        let indices = record.variable_count..record.variable_count + outputs.len();
        record.variable_count = indices.end;
        record.nodes.push(Node { cx: cx.cloned(), inputs, outputs: indices.clone(), backward });
        Ok(outputs.into_iter().zip(indices).map(|(value, index)| Var::in_graph(value, self, Some(index))).collect())
    }
}
