//! A gathered norm output against an ungathered one and a gather of its own, on two ranks. The throughput is in tokens.

use super::*;

const SHAPE: [usize; 3] = [1024, 2, 512];

pub fn all(criterion: &mut Criterion, device: &Device) {
    let mut group = criterion.benchmark_group("norm_output");
    group.throughput(Throughput::Elements((SHAPE[0] * SHAPE[1]) as u64));
    for (precision, recipe) in [("plain", None), ("fp8_hybrid", Some(Recipe::delayed(Format::Hybrid)))] {
        for (name, form) in [("gathered", NormOutput::Gathered), ("ungathered_and_gather", NormOutput::Ungathered)] {
            let slowest = |runs| {
                Mesh::run(device, &[("tensor", 2)], |mesh| steps(mesh, form, recipe, runs)).unwrap().into_iter().max()
            };
            group.bench_function(format!("{name}/{precision}"), |bencher| {
                bencher.iter_custom(|runs| slowest(runs).unwrap_or_default())
            });
        }
    }
}

/// Both forms end with the whole sequence's norm output on each rank, and take each rank's gradient for all of it.
fn steps(mesh: &Mesh, form: NormOutput, recipe: Option<Recipe>, runs: u64) -> Result<Duration> {
    let device = mesh.device();
    let ranks = mesh.group("tensor")?;
    let [length, batch, hidden] = SHAPE;
    let scope = Scope::new(device, 0).with_dtype(preferred(device));
    let autocast = Autocast::new(device, recipe)?;
    let module = LayerNormLinear::builder(hidden, hidden)
        .norm_output(form)
        .column_parallel(Parallel::sequence(ranks.clone()))
        .build(scope.clone())?;
    let input = random(&scope, &[ranks.shard(length).len(), batch, hidden])?;
    let step = || {
        autocast.step(&module, |cx| {
            let cx = &cx.with_batch(Batch::default().sequence_length(length));
            let (outputs, saved) = module.forward_with(cx, &input)?;
            let mut normed = outputs.norm_output.expect("it was asked for");
            if form == NormOutput::Ungathered {
                let whole = cx.group(&ranks).all_gather(&normed, 0, length)?.wait()?;
                normed = cx.group(&ranks).reduce_scatter(&whole, 0)?.wait()?;
            }
            module.backward_with(cx, saved, OutputGradients::new(&outputs.output).norm_output(&normed))
        })
    };
    step().and_then(|_| time(device, runs, step))
}
