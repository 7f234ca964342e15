//! `ottava export`: writes a pretrained model to a new folder, with its adapter merged into the weights.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use ottava::models::ExportOptions;

use super::loading::{LoadFlags, print_folder};
use crate::output::log;
use crate::precision::DTypeName;
use crate::runtime::Runtime;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Quantization {
    /// E4M3 with a scale for each row, in the compressed-tensors format that transformers and vLLM load
    Fp8,
}

#[derive(Args)]
#[command(mut_arg("weights", |weights| weights.help(
    "Round the weights to this format, but still write them in --dtype. For an FP8 checkpoint, use --quantize"
)))]
pub struct ExportCommand {
    #[command(flatten)]
    loading: LoadFlags,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The type to write
    #[arg(long, ignore_case = true, default_value = "float32")]
    dtype: DTypeName,
    /// Write the layers' matrices in this format, and only the other tensors in --dtype
    #[arg(long, ignore_case = true, conflicts_with = "weights")]
    quantize: Option<Quantization>,
}

impl ExportCommand {
    pub fn run(&self, runtime: &Runtime) -> Result<()> {
        let options = self.loading.model_options(self.dtype.into())?;
        let folder = self.loading.source.folder()?;
        if self.loading.compresses_weights() {
            log("warning: --weights only rounds the weights, and --dtype is written. --quantize fp8 writes FP8");
        }
        let export_options = ExportOptions::default().fp8(self.quantize == Some(Quantization::Fp8));
        runtime.run_on_ranks(&runtime.device, runtime.tp_size, |device, parallel| {
            let mut model = self.loading.load(&folder, device, options.clone().parallel(parallel.clone()))?;
            model.untie_and_merge_lora()?;
            Ok(model.export_with(&self.out, &export_options)?)
        })?;
        print_folder(&self.out, runtime)
    }
}
