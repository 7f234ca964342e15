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
const SEQUENCE: usize = 24;
const BATCH: usize = 2;
const HIDDEN: usize = 32;

fn main() -> Result<()> {
    let device = Device::auto()?;
    let single_stage = losses(&device, 1)?;
    let pipelined = losses(&device, 2)?;
    for step in 0..STEPS {
        println!("step {step}: loss {:.4} on two stages, and {:.4} on one", pipelined[step], single_stage[step]);
    }
    Ok(())
}

/// The loss of each step, which only the last stage knows.
fn losses(device: &Device, stages: usize) -> Result<Vec<f32>> {
    Ok(Mesh::run(device, &[("pipeline", stages)], train)?.swap_remove(stages - 1))
}

fn train(mesh: &Mesh) -> Result<Vec<f32>> {
    let device = mesh.device();
    let group = mesh.group("pipeline")?;
    let builder = TransformerLayer::builder(HIDDEN, 96, 4);
    let layer_flops = builder.cost(&Workload::new(SEQUENCE, BATCH))?.forward_flops;
    let mut layers = Vec::new();
    for index in balanced_split(&[layer_flops; LAYERS], group.size())?.swap_remove(group.rank()) {
        // A layer's path decides its weights and its dropout, whichever rank holds it.
        layers.push(builder.clone().build(Scope::new(device, 0).at("layers").at(index))?);
    }
    let stage = Stage { device, group: &group, layers: &layers };

    let autocast = Autocast::new(device, Recipe::delayed(Format::Hybrid))?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&layers)])?;
    let mut losses = Vec::new();
    for _ in 0..STEPS {
        let step = autocast.begin();
        losses.push(stage.run_schedule(&step)?);
        step.finish(&layers)?;
        optimizer.step(3e-3)?;
    }
    Ok(losses)
}

/// This rank's part of the pipeline.
struct Stage<'a> {
    device: &'a Device,
    group: &'a Group,
    layers: &'a [TransformerLayer],
}

/// A micro-batch between its forward and its backward pass.
struct InFlight {
    cx: Context,
    /// One for each of the stage's layers.
    saved: Vec<<TransformerLayer as Layer>::Saved>,
}

impl Stage<'_> {
    /// Runs all micro-batches. The last stage returns the mean square of its outputs, which is the loss.
    fn run_schedule(&self, step: &Step) -> Result<f32> {
        // A stage runs this many forward passes more before its first gradient can come back.
        let warmup_turns = self.group.size() - 1 - self.group.rank();
        let is_last_stage = warmup_turns == 0;
        let previous_rank = self.group.rank().checked_sub(1);
        let next_rank = if is_last_stage { None } else { Some(self.group.rank() + 1) };

        let mut in_flight = VecDeque::new();
        let mut loss = 0.0;
        let mut grad_input = None;
        for turn in 0..MICRO_BATCHES + warmup_turns {
            let has_forward = turn < MICRO_BATCHES;
            let has_backward = turn >= warmup_turns;

            let received_input = self.exchange(previous_rank, grad_input.take().as_ref(), has_forward)?;
            let mut output = None;
            if has_forward {
                let input = match received_input {
                    Some(input) => input,
                    None => micro_batch(self.device, turn)?,
                };
                let (stage_output, pending) = self.forward(step, input)?;
                in_flight.push_back(pending);
                output = Some(stage_output);
            }

            let mut grad_output = self.exchange(next_rank, output.as_ref(), has_backward)?;
            if is_last_stage && let Some(output) = output {
                loss += ops::mean(&ops::multiply(&output, &output)?, None)?.to_scalar()? / MICRO_BATCHES as f32;
                grad_output = Some(ops::scale(&output, 2.0 / (MICRO_BATCHES * output.shape().elements()) as f32)?);
            }
            if let Some(grad_output) = grad_output {
                let oldest = in_flight.pop_front().expect("its forward pass came first");
                grad_input = Some(self.backward(oldest, grad_output)?);
            }
        }

        // The last gradient is still to be sent, and no input is left to receive.
        let should_receive = false;
        self.exchange(previous_rank, grad_input.as_ref(), should_receive)?;
        Ok(loss)
    }

    /// Sends to `peer` and receives from it in one call, which keeps two neighbours from waiting for each other.
    fn exchange(&self, peer: Option<usize>, outgoing: Option<&Tensor>, should_receive: bool) -> Result<Option<Tensor>> {
        let sends = Vec::from_iter(peer.zip(outgoing));
        let sources = if should_receive { Vec::from_iter(peer) } else { Vec::new() };
        Ok(self.group.transfer(self.device, &sends, &sources)?.wait()?.pop())
    }

    fn forward(&self, step: &Step, input: Tensor) -> Result<(Tensor, InFlight)> {
        let cx = step.context(Batch::default());
        let mut saved = Vec::new();
        let mut hidden = input;
        for layer in self.layers {
            let (output, layer_saved) = layer.forward(&cx, &hidden)?;
            hidden = output;
            saved.push(layer_saved);
        }
        Ok((hidden, InFlight { cx, saved }))
    }

    fn backward(&self, InFlight { cx, saved }: InFlight, grad_output: Tensor) -> Result<Tensor> {
        let mut gradient = grad_output;
        for (layer, layer_saved) in self.layers.iter().zip(saved).rev() {
            gradient = layer.backward(&cx, layer_saved, &gradient)?;
        }
        Ok(gradient)
    }
}

/// The first stage's input, which is the same in every step.
fn micro_batch(device: &Device, number: usize) -> Result<Tensor> {
    let values: Vec<f32> = (0..SEQUENCE * BATCH * HIDDEN).map(|index| ((index * (number + 1)) as f32).sin()).collect();
    Tensor::from_slice(device, &[SEQUENCE, BATCH, HIDDEN], &values)
}

#[test]
fn any_number_of_stages_gives_the_bits_of_one_rank() -> Result<()> {
    let device = Device::cpu()?;
    let single_stage = losses(&device, 1)?;
    assert!(single_stage[STEPS - 1] < 0.9 * single_stage[0], "{single_stage:?}");
    for stages in 2..=4 {
        assert_eq!(losses(&device, stages)?, single_stage);
    }
    Ok(())
}
