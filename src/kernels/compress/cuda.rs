use crate::device::Cuda;
use crate::error::Result;
use crate::kernels::cuda::words;
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cuda::emit_tiles;
use crate::tensor::{CompressedTensor, Compression, DType, Tensor};

/// As a `Compressed`.
pub fn compressed(input: &CompressedTensor) -> Vec<u64> {
    let Compression { code, group, asymmetric, .. } = input.compression;
    let strides = [&input.codes, &input.scales].map(|tensor| tensor.shape().columns()).to_vec();
    words![
        input.codes,
        input.scales,
        input.center,
        strides,
        code as usize,
        group,
        asymmetric,
        input.lead(),
        input.first_column % group
    ]
}

pub fn decompress(cuda: Cuda<'_>, input: &CompressedTensor, dtype: DType) -> Result<Tensor> {
    emit_tiles(cuda, ("compress", "decompress"), &input.shape, &Emit::dense(dtype), compressed(input))?.into_dense()
}
