//! LoRA on a whole model: adding, loading, saving and merging adapters, by Hugging Face names and in PEFT's format.

use std::path::Path;

use serde_json::{Map, json};

use super::Model;
use super::names::{HEAD, ROUTER_SUFFIX};
use super::peft_config::{CONFIG_FILE, PeftConfig, matches_pattern};
use crate::error::{Result, ensure, error};
use crate::files::tensors::{self, NamedTensor, SafetensorsFiles};
use crate::files::{StagingFolder, write_json};
use crate::modules::{Linear, Lora, LoraBuilder};
use crate::train::{Module, Scope};

const NAME: &str = "LoRA";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// PEFT names an adapter's tensors `{PEFT_PREFIX}{module}.{LORA_A}` and likewise for `LORA_B`.
const PEFT_PREFIX: &str = "base_model.model.";
const LORA_A: &str = "lora_A.weight";
const LORA_B: &str = "lora_B.weight";

/// A Hugging Face linear module that can take an adapter. It is one of the model's linears, or a segment of one.
#[derive(Clone, Debug)]
struct Target {
    /// Its name without the family's prefix, by which its tensors are looked up.
    canonical_name: String,
    /// Its name with that prefix, as `transformers` and PEFT know it.
    full_name: String,
    linear: Linear,
    segment: Option<String>,
}

#[derive(Debug)]
pub(super) struct AttachedLora {
    target: Target,
    lora: Lora,
}

impl Target {
    /// Whether `pattern`, one of the targets given to [`Model::add_lora`], selects this module.
    fn is_selected_by(&self, pattern: &str) -> bool {
        let is_in_all_linear = self.linear.path() != HEAD && !self.is_router();
        matches_pattern(&self.full_name, pattern) || (pattern == "all-linear" && is_in_all_linear)
    }

    fn is_router(&self) -> bool {
        self.linear.path().ends_with(ROUTER_SUFFIX)
    }

    /// The name by which one of the adapter's two matrices is looked up.
    fn canonical_tensor_name(&self, matrix: &str) -> String {
        format!("{}.{matrix}", self.canonical_name)
    }

    /// The name of one of the adapter's two matrices in PEFT's file.
    fn peft_tensor_name(&self, matrix: &str) -> String {
        format!("{PEFT_PREFIX}{}.{matrix}", self.full_name)
    }

    fn build_lora(&self, settings: LoraBuilder, scope: &Scope) -> Result<Lora> {
        settings.build(&self.linear, self.segment.as_deref(), scope)
    }

    /// Builds this module's adapter with its matrices from `tensors`.
    fn load_lora(&self, settings: LoraBuilder, tensors: &SafetensorsFiles, scope: &Scope) -> Result<Lora> {
        let site = self.linear.adapter_site(self.segment.as_deref())?;
        let a = tensors.require(&self.canonical_tensor_name(LORA_A), &self.peft_tensor_name(LORA_A))?;
        let b = tensors.require(&self.canonical_tensor_name(LORA_B), &self.peft_tensor_name(LORA_B))?;
        a.check_shape(&[settings.rank, site.in_features])?;
        b.check_shape(&[site.out_features, settings.rank])?;

        let lora = self.build_lora(settings, scope)?;
        lora.a().load(&tensors.read_tensor(scope.device(), a)?)?;
        lora.b().load(&tensors.read_tensor(scope.device(), b)?)?;
        Ok(lora)
    }
}

impl Model {
    /// Attaches a new [`Lora`] to each module whose Hugging Face name ends in one of `targets`, such as `q_proj`, and
    /// freezes the rest of the model.
    ///
    /// The target `all-linear` selects every linear but the LM head and the routers. `seed` decides the adapters'
    /// initial values and their dropout.
    pub fn add_lora(&mut self, settings: LoraBuilder, targets: &[&str], seed: u64) -> Result<()> {
        let modules = self.lora_targets()?;
        let unmatched = targets.iter().find(|pattern| !modules.iter().any(|module| module.is_selected_by(pattern)));
        ensure!(
            !targets.is_empty() && unmatched.is_none(),
            Config,
            NAME,
            "no module is called {:?}; the first is {}",
            unmatched.unwrap_or(&""),
            modules[0].full_name
        );

        let scope = Scope::new(self.parameters()[0].device(), seed);
        let mut adapters = Vec::new();
        for target in modules {
            if targets.iter().any(|pattern| target.is_selected_by(pattern)) {
                let lora = target.build_lora(settings, &scope)?;
                adapters.push(AttachedLora { target, lora });
            }
        }
        self.attach(adapters)
    }

    /// Loads a LoRA adapter from a `folder` that PEFT or [`Self::save_lora`] wrote, and freezes the rest of the model.
    /// If it fails, the model is unchanged.
    pub fn load_lora(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let family = self.family(NAME)?;
        let config = PeftConfig::read(folder)?;
        let is_pickled = !folder.join(WEIGHTS_FILE).exists() && folder.join("adapter_model.bin").exists();
        ensure!(
            !is_pickled,
            File,
            folder.display(),
            "it has only pickled weights, which can run code and are never read; convert them to safetensors"
        );
        let tensors = SafetensorsFiles::open(folder, &[WEIGHTS_FILE.to_owned()], |name| {
            family.canonical_name(name.strip_prefix(PEFT_PREFIX).unwrap_or(name))
        })?;

        let scope = Scope::new(self.parameters()[0].device(), 0);
        let mut adapters = Vec::new();
        for target in self.lora_targets()? {
            let is_stored = |matrix| tensors.find(&target.canonical_tensor_name(matrix)).is_some();
            if config.requires_adapter(&target.full_name) || is_stored(LORA_A) || is_stored(LORA_B) {
                let lora = target.load_lora(config.lora_builder(&target.full_name)?, &tensors, &scope)?;
                adapters.push(AttachedLora { target, lora });
            }
        }
        tensors.check_all_used(|_| false)?;
        ensure!(!adapters.is_empty(), File, folder.display(), "{WEIGHTS_FILE} holds no tensors");
        self.attach(adapters)
    }

    /// Writes the adapters to a new or empty `folder` in PEFT's format. All ranks must call it, and the first one
    /// writes.
    pub fn save_lora(&self, folder: impl AsRef<Path>) -> Result<()> {
        let Some(first_adapter) = self.adapters.first() else {
            return Err(error!(State, NAME, "there is no adapter; add or load one"));
        };
        // The config holds the first adapter's settings, and lists the adapters whose rank or alpha differs.
        let defaults = first_adapter.lora.settings();
        let mut rank_pattern = Map::new();
        let mut alpha_pattern = Map::new();
        let mut named_tensors = Vec::new();
        for AttachedLora { target, lora } in &self.adapters {
            for (matrix, parameter) in [(LORA_A, lora.a()), (LORA_B, lora.b())] {
                let gathered = parameter.gather(&parameter.value()?)?.to_device(&parameter.device().host()?)?;
                named_tensors.push(NamedTensor { name: target.peft_tensor_name(matrix), tensor: gathered });
            }

            let name = &target.full_name;
            let settings = lora.settings();
            ensure!(
                settings.dropout == defaults.dropout,
                Config,
                NAME,
                "PEFT has one dropout, but {name} has another than the first"
            );
            if settings.rank != defaults.rank {
                rank_pattern.insert(name.clone(), json!(settings.rank));
            }
            if settings.alpha != defaults.alpha {
                alpha_pattern.insert(name.clone(), json!(settings.alpha));
            }
        }

        let config = json!({
            "peft_type": "LORA",
            "task_type": if self.architecture.causal { "CAUSAL_LM" } else { "FEATURE_EXTRACTION" },
            "base_model_name_or_path": self.origin.as_ref().map(|origin| origin.folder.to_string_lossy()),
            "target_modules": self.peft_target_modules()?,
            "fan_in_fan_out": self.family(NAME)?.spec().is_transposed,
            "r": defaults.rank,
            "lora_alpha": defaults.alpha,
            "lora_dropout": defaults.dropout,
            "rank_pattern": rank_pattern,
            "alpha_pattern": alpha_pattern,
            "bias": "none",
        });
        self.on_first_rank(NAME, || {
            let staging = StagingFolder::new(folder.as_ref())?;
            tensors::write(&staging.folder.join(WEIGHTS_FILE), &named_tensors)?;
            write_json(&staging.folder.join(CONFIG_FILE), config)?;
            staging.commit()
        })?;
        Ok(())
    }

    /// Adds every adapter to the weight that it adapts, and detaches it. A compressed weight that had an adapter is
    /// dequantised.
    pub fn merge_lora(&mut self) -> Result<()> {
        // Only a tied head can refuse a merge. It is moved last, and so merged first, before any weight has changed.
        let head_adapters: Vec<_> =
            self.adapters.extract_if(.., |adapter| adapter.target.linear.path() == HEAD).collect();
        self.adapters.extend(head_adapters);
        while let Some(AttachedLora { target, lora }) = self.adapters.last() {
            lora.merge(&target.linear)?;
            self.adapters.pop();
        }
        Ok(())
    }

    /// Every module that can take an adapter.
    fn lora_targets(&self) -> Result<Vec<Target>> {
        let family = self.family(NAME)?;
        let has_head = self.architecture.causal;
        let mut targets = Vec::new();
        for linear in Linear::all_in(self) {
            for hf_module in family.hf_modules_of_linear(&linear)? {
                targets.push(Target {
                    full_name: family.checkpoint_name(linear.path(), &hf_module.name, has_head),
                    canonical_name: hf_module.name,
                    linear: linear.clone(),
                    segment: hf_module.segment,
                });
            }
        }
        Ok(targets)
    }

    /// Attaches either all of `adapters` or none of them, and then freezes every parameter that is not an adapter's.
    fn attach(&mut self, adapters: Vec<AttachedLora>) -> Result<()> {
        for (index, AttachedLora { target, lora }) in adapters.iter().enumerate() {
            if let Err(cause) = target.linear.attach(target.segment.as_deref(), lora.clone()) {
                for AttachedLora { target, .. } in &adapters[..index] {
                    target.linear.detach(target.segment.as_deref());
                }
                return Err(cause);
            }
        }
        self.adapters.extend(adapters);

        let trainable: Vec<_> = self.adapters.iter().flat_map(|adapter| adapter.lora.parameters()).collect();
        for parameter in self.parameters() {
            if !trainable.contains(&parameter) {
                parameter.set_frozen(true);
            }
        }
        Ok(())
    }

    /// The `target_modules` of a saved config: the full name of each module that has an adapter.
    ///
    /// If all routers have one, they are listed by the last part of their name instead. `transformers` 5 renames their
    /// parent module, so PEFT would not find them by their full names.
    fn peft_target_modules(&self) -> Result<Vec<&str>> {
        let routers = self.lora_targets()?.iter().filter(|target| target.is_router()).count();
        let adapted_routers = self.adapters.iter().filter(|adapter| adapter.target.is_router()).count();

        let mut names = Vec::new();
        for AttachedLora { target, .. } in &self.adapters {
            let name = match target.full_name.rsplit_once('.') {
                Some((_, last_part)) if target.is_router() && adapted_routers == routers => last_part,
                _ => &target.full_name,
            };
            names.push(name);
        }
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }
}
