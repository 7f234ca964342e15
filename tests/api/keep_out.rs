//! Keeping chosen linears out of FP8.

use std::collections::BTreeSet;

use ottava::fp8::{Fp8Attention, Health};
use ottava::train::{keep_out_of_fp8, keep_out_of_fp8_across};

use crate::common::*;
use crate::models::{DECODERS, load, tokens};

fn layers(device: &Device, count: usize) -> Vec<TransformerLayer> {
    let scope = Scope::new(device, 0).at("layers");
    (0..count).map(|index| TransformerLayer::builder(4, 4, 1).build(scope.at(index)).unwrap()).collect()
}

fn kept_out(model: &impl Module) -> BTreeSet<String> {
    let states = model.scaling_states();
    states.iter().filter(|state| state.is_kept_out_of_fp8()).map(|state| state.linear_path().to_owned()).collect()
}

#[test]
fn a_pattern_chooses_a_layer_a_module_or_a_linear() {
    for (pattern, count, first) in [
        ("layers.3", 4, "layers.3.layernorm_mlp.fc1"),
        ("layers.3*", 8, "layers.3.layernorm_mlp.fc1"),
        ("layers.30.self_attention", 2, "layers.30.self_attention.layernorm_qkv"),
        ("layers.2.layernorm_mlp.fc2", 1, "layers.2.layernorm_mlp.fc2"),
        ("*.proj", 31, "layers.0.self_attention.proj"),
        ("layers.*0.*.fc*", 8, "layers.0.layernorm_mlp.fc1"),
        ("*", 124, "layers.0.layernorm_mlp.fc1"),
    ] {
        let model = layers(&cpu(), 31);
        let paths = keep_out_of_fp8(&model, &[pattern]).unwrap();
        assert_eq!((paths.len(), paths[0].as_str()), (count, first), "{pattern}");
        assert_eq!(kept_out(&model), paths.into_iter().collect());
    }
}

#[test]
fn a_pattern_that_matches_nothing_shows_real_paths_and_changes_nothing() {
    let model = layers(&cpu(), 12);
    let many_stars = "*l".repeat(10_000);
    for pattern in ["layers.12", "layers.", "layer", "", "fc2", "layers.1.layernorm_mlp.fc", "é*", &many_stars] {
        assert_refused(keep_out_of_fp8(&model, &["layers.0", pattern]), &[pattern, "layers.11.self_attention.proj"]);
    }
    assert_refused(keep_out_of_fp8(&model, &["model.layers.7.mlp.down_proj"]), &["layers.7.layernorm_mlp.fc2"]);
    assert_refused(keep_out_of_fp8(&model[..0], &["*"]), &["has none"]);
    assert_eq!(kept_out(&model).len(), 0);
}

struct Run {
    /// The output and all gradients of the second step.
    results: Vec<Tensor>,
    /// The linears that cast an operand.
    cast_linears: BTreeSet<String>,
}

fn run(device: &Device, layer: &TransformerLayer, parallel: &Parallel, recipe: Option<Recipe>) -> Result<Run> {
    let autocast = Autocast::new(device, recipe)?;
    let health = Health::default();
    let step = || {
        autocast.step(layer, |cx| {
            let cx = cx.monitored(&health).with_batch(Batch::default().sequence_length(7));
            let input = ops::scatter_sequence(&cx, parallel, &random(device, &[7, 2, 12], 0))?;
            forward_backward(&cx, layer, &input, &input)
        })
    };
    step()?;
    let results = [step()?.to_vec(), gradients(layer)].concat();
    Ok(Run { results, cast_linears: health.take().into_iter().map(|tensor| tensor.linear).collect() })
}

#[test]
fn a_layer_that_is_kept_out_gives_the_bits_of_no_recipe_in_any_layout() {
    for (ranks, parallelism) in [(1, TensorParallel), (2, TensorParallel), (3, SequenceParallel)] {
        on_ranks(ranks, parallelism, |device, parallel| {
            let dense = TransformerLayer::builder(12, 18, 6).parallel(parallel.clone());
            for builder in [dense.clone(), dense.experts(Experts::new(3, 2)).recompute(Recompute::Layer)] {
                let build = || builder.clone().build(Scope::new(device, 0).at("layer"));
                let expected = run(device, &build()?, parallel, None)?;
                for recipe in every_recipe() {
                    let layer = build()?;
                    keep_out_of_fp8(&layer, &["layer"])?;
                    assert_identical(&run(device, &layer, parallel, recipe)?.results, &expected.results);
                    assert!(amax_histories(&layer).iter().all(Vec::is_empty));
                }
            }
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn each_linear_of_a_fused_layer_can_be_kept_out_alone() {
    on_ranks(2, SequenceParallel, |device, parallel| {
        let dense = TransformerLayer::builder(12, 18, 6).parallel(parallel.clone());
        for builder in [dense.clone(), dense.experts(Experts::new(4, 2))] {
            let build = |recompute| builder.clone().recompute(recompute).build(Scope::new(device, 0));
            for recipe in [Some(delayed()), Some(Recipe::block(Format::Hybrid))] {
                let all = run(device, &build(Recompute::Nothing)?, parallel, recipe)?.cast_linears;
                assert_eq!(all.len(), 4);
                for path in &all {
                    let run_without = |recompute| {
                        let layer = build(recompute)?;
                        keep_out_of_fp8(&layer, &[path])?;
                        run(device, &layer, parallel, recipe)
                    };
                    let plain = run_without(Recompute::Nothing)?;
                    assert_eq!(all.difference(&plain.cast_linears).collect::<Vec<_>>(), [path]);
                    assert_identical(&run_without(Recompute::Layer)?.results, &plain.results);
                }
            }
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn every_family_can_be_kept_out() {
    let device = cpu();
    for name in DECODERS {
        let model = load(name, &device);
        let logits = |recipe| model.forward(&Context::inference(&device, recipe).unwrap(), &tokens(&model)).unwrap().0;
        assert_ne!(values(&logits(Some(delayed()))), values(&logits(None)));
        keep_out_of_fp8(&model, &["layers"]).unwrap();
        assert_identical(&[logits(Some(delayed()))], &[logits(None)]);
    }
}

#[test]
fn attention_leaves_fp8_only_with_all_of_its_projections() -> Result<()> {
    let device = &cpu();
    let with_attention = crate::fp8_attention::dot_product();
    let without_attention = with_attention.with_fp8_attention(Fp8Attention::Off);
    // The second has latent attention.
    for name in ["llama", "deepseek_v3"] {
        let model = load(name, device);
        let logits =
            |recipe| values(&model.forward(&Context::inference(device, recipe).unwrap(), &tokens(&model)).unwrap().0);
        keep_out_of_fp8(&model, &["*.proj"])?;
        assert_ne!(logits(with_attention), logits(without_attention), "{name}");
        keep_out_of_fp8(&model, &["*.self_attention"])?;
        assert_eq!(logits(with_attention), logits(without_attention), "{name}");
    }

    let parallel = Parallel::default();
    let build = || TransformerLayer::builder(12, 18, 6).build(Scope::new(device, 0).at("layer"));
    let layer = build()?;
    keep_out_of_fp8(&layer, &["layer"])?;
    let expected = run(device, &build()?, &parallel, None)?;
    assert_identical(&run(device, &layer, &parallel, Some(with_attention))?.results, &expected.results);
    Ok(())
}

#[test]
fn a_backward_pass_follows_its_forward_pass_and_recompute_refuses_a_change() {
    let device = cpu();
    let input = random(&device, &[5, 8], 0);
    let autocast = Autocast::new(&device, delayed()).unwrap();
    let [_, expected] = train_step(&autocast, &linear(&device, 8, 8), &input, &input);

    let plain = linear(&device, 8, 8);
    let found = autocast.step(&plain, |cx| {
        let (_, saved) = plain.forward(cx, &input)?;
        keep_out_of_fp8(&plain, &["*"])?;
        plain.backward(cx, saved, &input)
    });
    assert_identical(&[found.unwrap()], &[expected]);

    let recomputed = ottava::train::Recomputed(linear(&device, 8, 8));
    let refused = autocast.step(&recomputed, |cx| {
        let (_, saved) = recomputed.forward(cx, &input)?;
        keep_out_of_fp8(&recomputed, &["*"])?;
        recomputed.backward(cx, saved, &input)
    });
    assert_refused(refused, &["has changed since the forward pass"]);
}

#[test]
fn replicas_that_keep_different_linears_out_get_a_warning() {
    assert_warns(&["keeps [\"fc2\"] out of FP8"], || {
        let on_each_rank = Mesh::run(&cpu(), &[("data", 2)], |mesh| {
            let mlp = Mlp::builder(4, 4).build(Scope::new(mesh.device(), 0))?;
            keep_out_of_fp8(&mlp, &["fc1", "fc2"][..=mesh.rank()])?;
            let input = random(mesh.device(), &[2, 4], 0);
            let autocast = Autocast::new(mesh.device(), delayed())?.data_parallel(mesh.group("data")?);
            autocast.step(&mlp, |cx| forward_backward(cx, &mlp, &input, &input))
        });
        on_each_rank.map(drop)
    });
}

#[test]
fn a_pattern_need_only_match_on_one_stage_of_a_pipeline() {
    Mesh::run(&cpu(), &[("pipeline", 2)], |mesh| {
        let stage = layers(mesh.device(), 2).swap_remove(mesh.rank());
        assert_refused(keep_out_of_fp8_across(&stage, &["layers.2"], mesh), &["layers.0.", "layers.1."]);
        let own_layer = format!("layers.{}", mesh.rank());
        assert_refused(keep_out_of_fp8_across(&stage, &[own_layer], mesh), &["rank 1 has"]);
        assert_eq!(keep_out_of_fp8_across(&stage, &["layers.1"], mesh)?.len(), 4);
        assert_eq!(kept_out(&stage).len(), 4 * mesh.rank());
        Ok::<_, Error>(())
    })
    .unwrap();
}
