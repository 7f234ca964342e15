//! Triton's PTX must give the right numbers. Nobody here chose its fragment layouts, so they test our reading of them.

use std::path::Path;

use bytemuck::cast_slice;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use ptx_sim::{Gpu, LaunchConfig};

use crate::{ada_gpu, download, hopper_gpu, launch_config, run};

/// The PTX, and the launch that its first line asks for, such as `// 8192 bytes of shared memory, 128 threads`.
pub fn load_kernel(name: &str, grid: [u32; 3]) -> (String, LaunchConfig) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/triton/{name}.ptx"));
    let ptx = std::fs::read_to_string(path).unwrap();
    let number = |word: usize| ptx.split(' ').nth(word).unwrap().parse::<usize>().unwrap();
    let shared_bytes = number(1);
    let threads = number(6) as u32;
    let config = LaunchConfig { shared_bytes, max_shared_bytes: Some(shared_bytes), ..launch_config(grid, threads) };
    (ptx, config)
}

fn launch(gpu: &mut Gpu, name: &str, grid: [u32; 3], arguments: &[u64]) {
    let (ptx, config) = load_kernel(name, grid);
    run(gpu, &ptx, config, arguments).unwrap();
}

/// The bytes of `value` in one of Triton's types, and the value that they round to.
fn encode(dtype: &str, value: f32) -> (Vec<u8>, f32) {
    match dtype {
        "fp16" => (f16::from_f32(value).to_le_bytes().to_vec(), f16::from_f32(value).to_f32()),
        "bf16" => (bf16::from_f32(value).to_le_bytes().to_vec(), bf16::from_f32(value).to_f32()),
        "fp8e4nv" => (vec![F8E4M3::from_f32(value).to_bits()], F8E4M3::from_f32(value).to_f32()),
        "fp8e5" => (vec![F8E5M2::from_f32(value).to_bits()], F8E5M2::from_f32(value).to_f32()),
        _ => (value.to_le_bytes().to_vec(), value),
    }
}

/// Uploads `count` values between -1 and 1, and returns their address and the values after rounding.
pub fn random(gpu: &mut Gpu, dtype: &str, count: usize, seed: u64) -> (u64, Vec<f32>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    upload(gpu, dtype, (0..count).map(|_| 2.0 * rng.f32() - 1.0))
}

/// Like [`random`], but in steps of a quarter. FP8 tensor cores sum their products exactly, up to a total of 512.
pub fn random_quarters(gpu: &mut Gpu, dtype: &str, count: usize, seed: u64) -> (u64, Vec<f32>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    upload(gpu, dtype, (0..count).map(|_| f32::from(rng.i8(-4..=4)) / 4.0))
}

fn upload(gpu: &mut Gpu, dtype: &str, values: impl Iterator<Item = f32>) -> (u64, Vec<f32>) {
    let (bytes, values): (Vec<_>, _) = values.map(|value| encode(dtype, value)).unzip();
    (gpu.upload(&bytes.concat()).unwrap(), values)
}

fn softmax(scores: &[f32]) -> Vec<f32> {
    let total: f32 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / total).collect()
}

#[test]
fn gemms_in_16_and_8_bits() {
    let m = 80;
    let n = 112;
    let k = 272;
    for (prefix, a_type, b_type, is_b_n_major) in [
        ("hopper_", "fp16", "fp16", true),
        ("", "fp16", "fp16", false),
        ("", "bf16", "bf16", true),
        ("", "fp8e4nv", "fp8e4nv", false),
        ("", "fp8e5", "fp8e4nv", true),
        ("", "fp8e4nv", "fp8e5", false),
    ] {
        let gpu = &mut hopper_gpu();
        let (a_address, a) = random(gpu, a_type, m * k, 1);
        let (b_address, b) = random(gpu, b_type, n * k, 2);
        let c_address = gpu.allocate(4 * m * n);
        let arguments = [a_address, b_address, c_address, m as u64, n as u64, k as u64];
        launch(gpu, &format!("{prefix}gemm_{a_type}_{b_type}"), [2, 2, 1], &arguments);

        for (index, found) in download::<f32>(gpu, c_address, m * n).into_iter().enumerate() {
            let row = index / n;
            let column = index % n;
            let b_element = |k_index| b[if is_b_n_major { k_index * n + column } else { column * k + k_index }];
            let expected: f32 = (0..k).map(|k_index| a[row * k + k_index] * b_element(k_index)).sum();
            assert!((found - expected).abs() < 1e-4, "{a_type} x {b_type} at {row}, {column}: {found} for {expected}");
        }
    }
}

#[test]
fn stmatrix_transposes_a_product() {
    const SIZE: usize = 64;
    let gpu = &mut hopper_gpu();
    // These products and their sums are exact in f16.
    let (a_address, a) = random_quarters(gpu, "fp16", SIZE * SIZE, 1);
    let (b_address, b) = random_quarters(gpu, "fp16", SIZE * SIZE, 2);
    let c_address = gpu.allocate(2 * SIZE * SIZE);
    launch(gpu, "transposed_product", [1, 1, 1], &[a_address, b_address, c_address]);

    for (index, found) in download::<u16>(gpu, c_address, SIZE * SIZE).into_iter().enumerate() {
        let row = index % SIZE;
        let column = index / SIZE;
        let expected: f32 = (0..SIZE).map(|k| a[row * SIZE + k] * b[k * SIZE + column]).sum();
        assert_eq!(f16::from_bits(found).to_f32(), expected, "at {row}, {column}");
    }
}

#[test]
fn softmax_over_ragged_rows() {
    let gpu = &mut ada_gpu();
    let n = 784;
    let (x, scores) = random(gpu, "fp32", 3 * n, 0);
    let y = gpu.allocate(12 * n);
    launch(gpu, "softmax", [3, 1, 1], &[x, y, n as u64]);
    for (found, expected) in download::<f32>(gpu, y, 3 * n).into_iter().zip(scores.chunks(n).flat_map(softmax)) {
        assert!((found / expected - 1.0).abs() < 1e-5, "{found} for {expected}");
    }
}

#[test]
fn causal_attention() {
    check_attention("attention");
    check_attention("hopper_attention");
}

fn check_attention(name: &str) {
    let gpu = &mut hopper_gpu();
    let (q, queries) = random(gpu, "fp16", 128 * 32, 0);
    let (k, keys) = random(gpu, "fp16", 128 * 32, 1);
    let (v, values) = random(gpu, "fp16", 128 * 32, 2);
    let out = gpu.allocate(2 * 128 * 32);
    launch(gpu, name, [2, 1, 1], &[q, k, v, out]);
    for (row, found) in download::<u16>(gpu, out, 128 * 32).chunks(32).enumerate() {
        let scores: Vec<f32> = keys
            .chunks(32)
            .take(row + 1)
            .map(|key| key.iter().zip(&queries[row * 32..]).map(|(a, b)| a * b).sum())
            .collect();
        for (channel, &found) in found.iter().enumerate() {
            let expected: f32 =
                softmax(&scores).iter().zip(values.chunks(32)).map(|(weight, value)| weight * value[channel]).sum();
            assert!((f16::from_bits(found).to_f32() - expected).abs() < 2e-3, "row {row}, channel {channel}");
        }
    }
}

#[test]
fn fp8_conversions_of_every_finite_f16() {
    let inputs: Vec<_> =
        (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).filter(|value| value.is_finite()).collect();
    for dtype in ["fp8e4nv", "fp8e5"] {
        let gpu = &mut ada_gpu();
        let count = inputs.len();
        let x = gpu.upload(cast_slice(&inputs)).unwrap();
        let codes = gpu.allocate(count);
        let y = gpu.allocate(4 * count);
        launch(gpu, &format!("narrow_{dtype}"), [count as u32 / 512, 1, 1], &[x, codes]);
        launch(gpu, &format!("widen_{dtype}"), [count as u32 / 512, 1, 1], &[codes, y]);
        let (bytes, values): (Vec<_>, Vec<_>) = inputs.iter().map(|&value| encode(dtype, value)).unzip();
        assert!(download::<u8>(gpu, codes, count) == bytes.concat(), "narrowing to {dtype}");
        assert!(download::<f32>(gpu, y, count) == values, "widening from {dtype}");
    }
}

#[test]
fn arithmetic_on_halves_rounds_once() {
    for dtype in ["fp16", "bf16"] {
        let gpu = &mut hopper_gpu();
        let (a_address, a) = random(gpu, dtype, 256, 1);
        let (b_address, b) = random(gpu, dtype, 256, 2);
        let results = gpu.allocate(2 * 3 * 256);
        launch(gpu, &format!("halves_{dtype}"), [1, 1, 1], &[a_address, b_address, results]);

        let operations: [fn(f32, f32) -> f32; 3] = [|a, b| a + b, |a, b| a * b, f32::max];
        let exact = operations.iter().flat_map(|operation| a.iter().zip(&b).map(|(&a, &b)| operation(a, b)));
        let expected: Vec<u8> = exact.flat_map(|value| encode(dtype, value).0).collect();
        assert_eq!(download::<u8>(gpu, results, expected.len()), expected, "{dtype}");
    }
}
