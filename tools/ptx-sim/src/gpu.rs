//! One simulated card.

use anyhow::{Context, Result, ensure};

use crate::block::{OrderingInstructions, Spare};
use crate::global::Global;
use crate::{Card, Counters, Kernel, Module, block};

/// A card and its memory.
pub struct Gpu {
    pub(crate) card: Card,
    pub(crate) global: Global,
    spare: Spare,
}

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// Blocks.
    pub grid: [u32; 3],
    /// Threads in each.
    pub block: [u32; 3],
    /// Dynamic shared memory.
    pub shared_bytes: usize,
    /// The dynamic shared memory that the kernel was allowed, if the host raised it.
    pub allowed_shared_bytes: Option<usize>,
}

impl Launch {
    pub(crate) fn threads(&self) -> u64 {
        self.block.into_iter().fold(1, |threads, size| threads.saturating_mul(size.into()))
    }
}

impl Gpu {
    /// The card with this number.
    pub fn new(card: Card, ordinal: usize) -> Self {
        Self { card, global: Global::new(ordinal), spare: Spare::default() }
    }

    /// Whether this card can run `module`.
    pub fn check_target(&self, module: &Module) -> Result<()> {
        let target = module.target;
        let own = self.card.capability;
        ensure!(target == own || (target < own && !module.exact_target), "PTX for sm_{target} cannot run on sm_{own}");
        Ok(())
    }

    /// The address of `length` new bytes that were never written.
    pub fn allocate(&mut self, length: usize) -> u64 {
        self.global.allocate(length)
    }

    /// The address of a copy of `bytes`.
    pub fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.allocate(bytes.len());
        self.global.write(address, bytes).map(|()| address)
    }

    /// Fills `to`, with bytes that must have been written.
    pub fn download(&mut self, address: u64, to: &mut [u8]) -> Result<()> {
        self.global.read(address, to)
    }

    /// Runs `kernel` to its end. `argument` fills in each parameter's bytes, given its index.
    pub fn launch(
        &mut self,
        kernel: &Kernel,
        launch: Launch,
        argument: impl FnMut(usize, &mut [u8]),
    ) -> Result<Counters> {
        self.launch_with(kernel, launch, argument, &mut OrderingInstructions::default())
    }

    pub(crate) fn launch_with(
        &mut self,
        kernel: &Kernel,
        launch: Launch,
        mut argument: impl FnMut(usize, &mut [u8]),
        ordering: &mut OrderingInstructions,
    ) -> Result<Counters> {
        let mut parameters = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
        kernel.parameters.iter().enumerate().for_each(|(index, bytes)| argument(index, &mut parameters[bytes.clone()]));
        let counters = self.check_limits(kernel, launch, parameters.len()).and_then(|()| {
            block::run_grid(kernel, launch, &parameters, (&mut self.global, &mut self.spare), self.card, ordering)
        });
        counters.with_context(|| format!("kernel {}", kernel.name))
    }

    /// Another card with the same contents.
    pub(crate) fn copy(&self) -> Self {
        Self { card: self.card, global: self.global.clone(), spare: Spare::default() }
    }

    fn check_limits(&self, kernel: &Kernel, launch: Launch, parameter_bytes: usize) -> Result<()> {
        let Launch { grid, block, shared_bytes, allowed_shared_bytes } = launch;
        let within = |sizes: [u32; 3], limits: [u32; 3]| {
            sizes.into_iter().zip(limits).all(|(size, limit)| (1..=limit).contains(&size))
        };
        ensure!(within(grid, Card::GRID), "past the limits: a grid of {grid:?}");
        let threads = launch.threads();
        let most = kernel.most_threads.unwrap_or(Card::THREADS).min(Card::THREADS);
        let fits =
            within(block, Card::BLOCK) && threads <= most && kernel.exact_threads.is_none_or(|exact| exact == threads);
        ensure!(fits, "past the limits: a block of {block:?}");
        let allowed = allowed_shared_bytes.unwrap_or(Card::DEFAULT_SHARED_BYTES.saturating_sub(kernel.shared_bytes));
        let fits = shared_bytes <= allowed
            && kernel.shared_bytes <= Card::DEFAULT_SHARED_BYTES
            && kernel.shared_bytes + allowed <= self.card.shared_bytes;
        ensure!(
            fits,
            "past the limits: {} static and {shared_bytes} dynamic bytes of shared memory, with {allowed} allowed",
            kernel.shared_bytes
        );
        ensure!(parameter_bytes <= Card::PARAMETER_BYTES, "past the limits: {parameter_bytes} bytes of parameters");
        Ok(())
    }
}
