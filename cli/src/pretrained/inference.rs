//! What `eval` and `generate` share: loading a model on every rank, and calibrating its FP8 scales.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use indicatif::ProgressBar;
use ottava::comm::{Group, Settings};
use ottava::fp8::Role;
use ottava::models::{Architecture, Model, Tokens};
use ottava::prelude::*;
use ottava::text::Tokenizer;
use ottava::train::{Timings, calibrate};

use super::loading::{LoadFlags, check_same_model};
use super::token_file::TokenFile;
use crate::keep_out::KeepOutFlags;
use crate::output::log;
use crate::precision::{Numerics, Precision, RecipeFlags, default_precision, recipe_flags};
use crate::runtime::Runtime;

const DEFAULT_CONTEXT_LENGTH: usize = 1024;

/// The tokens in each window of a long text, unless a flag says otherwise.
pub fn default_context_length(architecture: &Architecture) -> usize {
    DEFAULT_CONTEXT_LENGTH.min(architecture.max_positions).min(architecture.max_tokens())
}

/// The values of `--kv-cache`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum CacheFormat {
    /// E4M3, with a scale for each token and head
    Fp8,
}

#[derive(Args)]
pub struct InferenceFlags {
    #[command(flatten)]
    loading: LoadFlags,
    /// The type of the linears' operands [default: float32 on a CPU, bfloat16 on a GPU]
    #[arg(long, ignore_case = true)]
    precision: Option<Precision>,
    #[command(flatten)]
    recipe: RecipeFlags,
    #[command(flatten)]
    keep_out: KeepOutFlags,
    /// Fix the activations' scales from this text first, for the delayed recipe
    #[arg(long, value_name = "FILE")]
    calibrate: Option<PathBuf>,
    /// List each module's time afterwards
    #[arg(long)]
    timings: bool,
}

/// A model that has been found and whose tokenizer is loaded. Its weights are loaded by [`Self::run`].
pub struct InferenceSetup<'a> {
    flags: &'a InferenceFlags,
    runtime: &'a Runtime,
    pub numerics: Numerics,
    folder: PathBuf,
    pub tokenizer: Tokenizer,
}

/// One rank's shard of a loaded model, and the context to run it in.
pub struct RankModel<'a> {
    pub model: &'a Model,
    pub cx: &'a Context,
    /// The ranks that share the model.
    pub group: &'a Group,
    /// Whether this is the rank that prints.
    pub is_main_rank: bool,
}

impl<'a> InferenceSetup<'a> {
    pub fn new(flags: &'a InferenceFlags, runtime: &'a Runtime) -> Result<Self> {
        let device = &runtime.device;
        let mut numerics = flags.recipe.resolve(device, flags.precision.unwrap_or(default_precision(device)))?;
        // Square tiles only keep a backward pass consistent, and round more coarsely.
        if let Some(Recipe::Nvfp4(settings)) = &mut numerics.recipe {
            *settings = settings.square_weight_tiles(false);
        }
        let is_delayed = matches!(numerics.recipe, Some(Recipe::Delayed(_)));
        ensure!(is_delayed || flags.calibrate.is_none(), "--calibrate needs an FP8 --precision and the delayed recipe");
        flags.keep_out.check(numerics)?;
        runtime.check_settings(
            &Settings::default()
                .with("--precision", numerics)
                .with("--fast-accumulation", flags.recipe.fast_accumulation)
                .with("--keep-out-of-fp8", &flags.keep_out)
                .with("--calibrate", if flags.calibrate.is_some() { "given" } else { "not given" }),
        )?;
        flags.loading.check_settings(runtime)?;

        let folder = flags.loading.source.folder()?;
        let tokenizer = match Tokenizer::load(&folder) {
            Ok(tokenizer) => tokenizer,
            Err(cause) => {
                // If the folder holds no valid model either, that error is the more useful one.
                flags.loading.load(&folder, device, flags.loading.model_options(numerics.dtype)?)?;
                return Err(cause.into());
            }
        };
        Ok(Self { flags, runtime, numerics, folder, tokenizer })
    }

    /// Loads the model and calls `work` on every rank. Returns the result of this process's first rank.
    pub fn run<T: Send>(&self, work: impl Fn(RankModel<'_>) -> Result<T> + Sync) -> Result<T> {
        let Self { flags, runtime, .. } = *self;
        let calibration_text = match &flags.calibrate {
            Some(path) => Some(TokenFile::open(path, &self.tokenizer)?),
            None => None,
        };
        let options = flags.loading.model_options(self.numerics.dtype)?;

        let mut by_rank = runtime.run_on_ranks(&runtime.device, runtime.tp_size, |device, parallel| {
            let group = parallel.group();
            let is_main_rank = group.rank() == 0;
            let options = options.clone().parallel(parallel.clone());
            let model = flags.loading.load_and_check(&self.folder, device, options, &self.tokenizer, is_main_rank)?;
            check_same_model(&model, &Default::default(), runtime)?;
            flags.keep_out.apply(&model, self.numerics, &Default::default(), device)?;
            if let Some(text) = &calibration_text {
                calibrate_scales(&model, device, group, text)?;
            }
            let mut cx = Context::inference(device, self.numerics.recipe)?;
            let timings = Timings::default();
            if flags.timings {
                cx = cx.timed(&timings);
            }

            if is_main_rank {
                self.log_setup(&model)?;
            }
            let result = work(RankModel { model: &model, cx: &cx, group, is_main_rank })?;
            if is_main_rank {
                for (module, time) in timings.take() {
                    log(format_args!("{:>10.3} ms  {module}", 1e3 * time.as_secs_f64()));
                }
            }
            Ok(result)
        })?;
        Ok(by_rank.swap_remove(0))
    }

    /// Logs what runs where, and warns if the flags and the model's stored FP8 scales do not fit together.
    fn log_setup(&self, model: &Model) -> Result<()> {
        let name = self.flags.loading.source.model.display();
        log(format_args!("Running {name} in {} on {}", self.numerics, self.runtime.describe()));
        if let Some(stored_recipe) = model.stored_recipe()
            && self.numerics.recipe.is_none()
        {
            let flags = recipe_flags(stored_recipe);
            let format = if stored_recipe.format() == Format::E2M1 { "FP4" } else { "FP8" };
            log(format_args!(
                "The checkpoint also asks for {format} activations. They stay uncast unless you pass {flags}"
            ));
        }
        let has_scales = Linear::all_in(model)[0].scaling(Role::Input).amax()?.is_some();
        if !has_scales && matches!(self.numerics.recipe, Some(Recipe::Delayed(_))) {
            log("The model has no FP8 scales, so each input's is measured. --calibrate fixes them");
        }
        Ok(())
    }
}

/// Fixes the scales of the linears' inputs from the amaxes that they reach on `text`.
fn calibrate_scales(model: &Model, device: &Device, group: &Group, text: &TokenFile<'_>) -> Result<()> {
    let mut reading = None;
    let calibrated = calibrate(device, model, |cx| {
        let run_window = |window: &[u32]| model.hidden_states(cx, &Tokens::new([window])).map(drop);
        reading = Some(text.for_each_window(
            group,
            default_context_length(model.architecture()),
            &ProgressBar::hidden(),
            run_window,
        ));
        Ok(())
    });
    // `calibrate` cannot pass on an error of the text. That comes first, since it may have caused the other.
    reading.transpose()?;
    Ok(calibrated?)
}
