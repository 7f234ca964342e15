//! Running a pipeline's schedule: the passes of this rank's stages, and the messages between them.
//!
//! A stage that has failed still makes every send, with its error in the place of the tensors. So no other stage is
//! left waiting, and all learn the cause.

use std::collections::BTreeMap;

use super::pipeline::NAME;
use super::timetable::{Message, TimedAction, Timetable};
use super::{Action, Pass, Pipeline};
use crate::autograd::{OutputHandle, Seed, Tape, Var};
use crate::comm::{Group, Pending};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, Tensor};
use crate::train::{Context, DeferredWgrads};

/// What one forward pass of one stage starts from.
#[derive(Debug)]
#[non_exhaustive]
pub struct StageInput {
    /// The stage's index.
    pub stage: usize,
    /// The micro-batch's index.
    pub micro_batch: usize,
    /// A new tape in the micro-batch's context, on which to run the stage.
    pub tape: Tape,
    /// What the stage before has handed on. It is empty on the first stage.
    pub activations: Vec<Var>,
}

/// What that pass gives.
#[derive(Debug)]
#[non_exhaustive]
pub enum StageOutput {
    /// For the next stage.
    Activations(Vec<Var>),
    /// From the last stage: the variables that the backward pass starts from, each with its gradient.
    Gradients(Vec<(Var, Tensor)>),
}

/// A forward pass that waits for its backward pass. It keeps the values of no variable.
struct Recorded {
    tape: Tape,
    inputs: Vec<OutputHandle>,
    /// The activations that were handed on, whose gradients the next stage will send.
    outputs: Vec<OutputHandle>,
    /// On the last stage.
    seeds: Vec<Seed>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PassKey {
    stage: usize,
    micro_batch: usize,
}

/// What this rank does when one slot of the timetable ends.
#[derive(Default)]
struct Slot {
    /// The action that ends with it. Its output is sent.
    action: Option<Action>,
    /// What other ranks send to this one, each with that rank.
    arrivals: Vec<(usize, Message)>,
}

/// Messages that are on their way together.
struct Receiving {
    messages: Vec<Message>,
    tensors: Pending<Vec<Tensor>>,
}

/// One step of one rank.
struct Executor<'a> {
    contexts: &'a [Context],
    group: Group,
    stages: usize,
    tensors_per_message: usize,
    receiving: Vec<Receiving>,
    arrived: BTreeMap<Message, Vec<Tensor>>,
    recorded: BTreeMap<PassKey, Recorded>,
    deferred: BTreeMap<PassKey, DeferredWgrads>,
}

impl Pipeline {
    /// Runs the forward and the backward pass of one micro-batch for each of `contexts`, which are from one step.
    ///
    /// `forward` runs one stage on a tape. Each stage but the last must hand on `activation_count` floating-point
    /// tensors. All ranks must call it with as many contexts, and then finish the step, even after an error.
    pub fn learn(
        &self,
        contexts: &[Context],
        activation_count: usize,
        mut forward: impl FnMut(StageInput) -> Result<StageOutput>,
    ) -> Result<()> {
        self.learn_dyn(contexts, activation_count, &mut forward)
    }

    /// The body of [`Self::learn`], which is not generic so that it is compiled once.
    fn learn_dyn(&self, contexts: &[Context], activation_count: usize, forward: &mut ForwardFn<'_>) -> Result<()> {
        let Some(first) = contexts.first() else { return Ok(()) };
        first.step(NAME)?;
        ensure!(activation_count > 0, Config, NAME, "the stages hand on 0 tensors; use at least 1");
        let timetable = Timetable::new(self.schedule, self.group.size(), contexts.len());
        let mut executor = Executor {
            contexts,
            group: first.group(&self.group),
            stages: timetable.stages,
            tensors_per_message: activation_count,
            receiving: Vec::new(),
            arrived: BTreeMap::new(),
            recorded: BTreeMap::new(),
            deferred: BTreeMap::new(),
        };

        let mut status = Ok(());
        for Slot { action, arrivals } in self.slots(&timetable).into_values() {
            let mut output = Vec::new();
            if let Some(action) = action.filter(|_| status.is_ok()) {
                let cx = &contexts[action.micro_batch];
                status = cx.attempt(NAME, || executor.run(action, forward)).map(|tensors| output = tensors);
            }
            let message = action.and_then(|action| action.output(timetable.stages));
            if let Some(cause) = status.as_ref().err().filter(|_| message.is_some()) {
                // What the failed step has saved may be all the memory that there is.
                executor.recorded.clear();
                output = vec![failure_message(first.device(), &self.group, cause)?; activation_count];
            }
            let destination = message.map(|message| self.rank_of(message.to_stage));
            if let Err(cause) = executor.transfer(destination, &output, arrivals) {
                return status.and(first.attempt(NAME, || Err(cause)));
            }
        }

        // A failure in a rank's last passes has no message left to carry it.
        let own_failure = status.as_ref().err().map(|cause| describe_failure(&self.group, cause));
        let failures = executor.group.all_gather_object("the stages' failures", &own_failure);
        status?;
        first.attempt(NAME, || {
            failures?.into_iter().flatten().next().map_or(Ok(()), |text| Err(failure_of_other_stage(&text)))
        })
    }

    /// Runs the stages one after another without saving anything, and gives every rank the output of the last.
    ///
    /// `forward` gets a stage's index, and the output of the stage before if there is one. All ranks must call it.
    pub fn infer(
        &self,
        cx: &Context,
        mut forward: impl FnMut(usize, Option<Tensor>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let group = cx.group(&self.group);
        let receive_from = |stage| {
            let tensor = group.receive(cx.device(), self.rank_of(stage))?.wait()?;
            check_for_failure(&tensor).map(|()| tensor)
        };
        let send = |output: &Result<Tensor>, rank| match output {
            Ok(tensor) => group.send(tensor, rank),
            Err(cause) => group.send(&failure_message(cx.device(), &group, cause)?, rank),
        };

        let last_stage = self.last_stage();
        let mut status = Ok(());
        for stage in (0..=last_stage).filter(|&stage| self.holds(stage)) {
            let input = stage.checked_sub(1).map(receive_from).transpose();
            let output = status.and(input).and_then(|input| forward(stage, input));
            if stage == last_stage {
                (0..group.rank()).try_for_each(|rank| send(&output, rank))?;
                return output;
            }
            send(&output, self.rank_of(stage + 1))?;
            status = output.map(drop);
        }
        status.and(receive_from(last_stage))
    }

    /// The slots at whose end this rank does anything, by their time.
    fn slots(&self, timetable: &Timetable) -> BTreeMap<usize, Slot> {
        let mut slots = BTreeMap::<usize, Slot>::new();
        for (rank, actions) in timetable.by_rank.iter().enumerate() {
            for &TimedAction { action, end } in actions {
                if rank == self.group.rank() {
                    slots.entry(end).or_default().action = Some(action);
                } else if let Some(message) =
                    action.output(timetable.stages).filter(|message| self.holds(message.to_stage))
                {
                    slots.entry(end).or_default().arrivals.push((rank, message));
                }
            }
        }
        slots
    }
}

type ForwardFn<'a> = dyn FnMut(StageInput) -> Result<StageOutput> + 'a;

impl Executor<'_> {
    /// Runs `action`, and returns the tensors that it sends.
    fn run(&mut self, action: Action, forward: &mut ForwardFn<'_>) -> Result<Vec<Tensor>> {
        let received = match action.input(self.stages) {
            Some(message) => self.receive(message)?,
            None => Vec::new(),
        };
        let key = PassKey { stage: action.stage, micro_batch: action.micro_batch };
        let cx = &self.contexts[action.micro_batch];
        match action.pass {
            Pass::Forward => self.forward(key, received, forward),
            Pass::Backward => self.backward(key, cx, received),
            Pass::Dgrad => {
                let cx = cx.deferring_wgrads(self.deferred.entry(key).or_default());
                self.backward(key, &cx, received)
            }
            Pass::Wgrad => self.deferred.remove(&key).unwrap_or_default().run().map(|()| Vec::new()),
        }
    }

    fn forward(&mut self, key: PassKey, received: Vec<Tensor>, forward: &mut ForwardFn<'_>) -> Result<Vec<Tensor>> {
        let PassKey { stage, micro_batch } = key;
        let tape = Tape::new(&self.contexts[micro_batch].with_own_offload_order());
        let handles = |variables: &[Var]| {
            variables.iter().map(|variable| tape.handle(NAME, variable)).collect::<Result<Vec<_>>>()
        };
        let activations = received.into_iter().map(|tensor| tape.input(&tensor)).collect::<Result<Vec<_>>>()?;
        let mut recorded =
            Recorded { tape: tape.clone(), inputs: handles(&activations)?, outputs: Vec::new(), seeds: Vec::new() };

        let is_last = stage + 1 == self.stages;
        let mut sent = Vec::new();
        match forward(StageInput { stage, micro_batch, tape: tape.clone(), activations })? {
            StageOutput::Activations(outputs) => {
                let expected = self.tensors_per_message;
                ensure!(!is_last, Config, NAME, "the last stage gave activations; give the gradients of its loss");
                ensure!(
                    outputs.len() == expected,
                    Config,
                    NAME,
                    "stage {stage} hands on {} tensors, not {expected}",
                    outputs.len()
                );
                for output in &outputs {
                    output.value().check_float(NAME, "an activation", tape.context().device())?;
                    sent.push(output.value().clone());
                }
                recorded.outputs = handles(&outputs)?;
            }
            StageOutput::Gradients(outputs) => {
                ensure!(
                    is_last,
                    Config,
                    NAME,
                    "stage {stage} gave gradients, but is not the last; give its activations"
                );
                for (output, gradient) in outputs {
                    recorded.seeds.push(tape.handle(NAME, &output)?.seed(NAME, tape.context(), gradient)?);
                }
            }
        }
        self.recorded.insert(key, recorded);
        Ok(sent)
    }

    fn backward(&mut self, key: PassKey, cx: &Context, received: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let Recorded { tape, inputs, outputs, mut seeds } =
            self.recorded.remove(&key).expect("its forward pass comes first");
        for (output, gradient) in outputs.into_iter().zip(received) {
            seeds.push(output.seed(NAME, cx, gradient)?);
        }
        let mut gradients = tape.run_backward(NAME, cx, seeds)?;
        inputs.into_iter().map(|input| gradients.take(input).map_or_else(|| input.zeros(cx), Ok)).collect()
    }

    /// Sends `tensors` to any `destination`, and starts to receive the `arrivals`.
    fn transfer(
        &mut self,
        destination: Option<usize>,
        tensors: &[Tensor],
        arrivals: Vec<(usize, Message)>,
    ) -> Result<()> {
        let sends: Vec<_> =
            destination.iter().flat_map(|&rank| tensors.iter().map(move |tensor| (rank, tensor))).collect();
        let sources: Vec<_> = arrivals.iter().flat_map(|&(rank, _)| vec![rank; self.tensors_per_message]).collect();
        if sends.is_empty() && sources.is_empty() {
            return Ok(());
        }
        let tensors = self.group.transfer(self.contexts[0].device(), &sends, &sources)?;
        if !arrivals.is_empty() {
            self.receiving
                .push(Receiving { messages: arrivals.into_iter().map(|(_, message)| message).collect(), tensors });
        }
        Ok(())
    }

    /// Waits for `message`. A wait for one that is needed only later would hold this rank up.
    fn receive(&mut self, message: Message) -> Result<Vec<Tensor>> {
        if let Some(position) = self.receiving.iter().position(|receiving| receiving.messages.contains(&message)) {
            let Receiving { messages, tensors } = self.receiving.remove(position);
            let tensors = tensors.wait()?;
            self.arrived
                .extend(messages.into_iter().zip(tensors.chunks(self.tensors_per_message).map(<[Tensor]>::to_vec)));
        }
        let tensors = self.arrived.remove(&message).expect("its receive started in an earlier slot");
        check_for_failure(&tensors[0])?;
        Ok(tensors)
    }
}

/// The text of `cause` as a `U8` tensor, which no activation is. One that another stage has sent goes on as it came.
fn failure_message(device: &Device, group: &Group, cause: &Error) -> Result<Tensor> {
    let text = describe_failure(group, cause);
    Tensor::from_slice(device, &[text.len()], text.as_bytes())
}

fn check_for_failure(received: &Tensor) -> Result<()> {
    if received.dtype() != DType::U8 {
        return Ok(());
    }
    Err(failure_of_other_stage(&String::from_utf8_lossy(&received.to_bytes()?)))
}

fn describe_failure(group: &Group, cause: &Error) -> String {
    let details = cause.details();
    let is_passed_on = matches!(cause, Error::State(_)) && details.operation == NAME;
    if is_passed_on { details.message.clone() } else { format!("rank {} failed: {cause}", group.rank()) }
}

/// It is no `Error::Communication`, since no collective has failed. So this rank still finishes the step with the
/// others.
fn failure_of_other_stage(description: &str) -> Error {
    error!(State, NAME, "{description}")
}
