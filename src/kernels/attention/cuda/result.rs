//! A result of which an [`Emit`] was asked. Hopper's kernels write per-tensor casts, the amax and column sums
//! themselves. Otherwise a cast follows.

use super::{Kernels, Side, hopper};
use crate::device::Cuda;
use crate::error::Result;
use crate::kernels::attention::Problem;
use crate::kernels::cuda::args;
use crate::kernels::quantize::cuda::{PreparedEmit, prepare};
use crate::kernels::quantize::{self, Cast, Emit, Emitted};
use crate::tensor::{DType, Shape};

/// A result on the queries' side that has been allocated, but not yet written.
pub struct PendingResult<'a> {
    emitted: Emitted,
    /// What the kernels write.
    pub outputs: args::Emit,
    /// The request, if it is left to a separate cast.
    unfused: Option<&'a Emit>,
}

impl<'a> PendingResult<'a> {
    pub fn allocate(
        cuda: Cuda<'_>,
        problem: &Problem,
        kernels: Kernels,
        shape: &Shape,
        dtype: DType,
        emit: &'a Emit,
    ) -> Result<Self> {
        let is_fused = matches!(kernels, Kernels::Hopper | Kernels::HopperFiveProducts)
            && emit.dtype == dtype
            && !emit.cast.as_ref().is_some_and(Cast::has_block_scales);
        let written = if is_fused { Emit { column_sums: false, ..emit.clone() } } else { Emit::dense(dtype) };
        // The GEMM that reads the codes transposes them.
        let wants_transposed = false;
        let PreparedEmit { mut emitted, mut outputs } = prepare(cuda, shape, &written, wants_transposed)?;

        if is_fused && emit.column_sums {
            let sums_shape = [problem.tile_count(Side::Queries, hopper::RESIDENT_ROWS), shape.columns()];
            emitted.column_sums = Some(problem.allocate_result(cuda, &sums_shape, DType::F32)?);
            outputs.partial_sums = emitted.column_sums.as_ref().into();
        }
        // As in `Problem::allocate_result`.
        if problem.cu_seqlens.is_some() {
            let clear = |array: args::Array, element_bytes| match array.data {
                0 => Ok(()),
                address => cuda.gpu.clear(address, shape.elements() * element_bytes),
            };
            clear(outputs.dense, dtype.size())?;
            clear(outputs.codes, 1)?;
        }
        Ok(Self { emitted, outputs, unfused: (!is_fused).then_some(emit) })
    }

    /// Call it after the kernels have been launched.
    pub fn finish(self, cuda: Cuda<'_>) -> Result<Emitted> {
        let Some(emit) = self.unfused else { return Ok(self.emitted) };
        let dense = self.emitted.into_dense()?;
        quantize::quantize(cuda.device, &dense, emit)
    }
}
