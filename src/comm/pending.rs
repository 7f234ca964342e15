//! The handle of an asynchronous collective, like the `Work` that torch.distributed returns.

use std::fmt;

use crate::error::Result;

/// The result of a collective that may still be running.
#[must_use]
pub struct Pending<T>(Box<dyn FnOnce() -> Result<T> + Send>);

impl<T> Pending<T> {
    /// `finish` waits for the collective and returns its result.
    pub(super) fn new(finish: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self(Box::new(finish))
    }
}

impl<T: Send + 'static> Pending<T> {
    /// Blocks until every rank has taken part.
    pub fn wait(self) -> Result<T> {
        let Self(finish) = self;
        finish()
    }

    /// A result that needs no communication.
    pub(crate) fn ready(value: T) -> Self {
        Self::new(|| Ok(value))
    }

    /// Applies `transform` to the result, at the time when it is waited for.
    pub(crate) fn map<U>(self, transform: impl FnOnce(T) -> Result<U> + Send + 'static) -> Pending<U> {
        Pending::new(|| transform(self.wait()?))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
