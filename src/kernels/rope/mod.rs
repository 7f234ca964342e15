//! Rotary position embedding of `[tokens.., heads, channels]`.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::heads::HeadSelection;
use crate::kernels::tokens::Tokens;
use crate::tensor::{Tensor, VisitTensors};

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

impl VisitTensors for Positions {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        match self {
            Self::Sequential => {}
            Self::PerDocument(tensor) | Self::Explicit(tensor) => visit(tensor),
        }
    }
}

/// One application of a rotary embedding.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// Each pair's frequency, in whole turns per position. Only the leading channels, two for each pair, rotate.
    pub frequencies: Vec<f64>,
    /// If present, it replaces the frequencies: f32 `[positions, rotated channels]`, in radians. A pair's two channels
    /// may have different angles. A position without a row is an error, which a GPU reports as a fault.
    pub angle_table: Option<Tensor>,
    /// What the rotated channels are multiplied by.
    pub magnitude: f32,
    /// Whether a pair's channels are neighbours. Otherwise they are half the rotated channels apart.
    pub is_interleaved: bool,
    pub tokens: Tokens,
    pub positions: Positions,
}

crate::impl_visit_tensors!(Rotation {
    angle_table,
    positions,
    frequencies: _,
    magnitude: _,
    is_interleaved: _,
    tokens: _
});

impl Rotation {
    fn pairs(&self) -> usize {
        self.angle_table.as_ref().map_or(self.frequencies.len(), |table| table.shape().columns() / 2)
    }

    /// The frequencies with the sign of the pass.
    fn turns_per_position(&self, is_inverse: bool) -> Vec<f64> {
        let sign = if is_inverse { -1.0 } else { 1.0 };
        self.frequencies.iter().map(|turns| sign * turns).collect()
    }
}

/// Angles are reduced in f64, so far positions are as accurate as near ones.
///
/// `is_inverse` gives the backward pass. That is the transpose, in which a channel takes its partner's sine, negated.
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
