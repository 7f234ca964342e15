//! One of PyTorch's devices as ottava's, with PyTorch's current stream and its allocator.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ottava::{Allocator, CpuOptions, Device, Error, ForeignBuffer, ForeignStream};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::error::{OrRaise, call_back};
use crate::tensors::{Ownership, TorchMemory, interop};

/// Held during all work on a GPU, as `ForeignStream::run` requires.
static GPU_WORK: Mutex<()> = Mutex::new(());

thread_local! {
    /// Whether this thread holds `GPU_WORK`. Python may run a signal's handler within a callback, and that may save a
    /// model.
    static HAS_GPUS: Cell<bool> = const { Cell::new(false) };
    /// PyTorch's stream, within [`Runtime::enter`] on a GPU.
    static STREAM: RefCell<Option<ForeignStream>> = const { RefCell::new(None) };
}

/// Locks `mutex`, and lets other Python threads run meanwhile. Its holder may be waiting for the GIL.
pub fn lock<'a, T>(py: Python<'_>, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
    // Every call sets all that it reads, so a panic leaves nothing half done.
    mutex.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` while no other thread uses a GPU, with `gpu` as PyTorch's current one if it is given.
///
/// ottava makes each GPU that it uses the thread's current one, so PyTorch is told to change that back.
pub fn with_gpus<T>(py: Python<'_>, gpu: Option<usize>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    /// It restores the thread's state even if `work` panics.
    struct Restore<'py> {
        device_guard: Bound<'py, PyAny>,
        had_gpus: bool,
        stream: Option<ForeignStream>,
    }
    impl Drop for Restore<'_> {
        fn drop(&mut self) {
            HAS_GPUS.set(self.had_gpus);
            STREAM.set(self.stream.take());
            let py = self.device_guard.py();
            if let Err(error) =
                self.device_guard.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))
            {
                error.write_unraisable(py, None);
            }
        }
    }

    let _lock = (!HAS_GPUS.get()).then(|| lock(py, &GPU_WORK));
    let device_guard = interop(py)?.call_method1(intern!(py, "device_guard"), (gpu,))?;
    device_guard.call_method0(intern!(py, "__enter__"))?;
    let _restore = Restore { device_guard, had_gpus: HAS_GPUS.replace(true), stream: STREAM.with_borrow(Clone::clone) };
    work()
}

/// A device.
#[pyclass(frozen, module = "ottava._native")]
#[derive(Clone)]
pub struct Runtime {
    pub device: Device,
    /// PyTorch's index of the GPU. It is `None` on the CPU.
    pub gpu: Option<usize>,
}

#[pymethods]
impl Runtime {
    #[new]
    fn new(py: Python<'_>, gpu: Option<usize>, threads: usize, uses_torch_allocator: bool) -> PyResult<Self> {
        let mut device = match gpu {
            Some(index) => with_gpus(py, gpu, || Device::cuda(index).or_raise())?,
            None => CpuOptions::default().threads(threads).build().or_raise()?,
        };
        if uses_torch_allocator {
            device = device.with_allocator(TorchAllocator { gpu });
        }
        Ok(Self { device, gpu })
    }

    fn release_cached_memory(&self, py: Python<'_>) -> PyResult<()> {
        self.enter(py, || {
            self.device.release_cached_memory();
            Ok(())
        })
    }

    /// The bytes of live tensors in ottava's own pool.
    fn memory_in_use(&self) -> usize {
        self.device.memory().in_use
    }
}

impl Runtime {
    /// Runs `work`, on a GPU with its kernels on PyTorch's current stream.
    pub fn enter<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let Some(index) = self.gpu else { return work() };
        with_gpus(py, self.gpu, || {
            // PyTorch's current stream changes from call to call.
            let torch_stream = interop(py)?.call_method1(intern!(py, "current_stream"), (index,))?;
            let handle: usize = torch_stream.getattr(intern!(py, "cuda_stream"))?.extract()?;
            let handle = std::ptr::with_exposed_provenance_mut(handle);
            // SAFETY: PyTorch's streams belong to the primary context, and this one lives as long as its object.
            let stream = unsafe { ForeignStream::new(&self.device, handle, torch_stream.unbind()) }.or_raise()?;

            STREAM.set(Some(stream.clone()));
            // SAFETY: every other thread waits for `GPU_WORK`.
            unsafe { stream.run(work) }.or_raise()?
        })
    }
}

/// `bytes` of `memory`'s tensor from `offset` on, on the device that this thread has entered.
///
/// # Safety
/// The tensor must be on that device, and have those bytes.
pub unsafe fn foreign_buffer(memory: TorchMemory, offset: usize, bytes: usize) -> ottava::Result<ForeignBuffer> {
    let address = memory.address + offset;
    STREAM.with_borrow(|stream| match stream {
        // SAFETY: `memory` keeps the tensor alive, and PyTorch's later writes are ordered by the same stream.
        Some(stream) => unsafe { ForeignBuffer::new(stream, address as u64, bytes, memory) },
        // SAFETY: `memory` keeps the tensor alive. As with any operator, no other thread may write it during the call.
        None => Ok(unsafe { ForeignBuffer::on_host(std::ptr::with_exposed_provenance(address), bytes, memory) }),
    })
}

/// Takes memory from `torch.empty`.
struct TorchAllocator {
    gpu: Option<usize>,
}

// SAFETY: each tensor is new, and reaches Python only when it is handed over.
unsafe impl Allocator for TorchAllocator {
    fn allocate(&self, bytes: usize) -> ottava::Result<ForeignBuffer> {
        let memory = call_back(Error::Memory, |py| {
            let tensor = interop(py)?.call_method1(intern!(py, "allocate"), (bytes, self.gpu))?;
            TorchMemory::of(&tensor, self.gpu, Ownership::Ours)
        })?;
        // SAFETY: it has just been made with that size, and `TorchMemory::of` has checked its device.
        unsafe { foreign_buffer(memory, 0, bytes) }
    }
}
