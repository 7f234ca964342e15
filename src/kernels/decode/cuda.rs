//! Launches `cuda/decode.cu`. As in Flash-Decoding, long caches are cut into splits, which a second kernel merges.

use std::iter::repeat_n;
use std::ops::Range;

use super::pages::Region;
use super::{DeviceTables, KeysAndValues, LayerRegions, PAGE_TOKENS, PagedLayer, PagedSequence, length_bound};
use crate::device::{Cuda, Device, Launch};
use crate::error::{Result, ensure};
use crate::kernels::attention::Problem;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::kernel_argument;
use crate::tensor::{DType, Tensor};

const MAX_CHANNELS: usize = 256;
/// The kernel counts tokens in an i32.
const MAX_WINDOW: usize = 1 << 30;
/// Shorter splits would not pay for the kernel that merges them.
const MIN_TOKENS_PER_SPLIT: usize = 256;
const BLOCKS_PER_SM: usize = 2;

kernel_argument! {
    struct PageRegion {
        offset: usize,
        dtype: i64,
        kv_heads: usize,
        channels: usize,
    }

    struct KvPages {
        addresses: Array,
        first_pages: Array,
        positions: Array,
        keys: PageRegion,
        values: PageRegion,
    }

    struct AppendToPages {
        pages: KvPages,
        key: Array,
        value: Array,
        tokens: usize,
    }

    struct GatherFromPages {
        pages: KvPages,
        key: Array,
        value: Array,
        tokens: usize,
        sequence_row: usize,
        first_position: usize,
    }

    struct DecodeAttention {
        pages: KvPages,
        decoding_rows: Array,
        query: Array,
        alibi_slopes: Array,
        sinks: Array,
        output: Array,
        split_results: Array,
        heads: usize,
        window: usize,
        splits: usize,
        scale: f32,
        soft_cap: f32,
    }

    struct MergeSplits {
        split_results: Array,
        decoding_rows: Array,
        output: Array,
        heads: usize,
        value_channels: usize,
        splits: usize,
    }
}

pub fn upload_tables(device: &Device, sequences: &[PagedSequence]) -> Result<DeviceTables> {
    let mut addresses = Vec::new();
    let mut first_pages = Vec::new();
    let mut decoding_rows = Vec::new();
    for sequence in sequences {
        first_pages.extend(repeat_n(addresses.len() as i32, sequence.new_tokens));
        addresses.extend(sequence.pages.iter().map(Tensor::address));
        if sequence.is_decoding {
            decoding_rows.push(sequence.first_row as i32);
        }
    }
    // A graph has the table's size built in, so that grows in few steps.
    let min_pages = sequences.len() * length_bound(&[]) / PAGE_TOKENS;
    addresses.resize(addresses.len().max(min_pages).next_power_of_two(), 0);

    let addresses: &[u8] = bytemuck::cast_slice(&addresses);
    Ok(DeviceTables {
        addresses: Tensor::from_slice(device, &[addresses.len()], addresses)?,
        first_pages: Tensor::from_slice(device, &[first_pages.len()], &first_pages)?,
        decoding_rows: Tensor::from_slice(device, &[decoding_rows.len()], &decoding_rows)?,
    })
}

fn tables<'a>(layer: &PagedLayer<'a>) -> &'a DeviceTables {
    layer.tables.expect("a pass on a GPU has uploaded its page tables")
}

fn kv_pages(layer: &PagedLayer<'_>) -> Result<KvPages> {
    let LayerRegions { keys, values } = layer.regions;
    let widest = keys.channels.max(values.channels);
    ensure!(
        widest <= MAX_CHANNELS,
        Shape,
        "attention",
        "a head has {widest} channels; the limit on a GPU is {MAX_CHANNELS}"
    );
    let region =
        |Region { offset, dtype, kv_heads, channels }| PageRegion { offset, dtype: dtype as i64, kv_heads, channels };
    Ok(KvPages {
        addresses: Array::from(&tables(layer).addresses),
        first_pages: Array::from(&tables(layer).first_pages),
        positions: layer.positions.into(),
        keys: region(keys),
        values: region(values),
    })
}

/// A warp for each head of each of `tokens`. The second row of blocks takes the values.
fn warp_per_head(kernel: &'static str, layer: &PagedLayer<'_>, tokens: usize) -> Launch<'static> {
    Launch { blocks_y: 2, ..Launch::warp_per_item("decode", kernel, tokens * layer.regions.keys.kv_heads) }
}

pub fn append(cuda: Cuda<'_>, layer: &PagedLayer<'_>, new_kv: &KeysAndValues) -> Result<()> {
    let tokens = new_kv.keys.shape()[0];
    let arguments =
        AppendToPages { pages: kv_pages(layer)?, key: (&new_kv.keys).into(), value: (&new_kv.values).into(), tokens };
    cuda.launch(warp_per_head("append_to_pages", layer, tokens), &arguments)
}

pub fn gather(
    cuda: Cuda<'_>,
    layer: &PagedLayer<'_>,
    index: usize,
    positions: Range<usize>,
    output: &KeysAndValues,
) -> Result<()> {
    let arguments = GatherFromPages {
        pages: kv_pages(layer)?,
        key: (&output.keys).into(),
        value: (&output.values).into(),
        tokens: positions.len(),
        sequence_row: layer.sequences[index].first_row,
        first_position: positions.start,
    };
    cuda.launch(warp_per_head("gather_from_pages", layer, positions.len()), &arguments)
}

pub fn attend(cuda: Cuda<'_>, layer: &PagedLayer<'_>, problem: &Problem, output: &Tensor) -> Result<()> {
    let decoding_rows = &tables(layer).decoding_rows;
    let heads = problem.query_heads();
    let value_channels = layer.regions.values.channels;
    let window = problem.window.left.unwrap_or(usize::MAX).min(MAX_WINDOW);
    let blocks = decoding_rows.shape()[0] * heads;

    // Enough splits to occupy the GPU.
    let max_splits = (BLOCKS_PER_SM * cuda.gpu.sm_count).div_ceil(blocks);
    let splits = (length_bound(layer.sequences).min(window) / MIN_TOKENS_PER_SPLIT).clamp(1, max_splits);
    // After its sums, each split stores its largest score and its total weight.
    let results_shape = [blocks, splits, value_channels + 2];
    let split_results = if splits > 1 { Some(Tensor::empty(cuda.device, &results_shape, DType::F32)?) } else { None };

    let arguments = DecodeAttention {
        pages: kv_pages(layer)?,
        decoding_rows: decoding_rows.into(),
        query: Array::from(&problem.query.tensor),
        alibi_slopes: problem.alibi_slopes.as_ref().into(),
        sinks: problem.sinks.as_ref().into(),
        output: output.into(),
        split_results: split_results.as_ref().into(),
        heads,
        window,
        splits,
        scale: problem.softmax_scale,
        soft_cap: problem.soft_cap.unwrap_or(0.0),
    };
    cuda.launch(Launch { blocks_y: splits, ..Launch::new("decode", "attend", blocks) }, &arguments)?;

    let Some(split_results) = &split_results else { return Ok(()) };
    let arguments = MergeSplits {
        split_results: split_results.into(),
        decoding_rows: decoding_rows.into(),
        output: output.into(),
        heads,
        value_channels,
        splits,
    };
    cuda.launch(Launch::new("decode", "join_shares", blocks), &arguments)
}
