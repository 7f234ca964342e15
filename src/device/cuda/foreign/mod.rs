//! Sharing GPU memory with other libraries, without a copy. Events order their streams against our compute stream.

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
use crate::error::{Result, ensure, error};

/// `CU_STREAM_PER_THREAD`, which names another stream on each thread.
const STREAM_PER_THREAD: usize = 2;

/// Another library's CUDA stream.
#[derive(Clone)]
pub struct ForeignStream {
    gpu: &'static Gpu,
    handle: CUstream,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the driver's handles may be used from any thread on which their context is current.
unsafe impl Send for ForeignStream {}
// SAFETY: as for `Send`.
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

    /// Runs `work` with this stream as the compute stream, so that no event need order the two within it.
    ///
    /// The stream first waits for our earlier work, and our later work waits for it.
    ///
    /// # Safety
    /// Until it returns, no other thread may queue work on this GPU through this crate. They share one pool, whose
    /// blocks are reused in the order of one stream.
    pub unsafe fn run<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        graph::ensure_not_capturing("work on another library's stream")?;
        self.wait_for_compute_stream()?;
        let result = self.gpu.with_stream(self.handle, work);
        self.block_compute_stream()?;
        Ok(result)
    }

    pub(crate) fn check_device(&self, device: &Device) -> Result<()> {
        let ordinal = self.gpu.ordinal;
        let is_same_gpu = device.gpu().is_some_and(|gpu| gpu.ordinal == ordinal);
        ensure!(is_same_gpu, Device, "ForeignStream", "the stream is on device cuda:{ordinal}, not {device}");
        Ok(())
    }

    /// Makes this stream's later work wait for the work so far on our compute stream.
    fn wait_for_compute_stream(&self) -> Result<()> {
        self.gpu.stream_wait_stream(self.handle, self.gpu.stream())
    }

    /// Makes the later work on our compute stream wait for the work so far on this one.
    fn block_compute_stream(&self) -> Result<()> {
        self.gpu.stream_wait_stream(self.gpu.stream(), self.handle)
    }

    /// Calls `order_streams` when memory stops being shared. `creator_thread` is the thread that began to share it.
    ///
    /// Errors are ignored, since there are none unless the context has failed already.
    fn end_sharing(&self, creator_thread: ThreadId, order_streams: fn(&Self) -> Result<()>) {
        // A drop can come anywhere in the other library's code, which must not find itself on another GPU.
        let mut callers_context = std::ptr::null_mut();
        // SAFETY: the result goes to a live variable of its type.
        let _ = unsafe { call!(cuCtxGetCurrent(&mut callers_context)) };
        let _ = graph::without_capture(|| {
            let names_same_stream = self.handle.addr() != STREAM_PER_THREAD || creator_thread == thread::current().id();
            if names_same_stream {
                return order_streams(self);
            }
            // This thread cannot name the other thread's stream, so it waits for all streams.
            self.gpu.make_current()?;
            // SAFETY: it takes no argument.
            unsafe { call!(cuCtxSynchronize()) }
        });
        if !callers_context.is_null() {
            // SAFETY: it was current a moment ago.
            let _ = unsafe { call!(cuCtxSetCurrent(callers_context)) };
        }
    }
}

impl fmt::Debug for ForeignStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ForeignStream({:?}, cuda:{})", self.handle, self.gpu.ordinal)
    }
}

/// The time for which our kernels may use memory that a foreign stream owns.
#[derive(Clone)]
pub(in crate::device) struct StreamSharing {
    pub stream: ForeignStream,
    creator_thread: ThreadId,
}

impl StreamSharing {
    pub fn begin(stream: &ForeignStream) -> Result<Self> {
        stream.block_compute_stream()?;
        Ok(Self { stream: stream.clone(), creator_thread: thread::current().id() })
    }

    /// The owner may then reuse the memory, so its stream first waits for our kernels.
    pub fn end(&self) {
        self.stream.end_sharing(self.creator_thread, ForeignStream::wait_for_compute_stream);
    }
}

/// A tensor's memory, which another library's stream may read until this is dropped. It must not be written.
pub struct Loan {
    address: u64,
    stream: ForeignStream,
    creator_thread: ThreadId,
    _buffer: Arc<Buffer>,
}

impl Loan {
    pub(crate) fn new(buffer: Arc<Buffer>, address: u64, stream: &ForeignStream) -> Result<Self> {
        stream.wait_for_compute_stream()?;
        Ok(Self { address, stream: stream.clone(), creator_thread: thread::current().id(), _buffer: buffer })
    }

    /// The device pointer of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // The pool may hand the memory out again, so our compute stream first waits for the other stream's reads.
        self.stream.end_sharing(self.creator_thread, ForeignStream::block_compute_stream);
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loan({:#x}, {:?})", self.address, self.stream)
    }
}
