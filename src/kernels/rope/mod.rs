//! Rotary position embedding of `[tokens.., heads, channels]`.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::heads::HeadSelection;
use crate::kernels::tokens::Tokens;
use crate::tensor::Tensor;

/// Where each token's position comes from.
#[derive(Clone, Debug)]
pub enum Positions {
    /// Its index in the sequence.
    Sequential,
    /// Its index in its document, given the documents' `I32` offsets.
    PerDocument(Tensor),
    /// An `I32` for each token.
    Explicit(Tensor),
}

/// One application of a rotary embedding.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// Each pair's frequency, in whole turns per position. Only the leading channels, two for each pair, rotate.
    pub frequencies: Vec<f64>,
    /// What the rotated channels are multiplied by.
    pub magnitude: f32,
    /// Whether a pair's channels are neighbours. Otherwise they are half the rotated channels apart.
    pub is_interleaved: bool,
    pub tokens: Tokens,
    pub positions: Positions,
}

impl Rotation {
    /// The frequencies with the sign of the pass.
    fn turns_per_position(&self, is_inverse: bool) -> Vec<f64> {
        let sign = if is_inverse { -1.0 } else { 1.0 };
        self.frequencies.iter().map(|turns| sign * turns).collect()
    }
}

/// Angles are reduced in f64, so far positions are as accurate as near ones. `is_inverse` gives the backward pass.
pub fn rotate(device: &Device, rotation: &Rotation, input: &Tensor, is_inverse: bool) -> Result<Tensor> {
    let heads = HeadSelection::all_of(input);
    match device.backend() {
        Backend::Cpu(cpu) => cpu::rotate(cpu, rotation, input, heads, is_inverse),
        Backend::Cuda(cuda) => {
            let output = Tensor::empty(device, input.shape(), input.dtype())?;
            cuda::rotate(cuda, rotation, input, &output, heads, is_inverse)?;
            Ok(output)
        }
    }
}

/// Rotates some `heads` of `tensor`, and keeps the others. A GPU does so in place, unless the memory is shared.
pub fn rotate_selected(
    device: &Device,
    rotation: &Rotation,
    mut tensor: Tensor,
    heads: HeadSelection,
    is_inverse: bool,
) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::rotate(cpu, rotation, &tensor, heads, is_inverse),
        Backend::Cuda(cuda) => {
            tensor.make_unique()?;
            cuda::rotate(cuda, rotation, &tensor, &tensor, heads, is_inverse)?;
            Ok(tensor)
        }
    }
}
