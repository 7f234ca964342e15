//! Rotary position embedding.

use crate::error::{Result, ensure};
use crate::kernels::embedding::check_indices;
use crate::kernels::rope::{self as kernel, Positions, RopeScaling, Rotation};
use crate::kernels::tokens::Tokens;
use crate::tensor::{DType, Shape, Tensor};
use crate::train::{Context, Layout};

const NAME: &str = "rope";

/// The settings of a rotary position embedding.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Rope {
    base: f64,
    fraction: f64,
    interleaved: bool,
    scaling: RopeScaling,
}

impl Rope {
    /// Of `n` rotated channels, pair `i` is rotated by the angle `position * base^(-2i / n)`.
    pub fn new(base: f64) -> Self {
        Self { base, fraction: 1.0, interleaved: false, scaling: RopeScaling::None }
    }

    /// The share of each head's channels that are rotated, rounded down. Default: 1.
    pub fn fraction(self, fraction: f64) -> Self {
        Self { fraction, ..self }
    }

    /// Whether pairs are neighbours, as in GPT-J, and not half the rotated channels apart. Default: no.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// How the frequencies are stretched for long sequences. Default: none.
    pub fn scaling(self, scaling: RopeScaling) -> Self {
        Self { scaling, ..self }
    }

    /// Checks the settings, and returns how many of a head's `channels` are rotated.
    pub(crate) fn checked_rotary_dim(self, channels: usize) -> Result<usize> {
        let Self { base, fraction, .. } = self;
        ensure!(base.is_finite() && base > 0.0, Config, NAME, "the base is {base}; use a positive number");
        ensure!((0.0..=1.0).contains(&fraction), Config, NAME, "the fraction is {fraction}; use 0 to 1");
        let is_valid_scaling = match self.scaling {
            RopeScaling::None => true,
            RopeScaling::Linear(factor) => factor > 0.0,
            RopeScaling::Llama3 { factor, low_frequency_factor: low, high_frequency_factor: high, .. } => {
                factor > 0.0 && 0.0 < low && low < high
            }
        };
        ensure!(
            is_valid_scaling,
            Config,
            NAME,
            "the scaling is {:?}; use positive factors, the low below the high",
            self.scaling
        );
        let width = ((channels as f64 * fraction) as usize).min(channels);
        ensure!(
            width.is_multiple_of(2),
            Config,
            NAME,
            "{width} of {channels} channels would be rotated; they must pair up"
        );
        Ok(width)
    }

    /// The rotation of `input` at the batch's positions.
    pub(crate) fn rotation(self, cx: &Context, input: &Tensor) -> Result<Rotation> {
        let batch = cx.batch();
        let shape = input.shape();
        let device = cx.device();
        input.check_float(NAME, "the input", device)?;
        let axes = batch.layout.token_axes();
        ensure!(
            shape.len() == axes + 2,
            Shape,
            NAME,
            "the input has shape {shape}; {:?} needs {axes} token axes, heads and channels",
            batch.layout
        );
        let positions = match (&batch.positions, &batch.cu_seqlens) {
            (Some(positions), _) => {
                positions.check(NAME, "the tensor of positions", device, &shape[..axes], DType::I32)?;
                Positions::Explicit(positions.clone())
            }
            (None, Some(cu_seqlens)) if batch.layout == Layout::Packed => {
                check_indices(NAME, "cu_seqlens", device, cu_seqlens)?;
                Positions::PerDocument(cu_seqlens.clone())
            }
            _ => Positions::Sequential,
        };

        // The input holds the whole sequence, and the angles do not depend on the sample.
        let first_position = 0;
        let first_sample = 0;
        let tokens = Tokens::new(batch.layout, &Shape::new(shape.leading())?, first_position, first_sample);
        Ok(Rotation {
            scaling: self.scaling,
            base: self.base,
            rotary_dim: self.checked_rotary_dim(shape.columns())?,
            is_interleaved: self.interleaved,
            tokens,
            positions,
        })
    }
}

/// Rotates `input`, which is `[tokens.., heads, channels]` and holds the whole sequence, by the batch's positions.
pub fn rope(cx: &Context, rope: Rope, input: &Tensor) -> Result<Tensor> {
    let is_inverse = false;
    cx.attempt(NAME, || kernel::rotate(cx.device(), &rope.rotation(cx, input)?, input, is_inverse))
}

/// The gradient of [`rope`]'s input.
pub fn rope_backward(cx: &Context, rope: Rope, gradient: &Tensor) -> Result<Tensor> {
    let is_inverse = true;
    cx.attempt(NAME, || kernel::rotate(cx.device(), &rope.rotation(cx, gradient)?, gradient, is_inverse))
}
