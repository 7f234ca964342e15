//! Whole layers on one GPU and on several, against the CPU.

use super::{ONE_GPU, assert_like_cpu, on_gpu, tensor_core_allowance};
use crate::common::*;
use crate::random_layer::RandomLayer;

#[test]
fn random_layers_with_dropout_on_two_gpus_match_one_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        for seed in 400..412 {
            let case = RandomLayer::new(seed, 2, 20);
            let expected = case.two_steps(&cpu(), &Parallel::default(), None)?;
            for results in Mesh::run(gpu, &[("tensor", 2)], |mesh| {
                case.two_steps(mesh.device(), &Parallel::sequence(mesh.group("tensor")?), None)
            })? {
                assert_all_close(&results, &expected, 2e-5, &case);
            }
        }
        Ok(())
    });
}

#[test]
fn gathered_tiles_match_the_cpu_on_uneven_or_empty_shards() {
    on_gpu(ONE_GPU, |gpu| {
        for (recipe, length) in [(Recipe::block(Format::E4M3), 75), (Recipe::mxfp8(Format::Hybrid), 75), (delayed(), 1)]
        {
            assert_like_cpu(gpu, 2e-6 + tensor_core_allowance(gpu, recipe, 2 * 75), recipe, |device| {
                let run = |mesh: &Mesh| {
                    let device = mesh.device();
                    let parallel = Parallel::sequence(mesh.group("tensor")?);
                    let linear =
                        Linear::builder(40, 48).column_parallel(parallel.clone()).build(Scope::new(device, 0))?;
                    let input = ops::scatter_sequence(
                        &Context::inference(device, None)?,
                        &parallel,
                        &random(device, &[length, 2, 40], 0),
                    )?;
                    let results = train_step(
                        &Autocast::new(device, recipe)?,
                        &linear,
                        &input,
                        &random(device, &[length, 2, 24], 1),
                    );
                    Ok::<_, Error>([results.to_vec(), gradients(&linear)].concat())
                };
                Ok(Mesh::run(device, &[("tensor", 2)], run)?.concat())
            });
        }
        Ok(())
    });
}

#[test]
fn the_scales_of_many_linears_are_updated_as_on_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        let [found, expected] = [gpu.clone(), cpu()].map(|device| {
            let linears: Vec<_> = (0..60).map(|_| linear(&device, 2, 2)).collect();
            let autocast =
                Autocast::new(&device, Recipe::from(DelayedScaling::new(Format::Hybrid).history_len(2))).unwrap();
            for size in [5.0, 0.0, 1.0, 2.0] {
                let run_all = |cx: &Context| {
                    for (index, linear) in (0u8..).zip(&linears) {
                        let x = full(&device, &[1, 2], size * f32::from(index));
                        forward_backward(cx, linear, &x, &x)?;
                    }
                    Ok(())
                };
                autocast.step(&linears, run_all).unwrap();
            }
            (
                amax_histories(&linears),
                linears.scaling_states().iter().map(|state| state.amax().unwrap()).collect::<Vec<_>>(),
            )
        });
        assert_eq!(found, expected);
        Ok(())
    });
}

#[test]
fn context_and_vocabulary_parallelism_match_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        let case = RandomLayer::new(7, 2, 12);
        let on_two_ranks =
            |device: &Device, ranks, work: &(dyn Fn(&Device, &Parallel) -> Result<Vec<Tensor>> + Sync)| {
                Ok(crate::context_parallel::on_mesh(device, ranks, SequenceParallel, |mesh, parallel| {
                    work(mesh.device(), parallel)
                })?
                .remove(1))
            };
        assert_like_cpu(gpu, 1e-4, "context", |device| {
            on_two_ranks(device, [2, 1], &|device, parallel| case.two_steps(device, parallel, None))
        });
        assert_like_cpu(gpu, 1e-5, "vocabulary", |device| {
            on_two_ranks(device, [1, 2], &crate::vocabulary_parallel::tied_embedding_step)
        });
        Ok(())
    });
}

#[test]
fn loras_that_compute_their_inputs_again_match_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        assert_like_cpu(gpu, 2e-5, "frozen", |device| crate::adapters::lora_gradients(device, true));
        Ok(())
    });
}
