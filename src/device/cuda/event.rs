//! A point in a stream's work.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUresult, CUstream};

use super::Card;
use super::driver::{call, check};
use crate::error::Result;

pub(super) struct Event(CUevent);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: likewise.
unsafe impl Sync for Event {}

impl Event {
    /// After the work so far on `card`'s `stream`.
    pub fn after(card: &Card, stream: CUstream) -> Result<Self> {
        let mut event = Self(null_mut());
        card.enter()?;
        // SAFETY: the event is recorded in the context that made it.
        unsafe {
            call!(cuEventCreate(&mut event.0, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            call!(cuEventRecord(event.0, stream)).map(|()| event)
        }
    }

    /// Holds the later work of `card`'s `stream` until then.
    pub fn hold(&self, card: &Card, stream: CUstream) -> Result<()> {
        card.enter()?;
        // SAFETY: the event is live, and the driver frees it only after the wait.
        unsafe { call!(cuStreamWaitEvent(stream, self.0, 0)) }
    }

    pub fn has_passed(&self, card: &Card) -> Result<bool> {
        card.enter()?;
        // SAFETY: the event is live.
        match unsafe { sys::cuEventQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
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
