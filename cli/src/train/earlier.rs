//! The results of earlier runs, for `--compare`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::plot::{Curve, MAX_CURVES};
use crate::text_file::read_json;

/// They leave room for this run's.
pub fn curves(paths: &[PathBuf]) -> Result<Vec<Curve>> {
    ensure!(paths.len() < MAX_CURVES, "--compare has {} files; the limit is {}", paths.len(), MAX_CURVES - 1);
    let read = |path: &PathBuf| curve(path, &read_json(path)?).with_context(|| path.display().to_string());
    paths.iter().map(read).collect::<Result<_>>().context("--compare")
}

fn curve(path: &Path, result: &Value) -> Result<Curve> {
    // JSON has no NaN, so a run that diverged ends in null.
    let loss = |loss: &Value| loss.as_f64().map(|loss| loss as f32).or(loss.is_null().then_some(f32::NAN));
    let losses = result["losses"].as_array().and_then(|losses| losses.iter().map(loss).collect::<Option<Vec<_>>>());
    let losses =
        losses.filter(|losses| !losses.is_empty()).context("it lists no losses; use what `train --json` prints")?;
    let resumed = result.get("resumed_steps").map_or(Some(0), |steps| u32::try_from(steps.as_u64()?).ok());
    let resumed =
        resumed.with_context(|| format!("resumed_steps is not a whole number from 0 to {}", u32::MAX))? as usize;
    Ok(Curve { label: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(), resumed, losses })
}
