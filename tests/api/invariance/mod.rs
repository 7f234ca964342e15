//! Batch invariance: a sequence's outputs have the same bits alone, in any batch, by prompt or token by token, and in
//! the forward pass of training.

mod layers;
mod models;
mod requests;

pub use layers::{AttentionCase, assert_rows_are_invariant};
pub use models::{Trial, random_architecture};

use crate::common::*;

pub fn invariant(device: &Device, recipe: impl Into<Option<Recipe>>) -> Context {
    Context::inference(device, recipe).unwrap().batch_invariant().unwrap()
}

/// Unlike a comparison of values, this tells the two zeros apart.
fn have_same_bits(a: &Tensor, b: &Tensor) -> bool {
    a.to_bytes().unwrap() == b.to_bytes().unwrap()
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn random_dtype(rng: &mut Rng) -> DType {
    pick(rng, &[DType::F32, DType::BF16, DType::F16])
}

/// No compression in half of the cases.
fn random_compression(rng: &mut Rng) -> Option<Compression> {
    rng.bool().then(|| pick(rng, &crate::compression::formats()))
}
