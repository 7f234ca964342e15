//! When to run work as it comes, when to capture it, and when to replay it.

use std::fmt;

use super::{Spread, Visitor};
use crate::error::{Result, ensure};
use crate::kernels::replay::{Captured, place_of};
use crate::tensor::Tensor;

/// Each holds the memory of a whole step.
const MOST_GRAPHS: usize = 4;

/// All that a recording takes for granted: shapes, addresses and flags.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Premises(pub Vec<u64>);

impl Premises {
    pub fn of_inputs(mut self, inputs: &[Tensor]) -> Self {
        for input in inputs {
            let kind = [input.dtype() as usize, input.shape().len()];
            self.0.extend(kind.iter().chain(input.shape().iter()).map(|&size| size as u64));
        }
        self
    }

    /// What inference reads of a model on a GPU. A weight's cached cast stands for its version and its scale.
    pub fn of_inference(mut self, model: &Visitor) -> Self {
        for parameter in &model.parameters {
            self.0.extend(parameter.weight_identity());
        }
        self.0.extend(model.states.iter().flat_map(|state| state.memory().map(|tensor| place_of(tensor.as_ref()))));
        self
    }
}

/// Replaying skips the host, which is where ranks agree.
pub(crate) fn check_one_rank(model: &Visitor) -> Result<()> {
    let mut spreads = model.parameters.iter().flat_map(|parameter| parameter.placement().spreads());
    let has_experts = spreads.any(|(_, spread)| matches!(spread, Spread::Owned(_)));
    ensure!(
        !has_experts,
        Config,
        "Graph",
        "expert parallelism copies its token counts to the host, so no graph can hold it"
    );
    let shared = super::step::groups_of(model).into_iter().find(|group| group.size() > 1);
    ensure!(shared.is_none(), Config, "Graph", "a graph takes one rank, but the model is spread over {shared:?}");
    Ok(())
}

/// The premises under which work has run and changed none of them, each with its graph once it has come again.
pub(crate) struct Replays<T = Captured> {
    /// The one that was met last comes last.
    known: Vec<(Premises, Option<T>)>,
    pub launches: u64,
}

impl<T> Default for Replays<T> {
    fn default() -> Self {
        Self { known: Vec::new(), launches: 0 }
    }
}

impl<T> Replays<T> {
    /// The graph for `premises`, if they are known.
    pub fn find(&mut self, premises: &Premises, capture: impl FnOnce() -> Result<T>) -> Result<Option<&mut T>> {
        let Some(index) = self.known.iter().position(|known| known.0 == *premises) else { return Ok(None) };
        let graph = self.known.remove(index).1.map_or_else(capture, Ok)?;
        self.known.push((premises.clone(), Some(graph)));
        self.launches += 1;
        Ok(self.known.last_mut().and_then(|known| known.1.as_mut()))
    }

    pub fn remember(&mut self, premises: Premises) {
        self.known.drain(..(self.known.len() + 1).saturating_sub(MOST_GRAPHS));
        self.known.push((premises, None));
    }
}

impl<T> fmt::Debug for Replays<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Replays({} launched)", self.launches)
    }
}
