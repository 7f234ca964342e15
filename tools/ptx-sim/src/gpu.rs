//! One simulated GPU, with a Rust API for its memory and launches.

use anyhow::{Context, Result, ensure};

use crate::block::{Grid, SyncRemoval};
use crate::counters::Counters;
use crate::global_memory::GlobalMemory;
use crate::grid_scheduler::{Pool, run_grid};
use crate::kernel::Kernel;
use crate::launch::LaunchConfig;
use crate::profile::Profile;
use crate::spec::GpuSpec;
use crate::syntax::Module;

/// A GPU and its memory.
pub struct Gpu {
    pub(crate) spec: GpuSpec,
    pub(crate) global: GlobalMemory,
    /// If present, each launch leaves its counts here, and large ones are sampled.
    pub(crate) profile: Option<Profile>,
    pool: Pool,
}

impl Gpu {
    /// The GPU with this ordinal, which decides its range of addresses.
    pub fn new(spec: GpuSpec, ordinal: usize) -> Self {
        Self::with_memory(spec, GlobalMemory::new(ordinal))
    }

    fn with_memory(spec: GpuSpec, global: GlobalMemory) -> Self {
        Self { spec, global, profile: None, pool: Pool::default() }
    }

    pub(crate) fn start_profiling(&mut self) {
        self.profile = Some(Profile::default());
        self.global.fills_unwritten_bytes = true;
    }

    /// Another GPU with a copy of this one's global memory.
    pub(crate) fn snapshot(&self) -> Self {
        Self::with_memory(self.spec, self.global.clone())
    }

    /// Fails unless this GPU can run `module`.
    pub fn check_target(&self, module: &Module) -> Result<()> {
        let target = module.target;
        let capability = self.spec.capability;
        let is_compatible = target == capability || (target < capability && !module.is_architecture_specific);
        ensure!(is_compatible, "PTX for sm_{target} cannot run on sm_{capability}");
        Ok(())
    }

    /// Returns the address of `length` uninitialised bytes.
    pub fn allocate(&mut self, length: usize) -> u64 {
        self.global.allocate(length)
    }

    /// Returns the address of a copy of `bytes`.
    pub fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.allocate(bytes.len());
        self.global.write(address, bytes)?;
        Ok(address)
    }

    /// Fills `destination` from `address`. It fails if any of those bytes was never written.
    pub fn download(&mut self, address: u64, destination: &mut [u8]) -> Result<()> {
        self.global.read(address, destination)
    }

    /// Runs `kernel` to its end. `write_argument` fills in each parameter's bytes, given its index.
    pub fn launch(
        &mut self,
        kernel: &Kernel,
        config: LaunchConfig,
        write_argument: impl FnMut(usize, &mut [u8]),
    ) -> Result<Counters> {
        self.launch_packed(kernel, config, &kernel.pack_parameters(write_argument), &mut SyncRemoval::default())
    }

    /// Like [`Self::launch`], with the result of [`Kernel::pack_parameters`].
    pub(crate) fn launch_packed(
        &mut self,
        kernel: &Kernel,
        config: LaunchConfig,
        parameters: &[u8],
        sync_removal: &mut SyncRemoval,
    ) -> Result<Counters> {
        let mut grid = Grid {
            spec: self.spec,
            global: &mut self.global,
            parameters,
            order: None,
            stalled_seconds: 0,
            sync_removal,
            counters: Counters::default(),
            polls: 0,
            profile: self.profile.as_mut(),
        };
        run_grid(kernel, config, &mut grid, &mut self.pool).with_context(|| format!("kernel {}", kernel.name))?;
        Ok(grid.counters)
    }
}
