//! The second half of a transformer layer: a norm and an MLP or a mixture of experts, inside a skip connection.

use super::{
    InputGradients, LayerNormMlp, LayerNormMlpSaved, Moe, MoeSaved, Norm, NormSaved, OutputGradients, Residual, Routing,
};
use crate::error::{Result, error};
use crate::ops::{self, Dropout, DropoutSaved};
use crate::tensor::Tensor;
use crate::train::{Context, Layer, Module, Visitor};

#[derive(Clone, Debug)]
pub(super) enum FeedForward {
    Dense(Box<LayerNormMlp>),
    Sparse(Box<Sparse>),
}

/// It has its own skip connection, since no linear of it sees whole tokens.
#[derive(Clone, Debug)]
pub(super) struct Sparse {
    pub norm: Norm,
    pub moe: Moe,
    pub dropout: Dropout,
    pub skips_from_norm: bool,
}

#[derive(Debug)]
pub(super) enum FeedForwardSaved {
    Dense(Box<LayerNormMlpSaved>),
    Sparse(Box<(NormSaved, MoeSaved, DropoutSaved)>),
}

impl FeedForward {
    /// `residual` is for the dense kind.
    pub fn forward(
        &self,
        cx: &Context,
        input: &Tensor,
        residual: Residual<'_>,
    ) -> Result<(Tensor, Option<Routing>, FeedForwardSaved)> {
        match self {
            Self::Dense(mlp) => {
                let (outputs, saved) = mlp.forward_with(cx, input, Some(residual))?;
                Ok((outputs.output, None, FeedForwardSaved::Dense(Box::new(saved))))
            }
            Self::Sparse(sparse) => {
                let (normed, norm) = sparse.norm.forward(cx, input)?;
                let (mixed, routing, moe) = sparse.moe.forward_with(cx, &normed)?;
                let (output, dropout) =
                    sparse.dropout.forward_add(cx, &mixed, if sparse.skips_from_norm { &normed } else { input })?;
                Ok((output, Some(routing), FeedForwardSaved::Sparse(Box::new((norm, moe, dropout)))))
            }
        }
    }

    pub fn backward(
        &self,
        cx: &Context,
        saved: FeedForwardSaved,
        gradient: &Tensor,
        balancing_loss: Option<Tensor>,
    ) -> Result<InputGradients> {
        match (self, saved) {
            (Self::Dense(mlp), FeedForwardSaved::Dense(saved)) => {
                mlp.backward_with(cx, *saved, OutputGradients { balancing_loss, ..OutputGradients::new(gradient) })
            }
            (Self::Sparse(sparse), FeedForwardSaved::Sparse(saved)) => {
                let (norm, moe, dropout) = *saved;
                let mut of_normed = sparse.moe.backward_with(
                    cx,
                    moe,
                    &sparse.dropout.backward(cx, dropout, gradient)?,
                    balancing_loss.as_ref(),
                )?;
                if sparse.skips_from_norm {
                    of_normed = ops::add(&of_normed, gradient)?;
                }
                sparse
                    .norm
                    .backward_with(cx, norm, &of_normed, (!sparse.skips_from_norm).then_some(gradient))
                    .map(InputGradients::of)
            }
            _ => Err(error!(State, "TransformerLayer", "the saved value is another module's")),
        }
    }
}

impl Module for FeedForward {
    fn visit(&self, visitor: &mut Visitor) {
        match self {
            Self::Dense(mlp) => mlp.visit(visitor),
            Self::Sparse(sparse) => (&sparse.norm, &sparse.moe).visit(visitor),
        }
    }
}
