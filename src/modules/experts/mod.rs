//! Mixtures of experts, and their parts.

mod dense_branch;
mod exchange;
mod grouped_linear;
mod moe;
mod moe_builder;
mod router;

pub use grouped_linear::{GroupedLinear, GroupedLinearBuilder, GroupedLinearSaved};
pub use moe::{Moe, MoeSaved};
pub use moe_builder::{Experts, MoeBuilder};
pub use router::{Router, RouterBuilder, RouterSaved, Routing};
