//! Checkpoints whose weights are already FP8: `quantization_config` of the kinds `fp8` and `compressed-tensors`.

use std::ops::Range;

use serde_json::Value;

use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::files::json::whole;
use crate::files::tensors::{Entry, Tensors};
use crate::fp8::{Format, Recipe};
use crate::kernels::quantize::codec::e8m0;
use crate::tensor::{BLOCK, CompressedTensor, Compression, DType};

const NAME: &str = "quantization_config";
const WHOLE: usize = usize::MAX;

/// What the config says of the scales.
#[derive(Clone, Debug, Default)]
pub struct StoredFp8 {
    /// The rows and columns that may share a scale, beside a whole tensor or row.
    tiles: Vec<[usize; 2]>,
    /// The nearest to how the checkpoint casts its activations, if it does.
    pub recipe: Option<Recipe>,
}

fn allow(settings: &Value, key: &str, allowed: &[Value]) -> Result<()> {
    let found = &settings[key];
    let is_unset = found.is_null() || found.as_object().is_some_and(|object| object.is_empty());
    ensure!(
        is_unset || allowed.contains(&whole(found)),
        Config,
        NAME,
        "{key} = {found} is not supported; use one of {}",
        Value::from([&[Value::Null], allowed].concat())
    );
    Ok(())
}

fn tile(key: &str, value: &Value) -> Result<[usize; 2]> {
    let sizes = serde_json::from_value::<[usize; 2]>(whole(value)).ok().filter(|sizes| !sizes.contains(&0));
    sizes.ok_or_else(|| error!(Config, NAME, "{key} gives the tile {value}; use positive sizes"))
}

impl StoredFp8 {
    pub fn from_config(settings: &Value) -> Result<Self> {
        match settings["quant_method"].as_str() {
            _ if settings.is_null() => Ok(Self::default()),
            Some("fp8") => Self::of_fp8(settings),
            Some("compressed-tensors") => Self::of_compressed_tensors(settings),
            _ => Err(error!(
                Config,
                NAME, "the quant_method {} is not supported; use fp8 or compressed-tensors", settings["quant_method"]
            )),
        }
    }

    fn of_fp8(settings: &Value) -> Result<Self> {
        allow(settings, "activation_scheme", &["dynamic".into(), "static".into()])?;
        allow(settings, "fmt", &["e4m3".into()])?;
        allow(settings, "kv_cache_scheme", &[])?;
        let (tiles, recipe): (_, fn(Format) -> Recipe) = match settings.get("weight_block_size") {
            None => (vec![[128; 2]], Recipe::block),
            Some(Value::Null) => (Vec::new(), Recipe::current),
            Some(size) => (vec![tile("weight_block_size", size)?], Recipe::block),
        };
        let recipe = if settings["activation_scheme"] == "static" { Recipe::delayed } else { recipe };
        Ok(Self { tiles, recipe: Some(recipe(Format::E4M3)) })
    }

    fn of_compressed_tensors(settings: &Value) -> Result<Self> {
        allow(settings, "format", &["float-quantized", "naive-quantized"].map(Value::from))?;
        ["kv_cache_scheme", "transform_config"].into_iter().try_for_each(|key| allow(settings, key, &[]))?;
        allow(&settings["sparsity_config"], "format", &["dense".into()])?;
        let mut stored = Self::default();
        for group in settings["config_groups"].as_object().into_iter().flat_map(|groups| groups.values()) {
            let weights = &group["weights"];
            let inputs = &group["input_activations"];
            allow(group, "output_activations", &[])?;
            for operand in [weights, inputs] {
                allow(operand, "type", &["float".into()])?;
                allow(operand, "num_bits", &[8.into()])?;
                allow(operand, "symmetric", &[true.into()])?;
                allow(operand, "actorder", &[false.into(), "weight".into(), "static".into()])?;
            }
            allow(inputs, "dynamic", &[false.into(), true.into()])?;
            allow(weights, "strategy", &["tensor", "channel", "block", "group"].map(Value::from))?;
            match weights["strategy"].as_str() {
                Some("block") => stored.tiles.push(tile("block_structure", &weights["block_structure"])?),
                Some("group") => {
                    stored.tiles.push(tile("group_size", &[1.into(), weights["group_size"].clone()].into())?)
                }
                _ => {}
            }
            let recipe = match (inputs["dynamic"] == true, inputs["strategy"] == "tensor") {
                (false, _) => Recipe::delayed,
                (true, true) => Recipe::current,
                (true, false) => Recipe::block,
            };
            stored.recipe = stored.recipe.or(inputs.is_object().then(|| recipe(Format::E4M3)));
        }
        Ok(stored)
    }

    /// A block of the matrix `weight` of `module`, with the stored codes and scales.
    pub fn read(
        &self,
        host: &Device,
        tensors: &Tensors,
        (module, weight): (&str, &Entry),
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<CompressedTensor> {
        let scale = tensors.find(&format!("{module}.weight_scale_inv"));
        let scale = scale.map_or_else(
            || tensors.get(&format!("{module}.weight_scale"), &format!("{0}_scale or {0}_scale_inv", weight.name)),
            Ok,
        )?;
        let counts = |tile: &[usize; 2]| [0, 1].map(|axis| weight.shape[axis].div_ceil(tile[axis]));
        let fits = |tile: &[usize; 2]| match counts(tile) {
            counts if scale.shape.len() < 2 => counts == [scale.shape.iter().product(), 1],
            counts => scale.shape == counts,
        };
        let [height, width] =
            [[WHOLE; 2], [1, WHOLE]].into_iter().chain(self.tiles.iter().copied()).find(fits).ok_or_else(|| {
                error!(
                    Shape,
                    scale.name, "the shape {:?} fits no tile of the config over {:?}", scale.shape, weight.shape
                )
            })?;
        let scales = numbers(host, tensors, scale)?;
        let per_row = weight.shape[1].div_ceil(width);
        let mut matrix = CompressedTensor::blank(host, Compression::fp8().group(width), rows.len(), columns.clone())?;
        let lead = matrix.lead();
        let groups = matrix.scales.shape().columns();
        for (row, to) in rows.clone().zip(matrix.scales.host_mut::<f32>()?.chunks_mut(groups.max(1))) {
            to.copy_from_slice(&scales[row / height * per_row + columns.start / width..][..groups]);
        }
        let codes = tensors.block(host, weight, rows, columns.clone())?;
        let has_nan = codes.host::<u8>().iter().fold(false, |found, code| found | (code & 0x7f == 0x7f));
        ensure!(!has_nan, Data, weight.name, "it holds NaN");
        let stride = (lead + columns.len()).next_multiple_of(BLOCK).max(1);
        for (from, to) in
            codes.host::<u8>().chunks(columns.len().max(1)).zip(matrix.codes.host_mut::<u8>()?.chunks_mut(stride))
        {
            to[lead..][..from.len()].copy_from_slice(from);
        }
        Ok(matrix)
    }
}

/// The largest input of `module` that its static scale allows, if it has one.
pub fn input_amax(host: &Device, tensors: &Tensors, module: &str) -> Result<Option<f32>> {
    let found =
        ["input_scale", "activation_scale"].into_iter().find_map(|kind| tensors.find(&format!("{module}.{kind}")));
    let amax = |entry: &Entry| match numbers(host, tensors, entry)?[..] {
        [scale] if scale > 0.0 => Ok(448.0 * scale),
        _ => Err(error!(Data, entry.name, "a static scale must be one positive number")),
    };
    found.map(amax).transpose()
}

fn numbers(host: &Device, tensors: &Tensors, entry: &Entry) -> Result<Vec<f32>> {
    let stored = tensors.whole(host, entry)?;
    ensure!(stored.dtype() != DType::E4M3, DType, entry.name, "a scale cannot be FP8");
    let values = if stored.dtype() == DType::E8M0 {
        stored.host().iter().copied().map(e8m0).collect()
    } else {
        stored.to_f32()?
    };
    ensure!(values.iter().all(|value| value.is_finite()), Data, entry.name, "it holds NaN or infinity");
    Ok(values)
}
