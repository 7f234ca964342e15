//! `ottava export`: writes a pretrained model to a new folder, with its adapter merged into the weights.

use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use ottava::models::{ExportFormat, ExportOptions};

use super::loading::{LoadFlags, check_same_model, print_folder};
use crate::Ending;
use crate::output::log;
use crate::precision::DTypeName;
use crate::runtime::Runtime;
use crate::signals::StopSignals;

#[derive(Clone, Copy, ValueEnum)]
enum Quantization {
    /// E4M3 with a scale for each row, in the compressed-tensors format that transformers loads
    Fp8,
    /// E2M1 with an E4M3 scale per 16, in the same format
    Nvfp4,
    /// E2M1 with a power of two per 32, in the same format, or for gpt-oss in its own
    Mxfp4,
    /// E4M3 with a power of two per 32, in the same format
    Mxfp8,
}

impl Quantization {
    fn format(self) -> ExportFormat {
        match self {
            Self::Fp8 => ExportFormat::Fp8,
            Self::Nvfp4 => ExportFormat::Nvfp4,
            Self::Mxfp4 => ExportFormat::Mxfp4,
            Self::Mxfp8 => ExportFormat::Mxfp8,
        }
    }
}

#[derive(Args)]
#[command(mut_arg("weights", |weights| weights.help(
    "Round the weights to this format, but still write them in --dtype. For an FP8 or FP4 checkpoint, use --quantize"
)))]
pub struct ExportCommand {
    #[command(flatten)]
    loading: LoadFlags,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The type that the tensors are written in
    #[arg(long, ignore_case = true, default_value = "float32")]
    dtype: DTypeName,
    /// Write the layers' matrices in this format, and only the other tensors in --dtype
    #[arg(long, ignore_case = true, conflicts_with = "weights")]
    quantize: Option<Quantization>,
}

impl ExportCommand {
    pub fn run(&self, runtime: &Runtime) -> Result<Ending> {
        let options = self.loading.model_options(self.dtype.into())?;
        let folder = self.loading.source.folder()?;
        if self.loading.compresses_weights() {
            log("warning: --weights only rounds the weights, and --dtype is written. --quantize fp8, nvfp4, mxfp4 or \
                 mxfp8 writes codes");
        }

        // Signals are caught only once there is something to remove. Until then they end the process at once.
        let signals = LazyLock::new(|| StopSignals::catch("removing the unfinished export"));
        let exported = runtime.run_on_ranks(&runtime.device, runtime.tp_size, |device, parallel| {
            let mut model = self.loading.load(&folder, device, options.clone().parallel(parallel.clone()))?;
            check_same_model(&model, &Default::default(), runtime)?;
            model.untie_and_merge_lora()?;
            let signals = signals.as_ref().map_err(|cause| anyhow!("{cause:#}"))?;
            let mut options = ExportOptions::default().stop_flag(signals.stop_flag());
            if let Some(quantization) = self.quantize {
                options = options.quantize(quantization.format());
            }
            Ok(model.export_with(&self.out, &options)?)
        });

        if exported.is_err()
            && let Some(signal) = signals.as_ref().ok().and_then(StopSignals::received)
        {
            log(format_args!("Stopped by {signal}, and nothing was written"));
            return Ok(Ending::Stopped(signal));
        }
        exported?;
        print_folder(&self.out, runtime)?;
        Ok(Ending::Passed)
    }
}
