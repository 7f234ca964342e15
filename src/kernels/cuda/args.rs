//! The structs that many kernels' arguments are made of. Each mirrors its namesake in a header of `cuda/`.
//!
//! They hold device addresses and own nothing, so a tensor must live until its kernel has been launched.

use super::layout::{KernelArgument, kernel_argument};
use crate::device::{Cuda, TensorMap};
use crate::kernels::heads::HeadSelection;
use crate::kernels::tokens;
use crate::tensor::{ScaleLayout, ScaledCodes, Tensor};

kernel_argument! {
    /// A tensor's memory and element type. An absent tensor has the address zero.
    #[derive(Default)]
    pub struct Array {
        pub data: u64,
        /// A `DType`, whose variants are in the order of CUDA's `enum Type`.
        pub dtype: i64,
    }

    /// An `f32` that takes up 8 bytes.
    #[derive(Default)]
    #[repr(align(8))]
    pub struct Real {
        pub value: f32,
    }

    /// Where a kernel records the first bad value that it finds in a tensor.
    #[derive(Default)]
    pub struct Fault {
        pub record: u64,
    }

    /// A row-major matrix of floats, or of FP8 codes with their scales.
    #[derive(Default)]
    pub struct Matrix {
        pub values: Array,
        /// Absent for floats.
        pub scales: Array,
        pub rows: usize,
        pub columns: usize,
        /// The block of elements that share a scale. Both sizes are zero under per-tensor scaling.
        pub tile_rows: usize,
        pub tile_columns: usize,
        pub scales_per_row: usize,
    }

    /// The outputs of a kernel that produces `[rows, columns]` values. Each is absent unless it was asked for.
    #[derive(Default)]
    pub struct Emit {
        pub rows: usize,
        pub columns: usize,
        /// The `DType` that values are rounded to before anything else is made of them.
        pub dtype: i64,
        pub dense: Array,
        /// FP8 codes with a per-tensor scale, and the same as `[columns, rows]`.
        pub codes: Array,
        pub transposed: Array,
        /// Receives the inverse of the per-tensor scale, which is `limit` divided by the amax in `scale_amax`.
        pub inverse_scale: Array,
        pub scale_amax: Array,
        pub target_max: Real,
        /// The rowwise and columnwise copies under block scaling.
        pub block_scaled: [Matrix; 2],
        pub amax: Array,
        /// The column sums of each 128 rows.
        pub partial_sums: Array,
        /// Under MXFP8, the scales of each of `block_scaled` as Blackwell's tensor cores read them.
        pub swizzled_scales: [Array; 2],
    }

    /// A tensor with a [`HeadSelection`]. The first column and the strides are in elements.
    #[derive(Default)]
    pub struct Heads {
        pub values: Array,
        pub first_column: usize,
        pub head_stride: usize,
        pub block_stride: usize,
        pub token_stride: usize,
        pub heads_per_block: usize,
    }

    /// See [`tokens::Tokens`].
    #[derive(Default)]
    pub struct Tokens {
        pub length: usize,
        pub inner: usize,
        pub first_position: usize,
        pub first_sample: usize,
        pub gap_start: usize,
        pub gap: usize,
    }

    /// The `cu_seqlens` of packed sequences, if there are any.
    pub struct Documents {
        pub offsets: Array,
        /// The number of offsets.
        pub count: usize,
    }

    /// The row ranges of a grouped GEMM's or cast's groups.
    pub struct Groups {
        /// `count + 1` offsets that rise from zero to `rows`.
        pub offsets: Array,
        pub count: usize,
        pub rows: usize,
        pub fault: Fault,
    }

    /// A matrix's rows, divided into groups, or else into weights of equal size.
    pub struct RowParts {
        pub groups: Groups,
        pub rows_per_weight: usize,
    }

    /// The Philox key and the training step, which together select the random numbers.
    #[derive(Default)]
    pub struct PhiloxState {
        pub key: u64,
        pub step: Array,
    }

    /// A dropout probability.
    pub struct DropoutRate {
        /// An element is dropped if its 16 random bits are below this.
        pub threshold: u64,
        /// What the elements that are kept are multiplied by.
        pub keep_scale: Real,
    }

    /// An activation function.
    #[derive(Default)]
    pub struct Formula {
        /// One for a gated activation, and otherwise zero.
        pub gated: i64,
        /// A value of CUDA's `enum Curve`.
        pub curve: i64,
        /// A swish is `x * sigmoid(linear * x + cubic * x³)`.
        pub linear: Real,
        pub cubic: Real,
        /// What inputs are clamped to.
        pub limit: Real,
        /// What is added to the linear half of a gated activation.
        pub offset: Real,
    }

    /// A weight that is stored as 8-bit or 4-bit codes, with a scale for each group of columns.
    pub struct Compressed {
        pub codes: Array,
        pub scales: Array,
        /// An optional value per column, which is added to every row.
        pub center: Array,
        /// Present for q4.
        pub codebooks: Array,
        /// The row strides of `codes` and `scales`.
        pub row_bytes: usize,
        pub row_scales: usize,
        /// A value of CUDA's `Compressed::Code`.
        pub code: i64,
        /// The number of columns that share a scale.
        pub group_size: usize,
        /// One if each scale is followed by an offset, and otherwise zero.
        pub has_offsets: i64,
        /// How many columns into its first block of 32, and into its first group, this shard starts.
        pub block_offset: usize,
        pub group_offset: usize,
        /// See [`crate::tensor::TensorScales`].
        pub tensor_scales: Array,
        pub tensor_scale_count: usize,
        pub first_row: usize,
    }
}

impl KernelArgument for TensorMap {
    fn write_to(&self, bytes: &mut [u8]) {
        self.0.write_to(bytes);
    }
}

impl Array {
    pub const NONE: Self = Self { data: 0, dtype: 0 };
}

impl From<&Tensor> for Array {
    fn from(tensor: &Tensor) -> Self {
        Self { data: tensor.address(), dtype: tensor.dtype() as i64 }
    }
}

impl From<Option<&Tensor>> for Array {
    fn from(tensor: Option<&Tensor>) -> Self {
        tensor.map_or(Self::NONE, Self::from)
    }
}

impl From<f32> for Real {
    fn from(value: f32) -> Self {
        Self { value }
    }
}

impl From<Cuda<'_>> for Fault {
    fn from(cuda: Cuda<'_>) -> Self {
        Self { record: cuda.fault_record.address() }
    }
}

impl From<&Tensor> for Matrix {
    fn from(tensor: &Tensor) -> Self {
        let shape = tensor.shape();
        Self { values: tensor.into(), rows: shape.rows(), columns: shape.columns(), ..Self::default() }
    }
}

impl From<&ScaledCodes> for Matrix {
    fn from(fp8: &ScaledCodes) -> Self {
        let mut matrix = Self::from(&fp8.codes);
        matrix.columns = fp8.columns;
        matrix.scales = Array::from(&fp8.scales);
        matrix.scales_per_row = fp8.scales.shape().columns();
        if let ScaleLayout::Tiles { rows, columns } = fp8.layout {
            matrix.tile_rows = rows;
            matrix.tile_columns = columns;
        }
        matrix
    }
}

impl Heads {
    pub fn new(values: Array, selection: HeadSelection, head_dim: usize) -> Self {
        Self {
            values,
            first_column: selection.first * head_dim,
            head_stride: head_dim,
            block_stride: selection.block_heads * head_dim,
            token_stride: selection.token_heads() * head_dim,
            heads_per_block: selection.count,
        }
    }
}

impl From<tokens::Tokens> for Tokens {
    fn from(tokens: tokens::Tokens) -> Self {
        let tokens::Tokens { length, inner, positions, first_sample } = tokens;
        let tokens::ShardPositions { first: first_position, gap_start, gap } = positions;
        Self { length, inner, first_position, first_sample, gap_start, gap }
    }
}

impl From<Option<&Tensor>> for Documents {
    fn from(offsets: Option<&Tensor>) -> Self {
        Self { offsets: offsets.into(), count: offsets.map_or(0, |offsets| offsets.shape().elements()) }
    }
}
