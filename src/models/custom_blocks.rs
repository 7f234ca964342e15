//! A model whose layers are the user's own blocks.

use std::fmt;
use std::sync::Arc;

use super::model::NAME;
use super::{Architecture, ModelOptions};
use crate::blocks::Block;
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::modules::Recompute;
use crate::train::{Recomputed, Scope};

/// The place in a model for which [`ModelOptions::blocks`] asks for a block.
#[derive(Debug)]
#[non_exhaustive]
pub struct BlockSite<'a> {
    /// The model's sizes and options.
    pub architecture: &'a Architecture,
    /// The layer's index.
    pub index: usize,
    /// The scope `layers.INDEX`. If the model is being loaded, its parameters come from the files.
    pub scope: Scope,
    /// The ranks that share the layers.
    pub parallel: &'a Parallel,
}

type BuildFn = dyn Fn(BlockSite<'_>) -> Result<Arc<dyn Block>> + Send + Sync;

/// The function that was given to [`ModelOptions::blocks`].
#[derive(Clone)]
pub(super) struct BlockFactory(Arc<BuildFn>);

impl ModelOptions {
    /// Makes each layer with `build`, in place of the layers that the architecture describes. Default: those.
    ///
    /// The model keeps its embeddings, its LM head and all its methods. Loading, adapters by Hugging Face names and
    /// export need a [family](Self::family) that names the blocks' parameters. Loading in q4 calls `build` for
    /// a second model too, so it must take its scope and its ranks from the site.
    pub fn blocks<B: Block>(mut self, build: impl Fn(BlockSite<'_>) -> Result<B> + Send + Sync + 'static) -> Self {
        self.block_factory = Some(BlockFactory(Arc::new(move |site| Ok(Arc::new(build(site)?)))));
        self
    }

    /// Builds the layer at `site`.
    pub(super) fn build_block(&self, site: BlockSite<'_>, recompute: Recompute) -> Result<Arc<dyn Block>> {
        let Some(BlockFactory(build)) = &self.block_factory else {
            return site.architecture.block(site.index, site.scope, site.parallel, recompute);
        };
        ensure!(
            recompute != Recompute::Attention,
            Config,
            NAME,
            "only your own block knows its attention; recompute whole layers, or call Tape::recompute in the block"
        );
        let block = build(site)?;
        Ok(if recompute == Recompute::Layer { Arc::new(Recomputed(block)) } else { block })
    }
}

impl fmt::Debug for BlockFactory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BlockFactory")
    }
}
