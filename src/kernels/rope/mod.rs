//! Rotary position embedding of `[tokens.., heads, channels]`.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::tokens::Tokens;
use crate::tensor::Tensor;

/// Where each token's position comes from.
#[derive(Clone, Debug)]
pub enum Positions {
    /// Its index in the sequence.
    Counted,
    /// Its index in its document, given the documents' `I32` offsets.
    InDocuments(Tensor),
    /// An `I32` for each token.
    Given(Tensor),
}

#[derive(Clone, Debug)]
pub struct Rotation {
    pub base: f64,
    /// The even number of leading channels that turn. Pair `i` turns by `position * base^(-2i / width)`.
    pub width: usize,
    /// Pairs are neighbours, not `width / 2` apart.
    pub interleaved: bool,
    pub tokens: Tokens,
    pub positions: Positions,
}

impl Rotation {
    /// For each pair.
    fn turns_per_position(&self, inverse: bool) -> Vec<f64> {
        let (pairs, turn) = (self.width / 2, if inverse { -std::f64::consts::TAU } else { std::f64::consts::TAU });
        (0..pairs).map(|pair| self.base.powf(-(pair as f64) / pairs as f64) / turn).collect()
    }
}

/// Angles are reduced in f64, so far positions are as accurate as near ones. `inverse` gives the backward pass.
pub fn rotate(device: &Device, rotation: &Rotation, input: &Tensor, inverse: bool) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::rotate(cpu, rotation, input, inverse),
        Backend::Cuda(cuda) => cuda::rotate(cuda, rotation, input, inverse),
    }
}
