//! Running layers in candle's graph.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use candle_core::{Result, Shape, Tensor, Var};

use super::convert::{import, to_storage};
use super::mirror::Mirror;
use super::{NAME, node, to_candle};
use crate::error::error;
use crate::ops;
use crate::sync::lock;
use crate::train::{Context, Layer, Module, Parameter};

/// A `Var` for each parameter of a model, and the means to run its layers on candle's tensors.
///
/// Gradients go to candle's `GradStore`, whole over the ranks, and none stays with the parameters. Train the `Var`s
/// with any of candle's optimisers: each forward pass first copies them to the parameters. If you write a parameter
/// instead, as loading a checkpoint does, it is copied to its `Var`.
#[derive(Debug)]
pub struct Bridge {
    mirrors: Vec<Mirror>,
    index: HashMap<Parameter, usize>,
}

/// One forward pass's gradients, on their way from its node to those of the `Var`s.
type Delivery = Arc<Mutex<Vec<Option<Tensor>>>>;

impl Bridge {
    /// Makes the `Var`s on `device`, which must be where the parameters are.
    pub fn new(model: &(impl Module + ?Sized), device: &candle_core::Device) -> Result<Self> {
        let parameters = model.parameters();
        Ok(Self {
            index: parameters.iter().cloned().zip(0..).collect(),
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
        let prepare = || Ok((self.prepare(cx, layer)?, import(input, cx.device())?));
        let ((trained, awaited), own_input) = cx.attempt(NAME, prepare)?;
        let (output, saved) = layer.forward(cx, &own_input)?;
        if !cx.saves() {
            return to_candle(output, input.device());
        }
        let delivery = Delivery::default();
        let links = link(&trained, 0, &delivery, &Tensor::zeros((), candle_core::DType::F32, input.device())?)?;
        let parameters: Vec<_> = trained.iter().map(|mirror| mirror.parameter.clone()).collect();
        let cx = cx.clone();
        let layer = layer.clone();
        let saved = Mutex::new(Some((saved, awaited)));
        let shape = Shape::from_dims(output.shape());
        node::join([input, &links], (to_storage(output, input.device())?, shape), move |[input, links], gradient| {
            let Some((saved, _awaited)) = lock(&saved).take() else {
                return Err(error!(State, NAME, "a second backward needs a second forward pass").into());
            };
            let of_input = backward(&cx, &layer, saved, gradient)?;
            let of_vars = parameters.iter().map(|parameter| take_gradient(&cx, parameter, input.device()));
            *lock(&delivery) = of_vars.collect::<Result<_>>()?;
            let of_input = input.track_op().then(|| to_candle(of_input, input.device())).transpose()?;
            Ok((of_input, Some(links.zeros_like()?)))
        })
    }

    /// Synchronises the layer's parameters. Returns those that train, and what marks them as in use while it lives.
    fn prepare(&self, cx: &Context, layer: &impl Module) -> crate::Result<(Vec<&Mirror>, Vec<Arc<u64>>)> {
        let step = cx.step(NAME).ok().map(|step| step.id());
        let mut trained = Vec::new();
        let mut awaited = Vec::new();
        for parameter in layer.parameters() {
            let mirror = self.index.get(&parameter).map(|&index| &self.mirrors[index]).ok_or_else(|| {
                error!(State, NAME, "{} has no Var; make the bridge from a model that holds it", parameter.path())
            })?;
            awaited.extend(mirror.prepare(step)?);
            trained.extend((!parameter.is_frozen()).then_some(mirror));
        }
        Ok((trained, awaited))
    }
}

/// A scalar that depends on the `Var`s from number `first` on, since an operation takes at most three tensors.
///
/// It is a balanced tree, because candle walks and drops its graph by recursion.
fn link(trained: &[&Mirror], first: usize, delivery: &Delivery, zero: &Tensor) -> Result<Tensor> {
    let result = || {
        let (storage, layout) = zero.storage_and_layout();
        storage.try_clone(layout).map(|storage| (storage, Shape::from(())))
    };
    match trained {
        [] => Ok(zero.clone()),
        [only] => {
            let delivery = Arc::clone(delivery);
            let deliver = move || lock(&delivery).get_mut(first).and_then(Option::take);
            node::join([zero, &only.var], result()?, move |_, _| Ok((None, deliver())))
        }
        _ => {
            let (left, right) = trained.split_at(trained.len() / 2);
            let halves = [&link(left, first, delivery, zero)?, &link(right, first + left.len(), delivery, zero)?];
            node::join(halves, result()?, |_, gradient| Ok((Some(gradient.clone()), Some(gradient.clone()))))
        }
    }
}

fn backward<L: Layer>(cx: &Context, layer: &L, saved: L::Saved, gradient: &Tensor) -> Result<crate::Tensor> {
    let gradient = cx.attempt(NAME, || import(gradient, cx.device()))?;
    layer.clear_gradients();
    Ok(layer.backward(cx, saved, &gradient)?)
}

fn take_gradient(cx: &Context, parameter: &Parameter, device: &candle_core::Device) -> Result<Option<Tensor>> {
    let gradient = cx.attempt(NAME, || parameter.take_gradient(cx))?;
    gradient.map(|gradient| to_candle(ops::cast(&gradient, parameter.dtype())?, device)).transpose()
}
