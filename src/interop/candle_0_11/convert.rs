//! Tensors from and to candle.

use candle_core::op::BackpropOp;
use candle_core::{DeviceLocation, Storage, WithDType};

use super::{NAME, candle_error};
use crate::device::{Backend, Device};
use crate::error::{Error, Result, error};
use crate::tensor::{DType, Element, Tensor};

/// Calls `$function` with the Rust type of a dtype that both libraries have.
macro_rules! with_element {
    ($dtype:expr, $kind:ty, $function:ident $arguments:tt) => {{
        type Kind = $kind;
        match $dtype {
            Kind::F32 => $function::<f32> $arguments,
            Kind::BF16 => $function::<half::bf16> $arguments,
            Kind::F16 => $function::<half::f16> $arguments,
            Kind::I32 => $function::<i32> $arguments,
            Kind::U8 => $function::<u8> $arguments,
            other => Err(error!(DType, NAME, "the dtype is {other:?}; use F32, BF16, F16, I32 or U8")),
        }
    }};
}

/// An element type that both libraries have.
#[cfg(feature = "candle-0_11-cuda")]
trait CommonElement: Element + WithDType + candle_core::cuda::CudaDType + cudarc::driver::DeviceRepr {}
/// An element type that both libraries have.
#[cfg(not(feature = "candle-0_11-cuda"))]
trait CommonElement: Element + WithDType {}

impl CommonElement for f32 {}
impl CommonElement for half::bf16 {}
impl CommonElement for half::f16 {}
impl CommonElement for i32 {}
impl CommonElement for u8 {}

/// The same values on `device`, which must be where they are. A contiguous GPU tensor is read in place.
pub fn from_candle(tensor: &candle_core::Tensor, device: &Device) -> candle_core::Result<Tensor> {
    Ok(import(tensor, device)?)
}

/// The same values on `device`, which must be where they are. The last holder of a GPU tensor hands over its memory.
pub fn to_candle(tensor: Tensor, device: &candle_core::Device) -> candle_core::Result<candle_core::Tensor> {
    Ok(export(tensor, device)?)
}

/// [`from_candle`] with ottava's error type.
pub(super) fn import(tensor: &candle_core::Tensor, device: &Device) -> Result<Tensor> {
    check_same_device(device, tensor.device())?;
    with_element!(
        tensor.dtype(),
        candle_core::DType,
        import_as(&tensor.detach().contiguous().map_err(candle_error)?, device)
    )
}

/// [`to_candle`] with ottava's error type.
pub(super) fn export(tensor: Tensor, device: &candle_core::Device) -> Result<candle_core::Tensor> {
    let shape = tensor.shape().to_vec();
    let is_variable = false;
    Ok(candle_core::Tensor::from_storage(to_storage(tensor, device)?, shape, BackpropOp::none(), is_variable))
}

pub(super) fn to_storage(tensor: Tensor, device: &candle_core::Device) -> Result<Storage> {
    check_same_device(tensor.device(), device)?;
    with_element!(tensor.dtype(), DType, to_storage_as(tensor, device))
}

/// Borrows the memory of a GPU tensor, and copies that of a CPU tensor. `tensor` must be contiguous.
fn import_as<T: CommonElement>(tensor: &candle_core::Tensor, device: &Device) -> Result<Tensor> {
    #[cfg(feature = "candle-0_11-cuda")]
    if tensor.device().is_cuda() {
        let buffer = crate::device::ForeignBuffer::from_candle::<T>(tensor)?;
        return Tensor::from_foreign(device, tensor.dims(), <T as Element>::DTYPE, buffer);
    }
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { return Err(missing_cuda_feature()) };
    let values = storage.as_slice::<T>().map_err(candle_error)?.get(layout.start_offset()..).unwrap_or_default();
    Tensor::from_slice(device, tensor.dims(), &values[..tensor.elem_count()])
}

fn to_storage_as<T: CommonElement>(tensor: Tensor, device: &candle_core::Device) -> Result<Storage> {
    match device {
        candle_core::Device::Cpu => Ok(Storage::Cpu(T::to_cpu_storage_owned(tensor.to_vec()?))),
        #[cfg(feature = "candle-0_11-cuda")]
        candle_core::Device::Cuda(device) => {
            let count = tensor.shape().elements();
            let (buffer, offset) = tensor.into_buffer();
            Ok(Storage::Cuda(buffer.into_candle::<T>(offset, count, device)?))
        }
        _ => Err(missing_cuda_feature()),
    }
}

fn missing_cuda_feature() -> Error {
    error!(Device, NAME, "the tensor is on a GPU; build ottava with the feature candle-0_11-cuda")
}

fn check_same_device(device: &Device, candle_device: &candle_core::Device) -> Result<()> {
    match (device.backend(), candle_device.location()) {
        (Backend::Cpu(_), DeviceLocation::Cpu) => Ok(()),
        (Backend::Cuda(cuda), DeviceLocation::Cuda { gpu_id }) if gpu_id == cuda.gpu.ordinal => Ok(()),
        (_, location) => Err(error!(Device, NAME, "ottava is on {device}, but candle on {location:?}; use the same")),
    }
}
