//! Layers as differentiable operations of candle. On a GPU they also need the feature `candle-0_11-cuda`.
//!
//! ```
//! use ottava::interop::candle_0_11::Bridge;
//! use ottava::prelude::*;
//!
//! let device = Device::cpu()?;
//! let mlp = Mlp::builder(32, 64).build(Scope::new(&device, 0))?;
//! let bridge = Bridge::new(&mlp, &candle_core::Device::Cpu)?;
//!
//! let step = Autocast::new(&device, Recipe::delayed(Format::Hybrid))?.begin();
//! let input = candle_core::Tensor::ones((5, 32), candle_core::DType::F32, &candle_core::Device::Cpu)?;
//! let gradients = bridge.forward(&step.context(Batch::default()), &mlp, &input)?.sqr()?.sum_all()?.backward()?;
//! step.finish(&mlp)?;
//! assert!(bridge.vars().iter().all(|var| gradients.get(var).is_some()));
//! # Ok::<(), candle_core::Error>(())
//! ```

mod bridge;
mod convert;
mod mirror;
mod node;

pub use bridge::Bridge;
pub use convert::{from_candle, to_candle};

use crate::error::{Error, error};

const NAME: &str = "candle";

impl From<Error> for candle_core::Error {
    fn from(cause: Error) -> Self {
        Self::wrap(cause)
    }
}

/// One of candle's errors as ottava's, so that a step can record it.
fn candle_error(cause: candle_core::Error) -> Error {
    error!(Data, NAME, "{cause}")
}
