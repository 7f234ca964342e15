//! What the ranks tell each other's hosts before an update.
//!
//! Ranks that update with different settings, or from different weights, would drift apart without a word.

use std::collections::BTreeMap;
use std::fmt::Debug;

use serde::{Deserialize, Serialize};

use super::initial_weights;
use crate::comm::{Group, Settings};
use crate::error::{Result, ensure};
use crate::train::{Parameter, Spread};

/// What one rank knows of the optimiser's gradients, or what all do together.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct GradientStatus {
    pub has_gradient: bool,
    /// Whether there is a reason to think that an update without a gradient is meant.
    pub may_lack_gradient: bool,
}

#[derive(Serialize, Deserialize)]
struct Message {
    /// Each value by its name.
    settings: BTreeMap<String, String>,
    status: GradientStatus,
    /// Of the weights that are the same on all ranks of the group. It is empty after the first update.
    signs: Vec<u64>,
}

/// How a message shows a setting that can be turned off.
pub(super) fn describe_optional(value: Option<impl Debug>) -> String {
    value.map_or("off".to_owned(), |value| format!("{value:?}"))
}

/// How a message shows a value for each parameter. Neighbours with the same value are counted, which keeps it short.
pub(super) fn describe_each(values: &[f32]) -> String {
    let describe = |run: &[f32]| format!("{:?} for {} parameters", run[0], run.len());
    values.chunk_by(|left, right| left == right).map(describe).collect::<Vec<_>>().join(", then ")
}

/// One rank's side of the comparison.
#[derive(Default)]
pub(super) struct Comparison<'a> {
    pub operation: &'a str,
    pub settings: Settings,
    pub status: GradientStatus,
    /// The parameters whose values are compared. Reading them waits for the device.
    pub parameters: &'a [Parameter],
    /// The data-parallel ranks.
    pub replicas: Group,
}

impl Comparison<'_> {
    /// Fails if a rank of `groups` differs from this one. Otherwise it returns the status over all of them.
    ///
    /// It goes through all groups in any case, so that no other rank is left waiting.
    pub fn run(self, groups: &[Group]) -> Result<GradientStatus> {
        let label = format!("the settings of {}", self.operation);
        let mut status = self.status;
        let mut result = Ok(());
        for group in groups {
            let replicated = self.replicated_over(group);
            let signs =
                replicated.iter().copied().map(initial_weights::signs).collect::<Result<_>>().unwrap_or_else(|cause| {
                    result = result.clone().and(Err(cause));
                    Vec::new()
                });
            let settings = self.settings.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
            let messages = group.all_gather_object(&label, &Message { settings, status, signs })?;

            status.has_gradient = messages.iter().any(|message| message.status.has_gradient);
            status.may_lack_gradient = messages.iter().any(|message| message.status.may_lack_gradient);
            result = result.and_then(|()| self.check_messages(group, &messages, &replicated));
        }
        result.map(|()| status)
    }

    /// The parameters that train, and of which every rank of `group` holds the same part.
    fn replicated_over(&self, group: &Group) -> Vec<&Parameter> {
        let is_replicated = |parameter: &&Parameter| {
            let placement = parameter.placement();
            let spans_group = *group == self.replicas || placement.groups().any(|other| other == group);
            spans_group && matches!(placement.spread(group), Spread::Replicated | Spread::Summed)
        };
        self.parameters.iter().filter(|parameter| !parameter.is_frozen()).filter(is_replicated).collect()
    }

    /// Compares every rank's message with the first's. The signs are those of `replicated`.
    fn check_messages(&self, group: &Group, messages: &[Message], replicated: &[&Parameter]) -> Result<()> {
        let operation = self.operation;
        let axis = group.axis();
        let members = if *group == self.replicas { "replicas" } else { "ranks" };
        let Some(first) = messages.first() else { return Ok(()) };
        for (rank, other) in messages.iter().enumerate() {
            for ((name, value), other_value) in first.settings.iter().zip(other.settings.values()) {
                ensure!(
                    value == other_value,
                    Config,
                    operation,
                    "{name} is {value} on rank 0 of {axis:?}, but {other_value} on rank {rank}; give all ranks the same"
                );
            }
            for ((signs, other_signs), parameter) in first.signs.iter().zip(&other.signs).zip(replicated) {
                ensure!(
                    signs == other_signs,
                    Config,
                    operation,
                    "the ranks disagree: {members} 0 and {rank} of {axis:?} have different initial values of {}; \
                     give every rank the same seed",
                    parameter.path()
                );
            }
        }
        Ok(())
    }
}
