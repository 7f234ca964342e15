//! Cards and contexts.

use std::ffi::{CStr, c_char};

use super::*;

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Status {
    call(|driver| driver.gpus.first().map(drop).ok_or(NO_DEVICE))
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<'_, i32>) -> Status {
    answer(version, |driver| Ok(driver.version))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, text: Out<'_, *const c_char>) -> Status {
    let known: &CStr = match status {
        OUT_OF_MEMORY => c"out of memory",
        NO_DEVICE => c"no device is simulated",
        INVALID_PTX | UNSUPPORTED_PTX_VERSION => c"the interpreter refused the PTX",
        LAUNCH_FAILED => c"the interpreter found a fault",
        _ => c"the interpreter refused the call",
    };
    describe(text, known)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, text: Out<'_, *const c_char>) -> Status {
    let name = match status {
        INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
        INVALID_PTX => c"CUDA_ERROR_INVALID_PTX",
        CONTAINED => c"CUDA_ERROR_CONTAINED",
        LAUNCH_FAILED => c"CUDA_ERROR_LAUNCH_FAILED",
        _ => return INVALID_VALUE,
    };
    describe(text, name)
}

fn describe(result: Out<'_, *const c_char>, text: &'static CStr) -> Status {
    if *ONLY_STATUS == Some(STUB_LIBRARY) {
        return STUB_LIBRARY;
    }
    result.map(|result| result.write(text.as_ptr())).map_or(INVALID_VALUE, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<'_, i32>) -> Status {
    answer(count, |driver| Ok(driver.gpus.len() as i32))
}

fn card(driver: &Driver, device: i32) -> Result<Card, Status> {
    driver.gpus.get(device as usize).map(|gpu| gpu.card).ok_or(INVALID_DEVICE)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<'_, i32>, ordinal: i32) -> Status {
    answer(device, |driver| card(driver, ordinal).map(|_| ordinal))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) -> Status {
    call(|driver| {
        let text = format!("PTX interpreter (sm_{})\0", card(driver, device)?.capability);
        // SAFETY: the caller has `room` bytes there.
        (room >= text.len() as i32)
            .then(|| unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) })
            .ok_or(INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<'_, [u8; 16]>, device: i32) -> Status {
    answer(uuid, |driver| card(driver, device).map(|_| [device as u8; 16]))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<'_, u32>, attribute: u32, device: i32) -> Status {
    const MULTIPROCESSOR_COUNT: u32 = 16;
    const CAPABILITY_MAJOR: u32 = 75;
    const CAPABILITY_MINOR: u32 = 76;
    const SHARED_MEMORY_OPTIN: u32 = 97;
    const MEMORY_POOLS_SUPPORTED: u32 = 115;
    answer(value, |driver| {
        let card = card(driver, device)?;
        match attribute {
            MULTIPROCESSOR_COUNT => Ok(card.processors),
            CAPABILITY_MAJOR => Ok(card.capability / 10),
            CAPABILITY_MINOR => Ok(card.capability % 10),
            SHARED_MEMORY_OPTIN => Ok(card.shared_bytes as u32),
            MEMORY_POOLS_SUPPORTED => Ok(0),
            _ => Err(refuse(INVALID_VALUE, anyhow::anyhow!("device attribute {attribute} is not simulated"))),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<'_, Handle>, device: i32) -> Status {
    answer(context, |driver| card(driver, device).map(|_| device as Handle + 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    call(|driver| card(driver, device).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    CURRENT.set(context);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<'_, Handle>) -> Status {
    answer(context, |_| Ok(CURRENT.get()))
}
