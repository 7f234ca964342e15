//! A model's input embeddings: the sum of each token's word, position and token type vectors.

use super::model::NAME;
use super::names::{POSITION_EMBEDDING, TOKEN_EMBEDDING, TOKEN_TYPE_EMBEDDING};
use super::{Architecture, Positions, Tokens};
use crate::comm::Parallel;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::modules::{Embedding, EmbeddingSaved};
use crate::ops;
use crate::tensor::Tensor;
use crate::train::{Context, Module, Parameter, Scope, Visitor};

/// The embedding tables. Lists of ids and of saved values have one entry for each table that exists, in this order.
#[derive(Debug)]
pub(super) struct Embeddings {
    tokens: Embedding,
    positions: Option<Embedding>,
    token_types: Option<Embedding>,
}

impl Embeddings {
    /// Only the token embedding is sharded, by `vocabulary_parallel`.
    pub fn new(architecture: &Architecture, scope: &Scope, vocabulary_parallel: &Parallel) -> Result<Self> {
        let table = |rows| Embedding::builder(rows, architecture.hidden_size);
        let tokens = table(architecture.vocabulary_size)
            .vocabulary_parallel(vocabulary_parallel.clone())
            .build(scope.at(TOKEN_EMBEDDING))?;
        let mut positions = None;
        if architecture.positions == Positions::Learned {
            positions = Some(table(architecture.max_positions).build(scope.at(POSITION_EMBEDDING))?);
        }
        let mut token_types = None;
        if architecture.token_types > 0 {
            token_types = Some(table(architecture.token_types).build(scope.at(TOKEN_TYPE_EMBEDDING))?);
        }
        Ok(Self { tokens, positions, token_types })
    }

    /// The token embedding's weight, to which an LM head can be tied.
    pub fn token_weight(&self) -> &Parameter {
        self.tokens.weight()
    }

    /// Checks the ids that each table looks up, and copies them to `device`.
    pub fn upload_ids(&self, device: &Device, tokens: &Tokens, position_ids: &[u32]) -> Result<Vec<Tensor>> {
        let are_types_usable = tokens.types.is_none() || self.token_types.is_some();
        ensure!(are_types_usable, Config, NAME, "token types came, but the model has none");

        let mut ids = vec![upload_checked(device, &self.tokens, "token id", &tokens.ids)?];
        if let Some(table) = &self.positions {
            ids.push(upload_checked(device, table, "position", position_ids)?);
        }
        if let Some(table) = &self.token_types {
            let zeros = vec![0; tokens.ids.len()];
            ids.push(upload_checked(device, table, "token type", tokens.types.as_ref().unwrap_or(&zeros))?);
        }
        Ok(ids)
    }

    /// Looks up the `ids` from [`Self::upload_ids`], and sums the tables' vectors.
    pub fn forward(&self, cx: &Context, ids: &[Tensor]) -> Result<(Tensor, Vec<EmbeddingSaved>)> {
        let mut sum = None;
        let mut saved = Vec::new();
        for (table, ids) in self.tables().zip(ids) {
            let (vectors, table_saved) = table.forward(cx, ids)?;
            sum = match sum {
                Some(sum) => Some(ops::add(&sum, &vectors)?),
                None => Some(vectors),
            };
            saved.push(table_saved);
        }
        Ok((sum.expect("every model has a token embedding"), saved))
    }

    pub fn backward(&self, cx: &Context, saved: Vec<EmbeddingSaved>, grad_output: &Tensor) -> Result<()> {
        for (table, table_saved) in self.tables().zip(saved) {
            table.backward(cx, table_saved, grad_output)?;
        }
        Ok(())
    }

    fn tables(&self) -> impl Iterator<Item = &Embedding> {
        std::iter::once(&self.tokens).chain(&self.positions).chain(&self.token_types)
    }
}

/// The range is checked on the host, because a GPU would report a bad id only after a KV cache had changed.
fn upload_checked(device: &Device, table: &Embedding, what: &str, ids: &[u32]) -> Result<Tensor> {
    let rows = table.weight().global_shape()[0];
    if let Some(id) = ids.iter().find(|&&id| id as usize >= rows) {
        return Err(error!(Data, NAME, "the {what} {id} is out of range; use 0..{rows}"));
    }
    Tensor::from_slice::<i32>(device, &[ids.len()], bytemuck::cast_slice(ids))
}

impl Module for Embeddings {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.tokens, &self.positions, &self.token_types).visit(visitor);
    }
}
