//! Naming and initialising parameters.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::parameter::StorageOptions;
use super::{FusedParameter, Parameter, ParameterSpec, Placement, Value};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::kernels::random::{self, Key, Part};
use crate::sync::lock;
use crate::tensor::{DType, Shape, Tensor};

/// A parameter's first values.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Normal, with mean zero and this standard deviation.
    Normal(f32),
    /// This value everywhere.
    Constant(f32),
}

/// Transformer Engine's default for weights.
impl Default for Init {
    fn default() -> Self {
        Self::Normal(0.023)
    }
}

/// Gives each parameter its path. The seed and that path decide its first values, whatever the number of ranks.
///
/// A path that is already taken gets the suffix `#2`, `#3` and so on. The seed and path also key dropout.
#[derive(Clone)]
#[must_use]
pub struct Scope {
    device: Device,
    seed: u64,
    prefix: String,
    dtype: DType,
    f32_gradients: bool,
    paths: Arc<Mutex<Paths>>,
    source: Option<Arc<dyn Source>>,
}

/// Gives parameters their first values in place of an [`Init`], so that a loaded model never exists in another form.
pub(crate) trait Source: Send + Sync {
    /// This rank's part, on the scope's device and in its dtype.
    fn read(&self, path: &str, global: &Shape, placement: &Placement) -> Result<Value>;
}

#[derive(Default)]
struct Paths {
    uses: HashMap<String, usize>,
    in_order: Vec<String>,
}

impl Scope {
    /// A root scope for float32 parameters.
    pub fn new(device: &Device, seed: u64) -> Self {
        Self {
            device: device.clone(),
            seed,
            prefix: String::new(),
            dtype: DType::F32,
            f32_gradients: false,
            paths: Arc::default(),
            source: None,
        }
    }

    /// The scope whose paths start with `name` and a dot.
    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        self.prefixed(format_args!("{name}."))
    }

    /// The scope whose paths start with `prefix` as it is, such as `fc1_`.
    pub fn prefixed(&self, prefix: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{prefix}", self.prefix), ..self.clone() }
    }

    /// The type of the parameters, and so of the modules' activations.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// Whether 16-bit parameters accumulate their gradients in float32. Default: no.
    pub fn with_f32_gradients(&self, f32_gradients: bool) -> Self {
        Self { f32_gradients, ..self.clone() }
    }

    pub(crate) fn with_source(&self, source: Arc<dyn Source>) -> Self {
        Self { source: Some(source), ..self.clone() }
    }

    /// Where the parameters go.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of the parameters.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// This rank's part of a new parameter with the global `shape`.
    pub fn parameter(&self, name: &str, shape: &[usize], init: Init, placement: Placement) -> Result<Parameter> {
        let spec = ParameterSpec { name: name.to_owned(), global_shape: Shape::new(shape)?, placement };
        Ok(self.fused_parameter(vec![spec], init)?.parts()[0].clone())
    }

    /// New parameters that are concatenated along axis 0, so that one kernel reads them all.
    pub(crate) fn fused_parameter(&self, mut specs: Vec<ParameterSpec>, init: Init) -> Result<FusedParameter> {
        self.building(|| {
            for spec in &mut specs {
                spec.name = self.claim(&spec.name);
            }
            let values = specs
                .iter()
                .map(|spec| self.initial(&spec.name, &spec.global_shape, &spec.placement, init))
                .collect::<Result<_>>()?;
            let options = StorageOptions {
                device: self.device.clone(),
                dtype: self.dtype,
                gradient_dtype: if self.f32_gradients { DType::F32 } else { self.dtype },
            };
            FusedParameter::new(options, specs, values)
        })
    }

    /// Runs a builder, and frees the paths that it took if it fails.
    pub(crate) fn building<T>(&self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let taken = lock(&self.paths).in_order.len();
        build().inspect_err(|_| {
            let Paths { uses, in_order } = &mut *lock(&self.paths);
            for path in in_order.drain(taken.min(in_order.len())..) {
                uses.entry(path).and_modify(|uses| *uses -= 1);
            }
        })
    }

    /// A unique path for `name`.
    pub(crate) fn claim(&self, name: &str) -> String {
        let path = format!("{}{name}", self.prefix);
        let mut paths = lock(&self.paths);
        paths.in_order.push(path.clone());
        match *paths.uses.entry(path.clone()).and_modify(|uses| *uses += 1).or_insert(1) {
            1 => path,
            uses => format!("{path}#{uses}"),
        }
    }

    /// The random key of a new module called `name`.
    pub(crate) fn key(&self, name: &str) -> Key {
        Key(self.seed).with_text(&self.claim(name))
    }

    /// The prefix, without its last separator.
    pub(crate) fn path(&self) -> &str {
        self.prefix.trim_end_matches(['.', '_'])
    }

    /// What errors call a module of this `kind` in this scope.
    pub(crate) fn label(&self, kind: &str) -> String {
        format!("{kind} {}", self.path()).trim_end().to_owned()
    }

    fn initial(&self, path: &str, global: &Shape, placement: &Placement, init: Init) -> Result<Value> {
        ensure!(self.dtype.is_float(), DType, path, "the dtype is {}; use float32, bfloat16 or float16", self.dtype);
        placement.check(path, global)?;
        if let Some(source) = &self.source {
            return source.read(path, global, placement);
        }
        let shape = placement.local_shape(global)?;
        let tensor = match init {
            Init::Constant(value) => Tensor::full(&self.device, &shape, self.dtype, value),
            Init::Normal(deviation) => {
                ensure!(
                    deviation.is_finite() && deviation >= 0.0,
                    Config,
                    path,
                    "the standard deviation is {deviation}; use zero or more"
                );
                let ranges = global.iter().enumerate().map(|(axis, &length)| (length, placement.ranges(axis, length)));
                random::normal(
                    &self.device,
                    Key(self.seed).with_text(path),
                    deviation,
                    &Part(ranges.collect()),
                    &shape,
                    self.dtype,
                )
            }
        };
        tensor.map(Value::Dense)
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope")
            .field("device", &self.device)
            .field("seed", &self.seed)
            .field("prefix", &self.prefix)
            .field("dtype", &self.dtype)
            .finish_non_exhaustive()
    }
}
