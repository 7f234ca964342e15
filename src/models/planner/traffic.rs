//! What one rank communicates along each axis of the mesh, in a warm step and its update.

use super::memory::{F32_BYTES, vector_elements};
use super::stage::RankModel;
use crate::comm::Traffic;
use crate::fp8::Recipe;
use crate::optim::MAX_BUCKET_VALUES;
use crate::parallel::{Action, Pass, ShardLevel};
use crate::plan::{Cost, Gathers, calls};

/// The traffic among the data-parallel ranks, by where and when it flows.
#[derive(Default)]
pub(super) struct DataTraffic {
    /// In the shard group, during the passes.
    pub in_passes: Traffic,
    /// In the shard group, at the update.
    pub in_shard_group: Traffic,
    /// Between the copies, at the update.
    pub between_copies: Traffic,
    /// Among all replicas, at the end of the step and at the update.
    pub among_replicas: Traffic,
}

impl DataTraffic {
    pub fn total(&self) -> Traffic {
        self.in_passes + self.in_shard_group + self.between_copies + self.among_replicas
    }
}

fn all_reduce(count: f64, bytes: f64) -> Traffic {
    Traffic { all_reduce: calls(count as u64, bytes), ..Traffic::default() }
}

fn all_gather(count: f64, bytes: f64) -> Traffic {
    Traffic { all_gather: calls(count as u64, bytes), ..Traffic::default() }
}

fn reduce_scatter(count: f64, bytes: f64) -> Traffic {
    Traffic { reduce_scatter: calls(count as u64, bytes), ..Traffic::default() }
}

/// One all-reduce of these `floats`, if there are any.
fn all_reduce_of(floats: f64) -> Traffic {
    all_reduce(f64::from(floats > 0.0), F32_BYTES * floats)
}

/// The ranks of a group that divides the gradients gather their norms, and then agree on the result.
fn gradient_norm(ranks: usize) -> Traffic {
    all_gather(1.0, F32_BYTES * ranks as f64) + all_reduce_of(1.0)
}

impl RankModel<'_> {
    pub fn tensor_traffic(&self, cost: &Cost) -> Traffic {
        let ranks = self.model.workload.ranks;
        if ranks == 1 {
            return Traffic::default();
        }
        let micro_batches = self.layout.micro_batches as u64;
        let mut cost = *cost;
        if self.layout.methods.offloads_parameters && self.layout.level < ShardLevel::Parameters {
            // No cast is cached, so both passes measure the weights.
            cost.weight_amax_count = cost.weight_amax_count.saturating_mul(2 * micro_batches);
        } else if self.layout.level == ShardLevel::Parameters && self.layout.shard_ranks > 1 {
            let further_uses = cost.uncast_gather_amax_count.saturating_mul(2 * micro_batches - 1);
            cost.weight_amax_count = cost.weight_amax_count.saturating_add(further_uses);
        }
        (cost.forward_traffic + cost.backward_traffic).times(micro_batches) + cost.step_traffic() + gradient_norm(ranks)
    }

    pub fn context_traffic(&self, cost: &Cost) -> Traffic {
        if self.model.workload.context_ranks == 1 {
            return Traffic::default();
        }
        let per_micro_batch = cost.forward_context_traffic + cost.backward_context_traffic;
        let norm = all_reduce_of(1.0);
        per_micro_batch.times(self.layout.micro_batches as u64)
            + all_reduce_of(self.context_summed_elements())
            + self.amaxes(cost)
            + norm
    }

    fn amaxes(&self, cost: &Cost) -> Traffic {
        let has_histories = matches!(self.model.workload.recipe, Some(Recipe::Delayed(_)));
        all_reduce_of(if has_histories { cost.history_count as f64 } else { 0.0 })
    }

    /// `cost` is the total of `stage_costs`.
    pub fn data_traffic(&self, cost: &Cost, stage_costs: &[Cost]) -> DataTraffic {
        let layout = &self.layout;
        let mut traffic = DataTraffic::default();
        if layout.data == 1 {
            return traffic;
        }
        let matrices = &cost.matrices;
        let are_matrices_in_buckets = layout.level == ShardLevel::Nothing && !layout.methods.is_one_bit;
        let in_buckets = if are_matrices_in_buckets { cost.parameters as f64 } else { vector_elements(cost) };
        let buckets = all_reduce((in_buckets / MAX_BUCKET_VALUES as f64).ceil(), F32_BYTES * in_buckets);
        let norm = all_reduce_of(1.0);
        traffic.among_replicas = buckets + self.amaxes(cost) + norm;
        if layout.methods.is_one_bit {
            // The signs and the magnitudes go out in a call each, and come back in one.
            let all_to_all = calls(2 * matrices.parameter_count as u64, matrices.one_bit_bytes);
            traffic.among_replicas = traffic.among_replicas
                + Traffic { all_to_all, ..all_gather(matrices.parameter_count, matrices.one_bit_bytes) };
            let variance_ratios = all_reduce(matrices.parameter_count, F32_BYTES * matrices.rows);
            traffic.among_replicas = traffic.among_replicas + variance_ratios;
        }
        if layout.level == ShardLevel::Nothing {
            return traffic;
        }

        // There is a norm for the gradients that the tensor-parallel ranks divide, and one for the others.
        let norms = if self.model.workload.ranks > 1 { 2.0 } else { 1.0 };
        traffic.in_shard_group = all_gather(norms, norms * F32_BYTES * layout.shard_ranks as f64);
        if layout.shard_ranks < layout.data {
            traffic.between_copies = all_reduce(matrices.count, F32_BYTES * matrices.shard_elements);
        }
        if layout.level == ShardLevel::Optimizer {
            traffic.in_shard_group =
                traffic.in_shard_group + reduce_scatter(matrices.count, F32_BYTES * matrices.elements);
        } else {
            traffic.in_passes = self.gradient_reductions(cost).times(layout.micro_batches as u64);
        }
        if layout.level == ShardLevel::Parameters {
            let gathers = self.weight_gathers(cost, stage_costs);
            traffic.in_passes =
                traffic.in_passes + all_gather(gathers.calls, gathers.bytes) + all_reduce_of(matrices.measured_count);
        } else {
            let weight_bytes = self.model.workload.dtype.size() as f64 * matrices.elements;
            traffic.in_shard_group = traffic.in_shard_group + all_gather(matrices.count, weight_bytes);
        }
        traffic
    }

    /// Those of one micro-batch.
    fn gradient_reductions(&self, cost: &Cost) -> Traffic {
        // A tied weight gets a gradient from each of its modules.
        let tied = self.model.tied_embedding.filter(|_| self.layout.pipeline == 1).unwrap_or_default().matrices;
        reduce_scatter(cost.matrices.count + tied.count, F32_BYTES * (cost.matrices.elements + tied.elements))
    }

    /// The times that a step brings a weight together.
    pub fn weight_gathers(&self, cost: &Cost, stage_costs: &[Cost]) -> Gathers {
        let per_micro_batch = cost.matrices.forward_gathers.plus(cost.matrices.backward_gathers, 1.0);
        let all = Gathers::default().plus(per_micro_batch, self.layout.micro_batches as f64);
        // Each further round of micro-batches spares as many.
        let typical = self.typical_micro_batches();
        let spared = self.spared_gathers(stage_costs, typical);
        let per_round = self.spared_gathers(stage_costs, typical + self.layout.pipeline).plus(spared, -1.0);
        let further_rounds = (self.layout.micro_batches - typical) / self.layout.pipeline;
        all.plus(spared, -1.0).plus(per_round, -(further_rounds as f64))
    }

    /// Where one pass ends with the weight that the next begins with, that is not gathered again.
    fn spared_gathers(&self, stage_costs: &[Cost], micro_batches: usize) -> Gathers {
        let mut actions = self.actions(micro_batches);
        actions.retain(|action| action.pass != Pass::Wgrad);
        let spared = |pair: &[Action]| {
            let matrices = &stage_costs[pair[0].stage / self.layout.pipeline].matrices;
            match (pair[0].pass == Pass::Forward, pair[1].pass == Pass::Forward) {
                _ if pair[0].stage != pair[1].stage => None,
                (true, false) => matrices.last,
                (false, true) => matrices.first,
                _ => None,
            }
        };
        actions.windows(2).filter_map(spared).fold(Gathers::default(), |total, end| total.plus(end.shared_gather, 1.0))
    }

    /// Each stage sends a micro-batch's activations to the next, and their gradient to the one before.
    pub fn pipeline_sends(&self) -> Traffic {
        let layer_count = self.model.layers.len();
        let neighbours =
            self.stages.iter().map(|layers| u64::from(layers.start > 0) + u64::from(layers.end < layer_count));
        let messages = self.layout.micro_batches as u64 * neighbours.sum::<u64>();
        let mut tensors = 1;
        let mut bytes = self.model.workload.local_activation_bytes(self.model.hidden_size);
        if let Some(experts) = self.model.experts {
            tensors += 2;
            bytes += 2.0 * F32_BYTES * experts as f64;
        }
        Traffic { send: calls(messages * tensors, messages as f64 * bytes), ..Traffic::default() }
    }

    pub fn pipeline_traffic(&self) -> Traffic {
        if self.layout.pipeline == 1 {
            return Traffic::default();
        }
        self.pipeline_sends() + all_reduce_of(self.tied_elements()) + gradient_norm(self.layout.pipeline)
    }
}
