//! What a forward pass leaves for backward. PyTorch holds all its tensors, so that it can free, offload or recompute
//! them.

use std::sync::Mutex;

use ottava::prelude::{Batch, Layout, Tensor};
use ottava::{Disassembled, VisitTensors};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::dlpack::Elements;
use crate::error::OrRaise;
use crate::layer::LayerSaved;
use crate::module::{Module, ParameterSlot};
use crate::runtime::lock;
use crate::scaling::Amaxes;
use crate::tensors::{Ownership, TorchMemory, TorchTensor};

/// A saved value without its tensors.
#[pyclass(frozen, module = "ottava._native")]
pub struct Saved {
    pass: SavedPass,
    rest: Mutex<Disassembled<LayerSaved>>,
    /// One for each tensor that was taken out. The weights follow those tensors, if they are read again.
    places: Vec<Place>,
}

/// How a forward pass ran.
pub struct SavedPass {
    pub module: Py<Module>,
    pub layout: Layout,
    /// For each input, and then each parameter.
    pub needs_gradient: Vec<bool>,
    pub is_delayed: bool,
    /// Whether backward needs the weights themselves, since no cast of them was saved.
    pub rereads_weights: bool,
}

/// Where a saved tensor lies in the PyTorch tensor that holds it.
struct Place {
    offset: usize,
    elements: Elements,
}

fn is_weight(slot: &ParameterSlot) -> bool {
    slot.parameter.shape().len() == 2
}

impl Saved {
    /// Also returns the tensors for `save_for_backward`. `outputs` are the `results` as PyTorch has them.
    ///
    /// An input, a parameter or an output is saved as itself. PyTorch then sees if it is changed in place, and FSDP can
    /// free a parameter and gather it again.
    pub fn new<'py>(
        py: Python<'py>,
        pass: SavedPass,
        saved: LayerSaved,
        results: &[Tensor],
        outputs: &[TorchTensor<'py>],
        parameters: &[Option<TorchTensor<'py>>],
    ) -> PyResult<(Self, Vec<TorchTensor<'py>>)> {
        let module = pass.module.get();
        let (rest, tensors) = Disassembled::new(saved, LayerSaved::visit_tensors).or_raise()?;
        let mut holders = Vec::with_capacity(tensors.len());
        let mut places = Vec::with_capacity(tensors.len());
        for tensor in &tensors {
            let start = tensor.as_ptr().addr();
            let callers = tensor.foreign_owner().filter(|memory: &&TorchMemory| memory.ownership == Ownership::Callers);
            let output = results.iter().position(|result| contains(result, tensor));
            let (holder, holder_start) = match (callers, output) {
                (Some(memory), _) => (memory.tensor.bind(py).clone(), memory.address),
                (None, Some(index)) => (outputs[index].clone(), results[index].as_ptr().addr()),
                (None, None) => (module.runtime.share(py, tensor)?, start),
            };
            holders.push(holder);
            places.push(Place { offset: start - holder_start, elements: Elements::of(tensor) });
        }
        if pass.rereads_weights {
            let weights = module.parameters.iter().zip(parameters).filter(|(slot, _)| is_weight(slot));
            holders.extend(weights.filter_map(|(_, weight)| weight.clone()));
        }
        Ok((Self { pass, rest: Mutex::new(rest), places }, holders))
    }
}

fn contains(whole: &Tensor, part: &Tensor) -> bool {
    let (whole_start, part_start) = (whole.as_ptr().addr(), part.as_ptr().addr());
    whole_start <= part_start && part_start + part.byte_len() <= whole_start + whole.byte_len()
}

#[pymethods]
impl Saved {
    /// The gradient of each input and parameter that needs one. It can run many times, as `retain_graph` asks.
    fn backward<'py>(
        &self,
        py: Python<'py>,
        saved_tensors: Vec<TorchTensor<'py>>,
        grad_outputs: Vec<TorchTensor<'py>>,
        amaxes: Option<Bound<'py, Amaxes>>,
    ) -> PyResult<Vec<Option<TorchTensor<'py>>>> {
        let SavedPass { layout, ref needs_gradient, is_delayed, rereads_weights, .. } = self.pass;
        let module = self.pass.module.get();
        let runtime = &module.runtime;
        let input_count = needs_gradient.len().saturating_sub(module.parameters.len());
        let (holders, weights) = saved_tensors
            .split_at_checked(self.places.len())
            .ok_or_else(|| PyValueError::new_err("some saved tensors are missing"))?;

        module.lending(py, || {
            let mut weights = weights.iter();
            for (slot, needs_gradient) in module.parameters.iter().zip(&needs_gradient[input_count..]) {
                slot.parameter.set_frozen(!needs_gradient);
                if rereads_weights && is_weight(slot) {
                    module.lend_parameter(slot, weights.next())?;
                }
            }
            if is_delayed {
                module.lend_histories(None)?;
            }
            let borrow = |(holder, place): (_, &Place)| runtime.borrow_part(holder, place.offset, place.elements);
            let tensors: Vec<_> = holders.iter().zip(&self.places).map(borrow).collect::<PyResult<_>>()?;
            let saved = lock(py, &self.rest).clone().assemble(&tensors).or_raise()?;
            let grad_outputs = module.borrow_results(&grad_outputs)?;
            // The saved value has the forward pass's recipe and dropout masks.
            let cx = module.step(amaxes.as_ref())?.context(None, Batch::new(layout), None).or_raise()?;

            let gradients = py.detach(|| {
                let grad_inputs = module.layer.backward(&cx, saved, &grad_outputs)?;
                let mut gradients: Vec<_> = grad_inputs.into_array().into_iter().take(input_count).collect();
                for ParameterSlot { parameter, stays_partial } in &module.parameters {
                    let gradient = match stays_partial {
                        true => parameter.take_partial_gradient(&cx)?,
                        false => parameter.take_gradient(&cx)?,
                    };
                    gradients.push(gradient);
                }
                Ok(gradients)
            });
            let needed = gradients
                .or_raise()?
                .into_iter()
                .zip(needs_gradient)
                .map(|(gradient, &needs)| gradient.filter(|_| needs));
            needed.map(|gradient| gradient.map(|gradient| runtime.hand_over(py, &gradient)).transpose()).collect()
        })
    }
}
