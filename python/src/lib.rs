//! `ottava._native`: ottava's modules on PyTorch's tensors. `ottava/_native.pyi` describes it for Python.
//!
//! It reaches PyTorch only through Python, so one wheel serves every version of that.

mod attention;
mod collectives;
mod dlpack;
mod error;
mod layer;
mod module;
mod options;
mod runtime;
mod saved;
mod scaling;
mod tensors;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::collectives::Group;
    #[pymodule_export]
    use crate::module::Module;
    #[pymodule_export]
    use crate::runtime::Runtime;
    #[pymodule_export]
    use crate::saved::Saved;
    #[pymodule_export]
    use crate::scaling::{Amaxes, History, Recipe, Scales};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
