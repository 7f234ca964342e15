//! What the benchmarks share: the precisions, random inputs and timing.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Throughput};
use ottava::Result;
use ottava::prelude::*;

pub type Benchmarks<'a> = BenchmarkGroup<'a, WallTime>;

pub struct Precision {
    pub name: &'static str,
    /// That of parameters and activations, also around FP8 GEMMs.
    pub dtype: DType,
    pub recipe: Option<Recipe>,
}

pub fn precisions(device: &Device) -> [Precision; 11] {
    let plain = |name, dtype| Precision { name, dtype, recipe: None };
    let fp8 = |name, recipe| Precision { name, dtype: usual_dtype(device), recipe: Some(recipe) };
    [
        plain("float32", DType::F32),
        plain("bfloat16", DType::BF16),
        plain("float16", DType::F16),
        fp8("fp8_hybrid", Recipe::delayed(Format::Hybrid)),
        fp8("fp8_e4m3", Recipe::delayed(Format::E4M3)),
        fp8("fp8_e5m2", Recipe::delayed(Format::E5M2)),
        fp8("fp8_current", Recipe::current(Format::Hybrid)),
        fp8("fp8_block", Recipe::block(Format::Hybrid)),
        fp8("fp8_mxfp8", Recipe::mxfp8(Format::Hybrid)),
        fp8("nvfp4", Recipe::nvfp4()),
        fp8("mxfp4", Recipe::mxfp4()),
    ]
}

/// bfloat16 on a GPU, and float32 on a CPU.
pub fn usual_dtype(device: &Device) -> DType {
    if device.card_name().is_some() { DType::BF16 } else { DType::F32 }
}

/// Standard normal values, in the scope's dtype.
pub fn random(scope: &Scope, shape: &[usize]) -> Result<Tensor> {
    scope.parameter("random", shape, Init::Normal(1.0), Placement::default())?.value()
}

/// One training step, in which the output also serves as its own gradient.
pub fn training_step(autocast: &Autocast, layer: &impl Layer, input: &Tensor) -> Result<Tensor> {
    autocast.step(layer, |cx| {
        let (output, saved) = layer.forward(cx, input)?;
        layer.backward(cx, saved, &output)
    })
}

/// The total time of `runs` calls. A GPU's work is queued, so the clock stops only once the device has caught up.
pub fn time<T>(device: &Device, runs: u64, mut work: impl FnMut() -> Result<T>) -> Result<Duration> {
    device.synchronize()?;
    let start = Instant::now();
    for _ in 0..runs {
        black_box(work()?);
    }
    device.synchronize()?;
    Ok(start.elapsed())
}

pub fn bench<T>(
    group: &mut Benchmarks<'_>,
    name: &str,
    device: &Device,
    throughput: Throughput,
    mut work: impl FnMut() -> Result<T>,
) {
    group.throughput(throughput);
    group.bench_function(name, |bencher| bencher.iter_custom(|runs| time(device, runs, &mut work).unwrap()));
}
