//! The commands that run a pretrained model.

mod eval;
mod generate;
mod tokenizer;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::JsonLimit;
use ottava::models::{Family, Model, ModelOptions, Tokens};
use ottava::prelude::*;
use ottava::train::{Timings, calibrate};
use serde_json::json;

use crate::flags::{Fp8Flags, Numerics, Precision, at_least_one, recipe_name};
use crate::hub;
use crate::output::{log, print};
use crate::ranks::Shared;
use crate::text_file::read_text;
pub use eval::Eval;
pub use generate::Generate;
use tokenizer::Tokenizer;

const MAX_TEXT_MEBIBYTES: u64 = 64;
const DEFAULT_CONTEXT: usize = 1024;

#[derive(Args)]
pub struct Location {
    /// A folder, or a name on the Hugging Face hub
    #[arg(long, value_name = "NAME|DIR")]
    model: PathBuf,
    /// A branch, tag or commit on the hub [default: main]
    #[arg(long)]
    revision: Option<String>,
}

impl Location {
    fn folder(&self) -> Result<PathBuf> {
        hub::model_folder(&self.model, self.revision.as_deref())
    }

    pub fn fetch(&self, shared: &Shared) -> Result<()> {
        let folder = self.folder()?;
        if shared.json { print(json!({ "folder": folder.to_string_lossy() })) } else { print(folder.display()) }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Weights {
    Fp8,
    Int8,
    Int4,
}

#[derive(Args)]
struct Loading {
    #[command(flatten)]
    location: Location,
    /// Hold the weights only in this format
    #[arg(long, ignore_case = true)]
    weights: Option<Weights>,
    /// The columns that share a scale in --weights [default: 128, and 32 for int4]
    #[arg(long, requires = "weights", value_parser = at_least_one)]
    group_size: Option<usize>,
    /// A folder with a LoRA adapter in PEFT's format
    #[arg(long, value_name = "DIR")]
    lora: Option<PathBuf>,
    /// A JSON description of a family that is not built in
    #[arg(long, value_name = "FILE")]
    family: Option<PathBuf>,
}

impl Loading {
    fn options(&self, dtype: DType) -> Result<ModelOptions> {
        let mut options = ModelOptions::default().dtype(dtype);
        if let Some(weights) = self.weights {
            let format = match weights {
                Weights::Fp8 => Compression::fp8(),
                Weights::Int8 => Compression::int8(),
                Weights::Int4 => Compression::int4(),
            };
            options = options.weights(self.group_size.map_or(format, |columns| format.group(columns)));
        }
        if let Some(path) = &self.family {
            options = options.family(Family::from_json(&read_text(path, JsonLimit::FAMILY.mebibytes())?)?);
        }
        Ok(options)
    }

    fn load(&self, folder: &Path, device: &Device, options: ModelOptions) -> Result<Model> {
        let mut model = Model::load(folder, device, &options)?;
        self.lora.iter().try_for_each(|folder| model.load_lora(folder))?;
        Ok(model)
    }
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    loading: Loading,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The type to write
    #[arg(long, ignore_case = true, default_value = "float32")]
    dtype: crate::flags::FloatName,
}

impl Export {
    pub fn run(&self, shared: &Shared) -> Result<()> {
        let device = shared.device.clone();
        let options = self.loading.options(self.dtype.into())?;
        let folder = self.loading.location.folder()?;
        shared.on_ranks(&device, shared.ranks, |device, parallel| {
            let mut model = self.loading.load(&folder, device, options.clone().parallel(parallel.clone()))?;
            model.merge_lora()?;
            Ok(model.export(&self.out)?)
        })?;
        if shared.json { print(json!({ "folder": self.out.to_string_lossy() })) } else { print(self.out.display()) }
    }
}

/// What `eval` and `generate` share.
#[derive(Args)]
struct Running {
    #[command(flatten)]
    loading: Loading,
    /// [default: float32 on a CPU, bfloat16 on a GPU]
    #[arg(long, ignore_case = true)]
    precision: Option<Precision>,
    #[command(flatten)]
    fp8: Fp8Flags,
    /// Fix the activations' scales from this text first, for the delayed recipe
    #[arg(long, value_name = "FILE")]
    calibrate: Option<PathBuf>,
    /// List each module's time afterwards
    #[arg(long)]
    timings: bool,
}

/// A model's folder, and how to run it.
struct Prepared<'a> {
    running: &'a Running,
    shared: &'a Shared,
    device: Device,
    numerics: Numerics,
    folder: PathBuf,
    tokenizer: Tokenizer,
}

impl Running {
    fn prepare<'a>(&'a self, shared: &'a Shared) -> Result<Prepared<'a>> {
        let device = shared.device.clone();
        let preferred = if device.card_name().is_some() { Precision::Bfloat16 } else { Precision::Float32 };
        let numerics = self.fp8.resolve(&device, &[self.precision.unwrap_or(preferred)])?[0];
        let is_delayed = matches!(numerics.recipe, Some(Recipe::Delayed(_)));
        ensure!(is_delayed || self.calibrate.is_none(), "--calibrate needs an FP8 --precision and the delayed recipe");
        let folder = self.loading.location.folder()?;
        // What is wrong with the model says more than that it lacks a tokenizer.
        let tokenizer = Tokenizer::load(&folder).or_else(|cause| {
            self.loading.load(&folder, &device, self.loading.options(numerics.dtype)?).and(Err(cause))
        })?;
        Ok(Prepared { running: self, shared, device, numerics, folder, tokenizer })
    }
}

impl Prepared<'_> {
    /// Runs `work` on every rank's part of the model, and returns the first rank's result. Its last argument marks that.
    fn run<T: Send>(&self, work: impl Fn(&Model, &Context, bool) -> Result<T> + Sync) -> Result<T> {
        let Running { loading, calibrate: sample, timings: is_timed, .. } = self.running;
        let shared = self.shared;
        let sample = sample.as_ref().map(|path| self.tokens_of(path)).transpose()?;
        let options = loading.options(self.numerics.dtype)?;
        let mut by_rank = shared.on_ranks(&self.device, shared.ranks, |device, parallel| {
            let model = loading.load(&self.folder, device, options.clone().parallel(parallel.clone()))?;
            if let Some(ids) = &sample {
                let mut windows = ids.chunks(DEFAULT_CONTEXT.min(model.architecture().max_tokens()));
                calibrate(device, &model, |cx| {
                    windows.try_for_each(|ids| model.hidden_states(cx, &Tokens::new([ids])).map(drop))
                })?;
            }
            let cx = Context::inference(device, self.numerics.recipe)?;
            let timings = Timings::default();
            let is_first = parallel.group().rank() == 0;
            if is_first {
                self.announce(&model)?;
            }
            let result = work(&model, &if *is_timed { cx.timed(&timings) } else { cx }, is_first)?;
            for (module, time) in timings.take().into_iter().filter(|_| is_first) {
                log(format_args!("{:>10.3} ms  {module}", 1e3 * time.as_secs_f64()));
            }
            Ok(result)
        })?;
        Ok(by_rank.swap_remove(0))
    }

    fn tokens_of(&self, path: &Path) -> Result<Vec<u32>> {
        let ids = self.tokenizer.encode(&read_text(path, MAX_TEXT_MEBIBYTES)?, false)?;
        ensure!(ids.len() > 1, "{} is empty or too short: it needs a token to read and one to predict", path.display());
        Ok(ids)
    }

    fn announce(&self, model: &Model) -> Result<()> {
        let name = self.running.loading.location.model.display();
        log(format_args!("Running {name} in {} on {}", self.numerics, self.shared.describe()));
        if let (Some(stored), None) = (model.stored_recipe(), self.numerics.recipe) {
            let flags = format!("--precision fp8_e4m3 --recipe {}", recipe_name(stored));
            log(format_args!("The checkpoint also asks for FP8 activations. They stay uncast unless you pass {flags}"));
        }
        let is_fresh = Linear::all_in(model)[0].scaling(ottava::fp8::Role::Input).amax()?.is_none();
        if is_fresh && matches!(self.numerics.recipe, Some(Recipe::Delayed(_))) {
            log("The model has no FP8 scales, so each input's is measured. --calibrate fixes them");
        }
        Ok(())
    }
}
