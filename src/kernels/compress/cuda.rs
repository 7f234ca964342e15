//! Launches `cuda/compress.cu`.

use crate::device::Cuda;
use crate::error::Result;
use crate::kernels::cuda::{args, kernel_argument};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cuda::{emit_tiles, over_tiles};
use crate::tensor::{CompressedTensor, Compression, DType, Tensor, TensorScales};

kernel_argument! {
    struct Decompress {
        emit: args::Emit,
        input: args::Compressed,
    }
}

impl From<&CompressedTensor> for args::Compressed {
    fn from(input: &CompressedTensor) -> Self {
        let Compression { code, group: group_size, asymmetric, .. } = input.compression;
        let tensor_scales = input.tensor_scales.as_ref();
        Self {
            codes: (&input.codes).into(),
            scales: (&input.scales).into(),
            center: input.center.as_ref().into(),
            codebooks: input.codebooks.as_ref().into(),
            row_bytes: input.codes.shape().columns(),
            row_scales: input.scales.shape().columns(),
            code: code as i64,
            group_size,
            has_offsets: asymmetric.into(),
            block_offset: input.left_padding(),
            group_offset: input.first_column % group_size,
            tensor_scales: tensor_scales.and_then(|scales| scales.on_gpu.as_ref()).into(),
            tensor_scale_count: tensor_scales.map_or(0, TensorScales::count),
            first_row: tensor_scales.map_or(0, |scales| scales.first_row),
        }
    }
}

pub fn decompress(cuda: Cuda<'_>, input: &CompressedTensor, dtype: DType) -> Result<Tensor> {
    let launch = over_tiles("compress", "decompress", &input.shape);
    let arguments = |emit| Decompress { emit, input: input.into() };
    emit_tiles(cuda, launch, &input.shape, &Emit::dense(dtype), arguments)?.into_dense()
}
