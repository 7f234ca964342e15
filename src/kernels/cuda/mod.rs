//! What the CUDA kernels' launchers share: grid sizes, alignment tests, and the launch itself.
//!
//! Every kernel takes one struct. Its launcher declares the same struct with [`kernel_argument`], fills it field by
//! field, and passes it to [`Cuda::launch`].

pub mod args;
pub mod layout;

pub(super) use layout::{KernelArgument, kernel_argument};

use crate::device::{Cuda, HOPPER, Launch};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// The threads of a block, unless a launcher says otherwise.
pub const BLOCK_THREADS: usize = 256;
const WARP_THREADS: usize = 32;
/// The largest grid of a kernel with a grid-stride loop. It gives every SM of the largest GPU several blocks.
pub const MAX_GRID_STRIDE_BLOCKS: usize = 2048;
/// One producer warpgroup and two consumer warpgroups.
const HOPPER_THREADS: u32 = 3 * 128;
/// The shared memory that a Hopper kernel needs to align its tiles, and for its barriers.
const HOPPER_SPARE_BYTES: usize = 1024 + 128;
/// The compute capability that the kernels for every GPU are built for.
const PORTABLE_TARGET: u32 = 80;
/// The first compute capability that casts to FP8 in hardware. The aligned kernels have a second build for it.
const HARDWARE_CAST_TARGET: u32 = 89;

/// Whether the aligned kernels, which move eight 16-bit values at a time, can read these tensors and write `dtype`.
pub fn are_aligned<'a>(dtype: DType, tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    let is_aligned = |tensor: &Tensor| {
        tensor.dtype() == dtype && tensor.address().is_multiple_of(16) && tensor.shape().columns().is_multiple_of(8)
    };
    matches!(dtype, DType::BF16 | DType::F16) && tensors.into_iter().all(is_aligned)
}

/// Whether TMA can copy the rows of `tensor`. If so, its row and column indices also fit an i32.
pub fn suits_tma(tensor: &Tensor) -> bool {
    let shape = tensor.shape();
    tensor.address().is_multiple_of(16)
        && (shape.columns() * tensor.dtype().size()).is_multiple_of(16)
        && [shape.rows(), shape.columns()].iter().all(|size| (1..1 << 30).contains(size))
}

/// A fixed-size array for a kernel's argument, which starts with `items` and ends with default values.
pub fn padded_array<T: Copy + Default, const N: usize>(items: impl IntoIterator<Item = T>) -> [T; N] {
    let mut array = [T::default(); N];
    for (index, item) in items.into_iter().enumerate() {
        array[index] = item;
    }
    array
}

impl<'a> Launch<'a> {
    /// `blocks` blocks of the kernel of that name in `cuda/{file}.cu`.
    pub fn new(file: &'static str, kernel: &'a str, blocks: usize) -> Self {
        let threads = BLOCK_THREADS as u32;
        Self { file, target: PORTABLE_TARGET, kernel, blocks_x: blocks, blocks_y: 1, threads, shared_bytes: 0 }
    }

    /// For a warp-specialised sm_90a kernel, with `tile_bytes` of shared memory for its tiles.
    pub fn on_hopper(file: &'static str, kernel: &'a str, blocks: usize, tile_bytes: usize) -> Self {
        Self {
            target: HOPPER,
            threads: HOPPER_THREADS,
            shared_bytes: tile_bytes + HOPPER_SPARE_BYTES,
            ..Self::new(file, kernel, blocks)
        }
    }

    pub fn one_thread(file: &'static str, kernel: &'a str) -> Self {
        Self { threads: 1, ..Self::new(file, kernel, 1) }
    }

    /// For a kernel with a grid-stride loop over `items`.
    pub fn grid_stride(file: &'static str, kernel: &'a str, items: usize) -> Self {
        Self::new(file, kernel, items.div_ceil(BLOCK_THREADS).min(MAX_GRID_STRIDE_BLOCKS))
    }

    pub fn thread_per_item(file: &'static str, kernel: &'a str, items: usize) -> Self {
        Self::new(file, kernel, items.div_ceil(BLOCK_THREADS))
    }

    pub fn warp_per_item(file: &'static str, kernel: &'a str, items: usize) -> Self {
        Self::new(file, kernel, items.div_ceil(BLOCK_THREADS / WARP_THREADS))
    }

    /// A block for each row, with a thread for each four columns as far as they go. The rows have no say in its size,
    /// so they do not change the order of a row's sums.
    pub fn block_per_row(file: &'static str, kernel: &'a str, rows: usize, columns: usize) -> Self {
        let threads = columns.div_ceil(4).next_multiple_of(WARP_THREADS).min(BLOCK_THREADS);
        Self { threads: threads as u32, ..Self::new(file, kernel, rows) }
    }

    /// Takes an aligned kernel from the build that suits this GPU.
    pub fn with_fastest_cast(self, cuda: Cuda<'_>) -> Self {
        if cuda.gpu.capability >= HARDWARE_CAST_TARGET { Self { target: HARDWARE_CAST_TARGET, ..self } } else { self }
    }
}

impl Cuda<'_> {
    /// Queues a kernel on the GPU's stream.
    pub fn launch(self, launch: Launch<'_>, arguments: &impl KernelArgument) -> Result<()> {
        self.gpu.launch(launch, &arguments.to_bytes())
    }
}
