//! Tensors on other libraries' memory, and the reverse.

use std::any::Any;
use std::sync::Arc;

use super::host::check_bytes;
use super::{DType, Shape, Tensor};
use crate::device::{Buffer, Device, ForeignBuffer, ForeignStream, Loan};
use crate::error::{Result, ensure};

impl Tensor {
    /// A tensor on all of `buffer`, without a copy. A parameter that is set to it takes a copy, and one that
    /// [borrows](crate::train::Parameter::borrow_values) it does not.
    pub fn from_foreign(device: &Device, shape: &[usize], dtype: DType, buffer: ForeignBuffer) -> Result<Self> {
        let shape = Shape::new(shape)?;
        let &ForeignBuffer { address, bytes, .. } = &buffer;
        buffer.check_device(device)?;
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

    /// The address of the first element, on the host or on the GPU. It is valid as long as the tensor or a clone lives.
    ///
    /// On a GPU, only the compute stream is ordered with the tensor's kernels. Other streams need a [loan](Self::lend).
    pub fn as_ptr(&self) -> *const u8 {
        if self.device.is_gpu() { std::ptr::without_provenance(self.address() as usize) } else { self.host().as_ptr() }
    }

    /// The owner that came with the [`ForeignBuffer`] under this tensor, if that is a `T`.
    pub fn foreign_owner<T: Any>(&self) -> Option<&T> {
        self.buffer.foreign_memory()?.owner.downcast_ref()
    }

    /// One tensor of `shape` on all of `parts`, if each fills a lent buffer, and those lie end to end.
    pub(crate) fn spanning(parts: &[&Self], shape: Shape) -> Option<Self> {
        let whole_buffer = |part: &&Self| {
            let memory = part.buffer.foreign_memory()?;
            (part.buffer.is_foreign() && memory.bytes == part.byte_len()).then(|| Arc::clone(memory))
        };
        let memory = ForeignBuffer::spanning(parts.iter().map(whole_buffer).collect::<Option<_>>()?)?;
        Some(Self { buffer: Arc::new(Buffer::foreign(memory)), shape, ..parts[0].clone() })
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
