//! Parameters that one kernel reads as one tensor, such as the Q, K and V weights of one GEMM.

use std::sync::Arc;

use super::partial_sums::PartialSums;
use super::store::Store;
use super::{InitialValue, Parameter, ParameterInfo, Value};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::kernels::OutputMode;
use crate::sync::unique_id;
use crate::tensor::{DType, Operand, Shape, Tensor};
use crate::train::{Context, Placement};

/// One or more parameters, concatenated along axis 0. Users see the parts, and kernels see the whole.
#[derive(Clone, Debug)]
pub(crate) struct FusedParameter {
    /// All the parameters of one store, in its order. There is at least one.
    parts: Vec<Parameter>,
}

/// Describes a parameter that is to be created.
pub(crate) struct ParameterSpec {
    pub name: String,
    pub global_shape: Shape,
    pub placement: Placement,
}

/// Where and in which types new parameters are kept.
pub(in crate::train) struct StorageOptions {
    pub device: Device,
    pub dtype: DType,
    pub gradient_dtype: DType,
}

/// A parameter's values as a forward pass reads them.
pub(crate) struct Weight {
    /// Either dense, or compressed with no dense form. It is never an FP8 cast of a dense weight.
    pub operand: Operand,
    /// Rises whenever any part is written. The weight-cast cache is keyed by it. Borrowed values have none, since
    /// their owner writes them unseen.
    pub version: Option<u64>,
}

impl Weight {
    pub fn is_borrowed(&self) -> bool {
        self.version.is_none()
    }
}

/// A store's values, and the [version](Weight::version) that they have.
struct VersionedValue {
    value: Value,
    version: Option<u64>,
}

/// Where a kernel such as the wgrad GEMM puts its result.
pub(crate) struct GradientTarget<'a> {
    /// It has the shape of the fused parameter, and either its dtype or f32.
    pub buffer: &'a mut Tensor,
    /// Under `Overwrite` the buffer is uninitialised, and the kernel must write all of it.
    pub mode: OutputMode,
}

/// Marks a weight as tied to a second module, for as long as it or a clone lives.
#[derive(Clone, Debug)]
pub(crate) struct TieGuard {
    _counter: Arc<()>,
}

impl FusedParameter {
    /// Creates one parameter for each of `specs`, whose names are full paths. `values` are this rank's shards of them.
    pub(in crate::train) fn new(
        options: StorageOptions,
        specs: Vec<ParameterSpec>,
        values: Vec<InitialValue>,
    ) -> Result<Self> {
        let values: Vec<Value> = values.into_iter().map(|InitialValue(value)| value).collect();
        let shapes: Vec<Shape> = values.iter().map(|value| *value.shape()).collect();
        let value = Value::concatenate(&options.device, values, options.dtype)?;
        let store = Arc::new(Store::new(options, value, &specs, &shapes));

        let parts = specs.into_iter().enumerate().map(|(index, spec)| {
            let info = ParameterInfo {
                id: unique_id(),
                path: spec.name,
                shape: shapes[index],
                global_shape: spec.global_shape,
                placement: spec.placement,
                store: Arc::clone(&store),
                index,
            };
            Parameter(Arc::new(info))
        });
        Ok(Self { parts: parts.collect() })
    }

    /// One with a single part. It fails if `parameter` is already fused with others.
    pub fn single(parameter: Parameter) -> Result<Self> {
        ensure!(!parameter.store().is_fused(), Config, parameter.path(), "a part of a split weight cannot be tied");
        Ok(Self { parts: vec![parameter] })
    }

    pub fn parts(&self) -> &[Parameter] {
        &self.parts
    }

    /// The shape of this rank's shards, concatenated.
    pub fn shape(&self) -> &Shape {
        &self.store().shape
    }

    /// Marks the values as having a second user.
    pub fn tie(&self) -> TieGuard {
        TieGuard { _counter: Arc::clone(&self.store().tie_counter) }
    }

    pub fn is_tied(&self) -> bool {
        Arc::strong_count(&self.store().tie_counter) > 1
    }

    /// Whether every part is frozen.
    pub fn is_frozen(&self) -> bool {
        !self.store().lock().is_frozen.contains(&false)
    }

    /// The values as they are held, for a forward pass. The step learns that its `finish` must reach every part.
    pub fn read(&self, cx: &Context) -> Result<Weight> {
        let VersionedValue { value, version } = self.read_value(cx)?;
        Ok(Weight { operand: value.into_operand(self.store().dtype)?, version })
    }

    /// Like [`Self::read`], for a kernel that takes only dense values.
    pub fn read_dense(&self, cx: &Context) -> Result<Tensor> {
        self.read_value(cx)?.value.into_dense(self.store().dtype)
    }

    /// Replaces the values of all parts by `change` of them, in the parameters' type. They end up dense.
    pub fn replace_values(&self, change: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        self.parts[0].check_is_owned()?;
        let mut state = self.store().lock();
        let old = state.value.clone().into_dense(self.store().dtype)?;
        state.value = Value::Dense(change(&old)?);
        for version in &mut state.versions {
            *version += 1;
        }
        Ok(())
    }

    /// Lets `kernel` write the gradient of a backward pass in place. It does not run if every part is frozen.
    pub fn write_gradient(&self, cx: &Context, kernel: impl FnOnce(GradientTarget<'_>) -> Result<()>) -> Result<()> {
        self.store().write_gradient(self.record_gradient(cx)?, 0..self.parts.len(), kernel)
    }

    /// Adds a gradient, or rows that add up to one, to the parts that are not frozen.
    pub fn add_partial_sums(&self, cx: &Context, rows: Tensor) -> Result<()> {
        let store = Arc::clone(&self.parts[0].0.store);
        let sums = PartialSums { store, step_id: self.record_gradient(cx)?, indices: 0..self.parts.len(), rows };
        sums.add(cx.partial_sums_queue())
    }

    /// Tells the step that the parts get a gradient, and returns its id.
    fn record_gradient(&self, cx: &Context) -> Result<u64> {
        let step = cx.step(self.parts[0].path())?;
        for part in &self.parts {
            if !part.is_frozen() {
                step.record_use(part);
            }
        }
        Ok(step.id())
    }

    /// The values and their version, under one lock so that they belong together.
    fn read_value(&self, cx: &Context) -> Result<VersionedValue> {
        for part in &self.parts {
            part.record_use(cx)?;
        }
        let state = self.store().lock();
        Ok(match &state.value {
            Value::Borrowed(values) => {
                VersionedValue { value: Value::Dense(values.joined(self.parts[0].path())?), version: None }
            }
            owned => VersionedValue { value: owned.clone(), version: Some(state.versions.iter().sum()) },
        })
    }

    fn store(&self) -> &Store {
        self.parts[0].store()
    }
}
