//! Block scales in the layouts that cuBLASLt and our GEMM for sm_120a read. It launches `cuda/scale_layouts.cu`.
//!
//! A "line" is a row of A or a column of B, and its "blocks" run along `k`.

use crate::device::{Cuda, Device, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{Array, Real};
use crate::kernels::cuda::kernel_argument;
use crate::tensor::{DType, ScaleLayout, ScaledCodes, Tensor};

/// The sizes of a tile of swizzled scales, as in `cuda/swizzled_scales.cuh`.
pub const SCALE_TILE_LINES: usize = 128;
pub const SCALE_TILE_BLOCKS: usize = 4;

kernel_argument! {
    struct ArrangeScales {
        input: Array,
        line_stride: usize,
        block_stride: usize,
        repeats: usize,
        lines: usize,
        blocks: usize,
        padded_lines: usize,
        padded_blocks: usize,
        arrangement: i64,
        output: Array,
    }

    struct AlphaAndBeta {
        a_scale: Array,
        b_scale: Array,
        beta: Real,
        output: Array,
    }
}

/// As CUDA's `ArrangeScales::Arrangement`.
#[derive(Clone, Copy, PartialEq)]
pub enum Arrangement {
    /// A byte for each line and block, in tiles.
    Swizzled,
    /// An f32 for each line and block, as `[blocks, lines]`.
    LinesContiguous,
    /// An f32 for each square tile, as `[tiles of lines, blocks]`, with the blocks padded to a multiple of four.
    BlocksContiguous,
}

/// The sizes of swizzled scales.
#[derive(Clone, Copy)]
pub struct SwizzledSize {
    pub lines: usize,
    pub blocks: usize,
}

impl SwizzledSize {
    /// A tensor for them, whose shape gives the padded sizes.
    pub fn allocate(self, device: &Device, dtype: DType) -> Result<Tensor> {
        Tensor::empty(device, &self.padded(), dtype)
    }

    /// The same for a kernel that does not write the padding.
    pub fn allocate_with_zero_padding(self, device: &Device, dtype: DType) -> Result<Tensor> {
        let has_padding = self.padded() != [self.lines, self.blocks];
        if has_padding { Tensor::zeros(device, &self.padded(), dtype) } else { self.allocate(device, dtype) }
    }

    fn padded(self) -> [usize; 2] {
        [self.lines.next_multiple_of(SCALE_TILE_LINES), self.blocks.next_multiple_of(SCALE_TILE_BLOCKS)]
    }
}

/// The scales of `copy`, which has `lines` as an operand. Swizzled ones that its cast wrote are not made again.
pub fn arranged(
    cuda: Cuda<'_>,
    copy: &ScaledCodes,
    is_k_major: bool,
    lines: usize,
    arrangement: Arrangement,
) -> Result<Tensor> {
    let from_cast = if is_k_major { &copy.swizzled_scales.rowwise } else { &copy.swizzled_scales.columnwise };
    if let (Some(swizzled), Arrangement::Swizzled) = (from_cast, arrangement) {
        return Ok(swizzled.clone());
    }

    let ScaleLayout::Tiles { rows, columns } = copy.layout else { unreachable!("only block scales are arranged") };
    let lines_per_tile = if is_k_major { rows } else { columns };
    let scales_per_row = copy.scales.shape().columns();
    let blocks = if is_k_major { scales_per_row } else { copy.scales.shape().rows() };
    let repeats = if arrangement == Arrangement::BlocksContiguous { 1 } else { lines_per_tile };
    let lines = if arrangement == Arrangement::BlocksContiguous { lines.div_ceil(lines_per_tile) } else { lines };
    let [padded_lines, padded_blocks] = match arrangement {
        Arrangement::Swizzled => SwizzledSize { lines, blocks }.padded(),
        Arrangement::LinesContiguous => [lines, blocks],
        Arrangement::BlocksContiguous => [lines, blocks.next_multiple_of(4)],
    };

    let output = Tensor::empty(cuda.device, &[padded_lines, padded_blocks], copy.scales.dtype())?;
    let arguments = ArrangeScales {
        input: Array::from(&copy.scales),
        line_stride: if is_k_major { scales_per_row } else { 1 },
        block_stride: if is_k_major { 1 } else { scales_per_row },
        repeats,
        lines,
        blocks,
        padded_lines,
        padded_blocks,
        arrangement: arrangement as i64,
        output: Array::from(&output),
    };
    cuda.launch(Launch::thread_per_item("scale_layouts", "arrange_scales", padded_lines * padded_blocks), &arguments)?;
    Ok(output)
}

/// The product of two f32 scalars in the first row, and `beta` in the second. Both are aligned to 16 bytes.
pub fn alpha_and_beta(cuda: Cuda<'_>, a_scale: &Tensor, b_scale: &Tensor, beta: f32) -> Result<Tensor> {
    let output = Tensor::empty(cuda.device, &[2, 4], DType::F32)?;
    let arguments = AlphaAndBeta {
        a_scale: a_scale.into(),
        b_scale: b_scale.into(),
        beta: beta.into(),
        output: Array::from(&output),
    };
    cuda.launch(Launch::one_thread("scale_layouts", "alpha_and_beta"), &arguments)?;
    Ok(output)
}
