use super::Lookup;
use crate::device::{Cuda, Launch};
use crate::error::{Result, ensure};
use crate::kernels::cuda::{padded, words};
use crate::tensor::Tensor;

const MOST_LOOKUPS: usize = 96;
const MOST_CHANNELS: usize = 256;

pub fn attend(cuda: Cuda<'_>, lookups: &[Lookup], scale: f32, output: &Tensor) -> Result<()> {
    let Lookup { query, keys, values } = &lookups[0];
    let (heads, channels) = (query.shape()[1], [keys, values].map(|tensor| tensor.shape()[2]));
    let widest = channels[0].max(channels[1]);
    ensure!(
        widest <= MOST_CHANNELS,
        Shape,
        "attention",
        "a head has {widest} channels; the limit on a GPU is {MOST_CHANNELS}"
    );
    lookups.chunks(MOST_LOOKUPS).enumerate().try_for_each(|(chunk, lookups)| {
        let each = |Lookup { query, keys, values }: &Lookup| {
            words![query.address(), keys.address(), values.address(), keys.shape()[0]]
        };
        let table = padded(lookups.iter().flat_map(each).collect(), 4 * MOST_LOOKUPS);
        let arguments = words![output, chunk * MOST_LOOKUPS, heads, keys.shape()[1], channels.to_vec(), scale, table];
        Launch::new("decode", "attend", lookups.len() * heads).run(cuda, arguments)
    })
}
