//! A bar on a terminal, and lines elsewhere.

use std::io::IsTerminal;
use std::ops::Range;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use ottava::prelude::Module;

use crate::output::log;

const STEPS_PER_LOG_LINE: usize = 25;

pub struct Progress {
    bar: Option<ProgressBar>,
    /// From those that are done to all.
    steps: Range<usize>,
}

impl Progress {
    pub fn start(model: &impl Module, banner: &str, steps: Range<usize>) -> Result<Self> {
        let parameters: usize = model.parameters().iter().map(|parameter| parameter.global_shape().elements()).sum();
        log(format_args!("Training {parameters} parameters {banner}"));
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")?;
        let bar = || ProgressBar::new(steps.end as u64).with_style(style).with_position(steps.start as u64);
        Ok(Self { bar: std::io::stderr().is_terminal().then(bar), steps })
    }

    pub fn show(&self, step: usize, loss: f32, was_skipped: bool) {
        let Range { start, end } = self.steps.clone();
        let loss = format!("loss {loss:.3}");
        let line = || {
            log(format_args!(
                "step {step}/{end}  {loss}{}",
                if was_skipped { "  update skipped: a gradient is not finite" } else { "" }
            ))
        };
        match &self.bar {
            Some(bar) => {
                was_skipped.then(|| bar.suspend(line));
                bar.set_message(loss);
                bar.inc(1);
            }
            None if was_skipped || step == start + 1 || step == end || step.is_multiple_of(STEPS_PER_LOG_LINE) => {
                line()
            }
            None => {}
        }
    }
}
