//! Mixture-of-experts routing: the top-k choice, the sort by expert, the balancing loss, and permuting tokens.
//!
//! A slot is one of a token's `top_k` choices, numbered `token * top_k + k`. A sorted row is a slot's place after the
//! sort by expert.

mod cpu;
mod cpu_top_k;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Shape, Tensor};

/// Added to a sum of scores before it divides them, as in DeepSeek-V3, since all of them may have underflowed.
const SUM_EPSILON: f32 = 1e-20;

/// How a router turns its logits into the experts' scores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scoring {
    /// A softmax over all experts.
    #[default]
    Softmax,
    /// The sigmoid of each logit, as in DeepSeek-V3.
    Sigmoid,
}

/// The experts form `groups` equal runs, and a token chooses only from its `top_groups` best ones. A group's score is
/// the sum of its two best biased scores.
#[derive(Clone, Copy, Debug)]
pub struct GroupLimit {
    pub groups: usize,
    pub top_groups: usize,
}

/// How a token's logits become its experts and their weights.
#[derive(Clone, Copy, Debug)]
pub struct TopKRule {
    pub top_k: usize,
    pub scoring: Scoring,
    pub group_limit: Option<GroupLimit>,
    /// Whether a token's weights are divided by their sum.
    pub is_normalized: bool,
    /// What the weights are multiplied by after that. It is positive.
    pub scaling_factor: f32,
}

impl TopKRule {
    /// The `top_k` largest of a softmax, normalised.
    pub fn new(top_k: usize) -> Self {
        Self { top_k, scoring: Scoring::Softmax, group_limit: None, is_normalized: true, scaling_factor: 1.0 }
    }

    /// Whether experts are ranked by their biased scores. Otherwise the logits give the same order, without the ties
    /// that underflow and saturation make.
    fn ranks_by_score(&self, selection_bias: Option<&Tensor>) -> bool {
        selection_bias.is_some() || self.group_limit.is_some()
    }
}

/// Each token's best experts in falling order. Ties go to the lower number, and NaN comes last.
#[derive(Clone, Debug)]
pub struct TopK {
    /// `[tokens, experts]` in f32: the scores, divided by their sum over all experts.
    pub probabilities: Tensor,
    /// Under sigmoid scoring, one minus each score, which is the derivative of its logarithm.
    sigmoid_complements: Option<Tensor>,
    /// `[tokens, top_k]` in `I32`.
    pub experts: Tensor,
    /// `[tokens, top_k]` in f32: the chosen experts' scores, normalised and scaled as the rule says.
    pub weights: Tensor,
    rule: TopKRule,
}

/// A stable sort of the slots by their experts.
#[derive(Clone, Debug)]
pub struct Sorted {
    /// `[experts + 1]` in `I32`: where each expert's sorted rows start.
    pub offsets: Tensor,
    /// `[experts]` in f32: how many slots each expert has.
    pub tokens_per_expert: Tensor,
    /// `[slots]` in `I32`: the slot of each sorted row.
    pub row_to_slot: Tensor,
    /// `[tokens, top_k]` in `I32`: the sorted row of each slot.
    pub slot_to_row: Tensor,
}

impl Sorted {
    fn top_k(&self) -> usize {
        self.slot_to_row.shape()[1]
    }
}

/// The f32 gradients of [`TopK`].
#[derive(Clone, Copy)]
struct TopKGradients<'a> {
    probabilities: Option<&'a Tensor>,
    weights: Option<&'a Tensor>,
}

impl TopKGradients<'_> {
    /// The row stride of `probabilities`. It is zero if all tokens share one row.
    fn probabilities_stride(self) -> usize {
        match self.probabilities {
            Some(gradient) if gradient.shape().rows() > 1 => gradient.shape().columns(),
            _ => 0,
        }
    }
}

/// The auxiliary load-balancing loss, in f32.
pub struct BalancingLoss {
    pub value: Tensor,
    /// `[experts]`: the loss's derivative with respect to a token's probability of each expert, the same for all
    /// tokens.
    pub derivative: Tensor,
}

/// The inputs and outputs of [`load_balancing_loss`], in f32. All but the loss have an element for each expert.
struct BalancingTensors<'a> {
    tokens_per_expert: &'a Tensor,
    probability_sums: &'a Tensor,
    loss: Tensor,
    grad_probabilities: Tensor,
}

/// The router's forward pass, from `[tokens, experts]` logits.
///
/// `selection_bias` is `[experts]` in f32. It is added to the scores for the choice, but not for the weights.
pub fn top_k(device: &Device, logits: &Tensor, selection_bias: Option<&Tensor>, rule: TopKRule) -> Result<TopK> {
    let tokens = logits.shape().rows();
    let per_expert = || Tensor::empty(device, &[tokens, logits.shape().columns()], DType::F32);
    let mut choices = TopK {
        probabilities: per_expert()?,
        sigmoid_complements: (rule.scoring == Scoring::Sigmoid).then(per_expert).transpose()?,
        experts: Tensor::empty(device, &[tokens, rule.top_k], DType::I32)?,
        weights: Tensor::empty(device, &[tokens, rule.top_k], DType::F32)?,
        rule,
    };
    match device.backend() {
        Backend::Cpu(cpu) => cpu_top_k::forward(cpu, logits, selection_bias, &mut choices)?,
        Backend::Cuda(cuda) => cuda::top_k(cuda, logits, selection_bias, &choices)?,
    }
    Ok(choices)
}

/// The logits' gradient. All gradients are f32, and that of the probabilities may be one row for all tokens.
pub fn top_k_backward(
    device: &Device,
    choices: &TopK,
    grad_probabilities: Option<&Tensor>,
    grad_weights: Option<&Tensor>,
) -> Result<Tensor> {
    let gradients = TopKGradients { probabilities: grad_probabilities, weights: grad_weights };
    let mut grad_logits = Tensor::empty(device, choices.probabilities.shape(), DType::F32)?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu_top_k::backward(cpu, choices, gradients, &mut grad_logits)?,
        Backend::Cuda(cuda) => cuda::top_k_backward(cuda, choices, gradients, &grad_logits)?,
    }
    Ok(grad_logits)
}

/// Sorts the slots by `experts`, which is `[tokens, top_k]`. An expert outside `0..expert_count` gives an
/// `Error::Data`.
pub fn sort(device: &Device, experts: &Tensor, expert_count: usize) -> Result<Sorted> {
    let indices = |shape: &[usize]| Tensor::empty(device, shape, DType::I32);
    let mut sorted = Sorted {
        offsets: indices(&[expert_count + 1])?,
        tokens_per_expert: Tensor::empty(device, &[expert_count], DType::F32)?,
        row_to_slot: indices(&[experts.shape().elements()])?,
        slot_to_row: indices(&[experts.shape().rows(), experts.shape().columns()])?,
    };
    match device.backend() {
        Backend::Cpu(_) => cpu::sort(experts, &mut sorted)?,
        Backend::Cuda(cuda) => cuda::sort(cuda, experts, &sorted)?,
    }
    Ok(sorted)
}

/// The auxiliary loss, from each expert's token count and the sum of its probabilities over all tokens.
pub fn load_balancing_loss(
    device: &Device,
    tokens_per_expert: &Tensor,
    probability_sums: &Tensor,
    top_k: usize,
) -> Result<BalancingLoss> {
    let mut tensors = BalancingTensors {
        tokens_per_expert,
        probability_sums,
        loss: Tensor::empty(device, &[], DType::F32)?,
        grad_probabilities: Tensor::empty(device, tokens_per_expert.shape(), DType::F32)?,
    };
    match device.backend() {
        Backend::Cpu(_) => cpu::balancing_loss(&mut tensors, top_k)?,
        Backend::Cuda(cuda) => cuda::balancing_loss(cuda, &tensors, top_k)?,
    }
    Ok(BalancingLoss { value: tensors.loss, derivative: tensors.grad_probabilities })
}

/// The selection bias's change in loss-free balancing, in f32: `rate` for each expert with fewer tokens than the mean,
/// and `-rate` for each with more.
pub fn selection_bias_change(device: &Device, tokens_per_expert: &Tensor, rate: f32) -> Result<Tensor> {
    let mut change = Tensor::empty(device, tokens_per_expert.shape(), DType::F32)?;
    match device.backend() {
        Backend::Cpu(_) => cpu::selection_bias_change(tokens_per_expert, rate, &mut change)?,
        Backend::Cuda(cuda) => cuda::selection_bias_change(cuda, tokens_per_expert, rate, &change)?,
    }
    Ok(change)
}

/// Each sorted row becomes its token's row, times its slot's f32 weight if there are weights.
pub fn permute(device: &Device, tokens: &Tensor, sorted: &Sorted, weights: Option<&Tensor>) -> Result<Tensor> {
    let shape = Shape::new(&[sorted.row_to_slot.shape()[0], tokens.shape().columns()])?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::permute(cpu, tokens, sorted, weights, &shape),
        Backend::Cuda(cuda) => cuda::permute(cuda, tokens, sorted, weights, &shape),
    }
}

/// Each token becomes the sum of its slots' sorted rows, times their weights if there are weights.
pub fn unpermute(device: &Device, sorted_rows: &Tensor, sorted: &Sorted, weights: Option<&Tensor>) -> Result<Tensor> {
    let shape = sorted.slot_to_row.shape().with_columns(sorted_rows.shape().columns())?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::unpermute(cpu, sorted_rows, sorted, weights, &shape),
        Backend::Cuda(cuda) => cuda::unpermute(cuda, sorted_rows, sorted, weights, &shape),
    }
}

/// For each slot, the f32 dot product of its token's row and its sorted row. That gives the gradient of its weight.
pub fn slot_dots(device: &Device, tokens: &Tensor, sorted_rows: &Tensor, sorted: &Sorted) -> Result<Tensor> {
    let mut output = Tensor::empty(device, sorted.slot_to_row.shape(), DType::F32)?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::slot_dots(cpu, tokens, sorted_rows, sorted, &mut output)?,
        Backend::Cuda(cuda) => cuda::slot_dots(cuda, tokens, sorted_rows, sorted, &output)?,
    }
    Ok(output)
}
