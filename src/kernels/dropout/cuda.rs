//! Launches `cuda/dropout.cu` or `cuda/dropout_aligned.cu`.

use super::Mask;
use crate::device::Cuda;
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array, DropoutRate};
use crate::kernels::cuda::{are_aligned, kernel_argument};
use crate::kernels::quantize::cuda::{TILE, TileCounts, emit_aligned_tiles, emit_tiles, over_tiles};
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
    let shape = input.shape();
    let arguments = |emit| Dropout {
        emit,
        input: input.into(),
        residual: residual.into(),
        philox: args::PhiloxState::from(&mask.philox),
        element_dropout: DropoutRate::from_probability(mask.probability),
        path_dropout: DropoutRate::from_probability(mask.path_probability),
        tokens: mask.tokens.into(),
        first_column: mask.first_column,
        documents: mask.documents.as_ref().into(),
    };
    if are_aligned(emit.dtype, residual.into_iter().chain([input])) && mask.first_column.is_multiple_of(TILE) {
        let kernel = format!("dropout_{}", emit.dtype);
        let tiles = TileCounts { inputs: 1 + usize::from(residual.is_some()), results: 1 };
        return emit_aligned_tiles(cuda, over_tiles("dropout_aligned", &kernel, shape), tiles, shape, emit, arguments);
    }
    emit_tiles(cuda, over_tiles("dropout", "dropout", shape), shape, emit, arguments)
}
