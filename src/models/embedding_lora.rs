//! LoRA on an embedding table: `alpha / rank * A[id] · Bᵀ` is added to each token's vector.

use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::modules::{Embedding, LoraBuilder};
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Init, Module, Parameter, Placement, Scope, Visitor};

/// As in PEFT, A starts at zero, B is standard normal, and there is no dropout.
#[derive(Clone, Debug)]
pub(super) struct EmbeddingLora {
    pub settings: LoraBuilder,
    /// A table of `[rows, rank]`, which is the transpose of what PEFT stores.
    a: Embedding,
    /// `[hidden, rank]`. Every rank computes all of its gradient.
    pub b: Parameter,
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
    pub fn forward(&self, tape: &Tape, ids: &Tensor) -> Result<Var> {
        tape.embedding(&self.a, ids)?.scale(self.settings.scale())?.linear(tape.parameter(&self.b)?)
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
