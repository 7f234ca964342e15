//! Batch invariance on a GPU: the choice of kernels, attention's tiles, graphs and NCCL's sums.

use ottava::GemmKernel;
use ottava::comm::{Reduction, Transport};

use super::{ONE_GPU, on_gpu, rerun_on_gpus};
use crate::common::*;
use crate::invariance::{AttentionCase, Trial, assert_rows_are_invariant, invariant, random_architecture};
use crate::models::*;

const AMPERE_AND_HOPPER: &[&str] = &["sm_80", "sm_90"];

#[test]
fn models_give_the_same_bits_in_all_four_ways() {
    on_gpu(AMPERE_AND_HOPPER, |gpu| {
        let options = |dtype| ModelOptions::default().dtype(dtype);
        for (seed, options, recipe, experts) in [
            (0, options(DType::F32), None, None),
            (1, options(DType::BF16), Some(delayed()), None),
            (2, options(DType::BF16), None, Some(2)),
            (3, options(DType::F16).weights(Compression::int4()), None, None),
        ] {
            let rng = &mut Rng::with_seed(seed);
            let mut architecture = random_architecture(rng);
            architecture.layers = 1;
            architecture.hidden_size = 32;
            architecture.intermediate_size = Some(32);
            architecture.parallel_residual = false;
            architecture.experts = experts;
            architecture.experts_per_token = 2;
            let model = Model::new(architecture, gpu, &options)?;
            Trial::new(&model, recipe, &[2, 5], rng).assert_invariant(gpu, seed);
        }
        Ok(())
    });
}

#[test]
fn a_gemms_kernel_does_not_change_with_its_rows() {
    on_gpu(super::EVERY_GPU, |gpu| {
        // Without the option, a GEMM of one row takes the kernel for decoding.
        let linear = Linear::builder(160, 24).build(Scope::new(gpu, 0).with_dtype(DType::F16))?;
        let input = ops::cast(&random(gpu, &[131, 160], 0), DType::F16)?;
        for recipe in [None, Some(delayed()), Some(Recipe::mxfp8(Format::E4M3))] {
            let cx = invariant(gpu, recipe);
            assert_rows_are_invariant(&cx, &linear, &input, &[130..131, 60..67], &format!("{recipe:?}"));
        }
        Ok(())
    });
}

#[test]
fn attention_keeps_its_tiles_in_every_kernel() {
    on_gpu(AMPERE_AND_HOPPER, |gpu| {
        let portable = AttentionCase {
            dtype: DType::F32,
            heads: 1,
            key_dim: 8,
            value_dim: 12,
            window: Some(20),
            has_sinks: true,
            has_alibi: true,
            soft_cap: Some(1.5),
            chunks: vec![70, 1, 9],
        };
        portable.assert_invariant(gpu)?;
        // The last chunks see none of the first 384 keys, which the cache then leaves out.
        let chunks = vec![133, 1, 280, 1, 5];
        AttentionCase { dtype: DType::F16, key_dim: 64, value_dim: 64, soft_cap: None, chunks, ..portable }
            .assert_invariant(gpu)
    });
}

#[test]
fn a_graph_of_ordinary_decoding_is_not_replayed() {
    super::on_gpu_with_pool(|gpu| {
        let mut architecture = random_architecture(&mut Rng::with_seed(0));
        architecture.layers = 1;
        architecture.hidden_size = 24;
        architecture.intermediate_size = Some(32);
        architecture.experts = None;
        let model = Model::new(architecture, gpu, &ModelOptions::default())?;
        let cx = Context::inference(gpu, None)?;
        let mut cache = model.cache()?.with_graphs(true);
        cache.add(0)?;
        while cache.replays() == 0 {
            model.extend(&cx, &mut cache, &[(0, &[3])], Logits::Last)?;
        }
        let replays = cache.replays();
        model.extend(&cx.batch_invariant()?, &mut cache, &[(0, &[3])], Logits::Last)?;
        assert_eq!(cache.replays(), replays);
        Ok(())
    });
}

#[test]
fn pinned_cublaslt_is_refused() {
    on_gpu(ONE_GPU, |gpu| {
        let made_earlier = invariant(gpu, None);
        gpu.pin_gemm(Some(GemmKernel::CublasLt))?;
        let words = ["cublaslt", "pin another"];
        assert_refused(Context::inference(gpu, None)?.batch_invariant(), &words);
        assert_refused(Autocast::new(gpu, None)?.batch_invariant(), &words);
        assert_refused(linear(gpu, 8, 8).forward(&made_earlier, &random(gpu, &[2, 8], 0)), &words);
        Ok(())
    });
}

#[test]
fn sums_over_nccl_go_in_rank_order() -> Result<()> {
    const RANKS: usize = 3;
    if std::env::var_os("PTX_SIM_DEVICES").is_none() {
        rerun_on_gpus(ONE_GPU[0], RANKS, &[]);
        return Ok(());
    }
    // The larger tensor is summed in two shots.
    for rows in [3, 258] {
        let sums = |mesh: &Mesh| {
            assert!(mesh.device().card_name().is_none() || mesh.transport() == Some(Transport::Nccl));
            let group = invariant(mesh.device(), None).group(&mesh.group("all")?);
            let partial = random(mesh.device(), &[rows, 64], group.rank() as u64);
            Ok::<_, Error>([
                group.all_reduce(&partial, Reduction::Sum)?.wait()?,
                group.reduce_scatter(&partial, 0)?.wait()?,
            ])
        };
        let [over_nccl, between_threads] =
            [Device::cuda(0)?, cpu()].map(|device| Mesh::run(&device, &[("all", RANKS)], sums));
        assert_identical(&over_nccl?.concat(), &between_threads?.concat());
    }
    Ok(())
}
