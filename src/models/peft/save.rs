//! Writing a model's adapters as a folder in PEFT's format.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::adapter::Adapter;
use super::base_tensors::{BaseTensor, TRAINED_ROWS};
use super::config::CONFIG_FILE;
use super::{BASE_LAYER, NAME, PEFT_PREFIX, WEIGHTS_FILE};
use crate::error::{Result, ensure, error};
use crate::files::tensors::{self, NamedTensor};
use crate::files::{StagingFolder, write_json};
use crate::models::Model;
use crate::models::names::ROUTER_SUFFIX;
use crate::ops;
use crate::tensor::Tensor;

/// What `transformers` 5 calls every LM head, even where checkpoints have another name for it.
const LM_HEAD: &str = "lm_head";
/// Where it puts the text model of a multimodal one.
const TEXT_MODEL_PREFIX: &str = "model.language_model.";

impl Model {
    /// Writes the adapters to a new or empty `folder` in PEFT's format, with any of the model's own tensors that
    /// [`Self::load_lora`] has replaced. All ranks must call it, and the first one writes.
    pub fn save_lora(&self, folder: impl AsRef<Path>) -> Result<()> {
        let config = self.peft_config()?;
        let named_tensors = self.peft_tensors()?;
        self.on_first_rank(NAME, || {
            let staging = StagingFolder::new(folder.as_ref())?;
            staging.write(WEIGHTS_FILE, |path| tensors::write(path, &named_tensors))?;
            staging.write(CONFIG_FILE, |path| write_json(path, config))?;
            staging.commit(CONFIG_FILE)
        })?;
        Ok(())
    }

    /// Gathers the tensors of the adapter's file on the first rank's host.
    fn peft_tensors(&self) -> Result<Vec<NamedTensor>> {
        let mut named_tensors = Vec::new();
        for adapter in &self.adapters.attached {
            for matrix in adapter.matrices() {
                let Some(mut tensor) = self.gather_on_first_rank(&matrix.parameter, || matrix.parameter.value())?
                else {
                    continue;
                };
                if matrix.is_transposed {
                    tensor = ops::transpose(&tensor, 0, 1)?;
                }
                let name = format!("{PEFT_PREFIX}{}.{}", self.name_in_peft(&adapter.module), matrix.name);
                named_tensors.push(NamedTensor { name, tensor: tensor.to_device(&tensor.device().host()?)? });
            }
        }

        for BaseTensor { parameter, hf_tensor, is_stored_whole, trained_tokens, .. } in &self.adapters.base_tensors {
            let Some(gathered) = self.gather_on_first_rank(parameter, || parameter.value())? else { continue };
            let tensor = hf_tensor.cut_from(&gathered)?;
            let mut prefix = format!("{PEFT_PREFIX}{}", self.name_in_peft(&hf_tensor.module));
            if let Some(tokens) = trained_tokens {
                let rows: Vec<_> = tokens.iter().map(|&token| token as i32).collect();
                let rows = ops::gather_rows(&tensor, &Tensor::from_slice(tensor.device(), &[rows.len()], &rows)?)?;
                named_tensors.push(NamedTensor { name: format!("{prefix}.{TRAINED_ROWS}"), tensor: rows });
            }
            if self.adapters.attached.iter().any(|adapter| adapter.module == hf_tensor.module) {
                prefix = format!("{prefix}.{BASE_LAYER}");
            }
            if *is_stored_whole {
                named_tensors.push(NamedTensor { name: format!("{prefix}.{}", hf_tensor.kind), tensor });
            }
        }
        Ok(named_tensors)
    }

    /// The config holds the first adapter's settings, and lists the adapters whose rank or alpha differs.
    fn peft_config(&self) -> Result<Value> {
        let Some(first_adapter) = self.adapters.attached.first() else {
            return Err(error!(State, NAME, "there is no adapter; add or load one"));
        };
        let defaults = first_adapter.settings();
        let mut rank_pattern = Map::new();
        let mut alpha_pattern = Map::new();
        for adapter in &self.adapters.attached {
            let name = self.name_in_peft(&adapter.module);
            let settings = adapter.settings();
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

        let folder = self.origin.as_ref().map(|origin| origin.folder.to_string_lossy());
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": if self.architecture.causal { "CAUSAL_LM" } else { "FEATURE_EXTRACTION" },
            "base_model_name_or_path": self.options.name.as_deref().or(folder.as_deref()),
            "target_modules": self.peft_target_modules()?,
            "fan_in_fan_out": self.family(NAME)?.spec().is_transposed,
            "r": defaults.rank,
            "lora_alpha": defaults.alpha,
            "lora_dropout": defaults.dropout,
            "rank_pattern": rank_pattern,
            "alpha_pattern": alpha_pattern,
            "bias": "none",
            "modules_to_save": null,
        });
        for (key, value) in &self.adapters.base_settings {
            config[key] = value.clone();
        }
        for saved in config["modules_to_save"].as_array_mut().into_iter().flatten() {
            if let Some(name) = saved.as_str() {
                *saved = json!(self.name_in_peft(name));
            }
        }
        Ok(config)
    }

    /// The name under which PEFT finds the `module` of a checkpoint.
    fn name_in_peft(&self, module: &str) -> String {
        let canonical_name = self.family.as_ref().map(|family| family.canonical_name(module));
        if let Some(canonical_name) = canonical_name.filter(|name| name != module)
            && self.origin.as_ref().is_some_and(|origin| origin.is_multimodal)
        {
            return format!("{TEXT_MODEL_PREFIX}{canonical_name}");
        }
        let head_weight = self.family.as_ref().map(|family| family.canonical_name(&format!("{LM_HEAD}.weight")));
        if head_weight == Some(format!("{module}.weight")) { LM_HEAD } else { module }.to_owned()
    }

    /// The `target_modules` of a saved config: the full name of each module that has an adapter.
    ///
    /// If all routers have one, they are listed by the last part of their name instead. `transformers` 5 renames their
    /// parent module, so PEFT would not find them by their full names.
    fn peft_target_modules(&self) -> Result<Vec<String>> {
        let is_on_router = |adapter: &Adapter| adapter.path().ends_with(ROUTER_SUFFIX);
        let routers = self.lora_targets()?.iter().filter(|target| target.is_router()).count();
        let adapted_routers = self.adapters.attached.iter().filter(|adapter| is_on_router(adapter)).count();

        let mut names = Vec::new();
        for adapter in &self.adapters.attached {
            let name = match adapter.module.rsplit_once('.') {
                Some((_, last_part)) if is_on_router(adapter) && adapted_routers == routers => last_part.to_owned(),
                _ => self.name_in_peft(&adapter.module),
            };
            names.push(name);
        }
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }
}
