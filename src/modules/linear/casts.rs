//! The quantisers of one pass of a linear or a grouped linear, as its traffic plan and its recipe call for them.

use std::sync::Arc;

use super::traffic::{LocalPart, TrafficPlan};
use crate::comm::{Group, Parallel};
use crate::error::Result;
use crate::fp8::{AmaxLog, Health, Recipe, RecipeQuantizer, Role, ScalingState, SequenceShards};
use crate::kernels::quantize::fp4::RandomNumbers;
use crate::kernels::random::{Key, PhiloxState};
use crate::tensor::Usage;
use crate::train::Context;

/// How a forward pass cast. Its backward pass follows this, whatever its own context says.
#[derive(Clone, Debug)]
pub struct SavedCastSettings {
    recipe: Option<Recipe>,
    is_training: bool,
    sequence_axis: usize,
    random_numbers: Option<RandomNumbers>,
}

/// What the casts of one forward or backward pass have in common.
pub struct CastSettings<'a> {
    cx: &'a Context,
    recipe: Option<Recipe>,
    /// Absent unless the pass trains, since nothing else may change an amax history.
    amax_log: Option<Arc<AmaxLog>>,
    /// Absent in a cast that repeats one that has been counted.
    health: Option<&'a Health>,
    sequence_axis: usize,
    /// For the gradient's stochastic rounding.
    random_numbers: Option<RandomNumbers>,
    needs_dgrad: bool,
    pub needs_wgrad: bool,
}

impl<'a> CastSettings<'a> {
    /// `state` is any of the linear's, and says whether it is kept out of FP8.
    pub fn forward(cx: &'a Context, state: &ScalingState, is_weight_frozen: bool) -> Self {
        let recipe = if state.is_kept_out_of_fp8() { None } else { cx.recipe() };
        Self {
            cx,
            recipe: if cx.is_batch_invariant() { recipe.map(Recipe::batch_invariant) } else { recipe },
            amax_log: cx.amax_log(),
            health: cx.health(),
            sequence_axis: cx.batch().layout().sequence_axis(),
            random_numbers: None,
            needs_dgrad: cx.saves(),
            needs_wgrad: cx.saves() && !is_weight_frozen,
        }
    }

    /// The next random numbers of the linear with `key`, if its gradient will be rounded stochastically.
    ///
    /// The forward pass draws them, so that a recomputation draws the same.
    pub fn draw_random_numbers(&self, key: Key) -> Option<RandomNumbers> {
        self.recipe.filter(|recipe| recipe.rounds_stochastically())?;
        let PhiloxState { key, step } = self.cx.next_philox_state(key)?;
        Some(RandomNumbers { step: Some(step), ..RandomNumbers::new(key) })
    }

    /// What the backward pass must know of this forward pass.
    pub fn saved(&self, random_numbers: Option<RandomNumbers>) -> SavedCastSettings {
        let Self { recipe, sequence_axis, .. } = *self;
        SavedCastSettings { recipe, is_training: self.cx.is_training(), sequence_axis, random_numbers }
    }

    pub fn backward(
        cx: &'a Context,
        operation: &str,
        saved: &SavedCastSettings,
        is_weight_frozen: bool,
    ) -> Result<Self> {
        let amax_log = if saved.is_training { Some(cx.step(operation)?.amax_log()) } else { None };
        Ok(Self {
            cx,
            recipe: saved.recipe,
            amax_log,
            health: cx.health(),
            sequence_axis: saved.sequence_axis,
            random_numbers: saved.random_numbers.clone(),
            needs_dgrad: true,
            needs_wgrad: !is_weight_frozen,
        })
    }

    /// Whether the cast of a borrowed weight is saved for backward. Without a recipe there is none to save.
    pub fn keeps_borrowed_weight_cast(&self) -> bool {
        self.recipe.is_some() && !self.cx.recasts_borrowed_weights()
    }

    /// Whether a sharded or offloaded weight is saved for backward, which spares its second gather.
    pub fn keeps_gathered_weight(&self) -> bool {
        self.cx.is_replay()
    }

    /// The copies of the weight that a forward pass needs, if it can read the weight again for backward.
    pub fn weight_usage(&self) -> Usage {
        if self.keeps_gathered_weight() { Usage::BOTH } else { Usage::ROWWISE }
    }

    /// These settings for a cast that repeats one of the forward pass, which has recorded the amax already.
    pub fn without_recording(self) -> Self {
        Self { amax_log: None, health: None, ..self }
    }

    /// The quantiser for the operand that `state` belongs to, or nothing if the pass runs in high precision.
    pub fn quantizer(&self, state: &ScalingState, plan: &TrafficPlan, parallel: &Parallel) -> Option<RecipeQuantizer> {
        let recipe = self.recipe?;
        let role = state.role();
        let is_weight = role == Role::Weight;
        let is_sharded = plan.local_part(role) != LocalPart::Whole;
        let is_other_wgrad_operand_gathered = match role {
            Role::Input => plan.is_gathered(Role::Gradient),
            Role::Weight => false,
            Role::Gradient => plan.is_gathered(Role::Input),
        };
        let shards = SequenceShards { axis: self.sequence_axis, ranks: parallel.group().size() };
        Some(RecipeQuantizer {
            recipe,
            state: state.clone(),
            usage: Usage { rowwise: true, columnwise: if is_weight { self.needs_dgrad } else { self.needs_wgrad } },
            amax_log: self.amax_log.clone(),
            health: self.health.cloned(),
            tensor_group: if is_sharded { self.cx.group(parallel.group()) } else { Group::default() },
            context_group: if is_weight { Group::default() } else { self.cx.group(parallel.context()) },
            is_gathered: plan.is_gathered(role),
            wgrad_shards: is_other_wgrad_operand_gathered.then_some(shards),
            random_numbers: self.random_numbers.clone(),
        })
    }
}
