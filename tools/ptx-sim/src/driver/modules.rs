//! Loading PTX, and standing in for cubins.

use std::ffi::{CStr, c_char, c_void};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::ffi::*;
use super::state::{LoadedModule, with_driver, write_result};
use super::streams::wait_before_module_load;
use crate::gpu::Gpu;
use crate::spec::Fault;
use crate::syntax::Module;

const ELF_MAGIC: &[u8] = b"\x7fELF";

/// The newest PTX version, times ten, that a driver of this CUDA version takes.
fn newest_ptx_version(driver_version: i32) -> u32 {
    let major = driver_version as u32 / 1000;
    let minor = driver_version as u32 % 1000 / 10;
    // CUDA 12.6 brought no new PTX, so the later 12.x lag by one.
    major.saturating_sub(4) * 10 + minor - u32::from(major == 12 && minor >= 6)
}

/// A folder that cannot be read counts as empty.
fn entries_of(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The committed cubins, and those that `build.rs` made for this program with a local nvcc.
fn known_cubins() -> Result<Vec<PathBuf>> {
    let mut folders = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("../../ptx")];
    for ancestor in std::env::current_exe()?.ancestors().take(3) {
        folders.extend(entries_of(ancestor.join("build")).map(|package| package.join("out")));
    }
    let is_cubin = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "cubin");
    Ok(folders.into_iter().flat_map(entries_of).filter(is_cubin).collect())
}

/// The interpreter cannot run machine code. For a cubin that it finds on disk, it runs the PTX next to that.
///
/// # Safety
/// `image` must be a whole ELF file.
unsafe fn ptx_of_cubin(image: *const u8) -> Result<String> {
    for path in known_cubins()? {
        // SAFETY: an ELF file's headers give its length, so one of another length differs before either ends.
        if fs::read(&path)?.into_iter().enumerate().all(|(index, byte)| byte == unsafe { *image.add(index) }) {
            let file = path.file_stem().unwrap_or_default().to_string_lossy();
            return Ok(format!("// {file}\n{}", fs::read_to_string(path.with_extension("ptx"))?));
        }
    }
    bail!("the machine code is not ours")
}

/// What stands in for the driver's compiler.
fn parse_for(gpu: &Gpu, text: &str) -> Result<Module> {
    let module = Module::parse(text)?;
    gpu.check_target(&module)?;
    let should_fail = module.is_architecture_specific && gpu.spec.fault == Some(Fault::Compiler);
    ensure!(!should_fail, "ptxas fatal: a planted fault");
    Ok(module)
}

/// Writes `cause` to the error log that the JIT options name, if they name one.
///
/// # Safety
/// `options` and `values` must each have `count` items, and the log the size that they give.
unsafe fn write_error_log(cause: &anyhow::Error, count: u32, options: *const u32, values: *const *mut c_void) {
    const ERROR_LOG_BUFFER: u32 = 5;
    const ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;
    // SAFETY: the caller has a value for each option.
    let value_of = |option: u32| unsafe {
        (0..count as usize).find(|&index| *options.add(index) == option).map(|index| *values.add(index))
    };
    let Some(buffer) = value_of(ERROR_LOG_BUFFER) else { return };
    let Some(capacity) = value_of(ERROR_LOG_BUFFER_SIZE_BYTES).map(|value| value.addr()) else { return };
    let text: Vec<_> = format!("{cause:#}").bytes().take(capacity.saturating_sub(1)).chain([0]).collect();
    // SAFETY: the caller has `capacity` bytes there.
    unsafe { buffer.cast::<u8>().copy_from(text.as_ptr(), text.len().min(capacity)) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(handle: Out<'_, Handle>, image: *const c_char) -> Status {
    // SAFETY: there are no options.
    unsafe { cuModuleLoadDataEx(handle, image, 0, std::ptr::null(), std::ptr::null()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadDataEx(
    handle: Out<'_, Handle>,
    image: *const c_char,
    option_count: u32,
    options: *const u32,
    values: *const *mut c_void,
) -> Status {
    wait_before_module_load();
    // SAFETY: PTX is passed as a C string, and an ELF file has a zero within its first bytes.
    let image_text = unsafe { CStr::from_ptr(image) };
    let is_machine_code = image_text.to_bytes().starts_with(ELF_MAGIC);
    let text = if is_machine_code {
        // SAFETY: the image starts as an ELF file does, so it is one.
        unsafe { ptx_of_cubin(image.cast()) }
    } else {
        Ok(image_text.to_string_lossy().into_owned())
    };

    write_result(handle, |driver| {
        let ordinal = driver.current_ordinal()?;
        let gpu = &driver.gpus[ordinal];
        if is_machine_code && matches!(gpu.spec.fault, Some(Fault::Cubin | Fault::Compiler)) {
            return Err(NO_BINARY_FOR_GPU);
        }
        let text = text.map_err(|_| NO_BINARY_FOR_GPU)?;
        let module = parse_for(gpu, &text).map_err(|cause| {
            // SAFETY: the caller's options follow the driver's rules.
            unsafe { write_error_log(&cause, option_count, options, values) };
            refuse(INVALID_PTX, cause)
        })?;
        if module.version > newest_ptx_version(driver.settings.version) {
            return Err(UNSUPPORTED_PTX_VERSION);
        }

        let file = text.lines().next().and_then(|line| line.strip_prefix("// ")).unwrap_or_default().to_owned();
        let kernels = module.kernels().count();
        driver.log_with(
            "load",
            format_args!(",\"file\":\"{file}\",\"machine_code\":{is_machine_code},\"kernels\":{kernels}"),
        );
        driver.profile(|profiler| profiler.record_module(driver.modules.len(), &text))?;
        driver.modules.push(LoadedModule { ordinal, module, file, is_machine_code });
        Ok(driver.modules.len())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    with_driver(|driver| {
        driver.modules.get_mut(index_of(module)).ok_or(INVALID_HANDLE)?.module = Module::default();
        Ok(())
    })
}
