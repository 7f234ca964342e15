//! What a linear or a grouped linear costs. The traffic is that of the plan that the passes carry out.

use super::traffic::{Gather, LocalPart, Reduce, ReturnedInput, TrafficPlan};
use crate::comm::Traffic;
use crate::fp8::Role;
use crate::plan::{Cost, Matrix, WeightUse, Workload, calls};
use crate::tensor::Usage;
use crate::train::ReplicatedHeads;

/// The sizes of a linear over all ranks.
pub struct LinearSizes {
    pub in_features: usize,
    /// The output features of each segment. Column parallelism shards each segment on its own.
    pub segments: Vec<usize>,
    pub has_bias: bool,
    pub replicated_heads: Option<ReplicatedHeads>,
}

/// The sizes of a grouped linear over all ranks.
pub struct GroupedLinearSizes {
    pub groups: usize,
    pub in_features: usize,
    pub out_features: usize,
    pub has_bias: bool,
    /// The number of groups that each token is sent to.
    pub rows_per_token: usize,
}

pub fn linear_cost(workload: &Workload, plan: &TrafficPlan, sizes: &LinearSizes) -> Cost {
    // What the busiest rank holds.
    let features =
        |split, size: usize| if split == LocalPart::ByFeature { workload.largest_shard(size) } else { size as f64 };
    let tokens = |split| if split == LocalPart::ByToken { workload.local_tokens(0) } else { workload.tokens() };
    let input = Matrix { rows: tokens(plan.input), columns: features(plan.input, sizes.in_features) };
    let out_features = match &sizes.replicated_heads {
        Some(heads) => heads.local_parts(workload.ranks).map(|part| part.rows as f64).sum(),
        None => sizes.segments.iter().map(|&size| features(plan.output, size)).sum(),
    };
    let output = Matrix { rows: tokens(plan.output), columns: out_features };
    let weight = Matrix { rows: output.columns, columns: input.columns };

    let pricing = TrafficPricing { workload, plan };
    let mut forward_traffic = pricing.gather_for_gemm(plan.input_gather, Role::Input, input.columns);
    // After a gather in high precision every rank has the whole input, and so the same amax. But with block scales
    // each also casts its shard, for wgrad.
    let has_blocks = workload.cast_description(Role::Input).is_some_and(|cast| cast.format.has_blocks());
    if plan.input_gather != Gather::BeforeCast || has_blocks {
        forward_traffic = forward_traffic + pricing.amax_all_reduce(Role::Input);
    }
    if plan.returned_input == ReturnedInput::FromExtraGather {
        forward_traffic = forward_traffic + pricing.gather(Gather::BeforeCast, Role::Input, input.columns);
    }
    forward_traffic = forward_traffic + pricing.reduce_product(plan.output_reduce, output.columns);

    let saved_input_gather = pricing.gather(plan.saved_input_gather, Role::Input, input.columns);
    let backward_traffic = pricing.amax_all_reduce(Role::Gradient)
        + saved_input_gather
        + pricing.gather_for_gemm(plan.grad_output_gather, Role::Gradient, output.columns)
        + pricing.reduce(plan.grad_returned_input_reduce, input.columns)
        + pricing.reduce_product(plan.grad_input_reduce, input.columns);

    // The backward pass needs the most memory: both gradients, the cast, and the buffers of its collectives.
    let unreduced_grad_input =
        if plan.grad_input_reduce == Reduce::None { 0.0 } else { workload.full_activation_bytes(input.columns) };
    let gathered = saved_input_gather + pricing.gather(plan.grad_output_gather, Role::Gradient, output.columns);
    let collective_bytes = gathered.all_gather.bytes as f64 + unreduced_grad_input;
    let temporary_bytes = workload.dense_bytes(output)
        + workload.cast_bytes(Role::Gradient, output)
        + collective_bytes
        + workload.dense_bytes(input);
    let saved_bytes = workload.operand_bytes(Role::Input, input, Usage::COLUMNWISE);

    // The GEMM of a sharded weight sees all tokens.
    let gemm_tokens = input.rows.max(output.rows);
    let forward_flops = 2.0 * gemm_tokens * input.columns * output.columns;
    let history_count = workload.histories_per_linear();
    let weight_amax_count = pricing.amax_all_reduce(Role::Weight).all_reduce.calls;
    let gemms = Cost {
        forward_flops,
        backward_flops: 2.0 * forward_flops,
        cast_bytes: workload.cast_bytes(Role::Weight, weight) as u64,
        forward_traffic,
        backward_traffic,
        forward_context_traffic: workload.context_amax_traffic(Role::Input),
        backward_context_traffic: workload.context_amax_traffic(Role::Gradient),
        wgrad_bytes: wgrad_bytes(
            workload,
            Matrix { rows: gemm_tokens, ..input },
            Matrix { rows: gemm_tokens, ..output },
        ),
        history_count,
        shared_history_count: if workload.ranks > 1 { history_count } else { 0 },
        weight_amax_count,
        uncast_gather_amax_count: if workload.gathers_codes(weight.rows, Usage::BOTH) { 0 } else { weight_amax_count },
        ..Cost::from_activation_bytes(saved_bytes, temporary_bytes)
    };

    // Ranks that apply the same parameter to different tokens must sum its gradient.
    let is_bias_summed = plan.output == LocalPart::ByToken;
    let is_weight_summed = is_bias_summed && plan.weight == LocalPart::Whole;
    let weight_cost = workload.matrix(weight, WeightUse::Linear, is_weight_summed);
    let bias_cost = workload.parameter(if sizes.has_bias { output.columns } else { 0.0 }, is_bias_summed);
    let mut parameters = weight_cost.then(bias_cost);
    if let Some(heads) = &sizes.replicated_heads {
        let replicated = heads.local_parts(workload.ranks).filter(|part| part.is_replicated);
        let replicated_rows: f64 = replicated.map(|part| part.rows as f64).sum();
        let elements_per_row = weight.columns + f64::from(sizes.has_bias);
        parameters.partial_gradient_elements = parameters.parameters;
        parameters.replicated_head_traffic = (heads.copies as f64 * replicated_rows * elements_per_row) as u64;
    }
    parameters.then(gemms)
}

/// The ranks share out the groups, and every group is taken to get the same number of rows.
///
/// Its plan is [`TrafficPlan::LOCAL`], so it has no traffic. The mixture of experts around it moves the tokens.
pub fn grouped_linear_cost(workload: &Workload, sizes: &GroupedLinearSizes) -> Cost {
    let local_groups = workload.largest_shard(sizes.groups);
    let all_rows = workload.tokens() * sizes.rows_per_token as f64;
    let has_all_rows = !workload.shards_sequence && workload.ranks > 1;
    let rows = if has_all_rows { all_rows } else { all_rows * local_groups / sizes.groups as f64 };
    let input = Matrix { rows, columns: sizes.in_features as f64 };
    let output = Matrix { rows, columns: sizes.out_features as f64 };
    let weight = Matrix { rows: output.columns, columns: input.columns };

    let both_gradients = Matrix { rows, columns: input.columns + output.columns };
    let temporary_bytes = workload.dense_bytes(both_gradients) + workload.cast_bytes(Role::Gradient, output);
    let saved_bytes = workload.operand_bytes(Role::Input, input, Usage::COLUMNWISE);
    // The grouped cast writes no transposed copy.
    let weight_cast_bytes = workload.transposed_copies(false).cast_bytes(Role::Weight, weight);
    let forward_flops = 2.0 * rows * input.columns * output.columns;
    let history_count = workload.histories_per_linear() * sizes.groups as u64;
    let gemms = Cost {
        forward_flops,
        backward_flops: 2.0 * forward_flops,
        cast_bytes: (local_groups * weight_cast_bytes) as u64,
        wgrad_bytes: wgrad_bytes(workload, input, output),
        history_count,
        shared_history_count: if workload.ranks > 1 { history_count } else { 0 },
        ..Cost::from_activation_bytes(saved_bytes, temporary_bytes)
    };

    let is_summed = false;
    let weights = Matrix { rows: local_groups * weight.rows, ..weight };
    let biases = workload.parameter(if sizes.has_bias { weights.rows } else { 0.0 }, is_summed);
    workload.matrix(weights, WeightUse::Experts(local_groups), is_summed).then(biases).then(gemms)
}

fn wgrad_bytes(workload: &Workload, input: Matrix, grad_output: Matrix) -> u64 {
    let bytes = |role, matrix| workload.operand_bytes(role, matrix, Usage::COLUMNWISE);
    (bytes(Role::Input, input) + bytes(Role::Gradient, grad_output)) as u64
}

/// Turns the steps of a plan into calls and bytes.
struct TrafficPricing<'a> {
    workload: &'a Workload,
    plan: &'a TrafficPlan,
}

impl TrafficPricing<'_> {
    fn gather(&self, gather: Gather, role: Role, features: f64) -> Traffic {
        let bytes = match gather {
            Gather::None => return Traffic::default(),
            Gather::BeforeCast => self.workload.full_activation_bytes(features),
            Gather::AfterCast(usage) => self.workload.gathered_operand_bytes(role, features, usage),
        };
        Traffic { all_gather: calls(1, bytes), ..Traffic::default() }
    }

    /// [`Self::gather`] for an fprop or a dgrad. Under overlap, the first rank sends its shard to each other rank.
    fn gather_for_gemm(&self, gather: Gather, role: Role, features: f64) -> Traffic {
        let Some(usage) = self.plan.overlapped_gather(gather) else { return self.gather(gather, role, features) };
        let workload = self.workload;
        let shard_bytes =
            workload.operand_bytes(role, Matrix { rows: workload.local_tokens(0), columns: features }, usage);
        // Each copy of block-scaled codes is one tensor, and its scales are another.
        let has_blocks = workload.cast_description(role).is_some_and(|cast| cast.format.has_blocks());
        let tensors = if has_blocks { 2 * (u64::from(usage.rowwise) + u64::from(usage.columnwise)) } else { 1 };
        Traffic { send: calls(tensors, shard_bytes), ..Traffic::default() }.times(workload.ranks as u64 - 1)
    }

    /// [`Self::reduce`] of the result of an fprop or a dgrad.
    fn reduce_product(&self, reduce: Reduce, features: f64) -> Traffic {
        if self.plan.overlaps_reduce(reduce) {
            self.workload.product_reduce_traffic(features)
        } else {
            self.reduce(reduce, features)
        }
    }

    fn reduce(&self, reduce: Reduce, features: f64) -> Traffic {
        let call = calls(1, self.workload.full_activation_bytes(features));
        match reduce {
            Reduce::None => Traffic::default(),
            Reduce::AllReduce => Traffic { all_reduce: call, ..Traffic::default() },
            Reduce::ReduceScatter => Traffic { reduce_scatter: call, ..Traffic::default() },
        }
    }

    fn amax_all_reduce(&self, role: Role) -> Traffic {
        let is_sharded = self.plan.local_part(role) != LocalPart::Whole;
        if is_sharded { self.workload.amax_traffic(role, self.plan.is_gathered(role)) } else { Traffic::default() }
    }
}
