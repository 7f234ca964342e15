//! `ottava train`: trains a small byte-level language model.

mod compare;
mod config;
mod divergence;
mod flags;
mod model;
mod progress;
mod report;
mod saving;
mod text;
mod trainer;

use anyhow::Result;

use crate::Ending;
use crate::flags::name_of;
use crate::output::log;
use crate::plot::{self, LossCurve};
use crate::runtime::Runtime;
use crate::signals::StopSignals;
use config::TrainConfig;
pub use flags::TrainFlags;
use saving::{NotFinite, Saver};
use trainer::{Interruption, Trainer};

/// The check fails if the run diverges.
pub fn run(flags: &TrainFlags, runtime: &Runtime, signals: &StopSignals) -> Result<Ending> {
    let config = TrainConfig::new(flags, runtime)?;
    // These are read first, so that a bad file does not waste the run.
    let mut curves = if runtime.is_main_process() { compare::read_curves(&flags.compare)? } else { Vec::new() };

    let by_rank = runtime.run_on_mesh(&runtime.device, runtime.tp_size, |mesh, parallel| {
        let saver = Saver::open(&flags.saving, mesh)?;
        Trainer::new(&config, mesh, parallel, signals)?.train(saver)
    })?;
    let outcome = &by_rank[0];

    if runtime.wants_json {
        report::print_json(&config, outcome, runtime)?;
    } else {
        report::print_text(&config, outcome)?;
    }
    // A run that had ended already must not draw over its chart.
    let has_new_curves = !outcome.losses.is_empty() || flags.saving.save.is_none();
    if let Some(path) = &flags.plot
        && runtime.is_main_process()
        && (has_new_curves || !path.exists())
    {
        let title = if curves.is_empty() { format!("Training in {}", config.numerics) } else { "Training loss".into() };
        curves.push(LossCurve {
            label: name_of(&flags.precision),
            resumed_steps: outcome.resumed_steps,
            losses: outcome.losses.clone(),
        });
        plot::write_loss_chart(path, &title, &curves)?;
    }

    let step = outcome.resumed_steps + outcome.losses.len();
    match &outcome.interruption {
        None => Ok(Ending::Passed),
        Some(Interruption::Stopped(signal)) => {
            let is_saved = outcome.checkpoints.saved_steps == Some(step);
            let folder = flags.saving.save.as_ref().filter(|_| is_saved);
            let saved = folder.map(|folder| format!(", which is saved in {}", folder.display())).unwrap_or_default();
            log(format_args!("Stopped by {signal} after step {step}{saved}"));
            Ok(Ending::Stopped(*signal))
        }
        Some(Interruption::Diverged(NotFinite { what })) => {
            log(format_args!(
                "training diverged at step {step}, which was not saved; try a lower --learning-rate\n\
                 Cause: {what} is not finite. {}",
                outcome.checkpoints.describe_usable()
            ));
            Ok(Ending::CheckFailed)
        }
    }
}
