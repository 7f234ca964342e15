//! The settings of Megatron's pair of linears: a column-parallel one (`qkv`, `fc1`), then a row-parallel one (`proj`,
//! `fc2`).

use super::{Linear, LinearBuilder};
use crate::comm::Parallel;
use crate::train::Init;

/// The options that the linears of an attention module or an MLP share.
#[derive(Clone, Debug)]
pub(super) struct ProjectionSettings {
    pub has_bias: bool,
    /// Whether the output projection returns its bias instead of adding it.
    pub returns_bias: bool,
    pub init: Init,
    pub output_init: Init,
    pub parallel: Parallel,
}

impl Default for ProjectionSettings {
    fn default() -> Self {
        Self {
            has_bias: true,
            returns_bias: false,
            init: Init::default(),
            output_init: Init::default(),
            parallel: Parallel::default(),
        }
    }
}

impl ProjectionSettings {
    /// The column-parallel linear that reads the module's input.
    pub fn input_projection(&self, hidden_size: usize, out_features: usize) -> LinearBuilder {
        Linear::builder(hidden_size, out_features)
            .bias(self.has_bias)
            .init(self.init)
            .column_parallel(self.parallel.clone())
    }

    /// The row-parallel linear that writes the module's output.
    pub fn output_projection(&self, in_features: usize, hidden_size: usize) -> LinearBuilder {
        Linear::builder(in_features, hidden_size)
            .bias(self.has_bias)
            .return_bias(self.returns_bias)
            .init(self.output_init)
            .row_parallel(self.parallel.clone())
    }
}

/// Defines the builder methods for the [`ProjectionSettings`] at the given field.
macro_rules! projection_setters {
    ($($field:ident).+) => {
        $crate::modules::setters! {
            /// Whether the linears have biases. Default: yes.
            bias: bool => $($field).+.has_bias;
            /// How the weights of the input projections (QKV, `fc1`) are initialised. Default: normal with standard
            /// deviation 0.023.
            init: $crate::train::Init => $($field).+.init;
            /// How the weights of the output projections (`proj`, `fc2`) are initialised. Default: normal with standard
            /// deviation 0.023.
            output_init: $crate::train::Init => $($field).+.output_init;
            /// The ranks that share the module. Input projections are column-parallel over them, and output
            /// projections row-parallel. Default: one rank.
            parallel: $crate::comm::Parallel => $($field).+.parallel;
        }
    };
}
pub(super) use projection_setters;
