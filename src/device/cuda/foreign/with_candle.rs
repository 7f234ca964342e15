//! The memory of candle's CUDA tensors, which are slices of `cudarc`.

use std::sync::Arc;

use candle_core::cuda::CudaDType;
use candle_core::{CudaDevice, CudaStorage, Storage};
use cudarc::driver::{DevicePtr, DeviceRepr};

use super::{ForeignBuffer, ForeignStream, Loan};
use crate::device::Buffer;
use crate::error::{Result, error};

const NAME: &str = "candle";

impl ForeignBuffer {
    pub(crate) fn from_candle<T: CudaDType>(tensor: &candle_core::Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        let (Storage::Cuda(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets()) else {
            return Err(error!(Device, NAME, "only a contiguous tensor on a GPU can be shared"));
        };
        let slice = storage.as_cuda_slice::<T>().map_err(|cause| error!(DType, NAME, "{cause}"))?;
        let stream = storage.device.cuda_stream();
        let address = slice.device_ptr(&stream).0;
        let size = size_of::<T>();
        let stream = ForeignStream::from_cudarc_0_19(&stream)?;
        let first = address + (start * size) as u64;
        // SAFETY: the layout lies inside the storage, which the detached tensor keeps. As for candle's own operations,
        // a caller who writes it in place meanwhile gets the new values or the old.
        unsafe { Self::new(&stream, first, (end - start) * size, tensor.detach()) }
    }
}

impl Buffer {
    /// `count` elements from `offset` bytes on. A whole buffer that nothing else holds changes hands without a copy.
    pub(crate) fn into_candle<T: CudaDType + DeviceRepr>(
        mut self: Arc<Self>,
        offset: usize,
        count: usize,
        device: &CudaDevice,
    ) -> Result<CudaStorage> {
        let stream = device.cuda_stream();
        let foreign = ForeignStream::from_cudarc_0_19(&stream)?;
        foreign.follow()?;
        let slice = match Arc::get_mut(&mut self).filter(|_| offset == 0).and_then(Buffer::give_away) {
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
