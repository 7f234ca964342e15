//! The memory of one rank: its state, what its passes hold, and what the end of a step holds.

use super::model_costs::NO_RECOMPUTE;
use super::stage::RankModel;
use crate::optim::{MAX_BUCKET_VALUES, MomentType};
use crate::parallel::{Pass, ShardLevel};
use crate::plan::{Choice, Cost};
use crate::train::parameter::{PREFETCHED_WEIGHTS, REDUCTIONS_IN_FLIGHT};

pub(super) const F32_BYTES: f64 = 4.0;

/// The most that a rank's schedule has waiting at once.
#[derive(Clone, Copy)]
pub(super) struct HeldActivations {
    /// Forward passes that wait for their backward pass, in whole micro-batches.
    pub micro_batches: usize,
    /// The share of those that is really there, since an interleaved rank holds some for only a part of its stages.
    share: f64,
    /// Backward passes that wait for their wgrad GEMMs, beside one that is under way. `None` if none are put off.
    deferred: Option<usize>,
}

impl RankModel<'_> {
    pub fn held_activations(&self) -> HeldActivations {
        let actions = self.actions(self.typical_micro_batches());
        let most_open = |opening: Pass, closing: &[Pass]| {
            let counts = actions.iter().scan(0, |count, action| {
                *count = *count + usize::from(action.pass == opening) - usize::from(closing.contains(&action.pass));
                Some(*count)
            });
            counts.max().unwrap_or(0)
        };
        let passes = most_open(Pass::Forward, &[Pass::Backward, Pass::Dgrad]);
        let micro_batches = passes.div_ceil(self.stages.len());
        HeldActivations {
            micro_batches,
            share: passes as f64 / (micro_batches * self.stages.len()) as f64,
            deferred: most_open(Pass::Dgrad, &[Pass::Wgrad]).checked_sub(1),
        }
    }

    /// What a layer, the embeddings or the head hold for each micro-batch in flight, and while they run.
    pub fn memory_of(&self, cost: &Cost, is_layer: bool, held: HeldActivations) -> Choice {
        let mut saved = cost.saved_bytes as f64;
        let mut temporary = cost.temporary_bytes as f64 + self.collective_bytes(cost, is_layer);
        if self.layout.methods.offloads_activations && is_layer {
            // One layer's have returned and the next one's are returning. Each waiting pass keeps its last layer's.
            temporary += saved * (1 + held.micro_batches) as f64;
            saved = 0.0;
        }
        if let Some(deferred) = held.deferred.filter(|_| is_layer) {
            // The pass that is under way turns what it had saved into the operands of its wgrad GEMMs.
            let operands = cost.wgrad_bytes as f64;
            saved += (deferred as f64 * operands + (operands - saved).max(0.0)) / held.micro_batches as f64;
        }
        Choice { time: 0.0, saved_bytes: (saved * held.share) as u64, temporary_bytes: temporary as u64 }
    }

    /// The gathered weights and the whole gradients that exist while a module runs.
    fn collective_bytes(&self, cost: &Cost, is_layer: bool) -> f64 {
        let matrices = &cost.matrices;
        if matrices.largest_elements == 0.0 {
            return 0.0;
        }
        let layer = &self.model.layers[self.stages[0].start][NO_RECOMPUTE].matrices;
        let share_of_layer = |count: usize| (count as f64 / layer.count.max(1.0)).min(1.0);
        let mut bytes = 0.0;
        if self.layout.gathers_weights() {
            bytes += if cost.is_recomputed { matrices.replay_gathers.bytes } else { matrices.largest_gather_bytes };
            let prefetched = share_of_layer(PREFETCHED_WEIGHTS) * layer.forward_gathers.bytes;
            // On a CPU, a gather takes its memory only when it is waited for. Until then it holds the cast of the
            // shard.
            if self.model.workload.is_on_gpu || self.layout.methods.offloads_parameters {
                bytes += prefetched;
            } else if self.model.workload.recipe.is_some() {
                bytes += prefetched / self.layout.shard_ranks as f64;
            }
        }
        if self.layout.level >= ShardLevel::Gradients {
            let in_layers = layer.elements.min((REDUCTIONS_IN_FLIGHT + 1) as f64 * layer.largest_elements);
            // The head's gradient is still in flight in the first layers of the backward pass.
            let with_head =
                self.outer.head.matrices.largest_elements + share_of_layer(REDUCTIONS_IN_FLIGHT) * layer.elements;
            bytes += F32_BYTES * if is_layer { in_layers.max(with_head) } else { matrices.largest_elements };
        }
        bytes
    }

    /// The elements that the rank holds of state that is sharded from `level` on.
    pub fn held_elements(&self, cost: &Cost, level: ShardLevel) -> f64 {
        vector_elements(cost)
            + if self.layout.level >= level { cost.matrices.shard_elements } else { cost.matrices.elements }
    }

    fn weight_bytes(&self, cost: &Cost) -> f64 {
        self.model.workload.dtype.size() as f64 * self.held_elements(cost, ShardLevel::Parameters)
    }

    /// The moments, and any master weights.
    pub fn optimizer_bytes(&self, cost: &Cost) -> f64 {
        let matrices = &cost.matrices;
        let matrix_moments = match self.layout.methods.moment_type {
            MomentType::Fp8 => matrices.fp8_moment_bytes,
            other => other.bytes(1.0, matrices.shard_elements),
        };
        let needs_master_weights = self.model.workload.dtype.size() < size_of::<f32>();
        let master_weights =
            if needs_master_weights { F32_BYTES * self.held_elements(cost, ShardLevel::Optimizer) } else { 0.0 };
        matrix_moments + MomentType::F32.bytes(1.0, vector_elements(cost)) + master_weights
    }

    fn gradient_element_bytes(&self) -> f64 {
        let workload = &self.model.workload;
        if workload.has_f32_gradients { F32_BYTES } else { workload.dtype.size() as f64 }
    }

    /// The elements whose gradients the context-parallel ranks sum, which are those of the layers.
    pub fn context_summed_elements(&self) -> f64 {
        if self.model.workload.context_ranks == 1 {
            return 0.0;
        }
        self.layer_indices()
            .map(|index| self.held_elements(&self.model.layers[index][NO_RECOMPUTE], ShardLevel::Gradients))
            .sum()
    }

    /// The elements of a tied embedding, if this is one of two ranks that sum its gradient.
    pub fn tied_elements(&self) -> f64 {
        let is_end = self.layout.pipeline > 1 && [0, self.layout.pipeline - 1].contains(&self.rank);
        self.model
            .tied_embedding
            .filter(|_| is_end)
            .map_or(0.0, |tied| self.held_elements(&tied, ShardLevel::Gradients))
    }

    /// The elements whose gradients wait in f32 for the end of a step, which sums them over ranks.
    fn partial_sum_elements(&self, cost: &Cost) -> f64 {
        let within_tensor_group = cost.summed_gradient_elements as f64 + cost.partial_gradient_elements as f64;
        within_tensor_group.max(self.context_summed_elements()) + self.tied_elements()
    }

    pub fn resident_bytes(&self, cost: &Cost) -> u64 {
        let methods = &self.layout.methods;
        let mut bytes = self.gradient_element_bytes() * self.held_elements(cost, ShardLevel::Gradients);
        if self.layout.micro_batches > 1 {
            bytes += F32_BYTES * self.partial_sum_elements(cost);
        }
        if !methods.offloads_parameters {
            bytes += self.weight_bytes(cost);
        }
        if !self.layout.gathers_weights() {
            bytes += cost.cast_bytes as f64;
        }
        if !methods.offloads_optimizer {
            bytes += self.optimizer_bytes(cost);
        }
        if self.layout.methods.is_one_bit {
            // The errors of the two compressions.
            bytes += F32_BYTES * cost.matrices.elements * (1.0 + 1.0 / self.layout.data as f64);
        }
        bytes as u64
    }

    pub fn host_bytes(&self, cost: &Cost) -> u64 {
        let methods = &self.layout.methods;
        let held = self.held_activations();
        let activations = cost.saved_bytes as f64 * held.micro_batches as f64 * held.share;
        let parts = [
            (methods.offloads_parameters, self.weight_bytes(cost)),
            (methods.offloads_optimizer, self.optimizer_bytes(cost)),
            (methods.offloads_activations, activations),
        ];
        parts.into_iter().filter(|&(is_offloaded, _)| is_offloaded).map(|(_, bytes)| bytes).sum::<f64>() as u64
    }

    /// The most that the end of a step and the update hold beyond [`Self::resident_bytes`].
    pub fn update_bytes(&self, cost: &Cost) -> u64 {
        let layout = &self.layout;
        let matrices = &cost.matrices;
        // The sums over the ranks, and the new gradients, which replace the old only once nothing can fail.
        let mut finishing = (F32_BYTES + self.gradient_element_bytes()) * self.partial_sum_elements(cost);
        if layout.micro_batches == 1 {
            // The partial sums are then not resident. They take the place of activations during the backward pass.
            finishing += F32_BYTES * self.partial_sum_elements(cost);
        }

        let largest_bytes = F32_BYTES * matrices.largest_elements;
        let averaging = if layout.data == 1 {
            0.0
        } else if layout.methods.is_one_bit {
            // The temporaries of one matrix's step.
            6.0 * largest_bytes
        } else if layout.level == ShardLevel::Nothing {
            // Five buffers are alive at most: one bucket with its sum and its mean, and the next bucket with its sum.
            let bucket_values = (cost.largest_parameter as f64).max(MAX_BUCKET_VALUES as f64);
            F32_BYTES * (3.0 * cost.parameters as f64).min(5.0 * bucket_values)
        } else if layout.level == ShardLevel::Parameters {
            2.0 * largest_bytes / layout.shard_ranks as f64
        } else {
            // Two matrices are reduce-scattered or gathered at a time.
            2.0 * largest_bytes
        };

        let mut updating = 0.0;
        if layout.methods.offloads_optimizer {
            // The state of two matrices is on the device at a time.
            updating = 2.0 * self.optimizer_bytes(cost) * matrices.largest_elements / matrices.elements.max(1.0);
        }
        finishing.max(averaging).max(updating) as u64
    }
}

pub(super) fn vector_elements(cost: &Cost) -> f64 {
    (cost.parameters as f64 - cost.matrices.elements).max(0.0)
}
