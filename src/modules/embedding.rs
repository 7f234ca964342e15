//! A table of token vectors.

use super::setters;
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::kernels::{compress, copy, embedding as kernel};
use crate::tensor::Tensor;
use crate::train::{Context, Init, Module, Parameter, Placement, Scope, Stack, Value, Visitor};

/// Maps `I32` token ids to the rows of its `weight`. Every rank holds the whole table.
#[derive(Clone, Debug)]
pub struct Embedding {
    name: String,
    weight: Stack,
}

/// The settings of an [`Embedding`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EmbeddingBuilder {
    shape: [usize; 2],
    init: Init,
    parallel: Parallel,
}

/// What an [`Embedding`] keeps for backward: the ids.
#[derive(Debug)]
pub struct EmbeddingSaved(Option<(Parameter, Tensor)>);

impl EmbeddingBuilder {
    setters! {
        /// The table's first values. Default: normal with deviation 0.023.
        init: Init => init;
        /// How the ids are sharded, so that the table's gradients are summed. Default: one rank.
        parallel: Parallel => parallel;
    }

    /// Creates the table in `scope`.
    pub fn build(self, scope: Scope) -> Result<Embedding> {
        let name = scope.label("Embedding");
        ensure!(
            !self.shape.contains(&0),
            Config,
            name,
            "the table would have shape {:?}; use at least 1 for each size",
            self.shape
        );
        Ok(Embedding {
            name,
            weight: Stack::of(scope.parameter("weight", &self.shape, self.init, Placement::beside(&self.parallel))?)?,
        })
    }
}

impl Embedding {
    /// For ids below `vocabulary_size`.
    pub fn builder(vocabulary_size: usize, hidden_size: usize) -> EmbeddingBuilder {
        EmbeddingBuilder { shape: [vocabulary_size, hidden_size], init: Init::default(), parallel: Parallel::default() }
    }

    /// The table, which an output head can be tied to.
    pub fn weight(&self) -> &Parameter {
        &self.weight.parts()[0]
    }

    /// The vectors, with the shape `[ids.., hidden]`.
    pub fn forward(&self, cx: &Context, ids: &Tensor) -> Result<(Tensor, EmbeddingSaved)> {
        cx.attempt(&self.name, || {
            let (table, _) = self.weight.read(cx)?;
            kernel::check_indices(&self.name, "the token ids", cx.device(), ids)?;
            let rows = match &table {
                Value::Dense(table) => kernel::gather(cx.device(), &self.name, table, ids)?,
                Value::Compressed(table) => {
                    compress::gather(cx.device(), &self.name, table, ids, self.weight().dtype())?
                }
            };
            Ok((rows, EmbeddingSaved(cx.saves().then(|| (self.weight().clone(), ids.clone())))))
        })
    }

    /// Adds to the table's gradient.
    pub fn backward(&self, cx: &Context, saved: EmbeddingSaved, gradient: &Tensor) -> Result<()> {
        cx.attempt(&self.name, || {
            let ((weight, ids), device) = (cx.restore(&self.name, saved.0)?, self.weight().device());
            ensure!(weight == *self.weight(), State, self.name, "the saved value is another module's");
            gradient.check(
                &self.name,
                "the gradient",
                device,
                &[&ids.shape()[..], &weight.shape()[1..]].concat(),
                weight.dtype(),
            )?;
            self.weight.accumulate(cx, |sums, accumulate| {
                if !accumulate {
                    copy::assign(device, sums.whole_window(), None)?;
                }
                kernel::scatter_add(device, &self.name, sums, &ids, gradient)
            })
        })
    }
}

impl Module for Embedding {
    fn visit(&self, visitor: &mut Visitor) {
        self.weight().visit(visitor);
    }
}
