//! Finds a model's folder, and fetches it from the Hugging Face hub if it is not local.

mod cache;
mod client;
mod download;
mod env;
mod retry;

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::Value;

use crate::output::log;
use crate::text_file::read_json;
use cache::{ModelCache, is_safe_segment};
use client::Client;
use download::download;

const CONFIG: &str = "config.json";
const SHARD_INDEX: &str = "model.safetensors.index.json";
/// These are fetched if the model has them.
const OPTIONAL_FILES: [&str; 8] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "hf_quant_config.json",
];

/// Which of a model's files to fetch.
#[derive(Clone, Copy)]
enum Files {
    All,
    ConfigOnly,
}

/// Returns `model` itself if that is a folder, or else the cached copy of the hub's model of that name.
pub fn model_folder(model: &Path, revision: Option<&str>) -> Result<PathBuf> {
    find_or_fetch(model, revision, Files::All)
}

/// Returns the `config.json` in the [`model_folder`], without fetching anything else.
pub fn config_path(model: &Path, revision: Option<&str>) -> Result<PathBuf> {
    Ok(find_or_fetch(model, revision, Files::ConfigOnly)?.join(CONFIG))
}

fn find_or_fetch(model: &Path, revision: Option<&str>, files: Files) -> Result<PathBuf> {
    if model.exists() {
        ensure!(revision.is_none(), "--revision is for a model on the hub, but {} is a folder", model.display());
        return Ok(model.to_owned());
    }

    let is_hub_name = |name: &&str| name.split('/').count() <= 2 && name.split('/').all(is_safe_segment);
    let Some(name) = model.to_str().filter(is_hub_name) else {
        bail!("{} is neither a folder nor the name of a model on the hub", model.display());
    };
    let cache = ModelCache::new(name)?;
    let revision = revision.unwrap_or("main");
    ensure!(revision.split('/').all(is_safe_segment), "--revision {revision:?} is no branch, tag or commit");

    if let Some(variable) = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| env::is_true(name)) {
        return cache
            .find_snapshot(revision)
            .with_context(|| format!("{name} is no folder and is not in the cache, and {variable} is set"));
    }
    Repository { client: Client::new(), cache, name }.fetch(revision, files)
}

/// A model on the hub, with its cache on this machine.
struct Repository<'a> {
    client: Client,
    cache: ModelCache,
    name: &'a str,
}

impl Repository<'_> {
    /// Returns the folder of the snapshot. If the hub cannot resolve `revision`, a cached snapshot serves instead.
    fn fetch(&self, revision: &str, files: Files) -> Result<PathBuf> {
        let name = self.name;
        let commit = match self.client.file_metadata(name, revision, CONFIG) {
            Ok(Some(config)) => config.commit,
            Ok(None) => bail!("{name} is no folder, and the hub has no config.json for it at {revision}"),
            Err(cause) => {
                let Some(snapshot) = self.cache.find_snapshot(revision) else {
                    return Err(cause.context(format!("{name} is no folder, and cannot be fetched")));
                };
                log(format_args!("Using the cached {name}: {cause:#}"));
                return Ok(snapshot);
            }
        };

        let cannot_fetch = || format!("cannot fetch {name}");
        match files {
            Files::All => {
                self.fetch_all_files(&commit).with_context(cannot_fetch)?;
                // Offline runs trust a ref to lead to weights, so it is written only once they are all there.
                self.cache.write_ref(revision, &commit)?;
            }
            Files::ConfigOnly => {
                self.fetch_if_present(&commit, CONFIG).with_context(cannot_fetch)?;
            }
        }
        Ok(self.cache.snapshot(&commit))
    }

    fn fetch_all_files(&self, commit: &str) -> Result<()> {
        self.fetch_required(commit, CONFIG)?;
        for file_name in OPTIONAL_FILES {
            self.fetch_if_present(commit, file_name)?;
        }
        if self.fetch_if_present(commit, "model.safetensors")? {
            return Ok(());
        }
        if self.fetch_if_present(commit, SHARD_INDEX)? {
            return self.fetch_shards(commit);
        }
        for pickle in ["pytorch_model.bin", "pytorch_model.bin.index.json"] {
            let is_pickled = self.client.file_metadata(self.name, commit, pickle)?.is_some();
            ensure!(
                !is_pickled,
                "it has only pickled weights ({pickle}), which can run code and are never read; convert \
                 them in Python, with from_pretrained and save_pretrained, and save the tokenizer to that folder too"
            );
        }
        bail!("it has no safetensors weights")
    }

    fn fetch_shards(&self, commit: &str) -> Result<()> {
        let index = read_json(&self.cache.snapshot(commit).join(SHARD_INDEX))?;
        let Some(weight_map) = index["weight_map"].as_object() else { return Ok(()) };
        let shards: BTreeSet<_> = weight_map.values().filter_map(Value::as_str).collect();
        for shard in shards {
            self.fetch_required(commit, shard)?;
        }
        Ok(())
    }

    fn fetch_required(&self, commit: &str, file_name: &str) -> Result<()> {
        ensure!(self.fetch_if_present(commit, file_name)?, "{file_name} is missing");
        Ok(())
    }

    /// Returns whether the model has that file, which is then in the cache.
    fn fetch_if_present(&self, commit: &str, file_name: &str) -> Result<bool> {
        ensure!(is_safe_segment(file_name), "{file_name:?} is no plain name of a file");
        if self.cache.snapshot(commit).join(file_name).exists() {
            return Ok(true);
        }
        let Some(metadata) = self.client.file_metadata(self.name, commit, file_name)? else { return Ok(false) };

        let download_with_progress = |file: &mut File| {
            let size = metadata.size.unwrap_or(0);
            log(format_args!("Fetching {file_name} of {} ({})", self.name, HumanBytes(size)));
            let is_quiet = env::is_true("HF_HUB_DISABLE_PROGRESS_BARS");
            let bar = if is_quiet { ProgressBar::hidden() } else { ProgressBar::new(size) };
            let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
            download(&self.client, &metadata, bar.with_style(style).wrap_write(file))
        };
        self.cache.add_file(commit, file_name, &metadata.etag, download_with_progress).context(file_name.to_owned())?;
        Ok(true)
    }
}
