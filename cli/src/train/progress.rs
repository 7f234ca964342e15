//! Shows the progress of training: as a bar if standard error is a terminal, and otherwise as log lines.

use std::io::IsTerminal;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::log;

const STEPS_PER_LOG_LINE: usize = 25;

pub struct Progress {
    /// Only on a terminal.
    bar: Option<ProgressBar>,
    /// The steps that were made before this run.
    resumed_steps: usize,
    last_step: usize,
}

impl Progress {
    pub fn start(resumed_steps: usize, last_step: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")?;
        let new_bar = || ProgressBar::new(last_step as u64).with_style(style).with_position(resumed_steps as u64);
        Ok(Self { bar: std::io::stderr().is_terminal().then(new_bar), resumed_steps, last_step })
    }

    /// Reports a step that has ended. One whose update was skipped always gets a line of its own.
    pub fn show(&self, step: usize, loss: f32, was_skipped: bool) {
        let loss = format!("loss {loss:.3}");
        let note = if was_skipped { "  update skipped: a gradient is not finite" } else { "" };
        let log_step = || log(format_args!("step {step}/{}  {loss}{note}", self.last_step));
        if let Some(bar) = &self.bar {
            if was_skipped {
                bar.suspend(log_step);
            }
            bar.set_message(loss);
            bar.inc(1);
        } else {
            let is_first_or_last = step == self.resumed_steps + 1 || step == self.last_step;
            if was_skipped || is_first_or_last || step.is_multiple_of(STEPS_PER_LOG_LINE) {
                log_step();
            }
        }
    }
}
