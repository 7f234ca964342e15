//! Loss scaling, FP8 health and checkpoints on a GPU.

use ottava::checkpoint::UserState;

use super::{ONE_GPU, assert_like_cpu, on_gpu};
use crate::checkpoints::TrainingRun;
use crate::common::*;

#[test]
fn loss_scaling_and_health_match_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        assert_like_cpu(gpu, 1e-6, "loss scaling", crate::loss_scaling::scales_and_weights);
        assert_eq!(crate::health::health_of_planted_values(gpu)?, crate::health::health_of_planted_values(&cpu())?);
        Ok(())
    });
}

#[test]
fn a_run_on_two_gpus_resumes_bit_for_bit() {
    on_gpu(ONE_GPU, |gpu| {
        let folder = tempfile::tempdir().unwrap();
        let both = |mesh: &Mesh| {
            let [mut first, mut second] = [0, 1].map(|_| TrainingRun::new(mesh, DType::BF16));
            first.train(1);
            first.checkpoint().save(&folder, &UserState::default())?;
            second.checkpoint().load(&folder)?;
            assert_identical(&second.train(2), &first.train(2));
            Ok(())
        };
        Mesh::run(gpu, &[("data", 1), ("tensor", 2)], both).map(drop)
    });
}
