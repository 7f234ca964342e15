//! Kernel arguments as positional 8-byte words, for the launchers that have no named struct.

use super::{KernelArgument, args};
use crate::device::{Cuda, Launch, TensorMap};
use crate::error::Result;
use crate::kernels::tokens::Tokens;
use crate::tensor::{DType, ScaledCodes, Tensor};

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
pub(crate) use words;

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
    Tokens, |tokens| to_words(&args::Tokens::from(*tokens));
    args::Emit, |emit| to_words(emit);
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

pub fn dense_matrix(tensor: &Tensor) -> Vec<u64> {
    to_words(&args::Matrix::from(tensor))
}

pub fn fp8_matrix(fp8: &ScaledCodes) -> Vec<u64> {
    to_words(&args::Matrix::from(fp8))
}

pub fn to_words(argument: &impl KernelArgument) -> Vec<u64> {
    argument.to_bytes().chunks(8).map(bytemuck::pod_read_unaligned::<u64>).collect()
}

impl Launch<'_> {
    pub fn run(self, cuda: Cuda<'_>, words: Vec<u64>) -> Result<()> {
        cuda.gpu.launch(self, bytemuck::cast_slice(&words))
    }
}
