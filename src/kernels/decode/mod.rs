//! The kernels of the paged KV cache: appending tokens to pages, gathering them again, and decoding attention, in which
//! one new token per sequence attends to that sequence's pages.

mod cpu;
mod cpu_pages;
mod cuda;
mod pages;

use std::ops::Range;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::attention::Problem;
use crate::tensor::{DType, Tensor};
pub use pages::{DeviceTables, KeysAndValues, LayerRegions, PAGE_TOKENS, PagedSequence};

/// Sequences up to this long all have the same [`length_bound`].
const MIN_LENGTH_BOUND: usize = 256;

/// One layer's view of the sequences of a pass.
pub struct PagedLayer<'a> {
    pub regions: LayerRegions,
    /// In the order in which their new tokens are packed.
    pub sequences: &'a mut [PagedSequence],
    /// The position of each new token in its sequence, as `I32`.
    pub positions: &'a Tensor,
    /// From [`upload_tables`].
    pub tables: Option<&'a DeviceTables>,
}

/// The page tables for a GPU. A CPU reads the sequences themselves, and gets none.
pub fn upload_tables(device: &Device, sequences: &[PagedSequence]) -> Result<Option<DeviceTables>> {
    match device.backend() {
        Backend::Cpu(_) => Ok(None),
        Backend::Cuda(_) => cuda::upload_tables(device, sequences).map(Some),
    }
}

/// A bound on the lengths of the sequences that decode. It is all that a launch takes from the lengths on the host, and
/// it changes seldom, so that a graph stays valid for long.
pub fn length_bound(sequences: &[PagedSequence]) -> usize {
    let longest = sequences.iter().filter(|sequence| sequence.is_decoding).map(PagedSequence::new_length).max();
    longest.unwrap_or(0).next_power_of_two().max(MIN_LENGTH_BOUND)
}

/// Writes the keys and values of all new tokens into their pages. For FP8 pages it casts each head of each token with a
/// scale of its own.
pub fn append(device: &Device, layer: &mut PagedLayer<'_>, new_kv: &KeysAndValues) -> Result<()> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu_pages::append(cpu, layer, new_kv),
        Backend::Cuda(cuda) => cuda::append(cuda, layer, new_kv),
    }
}

/// Copies the tokens at `positions` of the sequence at `index` out of its pages, as `dtype`.
pub fn gather(
    device: &Device,
    layer: &PagedLayer<'_>,
    index: usize,
    positions: Range<usize>,
    dtype: DType,
) -> Result<KeysAndValues> {
    let LayerRegions { keys, values } = layer.regions;
    let empty = |channels| Tensor::empty(device, &[positions.len(), keys.kv_heads, channels], dtype);
    let mut output = KeysAndValues { keys: empty(keys.channels)?, values: empty(values.channels)? };
    match device.backend() {
        Backend::Cpu(cpu) => {
            let pages = &layer.sequences[index].pages;
            cpu_pages::gather(cpu, pages, keys, positions.clone(), &mut output.keys)?;
            cpu_pages::gather(cpu, pages, values, positions, &mut output.values)?;
        }
        Backend::Cuda(cuda) => cuda::gather(cuda, layer, index, positions, &output)?,
    }
    Ok(output)
}

/// Attends for all sequences that decode, of which there is at least one, and writes their rows of `output`. Their new
/// tokens have been appended.
///
/// Of the packed, causal `problem` it reads the query, which is a whole tensor, and the softmax scale, the soft cap, the
/// window, the ALiBi slopes and the sinks.
pub fn attend(device: &Device, layer: &PagedLayer<'_>, problem: &Problem, output: &mut Tensor) -> Result<()> {
    output.make_unique()?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::attend(cpu, layer, problem, output),
        Backend::Cuda(cuda) => cuda::attend(cuda, layer, problem, output),
    }
}

/// The positions that attention reads for the new tokens of `sequence`.
pub fn visible_positions(problem: &Problem, sequence: &PagedSequence) -> Range<usize> {
    problem.first_needed_key(sequence.length)..sequence.new_length()
}
