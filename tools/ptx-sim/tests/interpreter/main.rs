//! The interpreter on another compiler's kernels, and on planted bugs.

mod calibration;
mod hopper;
mod one_sum;
mod planted_bugs;
mod streams;
mod tensor_cores;

use ptx_sim::{Card, Counters, Gpu, Kernel, Launch, Module};

fn gpu() -> Gpu {
    Gpu::new(Card::named("sm_89").unwrap(), 0)
}

fn size(grid: [u32; 3], threads: u32, shared_bytes: usize) -> Launch {
    Launch { grid, block: [threads, 1, 1], shared_bytes, allowed_shared_bytes: None }
}

fn hopper() -> Gpu {
    Gpu::new(Card::named("sm_90").unwrap(), 0)
}

/// Runs the one kernel of `text`. Parameters past `arguments` are zero.
fn run(gpu: &mut Gpu, text: &str, launch: Launch, arguments: &[u64]) -> anyhow::Result<Counters> {
    run_with(gpu, text, launch, &arguments.iter().map(|word| word.to_le_bytes().to_vec()).collect::<Vec<_>>())
}

fn run_with(gpu: &mut Gpu, text: &str, launch: Launch, arguments: &[Vec<u8>]) -> anyhow::Result<Counters> {
    let module = Module::parse(text)?;
    gpu.check_target(&module)?;
    let kernel = Kernel::new(&module, module.kernels().next().unwrap())?;
    gpu.launch(&kernel, launch, |index, to| {
        arguments.get(index).inspect(|bytes| to.copy_from_slice(&bytes[..to.len()]));
    })
}

#[track_caller]
fn assert_caught<T>(result: anyhow::Result<T>, words: &str) {
    let message = format!("{:#}", result.err().expect("a fault"));
    assert!(message.contains(words), "{message}");
}

fn download<T: bytemuck::Pod>(gpu: &mut Gpu, address: u64, count: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); count];
    gpu.download(address, bytemuck::cast_slice_mut(&mut values)).unwrap();
    values
}
