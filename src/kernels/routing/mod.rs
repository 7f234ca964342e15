//! Mixture-of-experts routing: the top-k choice, the sort by expert, the balancing loss, and permuting tokens.
//!
//! A slot is one of a token's `top_k` choices, numbered `token * top_k + k`. A sorted row is a slot's place after the
//! sort by expert.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Shape, Tensor};

/// Each token's softmax, and its most likely experts in falling order. Ties go to the lower number, and NaN comes last.
#[derive(Clone, Debug)]
pub struct TopK {
    /// `[tokens, experts]` in f32.
    pub probabilities: Tensor,
    /// `[tokens, top_k]` in `I32`.
    pub experts: Tensor,
    /// `[tokens, top_k]` in f32: the chosen experts' probabilities.
    pub weights: Tensor,
    /// Whether a token's weights are divided by their sum.
    pub is_normalized: bool,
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
pub fn softmax_top_k(device: &Device, logits: &Tensor, top_k: usize, is_normalized: bool) -> Result<TopK> {
    let tokens = logits.shape().rows();
    let mut choices = TopK {
        probabilities: Tensor::empty(device, &[tokens, logits.shape().columns()], DType::F32)?,
        experts: Tensor::empty(device, &[tokens, top_k], DType::I32)?,
        weights: Tensor::empty(device, &[tokens, top_k], DType::F32)?,
        is_normalized,
    };
    match device.backend() {
        Backend::Cpu(cpu) => cpu::softmax_top_k(cpu, logits, &mut choices)?,
        Backend::Cuda(cuda) => cuda::softmax_top_k(cuda, logits, &choices)?,
    }
    Ok(choices)
}

/// The logits' gradient. All gradients are f32, and that of the probabilities may be one row for all tokens.
pub fn softmax_top_k_backward(
    device: &Device,
    choices: &TopK,
    grad_probabilities: Option<&Tensor>,
    grad_weights: Option<&Tensor>,
) -> Result<Tensor> {
    let gradients = TopKGradients { probabilities: grad_probabilities, weights: grad_weights };
    let mut grad_logits = Tensor::empty(device, choices.probabilities.shape(), DType::F32)?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::softmax_top_k_backward(cpu, choices, gradients, &mut grad_logits)?,
        Backend::Cuda(cuda) => cuda::softmax_top_k_backward(cuda, choices, gradients, &grad_logits)?,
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
