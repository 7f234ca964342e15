//! Tensor-core loads and products.
//!
//! A register of a fragment holds a piece of an 8-row tile: lane `l` has the `l % 4`th four bytes of row `l / 4`.

use anyhow::{Result, ensure};

use super::memory::{Address, Space, read, write};
use super::{Effect, Parts};
use crate::block::Block;
use crate::compile::Register;
use crate::minifloat::{BF16, E4M3, E5M2, F16, Format};
use crate::tensor_core::{Line, M, MOST_K, Number, TensorCore};
use crate::warp::Warp;

pub fn compile(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    parts.require(&["sync"])?;
    parts.require(&["aligned"])?;
    parts.needs(80)?;
    match parts.name {
        "mma" => product(parts),
        "ldmatrix" => load(parts),
        _ => store(parts),
    }
}

/// An instruction that all 32 lanes must reach together.
pub fn whole_warp(
    parts: &mut Parts<'_, '_>,
    action: impl Fn(&mut Warp, &mut Block<'_>) -> Result<()> + Send + Sync + 'static,
) -> Effect {
    let checked = move |warp: &mut Warp, block: &mut Block<'_>, lanes: u32| {
        ensure!(lanes == u32::MAX, "divergent: only lanes {lanes:#x} take part");
        action(warp, block)
    };
    Effect::Together(parts.names.constant(u64::MAX), Box::new(checked))
}

fn store(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    parts.needs(90)?;
    parts.require(&["m8n8"])?;
    parts.require(&["b16"])?;
    let tiles = parts.require(&["x1", "x2", "x4"])?[1..].parse::<usize>()?;
    let space = Space::take(parts);
    let [address, values] = parts.operands()?;
    let address = Address::new(parts, space, address)?;
    let values = parts.names.list(values)?;
    ensure!(values.len() == tiles, "expected {tiles} registers");
    Ok(whole_warp(parts, move |warp, block| {
        let access = address.resolve(warp, u32::MAX >> (32 - 8 * tiles), 16)?;
        ensure!(access.space == Space::Shared, "the rows are not in shared memory");
        access.count(block, 16);
        access.lanes().iter().try_for_each(|&(lane, address)| {
            let words = &warp.registers[values[lane / 8]][lane % 8 * 4..];
            let row: [u8; 16] = std::array::from_fn(|byte| words[byte / 4].to_le_bytes()[byte % 4]);
            write(warp, block, Space::Shared, (lane, address), &row)
        })
    }))
}

fn load(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    parts.require(&["m8n8"])?;
    parts.require(&["b16"])?;
    let tiles = parts.require(&["x1", "x2", "x4"])?[1..].parse::<usize>()?;
    let transposed = parts.flag("trans");
    let space = Space::take(parts);
    let [results, address] = parts.operands()?;
    let results = parts.names.list(results)?;
    let address = Address::new(parts, space, address)?;
    ensure!(results.len() == tiles, "expected {tiles} registers");
    Ok(whole_warp(parts, move |warp, block| {
        let access = address.resolve(warp, u32::MAX >> (32 - 8 * tiles), 16)?;
        let mut rows = [[0; 16]; 32];
        ensure!(access.space == Space::Shared, "the rows are not in shared memory");
        access.count(block, 16);
        access
            .lanes()
            .iter()
            .try_for_each(|&(lane, address)| read(warp, block, Space::Shared, (lane, address), &mut rows[lane]))?;
        for (tile, &result) in rows.chunks(8).zip(&results) {
            let element = |row: usize, column: usize| {
                let (row, column) = if transposed { (column, row) } else { (row, column) };
                u64::from(u16::from_le_bytes([tile[row][2 * column], tile[row][2 * column + 1]]))
            };
            warp.registers[result] = std::array::from_fn(|lane| {
                element(lane / 4, 2 * (lane % 4)) | element(lane / 4, 2 * (lane % 4) + 1) << 16
            });
        }
        Ok(())
    }))
}

/// Eight lines, from the registers that hold the two halves of their k.
fn lines_of(warp: &Warp, halves: [Register; 2], format: Format) -> [Line; 8] {
    let mut lines = [[Number::ZERO; MOST_K]; 8];
    let per_register = 32 / format.bits() as usize;
    for (half, register) in halves.into_iter().enumerate() {
        for (lane, bits) in warp.registers[register].into_iter().enumerate() {
            for index in 0..per_register {
                lines[lane / 4][(4 * half + lane % 4) * per_register + index] =
                    Number::operand(format, bits as u32 >> (index as u32 * format.bits()));
            }
        }
    }
    lines
}

/// The left operand, from its four registers.
pub fn rows_of(warp: &Warp, a: &[Register], format: Format) -> [Line; M] {
    let halves = [lines_of(warp, [a[0], a[2]], format), lines_of(warp, [a[1], a[3]], format)];
    std::array::from_fn(|row| halves[row / 8][row % 8])
}

/// Where a lane's `index`th accumulator lies among sums that are held column by column.
fn place_of_sum(index: usize, lane: usize) -> usize {
    let row = index / 2 % 2 * 8 + lane / 4;
    let column = index / 4 * 8 + lane % 4 * 2 + index % 2;
    column * M + row
}

pub fn read_sums(warp: &Warp, accumulators: &[Register]) -> Vec<[f32; M]> {
    let mut sums = vec![[0.0; M]; 2 * accumulators.len()];
    for (index, &register) in accumulators.iter().enumerate() {
        for (lane, &bits) in warp.registers[register].iter().enumerate() {
            sums.as_flattened_mut()[place_of_sum(index, lane)] = f32::from_bits(bits as u32);
        }
    }
    sums
}

pub fn write_sums(warp: &mut Warp, accumulators: &[Register], sums: &[[f32; M]]) {
    for (index, &register) in accumulators.iter().enumerate() {
        warp.registers[register] =
            std::array::from_fn(|lane| sums.as_flattened()[place_of_sum(index, lane)].to_bits().into());
    }
}

fn product(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    let is_fp8 = parts.require(&["m16n8k16", "m16n8k32"])? == "m16n8k32";
    let known = if is_fp8 { [("e4m3", E4M3), ("e5m2", E5M2)] } else { [("f16", F16), ("bf16", BF16)] };
    let format = |name: &str| known.iter().find(|each| each.0 == name).map(|each| each.1);
    let formats =
        if let ["row", "col", "f32", a, b, "f32"] = parts.modifiers[..] { format(a).zip(format(b)) } else { None };
    let Some((of_a, of_b)) = formats.filter(|(a, b)| is_fp8 || a == b) else { anyhow::bail!("unknown instruction") };
    parts.modifiers.clear();
    parts.needs(if is_fp8 { 89 } else { 80 })?;
    let [d, a, b, c] = parts.operands::<4>()?.each_ref().map(|operand| parts.names.list(operand));
    let d = d?;
    let a = a?;
    let b = b?;
    let c = c?;
    let depth = if is_fp8 { 32 } else { 16 };
    ensure!([d.len(), a.len(), b.len(), c.len()] == [4, 4, 2, 4], "expected 4, 4, 2 and 4 registers");
    Ok(whole_warp(parts, move |warp, block| {
        let rows = rows_of(warp, &a, of_a);
        let columns = lines_of(warp, [b[0], b[1]], of_b);
        let mut sums = read_sums(warp, &c);
        TensorCore::of_mma(block.card.capability, of_a).multiply(&rows, &columns, depth, &mut sums);
        write_sums(warp, &d, &sums);
        Ok(())
    }))
}
