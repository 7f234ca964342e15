//! Loading the embedded kernels.
//!
//! The driver compiles all of a module's PTX when it is loaded, so each kernel becomes a module of its own. Those that
//! would still take seconds also come as machine code, in a cubin.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use cudarc::driver::sys::{CUfunction, CUjit_option, CUmodule};

use super::driver::call;
use super::probes::Rejection;
use crate::error::{Error, Result, error};

/// One file of `cuda/`, built for one compute capability.
struct KernelFile {
    name: &'static str,
    target: u32,
    /// Such as `norm.sm_89`.
    label: &'static str,
    /// In the order to try them. A local nvcc may be newer than the driver, so the committed one comes last.
    builds: &'static [Build],
}

/// One compiler's output for a [`KernelFile`].
struct Build {
    ptx: &'static str,
    /// Machine code that was assembled from `ptx`.
    cubin: Option<&'static [u8]>,
}

/// `build.rs` writes this table.
static FILES: &[KernelFile] = include!(concat!(env!("OUT_DIR"), "/ptx.rs"));
/// What starts each kernel in a PTX file.
const ENTRY: &str = "\n.visible .entry ";
/// The room for the log of the driver's compiler.
const LOG_BYTES: usize = 4096;

/// A kernel that the driver has loaded.
pub(super) struct LoadedKernel {
    pub handle: CUfunction,
    pub argument_bytes: usize,
    pub is_machine_code: bool,
}

/// The modules of one GPU. A module is never unloaded, since a graph may hold its kernels.
#[derive(Default)]
pub(super) struct Modules {
    /// The outcome of loading each cubin, by its file's label and the index of its build.
    cubins: HashMap<(&'static str, usize), Result<CUmodule>>,
    /// Set once a kernel has failed its probe as machine code.
    pub should_avoid_cubins: bool,
}

impl Modules {
    /// Loads a kernel from the first of its builds that the driver accepts. The GPU's context must be current.
    pub fn load(&mut self, file: &str, target: u32, kernel: &str) -> Result<LoadedKernel> {
        let missing = || error!(Device, "CUDA", "{file} has no kernel {kernel} for sm_{target}");
        let file =
            FILES.iter().find(|candidate| candidate.name == file && candidate.target == target).ok_or_else(missing)?;
        let name = CString::new(kernel).map_err(|_| missing())?;
        let mut failure = missing();
        for (index, build) in file.builds.iter().enumerate() {
            let Some(ptx) = extract_kernel(build.ptx, kernel) else { continue };
            let argument_bytes = argument_bytes(&ptx, kernel).ok_or_else(missing)?;
            if let Some(cubin) = build.cubin
                && !self.should_avoid_cubins
                && let Ok(module) = self.cubins.entry((file.label, index)).or_insert_with(|| load_module(cubin))
                && let Ok(handle) = find_function(*module, &name)
            {
                return Ok(LoadedKernel { handle, argument_bytes, is_machine_code: true });
            }

            // Several files have kernels of one name. The comment tells them apart in a log of the driver's calls.
            let image = format!("// {}\n{ptx}", file.label);
            match load_module(image.as_bytes()).and_then(|module| find_function(module, &name)) {
                Ok(handle) => return Ok(LoadedKernel { handle, argument_bytes, is_machine_code: false }),
                Err(cause @ Error::Memory(_)) => return Err(cause),
                Err(cause) => failure = error!(Device, format!("{kernel} of {}", file.label), "{cause}"),
            }
        }
        Err(failure)
    }

    /// The files whose cubins the driver refused, with its reasons.
    pub fn rejections(&self) -> impl Iterator<Item = Rejection> {
        FILES.iter().filter_map(|file| {
            // The last build that was tried decides.
            let loaded = (0..file.builds.len()).rev().find_map(|index| self.cubins.get(&(file.label, index)))?;
            let cause = loaded.as_ref().err()?;
            Some(Rejection { kernel: format!("the machine code of {}", file.label), cause: cause.to_string() })
        })
    }
}

/// The PTX file without its other kernels.
fn extract_kernel(ptx: &str, kernel: &str) -> Option<String> {
    let mut parts = ptx.split(ENTRY);
    let declarations = parts.next()?;
    let entry = parts.find(|entry| entry.strip_prefix(kernel).is_some_and(|after_name| after_name.starts_with('(')))?;
    Some([declarations, ENTRY, entry, "\n"].concat())
}

/// The size of the kernel's one argument, from a declaration like `.param .b8 rotate_param_0[2192]`.
fn argument_bytes(ptx: &str, kernel: &str) -> Option<usize> {
    let (_, after_name) = ptx.split_once(&format!(" {kernel}_param_0["))?;
    let (size, _) = after_name.split_once(']')?;
    size.parse().ok()
}

/// Loads PTX or a cubin. A failure comes with the compiler's log.
fn load_module(image: &[u8]) -> Result<CUmodule> {
    // PTX must end with a zero, and a cubin's headers must be aligned.
    let mut words = vec![0u64; image.len() / 8 + 1];
    bytemuck::cast_slice_mut(&mut words)[..image.len()].copy_from_slice(image);
    let mut log = vec![0u8; LOG_BYTES];
    let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), without_provenance_mut(LOG_BYTES)];
    let mut module = null_mut();
    // SAFETY: the image is whole, each option has its value, and the log has the room that is given.
    let result = unsafe {
        call!(cuModuleLoadDataEx(&mut module, words.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr()))
    };
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    match result {
        Ok(()) => Ok(module),
        Err(Error::Device(cause)) if !log.trim().is_empty() => {
            Err(error!(Device, cause.operation, "{}; the compiler's log: {}", cause.message, log.trim()))
        }
        Err(cause) => Err(cause),
    }
}

fn find_function(module: CUmodule, name: &CStr) -> Result<CUfunction> {
    let mut handle = null_mut();
    // SAFETY: the module stays loaded, and the name is a C string.
    unsafe { call!(cuModuleGetFunction(&mut handle, module, name.as_ptr()))? };
    Ok(handle)
}
