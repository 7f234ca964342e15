//! Compressing and decompressing weights on the CPU. A task takes one row.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::blocks::CompressedRows;
use super::{WholeMatrix, block_scaled, q4_search};
use crate::device::Cpu;
use crate::error::{Result, ensure};
use crate::kernels::cpu::{F, Floats, Lanes, U, dispatch, for_lanes, scratch_length, split_scratch};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::codec::Codec;
use crate::kernels::quantize::cpu::emit_rows;
use crate::kernels::random::Key;
use crate::kernels::random::cpu::uniform;
use crate::tensor::{BLOCK, CodeType, CompressedTensor, Compression, DType, Tensor};

/// An element's place in the unsharded matrix, which selects its random number under stochastic rounding.
#[derive(Clone, Copy)]
pub struct Position {
    pub row: usize,
    pub column: usize,
}

pub fn decompress(cpu: Cpu<'_>, input: &CompressedTensor, dtype: DType) -> Result<Tensor> {
    let rows = CompressedRows::new(cpu.isa, input);
    emit_rows(cpu, &input.shape, &Emit::dense(dtype), 0, &|row| rows.read(row.index, 0, row.values))?.into_dense()
}

pub fn compress(
    cpu: Cpu<'_>,
    operation: &str,
    input: &Tensor,
    compression: Compression,
    origin: Position,
    whole: &WholeMatrix<'_>,
) -> Result<CompressedTensor> {
    let center = &whole.center;
    let rows = input.shape().rows();
    let columns = input.shape().columns();
    let mut output =
        CompressedTensor::with_zero_codes(cpu.device, compression, rows, origin.column..origin.column + columns)?;
    output.center = center.clone();
    if (rows == 0 || columns == 0) && !compression.is_block_scaled() {
        return Ok(output);
    }

    let input = CenteredRows { floats: Floats::of(cpu.isa, input), columns, center: center.as_ref().map(Tensor::host) };
    let first_bad_row = AtomicUsize::new(usize::MAX);
    let report_bad_row = |row: usize| {
        first_bad_row.fetch_min(origin.row + row, Ordering::Relaxed);
    };
    let unfit_values = if compression.code == CodeType::Q4 {
        search_blocks(cpu, input, whole.importance, &mut output, &report_bad_row)?;
        "NaN, infinity or a magnitude above 1.4e7"
    } else if compression.is_block_scaled() {
        let padded = pad_to_blocks(cpu, input, &output)?;
        block_scaled::cast_into(&mut output, &padded, whole.amax)?;
        if let Some(row) = block_scaled::first_invalid_row(&output) {
            report_bad_row(row);
        }
        "NaN, infinity or a magnitude above 2.9e38"
    } else {
        round_groups(cpu, input, origin, &mut output, &report_bad_row)?;
        "NaN or infinity"
    };

    let row = first_bad_row.into_inner();
    ensure!(row == usize::MAX, Data, operation, "row {row} holds {unfit_values}, which compressed codes cannot");
    Ok(output)
}

/// The rows to compress, less any centre.
#[derive(Clone, Copy)]
struct CenteredRows<'a> {
    floats: Floats<'a>,
    columns: usize,
    center: Option<&'a [f32]>,
}

impl CenteredRows<'_> {
    #[inline(always)]
    fn read<S: Lanes>(&self, s: S, row: usize, to: &mut [f32]) {
        self.floats.read_with(s, row * self.columns, to);
        if let Some(center) = self.center {
            for_lanes!(s, to.len(), |at| at.store(to, at.load(to) - at.load(center)));
        }
    }
}

/// The rows in f32, with zeros where the blocks of `output` reach past its columns.
fn pad_to_blocks(cpu: Cpu<'_>, input: CenteredRows<'_>, output: &CompressedTensor) -> Result<Tensor> {
    let unpadded = output.left_padding()..output.left_padding() + input.columns;
    let shape = output.shape.with_columns(unpadded.end.next_multiple_of(BLOCK))?;
    let padded = emit_rows(cpu, &shape, &Emit::dense(DType::F32), 0, &|row| {
        row.values.fill(0.0);
        dispatch!(cpu.isa, |s| input.read(s, row.index, &mut row.values[unpadded.clone()]));
    });
    padded?.into_dense()
}

/// Fills `output` with q4's blocks. `importance` has an entry for each column of the unsharded matrix.
fn search_blocks(
    cpu: Cpu<'_>,
    input: CenteredRows<'_>,
    importance: Option<&[f32]>,
    output: &mut CompressedTensor,
    report_bad_row: &(dyn Fn(usize) + Sync),
) -> Result<()> {
    /// How much longer the search takes than rounding does.
    const WORK_PER_VALUE: usize = 8;
    let unpadded = output.left_padding()..output.left_padding() + input.columns;
    let padded_length = unpadded.end.next_multiple_of(BLOCK);
    let mut padded_importance = vec![0.0; padded_length];
    match importance {
        Some(all) => padded_importance[unpadded.clone()].copy_from_slice(&all[output.first_column..][..input.columns]),
        None => padded_importance[unpadded.clone()].fill(1.0),
    }

    let work = output.shape.elements() * WORK_PER_VALUE;
    let row_bytes = output.codes.shape().columns();
    let tasks = output.codes.host_mut::<u8>()?.chunks_mut(row_bytes).enumerate();
    cpu.for_each_with_scratch(work, scratch_length(&[padded_length]), tasks, |(row, blocks), scratch| {
        let [values] = split_scratch(scratch, [padded_length]);
        values.fill(0.0);
        let fits = dispatch!(cpu.isa, |s| {
            input.read(s, row, &mut values[unpadded.clone()]);
            q4_search::encode_row(s, values, &padded_importance, blocks)
        });
        if !fits {
            report_bad_row(row);
        }
    })
}

/// Fills `output` with codes that are evenly spaced or FP8, and with the scales of their groups.
fn round_groups(
    cpu: Cpu<'_>,
    input: CenteredRows<'_>,
    origin: Position,
    output: &mut CompressedTensor,
    report_bad_row: &(dyn Fn(usize) + Sync),
) -> Result<()> {
    let compression = output.compression;
    let groups: Vec<_> = output.groups().collect();
    // The codes of a shard start this many columns into their first block.
    let left_padding = output.left_padding();
    let row_bytes = output.codes.shape().columns();
    let row_floats = output.scales.shape().columns();
    let lengths = [input.columns, (left_padding + input.columns).next_multiple_of(BLOCK) / size_of::<f32>()];
    let work = output.shape.elements();
    let code_rows = output.codes.host_mut::<u8>()?.chunks_mut(row_bytes);
    let scale_rows = output.scales.host_mut::<f32>()?.chunks_mut(row_floats);
    let tasks = code_rows.zip(scale_rows).enumerate();
    cpu.for_each_with_scratch(work, scratch_length(&lengths), tasks, |(row, (codes, scales)), scratch| {
        let [values, unpacked] = split_scratch(scratch, lengths);
        dispatch!(cpu.isa, |s| input.read(s, row, values));

        let unpacked = bytemuck::cast_slice_mut(unpacked);
        unpacked.fill(0);
        for (group, scales) in groups.iter().zip(scales.chunks_mut(row_floats / groups.len())) {
            let position = Position { row: origin.row + row, column: origin.column + group.start };
            let values = &values[group.clone()];
            let codes = &mut unpacked[left_padding + group.start..];
            let is_finite = dispatch!(cpu.isa, |s| encode_group(s, compression, values, position, codes, scales));
            if !is_finite {
                report_bad_row(row);
            }
        }
        pack(compression.code, unpacked, codes);
    })
}

/// Takes one byte per code. A 4-bit block has elements `j` and `j + 16` in the low and high halves of its byte `j`.
fn pack(code: CodeType, unpacked: &[u8], to: &mut [u8]) {
    if code != CodeType::Int4 {
        return to.copy_from_slice(unpacked);
    }
    for (block, to) in unpacked.chunks_exact(BLOCK).zip(to.chunks_exact_mut(BLOCK / 2)) {
        for (index, byte) in to.iter_mut().enumerate() {
            *byte = block[index] | block[index + BLOCK / 2] << 4;
        }
    }
}

/// To the nearest integer, for magnitudes below 2²².
#[inline(always)]
fn rounded<S: Lanes>(value: F<S>) -> F<S> {
    // Once 1.5 * 2²³ is added, the last bit is worth one.
    const SHIFT: f32 = 12_582_912.0;
    value + SHIFT - SHIFT
}

/// Writes one byte per code to `codes`, and the scale and any offset to `scales`.
///
/// Returns whether all values are finite.
#[inline(always)]
fn encode_group<S: Lanes>(
    s: S,
    Compression { code, asymmetric, seed, .. }: Compression,
    values: &[f32],
    Position { row, column }: Position,
    codes: &mut [u8],
    scales: &mut [f32],
) -> bool {
    let mut high = F::all(s, f32::MIN);
    let mut negated_low = F::all(s, f32::MIN);
    // Infinity or NaN times zero is NaN.
    let mut nan_unless_finite = F::all(s, 0.0);
    for_lanes!(s, values.len(), |at| {
        let value = at.pad_with(at.load(values), values[0]);
        high = high.max(value);
        negated_low = negated_low.max(-value);
        nan_unless_finite += value * 0.0;
    });
    let high = high.largest();
    let low = -negated_low.largest();

    let (min_code, max_code): (f32, f32) = match code {
        CodeType::E4M3 => (-448.0, 448.0),
        CodeType::Int8 => (-128.0, 127.0),
        CodeType::Int4 => (-8.0, 7.0),
        CodeType::Q4 | CodeType::E2M1 => unreachable!("their blocks are not rounded here"),
    };
    let scale =
        if asymmetric { high / (max_code - min_code) - low / (max_code - min_code) } else { high.max(-low) / max_code };
    let offset = if asymmetric { low - min_code * scale } else { 0.0 };
    scales.copy_from_slice(&[scale, offset][..scales.len()]);

    let divisor = if scale > 0.0 { scale } else { 1.0 };
    let codec = Codec::of(DType::E4M3);
    for_lanes!(s, values.len(), |at| {
        let mut scaled = (at.load(values) - offset) / divisor;
        if let Some(seed) = seed {
            let noise = uniform(Key(seed), U::ramp(s) + (column + at.start) as u32, row) - 0.5;
            // E4M3 codes are an eighth of a binade apart. Its subnormals are spaced like the binade at 2⁻⁶.
            let binade = (scaled.bits() & f32::INFINITY.to_bits()).floats().max(1.0 / 64.0);
            let spacing = if code == CodeType::E4M3 { binade * 0.125 } else { F::all(s, 1.0) };
            scaled = rounded(scaled / spacing + noise) * spacing;
        }
        let byte = match code {
            CodeType::E4M3 => codec.encode(scaled, F::all(s, 1.0)),
            // Adding 2²³ moves the code, counted from the lowest, into the low bits of the float.
            _ => (rounded(scaled.max(min_code).min(max_code)) + (8_388_608.0 - min_code)).bits() & 0xff,
        };
        at.write(codes, byte.1, Lanes::narrow_u8)
    });
    nan_unless_finite.sum() == 0.0
}
