//! ottava's errors as Python's exceptions, and the reverse.

use std::cell::RefCell;

use ottava::{Cause, Error};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

thread_local! {
    /// What a callback has raised. Callers catch by type, as they do PyTorch's `OutOfMemoryError`, so it is raised as
    /// it was once the library has returned.
    static CALLBACK_EXCEPTION: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs Python code for the library, which has released the GIL. `kind` is the error that it sees of an exception.
pub fn call_back<T>(kind: fn(Cause) -> Error, work: impl FnOnce(Python<'_>) -> PyResult<T>) -> ottava::Result<T> {
    Python::attach(|py| {
        work(py).map_err(|exception| {
            let error = kind(Cause::new("PyTorch", &exception));
            CALLBACK_EXCEPTION.set(Some(exception));
            error
        })
    })
}

/// Turns the library's results into Python's.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for ottava::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| {
            let message = error.to_string();
            CALLBACK_EXCEPTION.take().unwrap_or_else(|| match error {
                Error::Shape(_) | Error::DType(_) | Error::Config(_) | Error::Data(_) => PyValueError::new_err(message),
                Error::Memory(_) => PyMemoryError::new_err(message),
                _ => PyRuntimeError::new_err(message),
            })
        })
    }
}
