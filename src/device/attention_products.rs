//! Which of its two backward passes Hopper's attention takes.

use std::fmt;
use std::str::FromStr;

use super::{Device, HOPPER};
use crate::error::{Error, Result, ensure, error};

/// How many matrix products the backward pass of Hopper's attention computes for each tile of scores.
///
/// Either way a run repeats bit for bit, but the two round the queries' gradient differently.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AttentionProducts {
    /// One kernel computes the queries' gradient, and another that of the keys and values. Its name is `7`.
    #[default]
    Seven,
    /// One kernel computes all three, and its thread blocks take turns to add to the queries' gradient, which needs an
    /// f32 copy of it. Its name is `5`.
    Five,
}

impl fmt::Display for AttentionProducts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Seven => "7",
            Self::Five => "5",
        })
    }
}

impl FromStr for AttentionProducts {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let products = [Self::Seven, Self::Five].into_iter().find(|products| name == products.to_string());
        products.ok_or_else(|| error!(Config, "attention", "no backward pass has {name:?} products; use 7 or 5"))
    }
}

impl Device {
    /// Chooses the backward pass of Hopper's attention, on this handle, its clones and its later splits.
    ///
    /// Five products need compute capability 9.0. If they fail their probe, a backward pass is an error. Attention that
    /// Hopper's kernels do not take is not affected.
    pub fn set_attention_products(&self, products: AttentionProducts) -> Result<()> {
        ensure!(
            products == AttentionProducts::Seven || self.compute_capability() == Some(HOPPER),
            Device,
            "attention",
            "{self} cannot run the backward pass with five products, which needs compute capability 9.0"
        );
        if let Some(mut selection) = self.gemm_selection() {
            selection.attention_products = products;
        }
        Ok(())
    }
}
