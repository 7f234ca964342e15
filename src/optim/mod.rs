//! From gradients to new weights: reduce, clip, update and clear. [`AdamW::step`] does all four.
//!
//! Every rank makes each call. All refuse gradients from a step that failed or has not finished.

mod adamw;
mod averaging;
mod gradients;
mod loss_scaling;

pub use adamw::{AdamW, ParameterGroup};
pub(crate) use averaging::BUCKET_VALUES;
pub use averaging::{Averaging, reduce_gradients};
pub use gradients::{clip_gradients, gradient_norm};
pub use loss_scaling::LossScaling;
