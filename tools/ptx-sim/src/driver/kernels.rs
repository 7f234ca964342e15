//! Functions and launches.

use std::ffi::{CStr, c_char};

use super::modules::LoadedModule;
use super::*;
use crate::{Counters, Kernel, Launch};

#[derive(Default)]
pub(super) struct Loaded {
    pub modules: Vec<LoadedModule>,
    functions: Vec<Function>,
}

struct Function {
    card: usize,
    /// An index into the modules.
    module: usize,
    kernel: Kernel,
    allowed_shared_bytes: Option<usize>,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<'_, Handle>, module: Handle, name: *const c_char) -> Status {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    answer(function, |driver| {
        let index = module.wrapping_sub(1);
        let LoadedModule { card, module, .. } = driver.loaded.modules.get(index).ok_or(INVALID_HANDLE)?;
        let status = if module.entries.contains_key(&*name) { INVALID_PTX } else { NOT_FOUND };
        let kernel = Kernel::new(module, &name).map_err(|cause| refuse(status, cause))?;
        driver.loaded.functions.push(Function { card: *card, module: index, kernel, allowed_shared_bytes: None });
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
    let grid = [grid_x, grid_y, grid_z];
    let block = [block_x, block_y, block_z];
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
        mut argument: impl FnMut(usize, &mut [u8]),
    ) -> Result<(), Status> {
        let card = self.on_stream(stream)?;
        let function = self
            .loaded
            .functions
            .get(function.wrapping_sub(1))
            .filter(|function| function.card == card)
            .ok_or(INVALID_HANDLE)?;
        self.operation = format!("kernel {}", function.kernel.name);
        let launch = Launch { allowed_shared_bytes: function.allowed_shared_bytes, ..launch };
        let LoadedModule { file, is_machine_code, .. } = &self.loaded.modules[function.module];
        let gpu = &mut self.gpus[card];
        if let Some(removals) = &mut self.removals {
            let tried = removals.try_each(gpu, file, &function.kernel, launch, &mut argument);
            tried.map_err(|cause| refuse(LAUNCH_FAILED, cause))?;
        }
        let fault = gpu.card.fault;
        if *is_machine_code && fault == Some(Fault::MachineCode) {
            gpu.card.fault = Some(Fault::Wgmma);
        }
        let result = gpu.launch(&function.kernel, launch, argument);
        gpu.card.fault = fault;
        self.faulted = result.is_err();
        let Counters { instructions, global_bytes, requests, sectors, bank_conflicts, local_bytes } =
            result.map_err(|cause| refuse(LAUNCH_FAILED, cause))?;
        let fields = format!(
            ",\"file\":\"{file}\",\"kernel\":\"{}\",\"instructions\":{instructions},\"global_bytes\":{global_bytes},\"requests\":{requests},\"sectors\":{sectors},\
             \"bank_conflicts\":{bank_conflicts},\"local_bytes\":{local_bytes}",
            function.kernel.name
        );
        self.record("launch", fields);
        Ok(())
    }
}
