//! Weights in NVFP4, MXFP4 and MXFP8, on the host. They are the row-wise casts of those recipes.

use crate::device::Device;
use crate::error::Result;
use crate::kernels::quantize::codec::{byte_scales, per_tensor_scale};
use crate::kernels::quantize::fp4::{NVFP4_MAX, e2m1};
use crate::kernels::quantize::{self, BlockShape, CastFormat, ScaleType, Scaling};
use crate::tensor::{CodeType, CompressedTensor, Compression, DType, Tensor, TensorScales};

/// Gives `output` the codes and scales of `padded`, whose rows are its whole blocks. `amax` is for NVFP4.
pub fn cast_into(output: &mut CompressedTensor, padded: &Tensor, amax: f32) -> Result<()> {
    let device = padded.device();
    let Compression { code, group, scale_dtype, .. } = output.compression;
    let block = BlockShape::Vector(group);
    let (format, scaling) = match (code, scale_dtype) {
        (CodeType::E2M1, DType::E4M3) => {
            output.tensor_scales = Some(TensorScales::uniform(1.0 / per_tensor_scale(amax, NVFP4_MAX)));
            let amax = Some(Tensor::from_slice(device, &[1], &[amax])?);
            (CastFormat::new(DType::E2M1X2, block, ScaleType::E4M3), Scaling::PerTensor { amax, target_max: NVFP4_MAX })
        }
        (CodeType::E2M1, _) => (CastFormat::new(DType::E2M1X2, block, ScaleType::E8M0RoundedDown), Scaling::PerBlock),
        _ => (CastFormat::new(DType::E4M3, block, ScaleType::E8M0), Scaling::PerBlock),
    };
    let cast = quantize::cast_rowwise(device, padded, format, scaling)?;
    output.codes.host_mut::<u8>()?.copy_from_slice(cast.codes.host());
    output.scales = cast.scales;
    Ok(())
}

/// The first row with a NaN among its scales or codes, or with a scale under which the largest code overflows.
pub fn first_invalid_row(matrix: &CompressedTensor) -> Option<usize> {
    let has_fp8_codes = matrix.compression.code == CodeType::E4M3;
    let largest_code = if has_fp8_codes { const { DType::E4M3.fp8_max().unwrap() } } else { e2m1::LARGEST };
    let scale_values = byte_scales(matrix.scales.dtype());
    let code_values = byte_scales(DType::E4M3);
    (0..matrix.shape[0]).find(|&row| {
        let largest_factor = largest_code * matrix.tensor_scale(row);
        let is_invalid_scale = |&byte: &u8| !(scale_values[usize::from(byte)] * largest_factor).is_finite();
        let is_nan_code = |&byte: &u8| code_values[usize::from(byte)].is_nan();
        row_bytes(&matrix.scales, row).iter().any(is_invalid_scale)
            || (has_fp8_codes && row_bytes(&matrix.codes, row).iter().any(is_nan_code))
    })
}

fn row_bytes(matrix: &Tensor, row: usize) -> &[u8] {
    let columns = matrix.shape().columns();
    &matrix.host::<u8>()[row * columns..][..columns]
}

/// A matrix's stored bits as two f32 matrices of its shape. So they can be gathered and cut as its values can, even
/// where a shard ends inside a block.
pub struct UnpackedMatrix {
    /// Each value's code, plus 256 times the byte of its scale.
    pub bits: Tensor,
    /// Each value's tensor scale.
    pub tensor_scales: Tensor,
}

impl UnpackedMatrix {
    /// Unpacks a block-scaled `matrix` onto `device`.
    pub fn new(device: &Device, matrix: &CompressedTensor) -> Result<Self> {
        let matrix = matrix.to_device(&device.host()?)?;
        let Compression { code, group, .. } = matrix.compression;
        let mut bits = Vec::with_capacity(matrix.shape.elements());
        let mut tensor_scales = Vec::with_capacity(matrix.shape.elements());
        for row in 0..matrix.shape[0] {
            let codes = row_bytes(&matrix.codes, row);
            let scales = row_bytes(&matrix.scales, row);
            bits.extend((matrix.left_padding()..).take(matrix.shape[1]).map(|column| {
                let code =
                    if code == CodeType::E2M1 { codes[column / 2] >> (column % 2 * 4) & 15 } else { codes[column] };
                f32::from(u16::from_le_bytes([code, scales[column / group]]))
            }));
            tensor_scales.resize(bits.len(), matrix.tensor_scale(row));
        }
        Ok(Self {
            bits: Tensor::from_slice(device, &matrix.shape, &bits)?,
            tensor_scales: Tensor::from_slice(device, &matrix.shape, &tensor_scales)?,
        })
    }

    /// The codes in rows without padding, from [`Self::bits`] of whole groups on the host.
    pub fn pack_codes(bits: &Tensor, compression: Compression) -> Vec<u8> {
        let code = |bits: &f32| (*bits as u16).to_le_bytes()[0];
        match compression.code {
            CodeType::E2M1 => bits.host().as_chunks().0.iter().map(|[low, high]| code(low) | code(high) << 4).collect(),
            _ => bits.host().iter().map(code).collect(),
        }
    }

    /// The same for the scales.
    pub fn pack_scales(bits: &Tensor, compression: Compression) -> Vec<u8> {
        bits.host().iter().step_by(compression.group).map(scale_byte).collect()
    }

    /// Whether [`Self::pack_scales`] loses nothing.
    pub fn has_one_scale_per_group(bits: &Tensor, compression: Compression) -> bool {
        let mut groups = bits.host::<f32>().chunks(compression.group);
        groups.all(|group| group.iter().all(|bits| scale_byte(bits) == scale_byte(&group[0])))
    }
}

fn scale_byte(bits: &f32) -> u8 {
    (*bits as u16).to_le_bytes()[1]
}
