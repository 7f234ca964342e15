//! What the ranks compare when a run's first step finishes.
//!
//! A difference is most likely a mistake, such as one process that was given another seed or did not resume. But it
//! need not make the results wrong, so it is only warned of.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::comm::Group;
use crate::error::{Result, warn};

const NAME: &str = "finish";

/// One rank's first step.
#[derive(Serialize, Deserialize)]
pub(super) struct FirstStep {
    pub recipe: String,
    /// The paths of the linears that are kept out of FP8.
    pub kept_out_of_fp8: BTreeSet<String>,
    /// The steps before it, which a checkpoint has restored.
    pub finished_steps: u64,
    /// The keys of the dropout modules that ran. They follow from the scope's seed.
    pub dropout_keys: BTreeSet<u64>,
}

impl FirstStep {
    /// Warns, on the first rank of `group`, of each way in which another rank's step differs.
    ///
    /// Tensor-parallel ranks draw the masks of one sequence together, whereas replicas may well have their own seeds.
    pub fn compare_over(&self, group: &Group, is_tensor_parallel: bool) -> Result<()> {
        let steps = group.all_gather_object("the first step's settings", self)?;
        if group.rank() > 0 {
            return Ok(());
        }
        let axis = group.axis();
        let first_rank_where = |differs: &dyn Fn(&Self) -> bool| steps.iter().position(differs);

        if let Some(rank) = first_rank_where(&|other| other.recipe != self.recipe) {
            let (own, other) = (&self.recipe, &steps[rank].recipe);
            warn(NAME, format_args!("rank 0 of {axis:?} has the recipe {own}, but rank {rank} has {other}"));
        }
        if let Some(rank) = first_rank_where(&|other| other.kept_out_of_fp8 != self.kept_out_of_fp8) {
            let paths: Vec<_> = self.kept_out_of_fp8.symmetric_difference(&steps[rank].kept_out_of_fp8).collect();
            warn(NAME, format_args!("only one of ranks 0 and {rank} of {axis:?} keeps {paths:?} out of FP8"));
        }
        if let Some(rank) = first_rank_where(&|other| other.finished_steps != self.finished_steps) {
            let (own, other) = (self.finished_steps, steps[rank].finished_steps);
            warn(NAME, format_args!("rank 0 of {axis:?} has finished {own} steps, but rank {rank} has {other}"));
        }
        if is_tensor_parallel && let Some(rank) = first_rank_where(&|other| other.dropout_keys != self.dropout_keys) {
            let advice = "give every rank's Scope the same seed";
            warn(NAME, format_args!("ranks 0 and {rank} of {axis:?} draw different dropout masks; {advice}"));
        }
        Ok(())
    }
}
