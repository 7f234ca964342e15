//! Wrapping the buffers and streams of the `cust` crate. They do not know their context, so the driver is asked.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUpointer_attribute};
use cust::memory::{DeviceBuffer, DeviceCopy};
use cust::stream::Stream;

use super::ForeignStream;
use crate::device::Device;
use crate::device::ForeignBuffer;
use crate::device::cuda::driver::call;
use crate::error::{Result, ensure};

impl ForeignStream {
    /// Wraps a stream of the `cust` crate, which must be in the primary context of `device`.
    pub fn from_cust_0_3(device: &Device, stream: &Arc<Stream>) -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: the stream lives as long as its `Arc`, and nothing is sent down it until its context is checked.
        let foreign = unsafe { Self::new(device, stream.as_inner().cast(), Arc::clone(stream)) }?;
        foreign.gpu.make_current()?;
        // SAFETY: the stream is alive, and the result goes to a live handle.
        unsafe { call!(cuStreamGetCtx(foreign.handle, &mut context)) }?;
        foreign.check_context("stream", context)?;
        Ok(foreign)
    }

    fn check_context(&self, what: &str, context: CUcontext) -> Result<()> {
        let ordinal = self.gpu.ordinal;
        ensure!(
            context == self.gpu.context,
            Device,
            "cust",
            "the {what} is not in the primary context of cuda:{ordinal}; make it under that GPU's `Context::new`"
        );
        Ok(())
    }
}

impl ForeignBuffer {
    /// Wraps a buffer of the `cust` crate, which is ready once the work so far on `stream` is done.
    ///
    /// # Safety
    /// Nothing may write it while a tensor is on it. `cust` can do that through a shared reference.
    pub unsafe fn from_cust_0_3<T: DeviceCopy + Send + Sync + 'static>(
        stream: &ForeignStream,
        buffer: &Arc<DeviceBuffer<T>>,
    ) -> Result<Self> {
        let address = buffer.as_device_ptr().as_raw();
        let bytes = buffer.len() * size_of::<T>();
        if bytes > 0 {
            let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT;
            let mut context: CUcontext = null_mut();
            stream.gpu.make_current()?;
            // SAFETY: this attribute is a handle, and goes to a live one.
            unsafe { call!(cuPointerGetAttribute((&raw mut context).cast(), attribute, address)) }?;
            // Memory from a stream-ordered pool has no context.
            if !context.is_null() {
                stream.check_context("buffer", context)?;
            }
        }
        // SAFETY: the buffer owns that many bytes there, and the caller leaves them unchanged.
        unsafe { Self::new(stream, address, bytes, Arc::clone(buffer)) }
    }
}
