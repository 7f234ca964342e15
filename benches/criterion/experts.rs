//! Eight experts with top-2, against a dense MLP with the same operations per token. The throughput is in tokens.

use criterion::{Criterion, Throughput};
use ottava::Result;
use ottava::modules::Scoring;
use ottava::prelude::*;

use crate::support::{Benchmarks, Precision, precisions, random, time, training_step};

const TOKENS: usize = 2048;
const HIDDEN: usize = 768;
const FFN_HIDDEN: usize = 3072;

pub fn run(criterion: &mut Criterion, device: &Device) {
    let mut group = criterion.benchmark_group("Experts");
    group.throughput(Throughput::Elements(TOKENS as u64));
    for Precision { name: precision, dtype, recipe } in precisions(device) {
        // Of the FP8 recipes, only delayed scaling casts the weights in each step without an update.
        if !["float32", "fp8_hybrid"].contains(&precision) {
            continue;
        }
        let scope = Scope::new(device, 0).with_dtype(dtype);
        bench_steps(&mut group, &format!("dense/{precision}"), &scope, recipe, |scope| {
            Mlp::builder(HIDDEN, 2 * FFN_HIDDEN).build(scope)
        });
        bench_steps(&mut group, &format!("moe/{precision}"), &scope, recipe, |scope| {
            Moe::builder(HIDDEN, FFN_HIDDEN, Experts::new(8, 2)).build(scope)
        });
    }
    bench_routing(&mut group, device).unwrap();
}

/// DeepSeek-V3's choice of 8 from 256 experts, and the update of its selection bias.
fn bench_routing(group: &mut Benchmarks<'_>, device: &Device) -> Result<()> {
    let scope = Scope::new(device, 0);
    let builder = Router::builder(HIDDEN, 256, 8).scoring(Scoring::Sigmoid).group_limit(8, 4).selection_bias(true);
    let router = builder.build(scope.clone())?;
    let input = random(&scope, &[TOKENS, HIDDEN])?;
    let cx = Autocast::new(device, None)?.begin().context(Batch::default());
    let route = || {
        let (routing, _) = router.forward(&cx, &input)?;
        routing.load.map_or(Ok(()), |load| router.update_selection_bias(&load, 1e-3))
    };
    group.bench_function("group_limited_routing", |bencher| {
        bencher.iter_custom(|runs| time(device, runs, route).unwrap());
    });
    Ok(())
}

/// The layer is large, so it is built only if its benchmark runs.
fn bench_steps<L: Layer>(
    group: &mut Benchmarks<'_>,
    name: &str,
    scope: &Scope,
    recipe: Option<Recipe>,
    build: impl Fn(Scope) -> Result<L>,
) {
    let device = scope.device();
    let mut built = None;
    let input = random(scope, &[TOKENS, HIDDEN]).unwrap();
    let autocast = Autocast::new(device, recipe).unwrap();
    let step = |layer: &L| {
        layer.clear_gradients();
        training_step(&autocast, layer, &input)
    };
    let build_and_warm_up = || {
        let layer = build(scope.clone()).unwrap();
        time(device, 2, || step(&layer)).unwrap();
        layer
    };
    group.bench_function(name, |bencher| {
        let layer = built.get_or_insert_with(build_and_warm_up);
        bencher.iter_custom(|runs| time(device, runs, || step(layer)).unwrap());
    });
}
