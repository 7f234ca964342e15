//! The functions that ottava never calls, but that the tests with cust and candle do, or must be able to link.

use super::ffi::*;
use super::memory::cuMemcpyHtoDAsync_v2;
use super::state::write_result;
use crate::global_memory::GlobalMemory;

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(stream: Handle, context: Out<'_, Handle>) -> Status {
    write_result(context, |driver| Ok(driver.stream_ordinal(stream)? + 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(context: Out<'_, Handle>, attribute: u32, address: u64) -> Status {
    const CONTEXT: u32 = 1;
    write_result(context, |driver| {
        let ordinal = GlobalMemory::ordinal_of(address);
        if attribute == CONTEXT && ordinal < driver.gpus.len() { Ok(ordinal + 1) } else { Err(INVALID_VALUE) }
    })
}

/// It does not synchronise, since from pageable memory the real one may return before the bytes have arrived.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(destination: u64, source: *const u8, length: usize) -> Status {
    // SAFETY: both have the same rules.
    unsafe { cuMemcpyHtoDAsync_v2(destination, source, length, DEFAULT_STREAM) }
}

/// Exports functions that ignore their arguments and return `$status`.
macro_rules! stubs {
    ($status:expr; $($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            $status
        }
    )+};
}

// candle opens cuBLAS and cuRAND with each device, and cust sets its context's flags.
stubs!(SUCCESS; cublasSetStream_v2 cublasDestroy_v2 curandSetStream curandSetPseudoRandomGeneratorSeed);
stubs!(SUCCESS; curandDestroyGenerator cuDevicePrimaryCtxSetFlags_v2);
// These are only linked.
stubs!(NOT_SUPPORTED; cuCtxDestroy_v2 cuMemAllocAsync cuMemFreeAsync cuModuleLoad cuStreamIsCapturing);
stubs!(NOT_SUPPORTED; cublasDgemmStridedBatched cublasGemmStridedBatchedEx);

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: Out<'_, Handle>) -> Status {
    write_result(handle, |_| Ok(1))
}

#[unsafe(no_mangle)]
extern "C" fn curandCreateGenerator(handle: Out<'_, Handle>, _kind: u32) -> Status {
    write_result(handle, |_| Ok(1))
}
