//! The mixture of experts (MoE), with its router, its token dispatcher and the grouped linear that runs the experts.

mod dense_branch;
mod dispatcher;
mod grouped_linear;
mod moe;
mod moe_builder;
mod router;
mod settings;

pub use grouped_linear::{GroupedLinear, GroupedLinearBuilder, GroupedLinearSaved};
pub use moe::{Moe, MoeSaved};
pub use moe_builder::{Experts, MoeBuilder};
pub use router::{ExpertLoad, Router, RouterBuilder, RouterSaved, Routing};

pub use crate::kernels::routing::Scoring;
