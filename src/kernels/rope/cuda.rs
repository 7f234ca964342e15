use super::{Positions, Rotation};
use crate::device::{Cuda, Launch};
use crate::error::{Result, ensure};
use crate::kernels::cuda::{documents, padded, words};
use crate::tensor::Tensor;

const MOST_PAIRS: usize = 256;

pub fn rotate(cuda: Cuda<'_>, rotation: &Rotation, input: &Tensor, inverse: bool) -> Result<Tensor> {
    let shape = input.shape();
    let pairs = rotation.width / 2;
    ensure!(
        pairs <= MOST_PAIRS,
        Shape,
        "rope",
        "{} channels would turn; the limit on a GPU is {}",
        rotation.width,
        2 * MOST_PAIRS
    );
    let output = Tensor::empty(cuda.device, shape, input.dtype())?;
    let heads = shape[shape.len() - 2];
    let channels = shape.columns();
    let (offsets, positions) = match &rotation.positions {
        Positions::Counted => (None, None),
        Positions::InDocuments(offsets) => (Some(offsets), None),
        Positions::Given(positions) => (None, Some(positions)),
    };
    let tokens = shape.rows() / heads.max(1);
    let rates = padded(words![rotation.turns_per_position(inverse)], MOST_PAIRS);
    let arguments = words![
        input,
        output,
        tokens,
        heads,
        channels,
        pairs,
        rotation.interleaved,
        rotation.tokens,
        documents(offsets),
        positions,
        rates
    ];
    Launch::grid_stride(
        "rope",
        "rotate",
        tokens * (channels - if rotation.interleaved { 0 } else { pairs }).div_ceil(4),
    )
    .run(cuda, arguments)
    .map(|()| output)
}
