//! Triton's GEMMs on TMA, mbarriers, wgmma and stmatrix, as they are and with one mistake each.

use half::f16;
use ptx_sim::TensorMap;

use crate::calibration::{load, quarters, random};
use crate::{assert_caught, download, hopper, run_with};

const SPECIALISED: (&str, &str, usize) = ("fp16", "fp16", 64);
const SWIZZLED_32: (&str, &str, usize) = ("fp16", "fp16", 16);

/// The largest error of a product of two by two tiles, with more steps than stages.
fn error_of(kernel @ (of_a, of_b, depth): (&str, &str, usize), edit: impl Fn(String) -> String) -> anyhow::Result<f32> {
    let gpu = &mut hopper();
    let by_depth = of_a == "bf16";
    let k = 4 * depth + 16;
    let [m, n] = if kernel == SPECIALISED { [256, 256] } else { [200, 136] };
    let draw = if of_a.starts_with("fp8") { quarters } else { random };
    let (a, left) = draw(gpu, of_a, m * k, 1);
    let (b, right) = draw(gpu, of_b, n * k, 2);
    let c = gpu.allocate(2 * m * n);
    let (text, launch) = load(&format!("tma_gemm_{of_a}_{of_b}_{depth}"), [2, 2, 1]);
    let mut maps = text.lines().filter_map(|line| line.strip_prefix("// tensor map: "));
    let mut arguments = Vec::new();
    let operand = |lines: usize| if by_depth { [lines, k] } else { [k, lines] };
    for (address, sizes) in [(a, operand(m)), (b, operand(n)), (c, [n, m])] {
        let Some(map) = maps.next() else {
            arguments.push(address.to_le_bytes().to_vec());
            continue;
        };
        let [rows, columns, element_size, swizzle] =
            [0, 2, 4, 7].map(|word| map.split(' ').nth(word).unwrap().parse::<u64>().unwrap());
        // Each of its two consumers gets half of the left tile.
        let rows = if kernel == SPECIALISED && address == a { rows / 2 } else { rows };
        let sizes = sizes.map(|size| size as u64).to_vec();
        let box_sizes = vec![columns, rows];
        let map = TensorMap {
            address,
            element_size,
            strides: vec![sizes[0] * element_size],
            sizes,
            box_sizes,
            swizzle: 16 << swizzle,
        };
        // The sizes and strides that follow each map go unused.
        arguments.extend([map.encode()?.to_vec(), vec![0; 8], vec![0; 8], vec![0; 8], vec![0; 8]]);
    }
    arguments.push(k.to_le_bytes().to_vec());
    run_with(gpu, &edit(text), launch, &arguments)?;
    let error = |(index, found): (usize, u16)| {
        let element =
            |all: &[f32], line: usize, at: usize| all[if by_depth { at * all.len() / k + line } else { line * k + at }];
        let expected: f32 = (0..k).map(|at| element(&left, index / n, at) * element(&right, index % n, at)).sum();
        (f16::from_bits(found).to_f32() - expected).abs() / expected.abs().max(1.0)
    };
    Ok(download(gpu, c, m * n).into_iter().enumerate().map(error).max_by(f32::total_cmp).unwrap())
}

fn edited(kernel: (&str, &str, usize), old: &str, new: &str) -> anyhow::Result<f32> {
    error_of(kernel, |text| {
        assert!(text.contains(old), "{old}");
        text.replace(old, new)
    })
}

#[test]
fn every_swizzle_type_and_layout_gives_the_right_numbers() {
    for kernel in [SWIZZLED_32, SPECIALISED, ("bf16", "bf16", 64), ("fp8e4nv", "fp8e5", 128), ("fp8e5", "fp8e4nv", 64)]
    {
        assert!(error_of(kernel, |text| text).unwrap() < 5e-4, "{kernel:?}");
    }
}

#[test]
fn missing_fences() {
    assert_caught(edited(SWIZZLED_32, "fence.proxy.async.shared::cta;", ""), "missing fence: no fence.proxy.async");
    assert_caught(edited(SWIZZLED_32, "wgmma.fence.sync.aligned;", ""), "missing fence: no wgmma.fence");
}

#[test]
fn missing_waits() {
    let skipped = "mov.pred complete, -1; // ";
    assert_caught(edited(SWIZZLED_32, "mbarrier.try_wait", skipped), "before its asynchronous copy was waited for");
    assert_caught(edited(SWIZZLED_32, "wgmma.wait_group.sync.aligned 0;", ""), "before its wgmma was waited for");
    assert_caught(edited(SWIZZLED_32, "wgmma.wait_group.sync.aligned 1;", ""), "that reads it was waited for");
    assert_caught(edited(SWIZZLED_32, "cp.async.bulk.wait_group.read 0;", ""), "the block ends before");
    // One warp then frees a stage that the other three may still be reading.
    assert_caught(edited(SPECIALISED, "bar.sync 2, 128;\n@%p10", "@%p10"), "shared byte");
}

#[test]
fn deadlocks() {
    assert_caught(edited(SWIZZLED_32, ", 8192;", ", 8208;"), "deadlock");
    assert_caught(edited(SPECIALISED, "[%r16], 128;", "[%r16], 64;"), "it would hang");
    assert_caught(edited(SPECIALISED, "aligned.u32 40;", "aligned.u32 48;"), "deadlock");
}
