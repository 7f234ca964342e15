//! Parameters, the module traits, and the steps and contexts that modules run in.

mod batch;
mod calibration;
mod context;
mod graph;
mod module;
mod parameter;
mod placement;
mod recompute;
mod replays;
mod scope;
mod stack;
mod step;
mod store;
mod timings;
mod value;

pub use batch::Batch;
pub use calibration::calibrate;
pub use context::Context;
pub use graph::Graph;
pub use module::{Layer, Module, Visitor};
pub use parameter::Parameter;
pub use placement::{Placement, Segment, Spread};
pub use recompute::{Recomputed, RecomputedSaved, Replay};
pub(crate) use replays::{Premises, Replays, check_one_rank};
pub(crate) use scope::Source;
pub use scope::{Init, Scope};
pub(crate) use stack::Stack;
pub use step::{Autocast, Step};
pub use timings::Timings;
pub(crate) use value::Value;

pub use crate::kernels::tokens::Layout;
