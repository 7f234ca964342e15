//! A PTX interpreter for tests. It runs whatever text it is given, and fails on what a GPU would get wrong in silence.
//!
//! Built as a shared library it answers the CUDA driver's API. [`Gpu`] is the same thing without the C.

mod barriers;
mod block;
mod card;
mod clock;
mod compile;
mod counters;
mod driver;
mod global;
mod gpu;
mod instructions;
mod minifloat;
mod ordering;
mod products;
mod shared;
mod stand_in;
mod syntax;
mod tensor_core;
mod tensor_map;
mod warp;

pub use card::{Card, Fault};
pub use compile::Kernel;
pub use counters::Counters;
pub use gpu::{Gpu, Launch};
pub use stand_in::stand_in;
pub use syntax::Module;
pub use tensor_map::TensorMap;
