//! Modules on a tape, against their direct use and against finite differences.

use ottava::blocks::{Branch, LatentAttention, LatentSizes, Taped};
use ottava::modules::{LinearCrossEntropy, QkNorm, Residual};
use ottava::train::Recomputed;

use super::*;

const SHAPE: [usize; 3] = [8, 2, 32];

/// Runs `work` on one rank, and on two with and without sequence parallelism.
fn on_one_rank_and_two(work: impl Fn(&Device, &Parallel) -> Result<()> + Sync) -> Result<()> {
    work(&cpu(), &Parallel::default())?;
    Parallelism::BOTH.into_iter().try_for_each(|parallelism| on_ranks(2, parallelism, &work).map(drop))
}

/// This rank's shard of a random activation between modules.
fn activation(device: &Device, parallel: &Parallel, seed: u64) -> Result<Tensor> {
    ops::scatter_sequence(&Context::inference(device, None)?, parallel, &random(device, &SHAPE, seed))
}

#[test]
fn a_layer_gives_the_bits_and_the_scales_of_its_direct_use() -> Result<()> {
    on_one_rank_and_two(|device, parallel| {
        let plain = TransformerLayer::builder(32, 64, 4).rope(Rope::new(100.0)).parallel(parallel.clone());
        let builders = [plain.clone(), plain.clone().recompute(Recompute::Layer), plain.experts(Experts::new(4, 2))];
        for (builder, recipe) in builders.iter().flat_map(|builder| every_recipe().map(|recipe| (builder, recipe))) {
            let [direct, taped] = [(); 2].map(|()| builder.clone().build(Scope::new(device, 0)).unwrap());
            let [direct_autocast, taped_autocast] = [(); 2].map(|()| Autocast::new(device, recipe).unwrap());
            for seed in 0..2 {
                let (input, gradient) = (activation(device, parallel, seed)?, activation(device, parallel, 9)?);
                let expected = train_step(&direct_autocast, &direct, &input, &gradient);
                assert_identical(&taped_step(&taped_autocast, &taped, &input, &gradient)?, &expected);
            }
            assert_identical(&gradients(&taped), &gradients(&direct));
            assert_eq!(amax_histories(&taped), amax_histories(&direct));
        }
        Ok(())
    })
}

#[test]
fn layers_take_no_more_memory_than_in_direct_use() -> Result<()> {
    for recipe in every_recipe() {
        let peak = |is_taped: bool| {
            let device = cpu();
            let scope = Scope::new(&device, 0);
            let layers = [0, 1, 2].map(|index| TransformerLayer::builder(32, 64, 4).build(scope.at(index)).unwrap());
            let input = random(&device, &[64, 2, 32], 0);
            let autocast = Autocast::new(&device, recipe)?;
            if !is_taped {
                train_step(&autocast, &layers, &input, &input);
                return Ok(device.memory().peak);
            }
            on_tape(&autocast, &layers, |tape| {
                let output = layers.iter().try_fold(tape.input(&input)?, |x, layer| tape.forward(layer, x))?;
                tape.backward_with(&[(&output, &input)])
            })?;
            Ok::<_, Error>(device.memory().peak)
        };
        assert!(peak(true)? <= peak(false)?, "{recipe:?}");
    }
    Ok(())
}

#[test]
fn a_dropped_tape_and_frozen_layers_hold_no_memory() -> Result<()> {
    let device = cpu();
    let mlp = Mlp::builder(32, 64).build(Scope::new(&device, 0))?;
    let input = random(&device, &SHAPE, 0);
    on_tape(&Autocast::new(&device, None)?, &mlp, |tape| {
        let before = device.memory().in_use;
        let abandoned = Tape::new(tape.context());
        drop(abandoned.forward(&mlp, &input)?.tanh()?);
        assert!(device.memory().in_use > before);
        drop(abandoned);
        assert_eq!(device.memory().in_use, before);

        mlp.set_frozen(true);
        assert!(!tape.forward(&mlp, &input)?.requires_gradient());
        assert_eq!(device.memory().in_use, before);
        Ok(())
    })
}

#[test]
fn the_gathered_norm_output_and_a_returned_bias_give_the_bits_of_direct_use() -> Result<()> {
    on_one_rank_and_two(|device, parallel| {
        let builder = LayerNormMlp::builder(32, 64).norm_output(NormOutput::Gathered).return_bias(true);
        let [direct, taped] =
            [(); 2].map(|()| builder.clone().parallel(parallel.clone()).build(Scope::new(device, 0)).unwrap());
        let input = activation(device, parallel, 0)?;
        let grad_output = activation(device, parallel, 1)?;
        let grad_norm_output = random(device, &SHAPE, 2 + parallel.group().rank() as u64);

        let expected = Autocast::new(device, delayed())?.step(&direct, |cx| {
            let (_, saved) = direct.forward_with(cx, &input, None)?;
            let grad_bias = ops::add_backward(&grad_output, &[32])?;
            let gradients = OutputGradients::new(&grad_output).norm_output(&grad_norm_output).bias(&grad_bias);
            Ok(direct.backward_with(cx, saved, gradients)?.input)
        })?;
        let found = on_tape(&Autocast::new(device, delayed())?, &taped, |tape| {
            let input = tape.input(&input)?;
            let VarOutputs { output, bias, norm_output, .. } = tape.forward_with(&taped, &input)?;
            let output = output.add(bias.unwrap())?;
            tape.backward_with(&[(&output, &grad_output), (&norm_output.unwrap(), &grad_norm_output)])?.of(&input)
        })?;
        assert_identical(&[found], &[expected]);
        assert_identical(&gradients(&taped), &gradients(&direct));
        Ok(())
    })
}

#[test]
fn a_recomputed_block_gives_the_same_bits_with_less_memory() -> Result<()> {
    for recipe in every_recipe() {
        let run = |should_recompute: bool| {
            let device = cpu();
            let scope = Scope::new(&device, 0);
            let block = Branch::new(TransformerLayer::builder(32, 64, 4).build(scope.at("layer"))?)
                .dropout(Dropout::new(scope.at("dropout"), 0.2)?);
            let input = random(&device, &SHAPE, 0);
            let (held_bytes, grad_input) = on_tape(&Autocast::new(&device, recipe)?, &block, |tape| {
                let x = tape.input(&input)?;
                let mut y = x.clone();
                // A module may run twice, with other masks.
                for _ in 0..2 {
                    let block: &dyn Block = if should_recompute { &Recomputed(block.clone()) } else { &block };
                    y = block.forward_on(tape, &y, &AttentionInputs::default())?;
                }
                Ok((device.memory().in_use, tape.backward_with(&[(&y, &input)])?.of(&x)?))
            })?;
            Ok::<_, Error>((held_bytes, [gradients(&block), vec![grad_input]].concat()))
        };
        let ((kept_bytes, expected), (recomputed_bytes, found)) = (run(false)?, run(true)?);
        assert_identical(&found, &expected);
        assert!(recomputed_bytes < kept_bytes);
    }
    Ok(())
}

#[test]
fn a_taped_block_is_a_layer_with_many_passes_in_flight() -> Result<()> {
    let device = cpu();
    let [direct, inner] = [(); 2].map(|()| Mlp::builder(32, 64).build(Scope::new(&device, 0)).unwrap());
    let inputs = [0, 1].map(|seed| random(&device, &SHAPE, seed));
    fn run(layer: &impl Layer, inputs: &[Tensor; 2]) -> Result<Vec<Tensor>> {
        Autocast::new(inputs[0].device(), delayed())?.step(layer, |cx| {
            let passes = [layer.forward(cx, &inputs[0])?, layer.forward(cx, &inputs[1])?];
            passes.into_iter().map(|(output, saved)| layer.backward(cx, saved, &output)).collect()
        })
    }
    assert_identical(&run(&Taped(Branch::new(inner.clone())), &inputs)?, &run(&direct, &inputs)?);
    assert_identical(&gradients(&inner), &gradients(&direct));
    Ok(())
}

#[test]
fn a_part_of_a_tape_keeps_its_own_recipe_in_the_backward_pass() -> Result<()> {
    let device = cpu();
    let build = || (linear(&device, 32, 32), Linear::builder(32, 32).build(Scope::new(&device, 2).at("head")).unwrap());
    let (direct, taped) = (build(), build());
    let direct = (direct.0, WithRecipe::new(direct.1, None));
    let input = random(&device, &SHAPE, 0);
    train_step(&Autocast::new(&device, delayed())?, &direct, &input, &input);
    on_tape(&Autocast::new(&device, delayed())?, &taped, |tape| {
        let output = tape.with_recipe(None)?.forward(&taped.1, tape.forward(&taped.0, &input)?)?;
        tape.backward_with(&[(&output, &input)])
    })?;
    assert_identical(&gradients(&taped), &gradients(&direct));
    assert_eq!(amax_histories(&taped), amax_histories(&direct));
    Ok(())
}

/// Builds a module with perturbed parameters.
fn perturbed<M: Module>(build: impl FnOnce(Scope) -> Result<M>) -> M {
    let module = build(Scope::new(&cpu(), 0)).unwrap();
    perturb_parameters(&module, 0.3);
    module
}

#[test]
fn optional_inputs_get_their_gradients() -> Result<()> {
    let check = GradientCheck::new();
    let [x, other] = [0, 1].map(|seed| random(&cpu(), &[5, 2, 8], seed));
    let bias = random(&cpu(), &[1, 2, 5, 5], 2);
    let dropout = Dropout::new(Scope::new(&cpu(), 0), 0.25)?;

    let decoder = perturbed(|scope| TransformerLayer::builder(8, 12, 2).decoder(true).build(scope));
    check.run(&decoder, [&x, &other, &bias], |tape, [x, encoded, bias]| {
        Ok(tape.forward_with(&decoder, Inputs::new(x).encoder_output(encoded).attention_bias(bias))?.output)
    })?;
    let attention = perturbed(|scope| MultiheadAttention::builder(8, 2).input_norm(true).build(scope));
    check.run(&attention, [&x, &other], |tape, [x, branch]| {
        let inputs = Inputs::new(x).residual(Residual::from_norm().dropout(&dropout)).accumulate(branch);
        Ok(tape.forward_with(&attention, inputs)?.output)
    })?;
    let linear = perturbed(|scope| Linear::builder(8, 8).return_gathered_input(true).build(scope));
    check.run(&linear, [&x, &other], |tape, [x, branch]| {
        let inputs = Inputs::new(x).accumulate(branch).activation(Activation::Silu).dropout(&dropout);
        let outputs = tape.forward_with(&linear, inputs.residual(Residual::from_input()))?;
        outputs.output.multiply(outputs.norm_output.unwrap())
    })?;
    // Here the main output goes unused.
    let fused = perturbed(|scope| LayerNormLinear::builder(8, 4).norm_output(NormOutput::Ungathered).build(scope));
    check.run(&fused, [&x], |tape, [x]| Ok(tape.forward_with(&fused, x)?.norm_output.unwrap()))?;

    let core = perturbed(|scope| DotProductAttention::builder(2, 4).build(scope));
    check.run(&core, [&x, &other, &bias], |tape, [x, other, bias]| {
        let (query, key) = (tape.rope(Rope::new(10.0), &x.split_heads(4)?)?, other.split_heads(4)?);
        let factors = ops::LongRope::new(&[1.0, 2.0], &[2.0, 3.0], 4).attention_factor(1.2);
        let rotated_key = tape.long_rope(Rope::new(10.0), &factors, &key)?;
        tape.attention(&core, [&query, &rotated_key, &key], Some(&bias), &AttentionInputs::default())
    })?;
    Ok(())
}

#[test]
fn embeddings_and_losses_get_their_gradients() -> Result<()> {
    let targets = [3, 0, 3, 6];
    let ids = indices(&cpu(), &[4], &targets);
    let model = perturbed(|scope| {
        let embedding = Embedding::builder(7, 8).build(scope.at("embedding"))?;
        let head = Linear::builder(8, 7).tied_weight(embedding.weight()).build(scope.at("head"))?;
        Ok((embedding, head))
    });
    let (embedding, head) = &model;
    GradientCheck::new().run(&model, [], |tape, []| {
        let logits = tape.forward(head, tape.embedding(embedding, &ids)?)?;
        let outputs = tape.cross_entropy(&CrossEntropy::new(), &logits, &ids)?;
        outputs.loss.add(outputs.log_sum_exp.pow(2.0)?)
    })?;
    GradientCheck::new().run(&model, [], |tape, []| {
        let criterion = LinearCrossEntropy::new(CrossEntropy::new()).soft_cap(0.5).chunk_bytes(200);
        tape.linear_cross_entropy(&criterion, head, &tape.embedding(embedding, &ids)?, &targets)
    })?;
    Ok(())
}

#[test]
fn experts_and_their_balancing_loss_get_their_gradients() -> Result<()> {
    let x = random(&cpu(), &[6, 8], 0);
    let moe = perturbed(|scope| Moe::builder(8, 6, Experts::new(3, 2)).build(scope));
    GradientCheck::new().run(&moe, [&x], |tape, [x]| {
        let VarOutputs { output, balancing_loss, probability_sums, .. } = tape.forward_with(&moe, x)?;
        assert_eq!(*probability_sums.as_ref().unwrap().shape(), [3]);
        output.add(balancing_loss.unwrap().scale(5.0)?)?.add(probability_sums.unwrap().pow(2.0)?.mean(None)?)
    })?;

    let parts = perturbed(|scope| {
        Ok((Router::builder(8, 3, 2).build(scope.at("router"))?, GroupedLinear::builder(3, 8, 4).build(scope)?))
    });
    let (router, experts) = &parts;
    GradientCheck::new().run(&parts, [&x], |tape, [x]| {
        let VarOutputs { output: weights, routing, .. } = tape.forward_with(router, &x)?;
        let permutation = routing.unwrap().permutation;
        tape.grouped_linear(experts, &x.permute_tokens(&permutation)?, permutation.offsets())?
            .unpermute_tokens(&permutation, weights)
    })?;
    Ok(())
}

#[test]
fn latent_attention_and_the_new_norms_pass_the_gradient_check() -> Result<()> {
    let x = random(&cpu(), &[5, 2, 8], 0);
    let sizes = LatentSizes { query_rank: Some(5), kv_rank: 4, plain_channels: 3, rope_channels: 2, value_channels: 6 };
    let qk_norm = QkNorm::new(Normalization::Layer).across_heads(true).zero_centered_gamma(true);
    let blocks = perturbed(|scope| {
        let latent = LatentAttention::builder(8, 2, sizes).attention_dropout(0.2).build(scope.at("latent"))?;
        let wide = MultiheadAttention::builder(8, 2).qk_norm(qk_norm).build(scope.at("wide"))?;
        let without_bias = LayerNorm::builder(8).norm_bias(false).build(scope.at("norm"))?;
        assert!(without_bias.bias().is_none());
        Ok(vec![Branch::new(latent).output_norm(without_bias), Branch::new(wide)])
    });
    GradientCheck::new().run(&blocks, [&x], |tape, [x]| blocks.forward_on(tape, &x, &AttentionInputs::default()))?;
    Ok(())
}
