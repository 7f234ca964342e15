//! Whether a kernel overwrites its output or adds to it.

/// What a kernel does with the values that its output already holds. It is the `beta` of cuBLAS: zero or one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutputMode {
    Overwrite,
    Accumulate,
}
