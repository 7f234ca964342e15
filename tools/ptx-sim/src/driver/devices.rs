//! Initialisation, error strings, devices and contexts.

use std::ffi::{CStr, c_char};

use super::ffi::*;
use super::settings::FORCED_STATUS;
use super::state::{CURRENT_CONTEXT, Driver, with_driver, write_result};
use crate::spec::GpuSpec;

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Status {
    with_driver(|driver| if driver.gpus.is_empty() { Err(NO_DEVICE) } else { Ok(()) })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<'_, i32>) -> Status {
    write_result(version, |driver| Ok(driver.settings.version))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, out: Out<'_, *const c_char>) -> Status {
    let description = match status {
        OUT_OF_MEMORY => c"out of memory",
        NO_DEVICE => c"no device is simulated",
        INVALID_PTX | UNSUPPORTED_PTX_VERSION => c"the interpreter refused the PTX",
        LAUNCH_FAILED => c"the interpreter found a fault",
        _ => c"the interpreter refused the call",
    };
    write_error_text(out, description)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, out: Out<'_, *const c_char>) -> Status {
    let name = match status {
        INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
        INVALID_PTX => c"CUDA_ERROR_INVALID_PTX",
        CONTAINED => c"CUDA_ERROR_CONTAINED",
        LAUNCH_FAILED => c"CUDA_ERROR_LAUNCH_FAILED",
        _ => return INVALID_VALUE,
    };
    write_error_text(out, name)
}

/// Unlike other calls, this works after a sticky error. Only the stub library cannot even describe an error.
fn write_error_text(out: Out<'_, *const c_char>, text: &'static CStr) -> Status {
    if *FORCED_STATUS == Some(STUB_LIBRARY) {
        return STUB_LIBRARY;
    }
    let Some(out) = out else { return INVALID_VALUE };
    out.write(text.as_ptr());
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<'_, i32>) -> Status {
    write_result(count, |driver| Ok(driver.gpus.len() as i32))
}

/// A `CUdevice` is its GPU's ordinal.
fn device_spec(driver: &Driver, device: i32) -> Result<GpuSpec, Status> {
    driver.gpus.get(device as usize).map(|gpu| gpu.spec).ok_or(INVALID_DEVICE)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<'_, i32>, ordinal: i32) -> Status {
    write_result(device, |driver| device_spec(driver, ordinal).map(|_| ordinal))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(buffer: *mut u8, capacity: i32, device: i32) -> Status {
    with_driver(|driver| {
        let name = format!("PTX interpreter (sm_{})\0", device_spec(driver, device)?.capability);
        if capacity < name.len() as i32 {
            return Err(INVALID_VALUE);
        }
        // SAFETY: the caller has `capacity` bytes there.
        unsafe { buffer.copy_from_nonoverlapping(name.as_ptr(), name.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<'_, [u8; 16]>, device: i32) -> Status {
    write_result(uuid, |driver| device_spec(driver, device).map(|_| [device as u8; 16]))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<'_, u32>, attribute: u32, device: i32) -> Status {
    const MULTIPROCESSOR_COUNT: u32 = 16;
    const CAPABILITY_MAJOR: u32 = 75;
    const CAPABILITY_MINOR: u32 = 76;
    const SHARED_MEMORY_OPTIN: u32 = 97;
    const MEMORY_POOLS_SUPPORTED: u32 = 115;
    write_result(value, |driver| {
        let spec = device_spec(driver, device)?;
        match attribute {
            MULTIPROCESSOR_COUNT => Ok(spec.multiprocessors),
            CAPABILITY_MAJOR => Ok(spec.capability / 10),
            CAPABILITY_MINOR => Ok(spec.capability % 10),
            SHARED_MEMORY_OPTIN => Ok(spec.max_shared_bytes as u32),
            MEMORY_POOLS_SUPPORTED => Ok(0),
            _ => Err(refuse(INVALID_VALUE, anyhow::anyhow!("device attribute {attribute} is not simulated"))),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<'_, Handle>, device: i32) -> Status {
    write_result(context, |driver| device_spec(driver, device).map(|_| device as Handle + 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    with_driver(|driver| device_spec(driver, device).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    CURRENT_CONTEXT.set(context);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<'_, Handle>) -> Status {
    write_result(context, |_| Ok(CURRENT_CONTEXT.get()))
}
