//! Tensors on other libraries' GPU memory, and the reverse.

use std::sync::Arc;

use super::host::check_bytes;
use super::{DType, Shape, Tensor};
use crate::device::{Buffer, Device, ForeignBuffer, ForeignStream, Loan};
use crate::error::{Result, ensure};

impl Tensor {
    /// A tensor on all of `buffer`, without a copy. A parameter that is set to it takes a copy.
    pub fn from_foreign(device: &Device, shape: &[usize], dtype: DType, buffer: ForeignBuffer) -> Result<Self> {
        let shape = Shape::new(shape)?;
        let &ForeignBuffer { address, bytes, .. } = &buffer;
        buffer.stream.check_device(device)?;
        check_bytes(&shape, dtype, bytes)?;
        ensure!(
            address.is_multiple_of(dtype.size() as u64),
            Data,
            "tensor",
            "the address {address:#x} is not aligned for {dtype}"
        );
        Ok(Self { buffer: Arc::new(Buffer::foreign(buffer)), offset: 0, shape, dtype, device: device.clone() })
    }

    /// Lets the later work of `stream` read this GPU tensor, without a copy.
    pub fn lend(&self, stream: &ForeignStream) -> Result<Loan> {
        stream.check_device(&self.device)?;
        Loan::new(Arc::clone(&self.buffer), self.address(), stream)
    }

    /// The memory of a GPU tensor, and the offset in bytes at which it starts.
    #[cfg(feature = "candle-0_11-cuda")]
    pub(crate) fn into_buffer(self) -> (Arc<crate::device::Buffer>, usize) {
        (self.buffer, self.offset)
    }

    /// This tensor, or a copy if another library owns its memory.
    pub(crate) fn into_owned(mut self) -> Result<Self> {
        if self.buffer.is_foreign() {
            self.make_unique()?;
        }
        Ok(self)
    }
}
