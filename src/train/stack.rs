//! The parameters that one kernel reads together.

use std::sync::Arc;

use super::store::Store;
use super::{Context, Parameter, Value};
use crate::error::{Result, ensure};
use crate::kernels::elementwise;
use crate::tensor::{Shape, Tensor};

/// All the parts of one store, as the one tensor that a kernel reads.
#[derive(Clone, Debug)]
pub(crate) struct Stack(pub(super) Vec<Parameter>);

impl Stack {
    /// Fails if `parameter` is only a part of its store.
    pub fn of(parameter: Parameter) -> Result<Self> {
        ensure!(
            parameter.0.store.parts.len() == 1,
            Config,
            parameter.path(),
            "a part of a split weight cannot be tied"
        );
        Ok(Self(vec![parameter]))
    }

    pub fn parts(&self) -> &[Parameter] {
        &self.0
    }

    fn store(&self) -> &Store {
        &self.0[0].0.store
    }

    pub fn shape(&self) -> &Shape {
        &self.store().shape
    }

    /// Marks the values as having a second user, for as long as the result lives.
    pub fn tie(&self) -> Arc<()> {
        Arc::clone(&self.store().ties)
    }

    pub fn is_tied(&self) -> bool {
        Arc::strong_count(&self.store().ties) > 1
    }

    pub fn is_frozen(&self) -> bool {
        !self.store().state().frozen.contains(&false)
    }

    /// The values, and a count that rises whenever any part is written.
    pub fn read(&self, cx: &Context) -> Result<(Value, u64)> {
        self.0.iter().try_for_each(|part| part.note_use(cx))?;
        let state = self.store().state();
        Ok((state.value.clone(), state.versions.iter().sum()))
    }

    /// Writes all parts at once, in the parameters' type.
    pub fn replace(&self, change: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        let mut state = self.store().state();
        state.value = Value::Dense(change(&state.value.clone().into_dense(self.store().dtype)?)?);
        state.versions.iter_mut().for_each(|version| *version += 1);
        Ok(())
    }

    /// Lets `write` fill the gradient, or add to it if its second argument is true.
    pub fn accumulate(&self, cx: &Context, write: impl FnOnce(&mut Tensor, bool) -> Result<()>) -> Result<()> {
        let step = cx.step(self.0[0].path())?;
        self.0.iter().filter(|part| !part.is_frozen()).for_each(|part| step.note_use(part));
        self.store().accumulate(step.id(), 0..self.0.len(), write)
    }

    pub fn add_gradient(&self, cx: &Context, gradient: &Tensor) -> Result<()> {
        self.accumulate(cx, |tensor, accumulate| {
            elementwise::accumulate(cx.device(), tensor.whole_window(), gradient, accumulate)
        })
    }
}
