//! One GPU's context, stream and memory.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::{
    CUcontext, CUdevice_attribute as Attribute, CUpointer_attribute, CUstream, CUstream_flags, CUuuid,
};

use super::cublaslt::CublasLt;
use super::driver::{call, driver};
use super::event::Event;
use super::kernels::Kernels;
use super::probes::Verdicts;
use super::{Zeros, graph};
use crate::device::memory::Pool;
use crate::error::{Error, Result, ensure};
use crate::sync::lock;

const OLDEST_CAPABILITY: u32 = 80;

/// It is opened once, and stays so until the process ends.
pub(crate) struct Gpu {
    pub ordinal: usize,
    pub name: String,
    /// Such as 89.
    pub capability: u32,
    /// The most that a block can ask for.
    pub shared_bytes: usize,
    pub processors: usize,
    pub(super) context: CUcontext,
    pub(super) stream: CUstream,
    /// For NCCL. Its priority is the highest, so that a collective need not queue behind a GEMM's blocks.
    pub(super) second_stream: CUstream,
    /// Why results on this GPU can no longer be trusted.
    pub(super) lost_data: OnceLock<Error>,
    pub(super) kernels: Mutex<Kernels>,
    pub(super) cublaslt: OnceLock<Result<CublasLt>>,
    pub(super) verdicts: Mutex<Verdicts>,
    pub(super) zeros: Mutex<Zeros>,
    pub(in crate::device) pool: Arc<Pool>,
}

// SAFETY: the driver's handles may be used from any thread on which their context is current.
unsafe impl Send for Gpu {}
// SAFETY: likewise.
unsafe impl Sync for Gpu {}

/// An allocation on a GPU.
pub(in crate::device) struct GpuMemory {
    gpu: &'static Gpu,
    pub address: u64,
}

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static Gpu>> = Mutex::new(BTreeMap::new());
        let count = driver()?.gpus;
        let mut open = lock(&OPEN);
        ensure!(ordinal < count, Device, "CUDA", "there is no cuda:{ordinal}; the driver offers {count} cards");
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::open(ordinal)?));
        Ok(open.entry(ordinal).or_insert(gpu))
    }

    fn open(ordinal: usize) -> Result<Self> {
        let mut device = 0;
        let mut name = [0u8; 256];
        let mut context = null_mut();
        let mut stream = null_mut();
        let mut free = 0;
        let mut total = 0;
        // SAFETY: each result goes to a live variable of its type, and the name's room is given.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            let attribute = |attribute| {
                let mut value = 0;
                call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as u32)
            };
            let capability = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
            ensure!(
                capability >= OLDEST_CAPABILITY,
                Device,
                "CUDA",
                "{name} is sm_{capability}; use a card from sm_{OLDEST_CAPABILITY} on"
            );
            let shared_bytes = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(cuCtxSetCurrent(context))?;
            call!(cuMemGetInfo_v2(&mut free, &mut total))?;
            call!(cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            let mut second_stream = null_mut();
            let mut lowest = 0;
            let mut highest = 0;
            call!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            call!(cuStreamCreateWithPriority(
                &mut second_stream,
                CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
                highest
            ))?;
            let pools = std::env::var_os("OTTAVA_NO_POOL").is_none_or(|value| value.is_empty());
            Ok(Self {
                ordinal,
                name,
                capability,
                shared_bytes,
                processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                verdicts: Mutex::default(),
                context,
                stream,
                second_stream,
                lost_data: OnceLock::new(),
                kernels: Mutex::default(),
                cublaslt: OnceLock::new(),
                zeros: Mutex::default(),
                pool: Pool::new(total, pools),
            })
        }
    }

    /// Tells this GPU from every other, whatever number a process knows it by.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        let mut device = 0;
        let mut uuid = CUuuid { bytes: [0; 16] };
        // SAFETY: each result goes to a live variable of its type.
        unsafe {
            call!(cuDeviceGet(&mut device, self.ordinal as i32))?;
            call!(cuDeviceGetUuid_v2(&mut uuid, device)).map(|()| bytemuck::cast(uuid.bytes))
        }
    }

    /// Makes this GPU's context the calling thread's.
    pub(super) fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained for good.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }

    pub(in crate::device) fn allocate(&'static self, bytes: usize) -> Result<GpuMemory> {
        let mut address = 0;
        self.enter()?;
        // SAFETY: the result goes to a live integer.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes.max(1))) }.map(|()| GpuMemory { gpu: self, address })
    }

    pub fn synchronize(&self) -> Result<()> {
        graph::refuse("a wait for the card").and_then(|()| self.wait_for_stream())
    }

    fn wait_for_stream(&self) -> Result<()> {
        self.enter()?;
        // SAFETY: the stream is never destroyed.
        unsafe { call!(cuStreamSynchronize(self.stream)) }
    }

    pub fn clear(&self, address: u64, bytes: usize) -> Result<()> {
        self.fill(address, &[0], bytes)
    }

    /// Writes `count` copies of an element of 1, 2 or 4 bytes.
    pub fn fill(&self, address: u64, element: &[u8], count: usize) -> Result<()> {
        let stream = self.working_stream()?;
        // SAFETY: no host memory is involved.
        self.transfer(count, || unsafe {
            match *element {
                [byte] => call!(cuMemsetD8Async(address, byte, count, stream)),
                [a, b] => call!(cuMemsetD16Async(address, u16::from_ne_bytes([a, b]), count, stream)),
                _ => call!(cuMemsetD32Async(address, bytemuck::pod_read_unaligned(element), count, stream)),
            }
        })
    }

    pub fn upload(&self, address: u64, from: &[u8]) -> Result<()> {
        graph::refuse("a copy from the host; make that tensor first, and pass it as an input if it changes")?;
        self.transfer(from.len(), || {
            // SAFETY: the driver has staged pageable memory by the time it returns. Any other is read when the stream
            // gets there, and stays borrowed until then.
            unsafe { call!(cuMemcpyHtoDAsync_v2(address, from.as_ptr().cast(), from.len(), self.stream)) }?;
            if is_pageable(from) { Ok(()) } else { self.wait_for_stream() }
        })
    }

    pub(super) fn download(&self, address: u64, to: &mut [u8]) -> Result<()> {
        graph::refuse("a read by the host; return that tensor, and read it afterwards")?;
        // SAFETY: `to` has the room, and stays borrowed until the stream has caught up.
        self.transfer(to.len(), || unsafe {
            call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), address, to.len(), self.stream))
        })?;
        self.synchronize()?;
        self.lost_data.get().cloned().map_or(Ok(()), Err)
    }

    /// Copies from this GPU or another. The other's later work waits for the copy, so it may reuse the source.
    pub fn copy(&self, to: u64, source: &Self, from: u64, bytes: usize) -> Result<()> {
        if source.ordinal == self.ordinal {
            let stream = self.working_stream()?;
            // SAFETY: no host memory is involved.
            return self.transfer(bytes, || unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, stream)) });
        }
        self.order(self.stream, source, source.stream)?;
        // SAFETY: likewise, and both contexts are retained for good.
        self.transfer(bytes, || unsafe {
            call!(cuMemcpyPeerAsync(to, self.context, from, source.context, bytes, self.stream))
        })?;
        source.order(source.stream, self, self.stream)
    }

    /// Holds the later work of this GPU's stream `waiting` until the earlier work of `other`'s `leading` is done.
    pub(super) fn order(&self, waiting: CUstream, other: &Self, leading: CUstream) -> Result<()> {
        Event::after(other, leading)?.hold(self, waiting)
    }

    fn transfer(&self, bytes: usize, start: impl FnOnce() -> Result<()>) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.enter().and_then(|()| start()) }
    }
}

/// Whether the driver knows nothing of `bytes`. A caller's may be pinned or managed.
fn is_pageable(bytes: &[u8]) -> bool {
    let mut attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let mut kind = 0u32;
    let mut result = (&raw mut kind).cast();
    // SAFETY: the one result goes to a live integer. For unknown memory it stays zero, whatever the status.
    let _ = unsafe { call!(cuPointerGetAttributes(1, &mut attribute, &mut result, bytes.as_ptr().addr() as u64)) };
    kind == 0
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and the work that used it is done. After a fault there is nothing to free.
        let _ = self.gpu.wait_for_stream().and_then(|()| unsafe { call!(cuMemFree_v2(self.address)) });
    }
}
