//! Sharing GPU memory with other libraries, without a copy. Events order their streams against the GPU's.

#[cfg(feature = "candle-0_11-cuda")]
mod with_candle;
#[cfg(feature = "cudarc-0_19")]
mod with_cudarc;
#[cfg(feature = "cust-0_3")]
mod with_cust;

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use cudarc::driver::sys::CUstream;

use super::driver::call;
use super::{Gpu, graph};
use crate::device::{Buffer, Device};
use crate::error::{Result, error};

/// `CU_STREAM_PER_THREAD`, which names another stream on each thread.
const PER_THREAD: usize = 2;

/// Another library's CUDA stream.
#[derive(Clone)]
pub struct ForeignStream {
    gpu: &'static Gpu,
    handle: CUstream,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the driver's handles may be used from any thread on which their context is current.
unsafe impl Send for ForeignStream {}
// SAFETY: likewise.
unsafe impl Sync for ForeignStream {}

impl ForeignStream {
    /// Wraps a `CUstream`, or null for the legacy default stream.
    ///
    /// # Safety
    /// The stream must belong to the primary context of `device`, and live as long as `owner`.
    pub unsafe fn new(device: &Device, stream: *mut c_void, owner: impl Any + Send + Sync) -> Result<Self> {
        let gpu =
            device.gpu().ok_or_else(|| error!(Device, "ForeignStream", "{device} is no GPU; use a cuda device"))?;
        Ok(Self { gpu, handle: stream.cast(), _owner: Arc::new(owner) })
    }

    pub(crate) fn check_device(&self, device: &Device) -> Result<()> {
        let same = device.gpu().filter(|gpu| gpu.ordinal == self.gpu.ordinal);
        same.map(drop).ok_or_else(|| {
            error!(Device, "ForeignStream", "the stream is on device cuda:{}, not {device}", self.gpu.ordinal)
        })
    }

    /// Holds the stream's later work until the GPU's earlier work is done.
    fn follow(&self) -> Result<()> {
        self.gpu.order(self.handle, self.gpu, self.gpu.stream)
    }

    /// The reverse.
    fn lead(&self) -> Result<()> {
        self.gpu.order(self.gpu.stream, self.gpu, self.handle)
    }

    /// Ends, with `order`, the sharing that the thread `origin` began. It fails only once the context has.
    fn release(&self, origin: ThreadId, order: fn(&Self) -> Result<()>) {
        let _ = graph::outside(|| {
            if self.handle.addr() != PER_THREAD || origin == thread::current().id() {
                return order(self);
            }
            // SAFETY: it takes no argument. This thread cannot name the other's stream, so it waits for all.
            self.gpu.enter().and_then(|()| unsafe { call!(cuCtxSynchronize()) })
        });
    }
}

impl fmt::Debug for ForeignStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ForeignStream({:?}, cuda:{})", self.handle, self.gpu.ordinal)
    }
}

/// GPU memory that another library owns, for [`Tensor::from_foreign`](crate::Tensor::from_foreign). It is only read.
pub struct ForeignBuffer {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) stream: ForeignStream,
    origin: ThreadId,
    _owner: Box<dyn Any + Send + Sync>,
}

impl ForeignBuffer {
    /// Memory that is ready once the work so far on `stream` is done. When the last tensor on it goes, `stream` is made
    /// to wait for its readers, and then `owner` is dropped.
    ///
    /// # Safety
    /// `bytes` from `address` on must be memory of the stream's GPU, and stay valid and unchanged as long as `owner`.
    pub unsafe fn new(
        stream: &ForeignStream,
        address: u64,
        bytes: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        stream.lead().map(|()| Self {
            address,
            bytes,
            stream: stream.clone(),
            origin: thread::current().id(),
            _owner: Box::new(owner),
        })
    }
}

impl Drop for ForeignBuffer {
    fn drop(&mut self) {
        self.stream.release(self.origin, ForeignStream::follow);
    }
}

impl fmt::Debug for ForeignBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ForeignBuffer({:#x}, {} bytes, {:?})", self.address, self.bytes, self.stream)
    }
}

/// A tensor's memory, which another library's stream may read until this is dropped. It must not be written.
pub struct Loan {
    address: u64,
    stream: ForeignStream,
    origin: ThreadId,
    _buffer: Arc<Buffer>,
}

impl Loan {
    pub(crate) fn new(buffer: Arc<Buffer>, address: u64, stream: &ForeignStream) -> Result<Self> {
        stream.follow().map(|()| Self {
            address,
            stream: stream.clone(),
            origin: thread::current().id(),
            _buffer: buffer,
        })
    }

    /// The device pointer of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // The pool may hand the memory out again, so the GPU first waits for the stream's reads.
        self.stream.release(self.origin, ForeignStream::lead);
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loan({:#x}, {:?})", self.address, self.stream)
    }
}
