//! Parameters, the module traits, and the steps and contexts that modules run in.

mod batch;
mod context;
mod module;
mod parameter;
mod placement;
mod scope;
mod step;
mod store;

pub use batch::Batch;
pub use context::Context;
pub use module::{Layer, Module, Visitor};
pub use parameter::Parameter;
pub(crate) use parameter::Stack;
pub use placement::{Placement, Segment, Spread};
pub use scope::{Init, Scope};
pub use step::{Autocast, Step};

pub use crate::kernels::tokens::Layout;
