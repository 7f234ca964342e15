//! Choosing experts, sorting tokens by them, and moving rows there and back. A slot is one of a token's choices.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Shape, Tensor};

/// Each token's softmax, and its most likely experts in falling order. Ties go to the lower number, and NaN comes last.
#[derive(Clone, Debug)]
pub struct Choices {
    /// `[tokens, experts]` in f32.
    pub probabilities: Tensor,
    /// `[tokens, top_k]` in `I32`.
    pub experts: Tensor,
    /// Their probabilities, which are divided by their sum if it `normalizes`.
    pub weights: Tensor,
    pub normalizes: bool,
}

/// The slots in the order of their experts, and otherwise in their own.
#[derive(Clone, Debug)]
pub struct Sorted {
    pub offsets: Tensor,
    /// Of each expert's slots, in f32.
    pub counts: Tensor,
    /// The slot of each sorted row.
    pub slots: Tensor,
    /// `[tokens, top_k]`: the sorted row of each slot.
    pub places: Tensor,
}

macro_rules! on_backend {
    ($device:expr, $kernel:ident($($argument:expr),+)) => {
        match $device.backend() {
            Backend::Cpu(cpu) => cpu::$kernel(cpu, $($argument),+),
            Backend::Cuda(cuda) => cuda::$kernel(cuda, $($argument),+),
        }
    };
}

pub fn choose(device: &Device, logits: &Tensor, top_k: usize, normalizes: bool) -> Result<Choices> {
    let tokens = logits.shape().rows();
    let count = logits.shape().columns();
    let new = |columns, dtype| Tensor::empty(device, &[tokens, columns], dtype);
    let mut choices = Choices {
        probabilities: new(count, DType::F32)?,
        experts: new(top_k, DType::I32)?,
        weights: new(top_k, DType::F32)?,
        normalizes,
    };
    on_backend!(device, choose(logits, &mut choices)).map(|()| choices)
}

/// The logits' gradient. All gradients are f32, and that of the probabilities may be one row for all tokens.
pub fn choose_backward(
    device: &Device,
    choices: &Choices,
    of_probabilities: Option<&Tensor>,
    of_weights: Option<&Tensor>,
) -> Result<Tensor> {
    let mut gradient = Tensor::empty(device, choices.probabilities.shape(), DType::F32)?;
    let stride = of_probabilities.map_or(0, |given| if given.shape().rows() > 1 { given.shape().columns() } else { 0 });
    on_backend!(device, choose_backward(choices, (of_probabilities, stride), of_weights, &mut gradient))
        .map(|()| gradient)
}

/// An expert that is not below `count` is a data error.
pub fn sort(device: &Device, experts: &Tensor, count: usize) -> Result<Sorted> {
    let indices = |shape: &[usize]| Tensor::empty(device, shape, DType::I32);
    let mut sorted = Sorted {
        offsets: indices(&[count + 1])?,
        counts: Tensor::empty(device, &[count], DType::F32)?,
        slots: indices(&[experts.shape().elements()])?,
        places: indices(&[experts.shape().rows(), experts.shape().columns()])?,
    };
    on_backend!(device, sort(experts, &mut sorted)).map(|()| sorted)
}

/// The balancing loss and its slope in each probability, from each expert's slots and its sum of probabilities.
pub fn balance(device: &Device, [counts, sums]: [&Tensor; 2], top_k: usize) -> Result<[Tensor; 2]> {
    let mut results = [Tensor::empty(device, &[], DType::F32)?, Tensor::empty(device, counts.shape(), DType::F32)?];
    on_backend!(device, balance([counts, sums], top_k, &mut results)).map(|()| results)
}

/// For each sorted row, its token's row times any f32 weight of its slot.
pub fn spread(device: &Device, tokens: &Tensor, sorted: &Sorted, weights: Option<&Tensor>) -> Result<Tensor> {
    let shape = Shape::new(&[sorted.slots.shape()[0], tokens.shape().columns()])?;
    on_backend!(device, spread(tokens, sorted, weights, &shape))
}

/// For each token, the sum of its slots' rows times any weights.
pub fn combine(device: &Device, rows: &Tensor, sorted: &Sorted, weights: Option<&Tensor>) -> Result<Tensor> {
    let shape = sorted.places.shape().with_columns(rows.shape().columns())?;
    on_backend!(device, combine(rows, sorted, weights, &shape))
}

/// For each slot, the f32 dot product of its token's row and its sorted row.
pub fn dots(device: &Device, [tokens, rows]: [&Tensor; 2], sorted: &Sorted) -> Result<Tensor> {
    let mut dots = Tensor::empty(device, sorted.places.shape(), DType::F32)?;
    on_backend!(device, dots([tokens, rows], sorted, &mut dots)).map(|()| dots)
}
