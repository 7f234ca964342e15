//! `residual + drop_path(dropout(input))`. Without the residual, it is its own backward pass.
//!
//! Each Philox counter gives eight 16-bit numbers, called decisions, and each of those keeps or drops one element.
//! Column `c` of a token takes decision `c % 128 / 16` of the counter `[c / 128 * 16 + c % 16, position, sample]`, so
//! neither the layout, the sharding nor the vector width changes a mask. A sample's path takes decision 0 of the
//! counter `[u32::MAX, 0, sample]`.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::quantize::{Emit, Emitted};
use crate::kernels::random::PhiloxState;
use crate::kernels::tokens::Tokens;
use crate::tensor::Tensor;

/// All that determines a dropout mask, so that the backward pass can compute it again.
#[derive(Clone, Debug)]
pub struct Mask {
    pub philox: PhiloxState,
    /// The probability of dropping an element.
    pub probability: f32,
    /// The probability of dropping a whole sample, which is stochastic depth.
    pub path_probability: f32,
    pub tokens: Tokens,
    /// Where this rank's columns start among all ranks'.
    pub first_column: usize,
    /// For packed tokens, the `I32` offsets of the documents, which are then the samples that drop their paths.
    pub documents: Option<Tensor>,
}

crate::impl_visit_tensors!(Mask {
    documents,
    philox: _,
    probability: _,
    path_probability: _,
    tokens: _,
    first_column: _
});

/// The masked input is rounded to the output's type before the residual is added.
pub fn apply(device: &Device, mask: &Mask, input: &Tensor, residual: Option<&Tensor>, emit: &Emit) -> Result<Emitted> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::apply(cpu, mask, input, residual, emit),
        Backend::Cuda(cuda) => cuda::apply(cuda, mask, input, residual, emit),
    }
}
