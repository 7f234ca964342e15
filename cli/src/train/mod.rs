//! `ottava train`: trains a small byte-level language model.

mod compare;
mod config;
mod flags;
mod model;
mod progress;
mod report;
mod text;
mod trainer;

use anyhow::Result;

use crate::flags::name_of;
use crate::output::log;
use crate::plot::{self, LossCurve};
use crate::runtime::Runtime;
use config::TrainConfig;
pub use flags::TrainFlags;
use trainer::Trainer;

/// Returns whether the loss stayed finite.
pub fn run(flags: &TrainFlags, runtime: &Runtime) -> Result<bool> {
    let config = TrainConfig::new(flags, runtime)?;
    // These are read first, so that a bad file does not waste the run.
    let mut curves = if runtime.is_main_process() { compare::read_curves(&flags.compare)? } else { Vec::new() };

    let by_rank = runtime.run_on_mesh(&runtime.device, runtime.tp_size, |mesh, parallel| {
        Trainer::new(&config, mesh, parallel)?.train()
    })?;
    let outcome = &by_rank[0];

    if runtime.wants_json {
        report::print_json(&config, outcome, runtime)?;
    } else {
        report::print_text(&config, outcome)?;
    }
    if let Some(path) = &flags.plot
        && runtime.is_main_process()
    {
        let title = if curves.is_empty() { format!("Training in {}", config.numerics) } else { "Training loss".into() };
        curves.push(LossCurve {
            label: name_of(&flags.precision),
            resumed_steps: outcome.resumed_steps,
            losses: outcome.losses.clone(),
        });
        plot::write_loss_chart(path, &title, &curves)?;
    }

    let is_finite = outcome.losses.last().is_none_or(|loss| loss.is_finite());
    if !is_finite {
        let step = outcome.resumed_steps + outcome.losses.len();
        log(format_args!("training diverged at step {step}, which was not saved; try a lower --learning-rate"));
    }
    Ok(is_finite)
}
