use super::Mask;
use crate::device::Cuda;
use crate::error::Result;
use crate::kernels::cuda::AfterEmit;
use crate::kernels::cuda::{documents, words};
use crate::kernels::quantize::cuda::{emit_tiles, over_tiles};
use crate::kernels::quantize::{Emit, Emitted};
use crate::kernels::random::cuda::chance;
use crate::tensor::Tensor;

pub fn apply(cuda: Cuda<'_>, mask: &Mask, input: &Tensor, residual: Option<&Tensor>, emit: &Emit) -> Result<Emitted> {
    let chances = words![chance(mask.probability), chance(mask.path_probability)];
    let arguments = words![
        input,
        residual,
        Some(&mask.draw),
        chances,
        mask.tokens,
        mask.first_column,
        documents(mask.documents.as_ref())
    ];
    emit_tiles(cuda, over_tiles("dropout", "dropout", input.shape()), input.shape(), emit, |emit| {
        AfterEmit(emit, arguments)
    })
}
