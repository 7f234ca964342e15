//! The memory behind parameters.
//!
//! Parameters that one GEMM reads together, such as Q, K and V, lie end to end in one store. Each `Vec` here that holds
//! flags, versions or ranges has one entry per parameter, in that order.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::fused::GradientTarget;
use super::{LastStep, ParameterSpec, SharedLossScale, StorageOptions, Value};
use crate::comm::Group;
use crate::device::Device;
use crate::error::Result;
use crate::kernels::{OutputMode, copy, elementwise};
use crate::sync::{lock, unique_id};
use crate::tensor::{DType, Shape, SliceMut, Tensor};
use crate::train::Spread;
use crate::train::placement::Copies;

/// The values and gradients of one parameter, or of several that are fused.
pub(super) struct Store {
    pub id: u64,
    pub device: Device,
    /// The shape of this rank's shards, concatenated along axis 0.
    pub shape: Shape,
    pub dtype: DType,
    pub gradient_dtype: DType,
    /// Where each parameter lies in the flattened store.
    pub element_ranges: Vec<Range<usize>>,
    /// The groups that all-reduce the gradient at the end of a step.
    pub reduction_groups: Vec<Group>,
    /// The ranks that sum the gradient of replicated key/value heads at the end of a step.
    pub copies: Option<Copies>,
    /// For each parameter, where those heads lie in the flattened store.
    pub copied_ranges: Vec<Vec<Range<usize>>>,
    /// The rows that this rank holds, in their order, of the unsharded parameters laid end to end.
    pub global_rows: Vec<Range<usize>>,
    /// Counts the linears that are tied to these values, each of which holds a clone.
    pub tie_counter: Arc<()>,
    state: Mutex<StoreState>,
}

/// All that changes in a [`Store`].
pub(super) struct StoreState {
    pub value: Value,
    pub versions: Vec<u64>,
    pub is_frozen: Vec<bool>,
    /// Whether the values are state that no gradient trains, so that they can never be unfrozen.
    pub is_buffer: bool,
    pub loss_scales: Vec<Weak<SharedLossScale>>,
    /// The sum over all steps since the last clearing.
    pub gradient: GradientBuffer,
    pub unfinished: Vec<UnfinishedGradient>,
    pub last_steps: Vec<LastStep>,
}

/// What a step that has not finished has added to the gradients.
pub(super) struct UnfinishedGradient {
    pub step_id: u64,
    /// This rank's partial sums in f32, if the ranks must add them up. They stay apart from the gradient, which may
    /// hold earlier steps, so that nothing is all-reduced twice. Otherwise the step writes straight into the gradient,
    /// and this has only flags.
    pub buffer: GradientBuffer,
    /// While this is present, the step adds to it in place of a 16-bit gradient. See `f32_sums.rs`.
    pub f32_sums: Option<GradientBuffer>,
}

/// Gradients in the store's shape. Clearing one only resets its flag, and touches no memory.
#[derive(Clone)]
pub(super) struct GradientBuffer {
    /// Allocated by the first write.
    pub tensor: Option<Tensor>,
    /// Where this is false, the tensor's elements mean nothing.
    pub is_written: Vec<bool>,
}

impl GradientBuffer {
    pub fn unallocated(parameter_count: usize) -> Self {
        Self { tensor: None, is_written: vec![false; parameter_count] }
    }

    /// The whole tensor, if it holds a gradient for parameter `index`.
    pub fn tensor_if_written(&self, index: usize) -> Option<&Tensor> {
        if self.is_written[index] { self.tensor.as_ref() } else { None }
    }

    /// Adds the selected parameters' elements of `gradient`, which has the store's shape.
    pub fn add(&mut self, store: &Store, is_selected: &[bool], gradient: &Tensor) -> Result<()> {
        self.write(store, store.gradient_dtype, is_selected, |target| {
            for (elements, &is_selected) in store.element_ranges.iter().zip(is_selected) {
                if is_selected {
                    let addend = gradient.view(elements.start, Shape::new(&[elements.len()])?);
                    let slice = SliceMut { tensor: target.buffer, elements: elements.clone() };
                    elementwise::accumulate(&store.device, slice, &addend, target.mode)?;
                }
            }
            Ok(())
        })
    }

    /// Lets `kernel` write the buffer, after which the selected parameters count as written.
    fn write(
        &mut self,
        store: &Store,
        dtype: DType,
        is_selected: &[bool],
        kernel: impl FnOnce(GradientTarget<'_>) -> Result<()>,
    ) -> Result<()> {
        let buffer = match &mut self.tensor {
            Some(tensor) => tensor,
            unallocated => unallocated.insert(Tensor::empty(&store.device, &store.shape, dtype)?),
        };

        // One kernel either accumulates everywhere or overwrites everywhere. To accumulate, the gaps must be zeros.
        let mode = if self.is_written.contains(&true) { OutputMode::Accumulate } else { OutputMode::Overwrite };
        if mode == OutputMode::Accumulate {
            for (elements, &is_written) in store.element_ranges.iter().zip(&self.is_written) {
                if !is_written {
                    copy::assign(&store.device, SliceMut { tensor: buffer, elements: elements.clone() }, None)?;
                }
            }
        }

        kernel(GradientTarget { buffer, mode })?;
        self.mark_written(is_selected);
        Ok(())
    }

    fn mark_written(&mut self, is_selected: &[bool]) {
        for (is_written, is_selected) in self.is_written.iter_mut().zip(is_selected) {
            *is_written |= is_selected;
        }
    }
}

impl Store {
    /// A store without gradients. Compressed and streamed values start frozen.
    ///
    /// `shapes` are those of this rank's shards of `specs`.
    pub fn new(options: StorageOptions, value: Value, specs: &[ParameterSpec], shapes: &[Shape]) -> Self {
        let mut element_ranges = Vec::with_capacity(specs.len());
        let mut copied_ranges = Vec::with_capacity(specs.len());
        let mut start = 0;
        for (spec, shape) in specs.iter().zip(shapes) {
            let copied = spec.placement.local_elements(shape).into_iter().filter(|elements| elements.is_copied);
            copied_ranges.push(copied.map(|copied| start + copied.range.start..start + copied.range.end).collect());
            element_ranges.push(start..start + shape.elements());
            start += shape.elements();
        }
        let summing = specs[0].placement.spreads().filter(|&(_, spread)| spread == Spread::Summed);

        let shape = *value.shape();
        let parameter_count = element_ranges.len();
        let is_frozen = matches!(value, Value::Compressed(_) | Value::Streamed(_));
        let state = StoreState {
            value,
            versions: vec![0; parameter_count],
            is_frozen: vec![is_frozen; parameter_count],
            is_buffer: false,
            loss_scales: (0..parameter_count).map(|_| Weak::new()).collect(),
            gradient: GradientBuffer::unallocated(parameter_count),
            unfinished: Vec::new(),
            last_steps: vec![LastStep::default(); parameter_count],
        };
        Self {
            id: unique_id(),
            device: options.device,
            shape,
            dtype: options.dtype,
            gradient_dtype: options.gradient_dtype,
            element_ranges,
            reduction_groups: summing.map(|(group, _)| group.clone()).collect(),
            copies: specs.iter().find_map(|spec| spec.placement.copies()),
            copied_ranges,
            global_rows: global_rows(specs),
            tie_counter: Arc::default(),
            state: Mutex::new(state),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, StoreState> {
        lock(&self.state)
    }

    /// Whether it holds more than one parameter.
    pub fn is_fused(&self) -> bool {
        self.element_ranges.len() > 1
    }

    /// Whether each rank computes only a partial sum of the gradient, or of some of its rows.
    pub fn needs_reduction(&self) -> bool {
        !self.reduction_groups.is_empty() || self.copies.is_some()
    }

    /// Overwrites the gradient of parameter `index`, and drops what unfinished steps have added to it.
    pub fn replace_gradient(&self, index: usize, gradient: &Tensor) -> Result<()> {
        let mut state = self.lock();
        let is_selected: Vec<_> = (0..self.element_ranges.len()).map(|other| other == index).collect();
        state.gradient.write(self, self.gradient_dtype, &is_selected, |target| {
            let slice = SliceMut { tensor: target.buffer, elements: self.element_ranges[index].clone() };
            elementwise::accumulate(&self.device, slice, gradient, OutputMode::Overwrite)
        })?;
        state.clear_gradient(index);
        state.gradient.is_written[index] = true;
        Ok(())
    }

    /// Lets `kernel` write a step's gradient for the parameters at `indices`. Frozen ones do not count as written, and
    /// `kernel` does not run if all are frozen.
    pub fn write_gradient(
        &self,
        step_id: u64,
        indices: Range<usize>,
        kernel: impl FnOnce(GradientTarget<'_>) -> Result<()>,
    ) -> Result<()> {
        let state = &mut *self.lock();
        let is_selected: Vec<_> = state
            .is_frozen
            .iter()
            .enumerate()
            .map(|(index, is_frozen)| indices.contains(&index) && !is_frozen)
            .collect();
        if !is_selected.contains(&true) {
            return Ok(());
        }

        let unfinished = state.unfinished_gradient(step_id);
        if self.needs_reduction() {
            return unfinished.buffer.write(self, DType::F32, &is_selected, kernel);
        }
        unfinished.buffer.mark_written(&is_selected);
        match &mut unfinished.f32_sums {
            Some(sums) => sums.write(self, DType::F32, &is_selected, kernel),
            None => state.gradient.write(self, self.gradient_dtype, &is_selected, kernel),
        }
    }
}

/// See [`Store::global_rows`].
fn global_rows(specs: &[ParameterSpec]) -> Vec<Range<usize>> {
    let mut global_rows = Vec::new();
    let mut start = 0;
    for ParameterSpec { global_shape, placement, .. } in specs {
        let rows = global_shape.first().copied().unwrap_or(1);
        let ranges = placement.local_ranges(0, rows).into_iter();
        global_rows.extend(ranges.map(|range| start + range.start..start + range.end));
        start += rows;
    }
    global_rows
}

impl StoreState {
    /// The record of what a step has added, which starts empty.
    pub fn unfinished_gradient(&mut self, step_id: u64) -> &mut UnfinishedGradient {
        let position = self.unfinished.iter().position(|unfinished| unfinished.step_id == step_id);
        let position = position.unwrap_or_else(|| {
            let buffer = GradientBuffer::unallocated(self.is_frozen.len());
            self.unfinished.push(UnfinishedGradient { step_id, buffer, f32_sums: None });
            self.unfinished.len() - 1
        });
        &mut self.unfinished[position]
    }

    /// What an unfinished step has added, if anything.
    pub fn unreduced_gradient(&self, step_id: u64) -> Option<&GradientBuffer> {
        self.unfinished.iter().find(|unfinished| unfinished.step_id == step_id).map(|unfinished| &unfinished.buffer)
    }

    /// Forgets the gradient of parameter `index`, including what unfinished steps have added.
    pub fn clear_gradient(&mut self, index: usize) {
        self.gradient.is_written[index] = false;
        self.last_steps[index].awaits_averaging = false;
        for unfinished in &mut self.unfinished {
            unfinished.buffer.is_written[index] = false;
        }
        self.unfinished.retain(|unfinished| unfinished.buffer.is_written.contains(&true));
    }
}
