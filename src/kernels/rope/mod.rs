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

/// How a rotary embedding is stretched over a longer context.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// Not at all.
    #[default]
    None,
    /// Every pair turns slower by this factor.
    Linear(f64),
    /// As in Llama 3: slow pairs turn slower by `factor`, fast ones as before, and those between by a blend.
    Llama3 {
        /// For the slow pairs.
        factor: f64,
        /// A pair is slow if it makes fewer turns than this within the original context.
        low_frequency_factor: f64,
        /// It is fast if it makes more than this.
        high_frequency_factor: f64,
        /// The context that the model was first trained on.
        original_positions: usize,
    },
}

impl RopeScaling {
    /// Scales a frequency, which is given in whole turns per position.
    fn apply(self, turns: f64) -> f64 {
        match self {
            Self::None => turns,
            Self::Linear(factor) => turns / factor,
            Self::Llama3 { factor, low_frequency_factor: low, high_frequency_factor: high, original_positions } => {
                let unscaled_share = ((turns * original_positions as f64 - low) / (high - low)).clamp(0.0, 1.0);
                turns * (unscaled_share + (1.0 - unscaled_share) / factor)
            }
        }
    }
}

/// One application of a rotary embedding.
#[derive(Clone, Debug)]
pub struct Rotation {
    pub scaling: RopeScaling,
    pub base: f64,
    /// The even number of leading channels that turn. Pair `i` turns by `position * base^(-2i / rotary_dim)`.
    pub rotary_dim: usize,
    /// Whether a pair's channels are neighbours. Otherwise they are `rotary_dim / 2` apart.
    pub is_interleaved: bool,
    pub tokens: Tokens,
    pub positions: Positions,
}

impl Rotation {
    /// Each pair's frequency, in whole turns per position.
    fn turns_per_position(&self, is_inverse: bool) -> Vec<f64> {
        let pairs = self.rotary_dim / 2;
        let sign = if is_inverse { -1.0 } else { 1.0 };
        let ratio = self.base.powf(-1.0 / pairs as f64);
        let unscaled = std::iter::successors(Some(std::f64::consts::TAU.recip()), |turns| Some(turns * ratio));
        unscaled.take(pairs).map(|turns| sign * self.scaling.apply(turns)).collect()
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
