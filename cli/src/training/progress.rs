//! Shows the progress of training: as a bar if standard error is a terminal, and otherwise as log lines.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use ottava::models::Update;

use crate::output::log;
use crate::plot::HeldOutLoss;

const STEPS_PER_LOG_LINE: usize = 25;
/// Slow steps get a line more often, so that a log shows that the run is alive.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

pub struct Progress {
    display: Display,
    last_step: usize,
}

enum Display {
    Hidden,
    Bar(ProgressBar),
    Lines { last_line: Option<Instant> },
}

impl Progress {
    /// For every rank but the first.
    pub fn hidden() -> Self {
        Self { display: Display::Hidden, last_step: 0 }
    }

    pub fn start(resumed_steps: usize, last_step: usize) -> Result<Self> {
        if !std::io::stderr().is_terminal() {
            return Ok(Self { display: Display::Lines { last_line: None }, last_step });
        }
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(last_step as u64).with_style(style).with_position(resumed_steps as u64);
        bar.reset_eta();
        Ok(Self { display: Display::Bar(bar), last_step })
    }

    /// Reports a step that has ended. One whose update was skipped always gets a line of its own.
    pub fn show(&mut self, &Update { step, loss, was_skipped, .. }: &Update) {
        let mut needs_line = was_skipped;
        match &mut self.display {
            Display::Hidden => {}
            Display::Bar(bar) => {
                bar.set_message(format!("loss {loss:.3}"));
                bar.inc(1);
            }
            Display::Lines { last_line } => {
                needs_line |= step == self.last_step || step.is_multiple_of(STEPS_PER_LOG_LINE);
                needs_line |= last_line.is_none_or(|time| time.elapsed() > LONGEST_SILENCE);
                if needs_line {
                    *last_line = Some(Instant::now());
                }
            }
        }
        if needs_line {
            let note = if was_skipped { "  update skipped: a gradient is not finite" } else { "" };
            self.log(step, format_args!("loss {loss:.3}{note}"));
        }
    }

    pub fn show_held_out(&self, HeldOutLoss { step, loss }: HeldOutLoss) {
        self.log(step, format_args!("held-out loss {loss:.4}"));
    }

    fn log(&self, step: usize, text: std::fmt::Arguments<'_>) {
        let log_line = || log(format_args!("step {step}/{}  {text}", self.last_step));
        match &self.display {
            Display::Hidden => {}
            Display::Bar(bar) => bar.suspend(log_line),
            Display::Lines { .. } => log_line(),
        }
    }
}
