//! A way to get a tensor again, which can be saved for backward in its place.

use std::fmt;
use std::sync::Arc;

use super::Tensor;
use crate::error::Result;

/// Computes a tensor again with the same bits, in one cheap pass over tensors that are saved anyway.
#[derive(Clone)]
pub(crate) struct Recomputation(Arc<dyn Fn() -> Result<Tensor> + Send + Sync>);

impl Recomputation {
    pub fn new(compute: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self(Arc::new(compute))
    }

    pub fn run(&self) -> Result<Tensor> {
        (self.0)()
    }
}

impl fmt::Debug for Recomputation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Recomputation")
    }
}
