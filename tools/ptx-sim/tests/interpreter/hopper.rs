//! Triton's GEMMs on TMA, mbarriers, wgmma and stmatrix, as they are and with one mistake each.

use half::f16;
use ptx_sim::TensorMap;

use crate::calibration::{load_kernel, random, random_quarters};
use crate::{assert_caught, download, hopper_gpu, run_with_bytes};

/// One of the `tma_gemm_*.ptx` files.
#[derive(Clone, Copy, Debug, PartialEq)]
struct TmaGemm {
    a_type: &'static str,
    b_type: &'static str,
    block_k: usize,
}

const WARP_SPECIALISED: TmaGemm = TmaGemm { a_type: "fp16", b_type: "fp16", block_k: 64 };
const SWIZZLED_32: TmaGemm = TmaGemm { a_type: "fp16", b_type: "fp16", block_k: 16 };
const MN_MAJOR: TmaGemm = TmaGemm { a_type: "bf16", b_type: "bf16", block_k: 64 };

/// The map of a dense matrix with these `sizes`, from a line of the PTX such as `128 by 64 of 2 bytes, swizzle 3`.
fn tensor_map(description: &str, address: u64, sizes: [usize; 2]) -> TensorMap {
    let number = |word: usize| description.split(' ').nth(word).unwrap().parse::<u64>().unwrap();
    let element_size = number(4);
    TensorMap {
        address,
        element_size,
        sizes: sizes.map(|size| size as u64).to_vec(),
        strides: vec![sizes[0] as u64 * element_size],
        box_sizes: vec![number(2), number(0)],
        swizzle: 16 << number(7),
    }
}

/// The largest error of a GEMM of two by two tiles, with more steps along k than the pipeline has stages.
fn max_error(gemm: TmaGemm, edit: impl Fn(String) -> String) -> anyhow::Result<f32> {
    let TmaGemm { a_type, b_type, block_k } = gemm;
    let gpu = &mut hopper_gpu();
    let k = 4 * block_k + 16;
    let [m, n] = if gemm == WARP_SPECIALISED { [256, 256] } else { [200, 136] };
    let random_operand = if a_type.starts_with("fp8") { random_quarters } else { random };
    let (a_address, a) = random_operand(gpu, a_type, m * k, 1);
    let (b_address, b) = random_operand(gpu, b_type, n * k, 2);
    let c_address = gpu.allocate(2 * m * n);

    let (ptx, config) = load_kernel(&format!("tma_gemm_{a_type}_{b_type}_{block_k}"), [2, 2, 1]);
    let mut descriptions = ptx.lines().filter_map(|line| line.strip_prefix("// tensor map: "));
    let operand_sizes = |mn: usize| if gemm == MN_MAJOR { [mn, k] } else { [k, mn] };
    let mut arguments = Vec::new();
    for (address, sizes) in [(a_address, operand_sizes(m)), (b_address, operand_sizes(n)), (c_address, [n, m])] {
        let Some(description) = descriptions.next() else {
            arguments.push(address.to_le_bytes().to_vec());
            continue;
        };
        let mut map = tensor_map(description, address, sizes);
        // Each of its two consumer warpgroups gets half of A's tile.
        if gemm == WARP_SPECIALISED && address == a_address {
            map.box_sizes[1] /= 2;
        }
        // The sizes and strides that follow each map go unused.
        arguments.extend([map.encode()?.to_vec(), vec![0; 8], vec![0; 8], vec![0; 8], vec![0; 8]]);
    }
    arguments.push(k.to_le_bytes().to_vec());
    run_with_bytes(gpu, &edit(ptx), config, &arguments)?;

    let element = |operand: &[f32], mn_index: usize, k_index: usize| {
        operand[if gemm == MN_MAJOR { k_index * operand.len() / k + mn_index } else { mn_index * k + k_index }]
    };
    let error = |(index, found): (usize, u16)| {
        let expected: f32 =
            (0..k).map(|k_index| element(&a, index / n, k_index) * element(&b, index % n, k_index)).sum();
        (f16::from_bits(found).to_f32() - expected).abs() / expected.abs().max(1.0)
    };
    Ok(download(gpu, c_address, m * n).into_iter().enumerate().map(error).max_by(f32::total_cmp).unwrap())
}

fn edited(gemm: TmaGemm, old: &str, new: &str) -> anyhow::Result<f32> {
    max_error(gemm, |ptx| {
        assert!(ptx.contains(old), "{old}");
        ptx.replace(old, new)
    })
}

#[test]
fn every_swizzle_type_and_layout_gives_the_right_numbers() {
    let e4m3_by_e5m2 = TmaGemm { a_type: "fp8e4nv", b_type: "fp8e5", block_k: 128 };
    let e5m2_by_e4m3 = TmaGemm { a_type: "fp8e5", b_type: "fp8e4nv", block_k: 64 };
    for gemm in [SWIZZLED_32, WARP_SPECIALISED, MN_MAJOR, e4m3_by_e5m2, e5m2_by_e4m3] {
        assert!(max_error(gemm, |ptx| ptx).unwrap() < 5e-4, "{gemm:?}");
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
    assert_caught(edited(WARP_SPECIALISED, "bar.sync 2, 128;\n@%p10", "@%p10"), "shared byte");
}

#[test]
fn deadlocks() {
    assert_caught(edited(SWIZZLED_32, ", 8192;", ", 8208;"), "deadlock");
    assert_caught(edited(WARP_SPECIALISED, "[%r16], 128;", "[%r16], 64;"), "it would hang");
    assert_caught(edited(WARP_SPECIALISED, "aligned.u32 40;", "aligned.u32 48;"), "deadlock");
}
