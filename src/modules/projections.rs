//! The column-parallel linear that enters a module, and the row-parallel one that leaves it.

use super::{Linear, LinearBuilder};
use crate::comm::Parallel;
use crate::train::Init;

/// What the linears of a module with an inner width share.
#[derive(Clone, Debug)]
pub(super) struct Projections {
    pub bias: bool,
    pub return_bias: bool,
    pub init: Init,
    pub output_init: Init,
    pub parallel: Parallel,
}

impl Default for Projections {
    fn default() -> Self {
        Self {
            bias: true,
            return_bias: false,
            init: Init::default(),
            output_init: Init::default(),
            parallel: Parallel::default(),
        }
    }
}

impl Projections {
    pub fn inward(&self, hidden: usize, inner: usize) -> LinearBuilder {
        Linear::builder(hidden, inner).bias(self.bias).init(self.init).column_parallel(self.parallel.clone())
    }

    pub fn outward(&self, inner: usize, hidden: usize) -> LinearBuilder {
        Linear::builder(inner, hidden)
            .bias(self.bias)
            .return_bias(self.return_bias)
            .init(self.output_init)
            .row_parallel(self.parallel.clone())
    }
}

macro_rules! projection_setters {
    ($($field:ident).+) => {
        $crate::modules::setters! {
            /// Whether the linears have biases. Default: yes.
            bias: bool => $($field).+.bias;
            /// The first values of the weights that read the input. Default: normal with deviation 0.023.
            init: $crate::train::Init => $($field).+.init;
            /// Those of the weights that write the output. Default: normal with deviation 0.023.
            output_init: $crate::train::Init => $($field).+.output_init;
            /// Shards the inner width over the ranks. Default: one rank.
            parallel: $crate::comm::Parallel => $($field).+.parallel;
        }
    };
}
pub(super) use projection_setters;
