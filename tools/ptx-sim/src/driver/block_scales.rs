//! The block scales of the stand-in for cuBLASLt, in the layouts that its manual gives, and the products with them.
//!
//! A "line" is a row of op(A) or a column of op(B).

use anyhow::{Result, bail};

use crate::block_scaled_core::{self, ScaleType, ScaledVector, Term};
use crate::global_memory::GlobalMemory;
use crate::minifloat::Format;

/// The length along k of Hopper's blocks.
pub const HOPPER_BLOCK: usize = 128;

/// A `cublasLtMatmulMatrixScale_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ScaleMode {
    #[default]
    Scalar,
    Vec16E4M3,
    Vec32E8M0,
    Vec128F32,
    Block128x128F32,
}

impl ScaleMode {
    pub fn parse(value: u64) -> Result<Self> {
        Ok(match value {
            0 => Self::Scalar,
            1 => Self::Vec16E4M3,
            2 => Self::Vec32E8M0,
            4 => Self::Vec128F32,
            5 => Self::Block128x128F32,
            _ => bail!("unknown scale mode"),
        })
    }
}

/// Where one operand's scales are.
#[derive(Clone, Copy)]
pub struct Scales {
    pub mode: ScaleMode,
    pub address: u64,
    pub lines: usize,
    pub k: usize,
}

impl Scales {
    /// The scales of each line, under one of Hopper's modes.
    pub fn read_floats(self, global: &mut GlobalMemory) -> Result<Vec<Vec<f64>>> {
        let blocks = self.k.div_ceil(HOPPER_BLOCK);
        let mut read = |line: usize, block: usize| {
            let index = match self.mode {
                ScaleMode::Block128x128F32 => line / HOPPER_BLOCK * blocks.next_multiple_of(4) + block,
                _ => block * self.lines + line,
            };
            let mut bytes = [0; 4];
            global.read(self.address + 4 * index as u64, &mut bytes)?;
            Ok(f64::from(f32::from_le_bytes(bytes)))
        };
        (0..self.lines).map(|line| (0..blocks).map(|block| read(line, block)).collect()).collect()
    }

    /// The same under one of Blackwell's modes, with the padding along k. The scales lie in tiles of 128 lines by 4
    /// blocks, which must be whole.
    fn read_swizzled(self, global: &mut GlobalMemory) -> Result<Vec<Vec<Term>>> {
        let scale_type = if self.mode == ScaleMode::Vec16E4M3 { ScaleType::E4M3 } else { ScaleType::E8M0 };
        let blocks = self.k.div_ceil(self.block_length()).next_multiple_of(4);
        let mut bytes = vec![0; self.lines.next_multiple_of(128) * blocks];
        global.read(self.address, &mut bytes)?;
        let scale = |line: usize, block: usize| {
            let tile = line / 128 * (blocks / 4) + block / 4;
            scale_type.decode(bytes[512 * tile + line % 32 * 16 + line % 128 / 32 * 4 + block % 4])
        };
        Ok((0..self.lines).map(|line| (0..blocks).map(|block| scale(line, block)).collect()).collect())
    }

    fn block_length(self) -> usize {
        if self.mode == ScaleMode::Vec16E4M3 { 16 } else { 32 }
    }
}

/// An operand of Blackwell's tensor cores, padded with zeros to whole instructions.
pub struct BlackwellOperand {
    format: Format,
    elements: Vec<Vec<Term>>,
    scales: Vec<Vec<Term>>,
    block_length: usize,
}

impl BlackwellOperand {
    pub fn new(global: &mut GlobalMemory, format: Format, lines: &[Vec<u32>], scales: Scales) -> Result<Self> {
        let padded_k = scales.k.next_multiple_of(block_scaled_core::k_for(format));
        let decode = |codes: &Vec<u32>| {
            (0..padded_k).map(|k| Term::decode(format, codes.get(k).copied().unwrap_or(0))).collect()
        };
        let elements = lines.iter().map(decode).collect();
        Ok(Self { format, elements, scales: scales.read_swizzled(global)?, block_length: scales.block_length() })
    }

    /// The parts of `line` that one instruction after another takes.
    fn steps(&self, line: usize) -> impl Iterator<Item = ScaledVector<'_>> {
        let k = block_scaled_core::k_for(self.format);
        let steps = self.elements[line].chunks(k).zip(self.scales[line].chunks(k / self.block_length));
        steps.map(|(elements, scales)| ScaledVector { format: self.format, elements, scales })
    }

    /// The columns of `self` · `b`.
    pub fn times(&self, b: &Self) -> Vec<Vec<f64>> {
        let dot = |row: usize, column: usize| {
            let steps = self.steps(row).zip(b.steps(column));
            f64::from(steps.fold(0.0, |sum, (a, b)| block_scaled_core::multiply_accumulate(a, b, sum)))
        };
        (0..b.elements.len()).map(|column| (0..self.elements.len()).map(|row| dot(row, column)).collect()).collect()
    }
}
