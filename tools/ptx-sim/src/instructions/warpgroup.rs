//! wgmma and `setmaxnreg`. Each warp does its own 16 of a product's 64 rows.

use anyhow::{Context, Result, bail, ensure};

use super::matrix::{read_sums, rows_of, whole_warp, write_sums};
use super::{Effect, Parts};
use crate::block::Block;
use crate::card::Fault;
use crate::minifloat::{BF16, E4M3, E5M2, F16, Format};
use crate::syntax::Operand;
use crate::tensor_core::{Line, M, MOST_K, Number, TensorCore};
use crate::tensor_map::swizzled;
use crate::warp::Warp;

pub fn compile(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    parts.require(&["sync"])?;
    parts.require(&["aligned"])?;
    ensure!(parts.names.is_exact && parts.names.target == 90, "it needs sm_90a");
    if parts.name == "setmaxnreg" {
        return set_registers(parts);
    }
    Ok(match parts.require(&["fence", "commit_group", "wait_group", "mma_async"])? {
        "fence" => whole_warp(parts, |warp, _| {
            warp.products.fence();
            Ok(())
        }),
        "commit_group" => whole_warp(parts, |warp, _| {
            warp.products.commit();
            Ok(())
        }),
        "wait_group" => {
            let left_open = Parts::number(&parts.operands::<1>()?[0])? as usize;
            whole_warp(parts, move |warp, block| {
                let actor = warp.now(0).actor;
                warp.products.wait(left_open).into_iter().for_each(|chunk| block.shared.end_read(actor, chunk));
                // All lanes meet here.
                warp.lanes_out_of_step = 0;
                Ok(())
            })
        }
        _ => product(parts)?,
    })
}

fn set_registers(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    let rises = parts.require(&["inc", "dec"])? == "inc";
    let wanted = Parts::number(&parts.operands::<1>()?[0])? as u32;
    parts.require(&["u32"])?;
    ensure!((24..=256).contains(&wanted) && wanted.is_multiple_of(8), "a warp cannot have {wanted} registers");
    Ok(Effect::Attempt(Box::new(move |warp, block, lanes| {
        let held = warp.allowed_registers;
        ensure!(lanes == u32::MAX, "divergent: only lanes {lanes:#x} take part");
        ensure!(wanted == held || rises == (wanted > held), "the warp has {held} registers");
        let Some(spare) = (block.spare_registers + held).checked_sub(wanted) else { return Ok(false) };
        (block.spare_registers, warp.allowed_registers) = (spare, wanted);
        Ok(true)
    })))
}

/// An operand in shared memory.
#[derive(Clone, Copy)]
struct Stored {
    format: Format,
    /// Whether neighbours in memory are of different lines, not of different depths.
    is_transposed: bool,
}

impl Stored {
    fn read(
        self,
        warp: &mut Warp,
        block: &mut Block<'_>,
        descriptor: usize,
        first: u64,
        count: usize,
    ) -> Result<Vec<Line>> {
        let bits = warp.registers[descriptor][0];
        ensure!(warp.registers[descriptor] == [bits; 32], "the lanes have different descriptors");
        let [start, leading, stride] = [0, 16, 32].map(|shift| (bits >> shift & 0x3fff) << 4);
        let Some(span) = [None, Some(128), Some(64), Some(32)][(bits >> 62) as usize].filter(|_| bits >> 49 & 7 == 0)
        else {
            bail!("only swizzled matrices without a base offset are simulated")
        };
        let size = self.format.bits() as usize / 8;
        let mut lines = vec![[Number::ZERO; MOST_K]; count];
        let per_chunk = 16 / size;
        for index in 0..2 * count {
            let (line, depth) =
                if self.is_transposed { (index / 16 * 8, index % 16) } else { (index / 2, index % 2 * per_chunk) };
            let at = first + line as u64;
            let deep = depth as u64;
            let offset = match self.is_transposed {
                true => 2 * at / span * leading + 2 * at % span + deep / 8 * stride + deep % 8 * span,
                false => at / 8 * stride + at % 8 * span + deep * size as u64,
            };
            let address = swizzled(start + offset, span);
            let bytes = block.shared.start_read(warp.now(0), address)?;
            warp.products.reads.open.push(address);
            for (element, bytes) in bytes.chunks(size).enumerate() {
                let value =
                    Number::operand(self.format, u32::from(bytes[0]) | u32::from(bytes[size - 1]) << (8 * size - 8));
                let (line, depth) = if self.is_transposed { (line + element, depth) } else { (line, depth + element) };
                lines[line][depth] = value;
            }
        }
        Ok(lines)
    }
}

fn product(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    let format =
        |name| [("f16", F16), ("bf16", BF16), ("e4m3", E4M3), ("e5m2", E5M2)].into_iter().find(|each| each.0 == name);
    let [shape, "f32", a, b] = std::mem::take(&mut parts.modifiers)[..] else { bail!("unknown instruction") };
    let ((_, of_a), (_, of_b)) = format(a).zip(format(b)).context("unknown instruction")?;
    let is_fp8 = of_a.bits() == 8;
    let depth = 256 / of_a.bits() as usize;
    let columns =
        shape.strip_prefix("m64n").and_then(|rest| rest.strip_suffix(&format!("k{depth}"))?.parse::<usize>().ok());
    let columns = columns.filter(|columns| (8..=256).contains(columns) && columns.is_multiple_of(8));
    let columns = columns.filter(|_| of_a == of_b || (is_fp8 && of_b.bits() == 8)).context("unknown instruction")?;
    let [d, a, b, adds, numbers @ ..] = parts.operands else { bail!("expected more operands") };
    let in_registers = matches!(a, Operand::List(_));
    let transposes = match numbers.iter().map(Parts::number).collect::<Result<Vec<_>>>()?[..] {
        [1, 1] if is_fp8 => [0, 0],
        [1, 1, b] if !is_fp8 && in_registers => [0, b],
        [1, 1, a, b] if !is_fp8 && !in_registers => [a, b],
        _ => bail!("unknown instruction: its signs or transposes are not understood"),
    };
    let [left, right] = [(of_a, transposes[0]), (of_b, transposes[1])]
        .map(|(format, flag)| Stored { format, is_transposed: flag != 0 });
    let d = parts.names.list(d)?;
    let a = parts.names.list(a)?;
    let [b, adds] = parts.registers(&[b.clone(), adds.clone()])?;
    ensure!(
        2 * d.len() == columns && a.len() == if in_registers { 4 } else { 1 },
        "it has the wrong number of registers"
    );
    // It checks these registers itself.
    parts.names.used.clear();
    Ok(whole_warp(parts, move |warp, block| {
        warp.products.start(d.iter().chain(a.iter().filter(|_| in_registers)).copied())?;
        let rows = match in_registers {
            true => rows_of(warp, &a, of_a),
            false => {
                let lines = left.read(warp, block, a[0], (warp.index % 4 * M) as u64, M)?;
                std::array::from_fn(|row| lines[row])
            }
        };
        let lines = right.read(warp, block, b, 0, columns)?;
        let mut sums = match warp.registers[adds][0] & 1 {
            1 => read_sums(warp, &d),
            _ => vec![[f32::from(block.has_fault(Fault::Wgmma)); M]; columns],
        };
        TensorCore::of_wgmma(of_a).multiply(&rows, &lines, depth, &mut sums);
        write_sums(warp, &d, &sums);
        Ok(())
    }))
}
