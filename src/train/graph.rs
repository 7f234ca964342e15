//! Steps that a GPU replays as one CUDA graph.

use std::fmt;

use super::replays::{Premises, Replays, check_one_rank};
use super::{Autocast, Context, Module, Visitor};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::fp8::ScalingState;
use crate::kernels::copy;
use crate::kernels::replay::Captured;
use crate::tensor::{DType, Tensor};

const NAME: &str = "Graph";

type Work<'a> = Box<dyn Fn(&Context, &[Tensor]) -> Result<Vec<Tensor>> + Send + 'a>;

/// Repeats one piece of work on new inputs, with the bits of running it directly. A GPU gets it as one launch.
///
/// The work runs as it comes until shapes and memory have settled, and is then captured and no longer called. So it
/// must depend on nothing that changes but its inputs and the model, and may not copy to or from the host. New shapes,
/// or weights in new memory, start that over. A CPU always calls it. The model must be on one rank.
///
/// ```
/// use ottava::prelude::*;
///
/// let device = Device::auto()?;
/// let layer = TransformerLayer::builder(64, 128, 1).build(Scope::new(&device, 0))?;
/// let mut optimizer = AdamW::new([ParameterGroup::new(&layer)])?;
/// let autocast = Autocast::new(&device, Recipe::delayed(Format::Hybrid))?;
/// let mut graph = Graph::training(&autocast, &layer, |cx, inputs| {
///     let (output, saved) = layer.forward(cx, &inputs[0])?;
///     layer.backward(cx, saved, &output)?;
///     Ok(vec![output])
/// });
/// for step in 0..5 {
///     graph.run(&[Tensor::full(&device, &[8, 2, 64], DType::F32, step as f32)?])?;
///     optimizer.step(1e-3)?;
/// }
/// assert_eq!(autocast.steps(), 5);
/// # Ok::<(), ottava::Error>(())
/// ```
pub struct Graph<'a> {
    mode: Mode,
    model: Box<dyn Module + 'a>,
    work: Work<'a>,
    /// Each with the gradients that it leaves live.
    replays: Replays<(Captured, Vec<bool>)>,
    /// The amax histories as the last replay left them, end to end.
    histories: Option<Tensor>,
}

enum Mode {
    Training(Autocast),
    Inference(Context),
}

impl<'a> Graph<'a> {
    /// Each run is one [`Autocast::step`], with its weight casts. Scales and dropout advance with each.
    pub fn training(
        autocast: &Autocast,
        model: impl Module + 'a,
        work: impl Fn(&Context, &[Tensor]) -> Result<Vec<Tensor>> + Send + 'a,
    ) -> Self {
        Self::new(Mode::Training(autocast.clone()), Box::new(model), Box::new(work))
    }

    /// Each run calls `work` in `cx`, which is from [`Context::inference`].
    pub fn inference(
        cx: &Context,
        model: impl Module + 'a,
        work: impl Fn(&Context, &[Tensor]) -> Result<Vec<Tensor>> + Send + 'a,
    ) -> Self {
        Self::new(Mode::Inference(cx.clone()), Box::new(model), Box::new(work))
    }

    fn new(mode: Mode, model: Box<dyn Module + 'a>, work: Work<'a>) -> Self {
        Self { mode, model, work, replays: Replays::default(), histories: None }
    }

    /// How many runs were launches of a graph.
    pub fn replays(&self) -> u64 {
        self.replays.launches
    }

    /// The work's outputs for `inputs`. They are values like any other, which later runs leave alone.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let model = Visitor::of(&self.model);
        let device = match &self.mode {
            Mode::Training(autocast) => autocast.device(),
            Mode::Inference(cx) => cx.device(),
        };
        check_one_rank(&model)?;
        inputs.iter().try_for_each(|input| input.check_device(NAME, "an input", device))?;
        let elsewhere = model.parameters.iter().find(|parameter| parameter.device() != device);
        ensure!(elsewhere.is_none(), Device, NAME, "{elsewhere:?} is not on {device}");
        match &self.mode {
            Mode::Training(autocast) => self.train(&autocast.clone(), &model, inputs),
            Mode::Inference(cx) => self.infer(&cx.clone(), &model, inputs),
        }
    }

    fn infer(&mut self, cx: &Context, model: &Visitor, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        ensure!(!cx.saves(), State, NAME, "the context is a step's; use Graph::training");
        if cx.device().card_name().is_none() {
            return (self.work)(cx, inputs);
        }
        let premises = || Premises::default().of_inputs(inputs).of_inference(model);
        let before = premises();
        let capture = || Captured::new(cx.device(), inputs, |inputs| (self.work)(cx, inputs));
        if let Some((graph, _)) = self.replays.find(&before, || Ok((capture()?, Vec::new())))? {
            return graph.launch(inputs);
        }
        let outputs = (self.work)(cx, inputs)?;
        if premises() == before {
            self.replays.remember(before);
        }
        Ok(outputs)
    }

    fn train(&mut self, autocast: &Autocast, model: &Visitor, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        ensure!(autocast.replicas().size() == 1, Config, NAME, "a graph takes one rank, but the autocast has replicas");
        let step = |inputs: &[Tensor]| {
            autocast.step(&self.model, |cx| {
                Ok(((self.work)(cx, inputs)?, cx.amax_log().is_some_and(|log| log.awaits_history())))
            })
        };
        let device = autocast.device();
        let state = Carried { autocast, model };
        if device.card_name().is_none() || !state.is_settled() {
            return step(inputs).map(|(outputs, _)| outputs);
        }
        model.parameters.iter().try_for_each(|parameter| parameter.unshare_gradient())?;
        let memory = state.memory();
        let versions = state.versions();
        let live = state.live();
        let mut premises = memory.clone().of_inputs(inputs);
        premises.0.extend(live.iter().map(|&live| u64::from(live)));

        let last = self.histories.take();
        let with_state =
            || Ok::<_, crate::Error>([inputs, &[state.joined_histories(last.as_ref())?, autocast.counter()]].concat());
        let capture = || {
            let before = (autocast.steps(), autocast.counter(), state.histories());
            let mut live_after = Vec::new();
            let captured = Captured::new(device, &with_state()?, |all| {
                let (inputs, [histories, counter]) = all.split_last_chunk().expect("the state comes last");
                state.set(before.0, counter.clone(), state.split(histories)?);
                let outputs = step(inputs).and_then(|(outputs, _)| {
                    Ok([outputs, vec![state.joined_histories(None)?, autocast.counter()]].concat())
                });
                live_after = state.live();
                // Nothing has run.
                state.set(before.0, before.1, before.2);
                state.set_live(&live);
                outputs
            });
            Ok((captured?, live_after))
        };
        if let Some((graph, live)) = self.replays.find(&premises, capture)? {
            let mut outputs = graph.launch(&with_state()?)?;
            let [histories, counter] = outputs.split_off(outputs.len() - 2).try_into().expect("the state comes last");
            state.set(autocast.steps().wrapping_add(1), counter, state.split(&histories)?);
            state.set_live(live);
            self.histories = Some(histories);
            return Ok(outputs);
        }
        let (outputs, awaits_history) = step(inputs)?;
        if !awaits_history && state.memory() == memory && state.versions() == versions {
            self.replays.remember(premises);
        }
        Ok(outputs)
    }
}

/// What a training step reads and leaves, beside the gradients that it writes in place.
struct Carried<'a> {
    autocast: &'a Autocast,
    model: &'a Visitor,
}

impl Carried<'_> {
    fn is_settled(&self) -> bool {
        self.model.parameters.iter().all(|parameter| !parameter.has_pending_gradient())
    }

    fn memory(&self) -> Premises {
        let mut all: Vec<_> =
            self.histories().iter().map(|history| history.as_ref().map_or(0, |all| all.byte_len() as u64)).collect();
        for parameter in &self.model.parameters {
            all.extend(parameter.memory());
        }
        Premises(all)
    }

    fn versions(&self) -> Vec<u64> {
        self.model.parameters.iter().map(|parameter| parameter.version()).collect()
    }

    fn live(&self) -> Vec<bool> {
        self.model.parameters.iter().map(|parameter| parameter.has_gradient()).collect()
    }

    fn set_live(&self, live: &[bool]) {
        for (parameter, &live) in self.model.parameters.iter().zip(live) {
            parameter.set_has_gradient(live);
        }
    }

    fn histories(&self) -> Vec<Option<Tensor>> {
        self.model.states.iter().map(ScalingState::stored_history).collect()
    }

    /// The histories end to end, which is `last` itself if they are still its parts.
    fn joined_histories(&self, last: Option<&Tensor>) -> Result<Tensor> {
        let (device, all): (&Device, Vec<_>) =
            (self.autocast.device(), self.histories().into_iter().flatten().collect());
        if let Some(last) = last.filter(|last| last.byte_len() == all.iter().map(Tensor::byte_len).sum::<usize>())
            && self.split(last)?.iter().flatten().zip(&all).all(|(part, own)| part.aliases(own))
        {
            return Ok(last.clone());
        }
        if all.is_empty() {
            return Tensor::empty(device, &[0], DType::F32);
        }
        copy::concatenate(device, 0, &all.iter().collect::<Vec<_>>())
    }

    fn split(&self, joined: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let mut end = 0;
        let mut part = |own: Tensor| {
            end += own.shape()[0];
            joined.leading_rows(end - own.shape()[0]..end)
        };
        self.histories().into_iter().map(|own| own.map(&mut part).transpose()).collect()
    }

    /// It also drops the cached casts of the weights.
    fn set(&self, steps: u64, counter: Tensor, histories: Vec<Option<Tensor>>) {
        self.autocast.restore(steps, counter);
        self.model.states.iter().zip(histories).for_each(|(state, history)| state.restore(history));
    }
}

impl fmt::Debug for Graph<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} replays)", self.replays())
    }
}
