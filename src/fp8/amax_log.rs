//! The amaxes that one step measures under delayed scaling, and how its end turns them into new histories.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::{AmaxAlgorithm, DelayedScaling, Format, ScaleGroups, ScalingState};
use crate::comm::{Group, Reduction};
use crate::device::Device;
use crate::error::{Result, error};
use crate::kernels::quantize::{self, Emit};
use crate::kernels::scales::{self, HistoryUpdate};
use crate::sync::lock;
use crate::tensor::{DType, Shape, Tensor};

/// What one step has measured so far, by the id of each scaling state.
///
/// A hash map would free the amaxes in a random order, and the memory pool's layout would then differ from run to run.
#[derive(Default)]
pub(crate) struct AmaxLog(Mutex<BTreeMap<u64, LoggedAmaxes>>);

struct LoggedAmaxes {
    state: ScalingState,
    settings: HistorySettings,
    /// One f32 scalar for each cast.
    amaxes: Vec<Tensor>,
}

/// What the update of a history needs to know of the recipe.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct HistorySettings {
    length: usize,
    /// Whether the newest amax sets the scale, and not the largest.
    uses_most_recent: bool,
}

/// New histories, held back until nothing else in the step can fail.
#[must_use]
pub(crate) struct ScaleUpdates(Vec<NewHistory>);

struct NewHistory {
    state: ScalingState,
    history: Tensor,
}

impl AmaxLog {
    pub(super) fn record(&self, state: &ScalingState, settings: DelayedScaling, amax: Tensor) {
        let settings = HistorySettings {
            length: settings.history_len,
            uses_most_recent: settings.algorithm == AmaxAlgorithm::MostRecent,
        };
        let new_entry = || LoggedAmaxes { state: state.clone(), settings, amaxes: Vec::new() };
        lock(&self.0).entry(state.id()).or_insert_with(new_entry).amaxes.push(amax);
    }

    /// Measures `input` for calibration. Its amax will be the only entry in the history of `state`.
    pub fn calibrate(&self, state: &ScalingState, input: &Tensor) -> Result<()> {
        let measured = quantize::quantize(input.device(), input, &Emit { amax: true, ..Emit::dense(input.dtype()) })?;
        let settings = DelayedScaling::new(Format::default()).history_len(1);
        self.record(state, settings, measured.amax.expect("an amax was asked for"));

        // Calibration may read any number of batches, so only the largest amax so far is kept.
        let mut log = lock(&self.0);
        let amaxes = &mut log.get_mut(&state.id()).expect("it has just been recorded").amaxes;
        if amaxes.len() > 1 {
            *amaxes = vec![scales::reduce_amaxes(input.device(), &[&amaxes[..]])?.view(0, Shape::SCALAR)];
        }
        Ok(())
    }

    /// Forgets what has been recorded for `state`.
    pub fn discard(&self, state: &ScalingState) {
        lock(&self.0).remove(&state.id());
    }

    /// Whether some state has no history yet. The end of the step must then read its amax back from the device.
    pub fn has_state_without_history(&self) -> bool {
        lock(&self.0).values().any(|logged| logged.state.stored_history().is_none())
    }

    /// Fails if an amax was recorded for a state that the model's visitor did not reach.
    pub fn check_reached(&self, is_reached: impl Fn(u64) -> bool) -> Result<()> {
        let log = lock(&self.0);
        let missed = log.values().filter(|logged| !is_reached(logged.state.id()));
        match missed.map(|logged| logged.state.path()).min() {
            Some(path) => Err(error!(State, "finish", "{path} was cast in this step, but the model does not visit it")),
            None => Ok(()),
        }
    }

    /// The new histories of `states`. `attempt` is the number that tags the step's collectives.
    ///
    /// States that the same ranks share are updated together: with one kernel, and with one all-reduce in each of their
    /// groups and among the data-parallel `replicas`.
    pub fn updates(
        &self,
        device: &Device,
        attempt: u64,
        replicas: &Group,
        states: &[ScalingState],
    ) -> Result<ScaleUpdates> {
        let mut remaining: Vec<_> = states.iter().collect();
        let mut histories = Vec::new();
        while let Some(&first) = remaining.first() {
            let batch: Vec<_> = remaining.extract_if(.., |state| state.groups() == first.groups()).collect();
            let ScaleGroups { tensor, context } = first.groups();
            let shard_groups = [tensor.in_step(attempt), context.in_step(attempt)];
            histories.extend(self.new_histories(device, &shard_groups, &replicas.in_step(attempt), &batch)?);
        }
        Ok(ScaleUpdates(histories))
    }

    fn new_histories(
        &self,
        device: &Device,
        shard_groups: &[Group],
        replicas: &Group,
        states: &[&ScalingState],
    ) -> Result<Vec<NewHistory>> {
        let log = lock(&self.0);

        // A state is updated on every replica if any of them used it.
        let local_settings = states.iter().map(|state| Some(log.get(&state.id())?.settings)).collect();
        let mut used_states = Vec::new();
        let mut updates = Vec::new();
        for (&state, settings) in states.iter().zip(settings_of_any_replica(replicas, local_settings)?) {
            if let Some(HistorySettings { length, uses_most_recent }) = settings {
                used_states.push(state);
                updates.push(HistoryUpdate {
                    history: state.stored_history(),
                    length,
                    wants_most_recent: uses_most_recent,
                });
            }
        }
        if used_states.is_empty() {
            return Ok(Vec::new());
        }

        // Each state's amax is the largest of all its casts on all ranks. A replica that did not use it offers zero.
        let has_unused = used_states.iter().any(|state| !log.contains_key(&state.id()));
        let zero = if has_unused { Some(Tensor::zeros(device, &[], DType::F32)?) } else { None };
        let amaxes_of = |state: &&ScalingState| log.get(&state.id()).map_or(zero.as_slice(), |logged| &logged.amaxes);
        let lists: Vec<_> = used_states.iter().map(amaxes_of).collect();
        let groups: Vec<_> = shard_groups.iter().chain([replicas]).filter(|group| group.size() > 1).collect();
        // An amax of zero starts no history. Only while a state has none must the host therefore read the amaxes.
        let has_new_state = updates.iter().any(|update| update.history.is_none());
        let mut amaxes = lists.concat();
        let mut host_amaxes = Vec::new();
        if amaxes.len() > lists.len() || !groups.is_empty() || has_new_state {
            let mut reduced = scales::reduce_amaxes(device, &lists)?;
            for group in groups {
                reduced = group.all_reduce(&reduced, Reduction::Max)?.wait()?;
            }
            if has_new_state {
                host_amaxes = reduced.to_vec::<f32>()?;
            }
            amaxes = (0..lists.len()).map(|index| reduced.view(index, Shape::SCALAR)).collect();
        }

        let mut histories = Vec::new();
        for (index, history) in scales::update(device, &updates, &amaxes)?.into_iter().enumerate() {
            if updates[index].history.is_some() || host_amaxes[index] > 0.0 {
                histories.push(NewHistory { state: used_states[index].clone(), history });
            }
        }
        Ok(histories)
    }
}

/// Each state's settings from the first replica that used it, given those of this replica.
fn settings_of_any_replica(
    replicas: &Group,
    local: Vec<Option<HistorySettings>>,
) -> Result<Vec<Option<HistorySettings>>> {
    if replicas.size() == 1 {
        return Ok(local);
    }
    let by_replica = replicas.all_gather_object(&format!("the use of {} scales", local.len()), &local)?;
    let first_used = |index| by_replica.iter().find_map(|settings| *settings.get::<usize>(index)?);
    Ok((0..local.len()).map(first_used).collect())
}

impl ScaleUpdates {
    pub fn commit(self) {
        for NewHistory { state, history } in self.0 {
            state.set_history(Some(history));
        }
    }
}
