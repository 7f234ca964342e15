//! Whole transformer models built from ottava's layers, loaded from and exported to Hugging Face model folders.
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
mod architecture_checks;
mod composed_layer;
mod compression;
mod config;
mod custom_blocks;
mod embedding_lora;
mod embeddings;
mod engine;
mod examples;
mod export;
mod family;
mod generation;
mod import;
mod layers;
mod learning;
mod loss;
mod model;
mod names;
mod options;
mod peft;
mod planner;
mod quantized;
mod rope;
mod sampling;
mod shard_writer;
mod stacked_experts;
mod stages;
mod tokens;
mod training;
mod unread_keys;

pub use architecture::{Architecture, LayerType, Nonlinearity, NormPlacement, Positions, RopeType};
pub use compression::ReferenceLogits;
pub use custom_blocks::BlockSite;
pub use engine::{Engine, EngineStats, Event, Request, StopReason};
pub use examples::{Example, Examples};
pub use export::ExportOptions;
pub use family::Family;
pub use generation::{Generation, Logits};
pub use loss::{Loss, LossOptions, LossReduction};
pub use model::{Model, ModelSaved};
pub use options::ModelOptions;
pub use planner::{Methods, Plan, Planner, Stage};
pub use quantized::ExportFormat;
pub use sampling::{Sampler, Sampling};
pub use tokens::Tokens;
pub use training::{Batches, Trainer, TrainerOptions, Update};
