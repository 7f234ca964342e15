//! The module that a case tests, and the options that say how to call it.

use std::sync::Arc;

use ottava::blocks::Taped;
use ottava::prelude::*;

pub enum CaseModule {
    Linear(Linear),
    Norm(Norm),
    LayerNormLinear(LayerNormLinear),
    Mlp(Mlp),
    LayerNormMlp(LayerNormMlp),
    DotProductAttention(DotProductAttention),
    MultiheadAttention(Box<MultiheadAttention>),
    TransformerLayer(Box<TransformerLayer>),
    GroupedLinear {
        module: Box<GroupedLinear>,
        /// `[groups + 1]`: the first row of each group, and then the number of rows.
        offsets: Tensor,
    },
    Moe(Box<Moe>),
    /// A part that is written on the tape.
    Block(Taped<Arc<dyn Block>>),
}

/// Transformer Engine's `parallel_mode`.
#[derive(Clone, Copy, PartialEq)]
pub enum ParallelMode {
    /// The output's features are sharded.
    Column,
    /// The input's features are sharded.
    Row,
}

/// Transformer Engine's `core_attention_bias_type`.
#[derive(Clone, Copy, PartialEq)]
pub enum BiasType {
    None,
    Alibi,
    PreScale,
    PostScale,
}

/// The options of a case that decide which tensors its module takes and returns, and how they are sharded.
pub struct CallOptions {
    pub layout: Layout,
    /// Only a `Linear` or a `LayerNormLinear` can have one.
    pub parallel_mode: Option<ParallelMode>,
    pub norm_output: NormOutput,
    pub bias_type: BiasType,
}

impl Module for CaseModule {
    fn visit(&self, visitor: &mut Visitor) {
        match self {
            Self::Linear(module) => module.visit(visitor),
            Self::Norm(module) => module.visit(visitor),
            Self::LayerNormLinear(module) => module.visit(visitor),
            Self::Mlp(module) => module.visit(visitor),
            Self::LayerNormMlp(module) => module.visit(visitor),
            Self::DotProductAttention(module) => module.visit(visitor),
            Self::MultiheadAttention(module) => module.visit(visitor),
            Self::TransformerLayer(module) => module.visit(visitor),
            Self::GroupedLinear { module, .. } => module.visit(visitor),
            Self::Moe(module) => module.visit(visitor),
            Self::Block(module) => module.visit(visitor),
        }
    }
}
