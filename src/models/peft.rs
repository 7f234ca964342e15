//! LoRA on a whole model, by its family's names and in PEFT's format.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::Model;
use super::names::{HEAD, ROUTER};
use crate::error::{Result, ensure, error};
use crate::files::json::{Limit, read_object};
use crate::files::tensors::{self, Tensors};
use crate::files::{Staging, write_json};
use crate::modules::{Linear, Lora, LoraBuilder};
use crate::train::{Module, Scope};

const NAME: &str = "LoRA";
const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
const FACTORS: [&str; 2] = ["lora_A.weight", "lora_B.weight"];
const PLAIN: &str = "only plain LoRA is";
/// Settings that are followed, or that do not touch the result. Any other must be off.
const UNDERSTOOD: [&str; 24] = [
    "peft_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "bias",
    "init_lora_weights",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
    "task_type",
    "auto_mapping",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
];

/// One of their linear modules.
#[derive(Clone, Debug)]
struct Target {
    /// Without the family's prefix, and with it.
    names: [String; 2],
    linear: Linear,
    segment: Option<String>,
}

#[derive(Debug)]
pub(super) struct Adapted(Target, Lora);

impl Target {
    /// PEFT's rule: a pattern is the whole name, or its last parts.
    fn matches(&self, pattern: &str) -> bool {
        self.names[1].strip_suffix(pattern).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    fn is_router(&self) -> bool {
        self.linear.path().ends_with(ROUTER)
    }
}

impl Model {
    fn targets(&self) -> Result<Vec<Target>> {
        let family = self.family(NAME)?;
        let mut targets = Vec::new();
        for linear in Linear::all_in(self) {
            targets.extend(family.pieces_of(&linear)?.into_iter().map(|piece| {
                let stored = family.stored(linear.path(), &piece.name, self.architecture.causal);
                Target { names: [piece.name, stored], linear: linear.clone(), segment: piece.segment }
            }));
        }
        Ok(targets)
    }

    /// Attaches all or none, and freezes everything else.
    fn attach(&mut self, new: Vec<Adapted>) -> Result<()> {
        for (index, Adapted(target, lora)) in new.iter().enumerate() {
            target.linear.attach(target.segment.as_deref(), lora.clone()).inspect_err(|_| {
                for Adapted(done, _) in &new[..index] {
                    done.linear.detach(done.segment.as_deref());
                }
            })?;
        }
        self.adapters.extend(new);
        let trained: Vec<_> = self.adapters.iter().flat_map(|each| each.1.parameters()).collect();
        self.parameters().iter().filter(|each| !trained.contains(each)).for_each(|each| each.set_frozen(true));
        Ok(())
    }

    /// Freezes the model, and attaches a [`Lora`] to each module whose name in its family ends in one of `targets`,
    /// such as `q_proj`. `all-linear` is all but the head and the routers. `seed` decides the first values and the
    /// dropout.
    pub fn add_lora(&mut self, settings: LoraBuilder, targets: &[&str], seed: u64) -> Result<()> {
        let all = self.targets()?;
        let scope = Scope::new(self.parameters()[0].device(), seed);
        let is_meant = |target: &Target, pattern: &str| {
            target.matches(pattern) || (pattern == "all-linear" && target.linear.path() != HEAD && !target.is_router())
        };
        let unknown = targets.iter().find(|pattern| !all.iter().any(|target| is_meant(target, pattern)));
        ensure!(
            !targets.is_empty() && unknown.is_none(),
            Config,
            NAME,
            "no module is called {:?}; the first is {}",
            unknown.unwrap_or(&""),
            all[0].names[1]
        );
        let chosen = all.into_iter().filter(|target| targets.iter().any(|pattern| is_meant(target, pattern)));
        let build = |target: Target| {
            Ok(Adapted(target.clone(), settings.build(&target.linear, target.segment.as_deref(), &scope)?))
        };
        self.attach(chosen.map(build).collect::<Result<_>>()?)
    }

    /// Reads a LoRA adapter that PEFT or [`Self::save_lora`] wrote, and freezes the rest. If it fails, nothing changes.
    pub fn load_lora(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let family = self.family(NAME)?;
        let config = Value::from(read_object(&folder.join(CONFIG), Limit::CONFIG)?);
        check_supported(&config)?;
        let is_pickled = !folder.join(WEIGHTS).exists() && folder.join("adapter_model.bin").exists();
        ensure!(
            !is_pickled,
            File,
            folder.display(),
            "it has only pickled weights, which can run code and are never read; convert them to safetensors"
        );
        let tensors = Tensors::open(folder, &[WEIGHTS.to_owned()], |name| {
            family.normalised(name.strip_prefix(PREFIX).unwrap_or(name))
        })?;
        let scope = Scope::new(self.parameters()[0].device(), 0);
        let mut new = Vec::new();
        let is_filtered = !(config["layers_to_transform"].is_null() && config["exclude_modules"].is_null());
        let listed: Vec<_> =
            config["target_modules"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        for target in self.targets()? {
            let [own, shown] = [("", 0), (PREFIX, 1)]
                .map(|(prefix, which)| FACTORS.map(|factor| format!("{prefix}{}.{factor}", target.names[which])));
            let is_needed = !is_filtered && listed.iter().any(|pattern| target.matches(pattern));
            if !is_needed && own.iter().all(|name| tensors.find(name).is_none()) {
                continue;
            }
            let settings = settings_for(&config, &target)?;
            let site = target.linear.adapter_site(target.segment.as_deref())?;
            let a = tensors.get(&own[0], &shown[0])?;
            let b = tensors.get(&own[1], &shown[1])?;
            a.check_shape(&[settings.rank, site.in_features])?;
            b.check_shape(&[site.out_features, settings.rank])?;
            let lora = settings.build(&target.linear, target.segment.as_deref(), &scope)?;
            lora.a().load(&tensors.whole(scope.device(), a)?)?;
            lora.b().load(&tensors.whole(scope.device(), b)?)?;
            new.push(Adapted(target, lora));
        }
        tensors.check_all_used(|_| false)?;
        ensure!(!new.is_empty(), File, folder.display(), "{WEIGHTS} holds no tensors");
        self.attach(new)
    }

    /// Whole names, but only the last part for routers if all are adapted: `transformers` 5 renames their parent, and
    /// PEFT then misses the whole name.
    fn adapted_modules(&self) -> Result<BTreeSet<&str>> {
        let adapted = || self.adapters.iter().map(|each| &each.0);
        let has_every_router = adapted().filter(|target| target.is_router()).count()
            == self.targets()?.iter().filter(|target| target.is_router()).count();
        let names = adapted().map(|target| match target.names[1].rsplit_once('.') {
            Some((_, last)) if has_every_router && target.is_router() => last,
            _ => &target.names[1],
        });
        Ok(names.collect())
    }

    /// Writes the adapters to a new or empty `folder`, for PEFT. All ranks must call it, and the first writes.
    pub fn save_lora(&self, folder: impl AsRef<Path>) -> Result<()> {
        let first = self
            .adapters
            .first()
            .ok_or_else(|| error!(State, NAME, "there is no adapter; add or load one"))?
            .1
            .settings();
        let mut all = Vec::new();
        let mut ranks = Map::new();
        let mut alphas = Map::new();
        for Adapted(Target { names: [_, name], .. }, lora) in &self.adapters {
            for (factor, parameter) in FACTORS.iter().zip([lora.a(), lora.b()]) {
                let whole = parameter.gather(&parameter.value()?)?.to_device(&parameter.device().host()?)?;
                all.push((format!("{PREFIX}{name}.{factor}"), whole));
            }
            let own = lora.settings();
            ensure!(
                own.dropout == first.dropout,
                Config,
                NAME,
                "PEFT has one dropout, but {name} has another than the first"
            );
            ranks.extend((own.rank != first.rank).then(|| (name.clone(), json!(own.rank))));
            alphas.extend((own.alpha != first.alpha).then(|| (name.clone(), json!(own.alpha))));
        }
        let config = json!({
            "peft_type": "LORA",
            "task_type": if self.architecture.causal { "CAUSAL_LM" } else { "FEATURE_EXTRACTION" },
            "base_model_name_or_path": self.origin.as_ref().map(|origin| origin.folder.to_string_lossy()),
            "target_modules": self.adapted_modules()?,
            "fan_in_fan_out": self.family(NAME)?.0.transposed,
            "r": first.rank,
            "lora_alpha": first.alpha,
            "lora_dropout": first.dropout,
            "rank_pattern": ranks,
            "alpha_pattern": alphas,
            "bias": "none",
        });
        let write = || {
            let staging = Staging::new(folder.as_ref())?;
            tensors::write(&staging.folder.join(WEIGHTS), &all)?;
            write_json(&staging.folder.join(CONFIG), config)?;
            staging.commit()
        };
        self.on_first_rank(NAME, write).map(drop)
    }

    /// Adds every adapter to its weight, and detaches it. Compressed weights that had one are decompressed.
    pub fn merge_lora(&mut self) -> Result<()> {
        // Only a tied head can refuse, so it goes first, before any weight has changed.
        self.adapters.sort_by_key(|each| each.0.linear.path() == HEAD);
        while let Some(Adapted(target, lora)) = self.adapters.last() {
            lora.merge(&target.linear)?;
            self.adapters.pop();
        }
        Ok(())
    }
}

fn check_supported(config: &Value) -> Result<()> {
    for (key, value) in config.as_object().into_iter().flatten().filter(|entry| !entry.1.is_null()) {
        let is_plain = |letter: char| letter.is_alphanumeric() || "._".contains(letter);
        let (is_supported, advice) = match key.as_str() {
            "peft_type" => (value == "LORA", PLAIN),
            "bias" => (value == "none", PLAIN),
            // PiSSA and its like also change the base weights.
            "init_lora_weights" => {
                (value.as_str().is_none_or(|init| ["gaussian", "eva", "orthogonal"].contains(&init)), PLAIN)
            }
            "use_rslora" => (value.is_boolean(), "use true or false"),
            "rank_pattern" | "alpha_pattern" => (
                value.as_object().is_some_and(|patterns| patterns.keys().all(|name| name.chars().all(is_plain))),
                "use plain names, each with its number",
            ),
            key => (UNDERSTOOD.contains(&key) || [json!(false), json!({}), json!([])].contains(value), PLAIN),
        };
        ensure!(is_supported, Config, CONFIG, "{key} = {value} is not supported; {advice}");
    }
    Ok(())
}

fn settings_for(config: &Value, target: &Target) -> Result<LoraBuilder> {
    let number = |key: &str, patterns: &str, default: f64| {
        let own = config[patterns].as_object().into_iter().flatten().find(|(pattern, _)| target.matches(pattern));
        let value = own.map_or(&config[key], |each| each.1);
        value
            .as_f64()
            .or(value.is_null().then_some(default))
            .ok_or_else(|| error!(Config, CONFIG, "{key} = {value} is no number"))
    };
    let rank = number("r", "rank_pattern", 8.0)?;
    let alpha = number("lora_alpha", "alpha_pattern", 8.0)?;
    ensure!(rank >= 1.0 && rank.fract() == 0.0, Config, CONFIG, "r = {rank} is no rank; use a whole number from 1 on");
    let alpha = if config["use_rslora"] == true { alpha * rank.sqrt() } else { alpha };
    Ok(Lora::builder(rank as usize).alpha(alpha as f32).dropout(number("lora_dropout", "", 0.0)? as f32))
}
