//! `ottava finetune`: trains a pretrained model, or an adapter on it, on the user's data.

mod data;
mod flags;
mod settings;
mod task;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ottava::models::{Architecture, Examples, LossOptions, Model, ModelOptions, Trainer, TrainerOptions};
use ottava::prelude::*;
use ottava::text::Tokenizer;
use serde_json::json;

use crate::Ending;
use crate::output::log;
use crate::precision::default_precision;
use crate::pretrained::check_same_model;
use crate::runtime::Runtime;
use crate::signals::StopSignals;
use crate::training::layout::RankLayout;
use crate::training::{Outcome, Report, Run, RunConfig, Saver, check_out_folder, clip_limit, write_result};
use data::Data;
pub use flags::FinetuneFlags;
use task::FinetuneTask;

/// What all ranks share.
struct Job<'a> {
    flags: &'a FinetuneFlags,
    config: &'a RunConfig<'a>,
    model_folder: &'a Path,
    model_options: ModelOptions,
    architecture: &'a Architecture,
    tokenizer: &'a Tokenizer,
    data: &'a Data<'a>,
}

struct RankResult {
    outcome: Outcome,
    /// Where the model or the adapter is, if the run has completed.
    folder: Option<PathBuf>,
}

pub fn run(flags: &FinetuneFlags, runtime: &Runtime, signals: &StopSignals) -> Result<Ending> {
    let numerics =
        flags.recipe.resolve(&runtime.device, flags.precision.unwrap_or(default_precision(&runtime.device)))?;
    flags.run.check(numerics, runtime)?;
    flags.keep_out.check(numerics)?;
    ensure!(
        flags.trains_adapter() || !flags.loading.compresses_weights(),
        "--weights freezes the model, so only an adapter can train; add --lora-rank"
    );
    let report = Report::prepare(&flags.run, runtime)?;
    check_out_folder(&flags.out, &flags.run, runtime)?;

    let model_folder = flags.loading.source.folder()?;
    let model_options = flags.loading.model_options(numerics.dtype)?;
    let architecture = Architecture::load(&model_folder, &model_options)?;
    ensure!(architecture.causal, "--model is an encoder, which predicts no next token; use a causal language model");
    let tokenizer = Tokenizer::load(&model_folder)?;
    let data = Data::open(flags, &architecture, &tokenizer)?;

    let total_steps = data.total_steps()?;
    if flags.optimization.warmup_steps >= total_steps {
        log(format_args!("warning: the run has {total_steps} steps, so it ends within its --warmup-steps"));
    }

    let summary = data.training.summary();
    let config = RunConfig {
        flags: &flags.run,
        runtime,
        numerics,
        signals,
        settings: settings::loss_settings(flags, &data, &model_folder)?,
        data_description: format!(
            "{} examples, with {} tokens in all and {} in the loss,",
            data.training.count(),
            summary.tokens,
            summary.predicted_tokens
        ),
        length_description: match flags.optimization.steps {
            Some(steps) => format!("--steps is {steps}"),
            None => format!("--epochs gives {total_steps} steps"),
        },
    }
    .checked(settings::other_settings(flags, &data)?)?;
    flags.loading.check_settings(runtime)?;

    let job = Job {
        flags,
        config: &config,
        model_folder: &model_folder,
        model_options,
        architecture: &architecture,
        tokenizer: &tokenizer,
        data: &data,
    };
    let mut by_rank =
        runtime.run_on_mesh(&runtime.device, runtime.tp_size, |mesh, parallel| job.run(mesh, parallel))?;
    job.report(report, &by_rank.swap_remove(0))
}

impl Job<'_> {
    fn run(&self, mesh: &Mesh, parallel: &Parallel) -> Result<RankResult> {
        let Self { flags, config, data, .. } = *self;
        let mut saver = Saver::open(&flags.run.saving, mesh)?;
        let kv_heads = self.architecture.kv_heads.unwrap_or(self.architecture.heads);
        let layout = flags.run.layout.for_rank(config.runtime, mesh, parallel, kv_heads)?;
        let model = self.load_model(mesh, &layout)?;

        let optimization = &flags.optimization;
        let options = TrainerOptions::new(data.total_steps()?, flags.schedule())
            .recipe(config.numerics.recipe)
            .weight_decay(optimization.weight_decay)
            .clipping(clip_limit(optimization.clip));
        let loss_options =
            LossOptions::default().label_smoothing(optimization.label_smoothing).z_loss(optimization.z_loss);
        let trainer = Trainer::new(&model, flags.run.layout.apply_to(options, &layout))?.loss_options(loss_options)?;

        let mut run =
            Run::new(config, mesh, &layout, trainer, FinetuneTask::new(flags, data, &model, config.runtime.seed)?);
        run.start(&mut saver)?;
        let mut outcome = run.train(saver)?;
        let mut folder = None;
        if outcome.is_complete() {
            folder = Some(write_result(mesh, &layout.sharding, &flags.out, |folder| {
                Ok(if flags.trains_adapter() { model.save_lora(folder) } else { model.export(folder) }?)
            })?);
        }
        run.evaluate_at_end(&mut outcome)?;
        Ok(RankResult { outcome, folder })
    }

    /// This rank's shard of the model, in which all that is to train is unfrozen.
    fn load_model(&self, mesh: &Mesh, layout: &RankLayout) -> Result<Model> {
        let Self { flags, config, .. } = *self;
        let seed = config.runtime.seed;
        let options = self
            .model_options
            .clone()
            .parallel(layout.parallel.clone())
            .sharding(layout.sharding.clone())
            .pipeline(layout.pipeline.clone())
            .vocabulary_parallel(!flags.loading.compresses_weights())
            .recompute_by_layer(flags.run.recompute.by_layer(self.architecture.layers)?)
            .f32_gradients(true)
            .seed(seed);
        let is_main_rank = mesh.rank() == 0;
        let mut model =
            flags.loading.load_and_check(self.model_folder, mesh.device(), options, self.tokenizer, is_main_rank)?;

        let lora = &flags.new_lora;
        if let Some(rank) = lora.lora_rank {
            let settings = Lora::builder(rank).alpha(lora.lora_alpha.unwrap_or(rank as f32)).dropout(lora.lora_dropout);
            let targets: Vec<_> = lora.lora_targets.iter().map(String::as_str).collect();
            let added = model.add_lora(settings, &targets, seed);
            added.with_context(|| format!("--lora-rank {rank} on --lora-targets {}", targets.join(" ")))?;
        }
        if !flags.trains_adapter() {
            // Weights that are stored in FP8 load frozen.
            for parameter in model.parameters() {
                parameter.decompress()?;
                parameter.set_frozen(false);
            }
        }
        flags.keep_out.apply(&model, config.numerics, &layout.pipeline, mesh.device())?;
        check_same_model(&model, layout.pipeline.group(), config.runtime)?;
        Ok(model)
    }

    fn report(&self, report: Report, RankResult { outcome, folder }: &RankResult) -> Result<Ending> {
        let Self { flags, config, data, .. } = *self;
        let eval_loss = outcome.held_out_losses.last().filter(|_| outcome.is_complete()).map(|last| last.loss);
        let mut json = json!({
            "examples": data.training.count(),
            "cut_examples": data.training.summary().cut_examples,
            "folder": folder.as_ref().map(|folder| folder.to_string_lossy()),
        });
        if data.held_out.is_some() {
            json["eval_loss"] = json!(eval_loss);
            json["eval_losses"] = json!(outcome.held_out_losses);
        }

        let mut lines = Vec::new();
        if let Some(loss) = eval_loss {
            lines.push(format!("Held-out loss {loss:.4}, perplexity {:.3}.", loss.exp()));
        }
        if let Some(folder) = folder.as_ref().map(|folder| folder.display()) {
            lines.push(if flags.trains_adapter() {
                format!("The adapter is in {folder}. Give that as --lora to generate, eval or export.")
            } else {
                format!("The model is in {folder}. Give that as --model to generate, eval or export.")
            });
        }
        report.finish(config, outcome, json, &lines.join("\n"))
    }
}
