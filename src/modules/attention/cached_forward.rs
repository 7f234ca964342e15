//! Attention over a KV cache, during one pass of some sequences' new tokens through a model.

use std::ops::Range;

use crate::device::Lifetime;
use crate::error::{Result, ensure, error};
use crate::kernels::attention::{self, Problem};
use crate::kernels::copy;
use crate::kernels::decode::{self, DecodeStep, KeysAndValues, SequenceCache};
use crate::kernels::heads::Heads;
use crate::kernels::quantize::Emit;
use crate::ops;
use crate::tensor::{SliceMut, Tensor};
use crate::train::Layout;

pub(super) const NAME: &str = "KvCache";
/// The tokens that a sequence's first buffers have room for.
const MIN_CAPACITY: usize = 32;

/// One sequence's keys and values in every layer.
#[derive(Debug, Default)]
pub(super) struct CachedSequence {
    /// In tokens.
    pub length: usize,
    /// One for each call of attention in a pass, in their order.
    pub layers: Vec<LayerCache>,
}

/// One sequence's keys and values in one layer.
#[derive(Debug)]
pub(super) struct LayerCache {
    /// The id of the attention module that filled it.
    module_id: u64,
    /// Their first axis is a capacity. What lies past the sequence's length is never read.
    buffers: KeysAndValues,
}

/// A sequence that takes part in a pass.
#[derive(Debug)]
pub(super) struct ActiveSequence {
    /// Its length does not count the new tokens until the pass has succeeded.
    pub cached: CachedSequence,
    pub new_tokens: usize,
}

/// The sequences that a [`KvCache`](super::KvCache) has lent to one forward pass, and how far that pass has come.
#[derive(Debug, Default)]
pub(in crate::modules) struct CachedForward {
    /// In the order in which their new tokens are packed.
    pub(super) sequences: Vec<ActiveSequence>,
    pub(super) max_tokens: usize,
    pub(super) layers_done: usize,
    /// The position of each new token in its sequence, as `I32`. It is present only while the layers run.
    pub(super) positions: Option<Tensor>,
    /// Whether some kernel took a sequence's length from the host, which the replay of a graph would not update.
    pub(super) has_used_host_lengths: bool,
}

/// The layer that is attending.
#[derive(Clone, Copy)]
struct CurrentLayer {
    /// How many layers came before it in this pass.
    index: usize,
    module_id: u64,
    max_tokens: usize,
}

impl LayerCache {
    /// Whether the module filled it, with the dtype, heads and channels of these keys and values.
    fn matches(&self, module_id: u64, new_kv: &KeysAndValues) -> bool {
        let has_same_rows =
            |buffer: &Tensor, new: &Tensor| buffer.dtype() == new.dtype() && buffer.shape()[1..] == new.shape()[1..];
        self.module_id == module_id
            && has_same_rows(&self.buffers.keys, &new_kv.keys)
            && has_same_rows(&self.buffers.values, &new_kv.values)
    }
}

impl CachedSequence {
    /// The key and value buffers of all layers.
    pub fn buffers(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(|layer| [&layer.buffers.keys, &layer.buffers.values])
    }

    /// The key and value buffers of `layer`, with room for `new_tokens` more rows like those of `new_kv`.
    fn reserve(
        &mut self,
        layer: CurrentLayer,
        new_kv: &KeysAndValues,
        new_tokens: usize,
    ) -> Result<&mut KeysAndValues> {
        let is_reusable = self.layers.get(layer.index).is_some_and(|cache| cache.matches(layer.module_id, new_kv));
        if !is_reusable {
            ensure!(self.length == 0, State, NAME, "the sequence was filled by other layers; truncate it to 0 first");
            self.layers.truncate(layer.index);
            let buffers =
                KeysAndValues { keys: new_kv.keys.leading_rows(0..0)?, values: new_kv.values.leading_rows(0..0)? };
            self.layers.push(LayerCache { module_id: layer.module_id, buffers });
        }

        let new_length = self.length + new_tokens;
        let buffers = &mut self.layers[layer.index].buffers;
        for buffer in [&mut buffers.keys, &mut buffers.values] {
            if buffer.shape()[0] < new_length {
                let capacity = new_length.next_power_of_two().max(MIN_CAPACITY).min(layer.max_tokens);
                let shape = buffer.shape().with(0, capacity)?;
                let mut grown = Tensor::empty_for(buffer.device(), &shape, buffer.dtype(), Lifetime::Long)?;
                write_tokens(&mut grown, 0, &buffer.leading_rows(0..self.length)?)?;
                *buffer = grown;
            }
        }
        Ok(buffers)
    }
}

/// Copies `tokens` into `buffer`, from row `first_token` on.
fn write_tokens(buffer: &mut Tensor, first_token: usize, tokens: &Tensor) -> Result<()> {
    let elements_per_token = buffer.shape().inner_size(0);
    let start = first_token * elements_per_token;
    let window = SliceMut { tensor: buffer, elements: start..start + tokens.shape().elements() };
    copy::assign(tokens.device(), window, Some(tokens))
}

impl CachedForward {
    /// Whether a CUDA graph can do this pass: each sequence decodes one token, and no buffer has to grow for it.
    pub(super) fn is_capturable(&self) -> bool {
        let decodes_in_place = |ActiveSequence { cached, new_tokens }: &ActiveSequence| {
            *new_tokens == 1 && cached.length > 0 && cached.buffers().all(|buffer| buffer.shape()[0] > cached.length)
        };
        !self.has_used_host_lengths && !self.sequences.is_empty() && self.sequences.iter().all(decodes_in_place)
    }

    /// Counts every layer as done, because a graph runs them without calling [`Self::attend`].
    pub(super) fn mark_layers_replayed(&mut self) {
        self.layers_done = self.sequences.first().map_or(0, |sequence| sequence.cached.layers.len());
    }

    /// Caches the keys and values of the packed, causal `problem`, and attends to all that are cached. Query, key and
    /// value must each be a whole tensor.
    pub(super) fn attend(&mut self, module_id: u64, problem: &Problem) -> Result<Tensor> {
        let output_shape = problem.output_shape()?;
        let token_count = new_token_count(&self.sequences);
        let has_expected_tokens =
            problem.layout == Layout::Packed && output_shape[0] == token_count && problem.key.shape()[0] == token_count;
        let positions = match &self.positions {
            Some(positions) if has_expected_tokens => positions,
            _ => {
                let found = problem.query.shape();
                return Err(error!(
                    Shape,
                    NAME, "attention got the shape {found}; this call of extend packs {token_count} tokens"
                ));
            }
        };

        // Neighbouring sequences that can use the decode kernel share one launch. Each of the others goes alone.
        let layer = CurrentLayer { index: self.layers_done, module_id, max_tokens: self.max_tokens };
        let can_decode = |sequence: &ActiveSequence| {
            sequence.new_tokens == 1
                && problem.alibi_slopes.is_none()
                && problem.sinks.is_none()
                && problem.soft_cap.is_none()
                // The decode kernel sums in another order than the training kernel.
                && !problem.is_batch_invariant()
        };
        let mut outputs = Vec::new();
        let mut first_row = 0;
        for batch in self.sequences.chunk_by_mut(|left, right| can_decode(left) && can_decode(right)) {
            let rows = first_row..first_row + new_token_count(batch);
            first_row = rows.end;
            if can_decode(&batch[0]) {
                outputs.push(decode(problem, layer, batch, rows, positions)?);
            } else {
                self.has_used_host_lengths = true;
                let output = prefill(problem, layer, &mut batch[0], rows.clone())?;
                outputs.push(output.reshape(&[rows.len(), output_shape[1]])?);
            }
        }
        self.layers_done += 1;

        match outputs.len() {
            0 => Tensor::empty(problem.query.tensor.device(), &output_shape, problem.query.dtype()),
            1 => Ok(outputs.remove(0)),
            _ => ops::concatenate(&outputs, 0),
        }
    }
}

fn new_token_count(sequences: &[ActiveSequence]) -> usize {
    sequences.iter().map(|sequence| sequence.new_tokens).sum()
}

/// The keys and the values of the tokens at `rows`.
fn new_keys_and_values(packed: &Problem, rows: &Range<usize>) -> Result<KeysAndValues> {
    Ok(KeysAndValues {
        keys: packed.key.tensor.leading_rows(rows.clone())?,
        values: packed.value.tensor.leading_rows(rows.clone())?,
    })
}

/// How many earlier tokens a token attends to.
fn left_window(packed: &Problem) -> usize {
    packed.window.left.unwrap_or(usize::MAX)
}

/// Runs the decode kernel for `sequences`, whose one new token each is at `rows` of `packed`.
fn decode(
    packed: &Problem,
    layer: CurrentLayer,
    sequences: &mut [ActiveSequence],
    rows: Range<usize>,
    positions: &Tensor,
) -> Result<Tensor> {
    let query = packed.query.tensor.leading_rows(rows.clone())?;
    let new_kv = new_keys_and_values(packed, &rows)?;
    let mut caches = Vec::new();
    for ActiveSequence { cached, new_tokens } in sequences {
        let length = cached.length;
        caches.push(SequenceCache { buffers: cached.reserve(layer, &new_kv, *new_tokens)?, length });
    }
    let step = DecodeStep {
        query,
        new_kv,
        caches,
        positions: positions.leading_rows(rows)?,
        left_window: left_window(packed),
        scale: packed.softmax_scale,
    };
    decode::attend(packed.query.tensor.device(), step)
}

/// Runs the training kernel's forward pass for one sequence, whose new tokens are at `rows` of `packed`.
fn prefill(packed: &Problem, layer: CurrentLayer, sequence: &mut ActiveSequence, rows: Range<usize>) -> Result<Tensor> {
    let query = packed.query.tensor.leading_rows(rows.clone())?;
    let new_kv = new_keys_and_values(packed, &rows)?;
    let old_length = sequence.cached.length;
    let buffers = sequence.cached.reserve(layer, &new_kv, sequence.new_tokens)?;
    if !query.shape().contains(&0) {
        write_tokens(&mut buffers.keys, old_length, &new_kv.keys)?;
        write_tokens(&mut buffers.values, old_length, &new_kv.values)?;
    }

    let visible = packed.first_needed_key(old_length)..old_length + rows.len();
    let as_batch_of_one = |tensor: Tensor| tensor.reshape(&[&[1], &tensor.shape()[..]].concat()).map(Heads::from);
    let KeysAndValues { keys, values } = buffers;
    let problem = Problem {
        query: as_batch_of_one(query)?,
        key: as_batch_of_one(keys.leading_rows(visible.clone())?)?,
        value: as_batch_of_one(values.leading_rows(visible)?)?,
        layout: Layout::BatchFirst,
        cu_seqlens: None,
        is_bottom_right: true,
        ..packed.clone()
    };
    attention::forward(packed.query.tensor.device(), &problem, &Emit::dense(packed.query.dtype()))?.output.into_dense()
}
