//! Criterion benchmarks on the device that `OTTAVA_DEVICE` names, or else the fastest here.

mod experts;
mod invariance;
mod kernels;
mod modules;
mod norm_output;
mod operations;
mod support;
mod tape;

use std::time::Duration;

use criterion::Criterion;
use ottava::{Device, Result};

fn main() -> Result<()> {
    let criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    let mut criterion = criterion.configure_from_args();
    let device = Device::auto()?;
    kernels::run(&mut criterion, &device)?;
    operations::run(&mut criterion, &device)?;
    modules::run(&mut criterion, &device)?;
    experts::run(&mut criterion, &device);
    norm_output::run(&mut criterion, &device);
    invariance::run(&mut criterion, &device);
    tape::run(&mut criterion, &device)?;
    criterion.final_summary();
    Ok(())
}
