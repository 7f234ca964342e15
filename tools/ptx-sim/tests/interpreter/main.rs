//! Tests the interpreter on another compiler's kernels, and on planted bugs.

mod between_blocks;
mod blackwell;
mod calibration;
mod dot_product;
mod hopper;
mod planted_bugs;
mod streams;
mod tensor_cores;

use ptx_sim::{Counters, Gpu, GpuSpec, Kernel, LaunchConfig, Module};

fn ada_gpu() -> Gpu {
    Gpu::new(GpuSpec::for_architecture("sm_89").unwrap(), 0)
}

fn hopper_gpu() -> Gpu {
    Gpu::new(GpuSpec::for_architecture("sm_90").unwrap(), 0)
}

/// One-dimensional blocks without dynamic shared memory.
fn launch_config(grid: [u32; 3], threads: u32) -> LaunchConfig {
    LaunchConfig { grid, block: [threads, 1, 1], shared_bytes: 0, max_shared_bytes: None }
}

/// Runs the one kernel of `ptx`. Parameters past `arguments` are zero.
fn run(gpu: &mut Gpu, ptx: &str, config: LaunchConfig, arguments: &[u64]) -> anyhow::Result<Counters> {
    let arguments: Vec<_> = arguments.iter().map(|word| word.to_le_bytes().to_vec()).collect();
    run_with_bytes(gpu, ptx, config, &arguments)
}

/// Like [`run`], for arguments of any size.
fn run_with_bytes(gpu: &mut Gpu, ptx: &str, config: LaunchConfig, arguments: &[Vec<u8>]) -> anyhow::Result<Counters> {
    let module = Module::parse(ptx)?;
    gpu.check_target(&module)?;
    let kernel = Kernel::new(&module, module.kernels().next().unwrap())?;
    gpu.launch(&kernel, config, |index, parameter| {
        if let Some(argument) = arguments.get(index) {
            parameter.copy_from_slice(&argument[..parameter.len()]);
        }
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
