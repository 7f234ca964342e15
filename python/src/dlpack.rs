//! DLPack's exchange functions, which read and make PyTorch's tensors without a call into Python.
#![allow(unsafe_code)]

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLTensor};
use dlpark::metadata::Dynamic;
use dlpark::python::consumer::exchange::ExchangeApi;
use ottava::{DType, Shape, Tensor};
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use crate::error::OrRaise;

/// The dtypes that both libraries have.
pub const SHARED_DTYPES: [DType; 6] = [DType::F32, DType::BF16, DType::F16, DType::U8, DType::I32, DType::Bool];

/// PyTorch's functions, and the type of the objects that they take.
struct Exchange {
    api: ExchangeApi,
    tensor_type: Py<PyType>,
}

// SAFETY: DLPack requires the table of functions to stay unchanged for as long as the process lives.
unsafe impl Send for Exchange {}
// SAFETY: as for `Send`.
unsafe impl Sync for Exchange {}

fn exchange(py: Python<'_>) -> PyResult<&'static Exchange> {
    static EXCHANGE: PyOnceLock<Exchange> = PyOnceLock::new();
    EXCHANGE.get_or_try_init(py, || {
        let tensor_type = py.import("torch")?.getattr("Tensor")?.cast_into::<PyType>()?;
        let api = ExchangeApi::from_object(tensor_type.call0()?.as_borrowed())?;
        let api = api.ok_or_else(|| PyRuntimeError::new_err("this PyTorch lacks DLPack 1's exchange API"))?;
        Ok(Exchange { api, tensor_type: tensor_type.unbind() })
    })
}

/// The shape and dtype of some of ottava's elements.
#[derive(Clone, Copy)]
pub struct Elements {
    pub shape: Shape,
    pub dtype: DType,
}

impl Elements {
    pub fn of(tensor: &Tensor) -> Self {
        Self { shape: *tensor.shape(), dtype: tensor.dtype() }
    }

    pub fn bytes(self) -> usize {
        self.shape.elements() * self.dtype.size()
    }
}

/// The elements of a contiguous PyTorch tensor, and where they start.
pub struct View {
    pub elements: Elements,
    pub address: usize,
}

impl View {
    /// Fails unless `tensor` is a contiguous tensor of one of [`SHARED_DTYPES`], on `gpu` or else on the CPU.
    pub fn of(tensor: &Bound<'_, PyAny>, gpu: Option<usize>) -> PyResult<Self> {
        let Exchange { api, tensor_type } = exchange(tensor.py())?;
        // SAFETY: both are live objects. Unlike `isinstance`, this cannot be overridden.
        if unsafe { pyo3::ffi::PyObject_TypeCheck(tensor.as_ptr(), tensor_type.as_ptr().cast()) } == 0 {
            return Err(PyTypeError::new_err(format!("a {} was given for a tensor", tensor.get_type().name()?)));
        }
        api.with_tensor_view_no_sync(tensor.as_borrowed(), |described, _stream| Self::from_dlpack(described, gpu))?
    }

    fn from_dlpack(tensor: &DLTensor, gpu: Option<usize>) -> PyResult<Self> {
        if !is_on(tensor.device, gpu) {
            return Err(PyRuntimeError::new_err("a tensor is on another device than the input"));
        }
        let dtype = SHARED_DTYPES.into_iter().find(|&dtype| data_type(dtype) == tensor.dtype);
        let dtype = dtype.ok_or_else(|| PyTypeError::new_err("a tensor has a dtype that ottava lacks"))?;

        // SAFETY: these point into the tensor, which lives through the call that describes it.
        let (sizes, strides) = unsafe { (tensor.shape().map_err(bad_tensor)?, tensor.strides().map_err(bad_tensor)?) };
        let shape = Shape::new(&sizes.iter().map(|&size| size as usize).collect::<Vec<_>>()).or_raise()?;
        // As in PyTorch, only the strides that lead to another element count.
        let is_dense = |(axis, &stride): (usize, &i64)| shape[axis] == 1 || stride as usize == stride_of(&shape, axis);
        if shape.elements() > 0 && !strides.unwrap_or_default().iter().enumerate().all(is_dense) {
            return Err(PyValueError::new_err("a tensor is not contiguous"));
        }
        let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
        Ok(Self { elements: Elements { shape, dtype }, address })
    }
}

/// A PyTorch tensor of `dtype` on the memory of `tensor`, which keeps that alive.
pub fn export<'py>(py: Python<'py>, tensor: &Tensor, dtype: DType, gpu: Option<usize>) -> PyResult<Bound<'py, PyAny>> {
    let shape = tensor.shape();
    let strides: Vec<usize> = (0..shape.len()).map(|axis| stride_of(shape, axis)).collect();
    let device = gpu.map_or(DLDevice::CPU, |index| DLDevice::cuda(index as i32));
    let mut descriptor = Dynamic::new(&shape[..], strides).initialize(Box::new(tensor.clone())).map_err(bad_tensor)?;
    descriptor.set_data(tensor.as_ptr().cast_mut().cast()).set_dtype(data_type(dtype)).set_device(device);
    // SAFETY: it describes the tensor that it owns.
    let managed: dlpark::versioned::Dlpack = unsafe { descriptor.finish() };
    exchange(py)?.api.managed_tensor_to_py_object_no_sync(managed, py)
}

/// In a contiguous tensor, and in elements.
fn stride_of(shape: &Shape, axis: usize) -> usize {
    shape[axis + 1..].iter().product::<usize>().max(1)
}

fn data_type(dtype: DType) -> DLDataType {
    let code = match dtype {
        DType::F32 | DType::F16 => DLDataTypeCode::FLOAT,
        DType::BF16 => DLDataTypeCode::BFLOAT,
        DType::I32 => DLDataTypeCode::INT,
        DType::Bool => DLDataTypeCode::BOOL,
        _ => DLDataTypeCode::UINT,
    };
    DLDataType::scalar(code, 8 * dtype.size() as u8)
}

fn is_on(found: DLDevice, gpu: Option<usize>) -> bool {
    match gpu {
        Some(index) => found.device_type == DLDeviceType::CUDA && found.device_id == index as i32,
        // The second is pinned memory.
        None => [DLDeviceType::CPU, DLDeviceType::CUDAHOST].contains(&found.device_type),
    }
}

fn bad_tensor(cause: impl ToString) -> PyErr {
    PyValueError::new_err(cause.to_string())
}
