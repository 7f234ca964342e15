//! Parameters that one kernel reads as one tensor, such as the Q, K and V weights of one GEMM.

use std::sync::Arc;

use super::partial_sums::PartialSums;
use super::sharding::{Request, ShardLevel, Sharding};
use super::store::Store;
use super::{InitialValue, Parameter, ParameterInfo, Value};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::fp8::{Quantizer, RecipeQuantizer};
use crate::kernels::OutputMode;
use crate::sync::unique_id;
use crate::tensor::{DType, Operand, Shape, Tensor, Usage};
use crate::train::{Context, Placement, StageGroups};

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
    pub sharding: Sharding,
    pub stage: StageGroups,
}

/// A parameter's values as a pass reads them.
pub(crate) struct Weight {
    /// It is dense, or compressed with no dense form, unless an FP8 cast was asked for.
    pub operand: Operand,
    pub residence: Residence,
}

/// Where a weight is between its uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residence {
    /// Whole and on the device. The version rises whenever any part is written.
    Resident { version: u64 },
    /// In another library's memory, which writes it unseen.
    Borrowed,
    /// Sharded or offloaded, so that whatever keeps the whole weight or its cast undoes that.
    Gathered { version: u64 },
}

impl Residence {
    /// The key of the weight-cast cache, if the cast may be cached.
    pub fn cache_key(self) -> Option<u64> {
        match self {
            Self::Resident { version } => Some(version),
            Self::Borrowed | Self::Gathered { .. } => None,
        }
    }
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
        let store = Arc::new(Store::new(options, value, &specs, &shapes)?);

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
        &self.store().whole.shape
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

    /// Fails unless they are on the device of `cx`.
    pub fn check_device(&self, cx: &Context) -> Result<()> {
        self.parts[0].check_device(cx)
    }

    /// The whole values, in the form in which they are held. The step learns that its `finish` must reach every part.
    pub fn read(&self, cx: &Context) -> Result<Weight> {
        let step_id = self.record_read(cx)?;
        let store = self.store();
        if store.sharding.gathers_weights() {
            let operand = Request::new(store, None).gather(store, step_id)?.operand;
            return Ok(Weight { operand, residence: Residence::Gathered { version: store.version() } });
        }

        // The values and their version are taken under one lock, so that they belong together.
        let state = store.lock();
        if let Value::Borrowed(values) = &state.value {
            return Ok(Weight { operand: values.joined(&store.path)?.into(), residence: Residence::Borrowed });
        }
        let residence = Residence::Resident { version: state.versions.iter().sum() };
        let value = state.value.clone();
        drop(state);
        Ok(Weight { operand: value.into_operand(store.dtype)?, residence })
    }

    /// Like [`Self::read`], with the cast of `quantizer`, of which at least the copies in `usage` are needed. A
    /// compressed weight has no dense form to cast, and the GEMM reads its codes as they are.
    pub fn read_cast(&self, cx: &Context, quantizer: Option<RecipeQuantizer>, usage: Usage) -> Result<Weight> {
        let store = self.store();
        let Some(quantizer) = quantizer.filter(|_| self.parts[0].compression().is_none()) else { return self.read(cx) };
        if let Some(cast) = quantizer.for_shards(&store.sharding.group_at(ShardLevel::Parameters), store.rows(), usage)
        {
            let gathered = Request::new(store, Some(cast)).gather(store, self.record_read(cx)?)?;
            quantizer.record(gathered.amax.as_ref());
            return Ok(Weight {
                operand: gathered.operand,
                residence: Residence::Gathered { version: store.version() },
            });
        }

        let weight = self.read(cx)?;
        let Some(dense) = weight.operand.dense() else { return Ok(weight) };
        Ok(Weight { operand: Quantizer::new(Some(quantizer)).weight(dense, weight.residence.cache_key())?, ..weight })
    }

    /// Like [`Self::read`], for a kernel that takes only dense values.
    pub fn read_dense(&self, cx: &Context) -> Result<Tensor> {
        let operand = self.read(cx)?.operand;
        match operand.compressed {
            Some(matrix) => Value::Compressed(matrix).into_dense(operand.dtype),
            None => operand.into_dense(),
        }
    }

    /// Replaces the values of all parts by `change` of them, in the parameters' type. They end up dense.
    pub fn replace_values(&self, change: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        self.parts[0].check_is_owned()?;
        let store = self.store();
        let changed = store.hold(Value::Dense(change(&store.whole_value()?.into_dense(store.dtype)?)?))?;
        let mut state = store.lock();
        state.value = changed;
        for version in &mut state.versions {
            *version += 1;
        }
        Ok(())
    }

    /// Lets `kernel` write the gradient of a backward pass in place. It does not run if every part is frozen.
    pub fn write_gradient(&self, cx: &Context, kernel: impl FnOnce(GradientTarget<'_>) -> Result<()>) -> Result<()> {
        self.store().write_gradient(self.record_gradient(cx)?, 0..self.parts.len(), kernel)
    }

    /// [`Self::write_gradient`] for a wgrad GEMM, which a zero-bubble pipeline puts off.
    pub fn write_gradient_or_defer(
        &self,
        cx: &Context,
        kernel: impl FnOnce(GradientTarget<'_>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let Some(deferred) = cx.deferred_wgrads() else { return self.write_gradient(cx, kernel) };
        let step_id = self.record_gradient(cx)?;
        let store = Arc::clone(self.store());
        deferred.push(move || store.write_gradient(step_id, 0..store.part_count(), kernel));
        Ok(())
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

    /// Tells the step that the parts are read, and returns its id. Inference has none.
    fn record_read(&self, cx: &Context) -> Result<Option<u64>> {
        for part in &self.parts {
            part.record_use(cx)?;
        }
        if !cx.saves() {
            return Ok(None);
        }
        let step_id = cx.step(&self.store().path)?.id();
        self.store().note_read(step_id)?;
        Ok(Some(step_id))
    }

    fn store(&self) -> &Arc<Store> {
        &self.parts[0].info().store
    }
}
