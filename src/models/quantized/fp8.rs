//! Reading a weight that is stored in FP8, with a scale for the tensor, for each row or for each tile.

use std::ops::Range;

use super::Quantization;
use super::config::ScaleBlock;
use super::scales::{find_weight_scales, read_scales};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::files::tensors::{SafetensorsFiles, TensorEntry};
use crate::tensor::{BLOCK, CompressedTensor, Compression};

/// An E4M3 value is NaN if all of these bits, which are all but the sign, are set.
const E4M3_NAN_BITS: u8 = 0x7f;

impl ScaleBlock {
    /// Whether blocks of this size over `weight` give as many scales as `scales` has. A scalar or a vector of scales
    /// counts as one column.
    fn matches(self, weight: &TensorEntry, scales: &TensorEntry) -> bool {
        let block_counts = [weight.shape[0].div_ceil(self.rows), weight.shape[1].div_ceil(self.columns)];
        if scales.shape.len() < 2 {
            block_counts == [scales.shape.iter().product(), 1]
        } else {
            scales.shape == block_counts
        }
    }
}

impl Quantization {
    /// Reads `rows` and `columns` of `weight`, the FP8 matrix of `hf_module`, without requantising it.
    pub fn read_fp8_weight(
        &self,
        host: &Device,
        tensors: &SafetensorsFiles,
        hf_module: &str,
        weight: &TensorEntry,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<CompressedTensor> {
        let scale_entry = find_weight_scales(tensors, hf_module, weight)?;
        let block = self.find_scale_block(weight, scale_entry)?;
        let stored_scales = read_scales(host, tensors, scale_entry)?;

        // A `CompressedTensor` has scales for each row, so the rows of a block each get a copy of the block's.
        let format = Compression::fp8().group(block.columns);
        let mut matrix = CompressedTensor::with_zero_codes(host, format, rows.len(), columns.clone())?;
        let stored_scales_per_row = weight.shape[1].div_ceil(block.columns);
        let scales_per_row = matrix.scales.shape().columns();
        for (row, row_scales) in rows.clone().zip(matrix.scales.host_mut::<f32>()?.chunks_mut(scales_per_row.max(1))) {
            let first_scale = row / block.rows * stored_scales_per_row + columns.start / block.columns;
            row_scales.copy_from_slice(&stored_scales[first_scale..][..scales_per_row]);
        }

        let stored_codes = tensors.read_block(host, weight, rows, columns.clone())?;
        let stored_codes = stored_codes.host::<u8>();
        // Unlike `any`, a fold has no early exit, so it vectorises.
        let has_nan =
            stored_codes.iter().fold(false, |has_nan, code| has_nan | (code & E4M3_NAN_BITS == E4M3_NAN_BITS));
        ensure!(!has_nan, Data, weight.name, "it holds NaN");

        // Its rows are padded at both ends to multiples of `BLOCK` columns of the unsharded matrix.
        let left_padding = matrix.left_padding();
        let row_stride = (left_padding + columns.len()).next_multiple_of(BLOCK).max(1);
        let padded_rows = matrix.codes.host_mut::<u8>()?.chunks_mut(row_stride);
        for (stored_row, padded_row) in stored_codes.chunks(columns.len().max(1)).zip(padded_rows) {
            padded_row[left_padding..][..stored_row.len()].copy_from_slice(stored_row);
        }
        Ok(matrix)
    }

    /// Infers a weight's block size from the shape of its scales.
    fn find_scale_block(&self, weight: &TensorEntry, scales: &TensorEntry) -> Result<ScaleBlock> {
        let mut candidates = [ScaleBlock::PER_TENSOR, ScaleBlock::PER_ROW].iter().chain(&self.scale_blocks);
        candidates.find(|block| block.matches(weight, scales)).copied().ok_or_else(|| {
            error!(
                Shape,
                scales.name, "the shape {:?} fits no tile of the config over {:?}", scales.shape, weight.shape
            )
        })
    }
}
