//! `ottava train`: trains a small byte-level language model.

mod export;
mod flags;
mod model;
mod task;
mod text;

use anyhow::{Context, Result, bail, ensure};
use ottava::comm::Settings;
use ottava::models::{Trainer, TrainerOptions};
use ottava::optim::Schedule;
use ottava::prelude::*;
use serde_json::json;

use crate::Ending;
use crate::flags::check_tokens_per_batch;
use crate::output::{log, printable};
use crate::runtime::Runtime;
use crate::signals::StopSignals;
use crate::training::{
    OnChange, Outcome, Report, Run, RunConfig, RunSettings, Saver, check_out_folder, clip_limit, write_result,
};
pub use export::export_checkpoint;
pub use flags::TrainFlags;
use task::ByteTask;
use text::TrainingText;

/// The checkpoint's key for the [`RunSettings`].
const SETTINGS_KEY: &str = "train/settings";
const WEIGHT_DECAY: f32 = 0.1;
const ADAM_BETA1: f32 = 0.9;
const ADAM_BETA2: f32 = 0.95;

struct RankResult {
    outcome: Outcome,
    /// The prompt and its continuation, which a signal cuts short.
    sample: Vec<u8>,
}

pub fn run(flags: &TrainFlags, runtime: &Runtime, signals: &StopSignals) -> Result<Ending> {
    let numerics = flags.recipe.resolve(&runtime.device, flags.precision)?;
    flags.run.check(numerics, runtime)?;
    check_tokens_per_batch(flags.seq_len, flags.batch_size)?;
    ensure!(flags.prompt.as_deref() != Some(""), "--prompt is empty; give at least one character");
    if let Some(flag) = flags.run.layout.flag_against_graphs().filter(|_| flags.graph) {
        bail!("--graph cannot replay a step with {flag}, whose work the host directs; leave one of them out");
    }
    flags.model.check_size(&runtime.device, least_share_on_device(flags, runtime))?;
    let text = match &flags.text {
        Some(path) => TrainingText::read(path)?,
        None => TrainingText::built_in(),
    };

    let config = RunConfig {
        flags: &flags.run,
        runtime,
        numerics,
        signals,
        settings: loss_settings(flags, &text),
        data_description: format!("{} bytes", text.len()),
        length_description: format!("--steps is {}", flags.steps),
    }
    .checked(other_settings(flags, &text, runtime))?;
    let report = Report::prepare(&flags.run, runtime)?;
    if let Some(folder) = &flags.out {
        check_out_folder(folder, &flags.run, runtime)?;
    }

    let mut by_rank = runtime.run_on_mesh(&runtime.device, runtime.tp_size, |mesh, parallel| {
        run_rank(flags, &config, &text, mesh, parallel)
    })?;
    let RankResult { outcome, sample } = by_rank.swap_remove(0);
    let sample = String::from_utf8_lossy(&sample);
    let closing_text =
        if outcome.stopped_by().is_some() { String::new() } else { format!("\nSample:\n{}", printable(&sample)) };
    report.finish(&config, &outcome, json!({ "sample": sample }), &closing_text)
}

/// The least share of the model's state that the memory of one device must hold.
fn least_share_on_device(flags: &TrainFlags, runtime: &Runtime) -> f64 {
    if !runtime.has_device_per_rank() {
        return 1.0;
    }
    flags.run.layout.least_share_on_device() / (runtime.tp_size * runtime.outer_ranks.pipeline) as f64
}

fn run_rank(
    flags: &TrainFlags,
    config: &RunConfig<'_>,
    text: &TrainingText,
    mesh: &Mesh,
    parallel: &Parallel,
) -> Result<RankResult> {
    let mut saver = Saver::open(&flags.run.saving, mesh)?;
    let scope = Scope::new(mesh.device(), config.runtime.seed).with_dtype(config.numerics.dtype);
    let layout = flags.run.layout.for_rank(config.runtime, mesh, parallel, flags.model.num_attention_heads)?;
    let recompute = flags.run.recompute.by_layer(flags.model.num_layers)?;
    let model = flags.model.build(scope.with_f32_gradients(true), &layout, &recompute)?;
    flags.keep_out.apply(&model, config.numerics, &layout.pipeline, mesh.device())?;

    let schedule = Schedule::inverse_square_root(flags.learning_rate).warmup_steps(flags.warmup_steps);
    let options = TrainerOptions::new(flags.steps, schedule)
        .recipe(config.numerics.recipe)
        .betas(ADAM_BETA1, ADAM_BETA2)
        .weight_decay(WEIGHT_DECAY)
        .clipping(clip_limit(flags.clip));
    let trainer = Trainer::new(&model, flags.run.layout.apply_to(options, &layout))?;
    let task = ByteTask::new(flags, config, text, mesh, &trainer)?;

    let mut run = Run::new(config, mesh, &layout, trainer, task);
    run.start(&mut saver)?;
    if flags.out.is_some() {
        export::check_no_head_bias(&model).context("--out")?;
    }
    let mut outcome = run.train(saver)?;
    if let Some(folder) = flags.out.as_ref().filter(|_| outcome.is_complete()) {
        let folder = write_result(mesh, &layout.sharding, folder, |folder| {
            export::export(&model, &flags.model, flags.seq_len, folder)
        })?;
        if mesh.rank() == 0 {
            log(format_args!("The model is in {}", folder.display()));
        }
    }
    let sample = run.task.sample()?;
    outcome.check_for_signal(config.signals, mesh)?;
    Ok(RankResult { outcome, sample })
}

fn loss_settings(flags: &TrainFlags, text: &TrainingText) -> RunSettings {
    let mut settings = RunSettings::new(SETTINGS_KEY);
    for (flag, size) in flags.model.sizes() {
        settings = settings.with(flag, size, OnChange::Refuse);
    }
    settings
        .with("text", text.describe(), OnChange::NewData)
        .or_as_released(format!("{} bytes", text.len()))
        .noting("seq-len", flags.seq_len)
        .noting("batch-size", flags.batch_size)
        .noting("learning-rate", flags.learning_rate)
        .noting("warmup-steps", flags.warmup_steps)
        .noting("clip", flags.clip)
        .noting("dropout", flags.model.dropout)
        .noting("keep-out-of-fp8", &flags.keep_out)
}

/// The other flags that all processes must agree on.
fn other_settings(flags: &TrainFlags, text: &TrainingText, runtime: &Runtime) -> Settings {
    let settings = Settings::default()
        .with("--steps", flags.steps)
        .with("--out", flags.out.is_some())
        .with("--fast-accumulation", flags.recipe.fast_accumulation);
    if !flags.run.has_collectives_in_passes(runtime) {
        return settings;
    }
    // Copies that sample by themselves may differ in these.
    settings
        .with("--prompt", format_args!("{:?}", String::from_utf8_lossy(flags.prompt(text))))
        .with("--max-new-tokens or --sample-length", flags.sample_length)
}
