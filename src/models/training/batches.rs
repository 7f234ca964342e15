//! Which examples each update reads, and how they are divided among ranks and micro-batches.

use std::fmt;
use std::sync::Mutex;

use crate::comm::Group;
use crate::error::{Result, ensure, error};
use crate::kernels::random::Key;
use crate::models::{Example, Examples, Tokens};
use crate::sync::lock;
use crate::train::Batch;

const NAME: &str = "Batches";

/// Examples in batches, epoch after epoch, like PyTorch's `DataLoader`. An epoch's last batch may be smaller.
///
/// Examples are never padded. Those of a micro-batch lie end to end, and none attends to another. So neither the
/// micro-batches nor the ranks change an example's loss or its dropout masks. FP8 scales and the load-balancing loss of
/// experts are taken over a micro-batch, though.
#[must_use]
pub struct Batches<'a> {
    examples: &'a dyn Examples,
    batch_size: usize,
    /// The most examples in a micro-batch.
    max_examples: usize,
    /// The most tokens in a micro-batch of several examples.
    max_tokens: usize,
    shuffle_seed: Option<u64>,
    /// The last one that was needed.
    epoch_order: Mutex<Option<EpochOrder>>,
}

/// The indices of the examples, as one epoch reads them.
struct EpochOrder {
    epoch: usize,
    indices: Vec<usize>,
}

/// The examples of one forward and backward pass.
pub(super) struct MicroBatch {
    pub tokens: Tokens,
    /// Its place in the whole batch, for dropout.
    pub place: Batch,
}

impl<'a> Batches<'a> {
    /// Batches of `batch_size` examples over all ranks, in their own order. Each rank's share is one micro-batch.
    pub fn new(examples: &'a impl Examples, batch_size: usize) -> Result<Self> {
        ensure!(batch_size > 0, Config, NAME, "the batch size is 0; use at least 1");
        ensure!(examples.count() > 0, Data, NAME, "there are no examples");
        Ok(Self {
            examples,
            batch_size,
            max_examples: usize::MAX,
            max_tokens: usize::MAX,
            shuffle_seed: None,
            epoch_order: Mutex::default(),
        })
    }

    /// Gives each epoch an order of its own, which `seed` decides.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { shuffle_seed: Some(seed), epoch_order: Mutex::default(), ..self }
    }

    /// Puts at most `examples` in a micro-batch. Every micro-batch has at least one.
    pub fn micro_batch_size(self, examples: usize) -> Self {
        Self { max_examples: examples, ..self }
    }

    /// Fills each micro-batch with as many whole examples as fit in `tokens`, which bounds a pass's memory whatever the
    /// examples' lengths. A longer example goes alone.
    pub fn packing(self, tokens: usize) -> Self {
        Self { max_tokens: tokens, ..self }
    }

    /// The number of batches in an epoch.
    pub fn per_epoch(&self) -> usize {
        self.examples.count().div_ceil(self.batch_size)
    }

    /// The examples of batch number `index`, counted from zero over all epochs.
    ///
    /// A batch without a token to predict would have no loss. It is replaced by the next example that has one.
    pub fn batch(&self, index: usize) -> Result<Vec<Example>> {
        let count = self.examples.count();
        let epoch = index / self.per_epoch();
        let first = index % self.per_epoch() * self.batch_size;

        let mut cached_order = lock(&self.epoch_order);
        cached_order.take_if(|order| order.epoch != epoch);
        let order = &cached_order.get_or_insert_with(|| self.order_of(epoch)).indices;

        let examples = self.read(order[first..].iter().copied().take(self.batch_size))?;
        if examples.iter().any(|example| example.predicted_count() > 0) {
            return Ok(examples);
        }
        for &index in order.iter().cycle().skip(first).take(count) {
            let example = self.examples.example(index)?;
            if example.predicted_count() > 0 {
                return Ok(vec![example]);
            }
        }
        Err(error!(Data, NAME, "no example has a token to predict"))
    }

    fn order_of(&self, epoch: usize) -> EpochOrder {
        let mut indices: Vec<_> = (0..self.examples.count()).collect();
        if let Some(seed) = self.shuffle_seed {
            // Fisher and Yates's shuffle.
            let key = Key(seed).with_text(NAME).with(epoch as u64);
            for last in 1..indices.len() {
                let Key(random) = key.with(last as u64);
                indices.swap(last, (random % (last as u64 + 1)) as usize);
            }
        }
        EpochOrder { epoch, indices }
    }

    /// Every example once, in batches and without shuffling.
    pub(super) fn in_order(&self) -> impl Iterator<Item = Result<Vec<Example>>> {
        let count = self.examples.count();
        (0..count).step_by(self.batch_size).map(move |first| self.read((first..count).take(self.batch_size)))
    }

    fn read(&self, indices: impl Iterator<Item = usize>) -> Result<Vec<Example>> {
        indices.map(|index| self.examples.example(index)).collect()
    }

    /// This rank's share of `batch`. Examples with nothing to predict are left out, since they add no gradient.
    pub(super) fn micro_batches(&self, batch: &[Example], replicas: &Group) -> Result<Vec<MicroBatch>> {
        let useful: Vec<_> = batch.iter().filter(|example| example.predicted_count() > 0).collect();
        let mut remaining = replicas.shard(useful.len());
        let mut first_token: usize = useful[..remaining.start].iter().map(|example| example.ids().len()).sum();
        let mut micro_batches = Vec::new();
        while !remaining.is_empty() {
            let examples = self.first_micro_batch(&useful[remaining.clone()]);
            let loss_mask: Vec<_> = examples.iter().flat_map(|example| example.loss_mask()).copied().collect();
            let tokens = Tokens::new(examples.iter().map(|example| example.ids())).loss_mask(&loss_mask)?;
            let place = Batch { first_token: Some(first_token), ..Batch::default().slice_from(remaining.start) };
            micro_batches.push(MicroBatch { tokens, place });
            remaining.start += examples.len();
            first_token += loss_mask.len();
        }
        Ok(micro_batches)
    }

    /// As many of the first `examples` as fit in a micro-batch.
    fn first_micro_batch<'b>(&self, examples: &'b [&'b Example]) -> &'b [&'b Example] {
        let mut tokens = 0;
        let fitting = examples.iter().take(self.max_examples).take_while(|example| {
            tokens += example.ids().len();
            tokens <= self.max_tokens
        });
        &examples[..fitting.count().max(1)]
    }
}

impl fmt::Debug for Batches<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches")
            .field("examples", &self.examples.count())
            .field("batch_size", &self.batch_size)
            .field("shuffle_seed", &self.shuffle_seed)
            .finish_non_exhaustive()
    }
}
