//! The operations that users compose their own blocks from. The throughput is in FLOPs for products, and otherwise in
//! the elements of the input.

use criterion::{Criterion, Throughput};
use ottava::Result;
use ottava::ops::Comparison;
use ottava::prelude::*;

use crate::support::{Benchmarks, bench, random, usual_dtype};

type Operation<'a> = &'a dyn Fn() -> Result<Tensor>;

pub fn run(criterion: &mut Criterion, device: &Device) -> Result<()> {
    let scope = Scope::new(device, 0).with_dtype(usual_dtype(device));
    on_logits(&mut criterion.benchmark_group("operations"), &scope)?;
    products(&mut criterion.benchmark_group("batched_matmul"), &scope)
}

fn on_logits(group: &mut Benchmarks<'_>, scope: &Scope) -> Result<()> {
    const VOCABULARY_AXIS: usize = 1;
    let x = &random(scope, &[64, 32_000])?;
    let positive = &ops::abs(x)?;
    let row = &ops::narrow(x, 0, 0..1)?;
    let mask = &ops::compare(x, Comparison::Less, row)?;
    let probabilities = &ops::softmax(x, VOCABULARY_AXIS)?;
    let best = ops::top_k(x, 50, VOCABULARY_AXIS)?;
    let operations: [(&str, Operation<'_>); 19] = [
        ("abs", &|| ops::abs(x)),
        ("tanh", &|| ops::tanh(x)),
        ("exp", &|| ops::exp(x)),
        ("log", &|| ops::log(positive)),
        ("sin", &|| ops::sin(x)),
        ("pow", &|| ops::pow(positive, 1.7)),
        ("soft_cap", &|| ops::soft_cap(x, 30.0)),
        ("soft_cap_backward", &|| ops::soft_cap_backward(x, 30.0, positive)),
        ("divide", &|| ops::divide(x, row)),
        ("compare", &|| ops::compare(x, Comparison::Less, row)),
        ("where", &|| ops::where_(mask, x, row)),
        ("transpose", &|| ops::transpose(x, 0, 1)),
        ("softmax", &|| ops::softmax(x, VOCABULARY_AXIS)),
        ("softmax_of_columns", &|| ops::softmax(x, 0)),
        ("softmax_backward", &|| ops::softmax_backward(probabilities, x, VOCABULARY_AXIS)),
        ("cumsum", &|| ops::cumsum(x, VOCABULARY_AXIS)),
        ("top_k", &|| Ok(ops::top_k(x, 50, VOCABULARY_AXIS)?.values)),
        ("take_along_axis", &|| ops::take_along_axis(x, &best.indices, VOCABULARY_AXIS)),
        ("take_along_axis_backward", &|| {
            ops::take_along_axis_backward(&best.values, &best.indices, x.shape(), VOCABULARY_AXIS)
        }),
    ];
    for (name, operation) in operations {
        bench(group, name, scope.device(), Throughput::Elements(x.shape().elements() as u64), operation);
    }
    Ok(())
}

fn products(group: &mut Benchmarks<'_>, scope: &Scope) -> Result<()> {
    for (count, size) in [(16_384, 4), (1024, 32), (16, 256)] {
        let matrices = &random(scope, &[count, size, size])?;
        let flops = (2 * count * size * size * size) as u64;
        bench(group, &format!("forward/{count}_of_{size}"), scope.device(), Throughput::Elements(flops), || {
            ops::batched_matmul(matrices, matrices)
        });
        bench(group, &format!("backward/{count}_of_{size}"), scope.device(), Throughput::Elements(2 * flops), || {
            ops::batched_matmul_backward(matrices, matrices, matrices)
        });
    }
    Ok(())
}
