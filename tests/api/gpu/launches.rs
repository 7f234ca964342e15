//! The launches of a layer's warm step on Hopper, and what joining them must not change.

use super::{ONE_GPU, assert_like_cpu, interpreter_log_of, on_gpu};
use crate::common::*;

/// Each launch of the third step, as `FILE KERNEL`. Its GEMMs are just large enough for Hopper's kernel.
fn warm_step_launches(recipe: Recipe) -> Option<Vec<String>> {
    let log = interpreter_log_of("sm_90", &[], |gpu| {
        let builder = TransformerLayer::builder(256, 256, 2).hidden_dropout(0.0).attention_dropout(0.0);
        let layer = builder.build(Scope::new(gpu, 0).with_dtype(DType::BF16))?;
        let input = ops::cast(&random(gpu, &[128, 2, 256], 0), DType::BF16)?;
        let autocast = Autocast::new(gpu, recipe)?;
        for _ in 0..3 {
            // Writing the weights, as an optimiser would, drops their cached casts.
            for parameter in layer.parameters() {
                parameter.set_value(&parameter.value()?)?;
            }
            train_step(&autocast, &layer, &input, &input);
        }
        Ok(())
    })?;
    let events = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let launches: Vec<_> =
        events.filter_map(|event| Some(format!("{} {}", event["file"].as_str()?, event["kernel"].as_str()?))).collect();
    let steps: Vec<_> = launches.split_inclusive(|launch| launch.ends_with("next_step")).collect();
    Some(steps[2].to_vec())
}

#[track_caller]
fn assert_none_only_moves_data(launches: &[String]) {
    assert!(!launches.iter().any(|launch| launch.contains("copy") || launch.contains("transpose")), "{launches:#?}");
}

#[test]
fn delayed_scaling_takes_at_most_28_and_none_only_moves_data() {
    let Some(launches) = warm_step_launches(delayed()) else { return };
    assert_eq!(launches.iter().filter(|launch| launch.starts_with("gemm_hopper")).count(), 12);
    assert!(launches.len() <= 28, "{launches:#?}");
    assert_none_only_moves_data(&launches);
}

#[test]
fn none_only_moves_data_under_current_scaling() {
    let Some(launches) = warm_step_launches(Recipe::current(Format::Hybrid)) else { return };
    assert_none_only_moves_data(&launches);
}

#[test]
fn none_only_moves_data_under_block_scaling() {
    let Some(launches) = warm_step_launches(Recipe::block(Format::Hybrid)) else { return };
    assert_none_only_moves_data(&launches);
}

#[test]
fn none_only_moves_data_under_mxfp8() {
    let Some(launches) = warm_step_launches(Recipe::mxfp8(Format::Hybrid)) else { return };
    assert_none_only_moves_data(&launches);
}

#[test]
fn the_joint_sum_of_bias_and_norm_gradients_accumulates_and_skips_frozen_parameters() {
    on_gpu(ONE_GPU, |gpu| {
        for frozen in 0..3 {
            assert_like_cpu(gpu, 2e-5, frozen, |device| {
                let mlp = LayerNormMlp::builder(40, 33).build(Scope::new(device, 0))?;
                perturb_parameters(&mlp, 0.1);
                let vectors: Vec<_> = mlp.parameters().into_iter().filter(|part| part.shape().len() == 1).collect();
                vectors[frozen].set_frozen(true);
                Autocast::new(device, None)?.step(&mlp, |cx| {
                    // The second micro-batch has no rows, and the third has many rows of partial sums.
                    for tokens in [5, 0, 1100] {
                        let input = random(device, &[tokens, 40], 0);
                        forward_backward(cx, &mlp, &input, &random(device, &[tokens, 40], 1))?;
                    }
                    Ok(())
                })?;
                assert!(vectors[frozen].gradient()?.is_none());
                Ok(vectors.iter().filter_map(|vector| vector.gradient().unwrap()).collect())
            });
        }
        Ok(())
    });
}
