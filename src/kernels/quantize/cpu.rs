//! The CPU's casts, and the entry points through which any row-wise CPU kernel gets its [`Emit`] written.

use super::decode::Decoder;
pub use super::row_loop::{Extras, Row};
use super::row_loop::{Kernel, Outputs, ROWS_PER_PARTIAL_SUM, RowLoop, Source, quantized_outputs};
use super::{Emit, Emitted};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::Floats;
use crate::kernels::groups::{Group, Groups};
use crate::kernels::reduce;
use crate::tensor::{DType, Operand, ScaledCodes, Shape, Tensor};

/// The results of [`produce`].
pub struct Produced {
    pub emitted: Emitted,
    /// `[rows, Extras::statistics]`, if any were asked for.
    pub statistics: Option<Tensor>,
    /// `[Extras::sums]`, if any were asked for.
    pub sums: Option<Tensor>,
}

pub fn quantize(cpu: Cpu<'_>, input: &Tensor, emit: &Emit) -> Result<Emitted> {
    with_rows_of(cpu.isa, input, emit, |source| {
        Ok(produce_from(cpu, input.shape(), emit, Extras::default(), source)?.emitted)
    })
}

/// Writes each group's part of `copies` and of `amaxes`.
pub fn quantize_groups(
    cpu: Cpu<'_>,
    input: &Tensor,
    groups: &Groups,
    emit: &Emit,
    copies: &mut [ScaledCodes],
    mut amaxes: Option<&mut Tensor>,
) -> Result<()> {
    let columns = input.shape().columns();
    for group in groups.to_host()? {
        if group.rows.is_empty() {
            continue;
        }
        let rows = if columns == 0 { 0 } else { group.rows.len() };
        let quantized = quantized_outputs(cpu.isa, emit, copies, &group)?;
        let outputs = Outputs { rows: 0..rows, quantized, ..Outputs::default() };
        let amax = with_rows_of(cpu.isa, &input.leading_rows(group.rows)?, emit, |source| {
            RowLoop::new(cpu.isa, emit, Extras::default(), source, columns).run(cpu, outputs)
        })?;
        if let Some(amaxes) = &mut amaxes {
            amaxes.host_mut()?[group.index] = amax;
        }
    }
    Ok(())
}

pub fn dequantize(cpu: Cpu<'_>, input: &ScaledCodes, dtype: DType) -> Result<Tensor> {
    let decoder = Decoder::new(cpu.isa, input);
    let decode_row = |row: Row<'_>| decoder.read(row.index, 0, row.values);
    emit_rows(cpu, &input.values_shape()?, &Emit::dense(dtype), 0, &decode_row)?.into_dense()
}

/// Calls `consume` with a source that gives the rows of `input` unchanged.
fn with_rows_of<T>(isa: Isa, input: &Tensor, emit: &Emit, consume: impl FnOnce(Source<'_>) -> T) -> T {
    let elements = Floats::of(isa, input);
    let read_row = |row: Row<'_>| elements.read(row.index * row.values.len(), row.values);
    consume(match elements.as_f32() {
        Some(values) if emit.dtype == DType::F32 => Source::Stored(values),
        _ => Source::Computed { kernel: &read_row, prefetched_input: Some(elements) },
    })
}

/// [`produce`] for a kernel that needs nothing but this many floats of scratch memory.
pub fn emit_rows(cpu: Cpu<'_>, shape: &Shape, emit: &Emit, scratch: usize, kernel: Kernel<'_>) -> Result<Emitted> {
    Ok(produce(cpu, shape, emit, Extras { scratch, ..Extras::default() }, kernel)?.emitted)
}

/// Calls `kernel` for each row of a result of `shape`, and writes what `emit` asks for while that row is in cache.
pub fn produce(cpu: Cpu<'_>, shape: &Shape, emit: &Emit, extras: Extras, kernel: Kernel<'_>) -> Result<Produced> {
    produce_from(cpu, shape, emit, extras, Source::Computed { kernel, prefetched_input: None })
}

fn produce_from(cpu: Cpu<'_>, shape: &Shape, emit: &Emit, extras: Extras, source: Source<'_>) -> Result<Produced> {
    let device = cpu.device;
    let columns = shape.columns();
    let rows = if columns == 0 { 0 } else { shape.rows() };
    let row_loop = RowLoop::new(cpu.isa, emit, extras, source, columns);

    // Allocate the outputs.
    let allocate_if = |is_wanted: bool, shape: &[usize], dtype| {
        if is_wanted { Tensor::empty(device, shape, dtype).map(Some) } else { Ok(None) }
    };
    let mut dense = allocate_if(emit.dense, shape, emit.dtype)?;
    let mut copies = match &emit.cast {
        Some(cast) => cast.allocate(device, shape)?,
        None => Vec::new(),
    };
    let mut statistics = allocate_if(extras.statistics > 0, &[rows, extras.statistics], DType::F32)?;
    let partial_sums_shape = [rows.div_ceil(ROWS_PER_PARTIAL_SUM), row_loop.sums_width];
    let mut partial_sums = allocate_if(row_loop.sums_width > 0, &partial_sums_shape, DType::F32)?;

    // Fill them.
    let outputs = Outputs {
        rows: 0..rows,
        dense: memory_or_empty(&mut dense)?,
        quantized: quantized_outputs(cpu.isa, emit, &mut copies, &Group { index: 0, rows: 0..rows })?,
        statistics: memory_or_empty(&mut statistics)?,
        sums: memory_or_empty(&mut partial_sums)?,
    };
    let amax = row_loop.run(cpu, outputs)?;

    // Add up the partial sums. The kernel's own come first in each row, and the column sums after them.
    let mut kernel_sums = None;
    let mut column_sums = None;
    if let Some(partial_sums) = partial_sums {
        let sums = reduce::sum_axis(device, &partial_sums, 0, 1.0, DType::F32)?;
        if extras.sums > 0 {
            kernel_sums = Some(sums.view(0, Shape::new(&[extras.sums])?));
        }
        if emit.column_sums {
            column_sums = Some(sums.view(extras.sums, Shape::new(&[columns])?));
        }
    } else if emit.column_sums {
        column_sums = Some(Tensor::empty(device, &[0], DType::F32)?);
    }

    let quantized = emit.cast.as_ref().map(|cast| Box::new(cast.assemble(shape, emit.dtype, &copies)));
    let operand = Operand { shape: *shape, dtype: emit.dtype, dense, quantized, compressed: None, recomputation: None };
    let amax = if emit.amax { Some(Tensor::from_slice(device, &[], &[amax])?) } else { None };
    Ok(Produced { emitted: Emitted { operand, amax, column_sums }, statistics, sums: kernel_sums })
}

fn memory_or_empty<T: bytemuck::Pod>(tensor: &mut Option<Tensor>) -> Result<&mut [T]> {
    match tensor {
        Some(tensor) => tensor.host_mut(),
        None => Ok(&mut []),
    }
}
