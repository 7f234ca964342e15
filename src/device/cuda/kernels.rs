//! Launching kernels, each of which is loaded when it is first used.

use std::collections::HashMap;
use std::ptr::null_mut;

use cudarc::driver::sys::CUfunction_attribute;

use super::Gpu;
use super::driver::call;
use super::modules::{LoadedKernel, Modules};
use crate::error::{Result, ensure};
use crate::sync::lock;

/// The dynamic shared memory that needs no opt-in. A kernel gets 48 KiB in all, and its static part counts too.
const DEFAULT_SHARED_BYTES: usize = 40 << 10;

/// A kernel and its launch configuration.
#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    /// The name of its source in `cuda/`, without `.cu`.
    pub file: &'static str,
    /// The compute capability of the build of that file.
    pub target: u32,
    pub kernel: &'a str,
    /// The size of the grid.
    pub blocks_x: usize,
    pub blocks_y: usize,
    /// The threads, and the dynamic shared memory, of each block.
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
    loaded: LoadedKernel,
    /// The dynamic shared memory that it has opted in to. That only rises, since a graph may hold an earlier launch.
    allowed_shared_bytes: usize,
}

impl Kernels {
    fn function(&mut self, file: &'static str, target: u32, kernel: &str) -> Result<&mut Function> {
        let file_functions = self.functions.entry((file, target)).or_default();
        if !file_functions.contains_key(kernel) {
            let loaded = self.modules.load(file, target, kernel)?;
            file_functions.insert(kernel.to_owned(), Function { loaded, allowed_shared_bytes: DEFAULT_SHARED_BYTES });
        }
        Ok(file_functions.get_mut(kernel).expect("it was just inserted"))
    }

    /// Whether any kernel has been loaded from a cubin.
    pub fn uses_cubins(&self) -> bool {
        self.functions.values().flat_map(HashMap::values).any(|function| function.loaded.is_machine_code)
    }

    /// Has every later launch use a kernel from PTX, in place of any from a cubin.
    pub fn stop_using_cubins(&mut self) {
        self.modules.should_avoid_cubins = true;
        for file_functions in self.functions.values_mut() {
            file_functions.retain(|_, function| !function.loaded.is_machine_code);
        }
    }
}

impl Gpu {
    /// Queues a kernel, whose one argument has these bytes.
    ///
    /// A grid without blocks gets one, which must find nothing to do.
    pub fn launch(&self, launch: Launch<'_>, argument: &[u8]) -> Result<()> {
        let Launch { file, target, kernel, blocks_x, blocks_y, threads, shared_bytes } = launch;
        self.make_current()?;
        let stream = self.current_stream()?;
        let mut kernels = lock(&self.kernels);
        let function = kernels.function(file, target, kernel)?;
        let LoadedKernel { handle, argument_bytes, .. } = function.loaded;
        ensure!(
            argument.len() == argument_bytes,
            Device,
            kernel,
            "it takes {argument_bytes} bytes of arguments, not {}",
            argument.len()
        );
        ensure!(
            blocks_x <= i32::MAX as usize,
            Memory,
            kernel,
            "{blocks_x} blocks overflow a grid; the limit is {}",
            i32::MAX
        );

        if shared_bytes > function.allowed_shared_bytes {
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function's module stays loaded.
            unsafe { call!(cuFuncSetAttribute(handle, attribute, shared_bytes as i32))? };
            function.allowed_shared_bytes = shared_bytes;
        }

        let grid_x = blocks_x.max(1) as u32;
        let grid_y = blocks_y.max(1) as u32;
        let mut argument = argument.as_ptr().cast_mut().cast();
        // SAFETY: the driver copies the argument, whose size was just checked, before it returns.
        unsafe {
            call!(cuLaunchKernel(
                handle,
                grid_x,
                grid_y,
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
