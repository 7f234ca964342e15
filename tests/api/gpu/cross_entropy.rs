//! Label smoothing, the z-loss and the head in chunks on a GPU.

use ottava::modules::LinearCrossEntropy;

use super::{ONE_GPU, assert_like_cpu, on_gpu};
use crate::common::*;
use crate::cross_entropy::CASES;
use crate::linear_cross_entropy::{Head, gradients_in_16_bits};

#[test]
fn smoothing_and_z_loss_match_the_cpu_whole_and_sharded() {
    on_gpu(ONE_GPU, |gpu| {
        for case in CASES {
            for (dtype, tolerance) in [(DType::F32, 2e-6), (DType::BF16, 4e-3)] {
                assert_like_cpu(gpu, tolerance, case, |device| case.run(device, &Group::default(), dtype));
            }
            assert_like_cpu(gpu, 2e-6, case, |device| {
                let run = |mesh: &Mesh| case.run(mesh.device(), &mesh.group("tensor")?, DType::F32);
                Ok(Mesh::run(device, &[("tensor", 2)], run)?.concat())
            });
        }
        Ok(())
    });
}

#[test]
fn a_head_in_chunks_matches_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        for head in [Head::Column, Head::Compressed, Head::Adapted] {
            assert_like_cpu(gpu, 2e-6, head, |device| {
                let run = |mesh: &Mesh| head.chunked(mesh.device(), &Parallel::sequence(mesh.group("tensor")?), 300);
                Ok(Mesh::run(device, &[("tensor", 2)], run)?.concat())
            });
        }
        for tokens in [0, 9] {
            assert_like_cpu(gpu, 4e-3, tokens, |device| gradients_in_16_bits(device, DType::BF16, tokens, 60));
        }
        Ok(())
    });
}

#[test]
fn a_head_holds_the_logits_of_one_chunk_and_no_gradient_beside_them() {
    const CHUNK_BYTES: usize = 32 * 4 * 2048;
    on_gpu(ONE_GPU, |gpu| {
        let head = Linear::builder(2, 2048).bias(false).build(Scope::new(gpu, 0))?;
        let criterion = LinearCrossEntropy::new(CrossEntropy::new()).chunk_bytes(CHUNK_BYTES);
        let input = random(gpu, &[96, 2], 0);
        Autocast::new(gpu, None)?
            .step(&head, |cx| criterion.forward_backward(cx, &head, &input, &[5; 96], &full(gpu, &[], 1.0)))?;
        assert!(gpu.memory().peak < CHUNK_BYTES * 5 / 4, "{:?}", gpu.memory());
        Ok(())
    });
}
