//! Block-scaled `mma.sync`, on Triton's kernels. Triton chose which lanes and bytes hold the codes and the scales.

use float8::{F8E4M3, F8E5M2};
use ptx_sim::{Gpu, GpuSpec};

use crate::calibration::load_kernel;
use crate::{assert_caught, download, run};

/// The kernels' m and n.
const LINES: usize = 32;
const K: usize = 128;

/// A byte at random, and the values that it stands for.
struct Drawn {
    byte: u8,
    values: Vec<f32>,
}

type Draw = fn(&mut fastrand::Rng) -> Drawn;

fn e2m1_pair(rng: &mut fastrand::Rng) -> Drawn {
    let value = |code: u8| {
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)] * [1.0, -1.0][usize::from(code >> 3)]
    };
    let byte = rng.u8(..);
    Drawn { byte, values: vec![value(byte & 0xf), value(byte >> 4)] }
}

fn e4m3(rng: &mut fastrand::Rng) -> Drawn {
    let value = f32::from(rng.i8(-15..=15)) / 4.0;
    Drawn { byte: F8E4M3::from_f32(value).to_bits(), values: vec![value] }
}

fn e5m2(rng: &mut fastrand::Rng) -> Drawn {
    let value = f32::from(rng.i8(-7..=7)) / 4.0;
    Drawn { byte: F8E5M2::from_f32(value).to_bits(), values: vec![value] }
}

fn e8m0_scale(rng: &mut fastrand::Rng) -> Drawn {
    let byte = rng.u8(125..=129);
    Drawn { byte, values: vec![2f32.powi(i32::from(byte) - 127)] }
}

fn e4m3_scale(rng: &mut fastrand::Rng) -> Drawn {
    let value = f32::from(rng.u8(1..=15)) / 8.0;
    Drawn { byte: F8E4M3::from_f32(value).to_bits(), values: vec![value] }
}

struct Uploaded {
    address: u64,
    values: Vec<f32>,
}

fn upload(gpu: &mut Gpu, rng: &mut fastrand::Rng, draw: Draw, count: usize) -> Uploaded {
    let mut bytes = Vec::new();
    let mut values = Vec::new();
    while values.len() < count {
        let drawn = draw(rng);
        bytes.push(drawn.byte);
        values.extend(drawn.values);
    }
    Uploaded { address: gpu.upload(&bytes).unwrap(), values }
}

fn blackwell_gpu() -> Gpu {
    Gpu::new(GpuSpec::for_architecture("sm_120").unwrap(), 0)
}

/// The values have so few bits that every sum is exact.
fn check_gemm(name: &str, draw_a: Draw, draw_b: Draw, draw_scale: Draw, block: usize) {
    let gpu = &mut blackwell_gpu();
    let rng = &mut fastrand::Rng::with_seed(1);
    let [a, b] = [draw_a, draw_b].map(|draw| upload(gpu, rng, draw, LINES * K));
    let [a_scales, b_scales] = [draw_scale; 2].map(|draw| upload(gpu, rng, draw, LINES * K / block));
    let c = gpu.allocate(4 * LINES * LINES);
    let (ptx, config) = load_kernel(&format!("scaled_gemm_{name}"), [1; 3]);
    assert!(ptx.contains(".block_scale."));
    run(gpu, &ptx, config, &[a.address, a_scales.address, b.address, b_scales.address, c]).unwrap();

    for (index, found) in download::<f32>(gpu, c, LINES * LINES).into_iter().enumerate() {
        let row = index / LINES;
        let column = index % LINES;
        let a_value = |k| a.values[row * K + k] * a_scales.values[(row * K + k) / block];
        let b_value = |k| b.values[column * K + k] * b_scales.values[(column * K + k) / block];
        assert_eq!(found, (0..K).map(|k| a_value(k) * b_value(k)).sum(), "{name} at {row}, {column}");
    }
}

#[test]
fn gemms_with_block_scales() {
    check_gemm("mxfp8", e4m3, e5m2, e8m0_scale, 32);
    check_gemm("mxfp4", e2m1_pair, e2m1_pair, e8m0_scale, 32);
    check_gemm("nvfp4", e2m1_pair, e2m1_pair, e4m3_scale, 16);
}

#[test]
fn block_scales_need_sm_120a_and_a_known_selector() {
    let (ptx, config) = load_kernel("scaled_gemm_nvfp4", [1; 3]);
    assert_caught(run(&mut blackwell_gpu(), &ptx.replace("sm_120a", "sm_120"), config, &[]), "needs sm_120a");
    assert_caught(run(&mut blackwell_gpu(), &ptx.replace("{ 0, 0 }", "{ 0, 1 }"), config, &[]), "selector");
}
