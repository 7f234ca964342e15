//! Trains a small model with a large vocabulary, and prints the memory that the pool and the process hold.
//!
//! ```sh
//! cargo run --release --example varying_lengths -- 300 16 512   # steps, and the least and the most tokens in one
//! ```

use std::error::Error;
use std::time::Instant;

use ottava::models::{Architecture, Model, ModelOptions, Tokens};
use ottava::prelude::*;

const VOCABULARY_SIZE: u32 = 152_000;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = std::env::args().skip(1).map(|argument| argument.parse()).collect::<Result<Vec<usize>, _>>()?;
    let [steps @ (1..), min_tokens, max_tokens] = arguments[..] else {
        return Err("give the steps, and the least and the most tokens in one".into());
    };
    if min_tokens > max_tokens {
        return Err("the least tokens come before the most".into());
    }

    let mut architecture = Architecture::default();
    architecture.vocabulary_size = VOCABULARY_SIZE as usize;
    architecture.hidden_size = 64;
    architecture.layers = 2;
    architecture.heads = 2;
    let device = Device::auto()?;
    let model = Model::new(architecture, &device, &ModelOptions::default())?;
    let autocast = Autocast::new(&device, None)?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&model)])?;

    let mut rng = fastrand::Rng::with_seed(0);
    let mut step_times = Vec::new();
    let mut worst_ratio = 0.0f64;
    for _ in 0..steps {
        let ids: Vec<_> = (0..rng.usize(min_tokens..=max_tokens)).map(|_| rng.u32(..VOCABULARY_SIZE)).collect();
        let start = Instant::now();
        autocast.step(&model, |cx| model.learn(cx, &Tokens::new([&ids])))?;
        optimizer.step(1e-4)?;
        device.synchronize()?;
        step_times.push(start.elapsed());
        let memory = device.memory();
        worst_ratio = worst_ratio.max(memory.reserved as f64 / memory.peak as f64);
    }

    step_times.sort();
    let memory = device.memory();
    println!("median step: {:.1?}", step_times[steps / 2]);
    println!("live peak: {} MB; reserved: {} MB", memory.peak / 1_000_000, memory.reserved / 1_000_000);
    println!("reserved over the peak, at its worst: {worst_ratio:.2}");
    println!("allocations from the system: {}", memory.system_allocations);
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    if let Some(resident) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
        println!("the process's resident peak: {}", resident.trim());
    }
    Ok(())
}
