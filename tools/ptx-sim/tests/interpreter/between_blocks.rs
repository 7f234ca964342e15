//! Triton's kernels whose blocks work together, in a cluster or through a flag, as they are and with one mistake each.

use bytemuck::cast_slice;
use ptx_sim::{Gpu, GpuSpec, TensorMap};

use crate::calibration::load_kernel;
use crate::{assert_caught, download, hopper_gpu, run, run_with_bytes};

/// Replaces the `index`th occurrence of `old`.
struct Edit {
    old: &'static str,
    index: usize,
    new: &'static str,
}

fn edited(mut ptx: String, edits: &[Edit]) -> String {
    for edit in edits {
        let (start, _) = ptx.match_indices(edit.old).nth(edit.index).expect(edit.old);
        ptx.replace_range(start..start + edit.old.len(), edit.new);
    }
    ptx
}

/// A tensor map of a square with rows of 128 bytes, and the sizes and strides that follow it unused.
fn square_map(address: u64, element_size: u64) -> anyhow::Result<Vec<Vec<u8>>> {
    let sizes = vec![128 / element_size; 2];
    let map = TensorMap { address, element_size, box_sizes: sizes.clone(), sizes, strides: vec![128], swizzle: 128 };
    Ok([vec![map.encode()?.to_vec()], vec![vec![0; 8]; 4]].concat())
}

/// What two blocks make of the numbers from 0 to 4095.
fn copy_by_multicast(blocks: u32, edits: &[Edit]) -> anyhow::Result<Vec<u16>> {
    let gpu = &mut hopper_gpu();
    let source = gpu.upload(cast_slice(&(0..4096u16).collect::<Vec<_>>()))?;
    let target = gpu.allocate(2 * 4096);
    let (ptx, config) = load_kernel("multicast", [blocks, 1, 1]);
    let arguments = [square_map(source, 2)?, vec![target.to_le_bytes().to_vec()]].concat();
    run_with_bytes(gpu, &edited(ptx, edits), config, &arguments)?;
    Ok(download(gpu, target, 4096))
}

#[test]
fn a_multicast_reaches_both_blocks_and_they_read_each_others_memory() {
    assert_eq!(copy_by_multicast(4, &[]).unwrap(), (0..4096).collect::<Vec<_>>());
}

#[test]
fn mistakes_in_a_cluster() {
    let with_edit = |old, index, new| copy_by_multicast(2, &[Edit { old, index, new }]);
    let without_barrier =
        |index| with_edit("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;", index, "");
    assert_caught(copy_by_multicast(3, &[]), "no whole clusters of 2");
    assert_caught(with_edit("fence.mbarrier_init.release.cluster", 0, ""), "no barrier since it was initialised");
    assert_caught(with_edit("mov.b16 %rs1, 3;", 0, "mov.b16 %rs1, 1;"), "deadlock");
    assert_caught(with_edit("mov.b16 %rs1, 3;", 0, "mov.b16 %rs1, 7;"), "does not fit 2 blocks");
    assert_caught(with_edit("ld.shared::cluster", 0, "ld.shared::cta"), "not in its block's shared memory");
    assert_caught(with_edit("barrier.cluster.wait.aligned;", 0, ""), "mbarrier");
    assert_caught(without_barrier(1), "shared byte");
    assert_caught(without_barrier(2), "may exit while another still uses its shared memory");
}

#[test]
fn tma_adds_to_global_memory() {
    let gpu = &mut hopper_gpu();
    let target = gpu.upload(cast_slice(&[0.5f32; 1024])).unwrap();
    let (ptx, config) = load_kernel("tma_sum", [3, 1, 1]);
    run_with_bytes(gpu, &ptx, config, &square_map(target, 4).unwrap()).unwrap();
    let expected: Vec<_> = (0..1024).map(|index| 0.5 + 3.0 * index as f32).collect();
    assert_eq!(download::<f32>(gpu, target, 1024), expected);
}

/// The first value after seven blocks have taken their turns.
fn take_turns(multiprocessors: u32, edits: &[Edit]) -> anyhow::Result<u32> {
    let gpu = &mut Gpu::new(GpuSpec { multiprocessors, ..GpuSpec::for_architecture("sm_90")? }, 0);
    let turn = gpu.upload(&[0; 4])?;
    let values = gpu.upload(&[0; 4 * 128])?;
    let (ptx, config) = load_kernel("in_turn", [7, 1, 1]);
    run(gpu, &edited(ptx, edits), config, &[turn, values])?;
    Ok(download(gpu, values, 1)[0])
}

#[test]
fn blocks_that_wait_for_each_other_are_interleaved() {
    assert_eq!(take_turns(7, &[]).unwrap(), (0..7).fold(0, |value, block| 2 * value + block));
}

#[test]
fn a_wait_for_a_block_that_cannot_start_is_a_deadlock() {
    assert_caught(take_turns(6, &[]), "a block waits for another at line 29; it would hang");
}

#[test]
fn races_between_blocks() {
    const RACE: &str = "with no release and acquire since block";
    let with_edit = |old, new| take_turns(7, &[Edit { old, index: 0, new }]);
    assert_caught(with_edit("@%p2 bra $L__BB0_1;", ""), RACE);
    assert_caught(with_edit("gpu.release", "gpu.relaxed"), RACE);
    // One thread then releases what other warps may not have written yet.
    assert_caught(with_edit("bar.sync 0;\nbar.sync 0;", ""), RACE);
}
