//! Attention over a KV cache, during one pass of some sequences' new tokens through a model.

use std::ops::Range;
use std::sync::Arc;

use super::NAME;
use super::pool::PagePool;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::kernels::attention::{self, Problem};
use crate::kernels::copy;
use crate::kernels::decode::{self, DeviceTables, KeysAndValues, LayerRegions, PAGE_TOKENS, PagedLayer, PagedSequence};
use crate::kernels::heads::Heads;
use crate::kernels::quantize::Emit;
use crate::tensor::{DType, SliceMut, Tensor};
use crate::train::Layout;

pub(super) const OTHER_LAYERS: &str = "the sequence was filled by other layers; truncate it to 0 first";

/// One call of attention in a pass, and its place in every page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CachedLayer {
    /// The id of the attention module.
    module_id: u64,
    /// That of the keys and values which the module computes, whatever the pages store.
    dtype: DType,
    regions: LayerRegions,
}

/// What a page holds: the layers in the order in which they run.
pub(super) type PageLayout = Arc<[CachedLayer]>;

pub(super) fn page_bytes(layers: &[CachedLayer]) -> usize {
    layers.last().map_or(0, |layer| layer.regions.bytes().end)
}

/// How the new tokens of one pass are packed, as tensors on the device.
#[derive(Clone, Debug)]
pub(super) struct Packing {
    /// Where each sequence's new tokens start, and then where the last one's end, as `I32`.
    pub cu_seqlens: Tensor,
    /// The position of each new token in its sequence, as `I32`.
    pub positions: Tensor,
    /// Present on a GPU, if the pages' layout is known.
    pub tables: Option<DeviceTables>,
}

/// What a pass over empty sequences has learnt so far. The size of their pages is not known until the last layer has
/// run, so each layer writes to pieces of its own, which are joined in the end.
#[derive(Debug, Default)]
pub(super) struct FirstPass {
    layers: Vec<CachedLayer>,
    /// For each layer, its piece of every page of every sequence.
    pieces: Vec<Vec<Tensor>>,
}

/// The sequences that a [`KvCache`](super::KvCache) has lent to one forward pass, and how far that pass has come.
#[derive(Debug, Default)]
pub(in crate::modules) struct CachedForward {
    /// In the order in which their new tokens are packed.
    pub(super) sequences: Vec<PagedSequence>,
    /// Absent if all the sequences are empty.
    pub(super) layout: Option<PageLayout>,
    pub(super) first_pass: FirstPass,
    /// Whether a new layout stores FP8.
    pub(super) is_fp8: bool,
    pub(super) pool: PagePool,
    pub(super) layers_done: usize,
    /// Present only while the layers run.
    pub(super) packing: Option<Packing>,
}

impl CachedForward {
    /// Caches the keys and values of the packed, causal `problem`, and attends to all that are cached. Query, key and
    /// value must each be a whole tensor.
    pub(in crate::modules::attention) fn attend(&mut self, module_id: u64, problem: &Problem) -> Result<Tensor> {
        let token_count = self.sequences.last().map_or(0, |sequence| sequence.rows().end);
        let has_expected_tokens = problem.layout == Layout::Packed
            && problem.query.shape()[0] == token_count
            && problem.key.shape()[0] == token_count;
        let Some(packing) = self.packing.clone().filter(|_| has_expected_tokens) else {
            let found = problem.query.shape();
            return Err(error!(
                Shape,
                NAME, "attention got the shape {found}; this call of extend packs {token_count} tokens"
            ));
        };

        let new_kv = KeysAndValues { keys: problem.key.tensor.clone(), values: problem.value.tensor.clone() };
        let dtype = new_kv.keys.dtype();
        let layer_with =
            |stored, offset| CachedLayer { module_id, dtype, regions: LayerRegions::new(&new_kv, stored, offset) };
        let output = if let Some(layout) = &self.layout {
            let is_this_layer =
                |layer: &&CachedLayer| **layer == layer_with(layer.regions.keys.dtype, layer.regions.keys.offset);
            let layer = layout.get(self.layers_done).filter(is_this_layer);
            let regions = layer.ok_or_else(|| error!(State, NAME, "{OTHER_LAYERS}"))?.regions;
            attend_in_pages(problem, &new_kv, regions, &mut self.sequences, &packing)?
        } else {
            let stored = if self.is_fp8 { DType::E4M3 } else { dtype };
            let layer = layer_with(stored, page_bytes(&self.first_pass.layers));
            self.attend_in_pieces(problem, &new_kv, layer, packing)?
        };
        self.layers_done += 1;
        Ok(output)
    }

    /// Runs one layer of a [`FirstPass`].
    fn attend_in_pieces(
        &mut self,
        problem: &Problem,
        new_kv: &KeysAndValues,
        layer: CachedLayer,
        packing: Packing,
    ) -> Result<Tensor> {
        let device = new_kv.keys.device();
        let page_count = |sequence: &PagedSequence| sequence.new_tokens.div_ceil(PAGE_TOKENS);
        self.pool.check_room(self.sequences.iter().map(page_count).sum(), layer.regions.bytes().end)?;

        let regions = LayerRegions::new(new_kv, layer.regions.keys.dtype, 0);
        let new_piece = |_| Tensor::empty(device, &[regions.bytes().len()], DType::U8);
        let mut sequences = Vec::new();
        for sequence in &self.sequences {
            let pages = (0..page_count(sequence)).map(new_piece).collect::<Result<_>>()?;
            sequences.push(PagedSequence { pages, ..*sequence });
        }
        let packing = Packing { tables: decode::upload_tables(device, &sequences)?, ..packing };
        let output = attend_in_pages(problem, new_kv, regions, &mut sequences, &packing)?;

        self.first_pass.layers.push(layer);
        self.first_pass.pieces.push(sequences.into_iter().flat_map(|sequence| sequence.pages).collect());
        Ok(output)
    }

    /// Checks that all layers ran, or gives the sequences of a [`FirstPass`] their pages. Returns the pages' layout.
    pub(super) fn finish(&mut self, device: &Device) -> Result<PageLayout> {
        if let Some(layout) = &self.layout {
            let layers_done = self.layers_done;
            let expected = layout.len();
            ensure!(layers_done == expected, State, NAME, "{layers_done} layers ran, but it holds {expected}");
            return Ok(Arc::clone(layout));
        }

        let FirstPass { layers, pieces } = std::mem::take(&mut self.first_pass);
        // Each piece is dropped once it is copied, so that the keys and values are never held twice.
        let mut pieces: Vec<_> = pieces.into_iter().map(Vec::into_iter).collect();
        for sequence in &mut self.sequences {
            for _ in 0..sequence.new_tokens.div_ceil(PAGE_TOKENS) {
                sequence.pages.push(self.pool.allocate(device, page_bytes(&layers))?);
                let page = sequence.pages.last_mut().expect("it was just added");
                for (layer, piece) in layers.iter().zip(pieces.iter_mut().filter_map(Iterator::next)) {
                    copy::assign(device, SliceMut { tensor: page, elements: layer.regions.bytes() }, Some(&piece))?;
                }
            }
        }
        Ok(layers.into())
    }
}

/// Appends `new_kv` to the pages of `sequences`. All that decode then share one launch, and each other goes alone.
fn attend_in_pages(
    problem: &Problem,
    new_kv: &KeysAndValues,
    regions: LayerRegions,
    sequences: &mut [PagedSequence],
    packing: &Packing,
) -> Result<Tensor> {
    let device = problem.query.tensor.device();
    let shape = problem.output_shape()?;
    if shape[0] == 0 {
        return Tensor::empty(device, &shape, problem.query.dtype());
    }
    let mut layer = PagedLayer { regions, sequences, positions: &packing.positions, tables: packing.tables.as_ref() };
    decode::append(device, &mut layer, new_kv)?;

    if let [PagedSequence { is_decoding: false, .. }] = layer.sequences {
        return prefill(problem, &layer, 0)?.reshape(&shape);
    }
    let mut output = Tensor::empty(device, &shape, problem.query.dtype())?;
    if layer.sequences.iter().any(|sequence| sequence.is_decoding) {
        decode::attend(device, &layer, problem, &mut output)?;
    }
    for (index, sequence) in layer.sequences.iter().enumerate() {
        if !sequence.is_decoding && sequence.new_tokens > 0 {
            let Range { start, end } = sequence.rows();
            let rows = SliceMut { tensor: &mut output, elements: start * shape[1]..end * shape[1] };
            copy::assign(device, rows, Some(&prefill(problem, &layer, index)?))?;
        }
    }
    Ok(output)
}

/// Runs the training kernel's forward pass for the sequence at `index`. It reads the new tokens' keys and values from
/// the pages too, so that they are rounded as decoding finds them.
fn prefill(packed: &Problem, layer: &PagedLayer<'_>, index: usize) -> Result<Tensor> {
    let device = packed.query.tensor.device();
    let dtype = packed.query.dtype();
    let sequence = &layer.sequences[index];
    let visible = decode::visible_positions(packed, sequence);
    let KeysAndValues { keys, values } = decode::gather(device, layer, index, visible, dtype)?;

    let as_batch_of_one = |tensor: Tensor| tensor.reshape(&[&[1], &tensor.shape()[..]].concat()).map(Heads::from);
    let problem = Problem {
        query: as_batch_of_one(packed.query.tensor.leading_rows(sequence.rows())?)?,
        key: as_batch_of_one(keys)?,
        value: as_batch_of_one(values)?,
        layout: Layout::BatchFirst,
        cu_seqlens: None,
        is_bottom_right: true,
        ..packed.clone()
    };
    attention::forward(device, &problem, &Emit::dense(dtype))?.output.into_dense()
}
