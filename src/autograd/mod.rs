//! Reverse-mode automatic differentiation: write a forward pass, and get its gradients.
//!
//! A [`Tape`] runs modules in a [`Context`](crate::train::Context), and keeps what they save for backward. A [`Var`] is
//! a tensor that knows its place on a tape, and has the operations of [`ops`](crate::ops) as methods. The tape has no
//! maths of its own, so a module gives the same bits on it as off it.
//!
//! ```
//! use ottava::prelude::*;
//!
//! let device = Device::cpu()?;
//! let mlp = Mlp::builder(32, 64).build(Scope::new(&device, 0))?;
//! let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
//!
//! let grad_input = Autocast::new(&device, Recipe::delayed(Format::Hybrid))?.step(&mlp, |cx| {
//!     let tape = Tape::new(cx);
//!     let x = tape.input(&input)?;
//!     let y = tape.forward(&mlp, &x)?.tanh()?.add(&x)?;
//!     tape.backward(&y.multiply(&y)?.mean(None)?)?.of(&x)
//! })?;
//! assert_eq!(grad_input.shape(), input.shape());
//! assert!(mlp.fc1().weight().gradient()?.is_some());
//! # Ok::<(), ottava::Error>(())
//! ```

mod arithmetic;
mod backward;
mod balancing;
mod check;
mod collectives;
mod fused;
mod graph;
mod indexing;
mod inputs;
mod modules;
mod recompute;
mod tape;
mod var;

pub use backward::Gradients;
pub(crate) use backward::{OutputHandle, Seed};
pub(crate) use balancing::PooledBalancingLoss;
pub use check::{CheckedGradient, GradientCheck};
pub use collectives::GatheredGradient;
pub use fused::{FusedModule, VarOutputs};
pub use indexing::VarTopK;
pub use inputs::Inputs;
pub use modules::VarCrossEntropy;
pub use tape::Tape;
pub use var::Var;
