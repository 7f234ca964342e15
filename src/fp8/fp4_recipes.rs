//! The settings of the two FP4 recipes.

use super::Fp8Attention;

/// What both recipes can be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fp4Settings {
    pub hadamard_transform: bool,
    pub stochastic_rounding: bool,
    pub square_weight_tiles: bool,
    pub attention: Fp8Attention,
}

impl Fp4Settings {
    const ALL_ON: Self = Self {
        hadamard_transform: true,
        stochastic_rounding: true,
        square_weight_tiles: true,
        attention: Fp8Attention::Off,
    };
}

/// The settings of [`Recipe::Nvfp4`](super::Recipe::Nvfp4).
///
/// ```
/// use ottava::fp8::Nvfp4Scaling;
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let autocast = Autocast::new(&device, Nvfp4Scaling::default().stochastic_rounding(false))?;
/// assert_eq!(autocast.recipe().map(Recipe::format), Some(Format::E2M1));
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Nvfp4Scaling {
    pub(super) common: Fp4Settings,
}

impl Default for Nvfp4Scaling {
    fn default() -> Self {
        Self { common: Fp4Settings::ALL_ON }
    }
}

impl Nvfp4Scaling {
    /// Whether both operands of wgrad go through a Hadamard transform of each 16 tokens. It spreads an outlier over its
    /// block, and cancels in the product. Default: yes.
    pub fn hadamard_transform(mut self, hadamard_transform: bool) -> Self {
        self.common.hadamard_transform = hadamard_transform;
        self
    }

    /// Whether gradients are rounded up or down at random, so that small ones count on average. The numbers are keyed
    /// as dropout's are, so a pass that can have no dropout rounds to nearest. Default: yes.
    pub fn stochastic_rounding(mut self, stochastic_rounding: bool) -> Self {
        self.common.stochastic_rounding = stochastic_rounding;
        self
    }

    /// Whether a weight has one scale for each 16 x 16 tile, so that fprop and dgrad see the same values. Otherwise
    /// each has a cast of its own, which is more exact for inference. Default: yes.
    pub fn square_weight_tiles(mut self, square_weight_tiles: bool) -> Self {
        self.common.square_weight_tiles = square_weight_tiles;
        self
    }
}

/// How a block's amax becomes its power-of-two scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleRounding {
    /// The smallest scale that clips nothing, as in MXFP8. It is torchao's `RCEIL`.
    #[default]
    Up,
    /// The rule of the OCP's specification, which clips scaled values between 6 and 8. It is torchao's `FLOOR`.
    Down,
}

/// The settings of [`Recipe::Mxfp4`](super::Recipe::Mxfp4).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Mxfp4Scaling {
    pub(super) common: Fp4Settings,
    pub(super) scale_rounding: ScaleRounding,
}

impl Default for Mxfp4Scaling {
    fn default() -> Self {
        let common = Fp4Settings { square_weight_tiles: false, ..Fp4Settings::ALL_ON };
        Self { common, scale_rounding: ScaleRounding::default() }
    }
}

impl Mxfp4Scaling {
    /// See [`Nvfp4Scaling::hadamard_transform`]. Default: yes.
    pub fn hadamard_transform(mut self, hadamard_transform: bool) -> Self {
        self.common.hadamard_transform = hadamard_transform;
        self
    }

    /// See [`Nvfp4Scaling::stochastic_rounding`]. Default: yes.
    pub fn stochastic_rounding(mut self, stochastic_rounding: bool) -> Self {
        self.common.stochastic_rounding = stochastic_rounding;
        self
    }

    /// See [`Nvfp4Scaling::square_weight_tiles`]. Here they are 32 x 32. Default: no.
    pub fn square_weight_tiles(mut self, square_weight_tiles: bool) -> Self {
        self.common.square_weight_tiles = square_weight_tiles;
        self
    }

    /// How each block's scale is rounded. Default: up.
    pub fn scale_rounding(self, scale_rounding: ScaleRounding) -> Self {
        Self { scale_rounding, ..self }
    }
}
