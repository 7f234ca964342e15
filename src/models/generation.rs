//! Running a model on a cache, and streaming its tokens.

use super::model::NAME;
use super::{Model, Sampler, Sampling, Tokens};
use crate::error::{Result, ensure};
use crate::modules::KvCache;
use crate::ops;
use crate::tensor::Tensor;
use crate::train::{Context, Layer};

/// Which rows [`Model::extend`] returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Logits {
    /// One for each new token.
    All,
    /// One for each sequence's last new token, which it must have.
    Last,
}

/// The tokens that follow a prompt, each computed when it is asked for.
///
/// It ends after a stop token, after an error, or when the model has no position left.
#[derive(Debug)]
#[must_use]
pub struct Generation<'a> {
    model: &'a Model,
    cx: Context,
    cache: KvCache,
    sampler: Sampler,
    stop_tokens: Vec<u32>,
    /// What the model has yet to read. Nothing, once it has ended.
    unread: Vec<u32>,
}

impl Model {
    /// An empty cache whose sequences can grow to all the model's positions.
    pub fn cache(&self) -> Result<KvCache> {
        KvCache::new(self.architecture.max_tokens())
    }

    /// Appends tokens to any of the sequences of `cache`, and returns their logits in the order given.
    ///
    /// If it fails, the cache stays as it was.
    pub fn extend(&self, cx: &Context, cache: &mut KvCache, new: &[(u64, &[u32])], wanted: Logits) -> Result<Tensor> {
        let head = self.head()?;
        let tokens = Tokens::new(new.iter().map(|each| each.1));
        let mut positions = Vec::new();
        for &(id, ids) in new {
            ensure!(
                wanted == Logits::All || !ids.is_empty(),
                Shape,
                NAME,
                "sequence {id} has no new token to give logits for"
            );
            positions.extend(self.positions(cache.length(id)?, ids)?);
        }
        let counts: Vec<_> = new.iter().map(|(id, ids)| (*id, ids.len())).collect();
        let indices = self.indices(cx.device(), &tokens, &positions)?;
        cache.extend_repeatably(cx, &counts, (self, &indices), |cx, inputs, indices| {
            let (mut hidden, _) = self.run(cx, indices, inputs)?;
            if wanted == Logits::Last && positions.len() > new.len() {
                let last: Vec<_> = tokens.rows().map(|rows| rows.end as i32 - 1).collect();
                hidden = ops::gather_rows(&hidden, &Tensor::from_slice(cx.device(), &[last.len()], &last)?)?;
            }
            self.gather_logits(cx, &head.forward(&cx.with_recipe(None)?, &hidden)?.0)
        })
    }

    /// Continues `prompt`, on a cache of its own. For several sequences at once, use [`Self::extend`] and [`Sampler`].
    pub fn generate(&self, cx: &Context, prompt: &[u32], sampling: Sampling) -> Result<Generation<'_>> {
        self.head()?;
        ensure!(!prompt.is_empty(), Shape, NAME, "the prompt is empty; give at least one token");
        let length = prompt.len();
        let most = self.architecture.max_tokens();
        ensure!(length <= most, Shape, NAME, "the prompt has {length} tokens, but the model has only {most} positions");
        let mut cache = self.cache()?;
        let sampler = Sampler::new(sampling)?;
        let stop_tokens = self.stop_tokens().to_vec();
        cache.add(0)?;
        Ok(Generation { model: self, cx: cx.clone(), cache, sampler, stop_tokens, unread: prompt.to_vec() })
    }
}

impl Generation<'_> {
    /// The tokens that end it, once they are yielded. Default: the model's.
    pub fn stop_tokens(self, tokens: &[u32]) -> Self {
        Self { stop_tokens: tokens.to_vec(), ..self }
    }

    /// See [`KvCache::with_graphs`]. Default: off.
    pub fn with_graphs(self, graphs: bool) -> Self {
        Self { cache: self.cache.with_graphs(graphs), ..self }
    }

    fn advance(&mut self, unread: &[u32]) -> Result<u32> {
        let logits = self.model.extend(&self.cx, &mut self.cache, &[(0, unread)], Logits::Last)?;
        let token = self.sampler.pick(&logits.to_f32()?)?;
        if !self.stop_tokens.contains(&token) && self.cache.length(0)? < self.cache.max_tokens() {
            self.unread.push(token);
        }
        Ok(token)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        let unread = std::mem::take(&mut self.unread);
        (!unread.is_empty()).then(|| self.advance(&unread))
    }
}
