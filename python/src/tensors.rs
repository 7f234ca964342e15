//! Tensors from PyTorch and to it, without a copy.
#![allow(unsafe_code)]

use ottava::{DType, Tensor};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::dlpack::{self, Elements, SHARED_DTYPES, View};
use crate::error::OrRaise;
use crate::runtime::{Runtime, foreign_buffer};

/// A `torch.Tensor`.
pub type TorchTensor<'py> = Bound<'py, PyAny>;

/// What is looked up in Python only once.
struct Torch {
    /// The module `ottava._interop`.
    interop: Py<PyModule>,
    /// Each dtype that both libraries have.
    dtypes: Vec<(DType, Py<PyAny>)>,
}

fn torch(py: Python<'_>) -> PyResult<&'static Torch> {
    static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
    TORCH.get_or_try_init(py, || {
        let torch = py.import("torch")?;
        let interop = py.import("ottava._interop")?;
        // Both call these by the same names.
        let dtypes = SHARED_DTYPES.map(|dtype| Ok((dtype, torch.getattr(dtype.to_string())?.unbind())));
        Ok(Torch { interop: interop.unbind(), dtypes: dtypes.into_iter().collect::<PyResult<_>>()? })
    })
}

pub fn interop(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    Ok(torch(py)?.interop.bind(py))
}

/// The dtype that stands for a `torch.dtype`.
pub fn dtype_of(torch_dtype: &Bound<'_, PyAny>) -> PyResult<DType> {
    let found = torch(torch_dtype.py())?.dtypes.iter().find(|(_, known)| known.is(torch_dtype));
    let unknown =
        || PyTypeError::new_err(format!("a tensor has dtype {torch_dtype}; use float32, bfloat16 or float16"));
    found.map(|&(dtype, _)| dtype).ok_or_else(unknown)
}

/// FP8 and FP4 codes and scales cross as plain bytes, since not all of PyTorch's collectives take its FP8 types.
fn as_torch_sees(dtype: DType) -> DType {
    if matches!(dtype, DType::E4M3 | DType::E5M2 | DType::E2M1X2 | DType::E8M0) { DType::U8 } else { dtype }
}

/// Whether anything in Python still uses a tensor that ottava reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ownership {
    /// It is an input or a parameter.
    Callers,
    /// It was made for ottava, which may hand it over as a result.
    Ours,
}

/// A contiguous PyTorch tensor, as the owner of a `ForeignBuffer`.
pub struct TorchMemory {
    pub tensor: Py<PyAny>,
    pub address: usize,
    pub elements: Elements,
    pub ownership: Ownership,
}

impl TorchMemory {
    /// Checks that the elements of `tensor` are really there on the device `gpu`. It copies strided or unaligned ones.
    pub fn of(tensor: &TorchTensor<'_>, gpu: Option<usize>, ownership: Ownership) -> PyResult<Self> {
        let (tensor, View { elements, address }) = match View::of(tensor, gpu) {
            Ok(view) if is_in_memory(tensor, &view)? => (tensor.clone(), view),
            // Python either mends what is wrong, or can name it better than DLPack.
            _ => {
                let readable = interop(tensor.py())?.call_method1("readable", (tensor, gpu))?;
                dtype_of(&readable.getattr("dtype")?)?;
                let view = View::of(&readable, gpu)?;
                (readable, view)
            }
        };
        Ok(Self { tensor: tensor.unbind(), address, elements, ownership })
    }
}

/// Whether the values of `tensor` lie where its `view` says, and are aligned for their dtype.
fn is_in_memory(tensor: &TorchTensor<'_>, view: &View) -> PyResult<bool> {
    let py = tensor.py();
    // A negated view, such as the imaginary part of a conjugate, has its values' negatives in memory.
    if view.address == 0 || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        return Ok(false);
    }
    if !view.address.is_multiple_of(view.elements.dtype.size()) {
        return Ok(false);
    }
    let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let storage_bytes: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    let offset_bytes = offset * view.elements.dtype.size();
    // A view into a storage that has been freed has its offset as its address.
    Ok(view.address != offset_bytes && offset_bytes + view.elements.bytes() <= storage_bytes)
}

/// These need [`Runtime::enter`].
impl Runtime {
    /// The caller's `tensor`, to be read.
    pub fn borrow(&self, tensor: &TorchTensor<'_>) -> PyResult<Tensor> {
        let memory = TorchMemory::of(tensor, self.gpu, Ownership::Callers)?;
        self.wrap(0, memory.elements, memory)
    }

    pub fn borrow_optional(&self, tensor: Option<&TorchTensor<'_>>) -> PyResult<Option<Tensor>> {
        tensor.map(|tensor| self.borrow(tensor)).transpose()
    }

    /// The `elements` that start `offset` bytes into the caller's `tensor`.
    pub fn borrow_part(&self, tensor: &TorchTensor<'_>, offset: usize, elements: Elements) -> PyResult<Tensor> {
        self.wrap(offset, elements, TorchMemory::of(tensor, self.gpu, Ownership::Callers)?)
    }

    /// A new `tensor` that nothing else uses, whose elements are of `dtype`.
    pub fn adopt(&self, tensor: &TorchTensor<'_>, dtype: DType) -> PyResult<Tensor> {
        let memory = TorchMemory::of(tensor, self.gpu, Ownership::Ours)?;
        self.wrap(0, Elements { dtype, ..memory.elements }, memory)
    }

    /// The `elements` that start `offset` bytes into `memory`.
    fn wrap(&self, offset: usize, elements: Elements, memory: TorchMemory) -> PyResult<Tensor> {
        let bytes = elements.bytes();
        let whole_bytes = memory.elements.bytes();
        if offset + bytes > whole_bytes {
            let needed = offset + bytes;
            return Err(PyValueError::new_err(format!(
                "a saved tensor came back with {whole_bytes} of its {needed} bytes"
            )));
        }
        if bytes == 0 {
            // Its address may be null.
            return Tensor::zeros(&self.device, &elements.shape, elements.dtype).or_raise();
        }
        // SAFETY: the size has just been checked, and `TorchMemory::of` has checked the device.
        let buffer = unsafe { foreign_buffer(memory, offset, bytes) }.or_raise()?;
        Tensor::from_foreign(&self.device, &elements.shape, elements.dtype, buffer).or_raise()
    }

    /// A result as a tensor that PyTorch may write. ottava must keep no clone of it.
    pub fn hand_over<'py>(&self, py: Python<'py>, tensor: &Tensor) -> PyResult<TorchTensor<'py>> {
        let shared = self.share(py, tensor)?;
        let is_callers =
            tensor.foreign_owner().is_some_and(|memory: &TorchMemory| memory.ownership == Ownership::Callers);
        if is_callers { shared.call_method0(intern!(py, "clone")) } else { Ok(shared) }
    }

    /// A PyTorch tensor on the same memory, which keeps that alive.
    pub fn share<'py>(&self, py: Python<'py>, tensor: &Tensor) -> PyResult<TorchTensor<'py>> {
        let dtype = as_torch_sees(tensor.dtype());
        let Some(memory) = tensor.foreign_owner::<TorchMemory>() else {
            return dlpack::export(py, tensor, dtype, self.gpu);
        };
        // On its own storage, PyTorch can track the streams that use it.
        let torch_dtype = torch(py)?.dtypes.iter().find(|(known, _)| *known == dtype).map(|(_, dtype)| dtype);
        let offset = tensor.as_ptr().addr().saturating_sub(memory.address);
        interop(py)?.call_method1(intern!(py, "alias"), (&memory.tensor, offset, tensor.shape().to_vec(), torch_dtype))
    }
}
