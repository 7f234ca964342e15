//! The way from a parameter to its optimiser's loss scale, so that code which makes the loss's gradient can apply it.

use std::sync::{Arc, Mutex};

use super::Parameter;
use crate::error::{Result, ensure};
use crate::sync::lock;
use crate::tensor::Tensor;

/// An optimiser's present loss scale, or `None` without loss scaling. The optimiser owns it, and its parameters hold
/// weak references.
#[derive(Default)]
pub(crate) struct SharedLossScale(Mutex<Option<Tensor>>);

impl SharedLossScale {
    /// Creates one for `parameters`, in place of that of any earlier optimiser.
    pub fn new(parameters: &[Parameter]) -> Arc<Self> {
        let shared = Arc::new(Self::default());
        for parameter in parameters {
            parameter.store().lock().loss_scales[parameter.index()] = Arc::downgrade(&shared);
        }
        shared
    }

    pub fn set(&self, scale: Option<Tensor>) {
        *lock(&self.0) = scale;
    }

    /// The scale that the optimiser of `parameters` will divide their gradients by, if it has one.
    pub fn of(operation: &str, parameters: &[Parameter]) -> Result<Option<Tensor>> {
        let mut optimizers: Vec<Arc<Self>> = Vec::new();
        for parameter in parameters.iter().filter(|parameter| !parameter.is_frozen()) {
            let shared = parameter.store().lock().loss_scales[parameter.index()].upgrade();
            optimizers.extend(shared.filter(|shared| !optimizers.iter().any(|seen| Arc::ptr_eq(seen, shared))));
        }
        let scale = optimizers.iter().find_map(|shared| lock(&shared.0).clone());
        ensure!(
            scale.is_none() || optimizers.len() == 1,
            Config,
            operation,
            "one loss cannot have the scales of {} optimisers; use one optimiser with several groups",
            optimizers.len()
        );
        Ok(scale)
    }
}
