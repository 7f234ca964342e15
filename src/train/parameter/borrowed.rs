//! Parameters whose values lie in another library's memory.
//!
//! That library may write them at any time between passes, and tells no one. So their FP8 cast is never cached, and a
//! linear's backward pass reads them again.

use super::{InitialValue, Parameter, Value};
use crate::error::{Result, ensure, error};
use crate::kernels::copy;
use crate::tensor::{Shape, Tensor};

/// The values of a store whose parameters borrow them.
#[derive(Clone)]
pub(super) struct Borrowed {
    pub shape: Shape,
    /// One for each parameter. It is `None` while that has borrowed nothing.
    parts: Vec<Option<Tensor>>,
}

impl Borrowed {
    /// The store of `parts`, none of which has borrowed anything yet.
    pub fn concatenate(parts: &[Value]) -> Result<Self> {
        let shape = parts[0].shape().with(0, parts.iter().map(|part| part.shape()[0]).sum())?;
        Ok(Self { shape, parts: vec![None; parts.len()] })
    }

    /// All values as one tensor. They are copied only if the parts do not lie end to end. `path` names them in the
    /// error.
    pub fn joined(&self, path: &str) -> Result<Tensor> {
        let parts: Vec<_> =
            self.parts.iter().map(|part| part.as_ref().ok_or_else(|| absent(path))).collect::<Result<_>>()?;
        if let [only] = parts[..] {
            return Ok(only.clone());
        }
        match Tensor::spanning(&parts, self.shape) {
            Some(whole) => Ok(whole),
            None => copy::concatenate(parts[0].device(), 0, &parts),
        }
    }

    pub fn part(&self, index: usize, path: &str) -> Result<Tensor> {
        self.parts[index].clone().ok_or_else(|| absent(path))
    }

    /// A number that changes with the address of any part.
    pub fn address(&self) -> u64 {
        self.parts.iter().flatten().fold(0, |mixed, part| mixed.rotate_left(7) ^ part.address())
    }
}

fn absent(path: &str) -> crate::Error {
    error!(State, path, "the parameter has no values; give them to Parameter::borrow_values first")
}

impl InitialValue {
    /// No values, until the parameter borrows some.
    pub(in crate::train) fn absent(shape: Shape) -> Self {
        Self(Value::Borrowed(Borrowed { shape, parts: vec![None] }))
    }
}

impl Parameter {
    /// Reads this rank's values from `values` from now on, without a copy, even if
    /// [another library owns them](Tensor::from_foreign).
    ///
    /// Its owner may change them between passes, since no cast of them is cached. They must be the same in a backward
    /// pass as in its forward pass, but may have moved. Only the owner can write them: [`Self::set_value`] and
    /// optimisers fail. The parts of a split weight are concatenated for each pass, unless they lie end to end.
    pub fn borrow_values(&self, values: &Tensor) -> Result<()> {
        values.check(self.path(), "the borrowed tensor", self.device(), self.shape(), self.dtype())?;
        self.replace_borrowed(Some(values.clone()))
    }

    /// Lets go of the values, until it [borrows](Self::borrow_values) others. A pass that needs them fails meanwhile.
    pub fn release_values(&self) -> Result<()> {
        self.replace_borrowed(None)
    }

    fn replace_borrowed(&self, values: Option<Tensor>) -> Result<()> {
        let store = self.store();
        let is_plain = !self.is_sharded() && !store.sharding.gathers_weights();
        ensure!(is_plain, State, self.path(), "a sharded or offloaded weight cannot borrow");
        let mut state = store.lock();
        if let Value::Dense(fused) = &state.value {
            // The other parts of a split weight keep their rows.
            let kept_rows = |index| store.is_fused().then(|| store.whole.view_of_part(index, fused));
            let parts = (0..store.part_count()).map(kept_rows).collect();
            state.value = Value::Borrowed(Borrowed { shape: store.whole.shape, parts });
        }
        let Value::Borrowed(borrowed) = &mut state.value else {
            return Err(error!(State, self.path(), "a compressed weight cannot borrow; decompress it"));
        };
        borrowed.parts[self.index()] = values;
        state.versions[self.index()] += 1;
        Ok(())
    }

    /// Fails if another library owns the values.
    pub(super) fn check_is_owned(&self) -> Result<()> {
        let is_borrowed = self.store().lock().value.is_borrowed();
        ensure!(!is_borrowed, State, self.path(), "the values are borrowed, so only their owner can write them");
        Ok(())
    }
}
