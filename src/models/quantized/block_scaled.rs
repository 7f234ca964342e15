//! Reading a weight of `[N, K]` that is stored in NVFP4, MXFP4 or MXFP8.
//!
//! | Writer | Codes | Block scales | NVFP4's tensor scale |
//! |---|---|---|---|
//! | ModelOpt | `weight` | `weight_scale` | `weight_scale_2` |
//! | compressed-tensors | `weight_packed`, or `weight` in MXFP8 | `weight_scale` | one over `weight_global_scale` |
//! | `transformers`' MXFP8 | `weight` | `weight_scale_inv` | |
//! | gpt-oss | `NAME_blocks`, of `[experts, N, K / 32, 16]` | `NAME_scales` | |
//!
//! FP4 codes and E8M0 scales are stored as plain bytes.

use std::ops::Range;

use super::scales::{find_weight_scales, read_single_scale};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::files::tensors::{SafetensorsFiles, TensorEntry};
use crate::kernels::compress;
use crate::models::names::HfTensor;
use crate::models::stacked_experts::Stacked;
use crate::tensor::{BLOCK, CodeType, CompressedTensor, Compression, DType, Shape, Tensor, TensorScales};

/// The tensors of one such weight, whose shapes have been checked.
pub struct BlockScaledWeight<'a> {
    tensors: &'a SafetensorsFiles,
    pub format: Compression,
    pub codes: TensorEntry,
    scales: TensorEntry,
    tensor_scale: Option<f32>,
    stacked: Option<Stacked>,
}

impl<'a> BlockScaledWeight<'a> {
    /// Finds `tensor`, whose values have `shape`, unless it is stored in another way. A stacked one has `experts`.
    pub fn find(
        host: &Device,
        tensors: &'a SafetensorsFiles,
        tensor: &HfTensor,
        shape: &Shape,
        experts: usize,
    ) -> Result<Option<Self>> {
        match tensor.stacked {
            Some(stacked) => Self::find_stacked(tensors, tensor, stacked, shape, experts),
            None if tensor.is_transposed || tensor.kind != "weight" => Ok(None),
            None => Self::find_linear(host, tensors, tensor, shape),
        }
    }

    fn find_stacked(
        tensors: &'a SafetensorsFiles,
        tensor: &HfTensor,
        stacked: Stacked,
        shape: &Shape,
        experts: usize,
    ) -> Result<Option<Self>> {
        let name = tensor.canonical_name();
        let Some(codes) = tensors.find(&format!("{name}_blocks")) else { return Ok(None) };
        let scales = tensors.require(&format!("{name}_scales"), &format!("{}_scales", tensor.name()))?;
        let format = Compression::mxfp4();
        check_whole_groups(&codes.name, format, shape[1])?;
        let blocks = shape[1] / BLOCK;
        check_dtype(codes, &[DType::U8])?;
        check_dtype(scales, &[DType::U8, DType::E8M0])?;
        let codes = stacked.slice_of(codes, experts, &[shape[0], blocks, BLOCK / 2])?;
        let scales = stacked.slice_of(scales, experts, &[shape[0], blocks])?;
        Ok(Some(Self { tensors, format, codes, scales, tensor_scale: None, stacked: Some(stacked) }))
    }

    fn find_linear(
        host: &Device,
        tensors: &'a SafetensorsFiles,
        tensor: &HfTensor,
        shape: &Shape,
    ) -> Result<Option<Self>> {
        let module = &tensor.canonical_module;
        let find = |name: &str| tensors.find(&format!("{module}.{name}"));
        let packed = find("weight_packed");
        let Some(codes) = packed.or_else(|| find("weight")) else { return Ok(None) };
        let is_fp4 = packed.is_some() || codes.dtype()? == DType::U8;
        if !is_fp4 && codes.dtype()? != DType::E4M3 {
            return Ok(None);
        }

        let scales = find_weight_scales(tensors, module, codes)?;
        let has_e8m0_scales = matches!(scales.dtype()?, DType::U8 | DType::E8M0);
        let is_mxfp8 =
            has_e8m0_scales && shape[1].is_multiple_of(BLOCK) && scales.shape == [shape[0], shape[1] / BLOCK];
        let format = match (is_fp4, has_e8m0_scales) {
            (true, true) => Compression::mxfp4(),
            (true, false) => Compression::nvfp4(),
            (false, _) if is_mxfp8 => Compression::mxfp8(),
            (false, _) => return Ok(None),
        };
        if is_fp4 {
            check_dtype(codes, &[DType::U8])?;
            check_dtype(scales, &[DType::E4M3, DType::U8, DType::E8M0])?;
        }
        check_whole_groups(&codes.name, format, shape[1])?;
        scales.check_shape(&[shape[0], shape[1] / format.group])?;
        codes.check_shape(&[shape[0], code_bytes(format, shape[1])])?;

        let mut tensor_scale = None;
        if format == Compression::nvfp4() {
            let name = if packed.is_some() { "weight_global_scale" } else { "weight_scale_2" };
            let entry = tensors.require(&format!("{module}.{name}"), &format!("{}.{name}", tensor.module))?;
            let stored = read_single_scale(host, tensors, entry)?;
            tensor_scale = Some(if packed.is_some() { 1.0 / stored } else { stored });
        }
        Ok(Some(Self { tensors, format, codes: codes.clone(), scales: scales.clone(), tensor_scale, stacked: None }))
    }

    /// Reads `rows` and `columns` onto the `host`, with the whole blocks around those.
    pub fn read(&self, host: &Device, rows: Range<usize>, columns: Range<usize>) -> Result<CompressedTensor> {
        let format = self.format;
        let stored_columns = format.columns_around(columns.clone(), self.scales.shape[1] * format.group);
        let mut matrix = CompressedTensor::with_zero_codes(host, format, rows.len(), columns)?;
        let Range { start, end } = stored_columns;
        self.read_into(
            &mut matrix.codes,
            &self.codes,
            rows.clone(),
            code_bytes(format, start)..code_bytes(format, end),
        )?;
        self.read_into(&mut matrix.scales, &self.scales, rows, start / format.group..end / format.group)?;
        matrix.tensor_scales = self.tensor_scale.map(TensorScales::uniform);
        let is_finite = compress::first_invalid_row(&matrix).is_none();
        ensure!(is_finite, Data, self.codes.name, "it or its scales hold NaN, or their product can overflow");
        Ok(matrix)
    }

    /// Copies these `bytes` of each of `rows` to the start of a row of `to`, and fills the rest with zeros.
    fn read_into(&self, to: &mut Tensor, entry: &TensorEntry, rows: Range<usize>, bytes: Range<usize>) -> Result<()> {
        let host = to.device().clone();
        let read = |rows| self.tensors.read_block(&host, entry, rows, bytes.clone());
        let stored = match self.stacked {
            Some(stacked) => stacked.read_rows(rows, entry.shape[0], read)?,
            None => read(rows)?,
        };
        let stride = to.shape().columns().max(1);
        let to = to.host_mut::<u8>()?;
        to.fill(0);
        for (to, stored) in to.chunks_mut(stride).zip(stored.host::<u8>().chunks(bytes.len().max(1))) {
            to[..stored.len()].copy_from_slice(stored);
        }
        Ok(())
    }
}

/// The bytes that an even number of values take.
pub fn code_bytes(format: Compression, values: usize) -> usize {
    if format.code_type() == CodeType::E2M1 { values / 2 } else { values }
}

/// Checkpoints have no ragged groups.
pub fn check_whole_groups(tensor_name: &str, format: Compression, columns: usize) -> Result<()> {
    let name = format.name();
    let group = format.group;
    ensure!(
        columns.is_multiple_of(group),
        Shape,
        tensor_name,
        "{name} needs a multiple of {group} columns, not {columns}"
    );
    Ok(())
}

fn check_dtype(entry: &TensorEntry, allowed: &[DType]) -> Result<()> {
    let dtype = entry.dtype()?;
    if allowed.contains(&dtype) {
        return Ok(());
    }
    Err(error!(DType, entry.name, "the dtype {dtype} does not fit a weight in FP4; expected {}", allowed[0]))
}
