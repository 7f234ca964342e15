//! Transformer Engine's quick start, at a size for a CPU.
//!
//! One GPT layer is built three times: from separate parts, from fused modules, and as a `TransformerLayer`. With the
//! same weights they agree in both passes. Then the same layers run in FP8, for which only the `Autocast` changes.

use std::time::{Duration, Instant};

use ottava::Result;
use ottava::fp8::AmaxAlgorithm;
use ottava::modules::DotProductAttentionSaved;
use ottava::prelude::*;

const HIDDEN: usize = 128;
const FFN_HIDDEN: usize = 4 * HIDDEN;
const HEADS: usize = 4;
const SEQUENCE: usize = 32;
const BATCH: usize = 2;
const DROPOUT: f32 = 0.1; // the default of `TransformerLayer`
const TIMED_STEPS: u32 = 10;

/// Causal attention on one tensor, which holds a query, a key and a value for each head in turn.
struct PackedAttention {
    core: DotProductAttention,
}

impl Module for PackedAttention {
    fn visit(&self, visitor: &mut Visitor) {
        self.core.visit(visitor);
    }
}

impl Layer for PackedAttention {
    type Saved = DotProductAttentionSaved;

    fn forward(&self, cx: &Context, qkv: &Tensor) -> Result<(Tensor, Self::Saved)> {
        let by_head = qkv.reshape(&[SEQUENCE, BATCH, HEADS, 3 * HIDDEN / HEADS])?;
        let parts = ops::split(&by_head, 3, &[HIDDEN / HEADS; 3])?;
        self.core.forward(cx, [&parts[0], &parts[1], &parts[2]], &AttentionInputs::default())
    }

    fn backward(&self, cx: &Context, saved: Self::Saved, grad_output: &Tensor) -> Result<Tensor> {
        let grads = self.core.backward(cx, saved, grad_output)?;
        ops::split_backward(&[grads.query, grads.key, grads.value], 3)?.reshape(&[SEQUENCE, BATCH, 3 * HIDDEN])
    }
}

/// The layer from parts, from fused modules and as a `TransformerLayer`, with the same weights.
///
/// A tuple runs its layers in order.
fn build(scope: Scope) -> Result<(impl Layer, impl Layer, TransformerLayer)> {
    let norm = |name| LayerNorm::builder(HIDDEN).build(scope.at(name));
    let dropout = |name| Dropout::new(scope.at(name), DROPOUT);
    let core =
        DotProductAttention::builder(HEADS, HIDDEN / HEADS).attention_dropout(DROPOUT).build(scope.at("core"))?;
    // Clones share their parameters, so the first two layers can use the same projection.
    let projection = Linear::builder(HIDDEN, HIDDEN).build(scope.at("projection"))?;
    let attend = || {
        dropout("attention_dropout")
            .map(|dropout| (PackedAttention { core: core.clone() }, projection.clone(), dropout))
    };

    let qkv = Linear::builder(HIDDEN, 3 * HIDDEN).build(scope.at("qkv"))?;
    let mlp = Mlp::builder(HIDDEN, FFN_HIDDEN).build(scope.at("mlp"))?;
    let parts = (Skip((norm("norm1")?, qkv, attend()?)), Skip((norm("norm2")?, mlp, dropout("mlp_dropout")?)));

    let norm_qkv = LayerNormLinear::builder(HIDDEN, 3 * HIDDEN).build(scope.at("norm_qkv"))?;
    let norm_mlp = LayerNormMlp::builder(HIDDEN, FFN_HIDDEN).build(scope.at("norm_mlp"))?;
    let fused = (Skip((norm_qkv, attend()?)), Skip((norm_mlp, dropout("mlp_dropout")?)));

    let transformer =
        TransformerLayer::builder(HIDDEN, FFN_HIDDEN, HEADS).fuse_qkv_params(true).build(scope.at("whole"))?;
    for copies in [parts.parameters(), fused.parameters()] {
        // The names differ, but all three list their parameters in the same order.
        for (copy, original) in copies.iter().zip(transformer.parameters()) {
            copy.set_value(&original.value()?)?;
        }
    }
    Ok((parts, fused, transformer))
}

/// The results of one forward and one backward pass.
struct PassResults {
    output: Vec<f32>,
    grad_input: Vec<f32>,
}

/// The layer's results without dropout, and the mean time of a training step.
fn run(device: &Device, layer: &impl Layer, recipe: Option<Recipe>) -> Result<(PassResults, Duration)> {
    let autocast = Autocast::new(device, recipe)?;
    let random = |seed| ops::random_normal(device, &[SEQUENCE, BATCH, HIDDEN], DType::F32, seed);
    let input = random(0)?;
    let grad_output = random(1)?;
    let both_passes = |cx: &Context| {
        let (output, saved) = layer.forward(cx, &input)?;
        let grad_input = layer.backward(cx, saved, &grad_output)?;
        Ok(PassResults { output: output.to_f32()?, grad_input: grad_input.to_f32()? })
    };

    autocast.step(layer, both_passes)?; // warms up, and starts the amax histories
    let start = Instant::now();
    for _ in 0..TIMED_STEPS {
        autocast.step(layer, both_passes)?;
    }
    let step_time = start.elapsed() / TIMED_STEPS;

    // Each dropout has its own random masks, so the layers can only be compared without it.
    let results = autocast.step(layer, |cx| both_passes(&cx.evaluating()))?;
    Ok((results, step_time))
}

/// One layer's mean absolute differences from the `TransformerLayer` in float32, and its speed.
struct Comparison {
    output_error: f32,
    grad_input_error: f32,
    step_time: Duration,
}

fn mean_difference(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32
}

/// Compares the three layers under `recipe`, in the order that `build` returns them.
fn compare(device: &Device, recipe: Option<Recipe>) -> Result<[Comparison; 3]> {
    let (parts, fused, transformer) = build(Scope::new(device, 0))?;
    let (expected, _) = run(device, &transformer, None)?;
    let runs = [run(device, &parts, recipe)?, run(device, &fused, recipe)?, run(device, &transformer, recipe)?];
    Ok(runs.map(|(found, step_time)| Comparison {
        output_error: mean_difference(&found.output, &expected.output),
        grad_input_error: mean_difference(&found.grad_input, &expected.grad_input),
        step_time,
    }))
}

fn fp8_recipe() -> Option<Recipe> {
    DelayedScaling::new(Format::Hybrid).history_len(16).algorithm(AmaxAlgorithm::Max).into()
}

fn main() -> Result<()> {
    let device = Device::auto()?;
    println!("Mean differences from the whole layer in float32, and mean step times:");
    for (precision, recipe) in [("float32", None), ("FP8", fp8_recipe())] {
        for (name, comparison) in ["parts", "fused", "whole"].iter().zip(compare(&device, recipe)?) {
            let Comparison { output_error: output, grad_input_error: gradient, step_time } = comparison;
            println!("{precision:7} {name}: output {output:.1e}, input's gradient {gradient:.1e}, {step_time:.1?}");
        }
    }
    Ok(())
}

#[test]
fn the_three_agree_and_fp8_is_near_but_not_equal() -> Result<()> {
    for (recipe, allowed) in [(None, 0.0..1e-5), (fp8_recipe(), 1e-3..3e-2)] {
        for comparison in compare(&Device::cpu()?, recipe)? {
            let errors = [comparison.output_error, comparison.grad_input_error];
            assert!(errors.iter().all(|error| allowed.contains(error)), "{errors:?} under {recipe:?}");
        }
    }
    Ok(())
}
