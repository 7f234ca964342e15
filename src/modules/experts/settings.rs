//! The options of routing, which a router's builder and [`Experts`](super::Experts) share.

use crate::error::{Result, ensure};
use crate::kernels::routing::{GroupLimit, Scoring, TopKRule};
use crate::ops::Permutation;

#[derive(Clone, Debug)]
pub(super) struct RoutingSettings {
    pub experts: usize,
    pub rule: TopKRule,
    /// Whether the logits have a trained bias.
    pub has_bias: bool,
    pub has_selection_bias: bool,
}

impl RoutingSettings {
    /// The `top_k` largest of a softmax, normalised, without any bias.
    pub fn new(experts: usize, top_k: usize) -> Self {
        Self { experts, rule: TopKRule::new(top_k), has_bias: false, has_selection_bias: false }
    }

    /// Whether the logits are not rounded to the model's dtype. DeepSeek-V3 keeps them in f32, because its choice
    /// hangs on small differences between scores that the selection bias has evened out.
    pub fn has_f32_logits(&self) -> bool {
        self.rule.scoring == Scoring::Sigmoid
    }

    pub fn check(&self, name: &str) -> Result<()> {
        let experts = self.experts;
        let TopKRule { top_k, group_limit, scaling_factor, .. } = self.rule;
        let limit = Permutation::MAX_EXPERTS;
        ensure!((1..=limit).contains(&experts), Config, name, "there are {experts} experts; use 1 to {limit}");
        ensure!((1..=experts).contains(&top_k), Config, name, "top_k is {top_k}; use 1 to the {experts} experts");
        ensure!(
            scaling_factor.is_finite() && scaling_factor > 0.0,
            Config,
            name,
            "the scaling factor is {scaling_factor}; use a positive, finite one"
        );

        let Some(GroupLimit { groups, top_groups }) = group_limit else { return Ok(()) };
        ensure!(experts.is_multiple_of(groups), Config, name, "{experts} experts do not divide into {groups} groups");
        ensure!(
            (1..=groups).contains(&top_groups),
            Config,
            name,
            "top_groups is {top_groups}; use 1 to the {groups} groups"
        );
        let candidates = experts / groups * top_groups;
        ensure!(
            top_k <= candidates,
            Config,
            name,
            "top_k is {top_k}, but the {top_groups} chosen groups have only {candidates} experts; choose more groups"
        );
        Ok(())
    }
}

/// Defines the builder methods for the [`RoutingSettings`] in the field `routing`.
macro_rules! routing_setters {
    () => {
        $crate::modules::setters! {
            /// How the logits become scores. Under a sigmoid they stay in f32 whatever the dtype. Default: softmax.
            scoring: $crate::modules::Scoring => routing.rule.scoring;
            /// Whether each token's `top_k` weights are rescaled to sum to one. Default: yes.
            normalize: bool => routing.rule.is_normalized;
            /// What the weights are multiplied by after that. It must be positive and finite. Default: 1.
            scaling_factor: f32 => routing.rule.scaling_factor;
            /// Whether the router has the f32 parameter `selection_bias`, which is added to the scores for the choice
            /// of experts, but not for their weights. It starts at zero and is always frozen:
            /// [`Router::update_selection_bias`](crate::modules::Router::update_selection_bias) moves it. Default: no.
            selection_bias: bool => routing.has_selection_bias;
        }

        /// Divides the experts into `groups` equal runs, and lets a token choose only from its `top_groups` best. A
        /// group's score is the sum of its two best scores, with any selection bias. Default: no limit.
        pub fn group_limit(mut self, groups: usize, top_groups: usize) -> Self {
            self.routing.rule.group_limit = Some($crate::kernels::routing::GroupLimit { groups, top_groups });
            self
        }
    };
}
pub(super) use routing_setters;
