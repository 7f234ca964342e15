//! The memory behind parameters. Those that one GEMM reads together, such as Q, K and V, are parts of one store.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use super::Value;
use crate::comm::Group;
use crate::device::Device;
use crate::error::Result;
use crate::kernels::{copy, elementwise};
use crate::sync::{lock, unique_id};
use crate::tensor::{DType, Shape, Tensor, Window};

pub(super) struct Store {
    pub id: u64,
    pub device: Device,
    pub shape: Shape,
    pub dtype: DType,
    pub gradient_dtype: DType,
    /// Each part's elements.
    pub parts: Vec<Range<usize>>,
    /// The groups that sum the gradient at the end of a step.
    pub summed_over: Vec<Group>,
    /// Each linear that is tied to these values holds a clone.
    pub ties: Arc<()>,
    state: Mutex<State>,
}

pub(super) struct State {
    pub value: Value,
    pub versions: Vec<u64>,
    pub frozen: Vec<bool>,
    pub gradient: Sums,
    /// The steps that have added gradients and not finished, each with its partial sums if ranks must add them up.
    pub unfinished: Vec<(u64, Sums)>,
}

/// A buffer of gradients, in which only the live parts mean anything. Clearing one therefore touches no memory.
#[derive(Clone)]
pub(super) struct Sums {
    pub tensor: Option<Tensor>,
    pub live: Vec<bool>,
}

impl Sums {
    fn none(parts: usize) -> Self {
        Self { tensor: None, live: vec![false; parts] }
    }

    /// Lets `write` fill the buffer, or add to it if its second argument is true. The `added` parts are then live.
    fn add(
        &mut self,
        store: &Store,
        dtype: DType,
        added: &[bool],
        write: impl FnOnce(&mut Tensor, bool) -> Result<()>,
    ) -> Result<()> {
        let tensor = match &mut self.tensor {
            Some(tensor) => tensor,
            none => none.insert(Tensor::empty(&store.device, &store.shape, dtype)?),
        };
        let accumulate = self.live.contains(&true);
        for (elements, _) in store.parts.iter().zip(&self.live).filter(|(_, live)| accumulate && !**live) {
            copy::assign(&store.device, Window { tensor, elements: elements.clone() }, None)?;
        }
        write(tensor, accumulate)?;
        self.live.iter_mut().zip(added).for_each(|(live, added)| *live |= added);
        Ok(())
    }

    /// Adds the `added` parts of `gradient`, which has the store's shape.
    pub fn add_parts(&mut self, store: &Store, dtype: DType, added: &[bool], gradient: &Tensor) -> Result<()> {
        self.add(store, dtype, added, |tensor, accumulate| {
            store.parts.iter().zip(added).filter(|(_, added)| **added).try_for_each(|(elements, _)| {
                let part = gradient.view(elements.start, Shape::new(&[elements.len()])?);
                elementwise::accumulate(&store.device, Window { tensor, elements: elements.clone() }, &part, accumulate)
            })
        })
    }
}

impl Store {
    pub fn new(
        device: Device,
        value: Value,
        parts: Vec<Range<usize>>,
        [dtype, gradient_dtype]: [DType; 2],
        summed_over: Vec<Group>,
    ) -> Arc<Self> {
        let shape = *value.shape();
        let count = parts.len();
        let is_compressed = value.compressed().is_some();
        let state = State {
            value,
            versions: vec![0; count],
            frozen: vec![is_compressed; count],
            gradient: Sums::none(count),
            unfinished: Vec::new(),
        };
        Arc::new(Self {
            id: unique_id(),
            device,
            shape,
            dtype,
            gradient_dtype,
            parts,
            summed_over,
            ties: Arc::default(),
            state: Mutex::new(state),
        })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn replace_gradient(&self, part: usize, gradient: &Tensor) -> Result<()> {
        let mut state = self.state();
        let added: Vec<_> = (0..self.parts.len()).map(|index| index == part).collect();
        let elements = self.parts[part].clone();
        state.gradient.add(self, self.gradient_dtype, &added, |tensor, _| {
            elementwise::accumulate(&self.device, Window { tensor, elements }, gradient, false)
        })?;
        state.clear_gradient(part);
        state.gradient.live[part] = true;
        Ok(())
    }

    /// Lets `write` add a gradient for `step`, as in [`Sums::add`]. It counts for those `parts` that are not frozen.
    pub fn accumulate(
        &self,
        step: u64,
        parts: Range<usize>,
        write: impl FnOnce(&mut Tensor, bool) -> Result<()>,
    ) -> Result<()> {
        let state = &mut *self.state();
        let added: Vec<_> =
            state.frozen.iter().enumerate().map(|(part, frozen)| parts.contains(&part) && !frozen).collect();
        if !added.contains(&true) {
            return Ok(());
        }
        let index = state.unfinished.iter().position(|entry| entry.0 == step).unwrap_or_else(|| {
            state.unfinished.push((step, Sums::none(added.len())));
            state.unfinished.len() - 1
        });
        let of_step = &mut state.unfinished[index].1;
        if !self.summed_over.is_empty() {
            return of_step.add(self, DType::F32, &added, write);
        }
        of_step.live.iter_mut().zip(&added).for_each(|(live, added)| *live |= added);
        state.gradient.add(self, self.gradient_dtype, &added, write)
    }
}

impl State {
    pub fn clear_gradient(&mut self, part: usize) {
        self.gradient.live[part] = false;
        self.unfinished.retain_mut(|(_, sums)| {
            sums.live[part] = false;
            sums.live.contains(&true)
        });
    }
}
