//! Attention in FP8. The parity cases define its numbers.

use ottava::comm::ContextExchange;
use ottava::fp8::Fp8Attention;

use crate::common::*;
use crate::random_layer::{RandomLayer, total_distance};

pub fn dot_product() -> Recipe {
    Recipe::current(Format::Hybrid).with_fp8_attention(Fp8Attention::DotProduct)
}

fn attend(cx: &Context, magnitude: f32) -> Result<Tensor> {
    let device = cx.device();
    let attention = DotProductAttention::builder(2, 16).attention_dropout(0.0).build(Scope::new(device, 0))?;
    let [query, key, value] = [0, 1, 2].map(|seed| scaled(&random(device, &[90, 2, 2, 16], seed), 2.0));
    let qkv = [&scaled(&query, magnitude), &scaled(&key, 1.0 / magnitude), &scaled(&value, magnitude)];
    Ok(scaled(&attention.forward(cx, qkv, &AttentionInputs::default())?.0, 1.0 / magnitude))
}

#[test]
fn it_is_off_by_default_and_under_batch_invariance() -> Result<()> {
    let device = &cpu();
    let under = |recipe: Option<Recipe>| Context::inference(device, recipe);
    let exact = [attend(&under(None)?, 1.0)?];
    for recipe in every_recipe() {
        assert_identical(&[attend(&under(recipe)?, 1.0)?], &exact);
    }
    assert_all_close(&[attend(&under(Some(dot_product()))?.batch_invariant()?, 1.0)?], &exact, 1e-6, "invariant");
    let error = distance(&attend(&under(Some(dot_product()))?, 1.0)?, &exact[0]) / l2_norm(&exact[0]);
    assert!((0.02..0.1).contains(&error), "{error}");
    Ok(())
}

#[test]
fn its_scales_follow_the_operands() -> Result<()> {
    for device in every_cpu() {
        let cx = Context::inference(&device, dot_product())?;
        for magnitude in [2f32.powi(-30), 2f32.powi(30)] {
            assert_identical(&[attend(&cx, magnitude)?], &[attend(&cx, 1.0)?]);
        }
    }
    Ok(())
}

#[test]
fn only_values_next_to_the_largest_of_float16_overflow() -> Result<()> {
    let device = &cpu();
    let scope = Scope::new(device, 0);
    let attention = DotProductAttention::builder(1, 16).attention_dropout(0.0).build(scope)?;
    let cx = Context::inference(device, dot_product())?;
    let filled = |value: f32| Tensor::full(device, &[1, 1, 1, 16], DType::F16, value);
    for (value, is_finite) in [(63_456.0, true), (63_488.0, false)] {
        let qkv = [&filled(0.0)?, &filled(0.0)?, &filled(value)?];
        let (output, _) = attention.forward(&cx, qkv, &AttentionInputs::default())?;
        assert_eq!(output.to_f32()?[0].is_finite(), is_finite, "{value}");
    }
    Ok(())
}

#[test]
fn random_layers_on_any_ranks_are_as_near_to_exact_as_on_one() -> Result<()> {
    for seed in 900..924 {
        let setting = if seed % 2 == 0 { Fp8Attention::DotProduct } else { Fp8Attention::Multihead };
        let recipe = Some(every_recipe()[1 + seed as usize % 5].unwrap().with_fp8_attention(setting));
        let case = RandomLayer::new(seed, 2, 50);
        let exact = case.two_steps(&cpu(), &Parallel::default(), None)?;
        let without = recipe.map(|recipe| recipe.with_fp8_attention(Fp8Attention::Off));
        let error_without = total_distance(&case.two_steps(&cpu(), &Parallel::default(), without)?, &exact);
        let one_rank = case.two_steps(&cpu(), &Parallel::default(), recipe)?;
        let one_rank_error = total_distance(&one_rank, &exact);
        assert!(one_rank_error != error_without && one_rank_error < 2.0 * error_without, "{recipe:?} {case:?}");

        let by_rank = Mesh::run(&cpu(), &[("ranks", 2)], |mesh| {
            let group = mesh.group("ranks")?;
            let parallel = match seed % 3 {
                0 => Parallel::sequence(group),
                1 => Parallel::default().with_context(group)?,
                _ => Parallel::default().with_context(group)?.with_context_exchange(ContextExchange::Ring),
            };
            case.two_steps(mesh.device(), &parallel, recipe)
        })?;
        assert!(total_distance(&by_rank[0], &exact) < 1.5 * one_rank_error, "{recipe:?} {case:?}");
        let recomputing = RandomLayer::new(seed, 2, 50).recompute(Recompute::Attention);
        assert_identical(&recomputing.two_steps(&cpu(), &Parallel::default(), recipe)?, &one_rank);
    }
    Ok(())
}
