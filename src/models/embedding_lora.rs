//! LoRA on an embedding table: `alpha / rank * A[id] · Bᵀ` is added to each token's vector.

use crate::error::Result;
use crate::modules::{Embedding, EmbeddingSaved, LoraBuilder};
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Context, Init, Module, Parameter, Placement, Scope, Visitor};

/// As in PEFT, A starts at zero, B is standard normal, and there is no dropout.
#[derive(Clone, Debug)]
pub(super) struct EmbeddingLora {
    pub settings: LoraBuilder,
    /// A table of `[rows, rank]`, which is the transpose of what PEFT stores.
    a: Embedding,
    /// `[hidden, rank]`. Every rank computes all of its gradient.
    pub b: Parameter,
}

#[derive(Debug)]
pub(super) struct EmbeddingLoraSaved {
    a: EmbeddingSaved,
    /// `alpha / rank * A[id]`
    low_rank: Tensor,
    b: Tensor,
}

impl EmbeddingLora {
    /// Creates the parameters for `table` in `scope`.
    pub fn new(settings: LoraBuilder, table: &Embedding, scope: &Scope) -> Result<Self> {
        settings.check(&scope.module_name("Lora"))?;
        let weight = table.weight();
        let scope = scope.with_dtype(weight.dtype());
        let a =
            table.builder_with_same_rows(settings.rank).init(Init::Constant(0.0)).build(scope.prefixed("lora_a_"))?;
        let b_shape = [weight.shape()[1], settings.rank];
        let b = scope.parameter("lora_b", &b_shape, Init::Normal(1.0), Placement::default())?;
        Ok(Self { settings, a, b })
    }

    pub fn a(&self) -> &Parameter {
        self.a.weight()
    }

    /// What the adapter adds to the vectors of `ids`.
    pub fn forward(&self, cx: &Context, ids: &Tensor) -> Result<(Tensor, EmbeddingLoraSaved)> {
        let (rows_of_a, a_saved) = self.a.forward(cx, ids)?;
        let low_rank = ops::scale(&rows_of_a, self.settings.scale())?;
        let b = self.b.read(cx)?;
        Ok((ops::matmul(&low_rank, &b)?, EmbeddingLoraSaved { a: a_saved, low_rank, b }))
    }

    pub fn backward(&self, cx: &Context, saved: EmbeddingLoraSaved, grad_output: &Tensor) -> Result<()> {
        let (grad_low_rank, grad_b) = ops::matmul_backward(&saved.low_rank, &saved.b, grad_output)?;
        self.b.add_gradient(cx, &grad_b)?;
        self.a.backward(cx, saved.a, &ops::scale(&grad_low_rank, self.settings.scale())?)
    }

    /// Adds the adapter to the weight of `table`. A compressed weight is dequantised.
    pub fn merge(&self, table: &Embedding) -> Result<()> {
        let in_f32 = |parameter: &Parameter| ops::cast(&parameter.value()?, DType::F32);
        let weight = table.weight();
        let change = ops::matmul(&ops::scale(&in_f32(self.a())?, self.settings.scale())?, &in_f32(&self.b)?)?;
        let merged = ops::add(&in_f32(weight)?, &change)?;
        weight.decompress()?;
        weight.set_value(&merged)
    }
}

impl Module for EmbeddingLora {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.a, &self.b).visit(visitor);
    }
}
