//! Launches `cuda/dropout.cu`.

use super::Mask;
use crate::device::Cuda;
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array, DropoutRate};
use crate::kernels::cuda::kernel_argument;
use crate::kernels::quantize::cuda::{emit_tiles, over_tiles};
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::Tensor;

kernel_argument! {
    struct Dropout {
        emit: args::Emit,
        input: Array,
        residual: Array,
        philox: args::PhiloxState,
        element_dropout: DropoutRate,
        path_dropout: DropoutRate,
        tokens: args::Tokens,
        first_column: usize,
        documents: args::Documents,
    }
}

pub fn apply(cuda: Cuda<'_>, mask: &Mask, input: &Tensor, residual: Option<&Tensor>, emit: &Emit) -> Result<Emitted> {
    let launch = over_tiles("dropout", "dropout", input.shape());
    emit_tiles(cuda, launch, input.shape(), emit, |emit| Dropout {
        emit,
        input: input.into(),
        residual: residual.into(),
        philox: args::PhiloxState::from(&mask.philox),
        element_dropout: DropoutRate::from_probability(mask.probability),
        path_dropout: DropoutRate::from_probability(mask.path_probability),
        tokens: mask.tokens.into(),
        first_column: mask.first_column,
        documents: mask.documents.as_ref().into(),
    })
}
