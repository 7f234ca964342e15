//! Launches `cuda/decode.cu`. As in Flash-Decoding, long caches are cut into splits, which a second kernel merges.

use super::Decoding;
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
fn split_count(cuda: Cuda<'_>, decoding: &Decoding<'_>, window: usize) -> usize {
    let query_rows = decoding.caches.len() * decoding.query.shape()[1];
    let capacities = decoding.caches.iter().map(|([keys, _], _)| keys.shape()[0]);
    let max_tokens = capacities.max().unwrap_or(0).min(window);
    let max_splits = (BLOCKS_PER_SM * cuda.gpu.processors).div_ceil(query_rows);
    (max_tokens / MIN_TOKENS_PER_SPLIT).clamp(1, max_splits)
}

pub fn attend(cuda: Cuda<'_>, decoding: &Decoding<'_>, output: &Tensor) -> Result<()> {
    let [key, value] = &decoding.new;
    let heads = decoding.query.shape()[1];
    let channels = key.shape()[2];
    let value_channels = value.shape()[2];
    let widest = channels.max(value_channels);
    ensure!(
        widest <= MAX_CHANNELS,
        Shape,
        "attention",
        "a head has {widest} channels; the limit on a GPU is {MAX_CHANNELS}"
    );

    let window = decoding.behind.min(MAX_WINDOW);
    let splits = split_count(cuda, decoding, window);
    // After its sums, each split stores its largest score and its total weight.
    let results_shape = [decoding.caches.len() * heads, splits, value_channels + 2];
    let split_results = if splits > 1 { Some(Tensor::empty(cuda.device, &results_shape, DType::F32)?) } else { None };

    for (chunk, caches) in decoding.caches.chunks(MAX_SEQUENCES).enumerate() {
        let first_sequence = chunk * MAX_SEQUENCES;
        let blocks = caches.len() * heads;
        let addresses =
            caches.iter().map(|([keys, values], _)| KvCache { keys: keys.address(), values: values.address() });
        let arguments = DecodeAttention {
            query: Array::from(&decoding.query),
            key: key.into(),
            value: value.into(),
            positions: Array::from(&decoding.positions),
            output: output.into(),
            split_results: split_results.as_ref().into(),
            first_sequence,
            heads,
            kv_heads: key.shape()[1],
            channels,
            value_channels,
            window,
            splits,
            scale: decoding.scale,
            caches: padded_array(addresses),
        };
        cuda.launch(Launch { blocks: [blocks, splits], ..Launch::new("decode", "attend", blocks) }, &arguments)?;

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
