use super::{Choices, Sorted};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::AfterEmit;
use crate::kernels::cuda::words;
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cuda::{emit_tiles, over_tiles};
use crate::tensor::{Shape, Tensor};

const FILE: &str = "routing";

fn by_token(
    cuda: Cuda<'_>,
    kernel: &str,
    logits: &Tensor,
    choices: &Choices,
    given: [Option<&Tensor>; 2],
    stride: usize,
) -> Result<()> {
    let Choices { probabilities, experts, weights, normalizes } = choices;
    let shape = logits.shape();
    let sizes = vec![shape.rows(), shape.columns(), experts.shape().columns()];
    Launch::new(FILE, kernel, shape.rows().div_ceil(256))
        .run(cuda, words![logits, probabilities, experts, weights, given.to_vec(), sizes, normalizes, stride])
}

pub fn choose(cuda: Cuda<'_>, logits: &Tensor, choices: &mut Choices) -> Result<()> {
    by_token(cuda, "choose", logits, choices, [None; 2], 0)
}

pub fn choose_backward(
    cuda: Cuda<'_>,
    choices: &Choices,
    (of_probabilities, stride): (Option<&Tensor>, usize),
    of_weights: Option<&Tensor>,
    gradient: &mut Tensor,
) -> Result<()> {
    by_token(cuda, "choose_backward", gradient, choices, [of_probabilities, of_weights], stride)
}

pub fn sort(cuda: Cuda<'_>, experts: &Tensor, sorted: &mut Sorted) -> Result<()> {
    let Sorted { offsets, counts, slots, places } = &*sorted;
    let count = sorted.counts.shape()[0];
    Launch::warp_per_item(FILE, "sort", count)
        .run(cuda, words![experts, offsets, counts, slots, places, slots.shape()[0], count, cuda])
}

pub fn balance(cuda: Cuda<'_>, [counts, sums]: [&Tensor; 2], top_k: usize, results: &mut [Tensor; 2]) -> Result<()> {
    Launch::one_thread(FILE, "balance").run(cuda, words![counts, sums, results.to_vec(), counts.shape()[0], top_k])
}

pub fn spread(
    cuda: Cuda<'_>,
    tokens: &Tensor,
    sorted: &Sorted,
    weights: Option<&Tensor>,
    shape: &Shape,
) -> Result<Tensor> {
    let arguments = words![tokens, sorted.slots, weights, sorted.places.shape()[1]];
    emit_tiles(cuda, over_tiles(FILE, "spread", shape), shape, &Emit::dense(tokens.dtype()), |emit| {
        AfterEmit(emit, arguments)
    })?
    .into_dense()
}

pub fn combine(
    cuda: Cuda<'_>,
    rows: &Tensor,
    sorted: &Sorted,
    weights: Option<&Tensor>,
    shape: &Shape,
) -> Result<Tensor> {
    let arguments = words![rows, sorted.places, weights, sorted.places.shape()[1]];
    emit_tiles(cuda, over_tiles(FILE, "combine", shape), shape, &Emit::dense(rows.dtype()), |emit| {
        AfterEmit(emit, arguments)
    })?
    .into_dense()
}

pub fn dots(cuda: Cuda<'_>, [tokens, rows]: [&Tensor; 2], sorted: &Sorted, dots: &mut Tensor) -> Result<()> {
    let length = dots.shape().elements();
    let top_k = dots.shape()[1];
    Launch::warp_per_item(FILE, "dots", length)
        .run(cuda, words![tokens, rows, sorted.places, *dots, length, rows.shape().columns(), top_k])
}
