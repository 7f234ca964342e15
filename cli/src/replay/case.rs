//! Reads a parity case, and writes the results of one.
//!
//! A case is a safetensors file. Its metadata key `case` holds JSON that describes the module. Its tensors are the
//! module's parameters and inputs, and under `expect.NAME` the results that the reference computed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ottava::fp8::{
    AmaxAlgorithm, DelayedScaling, FirstScale, Format, Fp8Attention, Mxfp4Scaling, Nvfp4Scaling, Recipe,
};
use ottava::{DType, Device, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::options::Options;

const MAX_FILE_BYTES: u64 = 4 << 30;
/// The most that the nonzero axes of an empty tensor may multiply to. The file's size bounds all other tensors.
const MAX_EMPTY_TENSOR_EXTENT: usize = 1 << 20;
const DAMAGED: &str = "it is damaged, or no safetensors file";
/// Transformer Engine's default.
const DEFAULT_AMAX_HISTORY_LEN: usize = 1024;

pub struct Case {
    /// The name of the class in Transformer Engine, such as `LayerNormMLP`.
    pub module: String,
    /// The keyword arguments of its constructor and of its forward pass.
    pub options: Options,
    pub dtype: DType,
    pub recipe: Option<Recipe>,
    pub steps: usize,
    /// The expectations hold on any number of ranks that divides this.
    pub max_ranks: usize,
    /// The parameters, and each step's inputs and output gradients.
    pub inputs: BTreeMap<String, Tensor>,
    /// By the name of the result, without `expect.`.
    pub expectations: BTreeMap<String, Expectation>,
}

pub struct Expectation {
    /// In float32.
    pub tensor: Tensor,
    /// The largest L2 distance from it that passes.
    pub tolerance: f64,
}

impl Case {
    pub fn read(device: &Device, path: &Path) -> Result<Self> {
        let bytes = read_file(path)?;
        let mut fields = read_description(&bytes)?;
        let version: u64 = fields.require("version")?;
        ensure!(version == 1, "its version is {version}; this program reads version 1");

        let mut tolerances: BTreeMap<String, f64> = fields.take("tolerance")?.unwrap_or_default();
        let mut inputs = BTreeMap::new();
        let mut expectations = BTreeMap::new();
        let file = SafeTensors::deserialize(&bytes).context(DAMAGED)?;
        // In the order of their names, so that the same file always gives the same error.
        for (name, view) in file.iter().collect::<BTreeMap<_, _>>() {
            let tensor = to_tensor(device, &view).with_context(|| format!("tensor {name}"))?;
            let Some(result_name) = name.strip_prefix("expect.") else {
                inputs.insert(name.to_owned(), tensor);
                continue;
            };
            let tolerance = tolerances.remove(result_name).with_context(|| format!("{name} has no tolerance"))?;
            ensure!(tolerance >= 0.0, "the tolerance of {result_name} is {tolerance}; use zero or more");
            ensure!(tensor.dtype() == DType::F32, "{name} has dtype {}; expected float32", tensor.dtype());
            expectations.insert(result_name.to_owned(), Expectation { tensor, tolerance });
        }
        // A case may have been stripped of all its expectations, but not of only some.
        if let Some(name) = tolerances.keys().next()
            && !expectations.is_empty()
        {
            bail!("{name} has a tolerance, but the tensor expect.{name} is missing");
        }

        let module = fields.require("module")?;
        let options = Options::new("the option", fields.require("options")?);
        let dtypes = [("float32", DType::F32), ("bfloat16", DType::BF16), ("float16", DType::F16)];
        let dtype = fields.choose("dtype", &dtypes)?.context("the case's key dtype is missing")?;
        let recipe = match fields.take("recipe")? {
            Some(object) => Some(read_recipe(Options::new("the recipe's key", object))?),
            None => None,
        };
        let steps = fields.require("steps")?;
        let max_ranks = fields.take("max_ranks")?.unwrap_or(1);
        ensure!(steps > 0 && max_ranks > 0, "steps and max_ranks must be at least 1");
        fields.check_all_read()?;
        Ok(Self { module, options, dtype, recipe, steps, max_ranks, inputs, expectations })
    }

    /// Whether the expectations, if there are any, hold on `tp_size` ranks.
    pub fn is_valid_on(&self, tp_size: usize) -> bool {
        self.expectations.is_empty() || self.max_ranks.is_multiple_of(tp_size)
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let metadata = fs::metadata(path).context("cannot open it")?;
    ensure!(metadata.is_file(), "it is no regular file");
    let size = metadata.len();
    ensure!(size <= MAX_FILE_BYTES, "it has {size} bytes; the limit is {} GiB", MAX_FILE_BYTES >> 30);
    fs::read(path).context("cannot read it")
}

/// The JSON object under the metadata key `case`.
fn read_description(bytes: &[u8]) -> Result<Options> {
    let is_zip_archive = bytes.starts_with(b"PK\x03\x04");
    let advice = if is_zip_archive { "it is from torch.save; write it with safetensors' save_file" } else { DAMAGED };
    let (_, header) = SafeTensors::read_metadata(bytes).context(advice)?;
    let text = header.metadata().as_ref().and_then(|metadata| metadata.get("case"));
    let text = text.context("its metadata has no key \"case\"")?;
    let object = serde_json::from_str(text).context("its metadata \"case\" is no JSON object")?;
    Ok(Options::new("the case's key", object))
}

fn to_tensor(device: &Device, view: &TensorView<'_>) -> Result<Tensor> {
    let dtype = match view.dtype() {
        Dtype::F32 => DType::F32,
        Dtype::BF16 => DType::BF16,
        Dtype::F16 => DType::F16,
        Dtype::I32 => DType::I32,
        Dtype::BOOL => DType::Bool,
        other => bail!("its dtype is {other}; use F32, BF16, F16, I32 or BOOL"),
    };
    let shape = view.shape();
    let extent = shape.iter().fold(1usize, |product, &axis| product.saturating_mul(axis.max(1)));
    ensure!(
        !shape.contains(&0) || extent <= MAX_EMPTY_TENSOR_EXTENT,
        "its shape {shape:?} is empty, so its other axes may multiply to at most {MAX_EMPTY_TENSOR_EXTENT}"
    );
    Ok(Tensor::from_bytes(device, shape, dtype, view.data())?)
}

/// The keys and their defaults are those of Transformer Engine's recipes.
fn read_recipe(mut fields: Options) -> Result<Recipe> {
    let format = read_format(&mut fields)?;
    let delayed = read_delayed_scaling(&mut fields, format)?;
    let has_transform = fields.take("disable_rht")? != Some(true);
    let is_stochastic = fields.take("disable_stochastic_rounding")? != Some(true);
    let has_square_tiles = fields.take("disable_2d_quantization")?.map(|is_disabled: bool| !is_disabled);
    let nvfp4 = Nvfp4Scaling::default().hadamard_transform(has_transform).stochastic_rounding(is_stochastic);
    let mxfp4 = Mxfp4Scaling::default().hadamard_transform(has_transform).stochastic_rounding(is_stochastic);
    let kinds = [
        ("delayed", delayed.into()),
        ("current", Recipe::current(format)),
        ("block", Recipe::block(format)),
        ("mxfp8", Recipe::mxfp8(format)),
        ("nvfp4", nvfp4.square_weight_tiles(has_square_tiles.unwrap_or(true)).into()),
        ("mxfp4", mxfp4.square_weight_tiles(has_square_tiles.unwrap_or(false)).into()),
    ];
    let recipe: Recipe = fields.choose("kind", &kinds)?.context("the recipe's key kind is missing")?;
    let has_fp4_defaults = has_transform && is_stochastic && has_square_tiles.is_none();
    ensure!(has_fp4_defaults || recipe.format() == Format::E2M1, "the recipe's keys disable_* are for nvfp4 and mxfp4");
    let attention = match [fields.take("fp8_dpa")?, fields.take("fp8_mha")?].map(Option::unwrap_or_default) {
        [false, false] => Fp8Attention::Off,
        [true, false] => Fp8Attention::DotProduct,
        [true, true] => Fp8Attention::Multihead,
        [false, true] => bail!("the recipe's key fp8_mha needs fp8_dpa"),
    };
    fields.check_all_read()?;
    Ok(recipe.with_fp8_attention(attention))
}

fn read_format(fields: &mut Options) -> Result<Format> {
    let formats = [("hybrid", Format::Hybrid), ("e4m3", Format::E4M3), ("e5m2", Format::E5M2)];
    Ok(fields.choose("format", &formats)?.unwrap_or_default())
}

fn read_delayed_scaling(fields: &mut Options, format: Format) -> Result<DelayedScaling> {
    let algorithms = [("max", AmaxAlgorithm::Max), ("most_recent", AmaxAlgorithm::MostRecent)];
    let first_scales = [("one", FirstScale::One), ("measured", FirstScale::Measured)];
    Ok(DelayedScaling::new(format)
        .margin(fields.take("margin")?.unwrap_or(0))
        .history_len(fields.take("amax_history_len")?.unwrap_or(DEFAULT_AMAX_HISTORY_LEN))
        .algorithm(fields.choose("amax_compute_algo", &algorithms)?.unwrap_or_default())
        .first_scale(fields.choose("first_scale", &first_scales)?.unwrap_or(FirstScale::One)))
}

/// Writes float32 `results` as a safetensors file. A regular file is replaced atomically.
pub fn write_results(path: &Path, results: &BTreeMap<String, Tensor>) -> Result<()> {
    let buffers = results.values().map(Tensor::to_bytes).collect::<Result<Vec<_>, _>>()?;
    let mut views = Vec::new();
    for ((name, tensor), buffer) in results.iter().zip(&buffers) {
        views.push((name, TensorView::new(Dtype::F32, tensor.shape().to_vec(), buffer)?));
    }
    let bytes = safetensors::serialize(views, None)?;

    // A rename would replace a symbolic link, a pipe or a device itself, instead of writing to it.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    if path.exists() && !path.is_file() {
        return Ok(fs::write(path, bytes)?);
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // `tempfile_in` would make a file that only its owner can read.
    let mut file = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
    file.write_all(&bytes)?;
    file.persist(path)?;
    Ok(())
}
