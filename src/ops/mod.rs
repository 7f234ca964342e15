//! The glue between modules. Each operation runs where its input is, and has a backward.

mod activation;
mod arithmetic;
mod compress;
mod dropout;
mod matmul;
mod permute;
mod rope;
mod rows;
mod sequence;
mod views;

pub use crate::kernels::rope::RopeScaling;
pub use activation::{activation, activation_backward};
pub use arithmetic::*;
pub use compress::{dequantize, quantize};
pub(crate) use dropout::first_position;
pub use dropout::{Dropout, DropoutSaved};
pub use matmul::{matmul, matmul_backward};
pub use permute::*;
pub use rope::{Rope, rope, rope_backward};
pub use rows::*;
pub use sequence::*;
pub use views::*;
