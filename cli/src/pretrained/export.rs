//! `ottava export`: writes a pretrained model to a new folder, with its adapter merged into the weights.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::loading::{LoadFlags, print_folder};
use crate::precision::DTypeName;
use crate::runtime::Runtime;

#[derive(Args)]
pub struct ExportCommand {
    #[command(flatten)]
    loading: LoadFlags,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The type to write
    #[arg(long, ignore_case = true, default_value = "float32")]
    dtype: DTypeName,
}

impl ExportCommand {
    pub fn run(&self, runtime: &Runtime) -> Result<()> {
        let options = self.loading.model_options(self.dtype.into())?;
        let folder = self.loading.source.folder()?;
        runtime.run_on_ranks(&runtime.device, runtime.tp_size, |device, parallel| {
            let mut model = self.loading.load(&folder, device, options.clone().parallel(parallel.clone()))?;
            model.merge_lora()?;
            Ok(model.export(&self.out)?)
        })?;
        print_folder(&self.out, runtime)
    }
}
