//! The CUDA kernels against the CPU's. Each test runs itself again on the PTX interpreter, as each kind of GPU.
//!
//! With `OTTAVA_TEST_GPU` set, they run on the machine's own GPU instead.

mod aligned;
mod argument_layouts;
mod attention_variants;
mod block_scaled;
mod cross_entropy;
mod cublaslt;
mod experts;
#[cfg(feature = "cudarc-0_19")]
mod foreign;
mod fp8_attention;
mod fused_qkv;
mod graphs;
mod graphs_on_ranks;
mod hopper;
mod hopper_attention;
mod invariance;
mod kernels;
mod launches;
mod layers;
mod layouts;
mod models;
mod nccl;
mod operations;
mod other_frameworks;
mod overlap;
mod packed_documents;
mod paged_cache;
mod per_call_attention;
mod pool;
mod portable;
mod ring_attention;
mod sums;
mod traffic;
mod training;

use std::process::Command;

use crate::common::*;

const EVERY_GPU: &[&str] = &["sm_80", "sm_89", "sm_90"];
/// For kernels that are the same on every GPU. This one has the least shared memory.
const ONE_GPU: &[&str] = &["sm_89"];

/// Runs `test` on the interpreter as each of `gpus`, or on the real GPU if `OTTAVA_TEST_GPU` is set.
fn on_gpu(gpus: &[&str], test: impl FnOnce(&Device) -> Result<()>) {
    if std::env::var_os("OTTAVA_TEST_GPU").is_some() {
        return test(&Device::cuda(0).unwrap()).unwrap();
    }
    for gpu in gpus {
        rerun_on_interpreter(gpu, &[("OTTAVA_TEST_GPU", "1"), ("OTTAVA_NO_POOL", "1")]);
    }
}

/// [`on_gpu`] for [`ONE_GPU`], with the memory pool on.
fn on_gpu_with_pool(test: impl FnOnce(&Device) -> Result<()>) {
    if std::env::var_os("OTTAVA_TEST_GPU").is_some() {
        return test(&Device::cuda(0).unwrap()).unwrap();
    }
    rerun_on_interpreter(ONE_GPU[0], &[("OTTAVA_TEST_GPU", "1")]);
}

/// The interpreter's log of `work`. In the process that does the work, there is none.
fn interpreter_log_of(
    gpu: &str,
    settings: &[(&str, &str)],
    work: impl FnOnce(&Device) -> Result<()>,
) -> Option<String> {
    if std::env::var_os("PTX_SIM_LOG").is_some() {
        work(&Device::cuda(0).unwrap()).unwrap();
        return None;
    }
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(std::thread::current().name().unwrap());
    std::fs::write(&path, "").unwrap();
    rerun_on_interpreter(
        gpu,
        &[&[("PTX_SIM_LOG", path.to_str().unwrap()), ("OTTAVA_NO_POOL", "1")], settings].concat(),
    );
    Some(std::fs::read_to_string(path).unwrap())
}

/// The lines of the log that launch a kernel whose name starts with `kernel`.
fn launches<'a>(log: &'a str, kernel: &str) -> Vec<&'a str> {
    log.lines().filter(|line| line.contains(&format!("\"kernel\":\"{kernel}"))).collect()
}

/// What the first GPU did, in order. Each of `kinds` is a pattern in a line of the log, and the name to give that line.
fn order_on_first_gpu<'a>(log: &str, kinds: &[(&str, &'a str)]) -> Vec<&'a str> {
    let lines = log.lines().filter(|line| line.contains("\"device\":0"));
    lines.filter_map(|line| Some(kinds.iter().find(|(pattern, _)| line.contains(pattern))?.1)).collect()
}

/// A counter in one line of the log.
fn log_counter(line: &str, name: &str) -> u64 {
    line.split_once(&format!("\"{name}\":")).unwrap().1.split([',', '}']).next().unwrap().parse().unwrap()
}

/// Runs the calling test in a process whose driver is the interpreter.
fn rerun_on_interpreter(gpu: &str, settings: &[(&str, &str)]) {
    rerun_on_gpus(gpu, 2, settings);
}

/// [`rerun_on_interpreter`] with this many GPUs.
fn rerun_on_gpus(gpu: &str, count: usize, settings: &[(&str, &str)]) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).envs(settings.iter().copied());
    let output = ptx_sim::stand_in(&mut command, gpu, count).unwrap().output().unwrap();
    let passed = output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(passed, "on {gpu}: {}", String::from_utf8_lossy(&output.stderr));
}

fn code_and_scale_bytes(cast: &ottava::ScaledCodes) -> [Vec<u8>; 2] {
    [cast.codes(), cast.scales()].map(|tensor| tensor.to_bytes().unwrap())
}

/// What the tensor cores may add to a bound, for sums of up to `k` products.
fn tensor_core_allowance(gpu: &Device, recipe: impl Into<Option<Recipe>>, k: usize) -> f64 {
    recipe.into().map_or(0.0, |recipe| ottava::fp8::sum_error(gpu, recipe, k))
}

/// Asserts that `work` gives the same tensors on the GPU as on the CPU, within the relative `tolerance`.
#[track_caller]
fn assert_like_cpu(
    gpu: &Device,
    tolerance: impl Into<Tolerance>,
    case: impl std::fmt::Debug,
    work: impl Fn(&Device) -> Result<Vec<Tensor>>,
) {
    assert_all_close(&work(gpu).unwrap(), &work(&reference_cpu()).unwrap(), tolerance, case);
}

/// The fastest CPU that computes in f32. With bf16 dot products, its attention would round as much as the GPU's.
fn reference_cpu() -> Device {
    every_cpu().filter(|cpu| cpu.instruction_set() != Some(ottava::InstructionSet::Avx512Bf16)).last().unwrap()
}
