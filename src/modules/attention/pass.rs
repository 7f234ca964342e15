//! One pass of some sequences' new tokens through the layers that cache them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::error::{Result, ensure, error};
use crate::kernels::attention::{self, Problem};
use crate::kernels::copy;
use crate::kernels::decode::{self, Decoding};
use crate::kernels::replay::place_of;
use crate::ops;
use crate::tensor::{Tensor, Window};
use crate::train::{Context, Layout, Premises};

pub(super) const NAME: &str = "KvCache";
const LEAST_CAPACITY: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Sequence {
    pub length: usize,
    /// One for each call of attention in a pass, in their order.
    pub layers: Vec<Layer>,
}

#[derive(Debug)]
pub(super) struct Layer {
    owner: u64,
    /// Keys and values as `[capacity, groups, channels]`. What lies past the sequence's length is never read.
    tensors: [Tensor; 2],
}

#[derive(Debug, Default)]
pub(in crate::modules) struct Pass {
    /// Each with its number of new tokens.
    pub(super) entries: Vec<(Sequence, usize)>,
    pub(super) max_tokens: usize,
    pub(super) layers_done: usize,
    /// Of the new tokens, while the pass runs.
    pub(super) positions: Option<Tensor>,
    /// Whether some kernel was told a length, which a replay would not update.
    pub(super) has_used_lengths: bool,
}

impl Sequence {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(|layer| &layer.tensors)
    }

    /// The keys and values of layer `index`, with room for `count` more tokens like `new`.
    fn reserve(
        &mut self,
        (index, owner): (usize, u64),
        new: &[Tensor; 2],
        count: usize,
        max_tokens: usize,
    ) -> Result<&mut [Tensor; 2]> {
        let old = self.length;
        let total = self.length + count;
        let fits =
            |(held, new): (&Tensor, &Tensor)| (held.dtype(), &held.shape()[1..]) == (new.dtype(), &new.shape()[1..]);
        if !self.layers.get(index).is_some_and(|layer| layer.owner == owner && layer.tensors.iter().zip(new).all(fits))
        {
            ensure!(old == 0, State, NAME, "the sequence was filled by other layers; truncate it to 0 first");
            self.layers.truncate(index);
            self.layers.push(Layer { owner, tensors: [new[0].leading_rows(0..0)?, new[1].leading_rows(0..0)?] });
        }
        let tensors = &mut self.layers[index].tensors;
        for held in tensors.iter_mut().filter(|held| held.shape()[0] < total) {
            let capacity = total.next_power_of_two().max(LEAST_CAPACITY).min(max_tokens);
            let mut grown = Tensor::empty(held.device(), &held.shape().with(0, capacity)?, held.dtype())?;
            write(&mut grown, 0, &held.leading_rows(0..old)?)?;
            *held = grown;
        }
        Ok(tensors)
    }
}

fn write(all: &mut Tensor, first: usize, tokens: &Tensor) -> Result<()> {
    let start = first * all.shape().around(0).1;
    copy::assign(
        tokens.device(),
        Window { tensor: all, elements: start..start + tokens.shape().elements() },
        Some(tokens),
    )
}

impl Pass {
    /// What a replay of this pass on a GPU would rest on, if each sequence has room for its one new token.
    pub(super) fn premises(&self, cx: &Context) -> Option<Premises> {
        let mut all = vec![BuildHasherDefault::<DefaultHasher>::new().hash_one(cx.recipe())];
        for (sequence, count) in &self.entries {
            let has_room = sequence.tensors().all(|held| held.shape()[0] > sequence.length);
            (*count == 1 && has_room && sequence.length > 0 && !self.has_used_lengths).then_some(())?;
            all.extend(sequence.tensors().flat_map(|held| [place_of(Some(held)), held.shape()[0] as u64]));
        }
        (!self.entries.is_empty()).then_some(Premises(all))
    }

    /// A graph runs them.
    pub(super) fn skip_layers(&mut self) {
        self.layers_done = self.entries.first().map_or(0, |entry| entry.0.layers.len());
    }

    /// Caches the keys and values of the packed, causal `problem`, and attends to all that are cached.
    pub(super) fn attend(&mut self, owner: u64, problem: &Problem) -> Result<Tensor> {
        let device = problem.query.device();
        let shape = problem.output_shape()?;
        let max_tokens = self.max_tokens;
        let expected: usize = self.entries.iter().map(|entry| entry.1).sum();
        let fits = problem.layout == Layout::Packed && [shape[0], problem.key.shape()[0]] == [expected; 2];
        let positions = self.positions.as_ref().filter(|_| fits).ok_or_else(|| {
            let found = problem.query.shape();
            error!(Shape, NAME, "attention got the shape {found}; this call of extend packs {expected} tokens")
        })?;
        let layer = (self.layers_done, owner);
        let behind = problem.window[0].unwrap_or(usize::MAX);
        let decodes = |entry: &(Sequence, usize)| entry.1 == 1 && problem.slopes.is_none() && problem.sinks.is_none();
        let mut rows = 0..0;
        let mut parts = Vec::new();
        for run in self.entries.chunk_by_mut(|a, b| decodes(a) && decodes(b)) {
            rows = rows.end..rows.end + run.iter().map(|entry| entry.1).sum::<usize>();
            let own = |all: &Tensor| all.leading_rows(rows.clone());
            let is_decoded = decodes(&run[0]);
            let (query, new, mut caches) =
                (own(&problem.query)?, [own(&problem.key)?, own(&problem.value)?], Vec::new());
            for (sequence, count) in run {
                let length = sequence.length;
                caches.push((sequence.reserve(layer, &new, *count, max_tokens)?, length));
            }
            self.has_used_lengths |= !is_decoded;
            parts.push(match is_decoded {
                true => decode::attend(
                    device,
                    Decoding { query, new, caches, positions: own(positions)?, behind, scale: problem.scale },
                )?,
                false => attend_in_tiles(problem, query, new, caches.remove(0))?.reshape(&[rows.len(), shape[1]])?,
            });
        }
        self.layers_done += 1;
        match parts.len() {
            0 => Tensor::empty(device, &shape, problem.query.dtype()),
            1 => Ok(parts.remove(0)),
            _ => ops::concatenate(&parts, 0),
        }
    }
}

fn attend_in_tiles(
    packed: &Problem,
    query: Tensor,
    new: [Tensor; 2],
    (cache, length): (&mut [Tensor; 2], usize),
) -> Result<Tensor> {
    let seen = length.saturating_sub(packed.window[0].unwrap_or(usize::MAX))..length + query.shape()[0];
    if !query.shape().contains(&0) {
        cache.iter_mut().zip(&new).try_for_each(|(all, new)| write(all, length, new))?;
    }
    let as_batch = |tensor: Tensor| tensor.reshape(&[&[1], &tensor.shape()[..]].concat());
    let [key, value] = cache.each_ref().map(|all| as_batch(all.leading_rows(seen.clone())?));
    let problem = Problem {
        query: as_batch(query)?,
        key: key?,
        value: value?,
        layout: Layout::BatchFirst,
        documents: None,
        bottom_right: true,
        ..packed.clone()
    };
    attention::forward(packed.query.device(), &problem).map(|[output, _]| output)
}
