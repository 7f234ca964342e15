//! Finding a model's folder, through the Hugging Face hub if need be.

mod cache;
mod client;
mod transfer;
mod url;
mod variables;

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::Value;

use crate::output::log;
use crate::text_file::read_json;
use cache::{Cache, is_plain};
use client::Client;
use transfer::transfer;
use variables::is_set;

const INDEX: &str = "model.safetensors.index.json";
const COMPANIONS: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"];

/// `model` itself if that is a folder, or else the cache's copy of the model of that name.
pub fn folder(model: &Path, revision: Option<&str>) -> Result<PathBuf> {
    find(model, revision, true)
}

/// The `config.json` in that folder. Nothing else is fetched.
pub fn config(model: &Path, revision: Option<&str>) -> Result<PathBuf> {
    Ok(find(model, revision, false)?.join("config.json"))
}

fn find(model: &Path, revision: Option<&str>, is_whole: bool) -> Result<PathBuf> {
    if model.exists() {
        ensure!(revision.is_none(), "--revision is for a model on the hub, but {} is a folder", model.display());
        return Ok(model.to_owned());
    }
    let name = model.to_str().filter(|name| name.split('/').count() <= 2 && name.split('/').all(is_plain));
    let name =
        name.with_context(|| format!("{} is neither a folder nor the name of a model on the hub", model.display()))?;
    let cache = Cache::new(name)?;
    let revision = revision.unwrap_or("main");
    ensure!(revision.split('/').all(is_plain), "--revision {revision:?} is no branch, tag or commit");
    if let Some(offline) = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_set(name)) {
        return cache
            .find(revision)
            .with_context(|| format!("{name} is no folder and is not in the cache, and {offline} is set"));
    }
    let download = Download { client: Client::new(), cache, model: name };
    let listing = match (download.client.describe(name, revision, "config.json"), download.cache.find(revision)) {
        (Err(cause), Some(cached)) => {
            log(format_args!("Using the cached {name}: {cause:#}"));
            return Ok(cached);
        }
        (listing, _) => listing.with_context(|| format!("{name} is no folder, and cannot be fetched"))?,
    };
    let commit = listing
        .with_context(|| format!("{name} is no folder, and the hub has no config.json for it at {revision}"))?
        .commit;
    let fetched = if is_whole { download.all(&commit) } else { download.file(&commit, "config.json").map(drop) };
    fetched.with_context(|| format!("cannot fetch {name}"))?;
    // Offline, a revision must lead to weights.
    if is_whole {
        download.cache.remember(revision, &commit)?;
    }
    Ok(download.cache.snapshot(&commit))
}

struct Download<'a> {
    client: Client,
    cache: Cache,
    model: &'a str,
}

impl Download<'_> {
    fn all(&self, commit: &str) -> Result<()> {
        let needed = |name: &str| self.file(commit, name)?.then_some(()).with_context(|| format!("{name} is missing"));
        needed("config.json")?;
        COMPANIONS.iter().try_for_each(|name| self.file(commit, name).map(drop))?;
        if self.file(commit, "model.safetensors")? {
            return Ok(());
        }
        if !self.file(commit, INDEX)? {
            for pickle in ["pytorch_model.bin", "pytorch_model.bin.index.json"] {
                let is_pickled = self.client.describe(self.model, commit, pickle)?.is_some();
                ensure!(!is_pickled, "it has only pickled weights ({pickle}), which can run code and are never read");
            }
            bail!("it has no safetensors weights");
        }
        let index = read_json(&self.cache.snapshot(commit).join(INDEX))?;
        let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values()).filter_map(Value::as_str);
        shards.collect::<BTreeSet<_>>().into_iter().try_for_each(needed)
    }

    /// Whether the model has that file, which is then in the cache.
    fn file(&self, commit: &str, name: &str) -> Result<bool> {
        ensure!(is_plain(name), "{name:?} is no plain name of a file");
        if self.cache.snapshot(commit).join(name).exists() {
            return Ok(true);
        }
        let Some(listing) = self.client.describe(self.model, commit, name)? else { return Ok(false) };
        let size = listing.size.unwrap_or(0);
        let is_quiet = is_set("HF_HUB_DISABLE_PROGRESS_BARS");
        let fill = |file: &mut File| {
            log(format_args!("Fetching {name} of {} ({})", self.model, HumanBytes(size)));
            let bar = if is_quiet { ProgressBar::hidden() } else { ProgressBar::new(size) };
            let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
            transfer(&self.client, &listing, bar.with_style(style).wrap_write(file))
        };
        self.cache.add([commit, name, &listing.etag], fill).context(name.to_owned()).map(|()| true)
    }
}
