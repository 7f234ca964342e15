//! Launching kernels.

use std::collections::HashMap;
use std::ptr::null_mut;

use cudarc::driver::sys::CUfunction_attribute;

use super::Gpu;
use super::driver::call;
use super::modules::{Loaded, Modules};
use crate::error::{Result, ensure};
use crate::sync::lock;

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

/// The kernels that one GPU has loaded.
#[derive(Default)]
pub(super) struct Kernels {
    pub modules: Modules,
    /// By file and target, and then by name.
    functions: HashMap<(&'static str, u32), HashMap<String, Function>>,
}

struct Function {
    loaded: Loaded,
    /// It only rises, since a graph may hold an earlier launch.
    allowed_shared_bytes: usize,
}

impl Kernels {
    fn function(&mut self, file: &'static str, target: u32, kernel: &str) -> Result<&mut Function> {
        let of_file = self.functions.entry((file, target)).or_default();
        if !of_file.contains_key(kernel) {
            let loaded = self.modules.load(file, target, kernel)?;
            of_file.insert(kernel.to_owned(), Function { loaded, allowed_shared_bytes: DEFAULT_SHARED_BYTES });
        }
        Ok(of_file.get_mut(kernel).expect("it was just inserted"))
    }

    pub fn uses_machine_code(&self) -> bool {
        self.functions.values().flat_map(HashMap::values).any(|function| function.loaded.is_machine_code)
    }

    /// From now on every kernel comes from its PTX.
    pub fn give_up_machine_code(&mut self) {
        self.modules.avoids_machine_code = true;
        for of_file in self.functions.values_mut() {
            of_file.retain(|_, function| !function.loaded.is_machine_code);
        }
    }
}

impl Gpu {
    /// Queues a kernel, whose one argument has these bytes. A grid without blocks gets one, which must find nothing to do.
    pub fn launch(
        &self,
        Launch { file, target, kernel, blocks, threads, shared_bytes }: Launch<'_>,
        argument: &[u8],
    ) -> Result<()> {
        let stream = self.enter().and_then(|()| self.working_stream())?;
        let mut kernels = lock(&self.kernels);
        let &mut Function { loaded: Loaded { handle, argument_bytes, .. }, ref mut allowed_shared_bytes } =
            kernels.function(file, target, kernel)?;
        ensure!(
            argument.len() == argument_bytes,
            Device,
            kernel,
            "it takes {argument_bytes} bytes of arguments, not {}",
            argument.len()
        );
        ensure!(
            blocks[0] <= i32::MAX as usize,
            Memory,
            kernel,
            "{} blocks overflow a grid; the limit is {}",
            blocks[0],
            i32::MAX
        );
        let [across, down] = blocks.map(|blocks| blocks.max(1) as u32);
        let mut argument = argument.as_ptr().cast_mut().cast();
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
