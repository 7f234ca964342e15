//! A gathered norm output against an ungathered one and a gather of its own, on two ranks. The throughput is in tokens.

use std::time::Duration;

use criterion::{Criterion, Throughput};
use ottava::Result;
use ottava::prelude::*;

use crate::support::{random, time, usual_dtype};

const SEQUENCE: usize = 1024;
const BATCH: usize = 2;
const HIDDEN: usize = 512;

pub fn run(criterion: &mut Criterion, device: &Device) {
    let mut group = criterion.benchmark_group("norm_output");
    group.throughput(Throughput::Elements((SEQUENCE * BATCH) as u64));
    for (precision, recipe) in [("plain", None), ("fp8_hybrid", Some(Recipe::delayed(Format::Hybrid)))] {
        for (name, form) in [("gathered", NormOutput::Gathered), ("ungathered_and_gather", NormOutput::Ungathered)] {
            let slowest_rank_time = |runs| {
                Mesh::run(device, &[("tensor", 2)], |mesh| time_steps(mesh, form, recipe, runs))
                    .unwrap()
                    .into_iter()
                    .max()
            };
            group.bench_function(format!("{name}/{precision}"), |bencher| {
                bencher.iter_custom(|runs| slowest_rank_time(runs).unwrap_or_default())
            });
        }
    }
}

/// Both forms end with the whole sequence's norm output on each rank, and take each rank's gradient for all of it.
fn time_steps(mesh: &Mesh, form: NormOutput, recipe: Option<Recipe>, runs: u64) -> Result<Duration> {
    let device = mesh.device();
    let group = mesh.group("tensor")?;
    let scope = Scope::new(device, 0).with_dtype(usual_dtype(device));
    let autocast = Autocast::new(device, recipe)?;
    let module = LayerNormLinear::builder(HIDDEN, HIDDEN)
        .norm_output(form)
        .column_parallel(Parallel::sequence(group.clone()))
        .build(scope.clone())?;
    let input = random(&scope, &[group.shard(SEQUENCE).len(), BATCH, HIDDEN])?;
    let step = || {
        autocast.step(&module, |cx| {
            let cx = &cx.with_batch(Batch::default().sequence_length(SEQUENCE));
            let (outputs, saved) = module.forward_with(cx, &input)?;
            let mut norm_output = outputs.norm_output.expect("it was asked for");
            if form == NormOutput::Ungathered {
                let gathered = cx.group(&group).all_gather(&norm_output, 0, SEQUENCE)?.wait()?;
                norm_output = cx.group(&group).reduce_scatter(&gathered, 0)?.wait()?;
            }
            module.backward_with(cx, saved, OutputGradients::new(&outputs.output).norm_output(&norm_output))
        })
    };
    step()?; // warms up
    time(device, runs, step)
}
