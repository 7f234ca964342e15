//! A training step of each module in each precision. The throughput is in tokens.

use super::*;

const SHAPE: [usize; 3] = [256, 2, 512];
const HIDDEN: usize = SHAPE[2];

pub fn all(criterion: &mut Criterion, device: &Device) -> Result<()> {
    each_precision(criterion, device, "Linear", |scope| Linear::builder(HIDDEN, 4 * HIDDEN).build(scope))?;
    each_precision(criterion, device, "LayerNormLinear", |scope| {
        LayerNormLinear::builder(HIDDEN, 4 * HIDDEN).build(scope)
    })?;
    each_precision(criterion, device, "Mlp", |scope| Mlp::builder(HIDDEN, 4 * HIDDEN).build(scope))?;
    each_precision(criterion, device, "LayerNormMlp", |scope| LayerNormMlp::builder(HIDDEN, 4 * HIDDEN).build(scope))?;
    each_precision(criterion, device, "MultiheadAttention", |scope| {
        MultiheadAttention::builder(HIDDEN, 8).build(scope)
    })?;
    each_precision(criterion, device, "TransformerLayer", |scope| {
        TransformerLayer::builder(HIDDEN, 4 * HIDDEN, 8).build(scope)
    })?;
    each_precision(criterion, device, "Moe", |scope| Moe::builder(HIDDEN, HIDDEN, Experts::new(4, 2)).build(scope))?;
    each_precision(criterion, device, "Lora", |scope| {
        let linear = Linear::builder(HIDDEN, 4 * HIDDEN).build(scope.clone())?;
        linear.set_frozen(true);
        Lora::builder(16).attach(&linear, None, scope.clone()).map(|_| linear)
    })
}

fn each_precision<L: Layer>(
    criterion: &mut Criterion,
    device: &Device,
    name: &str,
    build: impl Fn(Scope) -> Result<L>,
) -> Result<()> {
    let mut group = criterion.benchmark_group(name);
    for (precision, dtype, recipe) in precisions(device) {
        let scope = Scope::new(device, 0).with_dtype(dtype);
        let layer = build(scope.clone())?;
        let input = random(&scope, &SHAPE)?;
        let autocast = Autocast::new(device, recipe)?;
        let parameters = layer.parameters();
        bench(&mut group, precision, device, Throughput::Elements((SHAPE[0] * SHAPE[1]) as u64), || {
            // As after an update, so that the step casts its weights under every recipe.
            parameters.clear_gradients();
            parameters.iter().filter(|each| !each.is_frozen()).try_for_each(|each| each.set_value(&each.value()?))?;
            autocast.step(&layer, |cx| {
                layer.forward(cx, &input).and_then(|(output, saved)| layer.backward(cx, saved, &output))
            })
        });
    }
    Ok(())
}
