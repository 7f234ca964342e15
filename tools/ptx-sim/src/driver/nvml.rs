//! A stand-in for the few calls of `nvml.h` that read a card's sensors. It gives fixed readings if `PTX_SIM_NVML` is set.

use std::ffi::{CStr, c_char};

use super::{Handle, Status};

const NOT_FOUND: Status = 6;
const DRIVER_NOT_LOADED: Status = 9;

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Status {
    std::env::var_os("PTX_SIM_NVML").map_or(DRIVER_NOT_LOADED, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> Status {
    0
}

/// Each byte of a simulated card's UUID is its number.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, card: &mut Handle) -> Status {
    // SAFETY: the UUID is a C string.
    let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
    let name =
        |card: usize| format!("GPU-{}", [4, 2, 2, 2, 6].map(|bytes| format!("{card:02x}").repeat(bytes)).join("-"));
    (0..256).find(|&card| name(card) == uuid).map(|found| *card = found + 1).map_or(NOT_FOUND, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPowerUsage(card: Handle, milliwatts: &mut u32) -> Status {
    *milliwatts = 100_500 * card as u32;
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTemperature(_card: Handle, _sensor: u32, celsius: &mut u32) -> Status {
    *celsius = 42;
    0
}
