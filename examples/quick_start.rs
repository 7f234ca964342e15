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
const INPUT: [usize; 3] = [32, 2, HIDDEN]; // [sequence, batch, hidden]
const DROPOUT: f32 = 0.1; // the default of `TransformerLayer`
const TIMED_STEPS: u32 = 10;

/// Causal attention on one tensor, which holds a query, a key and a value for each head in turn.
struct Attention(DotProductAttention);

impl Module for Attention {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl Layer for Attention {
    type Saved = DotProductAttentionSaved;

    fn forward(&self, cx: &Context, qkv: &Tensor) -> Result<(Tensor, Self::Saved)> {
        let by_head = qkv.reshape(&[INPUT[0], INPUT[1], HEADS, 3 * HIDDEN / HEADS])?;
        let parts = ops::split(&by_head, 3, &[HIDDEN / HEADS; 3])?;
        self.0.forward(cx, [&parts[0], &parts[1], &parts[2]], &AttentionInputs::default())
    }

    fn backward(&self, cx: &Context, saved: Self::Saved, gradient: &Tensor) -> Result<Tensor> {
        let of = self.0.backward(cx, saved, gradient)?;
        ops::split_backward(&[of.query, of.key, of.value], 3)?.reshape(&[INPUT[0], INPUT[1], 3 * HIDDEN])
    }
}

/// The layer from parts, from fused modules and whole, with the same weights. A tuple runs its layers in order.
fn build(scope: Scope) -> Result<(impl Layer, impl Layer, TransformerLayer)> {
    let norm = |name| LayerNorm::builder(HIDDEN).build(scope.at(name));
    let dropout = |name| Dropout::new(scope.at(name), DROPOUT);
    // Clones share their parameters, so the first two layers can use the same projection.
    let core =
        DotProductAttention::builder(HEADS, HIDDEN / HEADS).attention_dropout(DROPOUT).build(scope.at("core"))?;
    let projection = Linear::builder(HIDDEN, HIDDEN).build(scope.at("projection"))?;
    let attend = || dropout("attention_dropout").map(|dropout| (Attention(core.clone()), projection.clone(), dropout));

    let qkv = Linear::builder(HIDDEN, 3 * HIDDEN).build(scope.at("qkv"))?;
    let mlp = Mlp::builder(HIDDEN, FFN_HIDDEN).build(scope.at("mlp"))?;
    let parts = (Skip((norm("norm1")?, qkv, attend()?)), Skip((norm("norm2")?, mlp, dropout("mlp_dropout")?)));

    let norm_qkv = LayerNormLinear::builder(HIDDEN, 3 * HIDDEN).build(scope.at("norm_qkv"))?;
    let norm_mlp = LayerNormMlp::builder(HIDDEN, FFN_HIDDEN).build(scope.at("norm_mlp"))?;
    let fused = (Skip((norm_qkv, attend()?)), Skip((norm_mlp, dropout("mlp_dropout")?)));

    let whole = TransformerLayer::builder(HIDDEN, FFN_HIDDEN, HEADS).fuse_qkv_params(true).build(scope.at("whole"))?;
    for copies in [parts.parameters(), fused.parameters()] {
        // The names differ, but all three list their parameters in the same order.
        copies.iter().zip(whole.parameters()).try_for_each(|(copy, original)| copy.set_value(&original.value()?))?;
    }
    Ok((parts, fused, whole))
}

/// The output and the input's gradient, and the mean time of a training step.
fn run(device: &Device, layer: &impl Layer, recipe: Option<Recipe>) -> Result<([Vec<f32>; 2], Duration)> {
    let autocast = Autocast::new(device, recipe)?;
    let random = |seed| ops::random_normal(device, &INPUT, DType::F32, seed);
    let input = random(0)?;
    let of_output = random(1)?;
    let both_passes = |cx: &Context| {
        let (output, saved) = layer.forward(cx, &input)?;
        Ok([output.to_f32()?, layer.backward(cx, saved, &of_output)?.to_f32()?])
    };
    autocast.step(layer, both_passes)?; // warms up, and starts the amax histories
    let start = Instant::now();
    for _ in 0..TIMED_STEPS {
        autocast.step(layer, both_passes)?;
    }
    let time = start.elapsed() / TIMED_STEPS;
    // Each dropout draws its own masks, so the layers can only be compared without it.
    Ok((autocast.step(layer, |cx| both_passes(&cx.evaluating()))?, time))
}

/// For each layer: how far its output and its input's gradient are from the whole layer's in float32, and its time.
fn compare(device: &Device, recipe: Option<Recipe>) -> Result<[([f32; 2], Duration); 3]> {
    let (parts, fused, whole) = build(Scope::new(device, 0))?;
    let (expected, _) = run(device, &whole, None)?;
    let gap = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32;
    let runs = [run(device, &parts, recipe)?, run(device, &fused, recipe)?, run(device, &whole, recipe)?];
    Ok(runs.map(|(found, time)| ([gap(&found[0], &expected[0]), gap(&found[1], &expected[1])], time)))
}

fn fp8() -> Option<Recipe> {
    DelayedScaling::new(Format::Hybrid).history_len(16).algorithm(AmaxAlgorithm::Max).into()
}

fn main() -> Result<()> {
    let device = Device::auto()?;
    println!("Mean differences from the whole layer in float32, and mean step times:");
    for (precision, recipe) in [("float32", None), ("FP8", fp8())] {
        for (name, ([output, gradient], time)) in ["parts", "fused", "whole"].iter().zip(compare(&device, recipe)?) {
            println!("{precision:7} {name}: output {output:.1e}, input's gradient {gradient:.1e}, {time:.1?}");
        }
    }
    Ok(())
}

#[test]
fn the_three_agree_and_fp8_is_near_but_not_equal() -> Result<()> {
    for (recipe, allowed) in [(None, 0.0..1e-5), (fp8(), 1e-3..3e-2)] {
        for (gaps, _) in compare(&Device::cpu()?, recipe)? {
            assert!(gaps.iter().all(|gap| allowed.contains(gap)), "{gaps:?} under {recipe:?}");
        }
    }
    Ok(())
}
