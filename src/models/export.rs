//! Writing a model as a Hugging Face folder, which `transformers` can load.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Map, Value, json};

use super::config::CONFIG_FILE;
use super::quantized::{ExportFormat, Gathered, QUANTIZATION_KEYS, QuantizedExport};
use super::shard_writer::ShardWriter;
use super::stacked_experts::Stacker;
use super::stages::AllStages;
use super::{Family, Model};
use crate::error::{Result, ensure, error};
use crate::files::{StagingFolder, file_error, write_json};
use crate::modules::setters;
use crate::tensor::DType;
use crate::train::{Module, Parameter};

const NAME: &str = "export";
/// The tokenizer's and generation's files, which are copied from the folder that the model was loaded from.
const COPIED_FILES: [&str; 11] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
];
/// The folder of a tokenizer's named chat templates, whose files are copied too.
const CHAT_TEMPLATES_FOLDER: &str = "additional_chat_templates";

/// How [`Model::export_with`] writes a model.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ExportOptions {
    format: Option<ExportFormat>,
    stop_flag: Option<Arc<AtomicBool>>,
    /// The contents of the caller's own files, by name.
    files: BTreeMap<String, Vec<u8>>,
}

impl ExportOptions {
    setters! {
        /// Stores the layers' matrices in this format. The embeddings, the LM head and routers keep the model's dtype.
        /// Default: all tensors do.
        quantize: ExportFormat => format;
        /// A flag that a signal handler or another thread may set on any rank. The export then fails at its next
        /// tensor, and leaves nothing behind. Default: none.
        stop_flag: Arc<AtomicBool> => stop_flag;
    }

    /// Adds a file of your own to the folder, such as a new model's `tokenizer.json`. It replaces a tokenizer file of
    /// that name.
    pub fn file(mut self, name: &str, contents: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.to_owned(), contents.into());
        self
    }

    /// Fails unless a model or an adapter could be written to `folder` now. Call it before a long run.
    pub fn check_folder(folder: impl AsRef<Path>) -> Result<()> {
        StagingFolder::new(folder.as_ref()).map(drop)
    }

    fn check_file_names(&self) -> Result<()> {
        for name in self.files.keys() {
            let is_plain = Path::new(name).file_name().is_some_and(|file_name| file_name == name.as_str());
            let is_of_model = name == CONFIG_FILE || name.contains(".safetensors");
            ensure!(is_plain && !is_of_model, Config, NAME, "{name:?} is a path, or the name of a model's own file");
        }
        Ok(())
    }

    fn check_not_stopped(&self) -> Result<()> {
        let is_stopped = self.stop_flag.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        ensure!(!is_stopped, State, NAME, "it was stopped, and nothing was written");
        Ok(())
    }
}

impl Model {
    /// Writes the model to a new or empty `folder` in Hugging Face's format: its config, its weights and, if it was
    /// loaded from a folder, that folder's tokenizer files.
    ///
    /// All ranks must call it, and the first one writes. A failure leaves nothing behind, and `config.json` appears
    /// only once all else is there. Compressed weights are dequantised to the model's dtype.
    pub fn export(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.export_with(folder, &ExportOptions::default())
    }

    /// [`Self::export`] with `options`, such as for an FP8 checkpoint.
    pub fn export_with(&self, folder: impl AsRef<Path>, options: &ExportOptions) -> Result<()> {
        let family = self.family(NAME)?;
        options.check_file_names()?;
        if let Some(path) = self.first_adapted_module() {
            return Err(error!(State, NAME, "{path} has an adapter; merge or detach it first"));
        }
        let parameters = AllStages(self).parameters();
        let mut config = self.exported_config(family, parameters[0].dtype())?;
        let quantized = options.format.map(|format| QuantizedExport::new(self, family, format)).transpose()?;
        if let Some(quantized) = &quantized {
            config.insert(QUANTIZATION_KEYS[0].to_owned(), quantized.config()?);
        }

        // Only the first rank has a writer, but every rank takes part in gathering each parameter.
        let mut writer = self.on_first_rank(NAME, || ShardWriter::new(folder.as_ref()))?;
        let mut stacker = Stacker::new(self.architecture.experts.unwrap_or(0));
        for parameter in &parameters {
            let gathered = match &quantized {
                Some(quantized) if quantized.takes(parameter)? => quantized.gather(parameter)?,
                _ => self.gather_on_first_rank(parameter, || parameter.value())?.map(Gathered::Dense),
            };
            let written = options.check_not_stopped().and_then(|()| match writer.as_mut().zip(gathered) {
                Some((writer, gathered)) => self.write_parameter(parameter, gathered, writer, &mut stacker),
                None => Ok(()),
            });
            self.propagate_errors(NAME, written)?;
        }

        self.on_first_rank(NAME, || {
            let Some(writer) = writer else { return Ok(()) };
            stacker.finish()?;
            let staging = writer.finish()?;
            staging.write(CONFIG_FILE, |path| write_json(path, config))?;
            if let Some(origin) = &self.origin {
                copy_tokenizer_files(&origin.folder, &staging)?;
            }
            for (name, contents) in &options.files {
                staging.write(name, |path| fs::write(path, contents).map_err(file_error(path)))?;
            }
            options.check_not_stopped()?;
            staging.commit(CONFIG_FILE)
        })?;
        Ok(())
    }

    /// The config that the model was loaded with, if any, updated for weights that are all stored in `dtype`.
    fn exported_config(&self, family: &Family, dtype: DType) -> Result<Map<String, Value>> {
        let mut config = self.origin.as_ref().map(|origin| origin.config.clone()).unwrap_or_default();
        config.retain(|key, _| !QUANTIZATION_KEYS.contains(&key.as_str()));
        if family.spec().is_built_in {
            // It names Python files that the export lacks, and `transformers` has code of its own for this family.
            config.remove("auto_map");
        }
        // Layers for multi-token prediction are not loaded, and so not written.
        for key in ["num_nextn_predict_layers", "num_mtp_layers"] {
            if let Some(count) = config.get_mut(key) {
                *count = json!(0);
            }
        }
        // Older versions of `transformers` read the second key.
        for key in ["dtype", "torch_dtype"] {
            config.insert(key.to_owned(), json!(dtype.to_string()));
        }
        family.config_from_architecture(&self.architecture, config)
    }

    /// Writes `gathered`, the unsharded `parameter`, as one tensor for each of its Hugging Face modules. If it is
    /// quantised, each has its scales beside it.
    fn write_parameter(
        &self,
        parameter: &Parameter,
        gathered: Gathered,
        writer: &mut ShardWriter,
        stacker: &mut Stacker,
    ) -> Result<()> {
        let hf_tensors = self.family(NAME)?.hf_tensors(parameter, self.architecture.causal)?;
        for (hf_tensor, tensors) in hf_tensors.iter().zip(gathered.stored_as(parameter.path(), &hf_tensors)?) {
            if hf_tensor.stacked.is_none() {
                writer.push(tensors)?;
                continue;
            }
            for tensor in tensors {
                writer.push(stacker.push(tensor)?.into_iter().collect())?;
            }
        }
        Ok(())
    }

    /// The model's family, or an error of `operation` if it has none.
    pub(super) fn family(&self, operation: &str) -> Result<&Family> {
        self.family
            .as_ref()
            .ok_or_else(|| error!(Config, operation, "the model has no family; give one in its options"))
    }
}

fn copy_tokenizer_files(source_folder: &Path, staging: &StagingFolder) -> Result<()> {
    let templates = fs::read_dir(source_folder.join(CHAT_TEMPLATES_FOLDER)).into_iter().flatten().flatten();
    let template_names = templates.map(|entry| Path::new(CHAT_TEMPLATES_FOLDER).join(entry.file_name()));
    for name in COPIED_FILES.map(PathBuf::from).into_iter().chain(template_names) {
        let source = source_folder.join(&name);
        if source.is_file() {
            // `fs::copy` would also copy the read-only permissions of a file in a download cache.
            let bytes = fs::read(&source).map_err(file_error(&source))?;
            staging.write(name, |path| fs::write(path, bytes).map_err(file_error(path)))?;
        }
    }
    Ok(())
}
