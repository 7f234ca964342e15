//! `mma.sync` with `.block_scale`, which sm_120a has. It takes MXFP8, MXFP4 and NVFP4.
//!
//! The fragments lie as those of `mma`, with two FP4 codes to a byte, the first in the low half.

use anyhow::{Result, bail, ensure};

use super::decoder::{Decoder, immediate};
use super::effect::Effect;
use super::mma::{LANES_PER_ROW, MATRIX_ROWS, N, fill_accumulators, read_accumulators, write_accumulators};
use crate::block_scaled_core::{ScaleType, ScaledVector, Term, multiply_accumulate};
use crate::minifloat::{E2M1, E4M3, E5M2, Format};
use crate::registers::Register;
use crate::syntax::Operand;
use crate::tensor_core::M;
use crate::warp::Warp;

/// What the instruction's modifiers say of A or of B.
#[derive(Clone, Copy)]
struct OperandType {
    format: Format,
    scale_type: ScaleType,
    /// How many scales a row of A or a column of B has. They are the low bytes of a register.
    scale_count: usize,
}

/// A row of A or a column of B.
struct Line {
    format: Format,
    elements: Vec<Term>,
    scales: Vec<Term>,
}

impl Line {
    fn as_vector(&self) -> ScaledVector<'_> {
        ScaledVector { format: self.format, elements: &self.elements, scales: &self.scales }
    }
}

impl OperandType {
    /// Reads the line that the `quad`th four lanes hold, in a register for each half of k.
    fn read_line(self, warp: &Warp, k_halves: [Register; 2], quad: usize, scale_word: u64) -> Line {
        let Self { format, scale_type, scale_count } = self;
        let words = k_halves.iter().flat_map(|&half| &warp.registers[half][quad * LANES_PER_ROW..][..LANES_PER_ROW]);
        let bytes: Vec<_> = words.flat_map(|&word| (word as u32).to_le_bytes()).collect();
        let elements = format.unpack(&bytes).into_iter().map(|code| Term::decode(format, code)).collect();
        let scales = scale_word.to_le_bytes()[..scale_count].iter().map(|&byte| scale_type.decode(byte)).collect();
        Line { format, elements, scales }
    }
}

fn parse_types(modifiers: &[&str]) -> Result<[OperandType; 2]> {
    let [shape, "row", "col", kind, scale_vector, "f32", a, b, "f32", scale_type] = *modifiers else {
        bail!("unknown instruction")
    };
    let fp8 = |name| match name {
        "e4m3" => Ok(E4M3),
        "e5m2" => Ok(E5M2),
        _ => bail!("unknown instruction"),
    };
    let formats = match (shape, kind, a, b) {
        ("m16n8k32", "kind::mxf8f6f4", ..) => [fp8(a)?, fp8(b)?],
        ("m16n8k64", "kind::mxf4nvf4", "e2m1", "e2m1") => [E2M1; 2],
        _ => bail!("unknown instruction"),
    };
    let (scale_type, scale_count) = match (shape, scale_vector, scale_type) {
        ("m16n8k32", "scale_vec::1X", "ue8m0") => (ScaleType::E8M0, 1),
        ("m16n8k64", "scale_vec::2X", "ue8m0") => (ScaleType::E8M0, 2),
        ("m16n8k64", "scale_vec::4X", "ue4m3") => (ScaleType::E4M3, 4),
        _ => bail!("unknown instruction"),
    };
    Ok(formats.map(|format| OperandType { format, scale_type, scale_count }))
}

/// Other selectors take the scales from other bytes and lanes. Triton uses none, so nothing would calibrate them.
fn check_selector(selector: &Operand) -> Result<()> {
    let Operand::List(parts) = selector else { bail!("expected a selector of scales") };
    for part in parts {
        ensure!(immediate(part)? == 0, "unknown instruction: the selector of scales must be {{0, 0}}");
    }
    Ok(())
}

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    for modifier in ["sync", "aligned", "block_scale"] {
        decoder.require(modifier)?;
    }
    let module = decoder.symbols.module;
    ensure!(module.is_architecture_specific && module.target == 120, "it needs sm_120a");
    let [a_type, b_type] = parse_types(&std::mem::take(&mut decoder.modifiers))?;

    let [d, a, b, c, a_scales, a_selector, b_scales, b_selector] = decoder.operands()?;
    check_selector(a_selector)?;
    check_selector(b_selector)?;
    let d = decoder.symbols.register_list(d)?;
    let a = decoder.symbols.register_list(a)?;
    let b = decoder.symbols.register_list(b)?;
    let c = decoder.symbols.register_list(c)?;
    ensure!([d.len(), a.len(), b.len(), c.len()] == [4, 4, 2, 4], "expected 4, 4, 2 and 4 registers");
    let a_scales = decoder.symbols.register(a_scales)?;
    let b_scales = decoder.symbols.register(b_scales)?;

    Ok(decoder.whole_warp(move |warp, block| {
        if block.grid.is_sampled() {
            fill_accumulators(warp, &d);
            return Ok(());
        }
        // The first lane of a quad has the scales of its upper row, and the second those of its lower row.
        let a_rows: [Line; M] = std::array::from_fn(|row| {
            let half = row / MATRIX_ROWS;
            let quad = row % MATRIX_ROWS;
            let scale_word = warp.registers[a_scales][quad * LANES_PER_ROW + half];
            a_type.read_line(warp, [a[half], a[half + 2]], quad, scale_word)
        });
        let mut accumulators = [[0.0; M]; N];
        read_accumulators(warp, &c, &mut accumulators);
        for (column, sums) in accumulators.iter_mut().enumerate() {
            let scale_word = warp.registers[b_scales][column * LANES_PER_ROW];
            let b_column = b_type.read_line(warp, [b[0], b[1]], column, scale_word);
            for (sum, a_row) in sums.iter_mut().zip(&a_rows) {
                *sum = multiply_accumulate(a_row.as_vector(), b_column.as_vector(), *sum);
            }
        }
        write_accumulators(warp, &d, &accumulators);
        Ok(())
    }))
}
