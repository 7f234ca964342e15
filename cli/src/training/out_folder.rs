//! The folder of `--out`, which gets a run's result.

use std::path::{Path, absolute};

use anyhow::{Context, Result, ensure};
use ottava::models::ExportOptions;
use ottava::prelude::Mesh;

use super::RunFlags;
use crate::runtime::Runtime;

/// Fails now if the result could not be written at the end.
pub fn check_out_folder(folder: &Path, flags: &RunFlags, runtime: &Runtime) -> Result<()> {
    if !runtime.is_main_process() {
        return Ok(());
    }
    ExportOptions::check_folder(folder).context("--out")?;
    if let Some(checkpoint_folder) = &flags.saving.save {
        ensure!(
            !absolute(checkpoint_folder).context("--save")?.starts_with(absolute(folder)?),
            "--save is in the folder of --out, which must stay empty until the end; choose another"
        );
    }
    Ok(())
}

/// Has the first replica's ranks call `write`. All ranks must call this, and all fail if that does.
pub fn write_result(mesh: &Mesh, write: impl FnOnce() -> Result<()>) -> Result<()> {
    if mesh.group("data")?.rank() == 0 {
        write().context("--out")?;
    }
    mesh.exchange("the end of writing --out", &[])?;
    Ok(())
}
