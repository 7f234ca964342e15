//! Runs a kernel row by row, and writes whatever its [`Emit`] asks for while the row is in cache.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use bytemuck::cast_slice_mut;

use super::codec::{Codec, per_tensor_scale};
use super::decode::Decoder;
use super::rows::{TileCaster, cast_row, largest_finite};
use super::{Cast, Emit, Emitted, Scaling};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{Ahead, Floats, add_to, carve, carved, round_to, store, take};
use crate::kernels::groups::{Groups, Run};
use crate::kernels::reduce;
use crate::tensor::{DType, Operand, ScaleLayout, ScaledCodes, Shape, Tensor};

/// The rows that share a partial sum. It is fixed so that neither threads nor recipes change the order of addition.
const SUMMED_ROWS: usize = 32;

/// What a kernel needs beside its output row, in floats.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub scratch: usize,
    /// Results per row.
    pub statistics: usize,
    /// Results summed over all rows.
    pub sums: usize,
}

/// One row for a kernel to fill.
pub struct Row<'a> {
    pub index: usize,
    pub values: &'a mut [f32],
    pub scratch: &'a mut [f32],
    pub statistics: &'a mut [f32],
    /// To be added to.
    pub sums: &'a mut [f32],
}

pub struct Produced {
    pub emitted: Emitted,
    /// Each is there if [`Extras`] asked for any.
    pub statistics: Option<Tensor>,
    pub sums: Option<Tensor>,
}

pub fn quantize(cpu: Cpu<'_>, input: &Tensor, emit: &Emit) -> Result<Emitted> {
    reading(cpu.isa, input, emit, |source| Ok(emit_from(cpu, input.shape(), emit, Extras::default(), source)?.emitted))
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
    for run in groups.runs()?.into_iter().filter(|run| !run.rows.is_empty()) {
        let rows = if columns == 0 { 0 } else { run.rows.len() };
        let all = Band { rows: 0..rows, copies: unwritten(cpu.isa, emit, copies, &run)?, ..Band::default() };
        let fill = |source: Source<'_>| Driver::new(cpu.isa, emit, Extras::default(), source, columns).fill(cpu, all);
        let amax = reading(cpu.isa, &input.leading_rows(run.rows)?, emit, fill)?;
        if let Some(amaxes) = &mut amaxes {
            amaxes.host_mut()?[run.index] = amax;
        }
    }
    Ok(())
}

pub fn dequantize(cpu: Cpu<'_>, input: &ScaledCodes, dtype: DType) -> Result<Tensor> {
    let decoder = Decoder::new(cpu.isa, input);
    emit_rows(cpu, input.codes.shape(), &Emit::dense(dtype), 0, &|row| decoder.read(row.index, 0, row.values))?
        .into_dense()
}

type Kernel<'a> = &'a (dyn Fn(Row<'_>) + Sync);

#[derive(Clone, Copy)]
enum Source<'a> {
    /// With the matrix whose next row the casts should fetch.
    Computed(Kernel<'a>, Option<Floats<'a>>),
    /// Values that need no rounding, and so no copy.
    Stored(&'a [f32]),
}

/// Lends `work` the rows of `input` as they are.
fn reading<T>(isa: Isa, input: &Tensor, emit: &Emit, work: impl FnOnce(Source<'_>) -> T) -> T {
    let from = Floats::of(isa, input);
    let read = |row: Row<'_>| from.read(row.index * row.values.len(), row.values);
    work(match from.as_f32() {
        Some(values) if emit.dtype == DType::F32 => Source::Stored(values),
        _ => Source::Computed(&read, Some(from)),
    })
}

/// [`produce`] for a kernel that needs only scratch memory.
pub fn emit_rows(cpu: Cpu<'_>, shape: &Shape, emit: &Emit, scratch: usize, kernel: Kernel<'_>) -> Result<Emitted> {
    Ok(produce(cpu, shape, emit, Extras { scratch, ..Extras::default() }, kernel)?.emitted)
}

pub fn produce(cpu: Cpu<'_>, shape: &Shape, emit: &Emit, extras: Extras, kernel: Kernel<'_>) -> Result<Produced> {
    emit_from(cpu, shape, emit, extras, Source::Computed(kernel, None))
}

fn emit_from(cpu: Cpu<'_>, shape: &Shape, emit: &Emit, extras: Extras, source: Source<'_>) -> Result<Produced> {
    let device = cpu.device;
    let columns = shape.columns();
    let rows = if columns == 0 { 0 } else { shape.rows() };
    let mut dense = emit.dense.then(|| Tensor::empty(device, shape, emit.dtype)).transpose()?;
    let mut copies = emit.cast.as_ref().map_or(Ok(Vec::new()), |cast| cast.allocate(device, shape))?;
    let mut statistics =
        (extras.statistics > 0).then(|| Tensor::empty(device, &[rows, extras.statistics], DType::F32)).transpose()?;
    let driver = Driver::new(cpu.isa, emit, extras, source, columns);
    let sums_width = driver.sums_width;
    let mut partial_sums = (sums_width > 0)
        .then(|| Tensor::empty(device, &[rows.div_ceil(SUMMED_ROWS), sums_width], DType::F32))
        .transpose()?;

    let all = Band {
        rows: 0..rows,
        dense: dense.as_mut().map_or(Ok(&mut [][..]), Tensor::host_mut)?,
        copies: unwritten(cpu.isa, emit, &mut copies, &Run { index: 0, rows: 0..rows })?,
        statistics: statistics.as_mut().map_or(Ok(&mut [][..]), Tensor::host_mut)?,
        sums: partial_sums.as_mut().map_or(Ok(&mut [][..]), Tensor::host_mut)?,
    };
    let amax = driver.fill(cpu, all)?;

    let sums = partial_sums.map(|partial| reduce::sum_axis(device, &partial, 0, 1.0, DType::F32)).transpose()?;
    let part_of_sums = |first: usize, length: usize| match &sums {
        Some(sums) => Ok(sums.view(first, Shape::new(&[length])?)),
        None => Tensor::empty(device, &[length], DType::F32),
    };
    let quantized = emit.cast.as_ref().map(|cast| cast.assemble(shape, emit.dtype, &copies));
    let emitted = Emitted {
        operand: Operand { shape: *shape, dtype: emit.dtype, dense, quantized, compressed: None },
        amax: emit.amax.then(|| Tensor::from_slice(device, &[], &[amax])).transpose()?,
        column_sums: emit.column_sums.then(|| part_of_sums(extras.sums, columns)).transpose()?,
    };
    Ok(Produced { emitted, statistics, sums: (extras.sums > 0).then(|| part_of_sums(0, extras.sums)).transpose()? })
}

#[derive(Clone, Copy)]
enum Caster {
    PerTensor { codec: Codec, scale: f32 },
    Tiles { caster: TileCaster, height: usize, scale_row_bytes: usize },
}

impl Caster {
    fn height(self) -> usize {
        match self {
            Self::PerTensor { .. } => 1,
            Self::Tiles { height, .. } => height,
        }
    }
}

/// A caster with the codes and the scales that it has yet to write.
type BandCopy<'a> = (Caster, &'a mut [u8], &'a mut [u8]);

/// Each of `copies` from the first row of `run` on. A scale for the whole run is written now.
fn unwritten<'a>(isa: Isa, emit: &Emit, copies: &'a mut [ScaledCodes], run: &Run) -> Result<[Option<BandCopy<'a>>; 2]> {
    let mut all = [None, None];
    let Some(Cast { fp8, scaling, .. }) = &emit.cast else { return Ok(all) };
    for (slot, ScaledCodes { codes, scales, layout, .. }) in all.iter_mut().zip(copies) {
        let codec = Codec::of(*fp8);
        let columns = codes.shape().columns();
        let codes = &mut codes.host_mut()?[run.rows.start * columns..];
        *slot = Some(match (*layout, scaling) {
            (ScaleLayout::Tiles { rows: height, columns: tile_columns }, _) => {
                let caster = TileCaster { isa, codec, mx: scales.dtype() == DType::E8M0, tile_columns, columns };
                let scale_row_bytes = scales.shape().columns() * scales.dtype().size();
                let scales = &mut scales.host_mut()?[run.scale_rows(*layout).start * scale_row_bytes..];
                (Caster::Tiles { caster, height, scale_row_bytes }, codes, scales)
            }
            (_, Scaling::PerTensor { amax, limit }) => {
                let scale = per_tensor_scale(amax.as_ref().map_or(0.0, |amax| amax.host()[run.index]), *limit);
                scales.host_mut()?[run.index] = 1.0 / scale;
                (Caster::PerTensor { codec, scale }, codes, &mut [][..])
            }
            _ => unreachable!("the layout came from the scaling"),
        });
    }
    Ok(all)
}

/// The parts of all outputs that belong to some rows. An output that was not asked for is empty.
#[derive(Default)]
struct Band<'a> {
    rows: Range<usize>,
    dense: &'a mut [u8],
    copies: [Option<BandCopy<'a>>; 2],
    statistics: &'a mut [f32],
    sums: &'a mut [f32],
}

impl Band<'_> {
    /// The rows that the tallest tile needs in memory together.
    fn held_rows(&self) -> usize {
        self.copies.iter().flatten().map(|copy| copy.0.height()).max().unwrap_or(1)
    }

    fn split_off(&mut self, count: usize, driver: &Driver<'_>) -> Self {
        let rows = self.rows.start..self.rows.end.min(self.rows.start + count);
        self.rows.start = rows.end;
        let count = rows.len();
        let elements = rows.len() * driver.columns;
        let copies = self.copies.each_mut().map(|copy| {
            let (caster, codes, scales) = copy.as_mut()?;
            let scale_bytes = match *caster {
                Caster::PerTensor { .. } => 0,
                Caster::Tiles { height, scale_row_bytes, .. } => count.div_ceil(height) * scale_row_bytes,
            };
            Some((*caster, take(codes, elements), take(scales, scale_bytes)))
        });
        Self {
            rows,
            dense: take(&mut self.dense, elements * driver.emit.dtype.size()),
            copies,
            statistics: take(&mut self.statistics, count * driver.extras.statistics),
            sums: take(&mut self.sums, count.div_ceil(SUMMED_ROWS) * driver.sums_width),
        }
    }
}

struct Driver<'a> {
    isa: Isa,
    emit: &'a Emit,
    extras: Extras,
    source: Source<'a>,
    columns: usize,
    sums_width: usize,
}

impl<'a> Driver<'a> {
    fn new(isa: Isa, emit: &'a Emit, extras: Extras, source: Source<'a>, columns: usize) -> Self {
        let sums_width = extras.sums + if emit.column_sums { columns } else { 0 };
        Self { isa, emit, extras, source, columns, sums_width }
    }

    /// Shares `all` out among the threads, and returns its amax if that was asked for.
    fn fill(&self, cpu: Cpu<'_>, mut all: Band<'_>) -> Result<f32> {
        let rows = all.rows.len();
        let columns = self.columns;
        let held_rows = all.held_rows();
        let band_rows = held_rows.max(SUMMED_ROWS);
        let bands = (0..rows.div_ceil(band_rows)).map(|_| all.split_off(band_rows, self));
        let held = if let Source::Stored(_) = self.source { 0 } else { held_rows.min(rows) * columns };
        let has_tiles = self.emit.cast.as_ref().is_some_and(Cast::has_tiles);
        let lengths = [held, self.extras.scratch, if has_tiles { columns } else { 0 }];
        let scratch = if rows == 0 { 0 } else { carved(&lengths) };
        let amax = AtomicU32::new(0);
        cpu.for_each_with_scratch(rows * columns, scratch, bands, |band, scratch| {
            // The bits of magnitudes order as the magnitudes do.
            amax.fetch_max(self.run(band, carve(scratch, lengths)).to_bits(), Ordering::Relaxed);
        })?;
        Ok(f32::from_bits(amax.into_inner()))
    }

    fn run(&self, mut band: Band<'_>, [held, scratch, tile_scales]: [&mut [f32]; 3]) -> f32 {
        let Self { isa, emit, extras, columns, .. } = *self;
        let held_rows = band.held_rows();
        let mut amax = 0f32;
        band.sums.fill(0.0);
        for (offset, index) in band.rows.clone().enumerate() {
            let dense = take(&mut band.dense, columns * emit.dtype.size());
            let held_length = (offset % held_rows + 1) * columns;
            let end = (index + 1) * columns;
            let all_sums = &mut band.sums[offset / SUMMED_ROWS * self.sums_width..][..self.sums_width];
            let (sums, column_sums) = all_sums.split_at_mut(extras.sums);
            let (held, next) = match self.source {
                Source::Stored(all) => {
                    if emit.dense {
                        store(isa, emit.dtype, &all[end - columns..end], dense);
                    }
                    (&all[end - held_length..end], Ahead::after(&all[..end]))
                }
                Source::Computed(kernel, input) => {
                    let in_place = emit.dense && emit.dtype == DType::F32 && held_rows == 1;
                    let (held, dense) =
                        if in_place { (cast_slice_mut(dense), &mut [][..]) } else { (&mut held[..held_length], dense) };
                    let values = &mut held[held_length - columns..];
                    kernel(Row {
                        index,
                        values,
                        scratch,
                        statistics: take(&mut band.statistics, extras.statistics),
                        sums,
                    });
                    if !dense.is_empty() {
                        store(isa, emit.dtype, values, dense);
                    }
                    if emit.cast.is_some() || emit.amax || emit.column_sums {
                        round_to(isa, emit.dtype, values);
                    }
                    (&*held, input.map_or(Ahead::idle(held), |input| input.ahead(end)))
                }
            };
            let values = &held[held_length - columns..];
            let mut row_amax = None;
            for (caster, codes, scales) in band.copies.iter_mut().flatten() {
                let ready = &held[held_length - (offset % caster.height() + 1) * columns..];
                match *caster {
                    Caster::PerTensor { codec, scale } => {
                        row_amax = Some(cast_row(isa, codec, ready, scale, take(codes, columns), next));
                    }
                    Caster::Tiles { caster, height, scale_row_bytes } => {
                        if ready.len() == height * columns || index + 1 == band.rows.end {
                            caster.cast(
                                ready,
                                take(codes, ready.len()),
                                take(scales, scale_row_bytes),
                                tile_scales,
                                next,
                            );
                        }
                    }
                }
            }
            if emit.column_sums {
                add_to(isa, column_sums, values);
            }
            if emit.amax {
                amax = amax.max(row_amax.unwrap_or_else(|| largest_finite(isa, values)));
            }
        }
        amax
    }
}
