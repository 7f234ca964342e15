//! Loading a model from a Hugging Face folder.
//!
//! The model is built as usual, but its scope asks an [`Importer`] for each parameter instead of initialising it. So
//! each rank reads only its own shards, and no weight is first filled with random values.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value as Json};

use super::compression::{measure_importance, streamed_format};
use super::config::{CONFIG_FILE, model_type_of, text_config};
use super::family::text_model_type;
use super::names::{HEAD, HfTensor, ParameterPath, TOKEN_EMBEDDING};
use super::options::compression_for_module;
use super::quantized::{BlockScaledWeight, Quantization, is_optional_scale, static_input_amax};
use super::{Architecture, Family, Model, ModelOptions};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::files::json::{read_object, whole_floats_to_integers};
use crate::files::tensors::{SafetensorsFiles, TensorEntry, weight_files};
use crate::files::{JsonLimit, refuse_other_formats};
use crate::fp8::Recipe;
use crate::kernels::compress::{self, WholeMatrix};
use crate::kernels::quantize;
use crate::modules::Linear;
use crate::ops;
use crate::tensor::{Compression, DType, Shape};
use crate::train::{Importance, InitialValue, Placement, WeightSource};

/// A weight that is compressed or transposed is read in chunks of about this many values, so that it never exists whole
/// in high precision.
const VALUES_PER_CHUNK: usize = 1 << 19;

/// What a model keeps of the folder that it was loaded from.
#[derive(Clone, Debug)]
pub(super) struct Origin {
    pub folder: PathBuf,
    /// Its `config.json`, whose other keys an export carries over.
    pub config: Map<String, Json>,
    /// Whether the model is only the text model of what the folder holds.
    pub is_multimodal: bool,
    pub stop_tokens: Vec<u32>,
    /// See [`Model::stored_recipe`].
    pub recipe: Option<Recipe>,
}

/// Reads parameters from a folder's safetensors files.
struct Importer {
    family: Family,
    tensors: SafetensorsFiles,
    /// Absent unless the checkpoint says that it is quantised.
    quantization: Option<Quantization>,
    has_head: bool,
    /// How many a stacked tensor holds.
    experts: usize,
    device: Device,
    /// The CPU, on which tensors are converted before they go to `device`.
    host: Device,
    weight_compression: Option<Compression>,
    importance: Importance,
    is_streamed: bool,
}

/// The block of one Hugging Face tensor that this rank needs for a parameter.
struct TensorBlock<'a> {
    /// The parameter's path.
    path: &'a ParameterPath<'a>,
    tensor: &'a HfTensor,
    /// The parameter's dtype.
    dtype: DType,
    /// The shape of the whole tensor. Like `rows` and `columns`, it is `[out, in]` even if the file has the transpose.
    shape: Shape,
    rows: Range<usize>,
    /// A vector counts as one column.
    columns: Range<usize>,
    /// Where the block starts in the unsharded parameter, which may fuse several tensors.
    first_parameter_row: usize,
    /// That of each column of the whole tensor, if it was measured.
    importance: Option<&'a [f32]>,
    /// See [`Importer::parameter_amax`].
    parameter_amax: f32,
}

/// A model folder's `config.json`, and what it describes.
struct FolderConfig {
    config: Map<String, Json>,
    is_multimodal: bool,
    family: Family,
    architecture: Architecture,
}

impl FolderConfig {
    fn read(folder: &Path, options: &ModelOptions) -> Result<Self> {
        refuse_other_formats(folder)?;
        ensure!(folder.is_dir(), File, folder.display(), "it is not a folder");

        let config = read_object(&folder.join(CONFIG_FILE), JsonLimit::CONFIG)?;
        let is_multimodal = text_model_type(model_type_of(&config)?).is_some();
        let config = text_config(config)?;
        let model_type = model_type_of(&config)?;
        let family = match &options.family {
            Some(family) => family.clone(),
            None => Family::built_in(model_type)?,
        };
        let architecture = family.architecture_from_config(&config)?;
        Ok(Self { family: family.for_architecture(&architecture), architecture, config, is_multimodal })
    }
}

impl Architecture {
    /// What the `config.json` of a Hugging Face model `folder` describes. No weights are read.
    pub fn load(folder: impl AsRef<Path>, options: &ModelOptions) -> Result<Self> {
        Ok(FolderConfig::read(folder.as_ref(), options)?.architecture)
    }
}

impl Model {
    /// Loads the `config.json` and the safetensors files of a Hugging Face model `folder`. The files must not change
    /// during the call.
    ///
    /// Each rank reads only its own shards. Weights that are stored in FP8 or FP4 keep their codes and scales, and
    /// are frozen.
    pub fn load(folder: impl AsRef<Path>, device: &Device, options: &ModelOptions) -> Result<Self> {
        let folder = folder.as_ref();
        let FolderConfig { config, is_multimodal, family, mut architecture } = FolderConfig::read(folder, options)?;
        let quantization = Quantization::read(folder, &config)?;

        let mut tensors = SafetensorsFiles::open(folder, &weight_files(folder)?, |name| family.canonical_name(name))?;
        resolve_tied_head(&family, &mut architecture, &mut tensors)?;
        let stop_tokens = read_stop_tokens(folder, &config)?;
        let recipe = quantization.as_ref().and_then(|quantization| quantization.recipe);
        let origin = Origin { folder: folder.to_owned(), config, is_multimodal, stop_tokens, recipe };

        let importer = Arc::new(Importer {
            family,
            tensors,
            quantization,
            has_head: architecture.causal,
            experts: architecture.experts.unwrap_or(0),
            device: device.clone(),
            host: device.host()?,
            weight_compression: options.weight_compression,
            importance: measure_importance(folder, device, options)?,
            is_streamed: options.is_streamed,
        });
        let mut model = Self::build(architecture, options.scope(device).with_source(importer.clone()), options)?;
        if options.is_streamed {
            return Ok(model);
        }
        for linear in Linear::all_in(&model) {
            importer.load_input_scale(&linear)?;
        }
        let used_by_stages =
            options.pipeline.group().all_gather_object("the loaded tensors", &importer.tensors.used_names())?;
        importer.tensors.mark_used(used_by_stages.concat());
        importer.tensors.check_all_used(|name| importer.family.is_ignored(name) || is_optional_scale(name))?;

        device.release_cached_memory();
        importer.host.release_cached_memory();
        if model.is_first_rank() {
            importer.family.warn_of_unread_keys(&origin.config);
        }
        model.family = Some(importer.family.clone());
        model.origin = Some(origin);
        Ok(model)
    }
}

fn get_non_null<'a>(config: &'a Map<String, Json>, key: &str) -> Option<&'a Json> {
    config.get(key).filter(|value| !value.is_null())
}

/// A checkpoint may store a tied weight under the embedding's name, the head's, or both. If it has both and they
/// differ, the head is not tied after all.
fn resolve_tied_head(family: &Family, architecture: &mut Architecture, tensors: &mut SafetensorsFiles) -> Result<()> {
    if !(architecture.causal && architecture.tied_head) {
        return Ok(());
    }
    let weight_name = |path| -> Result<String> {
        let hf_modules = family.hf_modules(path, &Placement::default())?;
        Ok(format!("{}.weight", hf_modules[0].name))
    };
    let embedding_name = weight_name(TOKEN_EMBEDDING)?;
    let head_name = weight_name(HEAD)?;

    match (tensors.find(&embedding_name), tensors.find(&head_name)) {
        (Some(embedding), Some(head)) => architecture.tied_head = tensors.have_same_bytes(embedding, head),
        (None, Some(_)) => tensors.rename(&head_name, &embedding_name),
        _ => {}
    }
    Ok(())
}

/// Reads `eos_token_id`, which is one id or a list, from `generation_config.json` or else from `config`.
fn read_stop_tokens(folder: &Path, config: &Map<String, Json>) -> Result<Vec<u32>> {
    const KEY: &str = "eos_token_id";
    let path = folder.join("generation_config.json");
    let generation_config = if path.exists() { read_object(&path, JsonLimit::CONFIG)? } else { Map::new() };
    let ids = match get_non_null(&generation_config, KEY).or(get_non_null(config, KEY)) {
        Some(Json::Array(ids)) => ids.as_slice(),
        Some(id) => std::slice::from_ref(id),
        None => &[],
    };
    let parse = |id: &Json| {
        let parsed = whole_floats_to_integers(id).as_u64().and_then(|id| u32::try_from(id).ok());
        parsed.ok_or_else(|| error!(Config, KEY, "{id} is no token id"))
    };
    ids.iter().map(parse).collect()
}

impl WeightSource for Importer {
    fn read(&self, path: &str, global_shape: &Shape, placement: &Placement, dtype: DType) -> Result<InitialValue> {
        let hf_tensors = self.family.hf_tensors_at(path, global_shape, placement, self.has_head)?;
        let has_known_axes = global_shape.len() <= 2;
        ensure!(has_known_axes, Shape, path, "only vectors and matrices are loaded, and this has shape {global_shape}");
        let importance = self.importance.of(path);
        let path = ParameterPath::parse(path);
        let local_columns = match global_shape.get(1) {
            Some(&columns) => placement.local_ranges(1, columns).remove(0),
            None => 0..1,
        };

        let parameter_amax = self.parameter_amax(path.module, &hf_tensors, global_shape)?;

        // This rank holds one range of rows in each segment.
        let mut chunks = Vec::new();
        for (index, local_rows) in placement.local_ranges(0, global_shape[0]).into_iter().enumerate() {
            // There is either a tensor for each segment, or one for all.
            let tensor = hf_tensors.get(index).unwrap_or(&hf_tensors[0]);
            let tensor_rows = &tensor.rows;
            let block = TensorBlock {
                path: &path,
                tensor,
                shape: global_shape.with(0, tensor_rows.len())?,
                rows: local_rows.start - tensor_rows.start..local_rows.end - tensor_rows.start,
                columns: local_columns.clone(),
                first_parameter_row: local_rows.start,
                importance,
                parameter_amax,
                dtype,
            };
            chunks.extend(self.read_block(block)?);
        }

        let value = InitialValue::concatenate(&self.host, chunks, dtype)?.to_device(&self.device);
        self.host.release_cached_memory();
        value
    }
}

impl Importer {
    /// The amax of all `hf_tensors` of a parameter of `module`, if it is to be compressed with a tensor scale. So the
    /// ranks do not change the codes, and Q, K and V get the one scale that a fused GEMM can apply.
    fn parameter_amax(&self, module: &str, hf_tensors: &[HfTensor], global_shape: &Shape) -> Result<f32> {
        let compression = compression_for_module(self.weight_compression, module);
        let is_measured = |format: &Compression| global_shape.len() == 2 && !format.centered && !self.is_streamed;
        let Some(format) = compression.filter(is_measured) else { return Ok(0.0) };

        let mut amax = 0f32;
        for tensor in hf_tensors {
            let Some(entry) = self.tensors.find(&tensor.canonical_name()) else { continue };
            // A tensor that is stored quantised keeps its own scales.
            if !entry.dtype()?.is_float() {
                continue;
            }
            let entry = self.checked_slice(entry, tensor, &global_shape.with(0, tensor.rows.len())?)?;
            let rows = entry.shape[0];
            let columns = entry.shape[1];
            let rows_per_chunk = VALUES_PER_CHUNK.div_ceil(columns.max(1));
            let read_chunk = |start| {
                self.tensors.read_block(&self.host, &entry, start..rows.min(start + rows_per_chunk), 0..columns)
            };
            amax = amax.max(compress::tensor_amax(format, None, (0..rows).step_by(rows_per_chunk).map(read_chunk))?);
        }
        Ok(amax)
    }

    /// The part of `entry` that holds `tensor`: all of it, or one expert's slice. Its values must have `shape`.
    fn checked_slice(&self, entry: &TensorEntry, tensor: &HfTensor, shape: &Shape) -> Result<TensorEntry> {
        let stored_shape = if tensor.is_transposed { vec![shape[1], shape[0]] } else { shape.to_vec() };
        match tensor.stacked {
            Some(stacked) => stacked.slice_of(entry, self.experts, &stored_shape),
            None => entry.check_shape(&stored_shape).map(|()| entry.clone()),
        }
    }

    /// Reads `block` to the host, as chunks of rows in the format that the model holds them in.
    fn read_block(&self, block: TensorBlock<'_>) -> Result<Vec<InitialValue>> {
        let module = block.path.module;
        let &HfTensor { ref canonical_module, is_transposed, stacked, .. } = block.tensor;
        let shape = block.shape;
        let is_matrix = shape.len() == 2;
        let compression = if is_matrix { compression_for_module(self.weight_compression, module) } else { None };
        if is_matrix
            && self.quantization.is_some()
            && let Some(weight) =
                BlockScaledWeight::find(&self.host, &self.tensors, block.tensor, &shape, self.experts)?
        {
            let name = weight.format.name();
            ensure!(
                compression.is_none_or(|format| format.centered(false) == weight.format),
                Config,
                weight.codes.name,
                "it is stored in {name}, and would lose more in another format; ask for {name} weights or none"
            );
            return Ok(vec![weight.read(&self.host, block.rows, block.columns)?.into()]);
        }

        let entry = self.tensors.require(&block.tensor.canonical_name(), &block.tensor.name())?;
        let entry = &self.checked_slice(entry, block.tensor, &shape)?;
        let stored_dtype = entry.dtype()?;

        if stored_dtype == DType::E4M3 && is_matrix && !is_transposed && stacked.is_none() {
            let can_stay_fp8 = compression.is_none_or(|format| format.centered(false) == Compression::fp8());
            ensure!(
                can_stay_fp8,
                Config,
                entry.name,
                "it is stored in FP8, and would lose more in another format; ask for FP8 weights or none"
            );
            let TensorBlock { rows, columns, .. } = block;
            let quantization = self.quantization.clone().unwrap_or_default();
            let matrix =
                quantization.read_fp8_weight(&self.host, &self.tensors, canonical_module, entry, rows, columns)?;
            return Ok(vec![matrix.into()]);
        }

        ensure!(
            stored_dtype.is_float(),
            DType,
            entry.name,
            "the dtype {stored_dtype} is not supported; use F32, BF16 or F16, or F8_E4M3 for a matrix of [out, in]"
        );
        let compression = if self.is_streamed { compression.and(streamed_format(&shape)) } else { compression };
        self.read_float_block(entry, block, compression)
    }

    /// Reads a block that is stored in high precision, and compresses it or converts it to the model's dtype.
    fn read_float_block(
        &self,
        entry: &TensorEntry,
        block: TensorBlock<'_>,
        compression: Option<Compression>,
    ) -> Result<Vec<InitialValue>> {
        let TensorBlock { tensor, shape, rows, columns: shard, first_parameter_row, dtype, importance, .. } = block;
        let &HfTensor { is_transposed, stacked, .. } = tensor;
        let columns = compression.map_or(shard.clone(), |format| format.columns_around(shard.clone(), shape.columns()));
        let host = &self.host;
        let rows_per_chunk = if compression.is_some() || is_transposed {
            VALUES_PER_CHUNK.div_ceil(columns.len().max(1))
        } else {
            rows.len().max(1)
        };
        // A shard without rows still gives one empty chunk, which carries its width and its format.
        let chunk_starts = (rows.start..rows.end.max(rows.start + 1)).step_by(rows_per_chunk);
        let read_stored_rows = |stored_rows| {
            if is_transposed {
                ops::transpose(&self.tensors.read_block(host, entry, columns.clone(), stored_rows)?, 0, 1)
            } else {
                self.tensors.read_block(host, entry, stored_rows, columns.clone())
            }
        };
        let read_chunk = |start: usize| {
            let chunk_rows = start..rows.end.min(start + rows_per_chunk);
            match stacked {
                Some(stacked) => stacked.read_rows(chunk_rows, shape[0], read_stored_rows),
                None => read_stored_rows(chunk_rows),
            }
        };

        let mut whole = WholeMatrix { importance, amax: block.parameter_amax, center: None };
        // Centring subtracts the mean of this rank's rows, and a tensor scale covers what is left. Each takes a pass.
        if let Some(format) = compression.filter(|format| format.centered) {
            let center = compress::mean_row(host, columns.len(), chunk_starts.clone().map(read_chunk))?;
            whole.amax = compress::tensor_amax(format, Some(&center), chunk_starts.clone().map(read_chunk))?;
            whole.center = Some(center);
        }

        let mut chunks = Vec::new();
        for start in chunk_starts {
            let chunk = read_chunk(start)?;
            if let Some(format) = compression {
                let origin =
                    compress::Position { row: first_parameter_row + start - rows.start, column: columns.start };
                let compressed = compress::compress(&entry.name, &chunk, format, origin, &whole)?;
                chunks.push(compressed.into_shard(shard.clone())?.into());
            } else {
                // A vector was read as a matrix of one column.
                let chunk_shape = &chunk.shape()[..shape.len()];
                chunks.push(quantize::convert(host, &chunk, dtype)?.reshape(chunk_shape)?.into());
            }
        }
        Ok(chunks)
    }

    /// Gives `linear` the checkpoint's static input scale, if there is one. A fused linear casts its input once for all
    /// its Hugging Face modules, so it takes the largest of their amaxes.
    fn load_input_scale(&self, linear: &Linear) -> Result<()> {
        let mut amaxes = Vec::new();
        for hf_module in self.family.hf_modules_of_linear(linear)? {
            amaxes.extend(static_input_amax(&self.host, &self.tensors, &hf_module.name)?);
        }
        if let Some(amax) = amaxes.into_iter().reduce(f32::max) {
            linear.set_input_amax(amax)?;
        }
        Ok(())
    }
}
