//! Writing the layers' matrices in FP8 or FP4.
//!
//! The format is that of `compressed-tensors`, except for stacked experts in MXFP4, which are written as gpt-oss has
//! them. FP8 gets one scale for each row, which llm-compressor calls `FP8_DYNAMIC`. Unlike scales for 128 x 128 blocks,
//! that fits any shape and any number of ranks.

use serde_json::{Value, json};

use super::block_scaled::{check_whole_groups, code_bytes};
use crate::error::{Result, ensure, error};
use crate::files::tensors::NamedTensor;
use crate::kernels::compress::{self, Position, UnpackedMatrix, WholeMatrix};
use crate::models::names::{HEAD, HfTensor, ParameterPath, ROUTER_SUFFIX};
use crate::models::stages::AllStages;
use crate::models::{Family, Model};
use crate::modules::Linear;
use crate::tensor::{BLOCK, CodeType, Compression, DType, Shape, Tensor};
use crate::train::Parameter;

const NAME: &str = "export";
const FIRST_ELEMENT: Position = Position { row: 0, column: 0 };

/// How [a quantised export](crate::models::ExportOptions::quantize) stores the layers' matrices.
///
/// All are written as `compressed-tensors` has them, but for gpt-oss, which takes only MXFP4 for its experts. A weight
/// that the model holds in NVFP4, MXFP4 or MXFP8 keeps its codes and scales in an export to that format, unless its
/// ranks each chose their own scales, as in [`Parameter::compress`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExportFormat {
    /// E4M3 with a scale for each row.
    Fp8,
    /// [`Compression::nvfp4`]
    Nvfp4,
    /// [`Compression::mxfp4`]
    Mxfp4,
    /// [`Compression::mxfp8`]
    Mxfp8,
}

impl ExportFormat {
    /// The compression with the same codes and scales, if those are by block.
    fn block_scaled(self) -> Option<Compression> {
        match self {
            Self::Fp8 => None,
            Self::Nvfp4 => Some(Compression::nvfp4()),
            Self::Mxfp4 => Some(Compression::mxfp4()),
            Self::Mxfp8 => Some(Compression::mxfp8()),
        }
    }
}

/// The part of one export that quantises.
pub struct QuantizedExport<'a> {
    model: &'a Model,
    family: &'a Family,
    format: ExportFormat,
    /// Whether the family stacks its experts. They are then all that is quantised.
    has_stacked_experts: bool,
}

/// Whether the weight of the module at `path` is quantised in the format of `compressed-tensors`, if it is a matrix.
fn is_quantized(path: &str) -> bool {
    path.starts_with("layers.") && !path.ends_with(ROUTER_SUFFIX)
}

impl<'a> QuantizedExport<'a> {
    /// Fails if checkpoints of `family` cannot have `format`.
    pub fn new(model: &'a Model, family: &'a Family, format: ExportFormat) -> Result<Self> {
        let spec = family.spec();
        let has_stacked_experts = spec.parameters.values().any(|spec| spec.is_stacked);
        let has_transposed_matrices = spec.is_transposed || spec.parameters.values().any(|spec| spec.is_transposed);
        let name = format.block_scaled().map_or("FP8", Compression::name);
        let is_possible = if has_stacked_experts { format == ExportFormat::Mxfp4 } else { !has_transposed_matrices };
        ensure!(
            is_possible,
            Config,
            NAME,
            "{} stores its matrices transposed or stacked, and {name} checkpoints cannot; export it in {}bfloat16 or \
             float16",
            family.model_type(),
            if has_stacked_experts { "mxfp4, " } else { "" }
        );
        Ok(Self { model, family, format, has_stacked_experts })
    }

    /// Whether `parameter` is quantised.
    pub fn takes(&self, parameter: &Parameter) -> Result<bool> {
        let is_chosen = if self.has_stacked_experts {
            self.hf_tensors(parameter)?.iter().any(|tensor| tensor.stacked.is_some())
        } else {
            is_quantized(ParameterPath::parse(parameter.path()).module)
        };
        Ok(is_chosen && parameter.global_shape().len() == 2)
    }

    /// Gathers a `parameter` that it [takes](Self::takes) on the first rank. All ranks must call it.
    pub fn gather(&self, parameter: &Parameter) -> Result<Option<Gathered>> {
        let model = self.model;
        let gather_values = || model.gather_on_first_rank(parameter, || parameter.value());
        let Some(format) = self.format.block_scaled() else { return Ok(gather_values()?.map(Gathered::ToFp8)) };

        let held = self.gather_held_codes(parameter, format)?;
        let keeps_codes = model.decide_on_first_rank(NAME, || match &held {
            Some(matrix) => can_be_stored(matrix, format, &self.hf_tensors(parameter)?),
            None => Ok(false),
        })?;
        if keeps_codes {
            return Ok(held.map(|matrix| Gathered::Blocks { format, matrix: Box::new(matrix) }));
        }
        Ok(gather_values()?.map(|values| Gathered::ToBlocks { format, values }))
    }

    fn hf_tensors(&self, parameter: &Parameter) -> Result<Vec<HfTensor>> {
        self.family.hf_tensors(parameter, self.model.architecture.causal)
    }

    /// Gathers the codes and scales of `parameter` on the first rank, if the model holds it in `format`.
    fn gather_held_codes(&self, parameter: &Parameter, format: Compression) -> Result<Option<UnpackedMatrix>> {
        let model = self.model;
        let held = if parameter.compression() == Some(format) { parameter.compressed_value()? } else { None };
        let unpacked = held.map(|matrix| UnpackedMatrix::new(parameter.device(), &matrix)).transpose()?;
        // Only the parameter's own pipeline stage knows how it is held.
        let stages = model.stages.pipeline.group();
        if !stages.all_gather_object("a weight's format", &unpacked.is_some())?.contains(&true) {
            return Ok(None);
        }

        let local = || unpacked.as_ref().ok_or_else(|| error!(State, NAME, "{} has no codes here", parameter.path()));
        let bits = model.gather_on_first_rank(parameter, || Ok(local()?.bits.clone()))?;
        let tensor_scales = model.gather_on_first_rank(parameter, || Ok(local()?.tensor_scales.clone()))?;
        Ok(bits.zip(tensor_scales).map(|(bits, tensor_scales)| UnpackedMatrix { bits, tensor_scales }))
    }

    /// The `quantization_config` that describes what is written.
    pub fn config(&self) -> Result<Value> {
        let family = self.family;
        if self.has_stacked_experts {
            let dense_modules =
                ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"];
            return Ok(json!({ "quant_method": "mxfp4", "modules_to_not_convert": dense_modules }));
        }

        // The format lists the linears that stay in high precision. Those include the task heads that a class may add.
        let task_heads = family.spec().ignored.iter().filter_map(|pattern| pattern.strip_suffix('.'));
        let mut ignored: Vec<_> = task_heads.map(|name| format!(r"re:(.*\.)?{name}(\..*)?$")).collect();
        ignored.push("lm_head".to_owned());
        for linear in Linear::all_in(&AllStages(self.model)).into_iter().filter(|linear| !is_quantized(linear.path())) {
            for hf_module in family.hf_modules_of_linear(&linear)? {
                // Versions of `transformers` differ in the name of a router's parent.
                let last_part = hf_module.name.rsplit('.').next().unwrap_or_default();
                let name = if linear.path() == HEAD { hf_module.name.clone() } else { format!(r"re:.*\.{last_part}$") };
                if !ignored.contains(&name) {
                    ignored.push(name);
                }
            }
        }

        let (format, mut group) = scheme_of(self.format);
        group["targets"] = json!(["Linear"]);
        Ok(json!({
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "config_groups": { "group_0": group },
            "ignore": ignored,
        }))
    }
}

/// An unsharded parameter, and how it is to be stored.
pub enum Gathered {
    /// Values that are stored as they are.
    Dense(Tensor),
    /// Values that are yet to be quantised by row.
    ToFp8(Tensor),
    /// Values that are yet to be quantised to `format`.
    ToBlocks { format: Compression, values: Tensor },
    /// The model's own codes and scales.
    Blocks { format: Compression, matrix: Box<UnpackedMatrix> },
}

impl Gathered {
    /// For each of `hf_tensors`, which make up the parameter at `path`, the tensors that a checkpoint has for it.
    pub fn stored_as(self, path: &str, hf_tensors: &[HfTensor]) -> Result<Vec<Vec<NamedTensor>>> {
        match self {
            Self::Dense(values) => hf_tensors.iter().map(|hf_tensor| dense(hf_tensor, &values)).collect(),
            Self::ToFp8(values) => {
                hf_tensors.iter().map(|hf_tensor| in_fp8(hf_tensor, &hf_tensor.cut_from(&values)?)).collect()
            }
            Self::ToBlocks { format, values } => {
                let matrix = quantize_whole(path, &values, format)?;
                hf_tensors.iter().map(|hf_tensor| in_blocks(hf_tensor, &matrix, format)).collect()
            }
            Self::Blocks { format, matrix } => {
                hf_tensors.iter().map(|hf_tensor| in_blocks(hf_tensor, &matrix, format)).collect()
            }
        }
    }
}

/// Whether a checkpoint can hold the scales of `matrix`. Ranks that compressed their own shards have several tensor
/// scales for one tensor, and two scales for a block that they share.
fn can_be_stored(matrix: &UnpackedMatrix, format: Compression, hf_tensors: &[HfTensor]) -> Result<bool> {
    let host = matrix.bits.device().host()?;
    for hf_tensor in hf_tensors {
        let tensor_scales = matrix.tensor_scales.leading_rows(hf_tensor.rows.clone())?.to_f32()?;
        if tensor_scales.iter().any(|&scale| scale != tensor_scales[0]) {
            return Ok(false);
        }
    }
    Ok(UnpackedMatrix::has_one_scale_per_group(&matrix.bits.to_device(&host)?, format))
}

/// Quantises a parameter as one matrix. Q, K and V thus get one tensor scale, as do gate and up. Inference engines fuse
/// them, and expect that.
fn quantize_whole(path: &str, values: &Tensor, format: Compression) -> Result<UnpackedMatrix> {
    let whole = WholeMatrix::measure(format, values, None)?;
    let matrix = compress::compress(path, values, format, FIRST_ELEMENT, &whole)?;
    UnpackedMatrix::new(&values.device().host()?, &matrix)
}

/// The name of a format in `compressed-tensors`, and how its config describes the operands.
///
/// The FP4 formats leave the inputs in high precision. NVFP4's would need scales from a calibration.
fn scheme_of(format: ExportFormat) -> (&'static str, Value) {
    let operand = |bits: usize, strategy: &str, is_dynamic: bool| {
        json!({
            "type": "float",
            "num_bits": bits,
            "symmetric": true,
            "strategy": strategy,
            "dynamic": is_dynamic,
        })
    };
    let in_groups = |bits, strategy, is_dynamic, scale_dtype: &str| {
        let mut settings = operand(bits, strategy, is_dynamic);
        settings["group_size"] = format.block_scaled().map(|compression| compression.group).into();
        settings["scale_dtype"] = scale_dtype.into();
        settings
    };
    match format {
        ExportFormat::Fp8 => {
            let weights = operand(8, "channel", false);
            ("float-quantized", json!({ "weights": weights, "input_activations": operand(8, "token", true) }))
        }
        ExportFormat::Nvfp4 => {
            ("nvfp4-pack-quantized", json!({ "weights": in_groups(4, "tensor_group", false, "torch.float8_e4m3fn") }))
        }
        ExportFormat::Mxfp4 => {
            ("mxfp4-pack-quantized", json!({ "weights": in_groups(4, "group", false, "torch.uint8") }))
        }
        ExportFormat::Mxfp8 => {
            let [weights, inputs] = [false, true].map(|is_dynamic| in_groups(8, "group", is_dynamic, "torch.uint8"));
            ("mxfp8-quantized", json!({ "weights": weights, "input_activations": inputs }))
        }
    }
}

/// The values of `hf_tensor`, whose parameter is `values`.
fn dense(hf_tensor: &HfTensor, values: &Tensor) -> Result<Vec<NamedTensor>> {
    Ok(vec![NamedTensor { name: hf_tensor.name(), tensor: hf_tensor.cut_from(values)? }])
}

/// The FP8 codes and the scales of `matrix`, which holds the values of `hf_tensor` on the host.
fn in_fp8(hf_tensor: &HfTensor, matrix: &Tensor) -> Result<Vec<NamedTensor>> {
    let name = hf_tensor.name();
    let by_row = Compression::fp8().group(usize::MAX);
    let compressed = compress::compress(&name, matrix, by_row, FIRST_ELEMENT, &WholeMatrix::default())?;

    // A `CompressedTensor` pads its rows of codes.
    let padded_rows = compressed.codes.host::<u8>().chunks(compressed.codes.shape().columns());
    let codes: Vec<u8> = padded_rows.flat_map(|row| &row[..matrix.shape().columns()]).copied().collect();
    let codes = Tensor::from_bytes(matrix.device(), matrix.shape(), DType::E4M3, &codes)?;
    let scales = NamedTensor { name: format!("{name}_scale"), tensor: compressed.scales };
    Ok(vec![NamedTensor { name, tensor: codes }, scales])
}

/// The codes and the scales of `hf_tensor`, whose parameter is `matrix`.
fn in_blocks(hf_tensor: &HfTensor, matrix: &UnpackedMatrix, format: Compression) -> Result<Vec<NamedTensor>> {
    // Codes are never stored transposed.
    let bits = &HfTensor { is_transposed: false, ..hf_tensor.clone() }.cut_from(&matrix.bits)?;
    let rows = bits.shape()[0];
    let columns = bits.shape()[1];
    check_whole_groups(&hf_tensor.name(), format, columns)?;

    let host = bits.device();
    let named = |suffix: &str, tensor| NamedTensor { name: format!("{}{suffix}", hf_tensor.name()), tensor };
    let is_fp4 = format.code_type() == CodeType::E2M1;
    let is_nvfp4 = format == Compression::nvfp4();
    let code_dtype = if is_fp4 { DType::U8 } else { DType::E4M3 };
    let scale_dtype = if is_nvfp4 { DType::E4M3 } else { DType::U8 };
    let codes = UnpackedMatrix::pack_codes(bits, format);
    let codes = Tensor::from_bytes(host, &[rows, code_bytes(format, columns)], code_dtype, &codes)?;
    let scales = UnpackedMatrix::pack_scales(bits, format);
    let scales = Tensor::from_bytes(host, &[rows, columns / format.group], scale_dtype, &scales)?;

    if hf_tensor.stacked.is_some() {
        return Ok(vec![
            named("_blocks", codes.reshape(&[rows, columns / BLOCK, BLOCK / 2])?),
            named("_scales", scales),
        ]);
    }
    let mut stored = vec![named(if is_fp4 { "_packed" } else { "" }, codes), named("_scale", scales)];
    if is_nvfp4 {
        let tensor_scale =
            matrix.tensor_scales.leading_rows(hf_tensor.rows.clone())?.view(0, Shape::SCALAR).to_scalar()?;
        stored.push(named("_global_scale", Tensor::from_slice(host, &[1], &[1.0 / tensor_scale])?));
    }
    Ok(stored)
}
