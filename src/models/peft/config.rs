//! Reading the `adapter_config.json` of a PEFT LoRA adapter.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::patterns::{ModuleSet, OrderedKeys, Overrides, ends_with_parts};
use crate::error::{Result, ensure, error};
use crate::files::JsonLimit;
use crate::files::json::{parse_object, read_text, whole_floats_to_integers};
use crate::modules::{Lora, LoraBuilder};

pub(super) const CONFIG_FILE: &str = "adapter_config.json";
/// PEFT's defaults for `r` and `lora_alpha`.
const DEFAULT_RANK: f64 = 8.0;
const DEFAULT_ALPHA: f64 = 8.0;
/// The keys that say which of the model's own tensors are trained along with the adapter.
const BASE_SETTING_KEYS: [&str; 4] = ["bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"];
/// The other keys that ottava implements.
const IMPLEMENTED_KEYS: [&str; 13] = [
    "peft_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "init_lora_weights",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
];
/// The keys that do not affect the result of a trained adapter.
const INERT_KEYS: [&str; 15] = [
    "fan_in_fan_out",
    "task_type",
    "auto_mapping",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
];
/// The keys that turn on variants of LoRA.
const VARIANT_KEYS: [&str; 11] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "megatron_config",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
    "velora_config",
];
/// The initialisations that leave the model's own weights alone, unlike PiSSA, OLoRA and the others.
const PLAIN_INITIALISATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// An adapter's config, checked to describe plain LoRA.
pub(super) struct PeftConfig {
    json: Value,
    targets: ModuleSet,
    exclusions: ModuleSet,
    ranks: Overrides,
    alphas: Overrides,
}

/// The keys of the two settings in which the first match wins.
#[derive(Deserialize)]
struct PatternOrder {
    rank_pattern: Option<OrderedKeys>,
    alpha_pattern: Option<OrderedKeys>,
}

impl PeftConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        let text = read_text(&path, JsonLimit::CONFIG)?;
        let config: Map<String, Value> = parse_object(path.display(), &text, JsonLimit::CONFIG)?;
        for (key, value) in config.iter().filter(|(_, value)| !value.is_null()) {
            check_supported(key, value)?;
        }

        let order: PatternOrder = parse_object(path.display(), &text, JsonLimit::CONFIG)?;
        let json = Value::from(config);
        // PEFT chooses the modules by the model's type if there are no targets, and names experts and routers by their
        // parameters.
        let are_targets_known = is_set(&json["target_modules"]) && !is_set(&json["target_parameters"]);
        Ok(Self {
            targets: if are_targets_known { ModuleSet::parse(&json["target_modules"]) } else { ModuleSet::Unknown },
            exclusions: ModuleSet::parse(&json["exclude_modules"]),
            ranks: Overrides::parse("rank_pattern", order.rank_pattern, &json["rank_pattern"])?,
            alphas: Overrides::parse("alpha_pattern", order.alpha_pattern, &json["alpha_pattern"])?,
            json,
        })
    }

    /// The keys that are set, but that no known version of PEFT has. PEFT ignores those too.
    pub fn unknown_keys(&self) -> Vec<&str> {
        let known = [&BASE_SETTING_KEYS[..], &IMPLEMENTED_KEYS, &INERT_KEYS, &VARIANT_KEYS].concat();
        let entries = self.json.as_object().into_iter().flatten();
        entries
            .filter(|(key, value)| is_set(value) && !known.contains(&key.as_str()))
            .map(|(key, _)| key.as_str())
            .collect()
    }

    /// Whether PEFT gives the module `name` an adapter. If that is not known, the adapter's tensors decide.
    pub fn has_adapter(&self, name: &str) -> Option<bool> {
        if self.exclusions.contains(name)? || self.is_in_modules_to_save(name) {
            return Some(false);
        }
        let is_target = self.targets.contains(name)?;
        let is_named_in_full = self.names("target_modules").any(|target| target == name);
        let has_layer_filter = is_set(&self.json["layers_to_transform"]) && self.lists_targets();
        if is_target && has_layer_filter && !is_named_in_full {
            return Some(self.is_in_layers_to_transform(name));
        }
        // PEFT also puts such an adapter on whatever is tied to its target.
        if !is_target && self.keeps_weights_tied() {
            return None;
        }
        Some(is_target)
    }

    /// Whether `target_modules` is a list of names, and no regular expression.
    pub fn lists_targets(&self) -> bool {
        self.json["target_modules"].is_array()
    }

    fn is_in_layers_to_transform(&self, name: &str) -> bool {
        let Some(layer) = name.split('.').find_map(|part| part.parse::<u64>().ok()) else { return false };
        match whole_floats_to_integers(&self.json["layers_to_transform"]) {
            Value::Array(layers) => layers.contains(&json!(layer)),
            only_layer => only_layer == layer,
        }
    }

    /// Whether the module `name`, or one that contains it, is trained whole.
    pub fn is_in_modules_to_save(&self, name: &str) -> bool {
        let parents = name.match_indices('.').map(|(dot, _)| &name[..dot]);
        parents.chain([name]).any(|module| self.names("modules_to_save").any(|saved| ends_with_parts(module, saved)))
    }

    /// `none`, `all` or `lora_only`: which of the model's biases are trained.
    pub fn trained_biases(&self) -> &str {
        self.json["bias"].as_str().unwrap_or("none")
    }

    /// Whether a tied embedding and LM head stay tied even if one of them is trained.
    pub fn keeps_weights_tied(&self) -> bool {
        self.json["ensure_weight_tying"] == true
    }

    /// The rows of the embedding or LM head `name` that the adapter replaces.
    pub fn trainable_tokens(&self, name: &str) -> Result<Vec<usize>> {
        const KEY: &str = "trainable_token_indices";
        let indices = match &self.json[KEY] {
            Value::Object(by_module) => by_module.iter().find(|(key, _)| name.ends_with(*key)).map(|(_, rows)| rows),
            rows => Some(rows),
        };
        serde_json::from_value(whole_floats_to_integers(indices.unwrap_or(&Value::Null)))
            .map_err(|_| error!(Config, CONFIG_FILE, "{KEY} must list the token ids of {name}"))
    }

    /// The entries that a saved adapter needs in order to train the same tensors of the model.
    pub fn base_settings(&self) -> Map<String, Value> {
        let mut settings = Map::new();
        for key in BASE_SETTING_KEYS.into_iter().filter(|&key| is_set(&self.json[key])) {
            settings.insert(key.to_owned(), self.json[key].clone());
        }
        // Without modules to save, the setting would tie two adapters, which ottava trains apart.
        if !settings.contains_key("modules_to_save") {
            settings.remove("ensure_weight_tying");
        }
        settings
    }

    /// The settings of the adapter of the module `name`.
    pub fn lora_builder(&self, name: &str) -> Result<LoraBuilder> {
        let rank = parse_number("r", self.ranks.find(name).unwrap_or(&self.json["r"]), DEFAULT_RANK)?;
        let mut alpha =
            parse_number("lora_alpha", self.alphas.find(name).unwrap_or(&self.json["lora_alpha"]), DEFAULT_ALPHA)?;
        let is_valid_rank = rank >= 1.0 && rank.fract() == 0.0;
        ensure!(is_valid_rank, Config, CONFIG_FILE, "r = {rank} is no rank; use a whole number from 1 on");
        if self.json["use_rslora"] == true {
            // Rank-stabilised LoRA scales by alpha / √rank, and `Lora` by alpha / rank.
            alpha *= rank.sqrt();
        }
        let dropout = parse_number("lora_dropout", &self.json["lora_dropout"], 0.0)?;
        Ok(Lora::builder(rank as usize).alpha(alpha as f32).dropout(dropout as f32))
    }

    fn names(&self, key: &str) -> impl Iterator<Item = &str> {
        self.json[key].as_array().into_iter().flatten().filter_map(Value::as_str)
    }
}

fn is_set(value: &Value) -> bool {
    ![Value::Null, json!(false), json!({}), json!([]), json!("")].contains(value)
}

fn parse_number(key: &str, value: &Value, default: f64) -> Result<f64> {
    if value.is_null() {
        return Ok(default);
    }
    value.as_f64().ok_or_else(|| error!(Config, CONFIG_FILE, "{key} = {value} is no number"))
}

fn check_supported(key: &str, value: &Value) -> Result<()> {
    let require = |is_supported: bool, advice: &str| {
        ensure!(is_supported, Config, CONFIG_FILE, "{key} = {value} is not supported; {advice}");
        Ok(())
    };
    let merge_it = "only plain LoRA is, so merge this adapter with PEFT's merge_and_unload";
    match key {
        "peft_type" => require(value == "LORA", merge_it),
        "init_lora_weights" => {
            let is_plain = |name: &str| PLAIN_INITIALISATIONS.contains(&name.to_lowercase().as_str());
            require(value.as_str().is_none_or(is_plain), merge_it)
        }
        "bias" => {
            require(["none", "all", "lora_only"].iter().any(|known| value == known), "use none, all or lora_only")
        }
        "use_rslora" | "ensure_weight_tying" => require(value.is_boolean(), "use true or false"),
        "rank_pattern" | "alpha_pattern" => require(value.is_object(), "use patterns of names, each with its number"),
        "modules_to_save" => require(value.is_array(), "use a list of names"),
        _ => require(!(VARIANT_KEYS.contains(&key) && is_set(value)), merge_it),
    }
}
