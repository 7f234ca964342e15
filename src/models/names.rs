//! Mapping ottava's parameter paths to the names of a family's Hugging Face tensors.
//!
//! The mapping is one to many: a fused linear such as `layernorm_qkv` may be `q_proj`, `k_proj` and `v_proj` there.

use std::ops::Range;

use super::Family;
use super::family::{self, HfName};
use crate::error::{Result, error};
use crate::modules::Linear;
use crate::ops;
use crate::tensor::Tensor;
use crate::train::{Parameter, Placement};

// The paths of the modules outside a model's layers.
pub const TOKEN_EMBEDDING: &str = "embedding";
pub const POSITION_EMBEDDING: &str = "positions";
pub const TOKEN_TYPE_EMBEDDING: &str = "token_types";
pub const HEAD: &str = "head";
/// The end of the path of an MoE router.
pub const ROUTER_SUFFIX: &str = ".router";

/// A Hugging Face module, which corresponds to one of ottava's modules or to one segment of it.
pub struct HfModule {
    /// `None` if it corresponds to the whole module.
    pub segment: Option<String>,
    /// Its name without the family's prefix, such as `layers.0.self_attn.q_proj`.
    pub name: String,
}

/// A Hugging Face tensor, which holds one of ottava's parameters or one segment of it.
#[derive(Clone, Debug)]
pub struct HfTensor {
    /// The name of its module without the family's prefix.
    pub canonical_module: String,
    /// The name of its module in a checkpoint.
    pub module: String,
    /// `weight` or `bias`.
    pub kind: String,
    /// Its rows of the unsharded parameter.
    pub rows: Range<usize>,
    /// Whether it is stored as `[in, out]`.
    pub is_transposed: bool,
}

impl HfTensor {
    /// Its name in a checkpoint.
    pub fn name(&self) -> String {
        format!("{}.{}", self.module, self.kind)
    }

    /// Its values as a checkpoint stores them, on the host, given those of the `unsharded` parameter.
    pub fn cut_from(&self, unsharded: &Tensor) -> Result<Tensor> {
        let mut tensor = ops::narrow(unsharded, 0, self.rows.clone())?;
        if self.is_transposed {
            tensor = ops::transpose(&tensor, 0, 1)?;
        }
        tensor.to_device(&tensor.device().host()?)
    }
}

/// The parts of a parameter's path. `layers.0.layernorm_mlp.fc1_weight3` has the module `layers.0.layernorm_mlp.fc1`,
/// the kind `weight` and the expert `3`.
pub struct ParameterPath<'a> {
    pub module: &'a str,
    /// `weight` or `bias`.
    pub kind: &'a str,
    /// Empty unless the parameter is an expert's.
    expert: &'a str,
}

impl<'a> ParameterPath<'a> {
    pub fn parse(path: &'a str) -> Self {
        let (module, name) = path.rsplit_once(['.', '_']).unwrap_or((path, ""));
        let kind = name.trim_end_matches(|character: char| character.is_ascii_digit());
        Self { module, kind, expert: &name[kind.len()..] }
    }
}

impl Family {
    /// The Hugging Face modules that make up the module at `path`, in the order of the segments in its `placement`.
    pub(super) fn hf_modules(&self, path: &str, placement: &Placement) -> Result<Vec<HfModule>> {
        let (layer_index, pattern) = match path.strip_prefix("layers.").and_then(|suffix| suffix.split_once('.')) {
            Some((layer_index, path_in_layer)) => (layer_index, format!("layers.{{}}.{path_in_layer}")),
            None => ("", path.to_owned()),
        };
        let missing = || {
            let model_type = self.model_type();
            error!(Config, family::NAME, "{model_type} has no name for {pattern}, or not for each of its segments")
        };

        match self.spec().modules.get(&pattern) {
            Some(HfName::Module(name)) => Ok(vec![HfModule { segment: None, name: name.replace("{}", layer_index) }]),
            Some(HfName::Segments(names)) if !placement.segments().is_empty() => {
                let mut modules = Vec::new();
                for segment in placement.segments() {
                    let name = names.get(&segment.name).ok_or_else(missing)?;
                    modules
                        .push(HfModule { segment: Some(segment.name.clone()), name: name.replace("{}", layer_index) });
                }
                Ok(modules)
            }
            _ => Err(missing()),
        }
    }

    /// The Hugging Face modules that hold the parameter at `path`, with the index of its expert filled in.
    pub(super) fn hf_modules_of_parameter(&self, path: &ParameterPath, placement: &Placement) -> Result<Vec<HfModule>> {
        let mut modules = self.hf_modules(path.module, placement)?;
        for module in &mut modules {
            module.name = module.name.replace("{expert}", path.expert);
        }
        Ok(modules)
    }

    /// The tensors that hold `parameter` in the checkpoint of a model with or without an LM head.
    pub(super) fn hf_tensors(&self, parameter: &Parameter, has_head: bool) -> Result<Vec<HfTensor>> {
        let path = ParameterPath::parse(parameter.path());
        let shape = parameter.global_shape();
        let segments = parameter.placement().segments();

        let mut tensors = Vec::new();
        let mut first_row = 0;
        for (index, hf_module) in self.hf_modules_of_parameter(&path, parameter.placement())?.into_iter().enumerate() {
            let row_count = if hf_module.segment.is_some() { segments[index].rows } else { shape[0] };
            tensors.push(HfTensor {
                module: self.checkpoint_name(path.module, &hf_module.name, has_head),
                canonical_module: hf_module.name,
                kind: path.kind.to_owned(),
                rows: first_row..first_row + row_count,
                is_transposed: shape.len() == 2 && self.is_transposed(path.module),
            });
            first_row += row_count;
        }
        Ok(tensors)
    }

    pub(super) fn hf_modules_of_linear(&self, linear: &Linear) -> Result<Vec<HfModule>> {
        self.hf_modules(linear.path(), linear.weight().placement())
    }

    /// Whether a checkpoint stores the matrix of the module at `path` as `[in, out]`.
    pub(super) fn is_transposed(&self, path: &str) -> bool {
        self.spec().is_transposed && path.starts_with("layers.")
    }

    /// Turns a tensor's name in a checkpoint into the form that the family lists: without the prefix, and with any
    /// legacy ending replaced.
    pub(super) fn canonical_name(&self, checkpoint_name: &str) -> String {
        let name = checkpoint_name.strip_prefix(&self.spec().prefix).unwrap_or(checkpoint_name);
        for (legacy_ending, ending) in &self.spec().renamed {
            if let Some(stem) = name.strip_suffix(legacy_ending) {
                return format!("{stem}{ending}");
            }
        }
        name.to_owned()
    }

    /// Adds the family's prefix to the canonical `name` of something in the module at `path`, if a checkpoint would.
    ///
    /// Only a model with an LM head has the prefix, and there everything but the head has it.
    pub(super) fn checkpoint_name(&self, path: &str, name: &str, has_head: bool) -> String {
        let prefix = if has_head && path != HEAD { self.spec().prefix.as_str() } else { "" };
        format!("{prefix}{name}")
    }

    /// Whether a checkpoint's tensor may go unused. A pattern that ends in a dot matches the start of a name, and any
    /// other pattern matches its end.
    pub(super) fn is_ignored(&self, name: &str) -> bool {
        let matches =
            |pattern: &String| if pattern.ends_with('.') { name.starts_with(pattern) } else { name.ends_with(pattern) };
        self.spec().ignored.iter().any(matches)
    }
}
