//! A stand-in for the part of cuBLASLt that a matrix product needs. It keeps the documented rules.
//!
//! It sums float32 in f64, and other types as the card's tensor cores do.
//!
//! It starts only if `PTX_SIM_CUBLASLT` is `right`; or `wrong`, which makes it ignore the bias and the scales; or `picky`,
//! which makes it refuse a product of an odd number of columns that its heuristic accepted.

use std::collections::HashMap;

use anyhow::{bail, ensure};

use super::*;
use crate::global::Global;
use crate::minifloat::{BF16, E4M3, E5M2, F16, F32, Format, Rounding};
use crate::tensor_core::{Line, M, MOST_K, Number, TensorCore};

const SUCCESS: Status = 0;
const LIBRARY_NOT_INITIALIZED: Status = 1;
const BAD_VALUE: Status = 7;
const NOT_SUPPORTED: Status = 15;
const TRANSPOSE_A: u32 = 3;
const TRANSPOSE_B: u32 = 4;
const EPILOGUE: u32 = 7;
const EPILOGUE_BIAS: u64 = 4;
const BIAS: u32 = 8;
const SCALE_A: u32 = 17;
const SCALE_B: u32 = 18;
const FAST_ACCUMULATION: u32 = 25;
const WORKSPACE_BYTES: u32 = 1;
const REDUCTION_SCHEMES: u32 = 3;
/// What the heuristic hands out, and the product wants back.
const ALGORITHM: [u64; 8] = [0x5eed; 8];
/// How many FP8 products it sums before they join a total in f32. NVIDIA does not say; this is CUTLASS's default.
const PROMOTION_INTERVAL: usize = 128;

type Attributes = HashMap<u32, u64>;

/// Column-major.
#[derive(Clone, Copy)]
struct Layout {
    format: Format,
    rows: u64,
    columns: u64,
    stride: u64,
}

impl Layout {
    fn size(&self) -> u64 {
        (self.format.bits() / 8).into()
    }

    fn turned(&self, transposed: bool) -> (u64, u64) {
        if transposed { (self.columns, self.rows) } else { (self.rows, self.columns) }
    }

    /// Each column's codes.
    fn read(&self, global: &mut Global, address: u64) -> Result<Vec<Vec<u32>>> {
        let mut bytes = vec![0; (self.rows * self.size()) as usize];
        let join = |code: &[u8]| code.iter().rfold(0, |all, &byte| all << 8 | u32::from(byte));
        let column = |column| {
            global.read(address + column * self.stride * self.size(), &mut bytes)?;
            Ok(bytes.chunks(self.size() as usize).map(join).collect())
        };
        (0..self.columns).map(column).collect()
    }

    /// Each column's values, one column after another.
    fn read_values(&self, global: &mut Global, address: u64) -> Result<Vec<f64>> {
        Ok(self.read(global, address)?.concat().into_iter().map(|code| self.format.decode(code.into())).collect())
    }
}

/// The rows of op(A), or the columns of op(B).
struct Operand {
    format: Format,
    lines: Vec<Vec<u32>>,
}

impl Operand {
    fn read(global: &mut Global, address: u64, layout: &Layout, sums_down_columns: bool) -> Result<Self> {
        let columns = layout.read(global, address)?;
        let row = |row: usize| columns.iter().map(|column| column[row]).collect();
        let lines = if sums_down_columns { columns } else { (0..layout.rows as usize).map(row).collect() };
        Ok(Self { format: layout.format, lines })
    }

    /// Zeros follow the operand's edges.
    fn piece(&self, line: usize, first: usize) -> Line {
        let code = |at: usize| self.lines.get(line)?.get(first + at).copied();
        std::array::from_fn(|at| code(at).map_or(Number::ZERO, |code| Number::operand(self.format, code)))
    }
}

/// The products' sums, column by column.
fn sums(card: Card, a: &Operand, b: &Operand, k: usize, is_fast: bool) -> Vec<Vec<f64>> {
    if a.format == F32 {
        let value = |code: &u32| f64::from(f32::from_bits(*code));
        let dot = |row: &[u32], column: &[u32]| row.iter().zip(column).map(|(a, b)| value(a) * value(b)).sum();
        return b.lines.iter().map(|column| a.lines.iter().map(|row| dot(row, column)).collect()).collect();
    }
    let core = match card.capability {
        90 => TensorCore::of_wgmma(a.format),
        other => TensorCore::of_mma(other, a.format),
    };
    let interval = if a.format.bits() == 8 && !is_fast { PROMOTION_INTERVAL } else { k.max(1) };
    let mut totals = vec![vec![0.0; a.lines.len()]; b.lines.len()];
    for first_row in (0..a.lines.len()).step_by(M) {
        for start in (0..k).step_by(interval) {
            let mut partial = vec![[0.0; M]; b.lines.len()];
            for first in (start..k.min(start + interval)).step_by(MOST_K) {
                let rows = std::array::from_fn(|row| a.piece(first_row + row, first));
                let columns: Vec<_> = (0..b.lines.len()).map(|column| b.piece(column, first)).collect();
                core.multiply(&rows, &columns, MOST_K, &mut partial);
            }
            for (totals, partial) in totals.iter_mut().zip(partial) {
                totals[first_row..].iter_mut().zip(partial).for_each(|(total, sum)| *total += f64::from(sum));
            }
        }
    }
    totals
}

fn mode() -> String {
    std::env::var("PTX_SIM_CUBLASLT").unwrap_or_default()
}

fn create<T>(handle: Out<'_, Box<T>>, value: T) -> Status {
    handle.map(|handle| handle.write(Box::new(value))).map_or(BAD_VALUE, |_| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    130_100
}

/// A handle belongs to the card that is current.
#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(handle: Out<'_, Handle>) -> Status {
    if mode().is_empty() { LIBRARY_NOT_INITIALIZED } else { answer(handle, |driver| Ok(driver.current()? + 1)) }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    layout: Out<'_, Box<Layout>>,
    data_type: u32,
    rows: u64,
    columns: u64,
    stride: u64,
) -> Status {
    let known = [(0, F32), (2, F16), (14, BF16), (28, E4M3), (29, E5M2)].into_iter().find(|each| each.0 == data_type);
    known
        .filter(|_| stride >= rows)
        .map_or(BAD_VALUE, |(_, format)| create(layout, Layout { format, rows, columns, stride }))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutDestroy(_layout: Box<Layout>) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(operation: Out<'_, Box<Attributes>>, compute: u32, scale: u32) -> Status {
    if (compute, scale) == (68, 0) { create(operation, Attributes::new()) } else { NOT_SUPPORTED }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescDestroy(_operation: Box<Attributes>) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceCreate(preference: Out<'_, Box<Attributes>>) -> Status {
    create(preference, Attributes::new())
}

unsafe fn set(all: &mut Attributes, attribute: u32, value: *const u8, size: usize) -> Status {
    let mut bytes = [0; 8];
    // SAFETY: the caller has `size` bytes there, which are at most eight.
    unsafe { bytes.as_mut_ptr().copy_from(value, size) };
    all.insert(attribute, u64::from_le_bytes(bytes));
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulDescSetAttribute(
    all: &mut Attributes,
    attribute: u32,
    value: *const u8,
    size: usize,
) -> Status {
    let fits = matches!(
        (attribute, size),
        (TRANSPOSE_A | TRANSPOSE_B | EPILOGUE, 4) | (BIAS | SCALE_A | SCALE_B, 8) | (FAST_ACCUMULATION, 1)
    );
    // SAFETY: the size was just checked.
    if fits { unsafe { set(all, attribute, value, size) } } else { BAD_VALUE }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulPreferenceSetAttribute(
    all: &mut Attributes,
    attribute: u32,
    value: *const u8,
    size: usize,
) -> Status {
    let fits = matches!((attribute, size), (WORKSPACE_BYTES, 8) | (REDUCTION_SCHEMES, 4));
    // SAFETY: the size was just checked.
    if fits { unsafe { set(all, attribute, value, size) } } else { BAD_VALUE }
}

fn transposes(operation: &Attributes) -> [bool; 2] {
    [TRANSPOSE_A, TRANSPOSE_B].map(|attribute| operation.get(&attribute) == Some(&1))
}

fn check(card: Card, operation: &Attributes, [a, b, c, d]: [&Layout; 4]) -> Result<()> {
    let turns = transposes(operation);
    let (m, k) = a.turned(turns[0]);
    let (depth, n) = b.turned(turns[1]);
    ensure!(k == depth && [c, d].iter().all(|each| (each.rows, each.columns) == (m, n)), "the sizes do not fit");
    ensure!(c.format == d.format, "C and D have different types");
    match (a.size(), b.size()) {
        (1, 1) => {
            ensure!(card.capability >= 89, "FP8 needs sm_89");
            ensure!(turns == [true, false], "FP8 needs A transposed and B not");
            ensure!([a.format, b.format] != [E5M2; 2], "there is no E5M2 x E5M2 kernel");
            ensure!(
                [a, b, d].iter().all(|each| (each.stride * each.size()).is_multiple_of(16)),
                "a column is misaligned"
            );
            let mut scales = [SCALE_A, SCALE_B].into_iter().filter_map(|side| operation.get(&side));
            ensure!(scales.all(|address| address.is_multiple_of(16)), "a scale is misaligned");
            ensure!(d.format != F32 || !operation.contains_key(&BIAS), "an f32 result takes its bias in bf16");
        }
        _ if a.format == b.format && [a.format, F32].contains(&d.format) => {}
        _ => bail!("no kernel has these types"),
    }
    Ok(())
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: Handle, operation: &Attributes, a: &Layout, b: &Layout, c: &Layout, d: &Layout, _preference: &Attributes,
    _wanted: i32, result: &mut [u64; 12], found: Out<'_, i32>,
) -> Status {
    answer(found, |driver| {
        let card = driver.gpus.get(handle.wrapping_sub(1)).ok_or(LIBRARY_NOT_INITIALIZED)?.card;
        check(card, operation, [a, b, c, d]).map_err(|cause| refuse(NOT_SUPPORTED, cause))?;
        *result = std::array::from_fn(|word| ALGORITHM.get(word).copied().unwrap_or(0));
        Ok(1)
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn cublasLtMatmul(
    handle: Handle, operation: &Attributes, alpha: &f32, at_a: u64, a: &Layout, at_b: u64, b: &Layout, beta: &f32,
    at_c: u64, c: &Layout, at_d: u64, d: &Layout, algorithm: &[u64; 8], workspace: u64, workspace_bytes: usize,
    stream: Handle,
) -> Status {
    if mode() == "picky" && d.columns % 2 == 1 {
        return NOT_SUPPORTED;
    }
    let operation = operation.clone();
    let factors = [*alpha, *beta];
    let layouts = [*a, *b, *c, *d];
    let algorithm = *algorithm;
    let work = move |driver: &mut Driver, stream| {
        let ordinal = driver.on_stream(stream)?;
        let operation = &operation;
        let [a, b, c, d] = layouts.each_ref();
        let Gpu { card, global, .. } = &mut driver.gpus[ordinal];
        let checked = check(*card, operation, [a, b, c, d]).and_then(|()| {
            ensure!(handle == ordinal + 1 && algorithm == ALGORITHM, "the handle or the algorithm is another's");
            ensure!([at_a, at_b, at_c, at_d, workspace].iter().all(|at| at % 256 == 0), "an address is misaligned");
            global.span(workspace, workspace_bytes, true)?;
            multiply(*card, global, operation, factors, [(at_a, a), (at_b, b), (at_c, c), (at_d, d)])
        });
        checked.map_err(|cause| refuse(BAD_VALUE, cause))?;
        driver.record("cublaslt", format_args!(",\"rows\":{},\"columns\":{}", d.rows, d.columns));
        Ok(())
    };
    call(|driver| driver.submit(stream, work))
}

fn multiply(
    card: Card,
    global: &mut Global,
    operation: &Attributes,
    [alpha, beta]: [f32; 2],
    matrices: [(u64, &Layout); 4],
) -> Result<()> {
    let [(at_a, a), (at_b, b), (at_c, c), (at_d, d)] = matrices;
    let turns = transposes(operation);
    let is_right = mode() != "wrong";
    let mut vector = |attribute, format, rows| {
        let read = |&address| Layout { format, rows, columns: 1, stride: rows }.read_values(global, address);
        operation.get(&attribute).filter(|_| is_right).map(read).transpose()
    };
    let scale: f64 = [vector(SCALE_A, F32, 1)?, vector(SCALE_B, F32, 1)?].iter().flatten().flatten().product();
    let bias = vector(BIAS, d.format, d.rows)?.filter(|_| operation.get(&EPILOGUE) == Some(&EPILOGUE_BIAS));
    let k = a.turned(turns[0]).1 as usize;
    let a = Operand::read(global, at_a, a, turns[0])?;
    let b = Operand::read(global, at_b, b, !turns[1])?;
    let c = (beta != 0.0).then(|| c.read_values(global, at_c)).transpose()?;
    let is_fast = operation.get(&FAST_ACCUMULATION) == Some(&1);
    for (column, sums) in sums(card, &a, &b, k, is_fast).into_iter().enumerate() {
        let element = |row: usize| {
            let sum = sums[row];
            let added = c.as_ref().map_or(0.0, |c| f64::from(beta) * c[column * sums.len() + row])
                + bias.as_ref().map_or(0.0, |bias| bias[row]);
            let code = d.format.encode(f64::from(alpha) * scale * sum + added, Rounding::Nearest, false);
            code.to_le_bytes().into_iter().take(d.size() as usize)
        };
        global.write(
            at_d + column as u64 * d.stride * d.size(),
            &(0..d.rows as usize).flat_map(element).collect::<Vec<_>>(),
        )?;
    }
    Ok(())
}
