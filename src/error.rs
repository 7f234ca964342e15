//! The crate's one error type, and its warnings.

use std::fmt;
use std::io::{self, Write};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. Each message names the operation, the value it got and what would work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tensor's shape does not fit the operation.
    #[error("{0}")]
    Shape(Cause),
    /// A tensor's element type does not fit the operation.
    #[error("{0}")]
    DType(Cause),
    /// A device is not available, or a tensor is on another one.
    #[error("{0}")]
    Device(Cause),
    /// An option is out of range, or clashes with another.
    #[error("{0}")]
    Config(Cause),
    /// A size overflows or cannot be allocated.
    #[error("{0}")]
    Memory(Cause),
    /// A value inside a tensor is invalid, such as a token id past the vocabulary.
    #[error("{0}")]
    Data(Cause),
    /// The call came at the wrong time, such as after its step had ended.
    #[error("{0}")]
    State(Cause),
    /// A file cannot be read or written, or does not hold what it should.
    #[error("{0}")]
    File(Cause),
    /// Another rank failed, ended or made a different call.
    #[error("{0}")]
    Communication(Cause),
}

impl Error {
    /// The operation and the message, whatever the kind.
    pub fn details(&self) -> &Cause {
        match self {
            Self::Shape(cause)
            | Self::DType(cause)
            | Self::Device(cause)
            | Self::Config(cause)
            | Self::Memory(cause)
            | Self::Data(cause)
            | Self::State(cause)
            | Self::File(cause)
            | Self::Communication(cause) => cause,
        }
    }
}

/// What an [`Error`] says.
#[derive(PartialEq, Eq, thiserror::Error)]
#[error("{operation}: {message}")]
#[non_exhaustive]
pub struct Cause {
    /// The operation or module that failed.
    pub operation: String,
    /// What it got, and what would work.
    pub message: String,
}

impl Cause {
    /// A cause, for the errors of your own modules and transports.
    pub fn new(operation: impl ToString, message: impl ToString) -> Self {
        Self { operation: operation.to_string(), message: message.to_string() }
    }
}

// A derived `clone` would be inlined into each of its many callers, which slows the build.
impl Clone for Cause {
    #[inline(never)]
    fn clone(&self) -> Self {
        Self { operation: self.operation.clone(), message: self.message.clone() }
    }
}

/// The same as `Display`, since this is what `unwrap` and a `main` that fails print.
impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Writes the line `warning: operation: message` to standard error, for a likely mistake that an error would also
/// refuse in programs that are right. A caller that runs on every step must remember that it has warned.
#[cold]
pub(crate) fn warn(operation: &str, message: impl fmt::Display) {
    // One write, so that the lines of several ranks do not mix.
    let line = format!("warning: {operation}: {message}\n");
    // `eprintln!` would panic on a closed pipe, and a lost warning must not end a run.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// The body of `error!`. It is kept out of line, so that each of that macro's many uses compiles to one call.
#[cold]
#[inline(never)]
pub(crate) fn format_error(
    kind: fn(Cause) -> Error,
    operation: &dyn fmt::Display,
    message: fmt::Arguments<'_>,
) -> Error {
    kind(Cause::new(operation, message))
}

/// `error!(Kind, operation, "format", arguments..)` makes an [`Error`] of that kind.
macro_rules! error {
    ($kind:ident, $operation:expr, $($message:tt)+) => {
        $crate::error::format_error($crate::Error::$kind, &$operation, format_args!($($message)+))
    };
}

/// `ensure!(condition, Kind, operation, "format", arguments..)` returns that error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};
