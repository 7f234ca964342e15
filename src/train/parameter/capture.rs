//! What CUDA graphs need to know about parameters.
//!
//! A graph has device addresses built in, so its cache key must say where each parameter's memory is. A replay also
//! skips the host code that marks gradients as written.

use super::Parameter;
use crate::tensor::Tensor;

/// What a captured inference pass assumes about a parameter. It reads a cached FP8 cast, so the version matters too.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::train) struct InferenceGraphKey {
    id: u64,
    value_address: u64,
    version: u64,
}

/// What a captured training step assumes about a parameter. It casts the weights anew, so any version will do.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::train) struct TrainingGraphKey {
    id: u64,
    value_address: u64,
    /// Zero until the buffer is allocated.
    gradient_address: u64,
    is_frozen: bool,
}

impl Parameter {
    pub(in crate::train) fn inference_graph_key(&self) -> InferenceGraphKey {
        let state = self.store().lock();
        InferenceGraphKey { id: self.id(), value_address: state.value.address(), version: state.versions[self.index()] }
    }

    pub(in crate::train) fn memory(&self) -> TrainingGraphKey {
        let state = self.store().lock();
        TrainingGraphKey {
            id: self.id(),
            value_address: state.value.address(),
            gradient_address: state.gradient.tensor.as_ref().map_or(0, Tensor::address),
            is_frozen: state.is_frozen[self.index()],
        }
    }

    /// Whether there is a gradient, to which the next backward pass would add.
    pub(crate) fn has_gradient(&self) -> bool {
        self.store().lock().gradient.is_written[self.index()]
    }

    /// Declares whether the gradient's buffer holds a gradient, and forgets any unfinished step. It touches no memory.
    pub(in crate::train) fn set_has_gradient(&self, has_gradient: bool) {
        let mut state = self.store().lock();
        state.clear_gradient(self.index());
        state.gradient.is_written[self.index()] = has_gradient;
    }
}
