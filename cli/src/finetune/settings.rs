//! The flags of `finetune` that a checkpoint stores, and those that processes compare.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ottava::JsonLimit;
use ottava::comm::Settings;

use super::data::{Data, identify};
use super::flags::{FinetuneFlags, ScheduleName};
use crate::flags::{given_or_not, name_of};
use crate::training::{OnChange, RunSettings};

/// The checkpoint's key for the [`RunSettings`].
const SETTINGS_KEY: &str = "finetune/settings";
/// A file of weights is known by this many blocks, spread evenly over it.
const SAMPLED_BLOCKS: u64 = 1024;
const BLOCK_BYTES: u64 = 256;

pub fn loss_settings(flags: &FinetuneFlags, data: &Data<'_>, model_folder: &Path) -> Result<RunSettings> {
    let FinetuneFlags { optimization, new_lora, .. } = flags;
    let mut settings = RunSettings::new(SETTINGS_KEY)
        .with("data", identify(&data.training), OnChange::NewData)
        .noting("seq-len", data.seq_len)
        .noting("batch-size", optimization.batch_size)
        .noting("packing", flags.packing)
        .noting("micro-batch-size", given_or_not(flags.run.micro_batch_size))
        .noting("no-shuffle", flags.no_shuffle)
        .noting("learning-rate", flags.learning_rate())
        .noting("schedule", name_of(&optimization.schedule))
        .noting("warmup-steps", optimization.warmup_steps)
        .noting("weight-decay", optimization.weight_decay)
        .noting("clip", optimization.clip)
        .noting("label-smoothing", optimization.label_smoothing)
        .noting("z-loss", optimization.z_loss)
        .noting("keep-out-of-fp8", &flags.keep_out)
        .noting("model's config", identify_file(&model_folder.join("config.json"))?)
        .noting("weights", flags.loading.describe_compression())
        .with("lora-rank", given_or_not(new_lora.lora_rank), OnChange::Refuse);
    if optimization.schedule != ScheduleName::Constant {
        settings = settings.noting("steps", data.total_steps()?);
    }
    if let Some(rank) = new_lora.lora_rank {
        settings = settings
            .noting("lora-alpha", new_lora.lora_alpha.unwrap_or(rank as f32))
            .noting("lora-targets", new_lora.lora_targets.join(" "))
            .noting("lora-dropout", new_lora.lora_dropout);
    }
    if let Some(folder) = flags.loading.adapter_folder() {
        settings =
            settings.noting("lora's config", identify_file(&folder.join("adapter_config.json")).context("--lora")?);
    }
    if flags.trains_adapter() {
        // The checkpoint leaves out the frozen weights, so nothing else would show that they are others.
        let weights = identify_weights(model_folder).with_context(|| model_folder.display().to_string())?;
        settings = settings.with("model", weights, OnChange::Refuse);
    }
    Ok(settings)
}

/// The other flags that all processes must agree on.
pub fn other_settings(flags: &FinetuneFlags, data: &Data<'_>) -> Result<Settings> {
    Ok(Settings::default()
        .with("--steps", data.total_steps()?)
        .with("--eval-data", given_or_not(data.held_out.as_ref().map(identify)))
        .with("--eval-every", given_or_not(flags.eval_every))
        .with("--fast-accumulation", flags.recipe.fast_accumulation))
}

fn identify_file(path: &Path) -> Result<String> {
    let text = JsonLimit::CONFIG.read_text(path)?;
    Ok(format!("a file with the checksum {:08x}", crc32fast::hash(text.as_bytes())))
}

/// Tells one model's weights from another's, whatever their folders, without reading them all.
fn identify_weights(folder: &Path) -> Result<String> {
    let mut paths: Vec<PathBuf> = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "safetensors") && path.is_file());
    paths.sort();

    let mut sample = Vec::new();
    for path in paths {
        let mut file = File::open(path)?;
        let stride = file.metadata()?.len().div_ceil(SAMPLED_BLOCKS);
        for block in 0..SAMPLED_BLOCKS {
            file.seek(SeekFrom::Start(block * stride))?;
            file.by_ref().take(BLOCK_BYTES).read_to_end(&mut sample)?;
        }
    }
    Ok(format!("weights with the checksum {:08x}", crc32fast::hash(&sample)))
}
