//! The flags that both `train` and `finetune` take.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use ottava::comm::Settings;

use super::layout::LayoutFlags;
use super::recompute::RecomputeFlags;
use super::saving::SaveFlags;
use crate::flags::{at_least_one, given_or_not};
use crate::output::log;
use crate::plot;
use crate::precision::Numerics;
use crate::runtime::Runtime;
use crate::signals::StopSignals;

#[derive(Args)]
pub struct RunFlags {
    /// The most sequences in one forward and backward pass. Their gradients add up in float32 [default: a replica's
    /// whole share of the batch]
    #[arg(long, value_parser = at_least_one)]
    pub micro_batch_size: Option<usize>,
    #[command(flatten)]
    pub recompute: RecomputeFlags,
    #[command(flatten)]
    pub layout: LayoutFlags,
    #[command(flatten)]
    pub saving: SaveFlags,
    /// Report how well the FP8 tensors of the last step fit their ranges, and what to change
    #[arg(long)]
    pub health: bool,
    /// Draw the losses in this SVG file
    #[arg(long, value_name = "FILE", value_parser = plot::writable_path)]
    pub plot: Option<PathBuf>,
    /// Also draw these earlier results of --json, each named after its file, and every run's gap to the first
    #[arg(long, value_name = "RESULT", num_args = 1.., requires = "plot")]
    pub compare: Vec<PathBuf>,
}

/// What `--clip` means.
pub fn clip_limit(clip: f32) -> Option<f32> {
    (clip != 0.0).then_some(clip)
}

impl RunFlags {
    /// Catches signals if there is something to save when one comes.
    pub fn stop_signals(&self) -> Result<StopSignals> {
        match self.saving.save {
            Some(_) => StopSignals::catch("finishing the step and saving"),
            None => Ok(StopSignals::default()),
        }
    }

    pub fn check(&self, numerics: Numerics, runtime: &Runtime) -> Result<()> {
        self.layout.check(runtime)?;
        self.layout.idle_flags().into_iter().for_each(log);
        ensure!(!self.health || numerics.recipe.is_some(), "--health needs an FP8 or FP4 --precision");
        ensure!(
            self.saving.file_size.max_file_size.is_none() || self.saving.save.is_some(),
            "--max-file-size needs --save"
        );
        Ok(())
    }

    /// Whether a forward or a backward pass involves other ranks.
    pub fn has_collectives_in_passes(&self, runtime: &Runtime) -> bool {
        runtime.ranks_per_copy() > 1 || self.layout.are_copies_in_lockstep()
    }

    /// Adds what all processes must agree on.
    pub(super) fn add_to(&self, mut settings: Settings, runtime: &Runtime) -> Settings {
        // Copies that share only their updates may differ in these.
        if self.has_collectives_in_passes(runtime) {
            settings = settings
                .with("--recompute", self.recompute.describe())
                .with("--micro-batch-size", given_or_not(self.micro_batch_size));
        }
        self.saving.add_to(self.layout.add_to(settings).with("--health", self.health))
    }
}
