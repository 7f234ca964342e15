//! Memory that another library owns: buffers that it lends, and an allocator that stands in for the pool.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::cuda::StreamSharing;
use super::{Buffer, CACHE_LINE, Device, ForeignStream, Handle};
use crate::error::{Result, ensure};

/// What `cuMemAlloc` guarantees.
const GPU_ALIGNMENT: usize = 256;

/// Memory that another library owns, for [`Tensor::from_foreign`](crate::Tensor::from_foreign), which only reads it, or
/// from an [`Allocator`].
pub struct ForeignBuffer {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    /// Absent for host memory.
    sharing: Option<StreamSharing>,
    pub(crate) owner: Box<dyn Any + Send + Sync>,
}

impl ForeignBuffer {
    /// GPU memory that is ready once the work so far on `stream` is done. When the last tensor on it is dropped,
    /// `stream` is made to wait for the kernels that read it, and then `owner` is dropped.
    ///
    /// # Safety
    /// `bytes` from `address` on must be memory of the stream's GPU, and stay valid as long as `owner`. They must not
    /// change while a kernel reads them.
    pub unsafe fn new(
        stream: &ForeignStream,
        address: u64,
        bytes: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        Ok(Self { address, bytes, sharing: Some(StreamSharing::begin(stream)?), owner: Box::new(owner) })
    }

    /// Host memory, for a CPU. `owner` is dropped with the last tensor on it.
    ///
    /// # Safety
    /// `bytes` from `start` on must be initialised, and stay valid as long as `owner`. They must not change during a
    /// call that reads them.
    pub unsafe fn on_host(start: *const u8, bytes: usize, owner: impl Any + Send + Sync) -> Self {
        // An empty buffer's pointer may be null, which no slice may be.
        let address = if bytes == 0 { CACHE_LINE } else { start.expose_provenance() };
        Self { address: address as u64, bytes, sharing: None, owner: Box::new(owner) }
    }

    /// One buffer on all of `parts`, if each starts where the one before it ends.
    pub(crate) fn spanning(parts: Vec<Arc<Self>>) -> Option<Self> {
        let is_adjacent = |pair: &[Arc<Self>]| pair[0].address + pair[0].bytes as u64 == pair[1].address;
        let first = parts.first().filter(|_| parts.windows(2).all(is_adjacent))?;
        let sharing = first.sharing.clone();
        let bytes = parts.iter().map(|part| part.bytes).sum();
        Some(Self { address: first.address, bytes, sharing, owner: Box::new(parts) })
    }

    pub(crate) fn is_on_host(&self) -> bool {
        self.sharing.is_none()
    }

    pub(crate) fn check_device(&self, device: &Device) -> Result<()> {
        let Some(sharing) = &self.sharing else {
            ensure!(!device.is_gpu(), Device, "ForeignBuffer", "the memory is on the host, not on device {device}");
            return Ok(());
        };
        sharing.stream.check_device(device)
    }
}

impl Drop for ForeignBuffer {
    fn drop(&mut self) {
        if let Some(sharing) = &self.sharing {
            sharing.end();
        }
    }
}

impl fmt::Debug for ForeignBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.sharing {
            Some(sharing) => {
                write!(f, "ForeignBuffer({:#x}, {} bytes, {:?})", self.address, self.bytes, sharing.stream)
            }
            None => write!(f, "ForeignBuffer({:#x}, {} bytes, on the host)", self.address, self.bytes),
        }
    }
}

/// Another library's allocator, which [a device](Device::with_allocator) takes its tensors' memory from.
///
/// # Safety
/// Each buffer must be writable, and nothing else may use it until its owner is dropped or the tensor is handed over.
pub unsafe trait Allocator: Send + Sync {
    /// Exactly `bytes` bytes, which are at least one, with any contents. They must start at a multiple of 64 on the
    /// host, and of 256 on a GPU.
    fn allocate(&self, bytes: usize) -> Result<ForeignBuffer>;
}

impl Device {
    /// A handle on this device whose tensors come from `allocator`, so that two pools do not compete for one memory.
    ///
    /// [`Self::memory`] does not count them. What outlives many steps still comes from the pool: a GPU's workspaces,
    /// and the pages of a KV cache.
    #[must_use]
    pub fn with_allocator(&self, allocator: impl Allocator + 'static) -> Self {
        Self(Handle { allocator: Some(Arc::new(allocator)), ..self.0.clone() })
    }

    pub(super) fn allocate_from(&self, allocator: &dyn Allocator, bytes: usize) -> Result<Buffer> {
        const NAME: &str = "Allocator";
        // An empty buffer too needs an address of its own.
        let wanted = bytes.max(1);
        let memory = allocator.allocate(wanted)?;
        memory.check_device(self)?;
        let ForeignBuffer { address, bytes: given, .. } = memory;
        let alignment = if self.is_gpu() { GPU_ALIGNMENT } else { CACHE_LINE };
        ensure!(given == wanted, Memory, NAME, "it gave {given} bytes for a request of {wanted}");
        ensure!(
            address.is_multiple_of(alignment as u64),
            Memory,
            NAME,
            "it gave the address {address:#x}; align to {alignment} bytes"
        );
        Ok(Buffer::allocated(memory, bytes))
    }
}
