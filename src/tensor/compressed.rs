//! Weights that exist only as codes, with a scale for each group of a row.

use std::ops::Range;

use super::{DType, ScaleLayout, ScaledCodes, Shape, Tensor, TensorScales, q4};
use crate::device::Device;
use crate::error::{Result, ensure};

/// Codes are stored in blocks of this many columns, counted over all ranks, so a shard is a run of whole blocks.
pub(crate) const BLOCK: usize = 32;

/// The type of a [`CompressedTensor`]'s codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CodeType {
    /// FP8 with three mantissa bits.
    E4M3,
    /// Integers from -128 to 127. Each is stored plus 128.
    Int8,
    /// Integers from -8 to 7. Each is stored plus 8, and shares a byte with the one 16 columns away.
    Int4,
    /// Four-bit indices into one of 128 fixed codebooks. Each block of 32 also holds its codebook's number and its
    /// scale, in 16 bits.
    Q4,
    /// FP4, in pairs of neighbours. The first of each is the low half of their byte.
    E2M1,
}

impl CodeType {
    pub(crate) const fn block_bytes(self) -> usize {
        match self {
            Self::E4M3 | Self::Int8 => BLOCK,
            Self::Int4 | Self::E2M1 => BLOCK / 2,
            Self::Q4 => q4::BLOCK_BYTES,
        }
    }
}

/// How a matrix is compressed. A value is its code times its group's scale, plus the group's offset if asymmetric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Compression {
    pub(crate) code: CodeType,
    /// The number of consecutive columns that share a scale.
    pub(crate) group: usize,
    /// `F32`, or the `E8M0` or `E4M3` of a block-scaled format.
    pub(crate) scale_dtype: DType,
    pub(crate) asymmetric: bool,
    pub(crate) centered: bool,
    /// Present for stochastic rounding.
    pub(crate) seed: Option<u64>,
}

impl Compression {
    const WHOLE_ROW: usize = 1 << 30;

    /// E4M3 in groups of 128.
    pub fn fp8() -> Self {
        Self {
            code: CodeType::E4M3,
            group: 128,
            scale_dtype: DType::F32,
            asymmetric: false,
            centered: false,
            seed: None,
        }
    }

    /// Symmetric int8 in groups of 128.
    pub fn int8() -> Self {
        Self { code: CodeType::Int8, ..Self::fp8() }
    }

    /// Asymmetric int4 in groups of 32.
    pub fn int4() -> Self {
        Self { code: CodeType::Int4, group: 32, asymmetric: true, ..Self::fp8() }
    }

    /// 4.5 bits a weight, scales included. Each block of 32 takes the codebook that a search finds best, which leaves
    /// about half the squared error of evenly spaced levels. Magnitudes must be at most 1.4e7.
    ///
    /// Its blocks are fixed, so it cannot take another [`Self::group`], [`Self::asymmetric`] or [`Self::stochastic`].
    pub fn q4() -> Self {
        Self { code: CodeType::Q4, group: BLOCK, ..Self::fp8() }
    }

    /// NVFP4, in 4.5 bits a weight: E2M1 with an E4M3 scale for each 16 values, and an f32 scale for the matrix.
    ///
    /// Like the two MX formats, it cannot take another [`Self::group`], [`Self::asymmetric`] or [`Self::stochastic`].
    pub fn nvfp4() -> Self {
        Self { code: CodeType::E2M1, group: 16, scale_dtype: DType::E4M3, ..Self::fp8() }
    }

    /// MXFP4, in 4.25 bits a weight: E2M1 with an E8M0 scale for each 32 values, by the rule of the OCP's
    /// specification.
    pub fn mxfp4() -> Self {
        Self { code: CodeType::E2M1, ..Self::mxfp8() }
    }

    /// MXFP8, in 8.25 bits a weight: E4M3 with an E8M0 scale for each 32 values.
    pub fn mxfp8() -> Self {
        Self { group: BLOCK, scale_dtype: DType::E8M0, ..Self::fp8() }
    }

    /// The consecutive columns that share a scale. Multiples of 32 are fastest, and `usize::MAX` is a whole row.
    pub fn group(self, columns: usize) -> Self {
        Self { group: columns.min(Self::WHOLE_ROW), ..self }
    }

    /// Whether integer codes span each group's range, instead of its largest magnitude on both sides of zero.
    pub fn asymmetric(self, asymmetric: bool) -> Self {
        Self { asymmetric, ..self }
    }

    /// Whether the mean of this rank's rows is kept in f32, and the codes hold only each row's distance from it. The
    /// rows of an embedding have a large common part, which would otherwise use up the codes' precision. Default: no.
    pub fn centered(self, centered: bool) -> Self {
        Self { centered, ..self }
    }

    /// Rounds up or down at random, so that the expected value is exact. Default: to nearest.
    pub fn stochastic(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The type of the codes.
    pub fn code_type(self) -> CodeType {
        self.code
    }

    /// Whether it is NVFP4, MXFP4 or MXFP8, whose scales take one byte.
    pub(crate) fn is_block_scaled(self) -> bool {
        self.scale_dtype != DType::F32
    }

    /// The group size of a format whose blocks are fixed.
    fn fixed_group(self) -> Option<usize> {
        match (self.code, self.scale_dtype) {
            (CodeType::Q4, _) => Some(BLOCK),
            (_, DType::F32) => None,
            (_, DType::E4M3) => Some(Self::nvfp4().group),
            _ => Some(BLOCK),
        }
    }

    /// What errors call it.
    pub(crate) fn name(self) -> &'static str {
        match (self.code, self.scale_dtype) {
            (CodeType::E4M3, DType::F32) => "fp8",
            (CodeType::E4M3, _) => "mxfp8",
            (CodeType::Int8, _) => "int8",
            (CodeType::Int4, _) => "int4",
            (CodeType::Q4, _) => "q4",
            (CodeType::E2M1, DType::E4M3) => "nvfp4",
            (CodeType::E2M1, _) => "mxfp4",
        }
    }

    pub(crate) fn check(self, operation: &str) -> Result<()> {
        ensure!(self.group > 0, Config, operation, "a group has 0 columns; use at least 1");
        let has_offset = self.asymmetric && self.code == CodeType::E4M3;
        ensure!(!has_offset, Config, operation, "FP8 codes are symmetric; use int8 or int4 for an offset");
        if let Some(fixed) = self.fixed_group() {
            let name = self.name();
            let group = self.group;
            ensure!(
                group == fixed,
                Config,
                operation,
                "{name} has groups of {fixed}, not {group}; int4 takes any size"
            );
            ensure!(!self.asymmetric, Config, operation, "{name} has no offsets; use int8 or int4 for an offset");
            ensure!(self.seed.is_none(), Config, operation, "{name} is not stochastic; use fp8, int8 or int4 for that");
        }
        Ok(())
    }

    /// The columns to compress for a `shard` of `total` columns. Where blocks are fixed they are whole, so that the
    /// shard gets the values of the unsharded matrix.
    pub(crate) fn columns_around(self, shard: Range<usize>, total: usize) -> Range<usize> {
        if self.fixed_group().is_none() {
            return shard;
        }
        shard.start / BLOCK * BLOCK..shard.end.next_multiple_of(BLOCK).min(total)
    }

    /// The scales and offsets that a row with these `columns` of a matrix stores, apart from its codes.
    fn scales_per_row(self, columns: &Range<usize>) -> usize {
        match self.code {
            CodeType::Q4 => 0,
            _ if self.is_block_scaled() => chunks_overlapped(columns, BLOCK) * (BLOCK / self.group),
            _ => chunks_overlapped(columns, self.group) * (1 + usize::from(self.asymmetric)),
        }
    }
}

/// A matrix that is held only as codes and scales. All its values are finite.
#[derive(Clone, Debug)]
pub struct CompressedTensor {
    pub(crate) shape: Shape,
    pub(crate) compression: Compression,
    /// Where this shard starts in the whole matrix, from which blocks and groups are counted.
    pub(crate) first_column: usize,
    /// For each row, the bytes of its blocks.
    pub(crate) codes: Tensor,
    /// For each row and group, the scale, and then the offset if there is one. In q4 it has no columns.
    ///
    /// Scales of one byte cover the whole of each block, even where the shard does not.
    pub(crate) scales: Tensor,
    /// NVFP4's second level.
    pub(crate) tensor_scales: Option<TensorScales>,
    /// What is added to every row, if it is centred.
    pub(crate) center: Option<Tensor>,
    /// A GPU's copy of q4's codebooks, which are a constant on the host.
    pub(crate) codebooks: Option<Tensor>,
}

/// How many aligned chunks of `size` columns the range `columns` overlaps.
fn chunks_overlapped(columns: &Range<usize>, size: usize) -> usize {
    columns.end.div_ceil(size) - columns.start / size
}

impl CompressedTensor {
    /// Zero codes, and scales that are yet to be written, for `columns` of a wider matrix.
    pub(crate) fn with_zero_codes(
        device: &Device,
        compression: Compression,
        rows: usize,
        columns: Range<usize>,
    ) -> Result<Self> {
        Ok(Self {
            shape: Shape::new(&[rows, columns.len()])?,
            compression,
            first_column: columns.start,
            codes: Tensor::zeros(
                device,
                &[rows, chunks_overlapped(&columns, BLOCK) * compression.code.block_bytes()],
                DType::U8,
            )?,
            scales: Tensor::empty(device, &[rows, compression.scales_per_row(&columns)], compression.scale_dtype)?,
            tensor_scales: None,
            center: None,
            codebooks: None,
        })
    }

    /// Rows and columns.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// How it was made.
    pub fn compression(&self) -> Compression {
        self.compression
    }

    /// Where the codes are.
    pub fn device(&self) -> &Device {
        self.codes.device()
    }

    /// The memory that codes and scales take.
    pub fn byte_len(&self) -> usize {
        let center_bytes = self.center.as_ref().map_or(0, Tensor::byte_len);
        let tensor_scale_bytes = self.tensor_scales.as_ref().map_or(0, TensorScales::byte_len);
        self.codes.byte_len() + self.scales.byte_len() + center_bytes + tensor_scale_bytes
    }

    /// The same codes and scales on `device`.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let center = self.center.as_ref().map(|center| center.to_device(device)).transpose()?;
        let mut codebooks = None;
        if self.compression.code == CodeType::Q4 && device.is_gpu() {
            let levels: &[u8] = bytemuck::cast_slice(&q4::CODEBOOKS);
            codebooks = Some(Tensor::from_bytes(device, &[levels.len()], DType::U8, levels)?);
        }
        let tensor_scales = self.tensor_scales.as_ref().map(|scales| scales.to_device(device)).transpose()?;
        Ok(Self { center, codebooks, tensor_scales, ..self.with_rows(|part| part(self).to_device(device))? })
    }

    /// The `shard` of a matrix that was made of [`Compression::columns_around`] it. The other codes become padding, so
    /// the matrix must have no centre unless the shard is all of it.
    pub(crate) fn into_shard(self, shard: Range<usize>) -> Result<Self> {
        Ok(Self { shape: self.shape.with(1, shard.len())?, first_column: shard.start, ..self })
    }

    /// The unused columns at the start of each row's first block.
    pub(crate) fn left_padding(&self) -> usize {
        self.first_column % BLOCK
    }

    /// The local columns of each group that has a scale. A shard may start or end inside a group.
    pub(crate) fn groups(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let first = self.first_column;
        let end = self.first_column + self.shape[1];
        let size = self.compression.group;
        (first / size..end.div_ceil(size)).map(move |group| {
            let group_start = (group * size).max(first);
            let group_end = ((group + 1) * size).min(end);
            group_start - first..group_end - first
        })
    }

    /// What all scales of `row` are multiplied by.
    pub(crate) fn tensor_scale(&self, row: usize) -> f32 {
        self.tensor_scales.as_ref().map_or(1.0, |scales| scales.of_row(row))
    }

    /// A block-scaled matrix on a GPU as the row-wise cast of its format's recipe, if it lies in memory as one does.
    pub(crate) fn as_rowwise_cast(&self) -> Option<ScaledCodes> {
        let has_whole_blocks = self.first_column.is_multiple_of(BLOCK) && self.shape.columns().is_multiple_of(BLOCK);
        if !self.compression.is_block_scaled() || !has_whole_blocks || self.center.is_some() {
            return None;
        }
        let tensor_scale = match &self.tensor_scales {
            Some(scales) => Some(scales.only_scale_on_gpu()?),
            None => None,
        };
        let dtype = if self.compression.code == CodeType::E2M1 { DType::E2M1X2 } else { DType::E4M3 };
        let layout = ScaleLayout::Tiles { rows: 1, columns: self.compression.group };
        let cast = ScaledCodes::unchecked(Tensor { dtype, ..self.codes.clone() }, self.scales.clone(), layout);
        Some(ScaledCodes { tensor_scale, ..cast })
    }

    /// A range of rows, without a copy.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let mut matrix = self.with_rows(|field| field(self).leading_rows(rows.clone()))?;
        if let Some(scales) = &mut matrix.tensor_scales {
            scales.first_row += rows.start;
        }
        Ok(matrix)
    }

    /// The inverse of [`Self::rows`] from `first_row` on, given the `codes` and the `scales` of all rows.
    pub(crate) fn with_all_rows(&self, first_row: usize, codes: Tensor, scales: Tensor) -> Result<Self> {
        let mut matrix = self.with_codes_and_scales(codes, scales)?;
        if let Some(scales) = &mut matrix.tensor_scales {
            scales.first_row -= first_row;
        }
        Ok(matrix)
    }

    /// A matrix of the rows that `pick` makes, once of the codes and once of the scales. The tensor scales stay.
    pub(crate) fn with_rows(&self, pick: impl Fn(fn(&Self) -> &Tensor) -> Result<Tensor>) -> Result<Self> {
        let codes = pick(|all| &all.codes)?;
        let has_scales = self.scales.shape().columns() > 0;
        let scales = if has_scales {
            pick(|all| &all.scales)?
        } else {
            Tensor::empty(codes.device(), &[codes.shape().rows(), 0], DType::F32)?
        };
        self.with_codes_and_scales(codes, scales)
    }

    /// A matrix in this one's format, with the rows of `codes` and `scales`.
    fn with_codes_and_scales(&self, codes: Tensor, scales: Tensor) -> Result<Self> {
        Ok(Self {
            shape: self.shape.with(0, codes.shape().rows())?,
            codes,
            scales,
            tensor_scales: self.tensor_scales.clone(),
            center: self.center.clone(),
            codebooks: self.codebooks.clone(),
            ..*self
        })
    }
}
