//! What the CUDA kernels' launchers share. A kernel takes one struct of 8-byte words, which [`words`] lays out.

use super::tokens::Tokens;
use crate::device::{Cuda, HOPPER, Launch, TensorMap};
use crate::error::Result;
use crate::tensor::{DType, ScaleLayout, ScaledCodes, Tensor};

const THREADS: usize = 256;
/// Enough to fill any GPU. A kernel that strides over its elements gets no more.
pub const MOST_STRIDING_BLOCKS: usize = 2048;
/// What a kernel for Hopper needs to align its tiles, and for its barriers.
const HOPPER_SPARE_BYTES: usize = 1024 + 128;
pub const MATRIX_WORDS: usize = 9;

/// A value as the fields of its namesake in `cuda/`.
pub trait Words {
    fn push(&self, words: &mut Vec<u64>);
}

macro_rules! words {
    ($($value:expr),+ $(,)?) => {{
        let mut words = Vec::<u64>::new();
        $($crate::kernels::cuda::Words::push(&$value, &mut words);)+
        words
    }};
}
pub(super) use words;

macro_rules! fields {
    ($($type:ty, |$value:ident| $words:expr;)+) => {$(
        impl Words for $type {
            fn push(&self, words: &mut Vec<u64>) {
                let $value = self;
                words.extend($words);
            }
        }
    )+};
}

fields! {
    u64, |value| [*value];
    usize, |value| [*value as u64];
    bool, |value| [u64::from(*value)];
    f32, |value| [u64::from(value.to_bits())];
    f64, |value| [value.to_bits()];
    // In the order of `enum Type`.
    DType, |dtype| [*dtype as u64];
    Tensor, |tensor| [tensor.address(), tensor.dtype() as u64];
    Option<&Tensor>, |tensor| tensor.map_or(vec![0; 2], |tensor| words![tensor]);
    Option<Tensor>, |tensor| words![tensor.as_ref()];
    Tokens, |tokens| words![tokens.length, tokens.inner, tokens.first_position, tokens.first_sample];
    TensorMap, |map| map.0;
    // As a `Fault`.
    Cuda<'_>, |cuda| [cuda.fault.address()];
}

impl<T: Words + ?Sized> Words for &T {
    fn push(&self, words: &mut Vec<u64>) {
        T::push(self, words);
    }
}

impl<T: Words> Words for Vec<T> {
    fn push(&self, words: &mut Vec<u64>) {
        self.iter().for_each(|item| item.push(words));
    }
}

/// An array of `length` words that starts with these.
pub fn padded(mut words: Vec<u64>, length: usize) -> Vec<u64> {
    words.resize(length, 0);
    words
}

/// A struct that starts with tensor maps, and so is as aligned as they are.
pub fn with_maps(maps: &[TensorMap], rest: Vec<u64>) -> Vec<u64> {
    let length = rest.len().next_multiple_of(8);
    words![maps.to_vec(), padded(rest, length)]
}

/// The target of the kernels for the usual case, which cast in hardware.
pub const ALIGNED_TARGET: u32 = 89;

/// Whether those can take these tensors, and a result of `dtype`.
pub fn are_aligned<'a>(cuda: Cuda<'_>, dtype: DType, tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    let is_aligned = |tensor: &Tensor| {
        tensor.dtype() == DType::BF16
            && tensor.address().is_multiple_of(8)
            && tensor.shape().columns().is_multiple_of(8)
    };
    cuda.gpu.capability >= ALIGNED_TARGET && dtype == DType::BF16 && tensors.into_iter().all(is_aligned)
}

/// Whether TMA can copy the rows of `tensor`, whose every index then fits an i32.
pub fn suits_tma(tensor: &Tensor) -> bool {
    let shape = tensor.shape();
    tensor.address().is_multiple_of(16)
        && (shape.columns() * tensor.dtype().size()).is_multiple_of(16)
        && [shape.rows(), shape.columns()].iter().all(|size| (1..1 << 30).contains(size))
}

pub fn documents(offsets: Option<&Tensor>) -> Vec<u64> {
    words![offsets, offsets.map_or(0, |offsets| offsets.shape().elements())]
}

pub fn dense_matrix(tensor: &Tensor) -> Vec<u64> {
    padded(words![tensor, None::<Tensor>, tensor.shape().rows(), tensor.shape().columns()], MATRIX_WORDS)
}

pub fn fp8_matrix(ScaledCodes { codes, scales, layout, .. }: &ScaledCodes) -> Vec<u64> {
    let tile = if let ScaleLayout::Tiles { rows, columns } = *layout { vec![rows, columns] } else { vec![0; 2] };
    words![codes, scales, codes.shape().rows(), codes.shape().columns(), tile, scales.shape().columns()]
}

impl<'a> Launch<'a> {
    pub fn new(file: &'static str, kernel: &'a str, blocks: usize) -> Self {
        Self { file, target: 80, kernel, blocks: [blocks, 1], threads: THREADS as u32, shared_bytes: 0 }
    }

    /// For a warpgroup that loads and two that multiply, with this much shared memory for their tiles.
    pub fn on_hopper(file: &'static str, kernel: &'a str, blocks: usize, tile_bytes: usize) -> Self {
        Self {
            target: HOPPER,
            threads: 384,
            shared_bytes: tile_bytes + HOPPER_SPARE_BYTES,
            ..Self::new(file, kernel, blocks)
        }
    }

    pub fn one_thread(file: &'static str, kernel: &'a str) -> Self {
        Self { threads: 1, ..Self::new(file, kernel, 1) }
    }

    /// For a kernel whose threads stride over `items`.
    pub fn striding(file: &'static str, kernel: &'a str, items: usize) -> Self {
        Self::new(file, kernel, items.div_ceil(THREADS).min(MOST_STRIDING_BLOCKS))
    }

    pub fn warp_per_item(file: &'static str, kernel: &'a str, items: usize) -> Self {
        Self::new(file, kernel, items.div_ceil(THREADS / 32))
    }

    pub fn run(self, cuda: Cuda<'_>, words: Vec<u64>) -> Result<()> {
        cuda.gpu.launch(self, &words)
    }
}
