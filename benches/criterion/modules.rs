//! A training step of each module in each precision. The throughput is in tokens.

use criterion::{Criterion, Throughput};
use ottava::Result;
use ottava::prelude::*;

use crate::support::{Precision, bench, precisions, random, training_step};

const SEQUENCE: usize = 256;
const BATCH: usize = 2;
const HIDDEN: usize = 512;

pub fn run(criterion: &mut Criterion, device: &Device) -> Result<()> {
    bench_precisions(criterion, device, "Linear", |scope| Linear::builder(HIDDEN, 4 * HIDDEN).build(scope))?;
    bench_precisions(criterion, device, "LayerNormLinear", |scope| {
        LayerNormLinear::builder(HIDDEN, 4 * HIDDEN).build(scope)
    })?;
    bench_precisions(criterion, device, "Mlp", |scope| Mlp::builder(HIDDEN, 4 * HIDDEN).build(scope))?;
    bench_precisions(criterion, device, "LayerNormMlp", |scope| {
        LayerNormMlp::builder(HIDDEN, 4 * HIDDEN).build(scope)
    })?;
    bench_precisions(criterion, device, "MultiheadAttention", |scope| {
        MultiheadAttention::builder(HIDDEN, 8).build(scope)
    })?;
    bench_precisions(criterion, device, "TransformerLayer", |scope| {
        TransformerLayer::builder(HIDDEN, 4 * HIDDEN, 8).build(scope)
    })?;
    bench_precisions(criterion, device, "Moe", |scope| Moe::builder(HIDDEN, HIDDEN, Experts::new(4, 2)).build(scope))?;
    bench_precisions(criterion, device, "Lora", |scope| {
        let linear = Linear::builder(HIDDEN, 4 * HIDDEN).build(scope.clone())?;
        linear.set_frozen(true);
        Lora::builder(16).attach(&linear, None, scope.clone())?;
        Ok(linear)
    })
}

fn bench_precisions<L: Layer>(
    criterion: &mut Criterion,
    device: &Device,
    name: &str,
    build: impl Fn(Scope) -> Result<L>,
) -> Result<()> {
    let mut group = criterion.benchmark_group(name);
    for Precision { name: precision, dtype, recipe } in precisions(device) {
        let scope = Scope::new(device, 0).with_dtype(dtype);
        let layer = build(scope.clone())?;
        let input = random(&scope, &[SEQUENCE, BATCH, HIDDEN])?;
        let autocast = Autocast::new(device, recipe)?;
        let parameters = layer.parameters();
        bench(&mut group, precision, device, Throughput::Elements((SEQUENCE * BATCH) as u64), || {
            // As after an update, so that the step casts its weights under every recipe.
            parameters.clear_gradients();
            for parameter in parameters.iter().filter(|parameter| !parameter.is_frozen()) {
                parameter.set_value(&parameter.value()?)?;
            }
            training_step(&autocast, &layer, &input)
        });
    }
    Ok(())
}
