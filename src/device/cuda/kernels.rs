//! Loading and launching the embedded kernels.

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::CString;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUfunction, CUfunction_attribute, CUmodule};

use super::Card;
use super::driver::call;
use crate::error::{Result, ensure, error};
use crate::sync::lock;

/// One file of kernels, built for one compute capability.
struct Ptx {
    name: &'static str,
    target: u32,
    /// In the order to try them. A local nvcc may be newer than the driver.
    texts: &'static [&'static str],
}

const PTX: &[Ptx] = include!(concat!(env!("OUT_DIR"), "/ptx.rs"));
/// A kernel gets 48 KiB of shared memory without asking, and its static part counts too.
const DEFAULT_SHARED_BYTES: usize = 40 << 10;

/// A kernel and the size to run it at.
#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub file: &'static str,
    /// The compute capability of the build of that file.
    pub target: u32,
    pub kernel: &'a str,
    pub blocks: [usize; 2],
    pub threads: u32,
    pub shared_bytes: usize,
}

#[derive(Default)]
pub(super) struct Kernels(HashMap<(&'static str, u32), Module>);

struct Module {
    handle: CUmodule,
    text: &'static str,
    functions: HashMap<String, Function>,
}

struct Function {
    handle: CUfunction,
    argument_bytes: usize,
    /// It only rises, since a graph may hold an earlier launch.
    allowed_shared_bytes: usize,
}

impl Module {
    fn load(file: &str, target: u32) -> Result<Self> {
        let mut loaded = Err(error!(Device, "CUDA", "{file} was not built for sm_{target}"));
        for &text in PTX.iter().filter(|ptx| (ptx.name, ptx.target) == (file, target)).flat_map(|ptx| ptx.texts) {
            let (mut handle, terminated) = (null_mut(), [text.as_bytes(), &[0]].concat());
            // SAFETY: the text ends with a zero, and the caller has entered the context.
            loaded = unsafe { call!(cuModuleLoadData(&mut handle, terminated.as_ptr().cast())) }.map(|()| Self {
                handle,
                text,
                functions: HashMap::new(),
            });
            if loaded.is_ok() {
                break;
            }
        }
        loaded
    }

    fn function(&mut self, kernel: &str) -> Result<&mut Function> {
        if !self.functions.contains_key(kernel) {
            self.functions.insert(kernel.to_owned(), self.find(kernel)?);
        }
        Ok(self.functions.get_mut(kernel).expect("it was just inserted"))
    }

    fn find(&self, kernel: &str) -> Result<Function> {
        let declared = self
            .text
            .split_once(&format!(" {kernel}_param_0["))
            .and_then(|(_, rest)| rest.split(']').next()?.parse().ok());
        let (argument_bytes, name) = declared
            .zip(CString::new(kernel).ok())
            .ok_or_else(|| error!(Device, "CUDA", "there is no kernel called {kernel}"))?;
        let mut handle = null_mut();
        // SAFETY: the module stays loaded, and the name is a C string.
        unsafe { call!(cuModuleGetFunction(&mut handle, self.handle, name.as_ptr())) }?;
        Ok(Function { handle, argument_bytes, allowed_shared_bytes: DEFAULT_SHARED_BYTES })
    }
}

impl Card {
    /// Queues a kernel, whose one argument is `words`. A grid without blocks gets one, which must find nothing to do.
    pub fn launch(
        &self,
        Launch { file, target, kernel, blocks, threads, shared_bytes }: Launch<'_>,
        words: &[u64],
    ) -> Result<()> {
        let stream = self.enter().and_then(|()| self.working_stream())?;
        let modules = &mut lock(&self.kernels).0;
        let module = match modules.entry((file, target)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Module::load(file, target)?),
        };
        let &mut Function { handle, argument_bytes, ref mut allowed_shared_bytes } = module.function(kernel)?;
        ensure!(
            size_of_val(words) == argument_bytes,
            Device,
            kernel,
            "it takes {argument_bytes} bytes of arguments, not {}",
            size_of_val(words)
        );
        ensure!(
            blocks[0] <= i32::MAX as usize,
            Memory,
            kernel,
            "{} blocks overflow a grid; the limit is {}",
            blocks[0],
            i32::MAX
        );
        let ([across, down], mut argument) =
            (blocks.map(|blocks| blocks.max(1) as u32), words.as_ptr().cast_mut().cast());
        // SAFETY: the driver copies the argument, whose size was just checked, before it returns.
        unsafe {
            if shared_bytes > *allowed_shared_bytes {
                call!(cuFuncSetAttribute(
                    handle,
                    CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    shared_bytes as i32
                ))?;
                *allowed_shared_bytes = shared_bytes;
            }
            call!(cuLaunchKernel(
                handle,
                across,
                down,
                1,
                threads,
                1,
                1,
                shared_bytes as u32,
                stream,
                &mut argument,
                null_mut()
            ))
        }
    }
}
