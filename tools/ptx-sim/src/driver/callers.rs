//! What only the tests with cust and candle call.

use super::*;
use crate::global::Global;

const NOT_SUPPORTED: Status = 801;

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(stream: Handle, context: Out<'_, Handle>) -> Status {
    answer(context, |driver| {
        let card = driver.streams.get(stream.wrapping_sub(1)).and_then(|card| card.checked_add(1));
        card.ok_or(INVALID_HANDLE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(context: Out<'_, Handle>, attribute: u32, address: u64) -> Status {
    const CONTEXT: u32 = 1;
    answer(context, |driver| {
        let card = Global::ordinal_of(address);
        (attribute == CONTEXT && card < driver.gpus.len()).then(|| card + 1).ok_or(INVALID_VALUE)
    })
}

/// From pageable memory, it may return before the bytes have arrived.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, length: usize) -> Status {
    // SAFETY: both have the same rules.
    unsafe { memory::cuMemcpyHtoDAsync_v2(to, from, length, 0) }
}

macro_rules! always {
    ($status:expr; $($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            $status
        }
    )+};
}

// candle opens cuBLAS and cuRAND with each device, and cust sets its context's flags.
always!(0; cublasSetStream_v2 cublasDestroy_v2 curandSetStream curandSetPseudoRandomGeneratorSeed);
always!(0; curandDestroyGenerator cuDevicePrimaryCtxSetFlags_v2);
// These are only linked.
always!(NOT_SUPPORTED; cuCtxDestroy_v2 cuMemAllocAsync cuMemFreeAsync cuModuleLoad cuStreamIsCapturing);
always!(NOT_SUPPORTED; cublasDgemmStridedBatched cublasGemmStridedBatchedEx);

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: Out<'_, Handle>) -> Status {
    answer(handle, |_| Ok(1))
}

#[unsafe(no_mangle)]
extern "C" fn curandCreateGenerator(handle: Out<'_, Handle>, _kind: u32) -> Status {
    answer(handle, |_| Ok(1))
}
