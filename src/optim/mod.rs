//! From gradients to new weights: reduce, clip, update and clear. [`AdamW::step`] does all four.
//!
//! Every rank makes each call. All refuse gradients from a step that failed or has not finished.

mod adamw;
mod gradients;

pub use adamw::{AdamW, ParameterGroup};
pub use gradients::{Averaging, clip_gradients, gradient_norm, reduce_gradients};
