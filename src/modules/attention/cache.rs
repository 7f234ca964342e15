//! The KV cache: the keys and values of earlier tokens, for generation.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};

use super::AttentionInputs;
use super::cached_forward::{ActiveSequence, CachedForward, CachedSequence, NAME};
use crate::error::{Result, ensure, error};
use crate::fp8::Recipe;
use crate::kernels::attention::MAX_SEQUENCE_LENGTH;
use crate::kernels::graph::CapturedGraph;
use crate::sync::lock;
use crate::tensor::Tensor;
use crate::train::{Batch, Capturable, Context, GraphCache, InferenceKey, Module, Visitor, check_one_rank};

/// This rank's keys and values for any number of sequences, each known by an id that you choose.
///
/// A sequence's memory doubles as it grows, up to the limit. Threads that share a model each use a cache of their own.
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
/// assert_eq!(cache.length(7)?, 6);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    max_tokens: usize,
    sequences: BTreeMap<u64, CachedSequence>,
    /// Present if decoding is to be replayed as CUDA graphs.
    graphs: Option<GraphCache<DecodeKey, CapturedGraph>>,
}

/// How the new tokens of one pass are packed, as `I32` tensors on the device.
struct Packing {
    /// Where each sequence's new tokens start, and then where the last one's end.
    cu_seqlens: Tensor,
    /// The position of each new token in its sequence.
    positions: Tensor,
}

impl KvCache {
    /// For sequences of up to `max_tokens`, which is at most 2²⁴. It takes no memory yet.
    pub fn new(max_tokens: usize) -> Result<Self> {
        ensure!(
            (1..=MAX_SEQUENCE_LENGTH).contains(&max_tokens),
            Config,
            NAME,
            "the limit is {max_tokens} tokens; use 1 to {MAX_SEQUENCE_LENGTH}"
        );
        Ok(Self { max_tokens, sequences: BTreeMap::new(), graphs: None })
    }

    /// Has a GPU replay the steps of [`Model::extend`](crate::models::Model::extend) as CUDA graphs, while the same
    /// sequences each get one token. The model must be on one rank. Default: off.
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
        ensure!(!self.sequences.contains_key(&id), State, NAME, "sequence {id} exists; free it or use another id");
        self.sequences.insert(id, CachedSequence::default());
        Ok(())
    }

    /// The tokens that a sequence has.
    pub fn length(&self, id: u64) -> Result<usize> {
        match self.sequences.get(&id) {
            Some(sequence) => Ok(sequence.length),
            None => Err(error!(State, NAME, "there is no sequence {id}; add it first")),
        }
    }

    /// Forgets all but the first `length` tokens of a sequence, and keeps its memory.
    pub fn truncate(&mut self, id: u64, length: usize) -> Result<()> {
        let old_length = self.length(id)?;
        ensure!(
            length <= old_length,
            Shape,
            NAME,
            "sequence {id} has {old_length} tokens, so it cannot be cut to {length}"
        );
        self.sequences.entry(id).and_modify(|sequence| sequence.length = length);
        Ok(())
    }

    /// Forgets a sequence, and returns its memory to the device's pool.
    pub fn free(&mut self, id: u64) -> Result<()> {
        self.length(id)?;
        self.sequences.remove(&id);
        Ok(())
    }

    /// The ids in use, in rising order.
    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.sequences.keys().copied()
    }

    /// The memory that all sequences hold.
    pub fn byte_len(&self) -> usize {
        self.sequences.values().flat_map(CachedSequence::buffers).map(Tensor::byte_len).sum()
    }

    /// Appends to some sequences, each given as its id and its number of new tokens.
    ///
    /// `work` runs every causal layer once on those tokens, packed in that order, with the context and the inputs that
    /// it is handed. If it fails, every sequence stays as it was.
    pub fn extend<T>(
        &mut self,
        cx: &Context,
        counts: &[(u64, usize)],
        work: impl FnOnce(&Context, &AttentionInputs) -> Result<T>,
    ) -> Result<T> {
        self.with_lent_sequences(cx, counts, |pass, packing| run_layers(cx, pass, &packing, work))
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
            self.with_lent_sequences(cx, counts, |pass, Packing { cu_seqlens, positions }| {
                let graph_inputs = [inputs, &[cu_seqlens, positions]].concat();
                graphs.run(&mut DecodeCall { cx, pass, model: &model, work: &work, graph_inputs })
            })
        });
        self.graphs = Some(graphs);
        output
    }

    /// Lends the sequences in `counts` to a pass while `work` runs. They grow only if it succeeds.
    fn with_lent_sequences<T>(
        &mut self,
        cx: &Context,
        counts: &[(u64, usize)],
        work: impl FnOnce(&Arc<Mutex<CachedForward>>, Packing) -> Result<T>,
    ) -> Result<T> {
        ensure!(!cx.saves(), State, NAME, "a cache is for inference; use Context::inference");
        let packing = self.pack(cx, counts)?;

        let mut sequences = Vec::with_capacity(counts.len());
        for &(id, new_tokens) in counts {
            sequences.push(ActiveSequence { cached: self.sequences.remove(&id).unwrap_or_default(), new_tokens });
        }
        let shared_pass =
            Arc::new(Mutex::new(CachedForward { sequences, max_tokens: self.max_tokens, ..CachedForward::default() }));
        let result = work(&shared_pass, packing);
        let pass = std::mem::take(&mut *lock(&shared_pass));
        let result = result.and_then(|output| check_all_layers_ran(&pass).map(|()| output));

        for (&(id, _), ActiveSequence { mut cached, new_tokens }) in counts.iter().zip(pass.sequences) {
            if result.is_ok() {
                cached.length += new_tokens;
                cached.layers.truncate(pass.layers_done);
            }
            self.sequences.insert(id, cached);
        }
        result
    }

    /// Checks that each sequence exists, comes once and has room, and packs their new tokens.
    fn pack(&self, cx: &Context, counts: &[(u64, usize)]) -> Result<Packing> {
        let max_tokens = self.max_tokens;
        let mut seen_ids = HashSet::new();
        let mut cu_seqlens = vec![0];
        let mut positions = Vec::new();
        for &(id, new_tokens) in counts {
            let old_length = self.length(id)?;
            let new_length = old_length.saturating_add(new_tokens);
            ensure!(seen_ids.insert(id), Config, NAME, "sequence {id} comes twice in one call");
            ensure!(
                new_length <= max_tokens,
                Shape,
                NAME,
                "sequence {id} would grow from {old_length} to {new_length} tokens; the limit is {max_tokens}"
            );
            ensure!(
                positions.len() + new_tokens <= MAX_SEQUENCE_LENGTH,
                Shape,
                NAME,
                "one call takes at most {MAX_SEQUENCE_LENGTH} tokens"
            );
            positions.extend(old_length as i32..new_length as i32);
            cu_seqlens.push(positions.len() as i32);
        }

        let upload = |values: &[i32]| Tensor::from_slice(cx.device(), &[values.len()], values);
        Ok(Packing { cu_seqlens: upload(&cu_seqlens)?, positions: upload(&positions)? })
    }
}

/// Calls `work` with a context for the packed new tokens, and with attention inputs that lead to the cache.
fn run_layers<T>(
    cx: &Context,
    pass: &Arc<Mutex<CachedForward>>,
    Packing { cu_seqlens, positions }: &Packing,
    work: impl FnOnce(&Context, &AttentionInputs) -> Result<T>,
) -> Result<T> {
    let new_length = |sequence: &ActiveSequence| sequence.cached.length + sequence.new_tokens;
    let longest_sequence = lock(pass).sequences.iter().map(new_length).max().unwrap_or(0);
    let batch = Batch::packed(cu_seqlens).positions(positions).sequence_length(positions.shape()[0]);
    let cx = cx.with_batch(batch.longest_sequence(longest_sequence));
    lock(pass).positions = Some(positions.clone());
    let result = work(&cx, &AttentionInputs { cache: Some(Arc::clone(pass)), ..Default::default() });
    lock(pass).positions = None;
    result
}

/// Fails if the pass ran another number of layers than the earlier passes of its sequences.
fn check_all_layers_ran(pass: &CachedForward) -> Result<()> {
    let layers_done = pass.layers_done;
    let filled = pass.sequences.iter().map(|sequence| &sequence.cached).filter(|cached| cached.length > 0);
    let expected = filled.map(|cached| cached.layers.len()).max().unwrap_or(layers_done);
    ensure!(layers_done == expected, State, NAME, "{layers_done} layers ran, but it holds {expected}");
    Ok(())
}

/// What a graph of one decoding pass takes for granted. The lengths are free, since the kernels read them on the GPU.
#[derive(PartialEq)]
struct DecodeKey {
    recipe: Option<Recipe>,
    /// Of every sequence and layer.
    kv_buffers: Vec<KvBuffer>,
    model_and_inputs: InferenceKey,
}

#[derive(PartialEq)]
struct KvBuffer {
    address: u64,
    /// In tokens.
    capacity: usize,
}

/// A model's forward pass, from its input tensors to its output.
type ForwardFn<'a> = dyn Fn(&Context, &AttentionInputs, &[Tensor]) -> Result<Tensor> + 'a;

/// One call of [`KvCache::extend_with_graph`].
struct DecodeCall<'a> {
    cx: &'a Context,
    pass: &'a Arc<Mutex<CachedForward>>,
    model: &'a Visitor,
    work: &'a ForwardFn<'a>,
    /// The work's inputs, and then the two tensors of the [`Packing`].
    graph_inputs: Vec<Tensor>,
}

impl DecodeCall<'_> {
    fn forward(&self, graph_inputs: &[Tensor]) -> Result<Tensor> {
        let (inputs, [cu_seqlens, positions]) = graph_inputs.split_last_chunk().expect("the packing comes last");
        let packing = Packing { cu_seqlens: cu_seqlens.clone(), positions: positions.clone() };
        run_layers(self.cx, self.pass, &packing, |cx, attention| (self.work)(cx, attention, inputs))
    }
}

impl Capturable for DecodeCall<'_> {
    type Key = DecodeKey;
    type Graph = CapturedGraph;
    type Output = Tensor;

    fn cache_key(&self) -> Option<DecodeKey> {
        let pass = lock(self.pass);
        let is_on_gpu = self.cx.device().is_gpu();
        // Under batch invariance, attention takes its lengths from the host.
        if !is_on_gpu || self.cx.is_batch_invariant() || !pass.is_capturable() {
            return None;
        }
        let buffers = pass.sequences.iter().flat_map(|sequence| sequence.cached.buffers());
        Some(DecodeKey {
            recipe: self.cx.recipe(),
            kv_buffers: buffers
                .map(|buffer| KvBuffer { address: buffer.address(), capacity: buffer.shape()[0] })
                .collect(),
            model_and_inputs: InferenceKey::new(self.model, &self.graph_inputs),
        })
    }

    fn run_eagerly(&mut self) -> Result<Tensor> {
        self.forward(&self.graph_inputs)
    }

    fn capture(&mut self) -> Result<CapturedGraph> {
        CapturedGraph::capture(self.cx.device(), &self.graph_inputs, |inputs| Ok(vec![self.forward(inputs)?]))
    }

    fn replay(&mut self, graph: &mut CapturedGraph) -> Result<Tensor> {
        lock(self.pass).mark_layers_replayed();
        Ok(graph.launch(&self.graph_inputs)?.swap_remove(0))
    }
}
