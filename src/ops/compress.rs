//! Group-wise quantisation of matrices. Rounding has no gradient, so these have no backward.

use crate::error::{Result, ensure};
use crate::kernels::compress as kernel;
use crate::tensor::{CompressedTensor, Compression, DType, Tensor};

/// `matrix` as codes and scales. Its values must be finite. A group of zeros stays zero, and only q4 may clip.
pub fn quantize(matrix: &Tensor, compression: Compression) -> Result<CompressedTensor> {
    matrix.check_float("quantize", "the input", matrix.device())?;
    ensure!(matrix.shape().len() == 2, Shape, "quantize", "the input has shape {}; use a matrix", matrix.shape());
    let shard_origin = kernel::Position { row: 0, column: 0 };
    let whole = kernel::WholeMatrix::measure(compression, matrix, None)?;
    kernel::compress("quantize", matrix, compression, shard_origin, &whole)
}

/// The values of `matrix`, in the floating-point type `dtype`.
pub fn dequantize(matrix: &CompressedTensor, dtype: DType) -> Result<Tensor> {
    ensure!(dtype.is_float(), DType, "dequantize", "the dtype is {dtype}; use float32, bfloat16 or float16");
    kernel::decompress(matrix.device(), matrix, dtype)
}
