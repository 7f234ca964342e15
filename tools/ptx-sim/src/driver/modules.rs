//! Loading PTX, and standing in for machine code.

use std::ffi::{CStr, c_char, c_void};
use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::Module;

const ELF_MAGIC: &[u8] = b"\x7fELF";
const ERROR_LOG: u32 = 5;
const ERROR_LOG_BYTES: u32 = 6;

pub(super) struct LoadedModule {
    pub card: usize,
    pub module: Module,
    /// Such as `norm.sm_89`, if the image says which file of `ptx/` it is from.
    pub file: String,
    pub is_machine_code: bool,
}

/// The newest PTX, times ten, that a driver of this CUDA version takes.
fn newest_ptx(version: i32) -> u32 {
    let major = version as u32 / 1000;
    let minor = version as u32 % 1000 / 10;
    // CUDA 12.6 brought no new PTX, so the later 12.x lag by one.
    major.saturating_sub(4) * 10 + minor - u32::from(major == 12 && minor >= 6)
}

fn files_in(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The committed ones, and those that `build.rs` made for this program with a local nvcc.
fn cubins() -> Result<impl Iterator<Item = PathBuf>> {
    let committed = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../ptx");
    let builds: Vec<_> = std::env::current_exe()?.ancestors().take(3).map(|folder| folder.join("build")).collect();
    let fresh = builds.into_iter().flat_map(files_in).map(|package| package.join("out"));
    let files = [committed].into_iter().chain(fresh).flat_map(files_in);
    Ok(files.filter(|path| path.extension().is_some_and(|extension| extension == "cubin")))
}

/// The interpreter cannot run machine code. For a cubin that it finds on disk, it runs the PTX beside that.
///
/// # Safety
/// `image` must be a whole ELF file.
unsafe fn source_of_machine_code(image: *const u8) -> Result<String> {
    for path in cubins()? {
        // SAFETY: an ELF file's headers give its length, so one of another length differs before either ends.
        if fs::read(&path)?.into_iter().enumerate().all(|(index, byte)| byte == unsafe { *image.add(index) }) {
            let file = path.file_stem().unwrap_or_default().to_string_lossy();
            return Ok(format!("// {file}\n{}", fs::read_to_string(path.with_extension("ptx"))?));
        }
    }
    anyhow::bail!("the machine code is not ours")
}

impl Driver {
    fn compile(&self, card: usize, text: &str) -> Result<Module> {
        let module = Module::parse(text)?;
        self.gpus[card].check_target(&module)?;
        let refuses = module.exact_target && self.gpus[card].card.fault == Some(Fault::Compiler);
        anyhow::ensure!(!refuses, "ptxas fatal: a planted fault");
        Ok(module)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<'_, Handle>, image: *const c_char) -> Status {
    // SAFETY: there are no options.
    unsafe { cuModuleLoadDataEx(module, image, 0, std::ptr::null(), std::ptr::null()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadDataEx(
    module: Out<'_, Handle>,
    image: *const c_char,
    option_count: u32,
    options: *const u32,
    values: *const *mut c_void,
) -> Status {
    streams::drain();
    // SAFETY: PTX is passed as a C string, and an ELF file has a zero within its first bytes.
    let start = unsafe { CStr::from_ptr(image) };
    let is_machine_code = start.to_bytes().starts_with(ELF_MAGIC);
    let text = match is_machine_code {
        // SAFETY: it was just seen to be one.
        true => unsafe { source_of_machine_code(image.cast()) },
        false => Ok(start.to_string_lossy().into_owned()),
    };
    // SAFETY: the caller has a value for each option.
    let option = |wanted: u32| unsafe {
        (0..option_count as usize).find(|&index| *options.add(index) == wanted).map(|index| *values.add(index))
    };
    let write_log = |cause: &anyhow::Error| {
        if let Some((log, room)) = option(ERROR_LOG).zip(option(ERROR_LOG_BYTES)) {
            let line: Vec<_> = format!("{cause:#}").bytes().take(room.addr().saturating_sub(1)).chain([0]).collect();
            // SAFETY: the caller has `room` bytes there.
            unsafe { log.cast::<u8>().copy_from(line.as_ptr(), line.len().min(room.addr())) };
        }
    };
    answer(module, |driver| {
        let card = driver.current()?;
        if is_machine_code && matches!(driver.gpus[card].card.fault, Some(Fault::Cubin | Fault::Compiler)) {
            return Err(NO_BINARY_FOR_GPU);
        }
        let text = text.map_err(|_| NO_BINARY_FOR_GPU)?;
        let module = driver.compile(card, &text).inspect_err(write_log).map_err(|cause| refuse(INVALID_PTX, cause))?;
        if module.version > newest_ptx(driver.version) {
            return Err(UNSUPPORTED_PTX_VERSION);
        }
        let file = text.lines().next().and_then(|line| line.strip_prefix("// ")).unwrap_or_default().to_owned();
        let kernels = module.kernels().count();
        driver.record(
            "load",
            format_args!(",\"file\":\"{file}\",\"machine_code\":{is_machine_code},\"kernels\":{kernels}"),
        );
        driver.loaded.modules.push(LoadedModule { card, module, file, is_machine_code });
        Ok(driver.loaded.modules.len())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    call(|driver| {
        driver.loaded.modules.get_mut(module.wrapping_sub(1)).ok_or(INVALID_HANDLE)?.module = Module::default();
        Ok(())
    })
}
