//! A stand-in for the few calls of `nvml.h` that read a GPU's sensors.
//!
//! It gives fixed readings if `PTX_SIM_NVML` is set.

use std::ffi::{CStr, c_char};

use super::ffi::{Handle, SUCCESS, Status};

const NOT_FOUND: Status = 6;
const DRIVER_NOT_LOADED: Status = 9;

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Status {
    if std::env::var_os("PTX_SIM_NVML").is_some() { SUCCESS } else { DRIVER_NOT_LOADED }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> Status {
    SUCCESS
}

/// Each byte of a simulated GPU's UUID is its ordinal.
fn uuid_of(ordinal: u8) -> String {
    let groups = [4, 2, 2, 2, 6].map(|bytes| format!("{ordinal:02x}").repeat(bytes));
    format!("GPU-{}", groups.join("-"))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: &mut Handle) -> Status {
    // SAFETY: the UUID is a C string.
    let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
    let Some(ordinal) = (0..=u8::MAX).find(|&ordinal| uuid_of(ordinal) == uuid) else { return NOT_FOUND };
    *device = Handle::from(ordinal) + 1;
    SUCCESS
}

/// Each GPU draws a different power, so that a test can tell which was read.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPowerUsage(device: Handle, milliwatts: &mut u32) -> Status {
    *milliwatts = 100_500 * device as u32;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTemperature(_device: Handle, _sensor: u32, celsius: &mut u32) -> Status {
    *celsius = 42;
    SUCCESS
}
