//! Pretrained models, compressed weights and the KV cache on a GPU.

use super::{ONE_GPU, assert_like_cpu, on_gpu};
use crate::common::*;
use crate::compression::{formats, round_trip};
use crate::models::*;

#[test]
fn families_and_an_adapter_match_transformers() {
    on_gpu(ONE_GPU, |gpu| {
        for name in ["gpt_neox", "llama", "qwen3", "roberta", "fp8_blocks"] {
            assert_matches(&output(&load(name, gpu)), &expected(name, "output"), name);
        }
        let mut model = load("gpt2", gpu);
        model.load_lora(fixture("gpt2/lora"))?;
        assert_matches(&output(&model), &expected("gpt2/lora", "output"), "lora");
        Ok(())
    });
}

#[test]
fn the_families_give_the_outputs_and_gradients_of_transformers() {
    on_gpu(ONE_GPU, |gpu| {
        TWO_RANK_FAMILIES.iter().try_for_each(|name| assert_family_matches(name, gpu, &ModelOptions::default()))
    });
}

#[test]
fn the_families_give_them_on_two_gpus_too() {
    on_gpu(ONE_GPU, |gpu| {
        on_two_ranks(gpu, |device, options| {
            TWO_RANK_FAMILIES.iter().try_for_each(|name| assert_family_matches(name, device, &options))
        })
    });
}

fn on_two_ranks(gpu: &Device, work: impl Fn(&Device, ModelOptions) -> Result<()> + Sync) -> Result<()> {
    Mesh::run(gpu, &[("tensor", 2)], |mesh| {
        work(mesh.device(), ModelOptions::default().parallel(Parallel::sequence(mesh.group("tensor")?)))
    })?;
    Ok(())
}

#[test]
fn scaled_rope_and_the_padding_token_match_transformers() {
    on_gpu(ONE_GPU, |gpu| {
        assert_scaling_matches("yarn", gpu, &ModelOptions::default())?;
        let model = load("qwen3", gpu);
        Autocast::new(gpu, None)?.step(&model, |cx| {
            let (output, saved) = model.forward(cx, &tokens(&model))?;
            model.backward(cx, saved, &output)
        })?;
        assert_close(&gradients(&model)[0], &expected("qwen3", "embedding_gradient"), 2e-5);
        Ok(())
    });
}

#[test]
fn chunks_on_three_gpus_match_the_whole_text_on_a_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        for (name, dtype, tolerance) in [("mistral", DType::F32, 5e-6), ("gpt2", DType::F16, 5e-3)] {
            let without_cache =
                load(name, &cpu()).forward(&Context::inference(&cpu(), None)?, &Tokens::new([ids(35)]))?.0;
            let found = Mesh::run(gpu, &[("tensor", 3)], |mesh| {
                let options = ModelOptions::default().dtype(dtype).parallel(Parallel::tensor(mesh.group("tensor")?));
                let model = Model::load(fixture(name), mesh.device(), &options)?;
                let cx = Context::inference(mesh.device(), None)?;
                logits_in_chunks(&model, &cx, &ids(35), &[1, 30, 1, 1])
            })?;
            assert_all_close(&found, &vec![without_cache; 3], tolerance, name);
        }
        Ok(())
    });
}

#[test]
fn decoding_many_sequences_with_wide_heads_matches_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        assert_like_cpu(gpu, 2e-6, "decoding", |device| {
            let attention = DotProductAttention::builder(2, 150).gqa_groups(1).build(Scope::new(device, 0))?;
            let cx = Context::inference(device, None)?;
            let mut cache = KvCache::new(32)?;
            for id in 0..100 {
                cache.add(id)?;
            }
            let step = |counts: Vec<(u64, usize)>| {
                let rows = counts.iter().map(|&(_, count)| count).sum();
                let [query, key, value] =
                    [[rows, 2, 150], [rows, 1, 150], [rows, 1, 133]].map(|shape| random(device, &shape, rows as u64));
                cache
                    .extend(&cx, &counts, |cx, inputs| attention.forward(cx, [&query, &key, &value], inputs))
                    .map(|(output, _)| output)
            };
            [vec![(98, 19), (3, 2)], (0..100).map(|id| (id, 1)).collect()].into_iter().map(step).collect()
        });
        Ok(())
    });
}

#[test]
fn q4_has_the_cpus_values_in_a_matrix_and_in_a_model() {
    on_gpu(ONE_GPU, |gpu| {
        // The rows' sizes span the scales, and one row is zero.
        let sizes: Vec<_> = (0..24).map(|row| if row == 0 { 0.0 } else { 6f32.powi(row - 16) }).collect();
        let matrix = ops::multiply(&random(&cpu(), &[24, 330], 0), &tensor(&cpu(), &[24, 1], &sizes))?;
        let on_gpu = round_trip(&matrix.to_device(gpu)?, Compression::q4());
        assert!(on_gpu == round_trip(&matrix, Compression::q4()));

        let options = ModelOptions::default().weights(Compression::q4());
        for name in ["llama_tied", "mixtral"] {
            let found = output(&Model::load(fixture(name), gpu, &options)?);
            assert_matches(&found, &output(&Model::load(fixture(name), &cpu(), &options)?), name);
        }
        Ok(())
    });
}

#[test]
fn compressed_shards_match_the_cpu_for_few_rows_and_for_many() {
    on_gpu(ONE_GPU, |gpu| {
        for ((format, in_features), recipe) in formats()
            .into_iter()
            .zip([272, 150, 150, 80, 272, 150, 150, 272])
            .zip([None, Some(delayed())].into_iter().cycle())
        {
            assert_like_cpu(gpu, 2e-6, format, |device| {
                let run = |mesh: &Mesh| {
                    let device = mesh.device();
                    let parallel = Parallel::tensor(mesh.group("tensor")?);
                    let linear = Linear::builder(in_features, 9).row_parallel(parallel).build(Scope::new(device, 0))?;
                    linear.weight().compress(format)?;
                    let autocast = Autocast::new(device, recipe)?;
                    let run = |rows| {
                        train_step(
                            &autocast,
                            &linear,
                            &random(device, &[rows, in_features / 2], 0),
                            &random(device, &[rows, 9], 1),
                        )
                    };
                    Ok::<_, Error>([3, 11].map(run).concat())
                };
                Ok(Mesh::run(device, &[("tensor", 2)], run)?.concat())
            });
        }
        Ok(())
    });
}
