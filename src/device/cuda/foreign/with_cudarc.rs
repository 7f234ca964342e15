//! Wrapping the slices and streams of the `cudarc` crate.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};

use super::{ForeignStream, Gpu};
use crate::device::ForeignBuffer;
use crate::error::{Result, ensure};

impl ForeignStream {
    /// Wraps a stream of the `cudarc` crate.
    pub fn from_cudarc_0_19(stream: &Arc<CudaStream>) -> Result<Self> {
        let gpu = Gpu::get(stream.context().ordinal())?;
        ensure!(
            stream.context().cu_ctx() == gpu.context,
            Device,
            "ForeignStream",
            "the stream is not in its GPU's primary context"
        );
        Ok(Self { gpu, handle: stream.cu_stream(), _owner: stream.clone() })
    }
}

impl ForeignBuffer {
    /// Wraps a slice of the `cudarc` crate, which nothing can write while it is shared.
    pub fn from_cudarc_0_19<T: Send + Sync + 'static>(slice: &Arc<CudaSlice<T>>) -> Result<Self> {
        let (address, _) = slice.device_ptr(slice.stream());
        let stream = ForeignStream::from_cudarc_0_19(slice.stream())?;
        // SAFETY: the slice owns that many bytes there, and writing them would take a `&mut` to it.
        unsafe { Self::new(&stream, address, slice.num_bytes(), Arc::clone(slice)) }
    }
}
