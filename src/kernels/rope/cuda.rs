//! Launches `cuda/rope.cu`.

use super::{Positions, Rotation};
use crate::device::{Cuda, Launch};
use crate::error::{Result, ensure};
use crate::kernels::cuda::args::{self, Array, Fault};
use crate::kernels::cuda::{kernel_argument, padded_array};
use crate::kernels::heads::HeadSelection;
use crate::tensor::Tensor;

/// Each pair's frequency travels in the kernel's argument.
const MAX_PAIRS: usize = 256;

kernel_argument! {
    struct Rope {
        input: args::Heads,
        output: Array,
        token_count: usize,
        heads: usize,
        channels: usize,
        pairs: usize,
        is_interleaved: bool,
        tokens: args::Tokens,
        documents: args::Documents,
        positions: Array,
        magnitude: f32,
        turns_per_position: [f64; MAX_PAIRS],
        angle_table: Array,
        table_rows: usize,
        is_inverse: bool,
        fault: Fault,
    }
}

/// Writes only the selected `heads` of `output`, which may be `input` itself.
pub fn rotate(
    cuda: Cuda<'_>,
    rotation: &Rotation,
    input: &Tensor,
    output: &Tensor,
    heads: HeadSelection,
    is_inverse: bool,
) -> Result<()> {
    let pairs = rotation.pairs();
    let table = rotation.angle_table.as_ref();
    ensure!(
        table.is_some() || pairs <= MAX_PAIRS,
        Shape,
        "rope",
        "{} channels would be rotated; the limit on a GPU is {}",
        2 * pairs,
        2 * MAX_PAIRS
    );
    let shape = input.shape();
    let channels = shape.columns();
    let token_count = shape.rows() / heads.token_heads().max(1);
    let (document_offsets, positions) = match &rotation.positions {
        Positions::Sequential => (None, None),
        Positions::PerDocument(offsets) => (Some(offsets), None),
        Positions::Explicit(positions) => (None, Some(positions)),
    };

    let arguments = Rope {
        input: args::Heads::new(input.into(), heads, channels),
        output: output.into(),
        token_count,
        heads: heads.selected_heads(),
        channels,
        pairs,
        is_interleaved: rotation.is_interleaved,
        tokens: rotation.tokens.into(),
        documents: document_offsets.into(),
        positions: positions.into(),
        magnitude: rotation.magnitude,
        turns_per_position: padded_array(rotation.turns_per_position(is_inverse)),
        angle_table: table.into(),
        table_rows: table.map_or(0, |table| table.shape()[0]),
        is_inverse,
        fault: cuda.into(),
    };
    // Without interleaving, the second channel of each pair belongs to the thread that has the first.
    let leading_channels = if rotation.is_interleaved { channels } else { channels - pairs };
    let kernel = if table.is_some() { "rotate_by_table" } else { "rotate" };
    cuda.launch(Launch::grid_stride("rope", kernel, token_count * leading_channels.div_ceil(4)), &arguments)
}
