//! Running layers in candle's graph.
//!
//! A layer becomes one node, which must depend on its input and on every trained `Var`. But a candle operation takes
//! at most three tensors. So the node's second argument is a dummy scalar, the root of a tree whose leaves are the
//! `Var`s. The node's backward pass leaves the parameters' gradients in shared slots, and each leaf returns its own.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use candle_core::{Result, Shape, Tensor, Var};

use super::convert::{import, to_storage};
use super::mirror::{InFlight, Mirror};
use super::{NAME, node, to_candle};
use crate::error::error;
use crate::ops;
use crate::sync::lock;
use crate::train::{Context, Layer, Module, Parameter};

/// A `Var` for each parameter of a model, and the means to run its layers on candle's tensors.
///
/// Gradients go to candle's `GradStore`, already summed over the ranks, and none stays with the parameters. Train the
/// `Var`s with any of candle's optimisers: each forward pass first copies them to the parameters. If you write a
/// parameter instead, as loading a checkpoint does, it is copied to its `Var`.
#[derive(Debug)]
pub struct Bridge {
    mirrors: Vec<Mirror>,
    /// Where each parameter is in `mirrors`.
    mirror_indices: HashMap<Parameter, usize>,
}

/// One forward pass's gradients, on their way from its node to those of the `Var`s.
type GradientSlots = Arc<Mutex<Vec<Option<Tensor>>>>;

/// A layer's parameters, synchronised for one forward pass.
struct PreparedParameters<'a> {
    /// Those that are not frozen.
    trained: Vec<&'a Mirror>,
    /// These must live until the backward pass has run.
    in_flight: Vec<Arc<InFlight>>,
}

impl Bridge {
    /// Makes the `Var`s on `device`, which must be where the parameters are.
    pub fn new(model: &(impl Module + ?Sized), device: &candle_core::Device) -> Result<Self> {
        let parameters = model.parameters();
        Ok(Self {
            mirror_indices: parameters.iter().cloned().zip(0..).collect(),
            mirrors: parameters
                .into_iter()
                .map(|parameter| Mirror::new(parameter, device))
                .collect::<crate::Result<_>>()?,
        })
    }

    /// In the order of [`Module::parameters`]. Those of frozen parameters get no gradient.
    pub fn vars(&self) -> Vec<Var> {
        self.mirrors.iter().map(|mirror| mirror.var.clone()).collect()
    }

    /// Each with its parameter's path, as a `VarMap` holds them.
    pub fn named_vars(&self) -> impl Iterator<Item = (&str, &Var)> {
        self.mirrors.iter().map(|mirror| (mirror.parameter.path(), &mirror.var))
    }

    /// Brings the parameters up to date, for a checkpoint or for running the model without candle.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.mirrors.iter().try_for_each(Mirror::synchronize)?)
    }

    /// Runs `layer`, which is the model or a part of it.
    ///
    /// In a step, the result can be differentiated once, before the step finishes. For inference it is a constant.
    pub fn forward<L: Layer + Clone + 'static>(&self, cx: &Context, layer: &L, input: &Tensor) -> Result<Tensor> {
        let (PreparedParameters { trained, in_flight }, imported_input) = cx.attempt(NAME, || {
            let prepared = self.prepare_parameters(cx, layer)?;
            Ok((prepared, import(input, cx.device())?))
        })?;
        let (output, saved) = layer.forward(cx, &imported_input)?;
        if !cx.saves() {
            return to_candle(output, input.device());
        }

        let slots = GradientSlots::default();
        let zero = Tensor::zeros((), candle_core::DType::F32, input.device())?;
        let tree_root = dependency_tree(&trained, 0, &slots, &zero)?;

        // The node outlives this call, so it owns all that its backward pass needs.
        let parameters: Vec<_> = trained.iter().map(|mirror| mirror.parameter.clone()).collect();
        let cx = cx.clone();
        let layer = layer.clone();
        let saved = Mutex::new(Some((saved, in_flight)));

        let shape = Shape::from_dims(output.shape());
        let output = to_storage(output, input.device())?;
        node::attach(input, &tree_root, output, shape, move |input, tree_root, grad_output| {
            let Some((saved, _in_flight)) = lock(&saved).take() else {
                return Err(error!(State, NAME, "a second backward needs a second forward pass").into());
            };
            let grad_input = backward(&cx, &layer, saved, grad_output)?;
            let grad_vars = parameters.iter().map(|parameter| take_gradient(&cx, parameter, input.device()));
            *lock(&slots) = grad_vars.collect::<Result<_>>()?;
            let grad_input = if input.track_op() { Some(to_candle(grad_input, input.device())?) } else { None };
            Ok((grad_input, Some(tree_root.zeros_like()?)))
        })
    }

    fn prepare_parameters(&self, cx: &Context, layer: &impl Module) -> crate::Result<PreparedParameters<'_>> {
        let step_id = cx.step(NAME).ok().map(|step| step.id());
        let mut trained = Vec::new();
        let mut in_flight = Vec::new();
        for parameter in layer.parameters() {
            let mirror = self.mirror_indices.get(&parameter).map(|&index| &self.mirrors[index]).ok_or_else(|| {
                error!(State, NAME, "{} has no Var; make the bridge from a model that holds it", parameter.path())
            })?;
            in_flight.extend(mirror.prepare_forward(step_id)?);
            if !parameter.is_frozen() {
                trained.push(mirror);
            }
        }
        Ok(PreparedParameters { trained, in_flight })
    }
}

/// A dummy scalar that depends on the `Var`s of `trained`, whose gradients are in the slots from `first_slot` on.
///
/// The tree is balanced, because candle walks and drops its graph by recursion.
fn dependency_tree(trained: &[&Mirror], first_slot: usize, slots: &GradientSlots, zero: &Tensor) -> Result<Tensor> {
    let zero_storage = || {
        let (storage, layout) = zero.storage_and_layout();
        storage.try_clone(layout)
    };
    match trained {
        [] => Ok(zero.clone()),
        [leaf] => {
            let slots = Arc::clone(slots);
            let take_from_slot = move || lock(&slots).get_mut(first_slot).and_then(Option::take);
            node::attach(zero, &leaf.var, zero_storage()?, Shape::from(()), move |_, _, _| Ok((None, take_from_slot())))
        }
        _ => {
            let (left, right) = trained.split_at(trained.len() / 2);
            let left_root = dependency_tree(left, first_slot, slots, zero)?;
            let right_root = dependency_tree(right, first_slot + left.len(), slots, zero)?;
            node::attach(&left_root, &right_root, zero_storage()?, Shape::from(()), |_, _, gradient| {
                Ok((Some(gradient.clone()), Some(gradient.clone())))
            })
        }
    }
}

/// The input's gradient. The parameters are left with the gradients of this pass alone, since candle accumulates.
fn backward<L: Layer>(cx: &Context, layer: &L, saved: L::Saved, grad_output: &Tensor) -> Result<crate::Tensor> {
    let grad_output = cx.attempt(NAME, || import(grad_output, cx.device()))?;
    layer.clear_gradients();
    Ok(layer.backward(cx, saved, &grad_output)?)
}

/// Moves a parameter's gradient to candle, in the parameter's dtype.
fn take_gradient(cx: &Context, parameter: &Parameter, device: &candle_core::Device) -> Result<Option<Tensor>> {
    let Some(gradient) = cx.attempt(NAME, || parameter.take_gradient(cx))? else { return Ok(None) };
    to_candle(ops::cast(&gradient, parameter.dtype())?, device).map(Some)
}
