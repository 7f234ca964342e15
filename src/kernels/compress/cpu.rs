use std::sync::atomic::{AtomicUsize, Ordering};

use super::blocks::Rows;
use crate::device::Cpu;
use crate::error::{Result, ensure};
use crate::kernels::cpu::{F, Floats, Lanes, U, carve, carved, dispatch, for_lanes};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::codec::Codec;
use crate::kernels::quantize::cpu::emit_rows;
use crate::kernels::random::Key;
use crate::kernels::random::cpu::uniform;
use crate::tensor::{BLOCK, CodeType, CompressedTensor, Compression, DType, Tensor};

pub fn decompress(cpu: Cpu<'_>, input: &CompressedTensor, dtype: DType) -> Result<Tensor> {
    let rows = Rows::new(cpu.isa, input);
    emit_rows(cpu, &input.shape, &Emit::dense(dtype), 0, &|row| rows.read(row.index, 0, row.values))?.into_dense()
}

pub fn compress(
    cpu: Cpu<'_>,
    operation: &str,
    input: &Tensor,
    compression: Compression,
    [first_row, first_column]: [usize; 2],
    center: Option<Tensor>,
) -> Result<CompressedTensor> {
    let rows = input.shape().rows();
    let columns = input.shape().columns();
    let mut output = CompressedTensor::blank(cpu.device, compression, rows, first_column..first_column + columns)?;
    output.center = center.clone();
    if rows == 0 || columns == 0 {
        return Ok(output);
    }
    let (groups, lead): (Vec<_>, _) = (output.groups().collect(), output.lead());
    let [bytes, floats] = [&output.codes, &output.scales].map(|tensor| tensor.shape().columns());
    let lengths = [columns, columns, (lead + columns).next_multiple_of(BLOCK) / 4];
    let not_finite = AtomicUsize::new(usize::MAX);
    let tasks =
        output.codes.host_mut::<u8>()?.chunks_mut(bytes).zip(output.scales.host_mut::<f32>()?.chunks_mut(floats));
    cpu.for_each_with_scratch(
        rows * columns,
        carved(&lengths),
        tasks.enumerate(),
        |(row, (codes, scales)), scratch| {
            let [room, distances, unpacked] = carve(scratch, lengths);
            let mut values = Floats::of(cpu.isa, input).get(row * columns, room);
            let unpacked = bytemuck::cast_slice_mut(unpacked);
            if let Some(center) = &center {
                distances.iter_mut().zip(values).zip(center.host::<f32>()).for_each(|((to, a), b)| *to = a - b);
                values = distances;
            }
            unpacked.fill(0);
            for (group, scales) in groups.iter().zip(scales.chunks_mut(floats / groups.len())) {
                let place = [first_row + row, first_column + group.start];
                let to = &mut unpacked[lead + group.start..];
                if !dispatch!(cpu.isa, |s| encode_group(s, compression, &values[group.clone()], place, to, scales)) {
                    not_finite.fetch_min(first_row + row, Ordering::Relaxed);
                }
            }
            pack(compression.code, unpacked, codes);
        },
    )?;
    let row = not_finite.into_inner();
    ensure!(row == usize::MAX, Data, operation, "row {row} holds NaN or infinity, which compressed codes cannot");
    Ok(output)
}

fn pack(code: CodeType, unpacked: &[u8], to: &mut [u8]) {
    if code != CodeType::Int4 {
        return to.copy_from_slice(unpacked);
    }
    for (block, to) in unpacked.chunks_exact(BLOCK).zip(to.chunks_exact_mut(BLOCK / 2)) {
        to.iter_mut().enumerate().for_each(|(index, byte)| *byte = block[index] | block[index + BLOCK / 2] << 4);
    }
}

/// To the nearest integer, for magnitudes below 2²².
#[inline(always)]
fn rounded<S: Lanes>(value: F<S>) -> F<S> {
    const SHIFT: f32 = 12_582_912.0;
    value + SHIFT - SHIFT
}

/// Writes one byte per code, and the scale and any offset. It fails if a value is not finite.
#[inline(always)]
fn encode_group<S: Lanes>(
    s: S,
    Compression { code, asymmetric, seed, .. }: Compression,
    values: &[f32],
    [row, column]: [usize; 2],
    codes: &mut [u8],
    scales: &mut [f32],
) -> bool {
    let mut high = F::all(s, f32::MIN);
    let mut negated_low = F::all(s, f32::MIN);
    let mut poison = F::all(s, 0.0);
    for_lanes!(s, values.len(), |at| {
        let value = at.or(at.load(values), values[0]);
        (high, negated_low, poison) = (high.max(value), negated_low.max(-value), poison + value * 0.0)
    });
    let high = high.largest();
    let low = -negated_low.largest();
    let (least, most): (f32, f32) = match code {
        CodeType::E4M3 => (-448.0, 448.0),
        CodeType::Int8 => (-128.0, 127.0),
        CodeType::Int4 => (-8.0, 7.0),
    };
    let step = if asymmetric { high / (most - least) - low / (most - least) } else { high.max(-low) / most };
    let offset = if asymmetric { low - least * step } else { 0.0 };
    scales.copy_from_slice(&[step, offset][..scales.len()]);
    let divisor = if step > 0.0 { step } else { 1.0 };
    let codec = Codec::of(DType::E4M3);
    for_lanes!(s, values.len(), |at| {
        let mut exact = (at.load(values) - offset) / divisor;
        if let Some(seed) = seed {
            let noise = uniform(Key(seed), U::ramp(s) + (column + at.start) as u32, row) - 0.5;
            let binade = (exact.bits() & f32::INFINITY.to_bits()).floats().max(1.0 / 64.0);
            let spacing = if code == CodeType::E4M3 { binade * 0.125 } else { F::all(s, 1.0) };
            exact = rounded(exact / spacing + noise) * spacing;
        }
        let byte = match code {
            CodeType::E4M3 => codec.encode(exact, F::all(s, 1.0)),
            _ => (rounded(exact.max(least).min(most)) + (8_388_608.0 - least)).bits() & 0xff,
        };
        at.write(codes, byte.1, Lanes::narrow_u8)
    });
    poison.sum() == 0.0
}
