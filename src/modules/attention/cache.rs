//! The keys and values of earlier tokens.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};

use super::AttentionInputs;
use crate::error::{Result, ensure, error};
use crate::kernels::attention::{self, MAX_SEQUENCE, Problem};
use crate::kernels::copy;
use crate::kernels::decode::{self, Lookup};
use crate::ops;
use crate::sync::lock;
use crate::tensor::{Shape, Tensor, Window};
use crate::train::{Batch, Context, Layout};

const NAME: &str = "KvCache";
const LEAST_CAPACITY: usize = 32;

/// This rank's keys and values for any number of sequences, each known by an id that you choose.
///
/// A sequence's memory doubles as it grows, up to the limit. Threads that share a model each use a cache of their own.
#[derive(Debug)]
pub struct KvCache {
    max_tokens: usize,
    sequences: BTreeMap<u64, Sequence>,
}

#[derive(Debug, Default)]
struct Sequence {
    length: usize,
    /// One for each call of attention in a pass, in their order.
    layers: Vec<Layer>,
}

#[derive(Debug)]
struct Layer {
    owner: u64,
    /// Keys and values as `[capacity, groups, channels]`. What lies past the sequence's length is never read.
    tensors: [Tensor; 2],
}

/// The sequences of one [`KvCache::extend`], each with its number of new tokens.
#[derive(Debug, Default)]
pub(in crate::modules) struct Pass {
    entries: Vec<(Sequence, usize)>,
    max_tokens: usize,
    layers_done: usize,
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
        Ok(Self { max_tokens, sequences: BTreeMap::new() })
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
        self.sequences
            .values()
            .flat_map(|sequence| &sequence.layers)
            .flat_map(|layer| &layer.tensors)
            .map(Tensor::byte_len)
            .sum()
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
        ensure!(!cx.saves(), State, NAME, "a cache is for inference; use Context::inference");
        let cx = cx.with_batch(self.batch(cx, counts)?);
        let entries =
            counts.iter().map(|(id, count)| (self.sequences.remove(id).unwrap_or_default(), *count)).collect();
        let shared = Arc::new(Mutex::new(Pass { entries, max_tokens: self.max_tokens, layers_done: 0 }));
        let result = work(&cx, &AttentionInputs { cache: Some(Arc::clone(&shared)), ..Default::default() });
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

    fn batch(&self, cx: &Context, counts: &[(u64, usize)]) -> Result<Batch> {
        let (mut seen, mut offsets, mut positions, most) = (HashSet::new(), vec![0], Vec::new(), self.max_tokens);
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
        Ok(Batch::packed(&tensor(&offsets)?).positions(&tensor(&positions)?).sequence_length(positions.len()))
    }
}

/// Some of the tokens of `[tokens, heads, channels]`, without a copy.
fn tokens(all: &Tensor, first: usize, count: usize) -> Result<Tensor> {
    Ok(all.view(first * all.shape().around(0).1, all.shape().with(0, count)?))
}

impl Sequence {
    /// Writes `new` keys and values after the cached ones of layer `index`, and returns all of them.
    fn append(&mut self, (index, owner): (usize, u64), new: [Tensor; 2], max_tokens: usize) -> Result<[Tensor; 2]> {
        let (old, total) = (self.length, self.length + new[0].shape()[0]);
        let fits =
            |(held, new): (&Tensor, &Tensor)| (held.dtype(), &held.shape()[1..]) == (new.dtype(), &new.shape()[1..]);
        if !self.layers.get(index).is_some_and(|layer| layer.owner == owner && layer.tensors.iter().zip(&new).all(fits))
        {
            ensure!(old == 0, State, NAME, "the sequence was filled by other layers; truncate it to 0 first");
            self.layers.truncate(index);
            self.layers.push(Layer { owner, tensors: [tokens(&new[0], 0, 0)?, tokens(&new[1], 0, 0)?] });
        }
        let tensors = &mut self.layers[index].tensors;
        for (held, new) in tensors.iter_mut().zip(&new) {
            let (device, width) = (new.device(), new.shape().around(0).1);
            if held.shape()[0] < total {
                let capacity = total.next_power_of_two().max(LEAST_CAPACITY).min(max_tokens);
                let mut grown = Tensor::empty(device, &new.shape().with(0, capacity)?, new.dtype())?;
                copy::assign(
                    device,
                    Window { tensor: &mut grown, elements: 0..old * width },
                    Some(&tokens(held, 0, old)?),
                )?;
                *held = grown;
            }
            copy::assign(device, Window { tensor: held, elements: old * width..total * width }, Some(new))?;
        }
        Ok([tokens(&tensors[0], 0, total)?, tokens(&tensors[1], 0, total)?])
    }
}

impl Pass {
    /// Caches the keys and values of the packed, causal `problem`, and attends to all that are cached.
    pub(super) fn attend(&mut self, owner: u64, problem: &Problem) -> Result<Tensor> {
        let (device, shape) = (problem.query.device(), problem.output_shape()?);
        let expected: usize = self.entries.iter().map(|entry| entry.1).sum();
        let fits = self.max_tokens > 0
            && problem.layout == Layout::Packed
            && [shape[0], problem.key.shape()[0]] == [expected; 2];
        ensure!(
            fits,
            Shape,
            NAME,
            "attention got the shape {}; this call of extend packs {expected} tokens",
            problem.query.shape()
        );
        let (mut first, mut lookups, mut parts) = (0, Vec::new(), Vec::new());
        for (sequence, count) in &mut self.entries {
            let (count, own) = (*count, |all| tokens(all, first, *count));
            let cached = sequence.append(
                (self.layers_done, owner),
                [own(&problem.key)?, own(&problem.value)?],
                self.max_tokens,
            )?;
            let oldest = sequence.length.saturating_sub(problem.window[0].unwrap_or(usize::MAX));
            let [keys, values] = cached.map(|all| tokens(&all, oldest, sequence.length + count - oldest));
            let lookup = Lookup { query: own(&problem.query)?, keys: keys?, values: values? };
            if count == 1 && problem.slopes.is_none() && problem.sinks.is_none() {
                parts.push(Err(lookups.len()));
                lookups.push(lookup);
            } else {
                parts.push(Ok(attend_in_tiles(problem, lookup)?.reshape(&[count, shape[1]])?));
            }
            first += count;
        }
        self.layers_done += 1;
        let decoded = match lookups.is_empty() {
            true => Tensor::empty(device, &[0, shape[1]], problem.query.dtype())?,
            false => decode::attend(device, &lookups, problem.scale)?,
        };
        if lookups.len() == parts.len() {
            return Ok(decoded);
        }
        let row = Shape::new(&[1, shape[1]])?;
        ops::concatenate(
            &parts
                .into_iter()
                .map(|part| part.unwrap_or_else(|index| decoded.view(index * shape[1], row)))
                .collect::<Vec<_>>(),
            0,
        )
    }
}

fn attend_in_tiles(packed: &Problem, Lookup { query, keys, values }: Lookup) -> Result<Tensor> {
    let [query, key, value] = [query, keys, values].map(|tensor| tensor.reshape(&[&[1], &tensor.shape()[..]].concat()));
    let (query, key, value) = (query?, key?, value?);
    let problem = Problem {
        query,
        key,
        value,
        layout: Layout::BatchFirst,
        documents: None,
        bottom_right: true,
        ..packed.clone()
    };
    attention::forward(packed.query.device(), &problem).map(|[output, _]| output)
}
