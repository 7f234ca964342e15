//! A point in a stream's work.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUresult, CUstream};

use super::Gpu;
use super::driver::{call, check};
use crate::error::Result;

pub(super) struct Event(CUevent);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: likewise.
unsafe impl Sync for Event {}

impl Event {
    /// After the work so far on `gpu`'s `stream`.
    pub fn after(gpu: &Gpu, stream: CUstream) -> Result<Self> {
        Self::record(gpu, stream, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn record(gpu: &Gpu, stream: CUstream, flags: CUevent_flags) -> Result<Self> {
        super::graph::refuse("work that is ordered against another stream or card")?;
        let mut event = Self(null_mut());
        gpu.enter()?;
        // SAFETY: the event is recorded in the context that made it.
        unsafe {
            call!(cuEventCreate(&mut event.0, flags as u32))?;
            call!(cuEventRecord(event.0, stream)).map(|()| event)
        }
    }

    /// Holds the later work of `gpu`'s `stream` until then.
    pub fn hold(&self, gpu: &Gpu, stream: CUstream) -> Result<()> {
        gpu.enter()?;
        // SAFETY: the event is live, and the driver frees it only after the wait.
        unsafe { call!(cuStreamWaitEvent(stream, self.0, 0)) }
    }

    pub fn has_passed(&self, gpu: &Gpu) -> Result<bool> {
        gpu.enter()?;
        // SAFETY: the event is live.
        match unsafe { sys::cuEventQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
    }
}

impl Gpu {
    /// Waits for `work`, and gives its time by the GPU's clock.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Duration)> {
        let now = || Event::record(self, self.stream, CUevent_flags::CU_EVENT_DEFAULT);
        let start = now()?;
        let result = work();
        let end = now()?;
        let mut milliseconds = 0.0;
        self.synchronize()?;
        // SAFETY: both events are live and have passed.
        unsafe { call!(cuEventElapsedTime(&mut milliseconds, start.0, end.0)) }?;
        Ok((result, Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default()))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the event is ours. It fails only once the context has.
            let _ = unsafe { call!(cuEventDestroy_v2(self.0)) };
        }
    }
}
