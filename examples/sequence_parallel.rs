//! Teaches one transformer layer to negate its input, in FP8, on ranks that each hold a part of the sequence.
//!
//! They are two threads, or the processes of a launcher such as mpirun.

use ottava::CpuOptions;
use ottava::comm::{Launcher, MeshOptions, Reduction, World};
use ottava::prelude::*;

const SEQUENCE: usize = 33;
const BATCH: usize = 2;
const HIDDEN: usize = 64;

fn main() -> ottava::Result<()> {
    let Some(launcher) = Launcher::detect()? else {
        return Mesh::run(&Device::auto()?, &[("tensor", 2)], train).map(drop);
    };
    let world = World::join(&launcher, &launcher.device("auto", CpuOptions::default())?, &MeshOptions::default())?;
    world.run(&[("tensor", world.size())], train)
}

fn train(mesh: &Mesh) -> ottava::Result<()> {
    let device = mesh.device();
    let group = mesh.group("tensor")?;
    let parallel = Parallel::sequence(group.clone());
    let layer = TransformerLayer::builder(HIDDEN, 4 * HIDDEN, 4)
        .normalization(Normalization::Rms)
        .activation(Activation::SwiGlu)
        .parallel(parallel.clone())
        .build(Scope::new(device, 0).at("layers.0"))?;
    let autocast = Autocast::new(device, Recipe::delayed(Format::Hybrid))?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&layer)])?.clipping(1.0)?;
    let values: Vec<f32> = (0..SEQUENCE * BATCH * HIDDEN).map(|index| (index as f32).sin()).collect();
    let input = Tensor::from_slice(device, &[SEQUENCE, BATCH, HIDDEN], &values)?;

    for step_number in 0..=100 {
        let step = autocast.begin();
        let cx = &step.context(Batch::default().sequence_length(SEQUENCE));
        let shard = ops::scatter_sequence(cx, &parallel, &input)?;
        let (output, saved) = layer.forward(cx, &shard)?;
        let error = ops::add(&output, &shard)?; // the target is the negated input
        layer.backward(cx, saved, &error)?;
        step.finish(&layer)?;
        optimizer.step(3e-3)?;

        let shard_squared_error = ops::sum(&ops::multiply(&error, &error)?, None)?;
        let squared_error = group.all_reduce(&shard_squared_error, Reduction::Sum)?.wait()?;
        if group.rank() == 0 && step_number % 20 == 0 {
            println!("step {step_number:3}: squared error {:.1}", squared_error.to_scalar()?);
        }
    }
    Ok(())
}
