//! Trains a stack of layers as a pipeline of two ranks, and compares with one rank that holds them all.
//!
//! Each stage runs one forward and one backward pass in turn (1F1B), so it holds only as many micro-batches as there
//! are stages from it to the end.

use std::collections::VecDeque;

use ottava::Result;
use ottava::plan::{Workload, balanced_split};
use ottava::prelude::*;

const LAYERS: usize = 5;
const MICRO_BATCHES: usize = 6;
const STEPS: usize = 8;
const SHAPE: [usize; 3] = [24, 2, 32];

fn main() -> Result<()> {
    let device = Device::auto()?;
    let [alone, piped] = [1, 2].map(|stages| losses(&device, stages));
    for (step, (alone, piped)) in alone?.iter().zip(piped?).enumerate() {
        println!("step {step}: loss {piped:.4} on two stages, and {alone:.4} on one");
    }
    Ok(())
}

/// One for each step.
fn losses(device: &Device, stages: usize) -> Result<Vec<f32>> {
    Ok(Mesh::run(device, &[("pipeline", stages)], train)?.swap_remove(stages - 1))
}

fn train(mesh: &Mesh) -> Result<Vec<f32>> {
    let device = mesh.device();
    let group = mesh.group("pipeline")?;
    let builder = TransformerLayer::builder(SHAPE[2], 96, 4);
    let time = builder.cost(&Workload::new(SHAPE[0], SHAPE[1]))?.forward_flops;
    let own = balanced_split(&[time; LAYERS], group.size())?.swap_remove(group.rank());
    // A layer's path decides its weights and its dropout, whichever rank holds it.
    let layers = own.map(|index| builder.clone().build(Scope::new(device, 0).at("layers").at(index)));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let autocast = Autocast::new(device, Recipe::delayed(Format::Hybrid))?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&layers)])?;
    let step = |_| {
        let step = autocast.begin();
        let loss = run_schedule(&step, device, &group, &layers)?;
        step.finish(&layers)?;
        optimizer.step(3e-3).map(|_| loss)
    };
    (0..STEPS).map(step).collect()
}

/// The last stage returns the mean square of its outputs, which is the loss.
fn run_schedule(step: &Step, device: &Device, group: &Group, layers: &[TransformerLayer]) -> Result<f32> {
    let earlier = group.rank().checked_sub(1);
    let later = Some(group.rank() + 1).filter(|&rank| rank < group.size());
    // Sending and receiving in one call keeps two neighbours from waiting for each other.
    let swap = |neighbour: Option<usize>, sent: Option<&Tensor>, receives: bool| -> Result<Option<Tensor>> {
        let sends = Vec::from_iter(neighbour.zip(sent));
        let sources = Vec::from_iter(neighbour.filter(|_| receives));
        Ok(group.transfer(device, &sends, &sources)?.wait()?.pop())
    };
    let ahead = group.size() - 1 - group.rank();
    let mut in_flight = VecDeque::new();
    let mut loss = 0.0;
    let mut for_earlier = None;
    for turn in 0..MICRO_BATCHES + ahead {
        let goes_forward = turn < MICRO_BATCHES;
        let goes_backward = turn >= ahead;
        let received = swap(earlier, for_earlier.take().as_ref(), goes_forward)?;
        let mut output = None;
        if goes_forward {
            let cx = step.context(Batch::default());
            let mut saved = Vec::new();
            let mut hidden = received.map_or_else(|| data(device, turn), Ok)?;
            for layer in layers {
                let (next, kept) = layer.forward(&cx, &hidden)?;
                hidden = next;
                saved.push(kept);
            }
            in_flight.push_back((cx, saved));
            output = Some(hidden);
        }
        let gradient = match (swap(later, output.as_ref(), goes_backward)?, output) {
            (None, Some(output)) if later.is_none() => {
                loss += ops::mean(&ops::multiply(&output, &output)?, None)?.to_scalar()? / MICRO_BATCHES as f32;
                Some(ops::scale(&output, 2.0 / (MICRO_BATCHES * output.shape().elements()) as f32)?)
            }
            (received, _) => received,
        };
        if let Some(gradient) = gradient {
            let (cx, saved) = in_flight.pop_front().expect("its forward pass came first");
            let mut back = layers.iter().zip(saved).rev();
            for_earlier =
                Some(back.try_fold(gradient, |gradient, (layer, kept)| layer.backward(&cx, kept, &gradient))?);
        }
    }
    swap(earlier, for_earlier.as_ref(), false).map(|_| loss)
}

fn data(device: &Device, micro_batch: usize) -> Result<Tensor> {
    let values: Vec<f32> =
        (0..SHAPE.iter().product()).map(|index: usize| ((index * (micro_batch + 1)) as f32).sin()).collect();
    Tensor::from_slice(device, &SHAPE, &values)
}

#[test]
fn any_number_of_stages_gives_the_bits_of_one_rank() -> Result<()> {
    let device = Device::cpu()?;
    let alone = losses(&device, 1)?;
    assert!(alone[STEPS - 1] < 0.9 * alone[0], "{alone:?}");
    for stages in 2..=4 {
        assert_eq!(losses(&device, stages)?, alone);
    }
    Ok(())
}
