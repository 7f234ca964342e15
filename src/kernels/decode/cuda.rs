//! Launches `cuda/decode.cu`. As in Flash-Decoding, long caches are cut into splits, which a second kernel merges.

use super::DecodeStep;
use crate::device::{Cuda, Launch};
use crate::error::{Result, ensure};
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::{kernel_argument, padded_array};
use crate::tensor::{DType, Tensor};

/// The sequences that one launch takes, since their caches' addresses travel in its argument.
const MAX_SEQUENCES: usize = 128;
const MAX_CHANNELS: usize = 256;
/// The kernel counts tokens in an i32.
const MAX_WINDOW: usize = 1 << 30;
/// Shorter splits would not pay for the kernel that merges them.
const MIN_TOKENS_PER_SPLIT: usize = 256;
const BLOCKS_PER_SM: usize = 2;

kernel_argument! {
    #[derive(Default)]
    struct KvCache {
        keys: u64,
        values: u64,
    }

    struct DecodeAttention {
        query: Array,
        key: Array,
        value: Array,
        positions: Array,
        output: Array,
        split_results: Array,
        first_sequence: usize,
        heads: usize,
        kv_heads: usize,
        channels: usize,
        value_channels: usize,
        window: usize,
        splits: usize,
        scale: f32,
        caches: [KvCache; MAX_SEQUENCES],
    }

    struct MergeSplits {
        split_results: Array,
        output: Array,
        first_sequence: usize,
        heads: usize,
        value_channels: usize,
        splits: usize,
    }
}

/// Enough splits to occupy the GPU. They follow the caches' capacities, since the lengths change under a graph.
fn split_count(cuda: Cuda<'_>, step: &DecodeStep<'_>, window: usize) -> usize {
    let query_rows = step.caches.len() * step.query.shape()[1];
    let capacities = step.caches.iter().map(|cache| cache.buffers.keys.shape()[0]);
    let max_tokens = capacities.max().unwrap_or(0).min(window);
    let max_splits = (BLOCKS_PER_SM * cuda.gpu.sm_count).div_ceil(query_rows);
    (max_tokens / MIN_TOKENS_PER_SPLIT).clamp(1, max_splits)
}

pub fn attend(cuda: Cuda<'_>, step: &DecodeStep<'_>, output: &Tensor) -> Result<()> {
    let key = &step.new_kv.keys;
    let value = &step.new_kv.values;
    let heads = step.query.shape()[1];
    let channels = key.shape()[2];
    let value_channels = value.shape()[2];
    let widest = channels.max(value_channels);
    ensure!(
        widest <= MAX_CHANNELS,
        Shape,
        "attention",
        "a head has {widest} channels; the limit on a GPU is {MAX_CHANNELS}"
    );

    let window = step.left_window.min(MAX_WINDOW);
    let splits = split_count(cuda, step, window);
    // After its sums, each split stores its largest score and its total weight.
    let results_shape = [step.caches.len() * heads, splits, value_channels + 2];
    let split_results = if splits > 1 { Some(Tensor::empty(cuda.device, &results_shape, DType::F32)?) } else { None };

    for (chunk, caches) in step.caches.chunks(MAX_SEQUENCES).enumerate() {
        let first_sequence = chunk * MAX_SEQUENCES;
        let blocks = caches.len() * heads;
        let addresses = caches
            .iter()
            .map(|cache| KvCache { keys: cache.buffers.keys.address(), values: cache.buffers.values.address() });
        let arguments = DecodeAttention {
            query: Array::from(&step.query),
            key: key.into(),
            value: value.into(),
            positions: Array::from(&step.positions),
            output: output.into(),
            split_results: split_results.as_ref().into(),
            first_sequence,
            heads,
            kv_heads: key.shape()[1],
            channels,
            value_channels,
            window,
            splits,
            scale: step.scale,
            caches: padded_array(addresses),
        };
        cuda.launch(Launch { blocks_y: splits, ..Launch::new("decode", "attend", blocks) }, &arguments)?;

        if let Some(split_results) = &split_results {
            let arguments = MergeSplits {
                split_results: split_results.into(),
                output: output.into(),
                first_sequence,
                heads,
                value_channels,
                splits,
            };
            cuda.launch(Launch::new("decode", "join_shares", blocks), &arguments)?;
        }
    }
    Ok(())
}
