//! Checkpoints whose weights are stored in FP8: those with a `quantization_config` whose `quant_method` is `fp8`,
//! `fbgemm_fp8` or `compressed-tensors`.

use std::ops::Range;

use serde_json::Value;

use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::files::json::whole_floats_to_integers;
use crate::files::tensors::{SafetensorsFiles, TensorEntry};
use crate::fp8::{Format, Recipe};
use crate::kernels::quantize::codec::e8m0;
use crate::tensor::{BLOCK, CompressedTensor, Compression, DType};

const NAME: &str = "quantization_config";
/// The keys under which a `config.json` may describe its quantisation.
pub const QUANTIZATION_KEYS: [&str; 2] = ["quantization_config", "compression_config"];
/// The endings of the names of scales for an FP8 KV cache or FP8 attention, and of FBGEMM's bound on input scales.
const UNUSED_SCALES: [&str; 13] = [
    ".kv_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".prob_scale",
    ".prob_output_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
    ".q_proj.output_scale",
    ".k_proj.output_scale",
    ".v_proj.output_scale",
    ".input_scale_ub",
];
const E4M3_MAX: f32 = 448.0;
/// An E4M3 value is NaN if all of these bits, which are all but the sign, are set.
const E4M3_NAN_BITS: u8 = 0x7f;

/// The size of the blocks of a weight that share one scale.
#[derive(Clone, Copy, Debug)]
struct ScaleBlock {
    rows: usize,
    columns: usize,
}

impl ScaleBlock {
    const PER_TENSOR: Self = Self { rows: usize::MAX, columns: usize::MAX };
    const PER_ROW: Self = Self { rows: 1, columns: usize::MAX };
    /// What the method `fp8` means if its config has no `weight_block_size`.
    const FP8_DEFAULT: Self = Self { rows: 128, columns: 128 };

    /// Parses `[rows, columns]`, which came from the config's `key`.
    fn parse(key: &str, value: &Value) -> Result<Self> {
        match serde_json::from_value::<[usize; 2]>(whole_floats_to_integers(value)) {
            Ok([rows, columns]) if rows > 0 && columns > 0 => Ok(Self { rows, columns }),
            _ => Err(error!(Config, NAME, "{key} gives the tile {value}; use positive sizes")),
        }
    }

    /// Whether blocks of this size over `weight` give as many scales as `scales` has. A scalar or a vector of scales
    /// counts as one column.
    fn matches(self, weight: &TensorEntry, scales: &TensorEntry) -> bool {
        let block_counts = [weight.shape[0].div_ceil(self.rows), weight.shape[1].div_ceil(self.columns)];
        if scales.shape.len() < 2 {
            block_counts == [scales.shape.iter().product(), 1]
        } else {
            scales.shape == block_counts
        }
    }
}

/// What a checkpoint's quantisation config says about its scales. The default is for a checkpoint without one.
#[derive(Clone, Debug, Default)]
pub struct Fp8Checkpoint {
    /// The block sizes that the config names. A weight may also have one scale, or one for each row.
    scale_blocks: Vec<ScaleBlock>,
    /// The recipe that is closest to how the checkpoint quantises its activations, if it does.
    pub recipe: Option<Recipe>,
}

impl Fp8Checkpoint {
    /// Parses a `quantization_config`, and refuses the settings that ottava does not implement.
    pub fn from_config(config: &Value) -> Result<Self> {
        let method = &config["quant_method"];
        match method.as_str() {
            Some("fp8") => Self::from_fp8_config(config),
            Some("compressed-tensors") => Self::from_compressed_tensors_config(config),
            // It has a scale for each row of a weight, and one for each token of an input.
            Some("fbgemm_fp8") => Ok(Self { scale_blocks: Vec::new(), recipe: Some(Recipe::block(Format::E4M3)) }),
            _ => Err(error!(
                Config,
                NAME, "the quant_method {method} is not supported; use fp8, fbgemm_fp8 or compressed-tensors"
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
        check_setting(config, "format", &["float-quantized", "naive-quantized"].map(Value::from))?;
        check_setting(config, "transform_config", &[])?;
        check_setting(&config["sparsity_config"], "format", &["dense".into()])?;

        let mut checkpoint = Self::default();
        for group in config["config_groups"].as_object().into_iter().flat_map(|groups| groups.values()) {
            let weights = &group["weights"];
            let inputs = &group["input_activations"];
            check_setting(group, "output_activations", &[])?;
            for operand in [weights, inputs] {
                check_setting(operand, "type", &["float".into()])?;
                check_setting(operand, "num_bits", &[8.into()])?;
                check_setting(operand, "symmetric", &[true.into()])?;
                check_setting(operand, "actorder", &[false.into(), "weight".into(), "static".into()])?;
            }
            check_setting(inputs, "dynamic", &[false.into(), true.into()])?;
            check_setting(weights, "strategy", &["tensor", "channel", "block", "group"].map(Value::from))?;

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

    /// Reads `rows` and `columns` of `weight`, the FP8 matrix of `hf_module`, without requantising it.
    pub fn read_weight(
        &self,
        host: &Device,
        tensors: &SafetensorsFiles,
        hf_module: &str,
        weight: &TensorEntry,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<CompressedTensor> {
        // Despite its name, `weight_scale_inv` also holds what the FP8 values are multiplied by.
        let scale_entry = match tensors.find(&format!("{hf_module}.weight_scale_inv")) {
            Some(entry) => entry,
            None => {
                let name_in_error = format!("{0}_scale or {0}_scale_inv", weight.name);
                tensors.require(&format!("{hf_module}.weight_scale"), &name_in_error)?
            }
        };
        let block = self.find_scale_block(weight, scale_entry)?;
        let stored_scales = read_scales(host, tensors, scale_entry)?;

        // A `CompressedTensor` has scales for each row, so the rows of a block each get a copy of the block's.
        let format = Compression::fp8().group(block.columns);
        let mut matrix = CompressedTensor::with_zero_codes(host, format, rows.len(), columns.clone())?;
        let stored_scales_per_row = weight.shape[1].div_ceil(block.columns);
        let scales_per_row = matrix.scales.shape().columns();
        for (row, row_scales) in rows.clone().zip(matrix.scales.host_mut::<f32>()?.chunks_mut(scales_per_row.max(1))) {
            let first_scale = row / block.rows * stored_scales_per_row + columns.start / block.columns;
            row_scales.copy_from_slice(&stored_scales[first_scale..][..scales_per_row]);
        }

        let stored_codes = tensors.read_block(host, weight, rows, columns.clone())?;
        let stored_codes = stored_codes.host::<u8>();
        // Unlike `any`, a fold has no early exit, so it vectorises.
        let has_nan =
            stored_codes.iter().fold(false, |has_nan, code| has_nan | (code & E4M3_NAN_BITS == E4M3_NAN_BITS));
        ensure!(!has_nan, Data, weight.name, "it holds NaN");

        // Its rows are padded at both ends to multiples of `BLOCK` columns of the unsharded matrix.
        let left_padding = matrix.left_padding();
        let row_stride = (left_padding + columns.len()).next_multiple_of(BLOCK).max(1);
        let padded_rows = matrix.codes.host_mut::<u8>()?.chunks_mut(row_stride);
        for (stored_row, padded_row) in stored_codes.chunks(columns.len().max(1)).zip(padded_rows) {
            padded_row[left_padding..][..stored_row.len()].copy_from_slice(stored_row);
        }
        Ok(matrix)
    }

    /// Infers a weight's block size from the shape of its scales.
    fn find_scale_block(&self, weight: &TensorEntry, scales: &TensorEntry) -> Result<ScaleBlock> {
        let mut candidates = [ScaleBlock::PER_TENSOR, ScaleBlock::PER_ROW].iter().chain(&self.scale_blocks);
        candidates.find(|block| block.matches(weight, scales)).copied().ok_or_else(|| {
            error!(
                Shape,
                scales.name, "the shape {:?} fits no tile of the config over {:?}", scales.shape, weight.shape
            )
        })
    }
}

/// The recipe that is closest to the `input_activations` of a `compressed-tensors` config.
fn recipe_for_input_activations(inputs: &Value) -> Recipe {
    let is_dynamic = inputs["dynamic"] == true;
    if !is_dynamic {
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

/// Whether the tensor `name` is a scale for something that ottava keeps in the model's dtype, such as the KV cache.
pub fn is_unused_scale(name: &str) -> bool {
    UNUSED_SCALES.iter().any(|ending| name.ends_with(ending))
}

/// The amax that corresponds to the static input scale of `hf_module`, if the checkpoint has one.
pub fn static_input_amax(host: &Device, tensors: &SafetensorsFiles, hf_module: &str) -> Result<Option<f32>> {
    let find = |name: &str| tensors.find(&format!("{hf_module}.{name}"));
    let Some(entry) = find("input_scale").or_else(|| find("activation_scale")) else { return Ok(None) };
    match read_scales(host, tensors, entry)?[..] {
        [scale] if scale > 0.0 => Ok(Some(E4M3_MAX * scale)),
        _ => Err(error!(Data, entry.name, "a static scale must be one positive number")),
    }
}

/// Reads a tensor of scales as f32. It may be stored in high precision or as E8M0.
fn read_scales(host: &Device, tensors: &SafetensorsFiles, entry: &TensorEntry) -> Result<Vec<f32>> {
    let stored = tensors.read_tensor(host, entry)?;
    ensure!(stored.dtype() != DType::E4M3, DType, entry.name, "a scale cannot be FP8");
    let scales: Vec<f32> = if stored.dtype() == DType::E8M0 {
        stored.host().iter().copied().map(e8m0).collect()
    } else {
        stored.to_f32()?
    };
    ensure!(scales.iter().all(|scale| scale.is_finite()), Data, entry.name, "it holds NaN or infinity");
    Ok(scales)
}
