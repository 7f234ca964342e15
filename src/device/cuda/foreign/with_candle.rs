//! Sharing memory with candle's CUDA tensors, whose storage is a slice of `cudarc`.

use std::sync::Arc;

use candle_core::cuda::CudaDType;
use candle_core::{CudaDevice, CudaStorage, Storage};
use cudarc::driver::{DevicePtr, DeviceRepr};

use super::{ForeignStream, Loan};
use crate::device::Buffer;
use crate::device::ForeignBuffer;
use crate::error::{Result, error};

const NAME: &str = "candle";

impl ForeignBuffer {
    /// Wraps the memory of a contiguous candle tensor, without a copy.
    pub(crate) fn from_candle<T: CudaDType>(tensor: &candle_core::Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        let (Storage::Cuda(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets()) else {
            return Err(error!(Device, NAME, "only a contiguous tensor on a GPU can be shared"));
        };
        let slice = storage.as_cuda_slice::<T>().map_err(|cause| error!(DType, NAME, "{cause}"))?;
        let stream = storage.device.cuda_stream();
        let (storage_address, _) = slice.device_ptr(&stream);
        let element_bytes = size_of::<T>();
        let stream = ForeignStream::from_cudarc_0_19(&stream)?;
        let address = storage_address + (start * element_bytes) as u64;
        // SAFETY: the layout lies inside the storage, which the detached tensor keeps. As for candle's own operations,
        // a caller who writes it in place meanwhile gets the new values or the old.
        unsafe { Self::new(&stream, address, (end - start) * element_bytes, tensor.detach()) }
    }
}

impl Buffer {
    /// Makes candle storage of `count` elements from `offset` bytes on. If the offset is zero and nothing else holds
    /// the buffer, candle takes over the allocation. Otherwise it gets a copy.
    pub(crate) fn into_candle<T: CudaDType + DeviceRepr>(
        mut self: Arc<Self>,
        offset: usize,
        count: usize,
        device: &CudaDevice,
    ) -> Result<CudaStorage> {
        let stream = device.cuda_stream();
        let foreign = ForeignStream::from_cudarc_0_19(&stream)?;
        foreign.wait_for_compute_stream()?;
        let allocation = if offset == 0 { Arc::get_mut(&mut self).and_then(Buffer::take_allocation) } else { None };
        let slice = match allocation {
            // SAFETY: the allocation holds the elements, and is now the slice's alone. The driver frees memory of
            // `cuMemAlloc` in stream order too.
            Some(address) => unsafe { stream.upgrade_device_ptr::<T>(address, count) },
            None => {
                let address = self.address() + offset as u64;
                let loan = Loan::new(self, address, &foreign)?;
                // SAFETY: the loan keeps the elements, and this slice is leaked before it could free them.
                let borrowed = unsafe { stream.upgrade_device_ptr::<T>(loan.address(), count) };
                let copy = stream.clone_dtod(&borrowed);
                borrowed.leak();
                copy.map_err(|cause| error!(Device, NAME, "cannot copy a tensor: {cause}"))?
            }
        };
        Ok(CudaStorage::wrap_cuda_slice(slice, device.clone()))
    }
}
