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
use crate::tensor::{DType, Operand, Shape, Tensor};

/// The amax history of one operand of one linear. Cloning shares it.
#[derive(Clone)]
pub struct ScalingState(Arc<Inner>);

struct Inner {
    id: u64,
    path: String,
    role: Role,
    /// The tensor-parallel and the context-parallel ranks, which share the scale.
    groups: [Group; 2],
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
    pub(crate) fn new(path: String, role: Role, groups: [Group; 2]) -> Self {
        Self(Arc::new(Inner { id: unique_id(), path, role, groups, memory: Mutex::default() }))
    }

    /// The linear's path and the operand, such as `mlp.fc1_input_scaling`.
    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// The operand.
    pub fn role(&self) -> Role {
        self.0.role
    }

    /// The amaxes of past steps, newest first. A step that did not use the operand, or saw only zeros, leaves none.
    pub fn history(&self) -> Result<Vec<f32>> {
        let values = self.stored_history().map_or(Ok(Vec::new()), |history| history.to_vec())?;
        Ok(values.into_iter().skip(1).take_while(|&amax| amax > 0.0).collect())
    }

    /// The amax that the next delayed scale comes from, once a step has left one.
    pub fn amax(&self) -> Result<Option<f32>> {
        self.basis().as_ref().map(Tensor::to_scalar).transpose()
    }

    pub(crate) fn set_amax(&self, device: &Device, amax: f32) -> Result<()> {
        ensure!(amax.is_finite() && amax > 0.0, Config, self.path(), "the amax is {amax}; use a positive number");
        self.restore(Some(Tensor::from_slice(device, &[2], &[amax; 2])?));
        Ok(())
    }

    /// In the scale kernel's layout.
    pub(crate) fn stored_history(&self) -> Option<Tensor> {
        lock(&self.0.memory).history.clone()
    }

    pub(crate) fn restore(&self, history: Option<Tensor>) {
        *lock(&self.0.memory) = Memory { history, weight: None };
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn groups(&self) -> &[Group; 2] {
        &self.0.groups
    }

    pub(crate) fn basis(&self) -> Option<Tensor> {
        self.stored_history().map(|history| history.view(0, Shape::SCALAR))
    }

    /// The history, and the codes of the cached cast.
    pub(crate) fn memory(&self) -> [Option<Tensor>; 2] {
        let memory = lock(&self.0.memory);
        let codes = memory.weight.as_ref().and_then(|cast| cast.operand.quantized()?.rowwise());
        [memory.history.clone(), codes.map(|fp8| fp8.codes().clone())]
    }

    pub(super) fn weight_cast(&self) -> Option<WeightCast> {
        lock(&self.0.memory).weight.clone()
    }

    pub(super) fn keep_weight_cast(&self, cast: Option<WeightCast>) {
        lock(&self.0.memory).weight = cast;
    }
}

/// Whether two readings of [`ScalingState::basis`] give one scale. Any change makes a new tensor.
pub(crate) fn is_same_basis(a: Option<&Tensor>, b: Option<&Tensor>) -> bool {
    a.zip(b).map_or(a.is_none() && b.is_none(), |(a, b)| a.aliases(b))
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

    /// Whether the step's end must ask the device if some state gets its first history.
    pub fn awaits_history(&self) -> bool {
        lock(&self.0).values().any(|seen| seen.state.stored_history().is_none())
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

    /// The new histories of `states` in the step with this `attempt`. Those that the same ranks share take one kernel,
    /// and one collective for each of their groups and for the data-parallel `replicas`.
    pub fn updates(
        &self,
        device: &Device,
        attempt: u64,
        replicas: &Group,
        states: &[ScalingState],
    ) -> Result<ScaleUpdates> {
        let (mut rest, mut all): (Vec<_>, _) = (states.iter().collect(), Vec::new());
        while let Some(&first) = rest.first() {
            let alike: Vec<_> = rest.extract_if(.., |state| state.groups() == first.groups()).collect();
            let [tensor, context] = first.groups();
            all.extend(
                self.updates_of(device, [tensor, context, replicas].map(|group| group.in_step(attempt)), &alike)?.0,
            );
        }
        Ok(ScaleUpdates(all))
    }

    fn updates_of(&self, device: &Device, groups: [Group; 3], states: &[&ScalingState]) -> Result<ScaleUpdates> {
        let log = lock(&self.0);
        let [.., replicas] = &groups;
        let own: Vec<_> = states.iter().map(|state| log.get(&state.id())).collect();
        let (seen, updates): (Vec<_>, Vec<_>) = settings_anywhere(replicas, &own)?
            .into_iter()
            .enumerate()
            .filter_map(|(index, settings)| {
                let (length, most_recent) = settings?;
                Some((index, Update { history: states[index].stored_history(), length, most_recent }))
            })
            .unzip();
        if seen.is_empty() {
            return Ok(ScaleUpdates(Vec::new()));
        }
        let zero = seen
            .iter()
            .any(|&index| own[index].is_none())
            .then(|| Tensor::zeros(device, &[], DType::F32))
            .transpose()?;
        let lists: Vec<_> = seen.iter().map(|&index| own[index].map_or(zero.as_slice(), |seen| &seen.amaxes)).collect();
        let reduce = |amaxes, group: &Group| group.all_reduce(&amaxes, Reduction::Max)?.wait();
        let amaxes = groups.iter().try_fold(scales::largest_of_each(device, &lists)?, reduce)?;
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
                .map(|(index, new)| (states[seen[index]].clone(), new))
                .collect(),
        ))
    }
}

/// Each state's history length and whether its newest amax counts alone, from the first replica that used it.
fn settings_anywhere(replicas: &Group, own: &[Option<&Seen>]) -> Result<Vec<Option<(usize, bool)>>> {
    let settings = |seen: &Seen| (seen.settings.history_len, seen.settings.algorithm == AmaxAlgorithm::MostRecent);
    let own: Vec<_> = own.iter().map(|seen| seen.map(settings)).collect();
    if replicas.size() == 1 {
        return Ok(own);
    }
    let all = replicas.exchange_values(&format!("the use of {} scales", own.len()), &own)?;
    Ok((0..own.len()).map(|index| all.iter().find_map(|theirs| *theirs.get(index)?)).collect())
}

impl ScaleUpdates {
    pub fn commit(self) {
        self.0.into_iter().for_each(|(state, history)| state.restore(Some(history)));
    }
}
