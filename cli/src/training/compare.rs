//! Reads the losses of earlier runs, which `--compare` draws next to this run's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::plot::{HeldOutLoss, LossCurve, MAX_CURVES};
use crate::text_file::read_json;

/// One curve of the plot is this run's.
const MAX_FILES: usize = MAX_CURVES - 1;

/// Reads files that hold the output of `train --json` or `finetune --json`.
pub fn read_curves(paths: &[PathBuf]) -> Result<Vec<LossCurve>> {
    ensure!(paths.len() <= MAX_FILES, "--compare has {} files; the limit is {MAX_FILES}", paths.len());
    let read = |path: &PathBuf| parse_curve(path, &read_json(path)?).with_context(|| path.display().to_string());
    paths.iter().map(read).collect::<Result<_>>().context("--compare")
}

fn parse_curve(path: &Path, result: &Value) -> Result<LossCurve> {
    let losses = parse_losses(&result["losses"]).context("it lists no losses; use what `train --json` prints")?;
    let resumed_steps = match result.get("resumed_steps") {
        Some(steps) => steps
            .as_u64()
            .and_then(|steps| u32::try_from(steps).ok())
            .with_context(|| format!("resumed_steps is not a whole number from 0 to {}", u32::MAX))?,
        None => 0,
    };
    let label = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    // A run that diverged may end in a loss of null, which cannot be drawn.
    let entries = result["eval_losses"].as_array().into_iter().flatten().filter(|entry| !entry["loss"].is_null());
    let held_out: Vec<_> = entries.map(HeldOutLoss::deserialize).collect::<Result<_, _>>().context("eval_losses")?;

    let resumed_steps = resumed_steps as usize;
    let steps = resumed_steps..=resumed_steps + losses.len();
    if let Some(HeldOutLoss { step, .. }) = held_out.iter().find(|held_out| !steps.contains(&held_out.step)) {
        bail!("eval_losses has the step {step}, but the run went from step {resumed_steps} to {}", steps.end());
    }
    Ok(LossCurve { label, resumed_steps, losses, held_out })
}

/// Returns `None` unless `value` is an array of at least one loss.
fn parse_losses(value: &Value) -> Option<Vec<f32>> {
    let losses = value.as_array().filter(|losses| !losses.is_empty())?;
    // JSON has no NaN, so a run that diverged ends in null.
    let parse_loss = |loss: &Value| if loss.is_null() { Some(f32::NAN) } else { Some(loss.as_f64()? as f32) };
    losses.iter().map(parse_loss).collect()
}
