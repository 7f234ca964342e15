//! What a checkpoint's `quantization_config` says. The names, types and shapes of its tensors say the rest.

use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Result, ensure, error};
use crate::files::JsonLimit;
use crate::files::json::{read_object, whole_floats_to_integers};
use crate::fp8::{Format, Recipe};

/// Where older checkpoints of ModelOpt have what newer ones put into `config.json`.
const MODELOPT_FILE: &str = "hf_quant_config.json";
const NAME: &str = "quantization_config";
/// The keys under which a `config.json` may describe its quantisation.
pub const QUANTIZATION_KEYS: [&str; 2] = ["quantization_config", "compression_config"];

/// The size of the blocks of a weight that share one scale.
#[derive(Clone, Copy, Debug)]
pub(super) struct ScaleBlock {
    pub rows: usize,
    pub columns: usize,
}

impl ScaleBlock {
    pub const PER_TENSOR: Self = Self { rows: usize::MAX, columns: usize::MAX };
    pub const PER_ROW: Self = Self { rows: 1, columns: usize::MAX };
    /// What the method `fp8` means if its config has no `weight_block_size`.
    const FP8_DEFAULT: Self = Self { rows: 128, columns: 128 };

    /// Parses `[rows, columns]`, which came from the config's `key`.
    fn parse(key: &str, value: &Value) -> Result<Self> {
        match serde_json::from_value::<[usize; 2]>(whole_floats_to_integers(value)) {
            Ok([rows, columns]) if rows > 0 && columns > 0 => Ok(Self { rows, columns }),
            _ => Err(error!(Config, NAME, "{key} gives the tile {value}; use positive sizes")),
        }
    }
}

/// What a checkpoint's quantisation config says about its scales. The default is for a checkpoint without one.
#[derive(Clone, Debug, Default)]
pub struct Quantization {
    /// The block sizes that the config names. A weight may also have one scale, or one for each row.
    pub(super) scale_blocks: Vec<ScaleBlock>,
    /// The recipe that is closest to how the checkpoint quantises its activations, if it does.
    pub recipe: Option<Recipe>,
}

impl Quantization {
    /// Reads that of the model in `folder`, whose `config.json` is `config`, if it has one.
    pub fn read(folder: &Path, config: &Map<String, Value>) -> Result<Option<Self>> {
        let mut in_config = QUANTIZATION_KEYS.into_iter().filter_map(|key| config.get(key));
        if let Some(quantization_config) = in_config.find(|value| !value.is_null()) {
            return Self::from_config(quantization_config).map(Some);
        }
        let modelopt_path = folder.join(MODELOPT_FILE);
        if !modelopt_path.exists() {
            return Ok(None);
        }
        Self::from_modelopt_config(&Value::Object(read_object(&modelopt_path, JsonLimit::CONFIG)?)).map(Some)
    }

    /// Parses a `quantization_config`, and refuses the settings that ottava does not implement.
    fn from_config(config: &Value) -> Result<Self> {
        // Some releases of ModelOpt write only the second key.
        let method = config.get("quant_method").unwrap_or(&config["quant_library"]);
        match method.as_str() {
            Some("fp8") => Self::from_fp8_config(config),
            Some("compressed-tensors") => Self::from_compressed_tensors_config(config),
            Some("modelopt") => Self::from_modelopt_config(config),
            // It has a scale for each row of a weight, and one for each token of an input.
            Some("fbgemm_fp8") => Ok(Self::with_recipe(Recipe::block(Format::E4M3))),
            Some("mxfp8") => Ok(Self::with_recipe(Recipe::mxfp8(Format::E4M3))),
            Some("mxfp4") => Ok(Self::default()),
            _ => Err(error!(
                Config,
                NAME,
                "the quant_method {method} is not supported; use fp8, fbgemm_fp8, mxfp8, mxfp4, modelopt or \
                 compressed-tensors"
            )),
        }
    }

    fn with_recipe(recipe: Recipe) -> Self {
        Self { scale_blocks: Vec::new(), recipe: Some(recipe) }
    }

    fn from_modelopt_config(config: &Value) -> Result<Self> {
        let algorithm = &config.get("quantization").unwrap_or(config)["quant_algo"];
        match algorithm.as_str() {
            Some("FP8") => Ok(Self::with_recipe(Recipe::delayed(Format::E4M3))),
            Some("FP8_PER_CHANNEL_PER_TOKEN") => Ok(Self::with_recipe(Recipe::block(Format::E4M3))),
            Some("MXFP8") => Ok(Self::with_recipe(Recipe::mxfp8(Format::E4M3))),
            Some("NVFP4") => Ok(Self::with_recipe(Recipe::nvfp4())),
            Some("W4A16_NVFP4") => Ok(Self::default()),
            // Only the KV cache is quantised.
            None if algorithm.is_null() => Ok(Self::default()),
            _ => Err(error!(
                Config,
                NAME,
                "the quant_algo {algorithm} is not supported; use FP8, FP8_PER_CHANNEL_PER_TOKEN, MXFP8, NVFP4 or \
                 W4A16_NVFP4"
            )),
        }
    }

    fn from_fp8_config(config: &Value) -> Result<Self> {
        check_setting(config, "activation_scheme", &["dynamic".into(), "static".into()])?;
        check_setting(config, "fmt", &["e4m3".into()])?;

        let scale_block = match config.get("weight_block_size") {
            None => Some(ScaleBlock::FP8_DEFAULT),
            Some(Value::Null) => None,
            Some(size) => Some(ScaleBlock::parse("weight_block_size", size)?),
        };
        let recipe = if config["activation_scheme"] == "static" {
            Recipe::delayed(Format::E4M3)
        } else if scale_block.is_some() {
            Recipe::block(Format::E4M3)
        } else {
            Recipe::current(Format::E4M3)
        };
        Ok(Self { scale_blocks: Vec::from_iter(scale_block), recipe: Some(recipe) })
    }

    fn from_compressed_tensors_config(config: &Value) -> Result<Self> {
        let formats = [
            "float-quantized",
            "naive-quantized",
            "mxfp8-quantized",
            "nvfp4-pack-quantized",
            "mxfp4-pack-quantized",
            "mixed-precision",
        ];
        check_setting(config, "format", &formats.map(Value::from))?;
        check_setting(config, "transform_config", &[])?;
        check_setting(&config["sparsity_config"], "format", &["dense".into()])?;

        let mut checkpoint = Self::default();
        for group in config["config_groups"].as_object().into_iter().flat_map(|groups| groups.values()) {
            let weights = &group["weights"];
            let inputs = &group["input_activations"];
            check_setting(group, "output_activations", &[])?;
            for operand in [weights, inputs] {
                check_setting(operand, "type", &["float".into()])?;
                check_setting(operand, "num_bits", &[8.into(), 4.into()])?;
                check_setting(operand, "symmetric", &[true.into()])?;
                check_setting(operand, "actorder", &[false.into(), "weight".into(), "static".into()])?;
            }
            check_setting(inputs, "dynamic", &[false.into(), true.into(), "local".into()])?;
            check_setting(
                weights,
                "strategy",
                &["tensor", "channel", "block", "group", "tensor_group"].map(Value::from),
            )?;

            if weights["strategy"] == "block" {
                checkpoint.scale_blocks.push(ScaleBlock::parse("block_structure", &weights["block_structure"])?);
            } else if weights["strategy"] == "group" {
                let one_row_of_a_group = Value::from([1.into(), weights["group_size"].clone()]);
                checkpoint.scale_blocks.push(ScaleBlock::parse("group_size", &one_row_of_a_group)?);
            }

            // The first group that quantises its inputs decides the recipe.
            if checkpoint.recipe.is_none() && inputs.is_object() {
                checkpoint.recipe = Some(recipe_for_input_activations(inputs));
            }
        }
        Ok(checkpoint)
    }
}

/// The recipe that is closest to the `input_activations` of a `compressed-tensors` config.
fn recipe_for_input_activations(inputs: &Value) -> Recipe {
    let is_dynamic = inputs["dynamic"] == true;
    let has_setting = |key: &str, value: u64| whole_floats_to_integers(&inputs[key]) == value;
    if has_setting("num_bits", 4) {
        if has_setting("group_size", 32) { Recipe::mxfp4() } else { Recipe::nvfp4() }
    } else if has_setting("group_size", 32) {
        Recipe::mxfp8(Format::E4M3)
    } else if !is_dynamic {
        Recipe::delayed(Format::E4M3)
    } else if inputs["strategy"] == "tensor" {
        Recipe::current(Format::E4M3)
    } else {
        Recipe::block(Format::E4M3)
    }
}

/// Checks that `key` is absent, null, an empty object or one of the `allowed` values.
fn check_setting(config: &Value, key: &str, allowed: &[Value]) -> Result<()> {
    let value = &config[key];
    let is_unset = value.is_null() || value.as_object().is_some_and(|object| object.is_empty());
    ensure!(
        is_unset || allowed.contains(&whole_floats_to_integers(value)),
        Config,
        NAME,
        "{key} = {value} is not supported; use one of {}",
        Value::from([&[Value::Null], allowed].concat())
    );
    Ok(())
}
