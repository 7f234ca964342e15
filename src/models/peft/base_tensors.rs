//! The model's own tensors in an adapter's file, which replace those of the model.
//!
//! PEFT stores them for `modules_to_save`, for trained biases, for trained rows of an embedding, and for an embedding
//! or LM head that has an adapter.

use super::adapter::Adapter;
use super::config::{CONFIG_FILE, PeftConfig};
use super::load::stored_module_name;
use super::{NAME, WEIGHTS_FILE};
use crate::error::{Result, ensure};
use crate::files::tensors::{SafetensorsFiles, TensorEntry};
use crate::models::Model;
use crate::models::names::{HEAD, HfTensor, TOKEN_EMBEDDING};
use crate::models::stages::AllStages;
use crate::ops;
use crate::tensor::Tensor;
use crate::train::{Module, Parameter, Placement};

/// What PEFT appends to an embedding's name for its trained rows. Despite the name, they replace the old rows.
pub(super) const TRAINED_ROWS: &str = "token_adapter.trainable_tokens_delta";

/// A tensor of the model that an adapter's file replaces.
#[derive(Debug)]
pub(super) struct BaseTensor {
    pub parameter: Parameter,
    pub hf_tensor: HfTensor,
    /// Whether PEFT trains it along with the adapter.
    is_trained: bool,
    /// Whether the file holds all of it.
    pub is_stored_whole: bool,
    /// The tokens whose rows the file holds apart, if any.
    pub trained_tokens: Option<Vec<usize>>,
}

/// Whether PEFT trains all of `parameter`. One that fuses trained and frozen tensors cannot be trained in part.
pub(super) fn is_trained(base_tensors: &[BaseTensor], parameter: &Parameter) -> bool {
    let trained = base_tensors.iter().filter(|tensor| tensor.is_trained && tensor.parameter == *parameter);
    let trained_rows: usize = trained.map(|tensor| tensor.hf_tensor.rows.len()).sum();
    trained_rows >= parameter.global_shape()[0]
}

/// An adapter's config and tensors.
#[derive(Clone, Copy)]
pub(super) struct AdapterFiles<'a> {
    pub config: &'a PeftConfig,
    pub tensors: &'a SafetensorsFiles,
}

impl<'a> AdapterFiles<'a> {
    fn whole_tensor(self, hf_tensor: &HfTensor) -> Option<&'a TensorEntry> {
        self.tensors.find(&hf_tensor.canonical_name())
    }

    fn trained_rows(self, hf_tensor: &HfTensor) -> Option<&'a TensorEntry> {
        let name = format!("{}.{TRAINED_ROWS}", hf_tensor.canonical_module);
        self.tensors.find(&name).filter(|_| hf_tensor.kind == "weight")
    }

    /// Whether `modules_to_save` names the module of `hf_tensor`, as either the file or the family spells it.
    fn is_in_modules_to_save(self, hf_tensor: &HfTensor) -> bool {
        let stored_name = self.whole_tensor(hf_tensor).map(|entry| stored_module_name(entry, &hf_tensor.kind));
        self.config.is_in_modules_to_save(stored_name.unwrap_or(&hf_tensor.module))
    }

    /// The values of `tensor` from the file, laid out as its rows of the parameter.
    fn read(self, tensor: &BaseTensor, entry: &TensorEntry) -> Result<Tensor> {
        let BaseTensor { parameter, hf_tensor, .. } = tensor;
        let mut stored_shape = parameter.global_shape().with(0, hf_tensor.rows.len())?.to_vec();
        if hf_tensor.is_transposed {
            stored_shape.reverse();
        }
        let has_more_rows =
            entry.shape.len() == 2 && entry.shape[1..] == stored_shape[1..] && entry.shape > stored_shape;
        ensure!(
            !has_more_rows,
            Shape,
            entry.name,
            "it has {} rows and the model {}; if tokens were added, merge the adapter with PEFT's merge_and_unload",
            entry.shape[0],
            stored_shape[0]
        );
        let values = self.read_floats(entry, &stored_shape, parameter)?;
        if hf_tensor.is_transposed { ops::transpose(&values, 0, 1) } else { Ok(values) }
    }

    /// Reads `entry` to the device and the dtype of `parameter`.
    fn read_floats(self, entry: &TensorEntry, shape: &[usize], parameter: &Parameter) -> Result<Tensor> {
        entry.check_shape(shape)?;
        let dtype = entry.dtype()?;
        ensure!(dtype.is_float(), DType, entry.name, "the dtype {dtype} is not supported; use F32, BF16 or F16");
        ops::cast(&self.tensors.read_tensor(parameter.device(), entry)?, parameter.dtype())
    }

    /// `table` with the rows that `entry` holds.
    fn with_trained_rows(self, table: &Tensor, tensor: &BaseTensor, entry: &TensorEntry) -> Result<Tensor> {
        let tokens = tensor.trained_tokens.as_deref().unwrap_or_default();
        let trained = self.read_floats(entry, &[tokens.len(), table.shape().columns()], &tensor.parameter)?;
        let row_count = table.shape()[0];
        let mut source_rows: Vec<i32> = (0..row_count as i32).collect();
        for (index, &token) in tokens.iter().enumerate() {
            ensure!(
                token < row_count,
                Config,
                CONFIG_FILE,
                "the trainable token {token} is out of range; use 0..{row_count}"
            );
            source_rows[token] = (row_count + index) as i32;
        }
        let source_rows = Tensor::from_slice(table.device(), &[row_count], &source_rows)?;
        ops::gather_rows(&ops::concatenate(&[table.clone(), trained], 0)?, &source_rows)
    }

    /// Writes the file's values of `tensor` to its parameter. All ranks must call it.
    pub fn replace(self, tensor: &BaseTensor) -> Result<()> {
        let BaseTensor { parameter, hf_tensor, .. } = tensor;
        let row_count = parameter.global_shape()[0];
        let rows = &hf_tensor.rows;
        let old_values = || parameter.gather(&parameter.value()?);
        let mut values = match self.whole_tensor(hf_tensor) {
            Some(entry) if rows.len() == row_count => self.read(tensor, entry)?,
            Some(entry) => {
                let old = old_values()?;
                let before = ops::narrow(&old, 0, 0..rows.start)?;
                let after = ops::narrow(&old, 0, rows.end..row_count)?;
                ops::concatenate(&[before, self.read(tensor, entry)?, after], 0)?
            }
            None => old_values()?,
        };
        if let Some(entry) = self.trained_rows(hf_tensor) {
            values = self.with_trained_rows(&values, tensor, entry)?;
        }
        // Compressing a part of a fused weight again would also change the scales, and so the values, of the others.
        if tensor.is_trained || rows.len() < row_count {
            parameter.decompress()?;
        }
        parameter.load(&values)
    }
}

impl Model {
    /// Whether the adapter gives a tied LM head other values than the embedding, now or once it is trained further.
    pub(super) fn must_untie_head(&self, files: AdapterFiles<'_>) -> Result<bool> {
        if !self.has_tied_head() {
            return Ok(false);
        }
        let embedding = self.tied_tensor(TOKEN_EMBEDDING)?;
        let head = self.tied_tensor(HEAD)?;
        let is_either_trained = files.is_in_modules_to_save(&embedding) || files.is_in_modules_to_save(&head);
        let are_different = match (files.whole_tensor(&embedding), files.whole_tensor(&head)) {
            (Some(embedding), Some(head)) => !files.tensors.have_same_bytes(embedding, head),
            _ => false,
        };
        let has_own_rows = files.trained_rows(&head).is_some();
        Ok(are_different || has_own_rows || (is_either_trained && !files.config.keeps_weights_tied()))
    }

    /// The tensors of the model that `files` hold, given the `adapters` that they hold.
    pub(super) fn stored_base_tensors(&self, files: AdapterFiles<'_>, adapters: &[Adapter]) -> Result<Vec<BaseTensor>> {
        let mut base_tensors = Vec::new();
        for parameter in self.own_parameters() {
            let mut hf_tensors = self.family(NAME)?.hf_tensors(&parameter, self.architecture.causal)?;
            if self.has_tied_head() && parameter == *self.embeddings.token_weight() {
                hf_tensors.push(self.tied_tensor(HEAD)?);
            }

            // Stacked experts are not replaced, so a file that holds them is refused for its unused tensors.
            for hf_tensor in hf_tensors.into_iter().filter(|hf_tensor| hf_tensor.stacked.is_none()) {
                let trained_biases = if hf_tensor.kind == "bias" { files.config.trained_biases() } else { "none" };
                let is_required = files.is_in_modules_to_save(&hf_tensor) || trained_biases == "all";
                let is_stored_whole = files.whole_tensor(&hf_tensor).is_some();
                ensure!(
                    is_stored_whole || !is_required,
                    File,
                    WEIGHTS_FILE,
                    "the tensor {} is missing, although the config's {} says that it was trained",
                    hf_tensor.name(),
                    if trained_biases == "all" { "bias" } else { "modules_to_save" }
                );

                let has_adapter = adapters.iter().any(|adapter| adapter.module == hf_tensor.module);
                let is_trained = is_required || (trained_biases == "lora_only" && has_adapter);
                let module_with_rows =
                    files.trained_rows(&hf_tensor).map(|entry| stored_module_name(entry, TRAINED_ROWS));
                let trained_tokens =
                    module_with_rows.map(|module| files.config.trainable_tokens(module)).transpose()?;
                if is_stored_whole || trained_tokens.is_some() {
                    let parameter = parameter.clone();
                    base_tensors.push(BaseTensor { parameter, hf_tensor, is_trained, is_stored_whole, trained_tokens });
                }
            }
        }
        Ok(base_tensors)
    }

    /// The parameters that have Hugging Face names, which leaves out those of any adapter.
    fn own_parameters(&self) -> Vec<Parameter> {
        let has_name = |parameter: &Parameter| {
            self.family.as_ref().is_some_and(|family| family.hf_tensors(parameter, self.architecture.causal).is_ok())
        };
        AllStages(self).parameters().into_iter().filter(has_name).collect()
    }

    /// The tied weight as a tensor of the module at `path`, which is the token embedding or the LM head.
    fn tied_tensor(&self, path: &str) -> Result<HfTensor> {
        let family = self.family(NAME)?;
        let canonical_module = family.hf_modules(path, &Placement::default())?.swap_remove(0).name;
        Ok(HfTensor {
            module: family.checkpoint_name(path, &canonical_module, self.architecture.causal),
            canonical_module,
            kind: "weight".to_owned(),
            rows: 0..self.architecture.vocabulary_size,
            is_transposed: false,
            stacked: None,
        })
    }
}
