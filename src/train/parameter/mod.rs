//! Trainable tensors. This folder alone knows where their values and gradients live.
//!
//! A module asks for a weight ([`Parameter::read`], [`FusedParameter::read`]) and hands back a gradient
//! ([`Parameter::add_gradient`], [`FusedParameter::write_gradient`]). Neither shows the storage behind it, so that
//! storage can change without any module changing.

mod borrowed;
mod capture;
mod copies;
mod f32_sums;
mod fused;
mod gradient;
mod gradient_buffer;
mod held_values;
mod loss_scale;
mod partial_sums;
mod reduction;
mod region;
mod sharding;
mod store;
mod streamed;
mod value;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Context, Placement, StageGroups};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::kernels::compress::WholeMatrix;
use crate::kernels::{compress, copy, quantize};
use crate::tensor::{CompressedTensor, Compression, DType, Shape, SliceMut, Tensor};
pub(super) use capture::{GradientMarks, InferenceGraphKey, SummedGradientBuffers, TrainingGraphKey};
pub(super) use fused::StorageOptions;
pub(crate) use fused::{FusedParameter, ParameterSpec, Residence, TieGuard, Weight};
use gradient::LastStep;
pub(crate) use loss_scale::SharedLossScale;
pub(super) use partial_sums::PartialSumsQueue;
pub(super) use reduction::ReducedGradients;
pub(crate) use sharding::{PREFETCHED_WEIGHTS, REDUCTIONS_IN_FLIGHT, average_shards, gather_updated_shards};
pub use sharding::{ShardLevel, Sharding};
use store::Store;
pub(crate) use value::InitialValue;
use value::Value;

/// A shared handle on a trainable tensor. Clones are equal, and see each other's changes.
///
/// Values and gradients are read as snapshots, which later changes leave alone.
#[derive(Clone)]
pub struct Parameter(Arc<ParameterInfo>);

/// What never changes about a parameter. All that does change is in its store.
struct ParameterInfo {
    id: u64,
    path: String,
    /// The shape of this rank's shard.
    shape: Shape,
    global_shape: Shape,
    placement: Placement,
    store: Arc<Store>,
    /// The position among the parameters that share the store.
    index: usize,
}

impl Parameter {
    /// The name, unique within the root [`super::Scope`].
    pub fn path(&self) -> &str {
        &self.info().path
    }

    /// The shape of this rank's shard.
    pub fn shape(&self) -> &Shape {
        &self.info().shape
    }

    /// The shape over all ranks.
    pub fn global_shape(&self) -> &Shape {
        &self.info().global_shape
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        self.store().dtype
    }

    /// Where the values are.
    pub fn device(&self) -> &Device {
        &self.store().device
    }

    /// Which shard each rank holds.
    pub fn placement(&self) -> &Placement {
        &self.info().placement
    }

    /// A count that rises whenever the values are written.
    pub fn version(&self) -> u64 {
        self.store().lock().versions[self.index()]
    }

    /// Whether it takes no gradient.
    pub fn is_frozen(&self) -> bool {
        self.store().lock().is_frozen[self.index()]
    }

    /// Freezing also clears the gradient. A frozen weight still passes gradients to its layer's input.
    ///
    /// A compressed weight stays frozen, and so does a router's selection bias.
    pub fn set_frozen(&self, frozen: bool) {
        let mut state = self.store().lock();
        state.is_frozen[self.index()] = frozen || state.is_buffer || state.value.compression().is_some();
        if frozen {
            state.clear_gradient(self.index());
        }
    }

    /// This rank's values. Compressed ones are decompressed for each call.
    ///
    /// [Sharded](ShardLevel::Parameters) ones are gathered, so all data-parallel ranks must call it.
    pub fn value(&self) -> Result<Tensor> {
        if self.sharding().level() == ShardLevel::Parameters && self.compression().is_none() {
            return self.gather_shards(&self.value_shard()?);
        }
        match self.store().whole_value()? {
            Value::Dense(fused) => Ok(self.store().whole.view_of_part(self.index(), &fused)),
            Value::Borrowed(values) => values.part(self.index(), self.path()),
            compressed => compressed.rows(self.rows())?.into_dense(self.dtype()),
        }
    }

    /// This rank's values, for a module's forward pass. The step learns that its `finish` must reach this parameter.
    pub fn read(&self, cx: &Context) -> Result<Tensor> {
        self.record_use(cx)?;
        self.value()
    }

    /// Writes this rank's values, rounded to the parameter's type. Compressed ones get new scales.
    pub fn set_value(&self, value: &Tensor) -> Result<()> {
        self.check_tensor("the value", value, self.shape())?;
        self.set_held_value(&self.held_rows(value)?)
    }

    /// What [`Self::set_held_value`] takes of `value`, which has [`Self::shape`] and may be on any device.
    pub(crate) fn held_rows(&self, value: &Tensor) -> Result<Tensor> {
        // Rows are compressed together, since they may share a center.
        if self.compression().is_some() {
            Ok(value.clone())
        } else {
            self.store().value_region().cut_part(self.index(), value)
        }
    }

    /// [`Self::set_value`], given only the [`Self::held_rows`].
    pub(crate) fn set_held_value(&self, rows: &Tensor) -> Result<()> {
        self.check_is_owned()?;
        let store = self.store();
        let rows = quantize::convert(self.device(), rows, self.dtype())?.into_owned()?;
        if let Some(compression) = self.compression() {
            let replaced = store.hold(self.with_compressed_rows(&rows, compression)?)?;
            store.lock().value = replaced;
        } else if store.is_fused() {
            let elements = store.value_region().parts[self.index()].elements.clone();
            let assign = |tensor: &mut Tensor| copy::assign(self.device(), SliceMut { tensor, elements }, Some(&rows));
            store.update_held_values(&mut store.lock(), assign)?;
        } else {
            store.lock().value = store.offload(Value::Dense(rows))?;
        }
        store.lock().versions[self.index()] += 1;
        Ok(())
    }

    /// The store's whole compressed values, with `value` in the place of this parameter's.
    fn with_compressed_rows(&self, value: &Tensor, compression: Compression) -> Result<Value> {
        let global_rows = &self.placement().local_ranges(0, self.global_shape()[0]);
        if !self.store().is_fused() {
            return self.compress_values(value, global_rows, compression, None);
        }
        // The rows of the other parameters keep their codes, so the new rows must use the same center.
        let old = self.store().whole_value()?;
        let center = old.compressed().and_then(|matrix| matrix.center.as_ref());
        let replaced = self.compress_values(value, global_rows, compression, center)?;
        let rows = self.rows();
        let before = old.rows(0..rows.start)?;
        let after = old.rows(rows.end..old.shape()[0])?;
        Value::concatenate(self.device(), vec![before, replaced, after], self.dtype())
    }

    /// Writes this rank's shard of the values of all ranks.
    pub fn load(&self, global: &Tensor) -> Result<()> {
        self.check_tensor("the value", global, self.global_shape())?;
        self.set_value(&self.placement().shard(global)?)
    }

    /// Joins the ranks' shards of something placed like this parameter, such as its value or gradient. All must call
    /// it.
    pub fn gather(&self, local: &Tensor) -> Result<Tensor> {
        self.check_tensor("the part", local, self.shape())?;
        self.placement().gather(local, self.global_shape())
    }

    /// How the values are held, if only as codes and scales.
    pub fn compression(&self) -> Option<Compression> {
        self.store().lock().value.compression()
    }

    /// This rank's codes and scales, if the values are held as those. If they are sharded, all ranks must call it.
    pub(crate) fn compressed_value(&self) -> Result<Option<CompressedTensor>> {
        if self.compression().is_none() {
            return Ok(None);
        }
        Ok(self.store().whole_value()?.rows(self.rows())?.compressed().cloned())
    }

    /// The memory that this rank's values take, with any scales.
    pub fn byte_len(&self) -> usize {
        let region = self.store().value_region();
        let part = &region.parts[self.index()];
        match self.store().lock().value.compressed_bytes() {
            // Fused parameters share their store by rows.
            Some(bytes) => bytes * part.rows.len() / region.shape[0].max(1),
            None => part.elements.len() * self.dtype().size(),
        }
    }

    /// Freezes a matrix, and keeps only its codes and scales. The other parts of a split weight go with it.
    ///
    /// Under a recipe, a linear then casts only its input and its gradient.
    pub fn compress(&self, compression: Compression) -> Result<()> {
        let shape = self.shape();
        ensure!(shape.len() == 2, Shape, self.path(), "the shape is {shape}; only a matrix can be compressed");

        let store = self.store();
        let dense = store.whole_value()?.into_dense(self.dtype())?;
        let compressed = store.hold(self.compress_values(&dense, &store.global_rows, compression, None)?)?;
        let mut state = store.lock();
        state.value = compressed;
        for index in 0..store.part_count() {
            state.is_frozen[index] = true;
            state.versions[index] += 1;
            state.clear_gradient(index);
        }
        state.gradient.tensor = None;
        Ok(())
    }

    /// Holds the values in the parameter's type again. It stays frozen until it is unfrozen.
    pub fn decompress(&self) -> Result<()> {
        let mut state = self.store().lock();
        if state.value.compression().is_some() {
            state.value = self.store().offload(Value::Dense(state.value.clone().into_dense(self.dtype())?))?;
        }
        Ok(())
    }

    /// Whether it is what PyTorch calls a buffer: state of the model that no gradient trains. It is always frozen.
    pub(crate) fn is_buffer(&self) -> bool {
        self.store().lock().is_buffer
    }

    pub(super) fn into_buffer(self) -> Self {
        self.store().lock().is_buffer = true;
        self.set_frozen(true);
        self
    }

    pub(crate) fn id(&self) -> u64 {
        self.info().id
    }

    /// Remembers the values and versions of this parameter and of those fused with it. It copies no tensor.
    pub(crate) fn snapshot(&self) -> ValueSnapshot {
        let state = self.store().lock();
        ValueSnapshot {
            store: Arc::clone(&self.info().store),
            value: state.value.clone(),
            versions: state.versions.clone(),
        }
    }

    /// Copies the values now if a snapshot shares them, so that [`Self::update_value`] cannot fail for lack of memory.
    pub(crate) fn unshare_value(&self) -> Result<()> {
        match &mut self.store().lock().value {
            Value::Offloaded(_) => Ok(()),
            value => value.dense_mut(self.path())?.make_unique(),
        }
    }

    /// Lets `update` change this rank's [shard](Self::shard_shape) of the values in place, and raises the version.
    pub(crate) fn update_value(&self, update: impl FnOnce(SliceMut<'_>) -> Result<()>) -> Result<()> {
        let store = self.store();
        let elements = store.value_region().elements_of_shard(&store.shard, self.index());
        let state = &mut *store.lock();
        state.versions[self.index()] += 1;
        update(SliceMut { tensor: store.held_values_mut(state)?, elements })
    }

    /// Moves offloaded values back to the host, after [`Self::update_value`] of all that are fused with them.
    pub(crate) fn offload_values(&self) -> Result<()> {
        self.store().offload_held_values(&mut self.store().lock())
    }

    pub(crate) fn is_fused_with(&self, other: &Self) -> bool {
        self.store().id == other.store().id
    }

    /// The ranks that hold the other stages of its pipeline.
    pub(crate) fn stage(&self) -> &StageGroups {
        &self.store().stage
    }

    fn check_device(&self, cx: &Context) -> Result<()> {
        ensure!(
            self.device() == cx.device(),
            Device,
            self.path(),
            "the parameter is on device {}, but the context is for {}",
            self.device(),
            cx.device()
        );
        Ok(())
    }

    /// Tells a training step that its `finish` must reach this parameter.
    fn record_use(&self, cx: &Context) -> Result<()> {
        self.check_device(cx)?;
        if let Some(step) = cx.training_step() {
            step.record_use(self);
        }
        Ok(())
    }

    /// Compresses `values`, which are the `global_rows` of an unsharded matrix.
    fn compress_values(
        &self,
        values: &Tensor,
        global_rows: &[Range<usize>],
        compression: Compression,
        center: Option<&Tensor>,
    ) -> Result<Value> {
        let whole = WholeMatrix::measure(compression, values, center)?;

        // Scales and stochastic rounding follow the global indices, so the copies of a row get the same codes.
        let column = self.placement().local_ranges(1, self.global_shape()[1])[0].start;
        let mut parts = Vec::with_capacity(global_rows.len());
        let mut local_row = 0;
        for rows in global_rows {
            let part = values.leading_rows(local_row..local_row + rows.len())?;
            local_row += rows.len();
            let origin = compress::Position { row: rows.start, column };
            parts.push(compress::compress(self.path(), &part, compression, origin, &whole)?);
        }
        compress::concatenate(&parts).map(Value::from)
    }

    fn info(&self) -> &ParameterInfo {
        &self.0
    }

    fn store(&self) -> &Store {
        &self.info().store
    }

    fn index(&self) -> usize {
        self.info().index
    }

    /// This parameter's rows in its store.
    fn rows(&self) -> Range<usize> {
        self.store().whole.parts[self.index()].rows.clone()
    }

    /// Fails unless `tensor` holds floats of any type in `shape`, on the parameter's device.
    fn check_tensor(&self, name: &str, tensor: &Tensor, shape: &Shape) -> Result<()> {
        tensor.check_float(self.path(), name, self.device())?;
        tensor.check(self.path(), name, self.device(), shape, tensor.dtype())
    }
}

/// The values of a store at one moment, with which a failed load is rolled back.
pub(crate) struct ValueSnapshot {
    store: Arc<Store>,
    value: Value,
    versions: Vec<u64>,
}

impl ValueSnapshot {
    pub fn restore(self) {
        let mut state = self.store.lock();
        state.value = self.value;
        state.versions = self.versions;
    }
}

impl PartialEq for Parameter {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Parameter {}

impl std::hash::Hash for Parameter {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Parameter({}, {}, {})", self.path(), self.shape(), self.dtype())
    }
}
