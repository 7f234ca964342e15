//! Loading and initialising the CUDA driver, and turning its statuses into errors.

use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUresult};

use crate::error::{Result, ensure, error};

/// CUDA 12.4, as `cuDriverGetVersion` gives it. An older driver cannot compile the committed PTX, which is version 8.4.
const MIN_DRIVER_VERSION: i32 = 12040;

/// Calls a function of the driver, and turns its status into a `Result`. Its arguments must meet that function's rules.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::device::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use call;

pub fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    ensure!(status != CUresult::CUDA_ERROR_OUT_OF_MEMORY, Memory, function, "out of memory on the GPU");
    // A stub cannot describe even its own status.
    ensure!(
        status != CUresult::CUDA_ERROR_STUB_LIBRARY,
        Device,
        function,
        "CUDA_ERROR_STUB_LIBRARY: libcuda is a toolkit's stub; take its folder off the library path"
    );
    // SAFETY: the driver leaves the pointer null, or points it at a static C string.
    let describe = |get_text: unsafe fn(CUresult, *mut *const c_char) -> CUresult| unsafe {
        let mut text = std::ptr::null();
        let _ = get_text(status, &mut text);
        if text.is_null() { c"unknown" } else { CStr::from_ptr(text) }.to_string_lossy()
    };
    let name = describe(sys::cuGetErrorName);
    let meaning = describe(sys::cuGetErrorString);
    // Newer drivers have statuses that the bindings' enum lacks, so its `Debug` must never see one.
    Err(error!(Device, function, "status {}, {name} ({meaning})", status as u32))
}

#[derive(Clone, Copy)]
pub struct Driver {
    /// The newest CUDA version that it supports is `major.minor`.
    pub major: u32,
    pub minor: u32,
    pub gpu_count: usize,
}

/// Whether libcuda can be loaded. cudarc has such a test too, but leaves it out when another crate of the program makes
/// it link the driver.
fn is_installed() -> bool {
    let names: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };
    // SAFETY: cudarc loads the same library next.
    names.iter().any(|&name| unsafe { libloading::Library::new(name) }.map(std::mem::forget).is_ok())
}

/// The driver, or why it cannot be used.
pub fn driver() -> Result<Driver> {
    static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(initialize);
    DRIVER.clone()
}

fn initialize() -> Result<Driver> {
    ensure!(is_installed(), Device, "CUDA", "no NVIDIA driver (libcuda) is installed; use cpu");
    let mut version = 0;
    // SAFETY: the library is there, and the result goes to a live integer.
    unsafe {
        call!(cuInit(0))?;
        call!(cuDriverGetVersion(&mut version))?;
    }
    let major = version / 1000;
    let minor = version % 1000 / 10;
    ensure!(
        version >= MIN_DRIVER_VERSION,
        Device,
        "CUDA",
        "the driver is for CUDA {major}.{minor}; use one for 12.4 or later"
    );

    let mut gpu_count = 0;
    // SAFETY: the result goes to a live integer.
    unsafe { call!(cuDeviceGetCount(&mut gpu_count)) }?;
    Ok(Driver { major: major as u32, minor: minor as u32, gpu_count: gpu_count as usize })
}
