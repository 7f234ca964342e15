//! Modules and launches.

use std::ffi::{CStr, c_char};

use super::*;
use crate::{Counters, Kernel, Launch, Module};

#[derive(Default)]
pub(super) struct Loaded {
    /// Each with its card.
    modules: Vec<(usize, Module)>,
    functions: Vec<Function>,
}

struct Function {
    card: usize,
    kernel: Kernel,
    allowed_shared_bytes: Option<usize>,
}

/// The newest PTX, times ten, that a driver of this CUDA version takes.
fn newest_ptx(version: i32) -> u32 {
    let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
    // CUDA 12.6 brought no new PTX, so the later 12.x lag by one.
    major.saturating_sub(4) * 10 + minor - u32::from(major == 12 && minor >= 6)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<'_, Handle>, text: *const c_char) -> Status {
    streams::drain();
    // SAFETY: PTX is passed as a C string.
    let parsed = Module::parse(&unsafe { CStr::from_ptr(text) }.to_string_lossy());
    answer(module, |driver| {
        let card = driver.current()?;
        let parsed = parsed
            .and_then(|parsed| driver.gpus[card].check_target(&parsed).map(|()| parsed))
            .map_err(|cause| refuse(INVALID_PTX, cause))?;
        if parsed.version > newest_ptx(driver.version) {
            return Err(UNSUPPORTED_PTX_VERSION);
        }
        driver.loaded.modules.push((card, parsed));
        Ok(driver.loaded.modules.len())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    call(|driver| {
        driver
            .loaded
            .modules
            .get_mut(module.wrapping_sub(1))
            .map(|entry| entry.1 = Module::default())
            .ok_or(INVALID_HANDLE)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<'_, Handle>, module: Handle, name: *const c_char) -> Status {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    answer(function, |driver| {
        let (card, module) = driver.loaded.modules.get(module.wrapping_sub(1)).ok_or(INVALID_HANDLE)?;
        let status = if module.entries.contains_key(&*name) { INVALID_PTX } else { NOT_FOUND };
        let kernel = Kernel::new(module, &name).map_err(|cause| refuse(status, cause))?;
        driver.loaded.functions.push(Function { card: *card, kernel, allowed_shared_bytes: None });
        Ok(driver.loaded.functions.len())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> Status {
    const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
    call(|driver| {
        let function = driver.loaded.functions.get_mut(function.wrapping_sub(1)).ok_or(INVALID_HANDLE)?;
        let room = driver.gpus[function.card].card.shared_bytes.saturating_sub(function.kernel.shared_bytes);
        let bytes =
            usize::try_from(value).ok().filter(|&bytes| attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES && bytes <= room);
        function.allowed_shared_bytes = Some(bytes.ok_or(INVALID_VALUE)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32, grid_y: u32, grid_z: u32,
    block_x: u32, block_y: u32, block_z: u32,
    shared_bytes: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const u8,
) -> Status {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let launch = Launch { grid, block, shared_bytes: shared_bytes as usize, allowed_shared_bytes: None };
    call(|driver| {
        let found = driver.loaded.functions.get(function.wrapping_sub(1)).ok_or(INVALID_HANDLE)?;
        let copy = |(index, place): (usize, &std::ops::Range<usize>)| {
            // SAFETY: the caller passes a pointer to each of the kernel's parameters.
            unsafe { std::slice::from_raw_parts(*arguments.add(index), place.len()) }.to_vec()
        };
        let arguments: Vec<_> = found.kernel.parameters.iter().enumerate().map(copy).collect();
        let run = move |driver: &mut Driver, stream| {
            driver.launch(function, launch, stream, |index, to| to.copy_from_slice(&arguments[index]))
        };
        if extra.is_null() { driver.submit(stream, run) } else { Err(INVALID_VALUE) }
    })
}

impl Driver {
    fn launch(
        &mut self,
        function: Handle,
        launch: Launch,
        stream: Handle,
        argument: impl FnMut(usize, &mut [u8]),
    ) -> Result<(), Status> {
        let card = self.on_stream(stream)?;
        let function = self
            .loaded
            .functions
            .get(function.wrapping_sub(1))
            .filter(|function| function.card == card)
            .ok_or(INVALID_HANDLE)?;
        self.operation = format!("kernel {}", function.kernel.name);
        let result = self.gpus[card].launch(
            &function.kernel,
            Launch { allowed_shared_bytes: function.allowed_shared_bytes, ..launch },
            argument,
        );
        self.faulted = result.is_err();
        let Counters { instructions, global_bytes, requests, sectors, bank_conflicts, local_bytes } =
            result.map_err(|cause| refuse(LAUNCH_FAILED, cause))?;
        let fields = format!(
            ",\"kernel\":\"{}\",\"instructions\":{instructions},\"global_bytes\":{global_bytes},\"requests\":{requests},\"sectors\":{sectors},\
             \"bank_conflicts\":{bank_conflicts},\"local_bytes\":{local_bytes}",
            function.kernel.name
        );
        self.record("launch", fields);
        Ok(())
    }
}
