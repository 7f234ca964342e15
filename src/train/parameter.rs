//! Handles on trainable tensors.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::store::Store;
use super::{Context, Placement, Value};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::kernels::{compress, copy, elementwise, quantize};
use crate::tensor::{Compression, DType, Shape, Tensor, Window};

/// A shared handle on a trainable tensor. Clones are equal, and see each other's changes.
///
/// Values and gradients are read as snapshots, which later changes leave alone.
#[derive(Clone)]
pub struct Parameter(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub id: u64,
    pub path: String,
    pub shape: Shape,
    pub global_shape: Shape,
    pub placement: Placement,
    pub store: Arc<Store>,
    pub part: usize,
}

impl Parameter {
    /// The name, unique within the root [`super::Scope`].
    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// The shape of this rank's part.
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// The shape over all ranks.
    pub fn global_shape(&self) -> &Shape {
        &self.0.global_shape
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        self.0.store.dtype
    }

    /// Where the values are.
    pub fn device(&self) -> &Device {
        &self.0.store.device
    }

    /// Which part each rank holds.
    pub fn placement(&self) -> &Placement {
        &self.0.placement
    }

    /// A count that rises whenever the values are written.
    pub fn version(&self) -> u64 {
        self.0.store.state().versions[self.0.part]
    }

    /// Whether it takes no gradient.
    pub fn is_frozen(&self) -> bool {
        self.0.store.state().frozen[self.0.part]
    }

    /// Freezing also clears the gradient. A frozen weight still passes gradients to its layer's input.
    ///
    /// A compressed weight stays frozen.
    pub fn set_frozen(&self, frozen: bool) {
        let mut state = self.0.store.state();
        state.frozen[self.0.part] = frozen || state.value.compressed().is_some();
        if frozen {
            state.clear_gradient(self.0.part);
        }
    }

    /// This rank's values. Compressed ones are widened for each call.
    pub fn value(&self) -> Result<Tensor> {
        let value = self.0.store.state().value.clone();
        match value {
            Value::Dense(all) => Ok(self.part_of(&all)),
            compressed => compressed.rows(self.rows())?.into_dense(self.dtype()),
        }
    }

    /// How the values are held, if only as codes and scales.
    pub fn compression(&self) -> Option<Compression> {
        self.0.store.state().value.compressed().map(|matrix| matrix.compression())
    }

    /// Freezes a matrix, and keeps only its codes and scales. The other parts of a split weight go with it.
    ///
    /// Under a recipe, a linear then casts only its input and its gradient.
    pub fn compress(&self, compression: Compression) -> Result<()> {
        ensure!(
            self.shape().len() == 2,
            Shape,
            self.path(),
            "the shape is {}; only a matrix can be compressed",
            self.shape()
        );
        let mut state = self.0.store.state();
        state.value = self.compressed(&state.value.clone().into_dense(self.dtype())?, compression, None)?;
        for part in 0..self.0.store.parts.len() {
            (state.frozen[part], state.versions[part]) = (true, state.versions[part] + 1);
            state.clear_gradient(part);
        }
        state.gradient.tensor = None;
        Ok(())
    }

    /// Holds the values in the parameter's type again. It stays frozen until it is thawed.
    pub fn decompress(&self) -> Result<()> {
        let mut state = self.0.store.state();
        state.value = Value::Dense(state.value.clone().into_dense(self.dtype())?);
        Ok(())
    }

    fn compressed(&self, values: &Tensor, compression: Compression, center: Option<&Tensor>) -> Result<Value> {
        let corner = [0, 1].map(|axis| self.placement().ranges(axis, self.global_shape()[axis])[0].start);
        compress::compress(self.path(), values, compression, corner, center).map(Value::from)
    }

    /// This part's rows of its store, which is a matrix.
    fn rows(&self) -> Range<usize> {
        let first = self.elements().start / self.shape()[1].max(1);
        first..first + self.shape()[0]
    }

    /// This rank's gradient, summed since it was last cleared. A [`super::Spread::Summed`] one grows only as steps end.
    pub fn gradient(&self) -> Result<Option<Tensor>> {
        let gradient = &self.0.store.state().gradient;
        Ok(gradient.tensor.as_ref().filter(|_| gradient.live[self.0.part]).map(|all| self.part_of(all)))
    }

    /// Writes this rank's values, rounded to the parameter's type. Compressed ones get new scales.
    pub fn set_value(&self, value: &Tensor) -> Result<()> {
        self.check("the value", value, self.shape())?;
        let value = quantize::convert(self.device(), value, self.dtype())?.into_owned()?;
        let mut state = self.0.store.state();
        if let Some(old) = state.value.compressed() {
            let shared = old.center.as_ref().filter(|_| self.0.store.parts.len() > 1);
            let rows = self.rows();
            let all = &state.value;
            let new = self.compressed(&value, old.compression(), shared)?;
            let before = all.rows(0..rows.start)?;
            let after = all.rows(rows.end..all.shape()[0])?;
            let parts = if self.0.store.parts.len() == 1 { vec![new] } else { vec![before, new, after] };
            state.value = Value::stack(self.device(), parts, self.dtype())?;
        } else if self.0.store.parts.len() == 1 {
            state.value = Value::Dense(value);
        } else {
            let window = Window { tensor: state.value.dense_mut(self.path())?, elements: self.elements() };
            copy::assign(self.device(), window, Some(&value))?;
        }
        state.versions[self.0.part] += 1;
        Ok(())
    }

    /// Writes this rank's part of the values of all ranks.
    pub fn load(&self, global: &Tensor) -> Result<()> {
        self.check("the value", global, self.global_shape())?;
        self.set_value(&self.placement().shard(global)?)
    }

    /// Joins the ranks' parts of something placed like this parameter, such as its value or gradient. All must call it.
    pub fn gather(&self, local: &Tensor) -> Result<Tensor> {
        self.check("the part", local, self.shape())?;
        self.placement().gather(local, self.global_shape())
    }

    /// Replaces this rank's gradient. It is an error if the parameter is frozen.
    pub fn set_gradient(&self, gradient: &Tensor) -> Result<()> {
        self.check("the gradient", gradient, self.shape())?;
        ensure!(!self.is_frozen(), State, self.path(), "a frozen parameter takes no gradient");
        self.0.store.replace_gradient(self.0.part, gradient)
    }

    /// Forgets the gradient.
    pub fn clear_gradient(&self) {
        self.0.store.state().clear_gradient(self.0.part);
    }

    /// This rank's values, for a module's forward pass. The step learns that its `finish` must reach this parameter.
    pub fn read(&self, cx: &Context) -> Result<Tensor> {
        self.note_use(cx)?;
        self.value()
    }

    /// Adds to the gradient, in a module's backward pass. A frozen parameter takes nothing.
    pub fn add_gradient(&self, cx: &Context, gradient: &Tensor) -> Result<()> {
        cx.attempt(self.path(), || {
            self.check("the gradient", gradient, self.shape())?;
            self.add_partial_sums(cx, gradient)
        })
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    /// What brings back the present values and versions of this parameter and of those that share its store.
    pub(crate) fn snapshot(&self) -> impl FnOnce() + use<> {
        let store = Arc::clone(&self.0.store);
        let state = self.0.store.state();
        let old = (state.value.clone(), state.versions.clone());
        move || {
            let state = &mut *store.state();
            (state.value, state.versions) = old;
        }
    }

    /// Adds what a kernel has summed, wholly or in part, to the gradient.
    pub(crate) fn add_partial_sums(&self, cx: &Context, sums: &Tensor) -> Result<()> {
        let step = cx.step(self.path())?;
        if !self.is_frozen() {
            step.note_use(self);
        }
        self.0.store.accumulate(step.id(), self.0.part..self.0.part + 1, |tensor, keeps| {
            elementwise::accumulate(self.device(), Window { tensor, elements: self.elements() }, sums, keeps)
        })
    }

    /// Removes the gradient and returns it, with `cx`'s step's partial sums added up over the ranks now.
    #[cfg(feature = "candle-0_11")]
    pub(crate) fn take_gradient(&self, cx: &Context) -> Result<Option<Tensor>> {
        let store = &self.0.store;
        let step = cx.step(self.path())?.id();
        let own = {
            let mut state = store.state();
            let partial = state.unfinished.iter().find(|entry| entry.0 == step).map(|entry| &entry.1);
            let sums = if store.summed_over.is_empty() { Some(&state.gradient) } else { partial };
            let own = sums.filter(|sums| sums.live[self.0.part]).and_then(|sums| sums.tensor.as_ref());
            let own = own.map(|all| self.part_of(all));
            state.clear_gradient(self.0.part);
            own
        };
        let sum = |sums: Tensor, group| cx.group(group).all_reduce(&sums, crate::comm::Reduction::Sum)?.wait();
        own.map(|own| store.summed_over.iter().try_fold(own, sum)).transpose()
    }

    /// Fails if the gradient holds anything from a step that has not finished.
    pub(crate) fn check_settled(&self, operation: &str) -> Result<()> {
        let settled = !self.0.store.state().unfinished.iter().any(|(_, sums)| sums.live[self.0.part]);
        ensure!(
            settled,
            State,
            operation,
            "the gradient of {} is from a step that failed or has not finished; finish it or clear the gradients",
            self.path()
        );
        Ok(())
    }

    /// Takes sole ownership of the memory, so that a following change of the values or the gradient cannot fail.
    pub(crate) fn prepare(&self, values: bool) -> Result<()> {
        let mut state = self.0.store.state();
        if values {
            state.value.dense_mut(self.path())?.make_unique()
        } else {
            state.gradient.tensor.as_mut().map_or(Ok(()), Tensor::make_unique)
        }
    }

    pub(crate) fn change_value(&self, change: impl FnOnce(Window<'_>) -> Result<()>) -> Result<()> {
        let mut state = self.0.store.state();
        state.versions[self.0.part] += 1;
        change(Window { tensor: state.value.dense_mut(self.path())?, elements: self.elements() })
    }

    pub(crate) fn change_gradient(&self, change: impl FnOnce(Window<'_>) -> Result<()>) -> Result<()> {
        let gradient = &mut self.0.store.state().gradient;
        let live = gradient.tensor.as_mut().filter(|_| gradient.live[self.0.part]);
        live.map_or(Ok(()), |tensor| change(Window { tensor, elements: self.elements() }))
    }

    pub(super) fn note_use(&self, cx: &Context) -> Result<()> {
        let own = self.device();
        let other = cx.device();
        ensure!(own == other, Device, self.path(), "the parameter is on device {own}, but the context is for {other}");
        cx.training_step().inspect(|step| step.note_use(self));
        Ok(())
    }

    fn elements(&self) -> Range<usize> {
        self.0.store.parts[self.0.part].clone()
    }

    fn part_of(&self, all: &Tensor) -> Tensor {
        all.view(self.elements().start, self.0.shape)
    }

    fn check(&self, name: &str, tensor: &Tensor, shape: &Shape) -> Result<()> {
        tensor.check_float(self.path(), name, self.device())?;
        tensor.check(self.path(), name, self.device(), shape, tensor.dtype())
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
