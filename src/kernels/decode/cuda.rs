use super::Decoding;
use crate::device::{Cuda, Launch};
use crate::error::{Result, ensure};
use crate::kernels::cuda::{padded, words};
use crate::tensor::{DType, Tensor};

const MOST_SEQUENCES: usize = 128;
const MOST_CHANNELS: usize = 256;
/// Fewer would not pay for the kernel that joins the shares.
const LEAST_TOKENS_PER_SHARE: usize = 256;
const BLOCKS_PER_PROCESSOR: usize = 2;

pub fn attend(cuda: Cuda<'_>, decoding: &Decoding<'_>, output: &Tensor) -> Result<()> {
    let Decoding { query, new, caches, positions, behind, scale } = decoding;
    let heads = query.shape()[1];
    let channels = new.each_ref().map(|tensor| tensor.shape()[2]);
    let widest = channels[0].max(channels[1]);
    ensure!(
        widest <= MOST_CHANNELS,
        Shape,
        "attention",
        "a head has {widest} channels; the limit on a GPU is {MOST_CHANNELS}"
    );
    // The capacities decide, since the lengths change under a graph.
    let lines = caches.len() * heads;
    let behind = *behind.min(&(1 << 30));
    let longest = caches.iter().map(|cache| cache.0[0].shape()[0].min(behind)).max().unwrap_or(0);
    let shares =
        (longest / LEAST_TOKENS_PER_SHARE).clamp(1, (BLOCKS_PER_PROCESSOR * cuda.gpu.processors).div_ceil(lines));
    let partial =
        (shares > 1).then(|| Tensor::empty(cuda.device, &[lines, shares, channels[1] + 2], DType::F32)).transpose()?;
    caches.chunks(MOST_SEQUENCES).enumerate().try_for_each(|(chunk, caches)| {
        let table = caches.iter().flat_map(|cache| cache.0.each_ref().map(Tensor::address)).collect();
        let arguments = words![
            words![query, new.to_vec(), positions, output, partial],
            words![chunk * MOST_SEQUENCES, heads, new[0].shape()[1], channels.to_vec(), behind, shares, scale],
            padded(table, 2 * MOST_SEQUENCES)
        ];
        let blocks = caches.len() * heads;
        Launch { blocks: [blocks, shares], ..Launch::new("decode", "attend", 0) }.run(cuda, arguments.clone())?;
        if shares > 1 { Launch::new("decode", "join_shares", blocks).run(cuda, arguments) } else { Ok(()) }
    })
}
