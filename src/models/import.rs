//! Building a model straight from a folder's tensors.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value as Json};

use super::family::model_type_of;
use super::names::{HEAD, split_path};
use super::stored_fp8::{StoredFp8, input_amax};
use super::{Architecture, Family, Model, ModelOptions};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::files::json::{Limit, read_object, whole};
use crate::files::tensors::{Tensors, weight_files};
use crate::fp8::Recipe;
use crate::kernels::{compress, quantize};
use crate::modules::Linear;
use crate::ops;
use crate::tensor::{Compression, DType, Shape};
use crate::train::{Placement, Source, Value};

/// Compressing goes by about this many values, so that no weight ever exists whole in high precision.
const VALUES_AT_A_TIME: usize = 1 << 19;

/// Where a model came from.
#[derive(Clone, Debug)]
pub(super) struct Origin {
    pub folder: PathBuf,
    pub config: Map<String, Json>,
    pub stop_tokens: Vec<u32>,
    pub recipe: Option<Recipe>,
}

struct Importer {
    family: Family,
    tensors: Tensors,
    stored_fp8: StoredFp8,
    has_head: bool,
    device: Device,
    host: Device,
    dtype: DType,
    compression: Option<Compression>,
}

impl Model {
    /// Reads `config.json` and the safetensors files of `folder`, which must not change meanwhile.
    ///
    /// Each rank reads only its part. Weights that are stored in FP8 stay so, frozen, with their own scales.
    pub fn load(folder: impl AsRef<Path>, device: &Device, options: &ModelOptions) -> Result<Self> {
        let folder = folder.as_ref();
        ensure!(folder.is_dir(), File, folder.display(), "it is not a folder");
        let config = read_object(&folder.join("config.json"), Limit::CONFIG)?;
        let model_type = model_type_of(&config)?;
        let family = options.family.clone().map_or_else(|| Family::built_in(model_type), Ok)?;
        let mut architecture = family.architecture(&config)?;
        let quantization = ["quantization_config", "compression_config"]
            .into_iter()
            .find_map(|key| config.get(key).filter(|settings| !settings.is_null()));
        let stored_fp8 = StoredFp8::from_config(quantization.unwrap_or(&Json::Null))?;
        let mut tensors = Tensors::open(folder, &weight_files(folder)?, |name| family.normalised(name))?;
        settle_tie(&family, &mut architecture, &mut tensors)?;

        let origin = Origin {
            folder: folder.to_owned(),
            stop_tokens: stop_tokens(folder, &config)?,
            config,
            recipe: stored_fp8.recipe,
        };
        let has_head = architecture.causal;
        let host = device.host()?;
        let dtype = options.dtype;
        let compression = options.weights;
        let importer = Arc::new(Importer {
            family,
            tensors,
            stored_fp8,
            has_head,
            device: device.clone(),
            host,
            dtype,
            compression,
        });
        let mut model = Self::build(architecture, options.scope(device).with_source(importer.clone()), options)?;
        Linear::all_in(&model).iter().try_for_each(|linear| importer.set_input_scale(linear))?;
        importer.tensors.check_all_used(|name| importer.family.ignores(name))?;
        [device, &importer.host].into_iter().for_each(Device::release_cached_memory);
        (model.family, model.origin) = (Some(importer.family.clone()), Some(origin));
        Ok(model)
    }
}

/// A tied model may store the shared matrix under either name, or under both. If those differ, it is not tied.
fn settle_tie(family: &Family, architecture: &mut Architecture, tensors: &mut Tensors) -> Result<()> {
    if !(architecture.causal && architecture.tied_head) {
        return Ok(());
    }
    let name = |path| family.pieces(path, std::iter::empty()).map(|pieces| format!("{}.weight", pieces[0].name));
    let embedding = name("embedding")?;
    let head = name(HEAD)?;
    match (tensors.find(&embedding), tensors.find(&head)) {
        (Some(a), Some(b)) => architecture.tied_head = tensors.with_bytes(a, |a| tensors.with_bytes(b, |b| a == b)),
        (None, Some(_)) => tensors.rename(&head, &embedding),
        _ => {}
    }
    Ok(())
}

fn stop_tokens(folder: &Path, config: &Map<String, Json>) -> Result<Vec<u32>> {
    let path = folder.join("generation_config.json");
    let generation = if path.exists() { read_object(&path, Limit::CONFIG)? } else { Map::new() };
    let given = [&generation, config]
        .into_iter()
        .find_map(|settings| settings.get("eos_token_id").filter(|ids| !ids.is_null()));
    let ids = given.map_or(&[][..], |ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    let id = |id: &Json| {
        whole(id)
            .as_u64()
            .and_then(|id| u32::try_from(id).ok())
            .ok_or_else(|| error!(Config, "eos_token_id", "{id} is no token id"))
    };
    ids.iter().map(id).collect()
}

/// Where a run of our rows lies in one of their tensors.
struct Run<'a> {
    /// Ours, and theirs.
    modules: [&'a str; 2],
    kind: &'a str,
    /// Of their tensor, unless it is transposed.
    shape: Shape,
    rows: Range<usize>,
    columns: Range<usize>,
    /// The first of the rows in our parameter.
    first_row: usize,
}

impl Source for Importer {
    fn read(&self, path: &str, global: &Shape, placement: &Placement) -> Result<Value> {
        let module = split_path(path).0;
        let segments = placement.segments();
        let (pieces, kind) = self.family.pieces_of_parameter(path, placement)?;
        let columns = global.get(1).map_or(0..1, |&length| placement.ranges(1, length).remove(0));
        let mut parts = Vec::new();
        for (index, rows) in placement.ranges(0, global[0]).into_iter().enumerate() {
            let (piece, start, length) = match pieces[0].segment {
                Some(_) => (&pieces[index], segments[..index].iter().map(|each| each.rows).sum(), segments[index].rows),
                None => (&pieces[0], 0, global[0]),
            };
            let first_row = rows.start;
            let rows = rows.start - start..rows.end - start;
            let shape = global.with(0, length)?;
            self.read_run(
                Run { modules: [module, &piece.name], kind, shape, rows, columns: columns.clone(), first_row },
                &mut parts,
            )?;
        }
        let value = Value::stack(&self.host, parts, self.dtype)?.to_device(&self.device);
        self.host.release_cached_memory();
        value
    }
}

impl Importer {
    fn read_run(&self, run: Run<'_>, parts: &mut Vec<Value>) -> Result<()> {
        let Run { modules: [ours, theirs], kind, shape, rows, columns, first_row } = run;
        let host = &self.host;
        let name = format!("{theirs}.{kind}");
        let entry = self.tensors.get(&name, &self.family.stored(ours, &name, self.has_head))?;
        let is_matrix = shape.len() == 2;
        let transposed = shape.len() == 2 && self.family.is_transposed(ours);
        entry.check_shape(&if transposed { vec![shape[1], shape[0]] } else { shape.to_vec() })?;
        let compression = Model::compression(self.compression, ours).filter(|_| is_matrix);
        if entry.dtype()? == DType::E4M3 && is_matrix && !transposed {
            let keeps_codes = compression.is_none_or(|wanted| wanted.centered(false) == Compression::fp8());
            ensure!(
                keeps_codes,
                Config,
                entry.name,
                "it is stored in FP8, and would lose more in another format; ask for FP8 weights or none"
            );
            return self
                .stored_fp8
                .read(host, &self.tensors, (theirs, entry), rows, columns)
                .map(|matrix| parts.push(matrix.into()));
        }
        ensure!(
            entry.dtype()?.is_float(),
            DType,
            entry.name,
            "the dtype {} is not supported; use F32, BF16 or F16, or F8_E4M3 for a matrix of [out, in]",
            entry.dtype()?
        );
        let step = if compression.is_some() || transposed {
            VALUES_AT_A_TIME.div_ceil(columns.len().max(1))
        } else {
            rows.len().max(1)
        };
        let starts = (rows.start..rows.end.max(rows.start + 1)).step_by(step);
        let read = |start| match start..rows.end.min(start + step) {
            chunk if transposed => ops::transpose(&self.tensors.block(host, entry, columns.clone(), chunk)?, 0, 1),
            chunk => self.tensors.block(host, entry, chunk, columns.clone()),
        };
        let center = compression.filter(|format| format.centered);
        let center = center.map(|_| compress::mean_row(host, columns.len(), starts.clone().map(read))).transpose()?;
        for start in starts {
            let block = read(start)?;
            let corner = [first_row + start - rows.start, columns.start];
            parts.push(match compression {
                Some(format) => compress::compress(&entry.name, &block, format, corner, center.as_ref())?.into(),
                None => {
                    Value::Dense(quantize::convert(host, &block, self.dtype)?.reshape(&block.shape()[..shape.len()])?)
                }
            });
        }
        Ok(())
    }

    /// A fused linear has one input, so it takes the widest of its pieces' scales.
    fn set_input_scale(&self, linear: &Linear) -> Result<()> {
        let mut largest = None::<f32>;
        for piece in self.family.pieces_of(linear)? {
            let amax = input_amax(&self.host, &self.tensors, &piece.name)?;
            largest = amax.into_iter().chain(largest).reduce(f32::max);
        }
        largest.map_or(Ok(()), |amax| linear.set_input_amax(amax))
    }
}
