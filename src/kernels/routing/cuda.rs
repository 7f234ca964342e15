//! Launches `cuda/routing.cu`.

use super::{BalancingTensors, Sorted, TopK, TopKGradients};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array, Fault};
use crate::kernels::cuda::kernel_argument;
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cuda::{emit_tiles, over_tiles};
use crate::tensor::{DType, Shape, Tensor};

kernel_argument! {
    struct RouterChoices {
        probabilities: Array,
        sigmoid_complements: Array,
        experts: Array,
        weights: Array,
        tokens: usize,
        expert_count: usize,
        top_k: usize,
        scaling_factor: f32,
        is_normalized: bool,
    }

    struct RouterForward {
        logits: Array,
        selection_bias: Array,
        group_scores: Array,
        groups: usize,
        top_groups: usize,
        ranks_by_score: bool,
        choices: RouterChoices,
    }

    struct RouterBackward {
        choices: RouterChoices,
        grad_probabilities: Array,
        grad_weights: Array,
        grad_probabilities_stride: usize,
        grad_logits: Array,
    }

    struct SortByExpert {
        experts: Array,
        offsets: Array,
        tokens_per_expert: Array,
        row_to_slot: Array,
        slot_to_row: Array,
        slot_count: usize,
        expert_count: usize,
        fault: Fault,
    }

    struct BalancingLoss {
        tokens_per_expert: Array,
        probability_sums: Array,
        loss: Array,
        grad_probabilities: Array,
        expert_count: usize,
        top_k: usize,
    }

    struct SelectionBiasChange {
        tokens_per_expert: Array,
        change: Array,
        expert_count: usize,
        rate: f32,
    }

    struct Permute {
        emit: args::Emit,
        tokens: Array,
        row_to_slot: Array,
        weights: Array,
        top_k: usize,
    }

    struct Unpermute {
        emit: args::Emit,
        sorted_rows: Array,
        slot_to_row: Array,
        weights: Array,
        top_k: usize,
    }

    struct SlotDots {
        tokens: Array,
        sorted_rows: Array,
        slot_to_row: Array,
        output: Array,
        slot_count: usize,
        columns: usize,
        top_k: usize,
    }
}

impl From<&TopK> for RouterChoices {
    fn from(choices: &TopK) -> Self {
        Self {
            probabilities: Array::from(&choices.probabilities),
            sigmoid_complements: choices.sigmoid_complements.as_ref().into(),
            experts: Array::from(&choices.experts),
            weights: Array::from(&choices.weights),
            tokens: choices.probabilities.shape().rows(),
            expert_count: choices.probabilities.shape().columns(),
            top_k: choices.rule.top_k,
            scaling_factor: choices.rule.scaling_factor,
            is_normalized: choices.rule.is_normalized,
        }
    }
}

pub fn top_k(cuda: Cuda<'_>, logits: &Tensor, selection_bias: Option<&Tensor>, choices: &TopK) -> Result<()> {
    let limit = choices.rule.group_limit;
    let group_scores =
        limit.map(|limit| Tensor::empty(cuda.device, &[logits.shape().rows(), limit.groups], DType::F32));
    let group_scores = group_scores.transpose()?;
    let arguments = RouterForward {
        logits: logits.into(),
        selection_bias: selection_bias.into(),
        group_scores: group_scores.as_ref().into(),
        groups: limit.map_or(1, |limit| limit.groups),
        top_groups: limit.map_or(1, |limit| limit.top_groups),
        ranks_by_score: choices.rule.ranks_by_score(selection_bias),
        choices: choices.into(),
    };
    cuda.launch(Launch::thread_per_item("routing", "choose", arguments.choices.tokens), &arguments)
}

pub fn top_k_backward(
    cuda: Cuda<'_>,
    choices: &TopK,
    gradients: TopKGradients<'_>,
    grad_logits: &Tensor,
) -> Result<()> {
    let arguments = RouterBackward {
        choices: choices.into(),
        grad_probabilities: gradients.probabilities.into(),
        grad_weights: gradients.weights.into(),
        grad_probabilities_stride: gradients.probabilities_stride(),
        grad_logits: grad_logits.into(),
    };
    cuda.launch(Launch::thread_per_item("routing", "choose_backward", arguments.choices.tokens), &arguments)
}

pub fn sort(cuda: Cuda<'_>, experts: &Tensor, sorted: &Sorted) -> Result<()> {
    let expert_count = sorted.tokens_per_expert.shape()[0];
    let arguments = SortByExpert {
        experts: experts.into(),
        offsets: Array::from(&sorted.offsets),
        tokens_per_expert: Array::from(&sorted.tokens_per_expert),
        row_to_slot: Array::from(&sorted.row_to_slot),
        slot_to_row: Array::from(&sorted.slot_to_row),
        slot_count: sorted.row_to_slot.shape()[0],
        expert_count,
        fault: cuda.into(),
    };
    cuda.launch(Launch::warp_per_item("routing", "sort", expert_count), &arguments)
}

pub fn balancing_loss(cuda: Cuda<'_>, tensors: &BalancingTensors<'_>, top_k: usize) -> Result<()> {
    let arguments = BalancingLoss {
        tokens_per_expert: tensors.tokens_per_expert.into(),
        probability_sums: tensors.probability_sums.into(),
        loss: Array::from(&tensors.loss),
        grad_probabilities: Array::from(&tensors.grad_probabilities),
        expert_count: tensors.tokens_per_expert.shape()[0],
        top_k,
    };
    cuda.launch(Launch::one_thread("routing", "balance"), &arguments)
}

pub fn selection_bias_change(cuda: Cuda<'_>, tokens_per_expert: &Tensor, rate: f32, change: &Tensor) -> Result<()> {
    let arguments = SelectionBiasChange {
        tokens_per_expert: tokens_per_expert.into(),
        change: change.into(),
        expert_count: change.shape()[0],
        rate,
    };
    cuda.launch(Launch::one_thread("routing", "rebalance"), &arguments)
}

pub fn permute(
    cuda: Cuda<'_>,
    tokens: &Tensor,
    sorted: &Sorted,
    weights: Option<&Tensor>,
    shape: &Shape,
) -> Result<Tensor> {
    let arguments = |emit| Permute {
        emit,
        tokens: tokens.into(),
        row_to_slot: Array::from(&sorted.row_to_slot),
        weights: weights.into(),
        top_k: sorted.top_k(),
    };
    let launch = over_tiles("routing", "spread", shape);
    emit_tiles(cuda, launch, shape, &Emit::dense(tokens.dtype()), arguments)?.into_dense()
}

pub fn unpermute(
    cuda: Cuda<'_>,
    sorted_rows: &Tensor,
    sorted: &Sorted,
    weights: Option<&Tensor>,
    shape: &Shape,
) -> Result<Tensor> {
    let arguments = |emit| Unpermute {
        emit,
        sorted_rows: sorted_rows.into(),
        slot_to_row: Array::from(&sorted.slot_to_row),
        weights: weights.into(),
        top_k: sorted.top_k(),
    };
    let launch = over_tiles("routing", "combine", shape);
    emit_tiles(cuda, launch, shape, &Emit::dense(sorted_rows.dtype()), arguments)?.into_dense()
}

pub fn slot_dots(
    cuda: Cuda<'_>,
    tokens: &Tensor,
    sorted_rows: &Tensor,
    sorted: &Sorted,
    output: &Tensor,
) -> Result<()> {
    let slot_count = output.shape().elements();
    let arguments = SlotDots {
        tokens: tokens.into(),
        sorted_rows: sorted_rows.into(),
        slot_to_row: Array::from(&sorted.slot_to_row),
        output: output.into(),
        slot_count,
        columns: sorted_rows.shape().columns(),
        top_k: sorted.top_k(),
    };
    cuda.launch(Launch::warp_per_item("routing", "dots", slot_count), &arguments)
}
