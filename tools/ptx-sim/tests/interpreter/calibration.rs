//! Triton's PTX must give the right numbers. Nobody here chose its fragment layouts, so they test our reading of them.

use std::path::Path;

use bytemuck::cast_slice;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use ptx_sim::{Gpu, Launch};

use crate::{download, gpu, hopper, run, size};

/// The text, and the launch that its first line asks for.
pub fn load(name: &str, grid: [u32; 3]) -> (String, Launch) {
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/triton/{name}.ptx")))
        .unwrap();
    let [shared_bytes, threads] = [1, 6].map(|word| text.split(' ').nth(word).unwrap().parse::<usize>().unwrap());
    (text, Launch { allowed_shared_bytes: Some(shared_bytes), ..size(grid, threads as u32, shared_bytes) })
}

fn launch(gpu: &mut Gpu, name: &str, grid: [u32; 3], arguments: &[u64]) {
    let (text, launch) = load(name, grid);
    run(gpu, &text, launch, arguments).unwrap();
}

/// The bytes of `value` in one of Triton's types, and what they are worth.
fn encode(kind: &str, value: f32) -> (Vec<u8>, f32) {
    match kind {
        "fp16" => (f16::from_f32(value).to_le_bytes().to_vec(), f16::from_f32(value).to_f32()),
        "bf16" => (bf16::from_f32(value).to_le_bytes().to_vec(), bf16::from_f32(value).to_f32()),
        "fp8e4nv" => (vec![F8E4M3::from_f32(value).to_bits()], F8E4M3::from_f32(value).to_f32()),
        "fp8e5" => (vec![F8E5M2::from_f32(value).to_bits()], F8E5M2::from_f32(value).to_f32()),
        _ => (value.to_le_bytes().to_vec(), value),
    }
}

pub fn random(gpu: &mut Gpu, kind: &str, count: usize, seed: u64) -> (u64, Vec<f32>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    upload(gpu, kind, (0..count).map(|_| 2.0 * rng.f32() - 1.0))
}

/// Like [`random`], but in steps of a quarter. FP8 tensor cores sum their products exactly, up to a total of 512.
pub fn quarters(gpu: &mut Gpu, kind: &str, count: usize, seed: u64) -> (u64, Vec<f32>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    upload(gpu, kind, (0..count).map(|_| f32::from(rng.i8(-4..=4)) / 4.0))
}

fn upload(gpu: &mut Gpu, kind: &str, values: impl Iterator<Item = f32>) -> (u64, Vec<f32>) {
    let (bytes, values): (Vec<_>, _) = values.map(|value| encode(kind, value)).unzip();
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
    for (prefix, of_a, of_b, by_rows) in [
        ("hopper_", "fp16", "fp16", true),
        ("", "fp16", "fp16", false),
        ("", "bf16", "bf16", true),
        ("", "fp8e4nv", "fp8e4nv", false),
        ("", "fp8e5", "fp8e4nv", true),
        ("", "fp8e4nv", "fp8e5", false),
    ] {
        let gpu = &mut hopper();
        let (a, left) = random(gpu, of_a, m * k, 1);
        let (b, right) = random(gpu, of_b, n * k, 2);
        let c = gpu.allocate(4 * m * n);
        launch(gpu, &format!("{prefix}gemm_{of_a}_{of_b}"), [2, 2, 1], &[a, b, c, m as u64, n as u64, k as u64]);
        for (index, found) in download::<f32>(gpu, c, m * n).into_iter().enumerate() {
            let row = index / n;
            let column = index % n;
            let expected: f32 = (0..k)
                .map(|at| left[row * k + at] * right[if by_rows { at * n + column } else { column * k + at }])
                .sum();
            assert!((found - expected).abs() < 1e-4, "{of_a} x {of_b} at {row}, {column}: {found} for {expected}");
        }
    }
}

#[test]
fn softmax_over_ragged_rows() {
    let gpu = &mut gpu();
    let n = 784;
    let (x, scores) = random(gpu, "fp32", 3 * n, 0);
    let y = gpu.allocate(12 * n);
    launch(gpu, "softmax", [3, 1, 1], &[x, y, n as u64]);
    assert!(
        download::<f32>(gpu, y, 3 * n)
            .into_iter()
            .zip(scores.chunks(n).flat_map(softmax))
            .all(|(found, expected)| (found / expected - 1.0).abs() < 1e-5)
    );
}

#[test]
fn causal_attention() {
    ["attention", "hopper_attention"].into_iter().for_each(check_attention);
}

fn check_attention(name: &str) {
    let gpu = &mut hopper();
    let [(q, queries), (k, keys), (v, values)] = [0, 1, 2].map(|seed| random(gpu, "fp16", 128 * 32, seed));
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
    for kind in ["fp8e4nv", "fp8e5"] {
        let gpu = &mut gpu();
        let count = inputs.len();
        let x = gpu.upload(cast_slice(&inputs)).unwrap();
        let codes = gpu.allocate(count);
        let y = gpu.allocate(4 * count);
        launch(gpu, &format!("narrow_{kind}"), [count as u32 / 512, 1, 1], &[x, codes]);
        launch(gpu, &format!("widen_{kind}"), [count as u32 / 512, 1, 1], &[codes, y]);
        let (bytes, values): (Vec<_>, Vec<_>) = inputs.iter().map(|&value| encode(kind, value)).unzip();
        assert!(
            download::<u8>(gpu, codes, count) == bytes.concat() && download::<f32>(gpu, y, count) == values,
            "{kind}"
        );
    }
}
