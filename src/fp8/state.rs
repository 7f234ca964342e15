//! What a layer remembers about one of its operands, and how a step changes that.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::{AmaxAlgorithm, DelayedScaling, Format, Recipe, Role};
use crate::comm::{Group, Reduction};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::kernels::quantize::{self, Emit};
use crate::kernels::scales::{self, Update};
use crate::sync::{lock, unique_id};
use crate::tensor::{Operand, Shape, Tensor};

/// The amax history of one operand of one linear. Cloning shares it.
#[derive(Clone)]
pub struct ScalingState(Arc<Inner>);

struct Inner {
    id: u64,
    path: String,
    role: Role,
    /// The ranks that share the scale.
    group: Group,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    /// In the scale kernel's layout. Absent until a step has left an amax.
    history: Option<Tensor>,
    weight: Option<WeightCast>,
}

#[derive(Clone)]
pub(super) struct WeightCast {
    pub version: u64,
    pub recipe: Recipe,
    /// The delayed amax that gave the scale.
    pub basis: Option<Tensor>,
    pub operand: Operand,
    pub amax: Option<Tensor>,
}

impl ScalingState {
    pub(crate) fn new(path: String, role: Role, group: Group) -> Self {
        Self(Arc::new(Inner { id: unique_id(), path, role, group, memory: Mutex::default() }))
    }

    /// The linear's path and the operand, such as `mlp.fc1_input`.
    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// The operand.
    pub fn role(&self) -> Role {
        self.0.role
    }

    /// The amaxes of past steps, newest first. A step that did not use the operand, or saw only zeros, leaves none.
    pub fn history(&self) -> Result<Vec<f32>> {
        let history = lock(&self.0.memory).history.clone();
        let values = history.map_or(Ok(Vec::new()), |history| history.to_vec())?;
        Ok(values.into_iter().skip(1).take_while(|&amax| amax > 0.0).collect())
    }

    /// The amax that the next delayed scale comes from, once a step has left one.
    pub fn amax(&self) -> Result<Option<f32>> {
        self.basis()?.as_ref().map(Tensor::to_scalar).transpose()
    }

    pub(crate) fn set_amax(&self, device: &Device, amax: f32) -> Result<()> {
        ensure!(amax.is_finite() && amax > 0.0, Config, self.path(), "the amax is {amax}; use a positive number");
        *lock(&self.0.memory) = Memory { history: Some(Tensor::from_slice(device, &[2], &[amax; 2])?), weight: None };
        Ok(())
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn group(&self) -> &Group {
        &self.0.group
    }

    pub(super) fn basis(&self) -> Result<Option<Tensor>> {
        let scalar = Shape::new(&[])?;
        Ok(lock(&self.0.memory).history.as_ref().map(|history| history.view(0, scalar)))
    }

    pub(super) fn weight_cast(&self) -> Option<WeightCast> {
        lock(&self.0.memory).weight.clone()
    }

    pub(super) fn keep_weight_cast(&self, cast: Option<WeightCast>) {
        lock(&self.0.memory).weight = cast;
    }
}

impl fmt::Debug for ScalingState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ScalingState({})", self.path())
    }
}

/// The amaxes that one step has seen under delayed scaling.
#[derive(Default)]
pub(crate) struct AmaxLog(Mutex<HashMap<u64, Seen>>);

struct Seen {
    state: ScalingState,
    settings: DelayedScaling,
    amaxes: Vec<Tensor>,
}

/// New histories that no state holds yet.
#[must_use]
pub(crate) struct ScaleUpdates(Vec<(ScalingState, Tensor)>);

impl AmaxLog {
    pub(super) fn record(&self, state: &ScalingState, settings: DelayedScaling, amax: Tensor) {
        lock(&self.0)
            .entry(state.id())
            .or_insert_with(|| Seen { state: state.clone(), settings, amaxes: Vec::new() })
            .amaxes
            .push(amax);
    }

    /// Measures `input`, whose amax will be all that `state` remembers.
    pub fn observe(&self, state: &ScalingState, input: &Tensor) -> Result<()> {
        let measured = quantize::quantize(input.device(), input, &Emit { amax: true, ..Emit::dense(input.dtype()) })?;
        let settings = DelayedScaling::new(Format::default()).history_len(1);
        self.record(state, settings, measured.amax.expect("an amax was asked for"));
        Ok(())
    }

    /// Fails if an amax was recorded for a state that `is_reached` denies.
    pub fn check_reached(&self, is_reached: impl Fn(u64) -> bool) -> Result<()> {
        let log = lock(&self.0);
        let missed = log.values().filter(|seen| !is_reached(seen.state.id())).map(|seen| seen.state.path()).min();
        ensure!(
            missed.is_none(),
            State,
            "finish",
            "{} was cast in this step, but the model does not visit it",
            missed.unwrap_or_default()
        );
        Ok(())
    }

    /// The histories of those `states` that `group` shares, with one collective and one kernel.
    pub fn updates(&self, device: &Device, group: &Group, states: &[ScalingState]) -> Result<ScaleUpdates> {
        let log = lock(&self.0);
        let seen: Vec<_> =
            states.iter().filter(|state| state.group() == group).filter_map(|state| log.get(&state.id())).collect();
        if seen.is_empty() {
            return Ok(ScaleUpdates(Vec::new()));
        }
        let amaxes = scales::largest_of_each(device, &seen.iter().map(|seen| &seen.amaxes[..]).collect::<Vec<_>>())?;
        let amaxes = group.all_reduce(&amaxes, Reduction::Max)?.wait()?;
        let update = |seen: &&Seen| Update {
            history: lock(&seen.state.0.memory).history.clone(),
            length: seen.settings.history_len,
            most_recent: seen.settings.algorithm == AmaxAlgorithm::MostRecent,
        };
        let updates: Vec<_> = seen.iter().map(update).collect();
        // Only while a state has no history must the host see whether this step gave it one.
        let on_host =
            updates.iter().any(|update| update.history.is_none()).then(|| amaxes.to_vec::<f32>()).transpose()?;
        let counts = |index: usize| {
            updates[index].history.is_some() || on_host.as_ref().is_some_and(|amaxes| amaxes[index] > 0.0)
        };
        let histories = scales::update(device, &updates, &amaxes)?.into_iter().enumerate();
        Ok(ScaleUpdates(
            histories
                .filter(|(index, _)| counts(*index))
                .map(|(index, new)| (seen[index].state.clone(), new))
                .collect(),
        ))
    }
}

impl ScaleUpdates {
    pub fn commit(self) {
        for (state, history) in self.0 {
            *lock(&state.0.memory) = Memory { history: Some(history), weight: None };
        }
    }
}
