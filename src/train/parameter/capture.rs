//! What CUDA graphs need to know about parameters.
//!
//! A graph has device addresses built in, so its cache key must say where each parameter's memory is. A replay also
//! skips the host code that marks gradients as written.

use super::Parameter;
use crate::kernels::replay::place_of;

impl Parameter {
    /// What a captured inference pass assumes: the id, the address of the values, and their version.
    pub(in crate::train) fn weight_identity(&self) -> [u64; 3] {
        let state = self.store().lock();
        [self.id(), state.value.storage().address(), state.versions[self.index()]]
    }

    /// What a captured training step assumes: the id, the addresses of values and gradient, and whether it is frozen.
    pub(in crate::train) fn memory(&self) -> [u64; 4] {
        let state = self.store().lock();
        let gradient_address = place_of(state.gradient.tensor.as_ref());
        [self.id(), state.value.storage().address(), gradient_address, state.is_frozen[self.index()].into()]
    }

    /// Whether there is a gradient, to which the next backward pass would add.
    pub(in crate::train) fn has_gradient(&self) -> bool {
        self.store().lock().gradient.is_written[self.index()]
    }

    /// Declares whether the gradient's buffer holds a gradient, and forgets any unfinished step. It touches no memory.
    pub(in crate::train) fn set_has_gradient(&self, has_gradient: bool) {
        let mut state = self.store().lock();
        state.clear_gradient(self.index());
        state.gradient.is_written[self.index()] = has_gradient;
    }
}
