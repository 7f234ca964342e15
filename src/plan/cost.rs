//! The operations, memory and traffic of one module, and how those of several add up.

use super::Workload;
use super::matrices::MatrixCosts;
use crate::comm::{Count, Traffic};

/// What the busiest rank needs for one micro-batch of a warm training step. Counts stop at `u64::MAX`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Cost {
    /// The forward pass's operations: two for each multiply-add of its GEMMs and of attention, less those that a causal
    /// mask or a window hides.
    pub forward_flops: f64,
    /// The backward pass's operations. They include any part of the forward pass that is recomputed.
    pub backward_flops: f64,
    /// The number of parameter elements that this rank holds.
    pub parameters: u64,
    /// The memory that those elements take.
    pub parameter_bytes: u64,
    /// The weights' FP8 casts, which all micro-batches share.
    pub cast_bytes: u64,
    /// What the forward pass keeps for the backward pass.
    pub saved_bytes: u64,
    /// An estimate of the most that either pass holds beyond that, its inputs and outputs included.
    pub temporary_bytes: u64,
    /// The forward pass's collectives in the tensor-parallel group.
    pub forward_traffic: Traffic,
    /// The backward pass's collectives in the tensor-parallel group.
    pub backward_traffic: Traffic,
    /// The collectives of each pass in the context-parallel group.
    pub(crate) forward_context_traffic: Traffic,
    pub(crate) backward_context_traffic: Traffic,
    pub(crate) matrices: MatrixCosts,
    /// The operands of the wgrad GEMMs, which a zero-bubble pipeline keeps until it runs them.
    pub(crate) wgrad_bytes: u64,
    /// Whether the backward pass runs GEMMs of the forward pass again.
    pub(crate) is_recomputed: bool,
    /// The number of parameter elements whose gradients the end of a step sums.
    pub(crate) summed_gradient_elements: u64,
    /// The number of further elements whose gradients wait in f32 for the end of a step. They are those of projections
    /// with replicated key/value heads.
    pub(crate) partial_gradient_elements: u64,
    /// The number of gradient elements that the end of a step sends to the ranks that replicate the same heads.
    pub(crate) replicated_head_traffic: u64,
    /// The number of amax histories that the end of a step updates.
    pub(crate) history_count: u64,
    /// How many of those the tensor-parallel ranks share.
    pub(crate) shared_history_count: u64,
    /// The number of weights whose amax is all-reduced when they are cast.
    pub(crate) weight_amax_count: u64,
    /// How many of those are gathered in high precision if they are sharded, and so are measured at each use.
    pub(crate) uncast_gather_amax_count: u64,
    /// The number of elements in the largest parameter.
    pub(crate) largest_parameter: u64,
}

/// `count` calls that move `bytes` in all.
pub fn calls(count: u64, bytes: f64) -> Count {
    Count { calls: count, bytes: bytes as u64 }
}

impl Cost {
    /// The cost of this module with `next` after it.
    #[must_use]
    pub fn then(self, next: Self) -> Self {
        let sum = |field: fn(&Self) -> u64| field(&self).saturating_add(field(&next));
        Self {
            forward_flops: self.forward_flops + next.forward_flops,
            backward_flops: self.backward_flops + next.backward_flops,
            parameters: sum(|cost| cost.parameters),
            parameter_bytes: sum(|cost| cost.parameter_bytes),
            cast_bytes: sum(|cost| cost.cast_bytes),
            saved_bytes: sum(|cost| cost.saved_bytes),
            // What the next one saves does not exist while this one runs.
            temporary_bytes: self.temporary_bytes.saturating_sub(next.saved_bytes).max(next.temporary_bytes),
            forward_traffic: self.forward_traffic + next.forward_traffic,
            backward_traffic: self.backward_traffic + next.backward_traffic,
            forward_context_traffic: self.forward_context_traffic + next.forward_context_traffic,
            backward_context_traffic: self.backward_context_traffic + next.backward_context_traffic,
            matrices: self.matrices.then(next.matrices),
            wgrad_bytes: sum(|cost| cost.wgrad_bytes),
            is_recomputed: self.is_recomputed || next.is_recomputed,
            summed_gradient_elements: sum(|cost| cost.summed_gradient_elements),
            partial_gradient_elements: sum(|cost| cost.partial_gradient_elements),
            replicated_head_traffic: sum(|cost| cost.replicated_head_traffic),
            history_count: sum(|cost| cost.history_count),
            shared_history_count: sum(|cost| cost.shared_history_count),
            weight_amax_count: sum(|cost| cost.weight_amax_count),
            uncast_gather_amax_count: sum(|cost| cost.uncast_gather_amax_count),
            largest_parameter: self.largest_parameter.max(next.largest_parameter),
        }
    }

    /// The tensor-parallel traffic that comes once in a step, however many micro-batches it has: summed gradients,
    /// and the amaxes of weights and of delayed scales.
    pub fn step_traffic(&self) -> Traffic {
        // Each weight's amax has a call of its own. All gradients share one, and all histories another.
        let batched_calls = u64::from(self.summed_gradient_elements > 0) + u64::from(self.shared_history_count > 0);
        let count = self.weight_amax_count.saturating_add(batched_calls);
        let floats =
            self.weight_amax_count as f64 + self.summed_gradient_elements as f64 + self.shared_history_count as f64;
        let head_floats = self.replicated_head_traffic;
        let all_to_all = calls(u64::from(head_floats > 0), 4.0 * head_floats as f64);
        Traffic { all_reduce: calls(count, 4.0 * floats), all_to_all, ..Traffic::default() }
    }

    pub(crate) fn from_activation_bytes(saved_bytes: f64, temporary_bytes: f64) -> Self {
        Self { saved_bytes: saved_bytes as u64, temporary_bytes: temporary_bytes as u64, ..Self::default() }
    }

    /// This linear's cost without its weight, which is tied to another module and counted there.
    pub(crate) fn sharing_its_weight(self, workload: &Workload) -> Self {
        let weight = workload.parameter(self.largest_parameter as f64, false);
        Self {
            parameters: self.parameters.saturating_sub(weight.parameters),
            parameter_bytes: self.parameter_bytes.saturating_sub(weight.parameter_bytes),
            matrices: self.matrices.without_state(),
            summed_gradient_elements: if self.summed_gradient_elements >= weight.parameters {
                self.summed_gradient_elements - weight.parameters
            } else {
                self.summed_gradient_elements
            },
            ..self
        }
    }

    /// This cost with `bytes` more held throughout, such as a skip connection's gradient.
    pub(crate) fn with_extra_temporary(self, bytes: f64) -> Self {
        Self { temporary_bytes: self.temporary_bytes.saturating_add(bytes as u64), ..self }
    }

    /// This cost under recompute: only `input_bytes` are saved, and the backward pass first runs the forward pass
    /// again.
    pub(crate) fn recomputed(self, input_bytes: f64) -> Self {
        let peak = self.saved_bytes.saturating_add(self.temporary_bytes);
        Self {
            backward_flops: self.backward_flops + self.forward_flops,
            backward_traffic: self.backward_traffic + self.forward_traffic,
            backward_context_traffic: self.backward_context_traffic + self.forward_context_traffic,
            matrices: self.matrices.with_backward_gathers(self.matrices.replay_gathers),
            is_recomputed: self.matrices.count > 0.0,
            saved_bytes: input_bytes as u64,
            temporary_bytes: peak.saturating_sub(input_bytes as u64),
            ..self
        }
    }
}
