//! Writing a model as a Hugging Face folder, which `transformers` can load.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::config::CONFIG_FILE;
use super::fp8_checkpoint::QUANTIZATION_KEYS;
use super::names::ParameterPath;
use super::{Family, Model};
use crate::comm::Group;
use crate::error::{Result, error};
use crate::files::tensors::{self, NamedTensor, SHARD_INDEX_FILE, WEIGHTS_FILE};
use crate::files::{StagingFolder, file_error, write_json};
use crate::modules::Linear;
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Module, Parameter};

const NAME: &str = "export";
/// The size limit of one safetensors file, unless a single tensor is larger. The first rank holds that much on the
/// host.
const MAX_SHARD_BYTES: usize = 2 << 30;
/// The tokenizer's and generation's files, which are copied from the folder that the model was loaded from.
const COPIED_FILES: [&str; 10] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
];

/// Writes tensors to as many safetensors files as they need, in a staging folder.
struct ShardWriter {
    staging: StagingFolder,
    /// The named tensors of the next file.
    pending: Vec<NamedTensor>,
    /// For each file that has been written, the names of its tensors.
    names_by_shard: Vec<Vec<String>>,
    total_bytes: usize,
}

impl ShardWriter {
    fn new(folder: &Path) -> Result<Self> {
        Ok(Self {
            staging: StagingFolder::new(folder)?,
            pending: Vec::new(),
            names_by_shard: Vec::new(),
            total_bytes: 0,
        })
    }

    fn push(&mut self, name: String, tensor: Tensor) -> Result<()> {
        let pending_bytes: usize = self.pending.iter().map(|named| named.tensor.byte_len()).sum();
        if pending_bytes > 0 && pending_bytes + tensor.byte_len() > MAX_SHARD_BYTES {
            self.flush()?;
        }
        self.total_bytes += tensor.byte_len();
        self.pending.push(NamedTensor { name, tensor });
        Ok(())
    }

    /// Writes the pending tensors to a file that is named by its index alone. Its final name includes the number of
    /// files, which only [`Self::finish`] knows.
    fn flush(&mut self) -> Result<()> {
        let index = self.names_by_shard.len();
        tensors::write(&self.staging.folder.join(index.to_string()), &self.pending)?;
        self.names_by_shard.push(self.pending.drain(..).map(|named| named.name).collect());
        Ok(())
    }

    /// Writes the last file, gives all files their final names, and writes the index if there are several.
    fn finish(mut self) -> Result<StagingFolder> {
        self.flush()?;
        let folder = &self.staging.folder;
        let count = self.names_by_shard.len();
        let mut weight_map = Map::new();
        for (index, names) in self.names_by_shard.iter().enumerate() {
            let file = if count == 1 {
                WEIGHTS_FILE.to_owned()
            } else {
                format!("model-{:05}-of-{count:05}.safetensors", index + 1)
            };
            fs::rename(folder.join(index.to_string()), folder.join(&file)).map_err(file_error(folder))?;
            weight_map.extend(names.iter().map(|name| (name.clone(), json!(file))));
        }
        if count > 1 {
            let index = json!({ "metadata": { "total_size": self.total_bytes }, "weight_map": weight_map });
            write_json(&folder.join(SHARD_INDEX_FILE), index)?;
        }
        Ok(self.staging)
    }
}

impl Model {
    /// Writes the model to a new or empty `folder` in Hugging Face's format: its config, its weights and, if it was
    /// loaded from a folder, that folder's tokenizer files.
    ///
    /// All ranks must call it, and the first one writes. The folder appears whole or not at all. Compressed weights are
    /// dequantised to the model's dtype.
    pub fn export(&self, folder: impl AsRef<Path>) -> Result<()> {
        let family = self.family(NAME)?;
        if let Some(linear) = Linear::all_in(self).into_iter().find(Linear::has_adapter) {
            return Err(error!(State, NAME, "{} has an adapter; merge or detach it first", linear.path()));
        }
        let parameters = self.parameters();
        let config = self.exported_config(family, parameters[0].dtype())?;

        // Only the first rank has a writer, but every rank takes part in gathering each parameter.
        let mut writer = self.on_first_rank(NAME, || ShardWriter::new(folder.as_ref()))?;
        for parameter in &parameters {
            let gathered = parameter.gather(&parameter.value()?)?;
            self.on_first_rank(NAME, || match &mut writer {
                Some(writer) => self.write_parameter(family, parameter, &gathered, writer),
                None => Ok(()),
            })?;
        }

        self.on_first_rank(NAME, || {
            let Some(writer) = writer else { return Ok(()) };
            let staging = writer.finish()?;
            write_json(&staging.folder.join(CONFIG_FILE), config)?;
            if let Some(origin) = &self.origin {
                copy_tokenizer_files(&origin.folder, &staging.folder)?;
            }
            staging.commit()
        })?;
        Ok(())
    }

    /// The config that the model was loaded with, if any, updated for weights that are all stored in `dtype`.
    fn exported_config(&self, family: &Family, dtype: DType) -> Result<Map<String, Value>> {
        let mut config = self.origin.as_ref().map(|origin| origin.config.clone()).unwrap_or_default();
        config.retain(|key, _| !QUANTIZATION_KEYS.contains(&key.as_str()));
        // Older versions of `transformers` read the second key.
        for key in ["dtype", "torch_dtype"] {
            config.insert(key.to_owned(), json!(dtype.to_string()));
        }
        family.config_from_architecture(&self.architecture, config)
    }

    /// Writes `gathered`, the unsharded value of `parameter`, as one tensor for each of its Hugging Face modules.
    fn write_parameter(
        &self,
        family: &Family,
        parameter: &Parameter,
        gathered: &Tensor,
        writer: &mut ShardWriter,
    ) -> Result<()> {
        let path = ParameterPath::parse(parameter.path());
        let hf_modules = family.hf_modules_of_parameter(&path, parameter.placement())?;
        let is_stored_by_segment = hf_modules[0].segment.is_some();
        let rows_per_module = if is_stored_by_segment {
            parameter.placement().segments().iter().map(|segment| segment.rows).collect()
        } else {
            vec![gathered.shape()[0]]
        };

        let has_head = self.architecture.causal;
        for (hf_module, mut tensor) in hf_modules.iter().zip(ops::split(gathered, 0, &rows_per_module)?) {
            if tensor.shape().len() == 2 && family.is_transposed(path.module) {
                tensor = ops::transpose(&tensor, 0, 1)?;
            }
            let name = family.checkpoint_name(path.module, &format!("{}.{}", hf_module.name, path.kind), has_head);
            writer.push(name, tensor.to_device(&tensor.device().host()?)?)?;
        }
        Ok(())
    }

    /// The model's family, or an error of `operation` if it has none.
    pub(super) fn family(&self, operation: &str) -> Result<&Family> {
        self.family
            .as_ref()
            .ok_or_else(|| error!(Config, operation, "the model has no family; give one in its options"))
    }

    /// Runs `work` on the first rank only, and returns `None` on the others. If it fails, every rank gets an error.
    pub(super) fn on_first_rank<T>(&self, operation: &str, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let groups = [self.parallel.group().clone(), self.parallel.context().clone()];
        let is_first_rank = groups.iter().all(|group| group.rank() == 0);
        let result = if is_first_rank { work().map(Some) } else { Ok(None) };

        let outcome = match &result {
            Ok(_) => Ok(()),
            Err(cause) => Err(cause.clone()),
        };
        Group::propagate_errors(&groups, operation, outcome)?;
        result
    }
}

fn copy_tokenizer_files(source_folder: &Path, target_folder: &Path) -> Result<()> {
    for name in COPIED_FILES {
        let source = source_folder.join(name);
        if source.is_file() {
            // `fs::copy` would also copy the read-only permissions of a file in a download cache.
            let bytes = fs::read(&source).map_err(file_error(&source))?;
            let target = target_folder.join(name);
            fs::write(&target, bytes).map_err(file_error(&target))?;
        }
    }
    Ok(())
}
