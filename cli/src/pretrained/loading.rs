//! The flags that say where a pretrained model is and how to load it. `ottava fetch` takes only those for where.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use ottava::comm::Settings;
use ottava::models::{Model, ModelOptions};
use ottava::prelude::*;
use ottava::text::Tokenizer;
use ottava::train::Spread;
use serde_json::json;
use tempfile::TempDir;

use super::weight_check::WeightCheck;
use crate::flags::{at_least_one, given_or_not, name_of};
use crate::output::{log, print};
use crate::runtime::Runtime;
use crate::text_file::read_family;
use crate::{hub, train};

/// Processes compare the values of parameters up to this size.
const MAX_COMPARED_VALUES: usize = 1 << 18;

#[derive(Args)]
pub struct ModelSource {
    /// A name on the Hugging Face hub, a model's folder, or a checkpoint of `train`
    #[arg(long, value_name = "NAME|DIR")]
    pub model: PathBuf,
    /// A branch, tag or commit on the hub [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// If `model` is a checkpoint of `train`, the model folder that has been made from it.
    #[arg(skip)]
    converted: OnceLock<TempDir>,
}

impl ModelSource {
    /// The model's folder, after downloading the model if need be.
    pub fn folder(&self) -> Result<PathBuf> {
        let folder = self.download()?;
        let has_file = |name: &str| folder.join(name).exists();
        if has_file("config.json") {
            return Ok(folder);
        }
        ensure!(
            !has_file("adapter_config.json"),
            "--model {} is an adapter, and has no config.json; give it as --lora, and its base model as --model",
            folder.display()
        );
        let is_checkpoint = has_file("manifest.json");
        if !is_checkpoint {
            return Ok(folder);
        }
        let converted = tempfile::tempdir().context("cannot create a temporary folder")?;
        train::export_checkpoint(&folder, converted.path()).with_context(|| format!("--model {}", folder.display()))?;
        Ok(self.converted.get_or_init(|| converted).path().to_owned())
    }

    fn download(&self) -> Result<PathBuf> {
        hub::model_folder(&self.model, self.revision.as_deref())
    }

    /// Runs `ottava fetch`.
    pub fn fetch(&self, runtime: &Runtime) -> Result<()> {
        print_folder(&self.download()?, runtime)
    }
}

pub fn print_folder(folder: &Path, runtime: &Runtime) -> Result<()> {
    if runtime.wants_json { print(json!({ "folder": folder.to_string_lossy() })) } else { print(folder.display()) }
}

#[derive(Clone, Copy, ValueEnum)]
enum WeightFormat {
    /// E4M3, in a quarter of float32's memory
    Fp8,
    /// 8-bit integers, in the same memory
    Int8,
    /// 4.5 bits a weight, with calibrated codebooks: the most exact of the 4-bit formats
    Q4,
    /// 4-bit integers, rounded to nearest, in 6 bits a weight
    Int4,
    /// E2M1 with an E4M3 scale per 16, in 4.5 bits a weight
    Nvfp4,
    /// E2M1 with a power of two per 32, in 4.25 bits a weight
    Mxfp4,
    /// E4M3 with a power of two per 32, in 8.25 bits a weight
    Mxfp8,
}

impl WeightFormat {
    fn compression(self) -> Compression {
        match self {
            Self::Fp8 => Compression::fp8(),
            Self::Int8 => Compression::int8(),
            Self::Q4 => Compression::q4(),
            Self::Int4 => Compression::int4(),
            Self::Nvfp4 => Compression::nvfp4(),
            Self::Mxfp4 => Compression::mxfp4(),
            Self::Mxfp8 => Compression::mxfp8(),
        }
    }

    /// The only group size that it has, if it has no other.
    fn fixed_group_size(self) -> Option<usize> {
        match self {
            Self::Fp8 | Self::Int8 | Self::Int4 => None,
            Self::Q4 | Self::Mxfp4 | Self::Mxfp8 => Some(32),
            Self::Nvfp4 => Some(16),
        }
    }
}

#[derive(Args)]
pub struct LoadFlags {
    #[command(flatten)]
    pub source: ModelSource,
    /// Hold the weights only in this compressed format [default: uncompressed]
    #[arg(long, ignore_case = true)]
    weights: Option<WeightFormat>,
    /// How many consecutive weights of a row share a scale in fp8, int8 or int4 [default: 128, and 32 for int4]
    #[arg(long, requires = "weights", value_parser = at_least_one)]
    group_size: Option<usize>,
    /// Do not measure what --weights costs this model, which reads its files once more
    #[arg(long, requires = "weights")]
    no_weight_check: bool,
    /// A folder with a LoRA adapter in PEFT's format
    #[arg(long, value_name = "DIR")]
    lora: Option<PathBuf>,
    /// A JSON description of a family that is not built in
    #[arg(long, value_name = "FILE")]
    family: Option<PathBuf>,
}

impl LoadFlags {
    pub fn compresses_weights(&self) -> bool {
        self.weights.is_some()
    }

    /// The folder of `--lora`.
    pub fn adapter_folder(&self) -> Option<&Path> {
        self.lora.as_deref()
    }

    /// `--weights`, with any `--group-size`.
    pub fn describe_compression(&self) -> String {
        let groups = self.group_size.map(|size| format!(" in groups of {size}")).unwrap_or_default();
        given_or_not(self.weights.as_ref().map(name_of)) + &groups
    }

    pub fn model_options(&self, dtype: DType) -> Result<ModelOptions> {
        let mut options = ModelOptions::default().dtype(dtype).name(self.source.model.to_string_lossy());
        if let Some(format) = self.weights {
            let mut compression = format.compression();
            if let Some(columns) = self.group_size {
                let fixed = format.fixed_group_size().unwrap_or(columns);
                let name = name_of(&format);
                ensure!(
                    columns == fixed,
                    "--weights {name} has groups of {fixed}, not {columns}; leave --group-size out"
                );
                compression = compression.group(columns);
            }
            options = options.weights(compression);
        }
        if let Some(path) = &self.family {
            options = options.family(read_family(path)?);
        }
        Ok(options)
    }

    /// Loads the model in `folder`, and the adapter of `--lora`.
    pub fn load(&self, folder: &Path, device: &Device, options: ModelOptions) -> Result<Model> {
        self.with_adapter(Model::load(folder, device, &options)?)
    }

    /// Fails in every process unless all or none will check the weights in [`Self::load_and_check`].
    pub fn check_settings(&self, runtime: &Runtime) -> Result<()> {
        runtime.check_settings(
            &Settings::default()
                .with("--weights", if self.weights.is_some() { "given" } else { "not given" })
                .with("--no-weight-check", self.no_weight_check),
        )
    }

    /// Like [`Self::load`]. The main rank also logs what `--weights` costs the model, and warns if that is much.
    pub fn load_and_check(
        &self,
        folder: &Path,
        device: &Device,
        options: ModelOptions,
        tokenizer: &Tokenizer,
        is_main_rank: bool,
    ) -> Result<Model> {
        let mut check = None;
        if self.compresses_weights() && !self.no_weight_check {
            check = WeightCheck::prepare(folder, device, &options, tokenizer)?;
        }
        let model = Model::load(folder, device, &options)?;
        if let Some(check) = check {
            let verdict = check.verdict(&model, &self.describe_compression(), self.advice())?;
            device.release_cached_memory();
            if is_main_rank {
                log(verdict);
            }
        }
        self.with_adapter(model)
    }

    /// What to do if `--weights` turns out poor.
    fn advice(&self) -> &'static str {
        match self.weights {
            Some(WeightFormat::Int4) => "Use --weights q4, which is smaller and more exact, or --weights int8",
            Some(WeightFormat::Nvfp4 | WeightFormat::Mxfp4) => {
                "Use --weights q4, which is more exact, or --weights int8"
            }
            Some(WeightFormat::Q4 | WeightFormat::Fp8 | WeightFormat::Mxfp8) => "Use --weights int8",
            _ => "Use a smaller --group-size, or leave --weights out",
        }
    }

    fn with_adapter(&self, mut model: Model) -> Result<Model> {
        if let Some(adapter_folder) = &self.lora {
            model.load_lora(adapter_folder)?;
        }
        Ok(model)
    }
}

/// Fails in every process unless all have loaded shards of one model, with the same adapter and in the same format.
///
/// Only small parameters that every rank holds whole, such as norms, are compared by their values.
/// `stages` are the ranks of the model's pipeline.
pub fn check_same_model(model: &Model, stages: &Group, runtime: &Runtime) -> Result<()> {
    if !runtime.has_other_processes() {
        return Ok(());
    }
    let mut formats = String::new();
    let mut values = Vec::new();
    for parameter in model.parameters() {
        formats += &format!("{} {} {:?}\n", parameter.path(), parameter.dtype(), parameter.compression());
        let is_whole =
            parameter.placement().spreads().all(|(_, spread)| matches!(spread, Spread::Replicated | Spread::Summed));
        if is_whole && parameter.shape().elements() <= MAX_COMPARED_VALUES {
            values.extend(parameter.value()?.to_f32()?.into_iter().flat_map(f32::to_le_bytes));
        }
    }
    let formats = stages.exchange("the formats of a stage", formats.as_bytes())?.concat();
    let values = stages.exchange("a sample of a stage", &values)?.concat();
    let settings = Settings::default()
        .with_contents("the config of --model", format!("{:?}", model.architecture()).as_bytes())
        .with_contents("the list of tensors and formats from --model, --lora and --weights", &formats)
        .with_contents("a sample of the weights of --model and --lora", &values);
    runtime.check_settings(&settings)
}
