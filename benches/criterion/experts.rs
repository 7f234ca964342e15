//! Eight experts with top-2, against a dense MLP with the same operations per token. The throughput is in tokens.

use super::*;

const TOKENS: usize = 2048;
const HIDDEN: usize = 768;
const INNER: usize = 3072;

pub fn all(criterion: &mut Criterion, device: &Device) {
    let mut group = criterion.benchmark_group("Experts");
    group.throughput(Throughput::Elements(TOKENS as u64));
    // Only delayed scaling casts the weights in each step without an update.
    let chosen = precisions(device).into_iter().filter(|each| ["float32", "fp8_hybrid"].contains(&each.0));
    for (precision, dtype, recipe) in chosen {
        let scope = Scope::new(device, 0).with_dtype(dtype);
        steps(&mut group, &format!("dense/{precision}"), &scope, recipe, |scope| {
            Mlp::builder(HIDDEN, 2 * INNER).build(scope)
        });
        steps(&mut group, &format!("moe/{precision}"), &scope, recipe, |scope| {
            Moe::builder(HIDDEN, INNER, Experts::new(8, 2)).build(scope)
        });
    }
}

/// The layer is large, so it is built only if its benchmark runs.
fn steps<L: Layer>(
    group: &mut Group<'_>,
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
        autocast
            .step(layer, |cx| layer.forward(cx, &input).and_then(|(output, saved)| layer.backward(cx, saved, &output)))
    };
    let warm = || build(scope.clone()).and_then(|layer| time(device, 2, || step(&layer)).map(|_| layer)).unwrap();
    group.bench_function(name, |bencher| {
        let layer = built.get_or_insert_with(warm);
        bencher.iter_custom(|runs| time(device, runs, || step(layer)).unwrap());
    });
}
