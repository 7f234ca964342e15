//! Criterion benchmarks on the device that `OTTAVA_DEVICE` names, or else the fastest here.

mod experts;
mod kernels;
mod modules;
mod norm_output;

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, Throughput};
use ottava::Result;
use ottava::prelude::*;
use ottava::train::Placement;

type Group<'a> = BenchmarkGroup<'a, WallTime>;

/// Each precision's name, dtype and recipe.
fn precisions(device: &Device) -> [(&'static str, DType, Option<Recipe>); 9] {
    let around = preferred(device);
    [
        ("float32", DType::F32, None),
        ("bfloat16", DType::BF16, None),
        ("float16", DType::F16, None),
        ("fp8_hybrid", around, Some(Recipe::delayed(Format::Hybrid))),
        ("fp8_e4m3", around, Some(Recipe::delayed(Format::E4M3))),
        ("fp8_e5m2", around, Some(Recipe::delayed(Format::E5M2))),
        ("fp8_current", around, Some(Recipe::current(Format::Hybrid))),
        ("fp8_block", around, Some(Recipe::block(Format::Hybrid))),
        ("fp8_mxfp8", around, Some(Recipe::mxfp8(Format::Hybrid))),
    ]
}

fn preferred(device: &Device) -> DType {
    if device.card_name().is_some() { DType::BF16 } else { DType::F32 }
}

fn random(scope: &Scope, shape: &[usize]) -> Result<Tensor> {
    scope.parameter("random", shape, Init::Normal(1.0), Placement::default())?.value()
}

/// A GPU's work is queued, so the clock stops only once the device has caught up.
fn time<T>(device: &Device, runs: u64, mut work: impl FnMut() -> Result<T>) -> Result<Duration> {
    device.synchronize()?;
    let start = Instant::now();
    (0..runs).try_for_each(|_| work().map(|result| drop(black_box(result))))?;
    device.synchronize().map(|()| start.elapsed())
}

fn bench<T>(
    group: &mut Group<'_>,
    name: &str,
    device: &Device,
    throughput: Throughput,
    mut work: impl FnMut() -> Result<T>,
) {
    group
        .throughput(throughput)
        .bench_function(name, |bencher| bencher.iter_custom(|runs| time(device, runs, &mut work).unwrap()));
}

fn main() -> Result<()> {
    let criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    let mut criterion = criterion.configure_from_args();
    let device = Device::auto()?;
    kernels::all(&mut criterion, &device)?;
    modules::all(&mut criterion, &device)?;
    experts::all(&mut criterion, &device);
    norm_output::all(&mut criterion, &device);
    criterion.final_summary();
    Ok(())
}
