//! Parts of a transformer that are written on a [`Tape`](crate::autograd::Tape), as a forward pass alone.
//!
//! A [`Block`] maps hidden states to hidden states. The built-in modules are blocks, and a
//! [`Model`](crate::models::Model) can be made of [yours](crate::models::ModelOptions::blocks).
//!
//! ```
//! use ottava::prelude::*;
//!
//! /// An MLP whose share of the output is learned.
//! struct Gated {
//!     mlp: LayerNormMlp,
//!     gate: Parameter,
//! }
//!
//! ottava::impl_module!(Gated { mlp, gate });
//!
//! impl Block for Gated {
//!     fn forward_on(&self, tape: &Tape, x: &Var, _: &AttentionInputs) -> ottava::Result<Var> {
//!         let gate = tape.parameter(&self.gate)?.tanh()?;
//!         tape.forward(&self.mlp, x)?.multiply(gate)?.add(x)
//!     }
//! }
//! ```

mod block;
mod branch;
mod latent_attention;
mod shared_expert;
mod taped;

pub use block::Block;
pub use branch::Branch;
pub use latent_attention::{LatentAttention, LatentAttentionBuilder, LatentSizes};
pub use shared_expert::MoeWithSharedExpert;
pub use taped::{Taped, TapedSaved};
