//! Prints the outcome of a training run, as text or as JSON.

use anyhow::Result;
use serde_json::json;

use super::config::TrainConfig;
use super::trainer::TrainOutcome;
use crate::flags::name_of;
use crate::health;
use crate::output::{print, printable};
use crate::precision::recipe_name;
use crate::runtime::Runtime;

fn tokens_per_second(config: &TrainConfig<'_>, outcome: &TrainOutcome) -> f64 {
    (config.tokens_per_step() * outcome.losses.len()) as f64 / outcome.seconds.max(f64::MIN_POSITIVE)
}

pub fn print_json(config: &TrainConfig<'_>, outcome: &TrainOutcome, runtime: &Runtime) -> Result<()> {
    let numerics = config.numerics;
    print(json!({
        "losses": outcome.losses,
        "tokens_per_second": tokens_per_second(config, outcome),
        "seconds": outcome.seconds,
        "resumed_steps": outcome.resumed_steps,
        "skipped_updates": outcome.skipped_updates,
        "peak_memory": outcome.peak_memory_bytes,
        "precision": name_of(&numerics.precision),
        "recipe": numerics.recipe.map(recipe_name),
        "dtype": numerics.dtype.to_string(),
        "ranks": runtime.tp_size,
        "data_parallel": runtime.dp_size,
        "health": config.flags.health.then(|| health::as_json(&outcome.health, numerics)),
        "sample": String::from_utf8_lossy(&outcome.sample),
        "stopped_by": outcome.stopped_by().map(|signal| signal.to_string()),
        "saved_steps": outcome.checkpoints.saved_steps,
    }))
}

pub fn print_text(config: &TrainConfig<'_>, outcome: &TrainOutcome) -> Result<()> {
    health::print_report(&outcome.health, config.numerics)?;
    if let Some((first, last)) = outcome.losses.first().zip(outcome.losses.last()) {
        let steps = outcome.losses.len();
        let seconds = outcome.seconds;
        let speed = tokens_per_second(config, outcome);
        print(format_args!(
            "Loss {first:.3} -> {last:.3} in {steps} steps and {seconds:.1} s, at {speed:.0} tokens/s."
        ))?;
    }
    if outcome.stopped_by().is_some() {
        return Ok(());
    }
    print(format_args!("\nSample:\n{}", printable(&String::from_utf8_lossy(&outcome.sample))))
}
