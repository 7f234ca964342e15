//! ottava's layers inside other frameworks. Each module needs the feature of its name.
//!
//! ```
//! use ottava::interop::candle_0_11::{from_candle, to_candle};
//!
//! let candle_tensor = candle_core::Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], &candle_core::Device::Cpu)?;
//! let tensor = from_candle(&candle_tensor.t()?, &ottava::Device::cpu()?)?;
//! assert_eq!(to_candle(tensor, candle_tensor.device())?.to_vec2::<f32>()?, [[1.0, 3.0], [2.0, 4.0]]);
//! # Ok::<(), candle_core::Error>(())
//! ```

pub mod candle_0_11;
