//! Whole networks on ottava's layers, read from and written to Hugging Face folders.
//!
//! ```
//! use ottava::models::{Model, ModelOptions, Sampling};
//! use ottava::prelude::*;
//!
//! # let folder = "tests/models/fixtures/gpt2";
//! let device = Device::auto()?;
//! let model = Model::load(folder, &device, &ModelOptions::default().weights(Compression::fp8()))?;
//! let cx = Context::inference(&device, None)?;
//! let tokens: ottava::Result<Vec<u32>> = model.generate(&cx, &[5, 17], Sampling::greedy())?.take(4).collect();
//! assert_eq!(tokens?.len(), 4);
//! # Ok::<(), ottava::Error>(())
//! ```

mod architecture;
mod export;
mod family;
mod generation;
mod import;
mod loss;
mod model;
mod names;
mod peft;
mod planner;
mod sampling;
mod stage;
mod stored_fp8;
mod tokens;

pub use architecture::{Architecture, LayerType, Nonlinearity, Positions, RopeType};
pub use family::Family;
pub use generation::{Generation, Logits};
pub use loss::Loss;
pub use model::{Model, ModelOptions, ModelSaved};
pub use planner::{Plan, Planner};
pub use sampling::{Sampler, Sampling};
pub use stage::Stage;
pub use tokens::Tokens;
