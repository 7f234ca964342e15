//! The keys and values of earlier tokens.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};

use super::AttentionInputs;
use super::pass::{NAME, Pass, Sequence};
use crate::error::{Result, ensure, error};
use crate::kernels::attention::MAX_SEQUENCE;
use crate::kernels::replay::Captured;
use crate::sync::lock;
use crate::tensor::Tensor;
use crate::train::{Batch, Context, Module, Premises, Replays, Visitor, check_one_rank};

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
    sequences: BTreeMap<u64, Sequence>,
    replays: Option<Replays>,
}

impl KvCache {
    /// For sequences of up to `max_tokens`, which is at most 2²⁴. It takes no memory yet.
    pub fn new(max_tokens: usize) -> Result<Self> {
        ensure!(
            (1..=MAX_SEQUENCE).contains(&max_tokens),
            Config,
            NAME,
            "the limit is {max_tokens} tokens; use 1 to {MAX_SEQUENCE}"
        );
        Ok(Self { max_tokens, sequences: BTreeMap::new(), replays: None })
    }

    /// Has a GPU replay the steps of [`Model::extend`](crate::models::Model::extend) as CUDA graphs, while the same
    /// sequences each get one token. The model must be on one rank. Default: off.
    #[must_use]
    pub fn with_graphs(self, graphs: bool) -> Self {
        Self { replays: graphs.then(Replays::default), ..self }
    }

    /// How many steps were launches of a graph.
    pub fn replays(&self) -> u64 {
        self.replays.as_ref().map_or(0, |replays| replays.launches)
    }

    /// The most tokens that a sequence may have.
    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// Starts an empty sequence.
    pub fn add(&mut self, id: u64) -> Result<()> {
        ensure!(!self.sequences.contains_key(&id), State, NAME, "sequence {id} exists; free it or use another id");
        self.sequences.insert(id, Sequence::default());
        Ok(())
    }

    /// The tokens that a sequence has.
    pub fn length(&self, id: u64) -> Result<usize> {
        let sequence = self.sequences.get(&id);
        sequence
            .map(|sequence| sequence.length)
            .ok_or_else(|| error!(State, NAME, "there is no sequence {id}; add it first"))
    }

    /// Forgets all but the first `length` tokens of a sequence, and keeps its memory.
    pub fn truncate(&mut self, id: u64, length: usize) -> Result<()> {
        let old = self.length(id)?;
        ensure!(length <= old, Shape, NAME, "sequence {id} has {old} tokens, so it cannot be cut to {length}");
        self.sequences.entry(id).and_modify(|sequence| sequence.length = length);
        Ok(())
    }

    /// Forgets a sequence, and returns its memory to the device's pool.
    pub fn free(&mut self, id: u64) -> Result<()> {
        self.length(id).map(|_| drop(self.sequences.remove(&id)))
    }

    /// The ids in use, in rising order.
    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.sequences.keys().copied()
    }

    /// The memory that all sequences hold.
    pub fn byte_len(&self) -> usize {
        self.sequences.values().flat_map(Sequence::tensors).map(Tensor::byte_len).sum()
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
        self.in_pass(cx, counts, |pass, [offsets, positions]| run(cx, pass, [offsets, positions], work))
    }

    /// [`Self::extend`] for work that depends only on `model` and `inputs`, and so can be replayed.
    pub(crate) fn extend_repeatably(
        &mut self,
        cx: &Context,
        counts: &[(u64, usize)],
        (model, inputs): (&impl Module, &[Tensor]),
        work: impl Fn(&Context, &AttentionInputs, &[Tensor]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let model = self.replays.is_some().then(|| Visitor::of(model));
        model.iter().try_for_each(check_one_rank)?;
        let Some(model) = model.filter(|_| cx.device().card_name().is_some()) else {
            return self.extend(cx, counts, |cx, attention| work(cx, attention, inputs));
        };
        let mut replays = self.replays.take().unwrap_or_default();
        let result = self.in_pass(cx, counts, |pass, packing| {
            let all = [inputs, &packing.map(Tensor::clone)].concat();
            let step = |all: &[Tensor]| {
                let (inputs, packing) = all.split_last_chunk::<2>().expect("the packing comes last");
                run(cx, pass, packing.each_ref(), |cx, attention| work(cx, attention, inputs))
            };
            let premises = || Some(lock(pass).premises(cx)?.of_inputs(&all).of_inference(&model));
            let Some(before) = premises() else { return step(&all) };
            if let Some(graph) =
                replays.find(&before, || Captured::new(cx.device(), &all, |all| Ok(vec![step(all)?])))?
            {
                lock(pass).skip_layers();
                return Ok(graph.launch(&all)?.swap_remove(0));
            }
            let output = step(&all)?;
            if premises().is_some_and(|after: Premises| after == before) {
                replays.remember(before);
            }
            Ok(output)
        });
        self.replays = Some(replays);
        result
    }

    /// Lends the sequences to a pass, and hands `work` that and the offsets and positions of the new tokens.
    fn in_pass<T>(
        &mut self,
        cx: &Context,
        counts: &[(u64, usize)],
        work: impl FnOnce(&Arc<Mutex<Pass>>, [&Tensor; 2]) -> Result<T>,
    ) -> Result<T> {
        ensure!(!cx.saves(), State, NAME, "a cache is for inference; use Context::inference");
        let packing = self.packing(cx, counts)?;
        let entries =
            counts.iter().map(|(id, count)| (self.sequences.remove(id).unwrap_or_default(), *count)).collect();
        let shared = Arc::new(Mutex::new(Pass { entries, max_tokens: self.max_tokens, ..Pass::default() }));
        let result = work(&shared, packing.each_ref());
        let Pass { entries, layers_done, .. } = std::mem::take(&mut *lock(&shared));
        let result = result.and_then(|value| {
            let earlier = entries.iter().filter(|entry| entry.0.length > 0).map(|entry| entry.0.layers.len()).max();
            let expected = earlier.unwrap_or(layers_done);
            ensure!(layers_done == expected, State, NAME, "{layers_done} layers ran, but it holds {expected}");
            Ok(value)
        });
        for ((id, _), (mut sequence, count)) in counts.iter().zip(entries) {
            if result.is_ok() {
                sequence.length += count;
                sequence.layers.truncate(layers_done);
            }
            self.sequences.insert(*id, sequence);
        }
        result
    }

    fn packing(&self, cx: &Context, counts: &[(u64, usize)]) -> Result<[Tensor; 2]> {
        let mut seen = HashSet::new();
        let mut offsets = vec![0];
        let mut positions = Vec::new();
        let most = self.max_tokens;
        for &(id, count) in counts {
            let (old, new) = self.length(id).map(|old| (old, old.saturating_add(count)))?;
            ensure!(seen.insert(id), Config, NAME, "sequence {id} comes twice in one call");
            ensure!(
                new <= most,
                Shape,
                NAME,
                "sequence {id} would grow from {old} to {new} tokens; the limit is {most}"
            );
            ensure!(
                positions.len() + count <= MAX_SEQUENCE,
                Shape,
                NAME,
                "one call takes at most {MAX_SEQUENCE} tokens"
            );
            positions.extend(old as i32..new as i32);
            offsets.push(positions.len() as i32);
        }
        let tensor = |values: &[i32]| Tensor::from_slice(cx.device(), &[values.len()], values);
        Ok([tensor(&offsets)?, tensor(&positions)?])
    }
}

fn run<T>(
    cx: &Context,
    pass: &Arc<Mutex<Pass>>,
    [offsets, positions]: [&Tensor; 2],
    work: impl FnOnce(&Context, &AttentionInputs) -> Result<T>,
) -> Result<T> {
    let cx = cx.with_batch(Batch::packed(offsets).positions(positions).sequence_length(positions.shape()[0]));
    lock(pass).positions = Some(positions.clone());
    let result = work(&cx, &AttentionInputs { cache: Some(Arc::clone(pass)), ..Default::default() });
    lock(pass).positions = None;
    result
}
