//! Hopper's warpgroup instructions: wgmma and `setmaxnreg`.
//!
//! Each warp computes its own 16 of a wgmma's 64 rows, at once. The checks then treat the operands as in use until the
//! warp has waited.

use anyhow::{Context, Result, bail, ensure};

use super::decoder::{Decoder, immediate};
use super::effect::{Effect, check_all_lanes};
use super::mma::{
    fill_accumulators, k_for, parse_operand_formats, read_a_fragment, read_accumulators, write_accumulators,
};
use crate::block::Block;
use crate::minifloat::Format;
use crate::registers::{Register, WARP_SIZE};
use crate::shared_memory::{CHUNK_BYTES, address_in_block};
use crate::spec::Fault;
use crate::syntax;
use crate::tensor_core::{KVector, M, MAX_K, Operand, TensorCore};
use crate::tensor_map::swizzle_address;
use crate::warp::Warp;

const WARPS_PER_WARPGROUP: usize = 4;

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    decoder.require("sync")?;
    decoder.require("aligned")?;
    let module = decoder.symbols.module;
    ensure!(module.is_architecture_specific && module.target == 90, "it needs sm_90a");
    if decoder.mnemonic == "setmaxnreg" {
        return compile_setmaxnreg(decoder);
    }
    Ok(match decoder.require_one_of(&["fence", "commit_group", "wait_group", "mma_async"])? {
        "fence" => decoder.whole_warp(|warp, _| {
            warp.wgmma.fence();
            Ok(())
        }),
        "commit_group" => decoder.whole_warp(|warp, _| {
            warp.wgmma.commit();
            Ok(())
        }),
        "wait_group" => {
            let max_pending = decoder.sole_immediate()? as usize;
            decoder.whole_warp(move |warp, block| {
                let waiter = warp.epoch(0);
                for address in warp.wgmma.wait(max_pending) {
                    block.cluster.shared.complete_async_read(waiter, address);
                }
                // All lanes meet here.
                warp.unsynchronised_lanes = 0;
                Ok(())
            })
        }
        _ => {
            let wgmma = Wgmma::new(decoder)?;
            decoder.whole_warp(move |warp, block| wgmma.run(warp, block))
        }
    })
}

/// An increase blocks until other warps have released enough registers.
fn compile_setmaxnreg(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let is_increase = decoder.require_one_of(&["inc", "dec"])? == "inc";
    let new_limit = decoder.sole_immediate()? as u32;
    decoder.require("u32")?;
    ensure!((24..=256).contains(&new_limit) && new_limit.is_multiple_of(8), "a warp cannot have {new_limit} registers");
    let attempt = move |warp: &mut Warp, block: &mut Block<'_, '_>, lanes: u32| {
        check_all_lanes(lanes)?;
        let old_limit = warp.register_limit;
        ensure!(new_limit == old_limit || is_increase == (new_limit > old_limit), "the warp has {old_limit} registers");
        let Some(free_registers) =
            (block.cluster.blocks[warp.block_rank].free_registers + old_limit).checked_sub(new_limit)
        else {
            return Ok(false);
        };
        block.cluster.blocks[warp.block_rank].free_registers = free_registers;
        warp.register_limit = new_limit;
        Ok(true)
    };
    Ok(Effect::Blocking { attempt: Box::new(attempt), success_predicate: None })
}

/// The fields of a shared-memory matrix descriptor, all in bytes.
struct MatrixDescriptor {
    start_address: u64,
    /// In an MN-major matrix, from one swizzle's width of m or n to the next.
    leading_offset: u64,
    /// From one group of eight rows in memory to the next.
    stride_offset: u64,
    /// The swizzle's width, and so the length of a row in memory.
    swizzle_bytes: u64,
}

impl MatrixDescriptor {
    fn decode(bits: u64) -> Result<Self> {
        let base_offset = bits >> 49 & 7;
        let swizzle_bytes = match (bits >> 62, base_offset) {
            (1, 0) => 128,
            (2, 0) => 64,
            (3, 0) => 32,
            _ => bail!("only swizzled matrices without a base offset are simulated"),
        };
        let field = |first_bit: u32| (bits >> first_bit & 0x3fff) << 4;
        Ok(Self { start_address: field(0), leading_offset: field(16), stride_offset: field(32), swizzle_bytes })
    }

    /// The address of a byte of a row in memory. Rows run along k in a K-major matrix, and otherwise along m or n.
    #[inline(always)]
    fn address(&self, row: usize, byte: u64) -> u64 {
        let row = row as u64;
        let offset = row / 8 * self.stride_offset + row % 8 * self.swizzle_bytes + byte;
        swizzle_address(self.start_address + offset, self.swizzle_bytes)
    }
}

/// An operand in shared memory.
struct SharedOperand {
    descriptor: Register,
    /// Whether neighbours in memory differ in m or n, not in k. Only 16-bit operands can be.
    is_mn_major: bool,
}

impl SharedOperand {
    /// Fills `vectors` with the rows of A, or the columns of B, from `first_vector` on.
    fn read(
        &self,
        warp: &mut Warp,
        block: &mut Block<'_, '_>,
        format: Format,
        first_vector: usize,
        vectors: &mut [KVector],
    ) -> Result<()> {
        let bits = warp.registers[self.descriptor][0];
        ensure!(warp.registers[self.descriptor] == [bits; WARP_SIZE], "the lanes have different descriptors");
        let descriptor = MatrixDescriptor::decode(bits)?;

        if self.is_mn_major {
            // A chunk holds one k of eight vectors.
            for (index, eight_vectors) in vectors.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                let mn_byte = 2 * (first_vector + 8 * index) as u64;
                let byte =
                    mn_byte / descriptor.swizzle_bytes * descriptor.leading_offset + mn_byte % descriptor.swizzle_bytes;
                for k in 0..k_for(format) {
                    let chunk = start_read(warp, block, descriptor.address(k, byte))?;
                    for (vector, code) in eight_vectors.iter_mut().zip(chunk.as_chunks().0) {
                        vector[k] = u16::from_le_bytes(*code);
                    }
                }
            }
            return Ok(());
        }

        // A chunk holds half the k of one vector.
        for (index, vector) in vectors.iter_mut().enumerate() {
            for half in 0..2 {
                let chunk =
                    start_read(warp, block, descriptor.address(first_vector + index, (CHUNK_BYTES * half) as u64))?;
                if format.bits == 8 {
                    for (code, byte) in vector[16 * half..].iter_mut().zip(&chunk) {
                        *code = (*byte).into();
                    }
                } else {
                    for (code, bytes) in vector[8 * half..].iter_mut().zip(chunk.as_chunks().0) {
                        *code = u16::from_le_bytes(*bytes);
                    }
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn start_read(warp: &mut Warp, block: &mut Block<'_, '_>, address: u64) -> Result<[u8; CHUNK_BYTES]> {
    // A descriptor has no room for the block's rank.
    let address = address_in_block(warp.block_rank, address);
    let chunk = block.cluster.shared.start_async_read(warp.accessor(0), address)?;
    warp.wgmma.shared_reads.push(address);
    Ok(chunk)
}

enum OperandA {
    Registers(Vec<Register>),
    Shared(SharedOperand),
}

/// A `wgmma.mma_async`: D = A B, plus D if `scale_d` is true.
struct Wgmma {
    n: usize,
    a_format: Format,
    b_format: Format,
    d: Vec<Register>,
    a: OperandA,
    b: SharedOperand,
    scale_d: Register,
}

/// The n of a shape such as `m64n128k16`, if that is a valid one with this `k`.
fn parse_n(shape: &str, k: usize) -> Option<usize> {
    let n: usize = shape.strip_prefix("m64n")?.strip_suffix(&format!("k{k}"))?.parse().ok()?;
    let is_valid = (8..=256).contains(&n) && n.is_multiple_of(8);
    is_valid.then_some(n)
}

impl Wgmma {
    fn new(decoder: &mut Decoder<'_, '_>) -> Result<Self> {
        let [shape, "f32", a_type, b_type] = std::mem::take(&mut decoder.modifiers)[..] else {
            bail!("unknown instruction")
        };
        let (a_format, b_format) = parse_operand_formats(a_type, b_type)?;
        let n = parse_n(shape, k_for(a_format)).context("unknown instruction")?;

        // The immediates are the signs of A and B, and then a transpose for each 16-bit operand in shared memory.
        let [d, a, b, scale_d, immediates @ ..] = decoder.operands else { bail!("expected more operands") };
        let is_fp8 = a_format.bits == 8;
        let is_a_in_registers = matches!(a, syntax::Operand::List(_));
        let (transpose_a, transpose_b) = match immediates.iter().map(immediate).collect::<Result<Vec<_>>>()?[..] {
            [1, 1] if is_fp8 => (0, 0),
            [1, 1, transpose_b] if !is_fp8 && is_a_in_registers => (0, transpose_b),
            [1, 1, transpose_a, transpose_b] if !is_fp8 && !is_a_in_registers => (transpose_a, transpose_b),
            _ => bail!("unknown instruction: its signs or transposes are not understood"),
        };

        let d = decoder.symbols.register_list(d)?;
        let a = decoder.symbols.register_list(a)?;
        let a_register_count = if is_a_in_registers { 4 } else { 1 };
        ensure!(2 * d.len() == n && a.len() == a_register_count, "it has the wrong number of registers");
        let a = if is_a_in_registers {
            OperandA::Registers(a)
        } else {
            OperandA::Shared(SharedOperand { descriptor: a[0], is_mn_major: transpose_a != 0 })
        };
        let b = SharedOperand { descriptor: decoder.symbols.register(b)?, is_mn_major: transpose_b != 0 };
        let scale_d = decoder.symbols.register(scale_d)?;
        // A wgmma may use the registers of a pending one, so `run` checks them by rules of its own.
        decoder.symbols.used_registers.clear();
        Ok(Self { n, a_format, b_format, d, a, b, scale_d })
    }

    fn run(&self, warp: &mut Warp, block: &mut Block<'_, '_>) -> Result<()> {
        if block.grid.is_sampled() {
            fill_accumulators(warp, &self.d);
            return Ok(());
        }
        warp.wgmma.start_wgmma(&self.d)?;
        let mut a_rows = [[0; MAX_K]; M];
        match &self.a {
            OperandA::Registers(registers) => {
                warp.wgmma.start_wgmma(registers)?;
                read_a_fragment(warp, registers, self.a_format, &mut a_rows);
            }
            OperandA::Shared(a) => {
                let first_row = warp.index_in_block % WARPS_PER_WARPGROUP * M;
                a.read(warp, block, self.a_format, first_row, &mut a_rows)?;
            }
        }
        let mut b_columns = vec![[0; MAX_K]; self.n];
        self.b.read(warp, block, self.b_format, 0, &mut b_columns)?;

        let mut accumulators = vec![[0.0; M]; self.n];
        if warp.registers[self.scale_d][0] & 1 == 1 {
            read_accumulators(warp, &self.d, &mut accumulators);
        } else if block.has_fault(Fault::Wgmma) {
            accumulators.fill([1.0; M]);
        }
        TensorCore::for_wgmma(self.a_format).multiply_accumulate(
            Operand { format: self.a_format, vectors: &a_rows },
            Operand { format: self.b_format, vectors: &b_columns },
            k_for(self.a_format),
            &mut accumulators,
        );
        write_accumulators(warp, &self.d, &accumulators);
        Ok(())
    }
}
