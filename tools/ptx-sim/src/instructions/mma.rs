//! `mma.sync`, `ldmatrix` and `stmatrix`, and the layout of fragments, which wgmma shares.
//!
//! One register of a fragment holds a matrix of 8 rows of 16 bytes: lane `l` has word `l % 4` of row `l / 4`.

use anyhow::{Result, bail, ensure};

use super::address::{Address, StateSpace, WarpAccess, WarpData};
use super::decoder::Decoder;
use super::effect::Effect;
use crate::minifloat::Format;
use crate::registers::{ALL_LANES, Register, WARP_SIZE};
use crate::syntax;
use crate::tensor_core::{AccumulatorColumn, KVector, M, MAX_K, Operand, TensorCore};
use crate::warp::Warp;

pub const MATRIX_ROWS: usize = 8;
const ROW_BYTES: usize = 16;
pub const LANES_PER_ROW: usize = 4;
/// The columns of D that one `mma.sync` computes, and that four accumulator registers hold.
pub const N: usize = 8;

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    decoder.require("sync")?;
    decoder.require("aligned")?;
    decoder.require_target(80)?;
    match decoder.mnemonic {
        "mma" => compile_mma(decoder),
        "ldmatrix" => compile_ldmatrix(decoder),
        _ => compile_stmatrix(decoder),
    }
}

/// The operands of `ldmatrix` or `stmatrix`. Lane `8 * i + r` gives the address of row `r` of matrix `i`.
struct MatrixTransfer {
    address: Address,
    /// One for each matrix.
    registers: Vec<Register>,
}

impl MatrixTransfer {
    fn new(decoder: &mut Decoder<'_, '_>, address: &syntax::Operand, registers: &syntax::Operand) -> Result<Self> {
        decoder.require("m8n8")?;
        decoder.require("b16")?;
        let matrix_count: usize = decoder.require_one_of(&["x1", "x2", "x4"])?.trim_start_matches('x').parse()?;
        let space = StateSpace::take(decoder);
        let address = Address::new(decoder, space, address)?;
        let registers = decoder.symbols.register_list(registers)?;
        ensure!(registers.len() == matrix_count, "expected {matrix_count} registers");
        Ok(Self { address, registers })
    }

    fn resolve_rows(&self, warp: &Warp) -> Result<WarpAccess> {
        let address_lanes = ALL_LANES >> (WARP_SIZE - MATRIX_ROWS * self.registers.len());
        let access = self.address.resolve(warp, address_lanes, ROW_BYTES)?;
        ensure!(access.space == StateSpace::Shared, "the rows are not in shared memory");
        Ok(access)
    }
}

fn compile_stmatrix(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    decoder.require_target(90)?;
    let is_transposed = decoder.take("trans");
    let [address, registers] = decoder.operands()?;
    let transfer = MatrixTransfer::new(decoder, address, registers)?;
    Ok(decoder.whole_warp(move |warp, block| {
        let mut rows: WarpData = [[0; WARP_SIZE]; 2];
        for (matrix, &register) in transfer.registers.iter().enumerate() {
            for (lane, pair) in warp.registers[register].iter().enumerate() {
                for half in 0..2 {
                    let mut row = lane / LANES_PER_ROW;
                    let mut column = 2 * (lane % LANES_PER_ROW) + half;
                    if is_transposed {
                        std::mem::swap(&mut row, &mut column);
                    }
                    rows[column / 4][MATRIX_ROWS * matrix + row] |=
                        (pair >> (16 * half) & 0xffff) << (16 * (column % 4));
                }
            }
        }
        transfer.resolve_rows(warp)?.write(warp, block, &rows)
    }))
}

fn compile_ldmatrix(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let is_transposed = decoder.take("trans");
    let [registers, address] = decoder.operands()?;
    let transfer = MatrixTransfer::new(decoder, address, registers)?;
    Ok(decoder.whole_warp(move |warp, block| {
        let mut rows: WarpData = [[0; WARP_SIZE]; 2];
        transfer.resolve_rows(warp)?.read(warp, block, &mut rows)?;
        for (matrix, &register) in transfer.registers.iter().enumerate() {
            // A matrix has 8 by 8 elements of 16 bits, and each lane gets two neighbours in a row.
            let element = |row: usize, column: usize| {
                rows[column / 4][MATRIX_ROWS * matrix + row] >> (16 * (column % 4)) & 0xffff
            };
            for (lane, value) in warp.registers[register].iter_mut().enumerate() {
                let row = lane / LANES_PER_ROW;
                let column = 2 * (lane % LANES_PER_ROW);
                *value = if is_transposed {
                    element(column, row) | element(column + 1, row) << 16
                } else {
                    element(row, column) | element(row, column + 1) << 16
                };
            }
        }
        Ok(())
    }))
}

/// Fills eight rows of A or columns of B from the registers that hold the first and the second half of their k.
fn read_fragment(warp: &Warp, k_halves: [Register; 2], format: Format, vectors: &mut [KVector]) {
    for (half, register) in k_halves.into_iter().enumerate() {
        for (vector, words) in vectors.iter_mut().zip(warp.registers[register].as_chunks::<LANES_PER_ROW>().0) {
            for (index, &word) in words.iter().enumerate() {
                let word_index = LANES_PER_ROW * half + index;
                if format.bits == 8 {
                    let codes = [word as u8, (word >> 8) as u8, (word >> 16) as u8, (word >> 24) as u8];
                    for (element, code) in codes.into_iter().enumerate() {
                        vector[4 * word_index + element] = code.into();
                    }
                } else {
                    vector[2 * word_index] = word as u16;
                    vector[2 * word_index + 1] = (word >> 16) as u16;
                }
            }
        }
    }
}

/// The rows of A, from its four registers.
pub fn read_a_fragment(warp: &Warp, registers: &[Register], format: Format, rows: &mut [KVector; M]) {
    read_fragment(warp, [registers[0], registers[2]], format, &mut rows[..MATRIX_ROWS]);
    read_fragment(warp, [registers[1], registers[3]], format, &mut rows[MATRIX_ROWS..]);
}

/// The column and the row, in a tile of 16 by 8, of a lane's value in one of the tile's four accumulator registers.
#[inline(always)]
fn accumulator_position(register_index: usize, lane: usize) -> (usize, usize) {
    let column = lane % LANES_PER_ROW * 2 + register_index % 2;
    let row = register_index / 2 * MATRIX_ROWS + lane / LANES_PER_ROW;
    (column, row)
}

/// Fills the columns of C from its registers, of which there are four for every eight columns.
pub fn read_accumulators(warp: &Warp, registers: &[Register], columns: &mut [AccumulatorColumn]) {
    for (tile, tile_registers) in columns.as_chunks_mut::<N>().0.iter_mut().zip(registers.as_chunks::<4>().0) {
        for (index, &register) in tile_registers.iter().enumerate() {
            for (lane, &value) in warp.registers[register].iter().enumerate() {
                let (column, row) = accumulator_position(index, lane);
                tile[column][row] = f32::from_bits(value as u32);
            }
        }
    }
}

/// The reverse of [`read_accumulators`], for D.
pub fn write_accumulators(warp: &mut Warp, registers: &[Register], columns: &[AccumulatorColumn]) {
    for (tile, tile_registers) in columns.as_chunks::<N>().0.iter().zip(registers.as_chunks::<4>().0) {
        for (index, &register) in tile_registers.iter().enumerate() {
            for (lane, value) in warp.registers[register].iter_mut().enumerate() {
                let (column, row) = accumulator_position(index, lane);
                *value = tile[column][row].to_bits().into();
            }
        }
    }
}

/// What a sampled launch has in place of a product. It is not zero, since an amax of zero would start no history.
pub fn fill_accumulators(warp: &mut Warp, registers: &[Register]) {
    for &register in registers {
        warp.registers[register] = [1f32.to_bits().into(); WARP_SIZE];
    }
}

/// The formats of A and B, if tensor cores take that pair: any two FP8 types, or one 16-bit type twice.
pub fn parse_operand_formats(a: &str, b: &str) -> Result<(Format, Format)> {
    match (Format::parse(a), Format::parse(b)) {
        (Some(a), Some(b)) if (a.bits == 8 && b.bits == 8) || (a.bits == 16 && a == b) => Ok((a, b)),
        _ => bail!("unknown instruction"),
    }
}

/// The k of one instruction, which always spans 32 bytes.
pub fn k_for(format: Format) -> usize {
    32 / format.bytes()
}

fn compile_mma(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let shape = decoder.require_one_of(&["m16n8k16", "m16n8k32"])?;
    let ["row", "col", "f32", a_type, b_type, "f32"] = std::mem::take(&mut decoder.modifiers)[..] else {
        bail!("unknown instruction")
    };
    let (a_format, b_format) = parse_operand_formats(a_type, b_type)?;
    let k = k_for(a_format);
    ensure!(shape == format!("m16n8k{k}"), "unknown instruction");
    decoder.require_target(if a_format.bits == 8 { 89 } else { 80 })?;

    let [d, a, b, c] = decoder.operands()?;
    let d = decoder.symbols.register_list(d)?;
    let a = decoder.symbols.register_list(a)?;
    let b = decoder.symbols.register_list(b)?;
    let c = decoder.symbols.register_list(c)?;
    ensure!([d.len(), a.len(), b.len(), c.len()] == [4, 4, 2, 4], "expected 4, 4, 2 and 4 registers");

    Ok(decoder.whole_warp(move |warp, block| {
        if block.grid.is_sampled() {
            fill_accumulators(warp, &d);
            return Ok(());
        }
        let mut a_rows = [[0; MAX_K]; M];
        let mut b_columns = [[0; MAX_K]; N];
        let mut accumulators = [[0.0; M]; N];
        read_a_fragment(warp, &a, a_format, &mut a_rows);
        read_fragment(warp, [b[0], b[1]], b_format, &mut b_columns);
        read_accumulators(warp, &c, &mut accumulators);
        TensorCore::for_mma(block.grid.spec.capability, a_format).multiply_accumulate(
            Operand { format: a_format, vectors: &a_rows },
            Operand { format: b_format, vectors: &b_columns },
            k,
            &mut accumulators,
        );
        write_accumulators(warp, &d, &accumulators);
        Ok(())
    }))
}
