//! `Branch`: a block with norms around it, as one side of a residual connection.

use std::sync::Arc;

use super::Block;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::impl_module;
use crate::modules::{AttentionInputs, Norm, setters};
use crate::ops::Dropout;

/// Computes `dropout(output_norm(body(input_norm(x))))`, where all but the body are optional. The caller adds the
/// residual. Gemma 2 has both norms around attention and around the MLP, and OLMo 2 only the second.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let tape = Tape::new(&Context::inference(&device, None)?);
/// let scope = Scope::new(&device, 0);
/// let mlp = LayerNormMlp::builder(32, 64).build(scope.at("mlp"))?;
/// let branch = ottava::blocks::Branch::new(mlp).output_norm(RmsNorm::builder(32).build(scope.at("norm"))?);
///
/// let x = tape.input(&ops::random_normal(&device, &[5, 32], DType::F32, 0)?)?;
/// let y = branch.forward_on(&tape, &x, &AttentionInputs::default())?.add(&x)?;
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Branch {
    input_norm: Option<Norm>,
    body: Arc<dyn Block>,
    output_norm: Option<Norm>,
    dropout: Option<Dropout>,
}

impl_module!(Branch { input_norm, body, output_norm, dropout });

impl Branch {
    /// `body` alone.
    pub fn new(body: impl Block) -> Self {
        Self { input_norm: None, body: Arc::new(body), output_norm: None, dropout: None }
    }

    setters! {
        /// The norm before the body. A body's own norm, such as a `LayerNormMlp`'s, is faster, since it also casts.
        input_norm: Norm => input_norm;
        /// The norm after the body.
        output_norm: Norm => output_norm;
        /// The dropout at the end.
        dropout: Dropout => dropout;
    }
}

impl Block for Branch {
    fn forward_on(&self, tape: &Tape, input: &Var, attention: &AttentionInputs) -> Result<Var> {
        let mut hidden_states = input.clone();
        if let Some(norm) = &self.input_norm {
            hidden_states = tape.forward(norm, hidden_states)?;
        }
        hidden_states = self.body.forward_on(tape, &hidden_states, attention)?;
        if let Some(norm) = &self.output_norm {
            hidden_states = tape.forward(norm, hidden_states)?;
        }
        if let Some(dropout) = &self.dropout {
            hidden_states = tape.forward(dropout, hidden_states)?;
        }
        Ok(hidden_states)
    }
}
