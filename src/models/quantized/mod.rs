//! Checkpoints whose weights are stored in FP8 or FP4. They load without being widened or quantised again.

mod block_scaled;
mod config;
mod export;
mod fp8;
mod scales;

pub(super) use block_scaled::BlockScaledWeight;
pub(super) use config::{QUANTIZATION_KEYS, Quantization};
pub use export::ExportFormat;
pub(super) use export::{Gathered, QuantizedExport};
pub(super) use scales::{is_optional_scale, static_input_amax};
