//! Mapping ottava's parameter paths to the names of a family's Hugging Face tensors.
//!
//! The mapping is one to many: a fused linear such as `layernorm_qkv` may be `q_proj`, `k_proj` and `v_proj` there.

use std::ops::Range;

use super::Family;
use super::family::{self, HfName, ParameterSpec};
use super::stacked_experts::Stacked;
use crate::error::{Result, ensure, error};
use crate::modules::Linear;
use crate::ops;
use crate::tensor::{Shape, Tensor};
use crate::train::{Parameter, Placement};

// The paths of the modules outside a model's layers.
pub const TOKEN_EMBEDDING: &str = "embedding";
pub const POSITION_EMBEDDING: &str = "positions";
pub const TOKEN_TYPE_EMBEDDING: &str = "token_types";
pub const INPUT_PROJECTION: &str = "project_in";
pub const OUTPUT_PROJECTION: &str = "project_out";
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
    /// The last part of its name, which is usually `weight` or `bias`.
    pub kind: String,
    /// Its rows of the unsharded parameter.
    pub rows: Range<usize>,
    /// Whether it is stored as `[in, out]`.
    pub is_transposed: bool,
    /// Present if it is only one expert's slice of the tensor with this name.
    pub stacked: Option<Stacked>,
}

impl HfTensor {
    /// The name under which a checkpoint's tensors are looked up.
    pub fn canonical_name(&self) -> String {
        format!("{}.{}", self.canonical_module, self.kind)
    }

    /// Its name in a checkpoint.
    pub fn name(&self) -> String {
        format!("{}.{}", self.module, self.kind)
    }

    /// Its values as a checkpoint stores them, on the host, given those of the `unsharded` parameter.
    pub fn cut_from(&self, unsharded: &Tensor) -> Result<Tensor> {
        let mut tensor = ops::narrow(unsharded, 0, self.rows.clone())?;
        if let Some(stacked) = self.stacked {
            tensor = stacked.interleave(&tensor)?;
        }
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

/// A path as a family lists it.
struct PathPattern<'a> {
    /// It has `{}` for the layer's index.
    pattern: String,
    /// Empty outside the layers.
    layer_index: &'a str,
}

impl<'a> PathPattern<'a> {
    fn of(path: &'a str) -> Self {
        match path.strip_prefix("layers.").and_then(|suffix| suffix.split_once('.')) {
            Some((layer_index, path_in_layer)) => Self { pattern: format!("layers.{{}}.{path_in_layer}"), layer_index },
            None => Self { pattern: path.to_owned(), layer_index: "" },
        }
    }
}

impl Family {
    /// The Hugging Face modules that make up the module at `path`, in the order of the segments in its `placement`.
    pub(super) fn hf_modules(&self, path: &str, placement: &Placement) -> Result<Vec<HfModule>> {
        let PathPattern { pattern, layer_index } = PathPattern::of(path);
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
    fn hf_modules_of_parameter(&self, path: &ParameterPath, placement: &Placement) -> Result<Vec<HfModule>> {
        // A family with both dense layers and experts lists the experts' modules apart.
        let of_expert = format!("{}.{{expert}}", path.module);
        let is_apart =
            !path.expert.is_empty() && self.spec().modules.contains_key(&PathPattern::of(&of_expert).pattern);
        let mut modules = self.hf_modules(if is_apart { &of_expert } else { path.module }, placement)?;
        for module in &mut modules {
            module.name = module.name.replace("{expert}", path.expert);
        }
        Ok(modules)
    }

    /// The tensors that hold `parameter` in the checkpoint of a model with or without an LM head.
    pub(super) fn hf_tensors(&self, parameter: &Parameter, has_head: bool) -> Result<Vec<HfTensor>> {
        self.hf_tensors_at(parameter.path(), parameter.global_shape(), parameter.placement(), has_head)
    }

    /// [`Self::hf_tensors`] for a parameter that has yet to be made. `shape` is its global one.
    pub(super) fn hf_tensors_at(
        &self,
        full_path: &str,
        shape: &Shape,
        placement: &Placement,
        has_head: bool,
    ) -> Result<Vec<HfTensor>> {
        ensure!(!shape.is_empty(), Shape, full_path, "a family cannot name a scalar; give it the shape [1]");
        if let Some(tensor) = self.listed_tensor(full_path, shape, placement, has_head) {
            return Ok(vec![tensor]);
        }
        let path = ParameterPath::parse(full_path);
        let segments = placement.segments();

        let mut tensors = Vec::new();
        let mut first_row = 0;
        for (index, hf_module) in self.hf_modules_of_parameter(&path, placement)?.into_iter().enumerate() {
            let row_count = if hf_module.segment.is_some() { segments[index].rows } else { shape[0] };
            tensors.push(HfTensor {
                module: self.checkpoint_name(path.module, &hf_module.name, has_head),
                canonical_module: hf_module.name,
                kind: path.kind.to_owned(),
                rows: first_row..first_row + row_count,
                is_transposed: shape.len() == 2 && self.is_transposed(path.module),
                stacked: None,
            });
            first_row += row_count;
        }
        Ok(tensors)
    }

    /// The tensor that the family's `parameters` list for the parameter at `full_path`, if they do.
    fn listed_tensor(&self, full_path: &str, shape: &Shape, placement: &Placement, has_head: bool) -> Option<HfTensor> {
        let path = ParameterPath::parse(full_path);
        let parameters = &self.spec().parameters;
        let PathPattern { pattern, layer_index } = PathPattern::of(full_path);
        let of_any_expert = format!("{}{{expert}}", pattern.strip_suffix(path.expert)?);
        let spec = parameters.get(&pattern).or(parameters.get(&of_any_expert))?;
        let &ParameterSpec { ref name, is_stacked, is_transposed, is_interleaved } = spec;

        let name = name.replace("{}", layer_index).replace("{expert}", path.expert);
        let (module, kind) = name.rsplit_once('.')?;
        let interleaved_segments = if is_interleaved { placement.segments().len().max(1) } else { 1 };
        let expert = path.expert.parse().ok().filter(|_| is_stacked);
        Some(HfTensor {
            module: self.checkpoint_name(path.module, module, has_head),
            canonical_module: module.to_owned(),
            kind: kind.to_owned(),
            rows: 0..shape[0],
            is_transposed: is_transposed && shape.len() == 2,
            stacked: expert.map(|expert| Stacked { expert, interleaved_segments }),
        })
    }

    pub(super) fn hf_modules_of_linear(&self, linear: &Linear) -> Result<Vec<HfModule>> {
        self.hf_modules(linear.path(), linear.weight().placement())
    }

    /// Whether a checkpoint stores the matrix of the module at `path` as `[in, out]`.
    fn is_transposed(&self, path: &str) -> bool {
        self.spec().is_transposed && path.starts_with("layers.")
    }

    /// Turns a tensor's name in a checkpoint into the form that the family lists: without the prefix, and with any
    /// legacy ending replaced.
    pub(super) fn canonical_name(&self, checkpoint_name: &str) -> String {
        let prefixes = self.spec().other_prefixes.iter().chain([&self.spec().prefix]);
        let shortened = prefixes.filter_map(|prefix| checkpoint_name.strip_prefix(prefix));
        let name = shortened.min_by_key(|name| name.len()).unwrap_or(checkpoint_name);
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
