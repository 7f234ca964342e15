//! Functions and launches.

use std::ffi::{CStr, c_char};

use super::ffi::*;
use super::profiler::ProfiledLaunch;
use super::state::{Driver, Function, LoadedModule, with_driver, write_result};
use crate::block::SyncRemoval;
use crate::counters::Counters;
use crate::kernel::Kernel;
use crate::launch::LaunchConfig;
use crate::spec::Fault;

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<'_, Handle>, module: Handle, name: *const c_char) -> Status {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    write_result(function, |driver| {
        let module_index = index_of(module);
        let LoadedModule { ordinal, module, .. } = driver.modules.get(module_index).ok_or(INVALID_HANDLE)?;
        let failure_status = if module.entries.contains_key(&*name) { INVALID_PTX } else { NOT_FOUND };
        let kernel = Kernel::new(module, &name).map_err(|cause| refuse(failure_status, cause))?;
        driver.functions.push(Function { ordinal: *ordinal, module_index, kernel, max_shared_bytes: None });
        Ok(driver.functions.len())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> Status {
    const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
    with_driver(|driver| {
        let function = driver.functions.get_mut(index_of(function)).ok_or(INVALID_HANDLE)?;
        let spec = driver.gpus[function.ordinal].spec;
        let available_bytes = spec.max_shared_bytes.saturating_sub(function.kernel.static_shared_bytes);
        let bytes = usize::try_from(value).map_err(|_| INVALID_VALUE)?;
        if attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || bytes > available_bytes {
            return Err(INVALID_VALUE);
        }
        function.max_shared_bytes = Some(bytes);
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
    let config = LaunchConfig { grid, block, shared_bytes: shared_bytes as usize, max_shared_bytes: None };
    with_driver(|driver| {
        let kernel = &driver.functions.get(index_of(function)).ok_or(INVALID_HANDLE)?.kernel;
        if !extra.is_null() {
            return Err(INVALID_VALUE);
        }
        let parameters = kernel.pack_parameters(|index, bytes| {
            // SAFETY: the caller passes a pointer to each of the kernel's parameters.
            bytes.copy_from_slice(unsafe { std::slice::from_raw_parts(*arguments.add(index), bytes.len()) });
        });
        driver.submit(stream, move |driver, stream| launch(driver, function, config, &parameters, stream))
    })
}

fn launch(
    driver: &mut Driver,
    function: Handle,
    config: LaunchConfig,
    parameters: &[u8],
    stream: Handle,
) -> Result<(), Status> {
    let ordinal = driver.use_stream(stream)?;
    let function = &driver.functions[index_of(function)];
    if function.ordinal != ordinal {
        return Err(INVALID_HANDLE);
    }
    let kernel = &function.kernel;
    let config = LaunchConfig { max_shared_bytes: function.max_shared_bytes, ..config };
    let LoadedModule { file, is_machine_code, .. } = &driver.modules[function.module_index];
    let gpu = &mut driver.gpus[ordinal];
    driver.current_operation = format!("kernel {}", kernel.name);

    if let Some(trials) = &mut driver.removal_trials {
        trials.run(gpu, file, kernel, config, parameters).map_err(|cause| refuse(LAUNCH_FAILED, cause))?;
    }

    let configured_fault = gpu.spec.fault;
    if *is_machine_code && configured_fault == Some(Fault::MachineCode) {
        gpu.spec.fault = Some(Fault::Wgmma);
    }
    let result = gpu.launch_packed(kernel, config, parameters, &mut SyncRemoval::default());
    gpu.spec.fault = configured_fault;
    driver.has_sticky_error = result.is_err();

    let counters = result.map_err(|cause| refuse(LAUNCH_FAILED, cause))?;
    let gpu = &driver.gpus[ordinal];
    if let Some(profile) = &gpu.profile {
        let module_index = function.module_index;
        let traffic = gpu.global.traffic();
        let launch = ProfiledLaunch { module_index, file, kernel, config, counters, profile, traffic };
        driver.profile(|profiler| profiler.record_launch(launch))?;
    }

    let Counters { instructions, global_bytes, requests, sectors, bank_conflicts, local_bytes } = counters;
    driver.log_with(
        "launch",
        format_args!(
            ",\"file\":\"{file}\",\"kernel\":\"{}\",\"instructions\":{instructions},\"global_bytes\":{global_bytes},\
             \"requests\":{requests},\"sectors\":{sectors},\"bank_conflicts\":{bank_conflicts},\
             \"local_bytes\":{local_bytes},\"blocks\":{}",
            kernel.name,
            config.grid.iter().product::<u32>()
        ),
    );
    Ok(())
}
