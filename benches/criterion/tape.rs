//! A `TransformerLayer`'s training step on a tape, beside its direct use. The throughput is in tokens.

use criterion::{Criterion, Throughput};
use ottava::Result;
use ottava::prelude::*;

use crate::support::{bench, random, training_step, usual_dtype};

/// The tape's cost is per call, so it would show in the small layer.
const HIDDEN_SIZES: [usize; 2] = [64, 768];
const HEAD_DIM: usize = 64;
const SEQUENCE: usize = 128;

pub fn run(criterion: &mut Criterion, device: &Device) -> Result<()> {
    let mut group = criterion.benchmark_group("tape");
    for hidden in HIDDEN_SIZES {
        let scope = Scope::new(device, 0).with_dtype(usual_dtype(device));
        let layer = TransformerLayer::builder(hidden, 4 * hidden, hidden / HEAD_DIM).build(scope.clone())?;
        let input = random(&scope, &[SEQUENCE, 1, hidden])?;
        let autocast = Autocast::new(device, Recipe::delayed(Format::Hybrid))?;
        let tokens = || Throughput::Elements(SEQUENCE as u64);

        bench(&mut group, &format!("direct/{hidden}"), device, tokens(), || training_step(&autocast, &layer, &input));
        bench(&mut group, &format!("taped/{hidden}"), device, tokens(), || {
            autocast.step(&layer, |cx| {
                let tape = Tape::new(cx);
                let input = tape.input(&input)?;
                let output = tape.forward(&layer, &input)?;
                tape.backward_with(&[(&output, output.value())])?.of(&input)
            })
        });
    }
    Ok(())
}
