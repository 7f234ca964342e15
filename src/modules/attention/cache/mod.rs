//! The paged KV cache: the keys and values of earlier tokens, for generation.

mod forward;
mod graph;
mod pass;
mod pool;

use std::collections::{BTreeMap, HashMap};

use super::AttentionInputs;
use crate::error::{Result, ensure, error};
use crate::kernels::attention::MAX_SEQUENCE_LENGTH;
use crate::kernels::decode::PAGE_TOKENS;
use crate::kernels::graph::CapturedGraph;
use crate::tensor::Tensor;
use crate::train::{Context, GraphCache, Module, Visitor, check_one_rank};
pub(in crate::modules) use forward::CachedForward;
use forward::PageLayout;
use graph::{DecodeCall, DecodeKey};
use pass::run_layers;
use pool::PagePool;

const NAME: &str = "KvCache";

/// This rank's keys and values for any number of sequences, each known by an id that you choose.
///
/// A sequence takes its memory in pages of [`Self::PAGE_TOKENS`] tokens, and only its last page can be partly filled.
/// Sequences share the pages of a prefix through [`Self::fork`]. Threads that share a model each use a cache of their
/// own.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let layer = TransformerLayer::builder(32, 64, 4).build(Scope::new(&device, 0))?;
/// let mut cache = KvCache::new(1024)?;
/// cache.add(7)?;
/// for tokens in [5, 1] {
///     let input = ops::random_normal(&device, &[tokens, 32], DType::F32, 0)?;
///     cache.extend(&cx, &[(7, tokens)], |cx, inputs| layer.forward_with(cx, &input, inputs))?;
/// }
/// cache.fork(7, 8)?;
/// assert_eq!(cache.length(8)?, 6);
/// assert_eq!(cache.usage().pages, 1);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    max_tokens: usize,
    is_fp8: bool,
    sequences: BTreeMap<u64, CachedSequence>,
    pool: PagePool,
    /// Present if decoding is to be replayed as CUDA graphs.
    graphs: Option<GraphCache<DecodeKey, CapturedGraph>>,
}

#[derive(Clone, Debug, Default)]
struct CachedSequence {
    /// In tokens.
    length: usize,
    /// The page table: just enough pages for the length. What lies past that is never read.
    pages: Vec<Tensor>,
    /// It means nothing without a page, so any model can fill an empty sequence.
    layout: Option<PageLayout>,
}

/// What a [`KvCache`] holds, and how much of that is wasted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheUsage {
    /// The sequences, empty ones included.
    pub sequences: usize,
    /// The sum of their lengths. A shared token counts once for each sequence.
    pub tokens: usize,
    /// The pages in use. A shared one counts once, and the cache holds no others.
    pub pages: usize,
    /// Those that belong to several sequences.
    pub shared_pages: usize,
    /// The places in those pages that hold no sequence's token. Each sequence leaves less than a page of them.
    pub unused_slots: usize,
    /// The memory of the pages.
    pub bytes: usize,
    /// The most that [`Self::bytes`] has been.
    pub peak_bytes: usize,
}

impl KvCache {
    /// The tokens of one page.
    pub const PAGE_TOKENS: usize = PAGE_TOKENS;

    /// For sequences of up to `max_tokens`, which is at most 2²⁴. It takes no memory yet.
    pub fn new(max_tokens: usize) -> Result<Self> {
        ensure!(
            (1..=MAX_SEQUENCE_LENGTH).contains(&max_tokens),
            Config,
            NAME,
            "the limit is {max_tokens} tokens; use 1 to {MAX_SEQUENCE_LENGTH}"
        );
        Ok(Self { max_tokens, is_fp8: false, sequences: BTreeMap::new(), pool: PagePool::default(), graphs: None })
    }

    /// Stores keys and values as E4M3, with a scale for each token and head. Set it while the cache is empty, since
    /// sequences that have tokens keep their format. Default: they keep the model's dtype.
    #[must_use]
    pub fn with_fp8(self, fp8: bool) -> Self {
        Self { is_fp8: fp8, ..self }
    }

    /// Limits the pages of all sequences together. A call that needs more fails with
    /// [`Error::Memory`](crate::Error::Memory), and changes nothing. Default: no limit.
    #[must_use]
    pub fn with_max_pages(mut self, pages: usize) -> Self {
        self.pool.max_pages = Some(pages);
        self
    }

    /// Likewise limits their memory.
    #[must_use]
    pub fn with_max_bytes(mut self, bytes: usize) -> Self {
        self.pool.max_bytes = Some(bytes);
        self
    }

    /// Has a GPU replay the steps of [`Model::extend`](crate::models::Model::extend) as CUDA graphs, while equally
    /// many sequences each get one token. The model must be on one rank. Default: off.
    #[must_use]
    pub fn with_graphs(self, graphs: bool) -> Self {
        Self { graphs: graphs.then(GraphCache::new), ..self }
    }

    /// How many steps were launches of a graph.
    pub fn replays(&self) -> u64 {
        self.graphs.as_ref().map_or(0, GraphCache::launch_count)
    }

    /// The most tokens that a sequence may have.
    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// Starts an empty sequence.
    pub fn add(&mut self, id: u64) -> Result<()> {
        self.insert(id, CachedSequence::default())
    }

    /// Starts the sequence `id` with the tokens of `source`, whose pages it shares. Whichever of them next writes to a
    /// shared page gets a copy of that page. To share only a prefix, [truncate](Self::truncate) the new sequence.
    pub fn fork(&mut self, source: u64, id: u64) -> Result<()> {
        self.insert(id, self.sequence(source)?.clone())
    }

    fn insert(&mut self, id: u64, sequence: CachedSequence) -> Result<()> {
        ensure!(!self.sequences.contains_key(&id), State, NAME, "sequence {id} exists; free it or use another id");
        self.sequences.insert(id, sequence);
        Ok(())
    }

    fn sequence(&self, id: u64) -> Result<&CachedSequence> {
        self.sequences.get(&id).ok_or_else(|| error!(State, NAME, "there is no sequence {id}; add it first"))
    }

    /// The tokens that a sequence has.
    pub fn length(&self, id: u64) -> Result<usize> {
        Ok(self.sequence(id)?.length)
    }

    /// Forgets all but the first `length` tokens of a sequence, and gives up the pages that it no longer needs.
    pub fn truncate(&mut self, id: u64, length: usize) -> Result<()> {
        let old_length = self.length(id)?;
        ensure!(
            length <= old_length,
            Shape,
            NAME,
            "sequence {id} has {old_length} tokens, so it cannot be cut to {length}"
        );
        self.sequences.entry(id).and_modify(|sequence| {
            sequence.length = length;
            self.pool.release(sequence.pages.drain(length.div_ceil(PAGE_TOKENS)..));
        });
        Ok(())
    }

    /// Forgets a sequence, and returns the pages that no other shares to the device's pool.
    pub fn free(&mut self, id: u64) -> Result<()> {
        self.truncate(id, 0)?;
        self.sequences.remove(&id);
        Ok(())
    }

    /// The ids in use, in rising order.
    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.sequences.keys().copied()
    }

    /// The memory that all sequences hold.
    pub fn byte_len(&self) -> usize {
        self.pool.bytes
    }

    /// Counts the tokens, the pages and the waste. It takes time in proportion to the pages.
    pub fn usage(&self) -> CacheUsage {
        let PagePool { pages, bytes, peak_bytes, .. } = self.pool;
        let mut usage = CacheUsage { sequences: self.sequences.len(), pages, bytes, peak_bytes, ..Default::default() };
        // The sequences that share a page may have been cut to different lengths.
        let mut used_slots = HashMap::new();
        for sequence in self.sequences.values() {
            usage.tokens += sequence.length;
            for (index, page) in sequence.pages.iter().enumerate() {
                let slots = used_slots.entry(page.buffer_id()).or_insert_with(|| {
                    usage.shared_pages += usize::from(!page.is_unshared());
                    0
                });
                *slots = PAGE_TOKENS.min(sequence.length - index * PAGE_TOKENS).max(*slots);
            }
        }
        CacheUsage { unused_slots: pages * PAGE_TOKENS - used_slots.values().sum::<usize>(), ..usage }
    }

    pub(crate) fn pages_in_use(&self) -> usize {
        self.pool.pages
    }

    /// The most pages that the limits allow. Under a limit in bytes, that is not known before the first pass.
    pub(crate) fn max_pages(&self) -> Option<usize> {
        let max_pages = self.pool.max_pages.unwrap_or(usize::MAX);
        let Some(max_bytes) = self.pool.max_bytes else { return Some(max_pages) };
        Some(max_pages.min(max_bytes / self.pool.page_bytes?.max(1)))
    }

    /// Appends to some sequences, each given as its id and its number of new tokens.
    ///
    /// `work` runs every causal layer once on those tokens, packed in that order, with the context and the inputs that
    /// it is handed. If it fails, every sequence stays as it was.
    ///
    /// RoPE scalings that follow the longest sequence see the longest of these, or the
    /// [`longest_sequence`](crate::train::Batch::longest_sequence) of `cx` if that is more. So the chunks of a prompt
    /// can be rotated as the whole would be.
    pub fn extend<T>(
        &mut self,
        cx: &Context,
        counts: &[(u64, usize)],
        work: impl FnOnce(&Context, &AttentionInputs) -> Result<T>,
    ) -> Result<T> {
        self.with_lent_sequences(cx, counts, |pass, packing| run_layers(cx, pass, packing, work))
    }

    /// [`Self::extend`] for work that depends only on `model` and `inputs`, so that a CUDA graph can replay it.
    pub(crate) fn extend_with_graph(
        &mut self,
        cx: &Context,
        counts: &[(u64, usize)],
        model: &impl Module,
        inputs: &[Tensor],
        work: impl Fn(&Context, &AttentionInputs, &[Tensor]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Some(mut graphs) = self.graphs.take() else {
            return self.extend(cx, counts, |cx, attention| work(cx, attention, inputs));
        };
        let model = Visitor::of(model);
        let output = check_one_rank(&model).and_then(|()| {
            self.with_lent_sequences(cx, counts, |pass, packing| {
                graphs.run(&mut DecodeCall { cx, pass, model: &model, work: &work, inputs, packing })
            })
        });
        self.graphs = Some(graphs);
        output
    }
}
