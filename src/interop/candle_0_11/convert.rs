//! Tensors from and to candle.

use candle_core::op::BackpropOp;
use candle_core::{DeviceLocation, Storage, WithDType};

use super::{NAME, failed};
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

#[cfg(feature = "candle-0_11-cuda")]
trait Shared: Element + WithDType + candle_core::cuda::CudaDType + cudarc::driver::DeviceRepr {}
#[cfg(not(feature = "candle-0_11-cuda"))]
trait Shared: Element + WithDType {}

impl Shared for f32 {}
impl Shared for half::bf16 {}
impl Shared for half::f16 {}
impl Shared for i32 {}
impl Shared for u8 {}

/// The same values on `device`, which must be where they are. A contiguous GPU tensor is read in place.
pub fn from_candle(tensor: &candle_core::Tensor, device: &Device) -> candle_core::Result<Tensor> {
    Ok(import(tensor, device)?)
}

/// The same values on `device`, which must be where they are. The last holder of a GPU tensor hands over its memory.
pub fn to_candle(tensor: Tensor, device: &candle_core::Device) -> candle_core::Result<candle_core::Tensor> {
    Ok(export(tensor, device)?)
}

pub(super) fn import(tensor: &candle_core::Tensor, device: &Device) -> Result<Tensor> {
    check_same_place(device, tensor.device())?;
    with_element!(tensor.dtype(), candle_core::DType, take(&tensor.detach().contiguous().map_err(failed)?, device))
}

pub(super) fn export(tensor: Tensor, device: &candle_core::Device) -> Result<candle_core::Tensor> {
    let shape = tensor.shape().to_vec();
    Ok(candle_core::Tensor::from_storage(to_storage(tensor, device)?, shape, BackpropOp::none(), false))
}

pub(super) fn to_storage(tensor: Tensor, device: &candle_core::Device) -> Result<Storage> {
    check_same_place(tensor.device(), device)?;
    with_element!(tensor.dtype(), DType, give(tensor, device))
}

fn take<T: Shared>(tensor: &candle_core::Tensor, device: &Device) -> Result<Tensor> {
    #[cfg(feature = "candle-0_11-cuda")]
    if tensor.device().is_cuda() {
        let buffer = crate::device::ForeignBuffer::from_candle::<T>(tensor)?;
        return Tensor::from_foreign(device, tensor.dims(), <T as Element>::DTYPE, buffer);
    }
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { return Err(needs_feature()) };
    let values = storage.as_slice::<T>().map_err(failed)?.get(layout.start_offset()..).unwrap_or_default();
    Tensor::from_slice(device, tensor.dims(), &values[..tensor.elem_count()])
}

fn give<T: Shared>(tensor: Tensor, device: &candle_core::Device) -> Result<Storage> {
    match device {
        candle_core::Device::Cpu => Ok(Storage::Cpu(T::to_cpu_storage_owned(tensor.to_vec()?))),
        #[cfg(feature = "candle-0_11-cuda")]
        candle_core::Device::Cuda(device) => {
            let count = tensor.shape().elements();
            let (buffer, offset) = tensor.into_buffer();
            Ok(Storage::Cuda(buffer.into_candle::<T>(offset, count, device)?))
        }
        _ => Err(needs_feature()),
    }
}

fn needs_feature() -> Error {
    error!(Device, NAME, "the tensor is on a GPU; build ottava with the feature candle-0_11-cuda")
}

fn check_same_place(ours: &Device, theirs: &candle_core::Device) -> Result<()> {
    match (ours.backend(), theirs.location()) {
        (Backend::Cpu(_), DeviceLocation::Cpu) => Ok(()),
        (Backend::Cuda(cuda), DeviceLocation::Cuda { gpu_id }) if gpu_id == cuda.gpu.ordinal => Ok(()),
        (_, place) => Err(error!(Device, NAME, "ottava is on {ours}, but candle on {place:?}; use the same")),
    }
}
