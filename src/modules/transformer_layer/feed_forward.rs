//! The second half of a transformer layer: a norm, then an MLP or a mixture of experts, inside a residual connection.

use crate::error::{Result, error};
use crate::modules::io::ResidualSource;
use crate::modules::{
    InputGradients, LayerNormMlp, LayerNormMlpSaved, Moe, MoeSaved, Norm, NormSaved, OutputGradients, Outputs, Residual,
};
use crate::ops::{self, Dropout, DropoutSaved};
use crate::tensor::{Tensor, VisitTensors};
use crate::train::{Context, Layer, Module, Visitor};

#[derive(Clone, Debug)]
pub(super) enum FeedForward {
    Mlp(Box<LayerNormMlp>),
    Moe(Box<LayerNormMoe>),
}

#[derive(Clone, Debug)]
pub(super) enum FeedForwardSaved {
    Mlp(Box<LayerNormMlpSaved>),
    Moe(Box<LayerNormMoeSaved>),
}

impl VisitTensors for FeedForwardSaved {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        match self {
            Self::Mlp(saved) => saved.visit_tensors(visit),
            Self::Moe(saved) => saved.visit_tensors(visit),
        }
    }
}

/// A norm, a mixture of experts, dropout and the residual add.
///
/// The last two cannot be the epilogue of a linear, as they are in an MLP: a token's output is complete only once the
/// outputs of its experts have been combined.
#[derive(Clone, Debug)]
pub(super) struct LayerNormMoe {
    pub norm: Norm,
    pub moe: Moe,
    pub dropout: Dropout,
    pub residual_source: ResidualSource,
}

#[derive(Clone, Debug)]
pub(super) struct LayerNormMoeSaved {
    norm: NormSaved,
    moe: MoeSaved,
    dropout: DropoutSaved,
}

crate::impl_visit_tensors!(LayerNormMoeSaved { norm, moe, dropout });

impl FeedForward {
    /// Only an MLP uses `residual`. A mixture of experts was given its residual connection when it was built.
    pub fn forward(&self, cx: &Context, input: &Tensor, residual: Residual<'_>) -> Result<(Outputs, FeedForwardSaved)> {
        match self {
            Self::Mlp(mlp) => {
                let (outputs, saved) = mlp.forward_with(cx, input, Some(residual))?;
                Ok((outputs, FeedForwardSaved::Mlp(Box::new(saved))))
            }
            Self::Moe(moe) => {
                let (outputs, saved) = moe.forward(cx, input)?;
                Ok((outputs, FeedForwardSaved::Moe(Box::new(saved))))
            }
        }
    }

    pub fn backward(
        &self,
        cx: &Context,
        saved: FeedForwardSaved,
        grad_output: &Tensor,
        grad_balancing_loss: Option<Tensor>,
    ) -> Result<InputGradients> {
        match (self, saved) {
            (Self::Mlp(mlp), FeedForwardSaved::Mlp(saved)) => {
                // The MLP reports the gradient of a balancing loss as an error.
                let gradients =
                    OutputGradients { balancing_loss: grad_balancing_loss, ..OutputGradients::new(grad_output) };
                mlp.backward_with(cx, *saved, gradients)
            }
            (Self::Moe(moe), FeedForwardSaved::Moe(saved)) => {
                let grad_input = moe.backward(cx, *saved, grad_output, grad_balancing_loss.as_ref())?;
                Ok(InputGradients::from_grad_input(grad_input))
            }
            _ => Err(error!(State, "TransformerLayer", "the saved value is another module's")),
        }
    }
}

impl LayerNormMoe {
    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Outputs, LayerNormMoeSaved)> {
        let (ln_out, norm_saved) = self.norm.forward(cx, input)?;
        let (moe_output, routing, moe_saved) = self.moe.forward_with(cx, &ln_out)?;
        let residual = match self.residual_source {
            ResidualSource::Input => input,
            ResidualSource::NormOutput => &ln_out,
        };
        let (output, dropout_saved) = self.dropout.forward_add(cx, &moe_output, residual)?;

        let outputs = Outputs { output, bias: None, norm_output: None, routing: Some(routing) };
        Ok((outputs, LayerNormMoeSaved { norm: norm_saved, moe: moe_saved, dropout: dropout_saved }))
    }

    fn backward(
        &self,
        cx: &Context,
        saved: LayerNormMoeSaved,
        grad_output: &Tensor,
        grad_balancing_loss: Option<&Tensor>,
    ) -> Result<Tensor> {
        let grad_moe_output = self.dropout.backward(cx, saved.dropout, grad_output)?;
        let mut grad_ln_out = self.moe.backward_with(cx, saved.moe, &grad_moe_output, grad_balancing_loss)?;
        drop(grad_moe_output);

        match self.residual_source {
            ResidualSource::Input => self.norm.backward_with(cx, saved.norm, &grad_ln_out, Some(grad_output)),
            ResidualSource::NormOutput => {
                grad_ln_out = ops::add(&grad_ln_out, grad_output)?;
                self.norm.backward(cx, saved.norm, &grad_ln_out)
            }
        }
    }
}

impl Module for FeedForward {
    fn visit(&self, visitor: &mut Visitor) {
        match self {
            Self::Mlp(mlp) => mlp.visit(visitor),
            Self::Moe(block) => (&block.norm, &block.moe).visit(visitor),
        }
    }
}
