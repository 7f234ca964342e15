//! The CPU's loop over the rows of a result. It computes a row, and stores, casts and sums it while it is in cache.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use bytemuck::cast_slice_mut;

use super::codec::{Codec, per_tensor_scale};
use super::rows::{TileCaster, cast_row, largest_finite};
use super::{Cast, Emit, Scaling};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{Floats, PrefetchStream, add_to, round_to, scratch_length, split_scratch, store, take};
use crate::kernels::groups::Group;
use crate::tensor::{DType, ScaleLayout, ScaledCodes};

/// This is fixed, so that neither the thread count nor the recipe changes the order of addition.
pub const ROWS_PER_PARTIAL_SUM: usize = 32;

/// With fewer, a thread that falls behind would keep the others waiting.
const MIN_TASKS_PER_THREAD: usize = 4;

/// What a kernel needs beside its output row, each as a number of floats.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub scratch: usize,
    /// Results for each row, such as a norm's mean and inverse deviation.
    pub statistics: usize,
    /// Results that are summed over all rows, such as the gradient of a norm's gamma.
    pub sums: usize,
}

/// One row for a kernel to fill.
pub struct Row<'a> {
    pub index: usize,
    pub values: &'a mut [f32],
    pub scratch: &'a mut [f32],
    pub statistics: &'a mut [f32],
    /// The kernel adds to these.
    pub sums: &'a mut [f32],
}

pub type Kernel<'a> = &'a (dyn Fn(Row<'_>) + Sync);

/// Where the rows come from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Computed {
        kernel: Kernel<'a>,
        /// The matrix that the kernel reads, whose next row is prefetched during each cast.
        prefetched_input: Option<Floats<'a>>,
    },
    /// Values that need no rounding, and are therefore cast where they lie.
    Stored(&'a [f32]),
}

/// The part of every output that some rows have yet to write. An output that was not asked for is empty.
#[derive(Default)]
pub struct Outputs<'a> {
    pub rows: Range<usize>,
    pub dense: &'a mut [u8],
    /// The row-wise and the column-wise copy, as far as they are wanted and differ.
    pub quantized: [Option<QuantizedOutput<'a>>; 2],
    pub statistics: &'a mut [f32],
    /// One row of partial sums for each [`ROWS_PER_PARTIAL_SUM`] rows.
    pub sums: &'a mut [f32],
}

/// The codes and scales of one copy that are yet to be written.
pub struct QuantizedOutput<'a> {
    caster: Caster,
    codes: &'a mut [u8],
    scales: &'a mut [u8],
}

#[derive(Clone, Copy)]
enum Caster {
    PerTensor { codec: Codec, scale: f32 },
    Tiles { caster: TileCaster, tile_rows: usize, scale_row_bytes: usize },
}

impl Caster {
    fn tile_rows(self) -> usize {
        match self {
            Self::PerTensor { .. } => 1,
            Self::Tiles { tile_rows, .. } => tile_rows,
        }
    }
}

/// Each of `copies`, from the first row of `group` on. A per-tensor scale is known already, and is written here.
pub fn quantized_outputs<'a>(
    isa: Isa,
    emit: &Emit,
    copies: &'a mut [ScaledCodes],
    group: &Group,
) -> Result<[Option<QuantizedOutput<'a>>; 2]> {
    let mut outputs = [None, None];
    let Some(Cast { format, scaling, .. }) = &emit.cast else { return Ok(outputs) };
    let codec = Codec::of(format.element);
    for (output, ScaledCodes { codes, scales, layout, .. }) in outputs.iter_mut().zip(copies) {
        let columns = codes.shape().columns();
        let codes = &mut codes.host_mut()?[group.rows.start * columns..];
        *output = Some(match (*layout, scaling) {
            (ScaleLayout::Tiles { rows: tile_rows, columns: tile_columns }, Scaling::PerBlock) => {
                let caster = TileCaster { isa, codec, scale_type: format.scale, tile_columns, columns };
                let scale_row_bytes = scales.shape().columns() * scales.dtype().size();
                let scales = &mut scales.host_mut()?[group.scale_rows(*layout).start * scale_row_bytes..];
                QuantizedOutput { caster: Caster::Tiles { caster, tile_rows, scale_row_bytes }, codes, scales }
            }
            (ScaleLayout::PerTensor, Scaling::PerTensor { amax, target_max }) => {
                let amax = amax.as_ref().map_or(0.0, |amax| amax.host()[group.index]);
                let scale = per_tensor_scale(amax, *target_max);
                scales.host_mut()?[group.index] = 1.0 / scale;
                QuantizedOutput { caster: Caster::PerTensor { codec, scale }, codes, scales: &mut [] }
            }
            _ => unreachable!("one cast description gave both the layout and the scaling"),
        });
    }
    Ok(outputs)
}

impl Outputs<'_> {
    /// The rows that must be in memory together, because the tallest tile takes its amax from all of them.
    fn buffered_rows(&self) -> usize {
        self.quantized.iter().flatten().map(|output| output.caster.tile_rows()).max().unwrap_or(1)
    }

    /// Splits off the outputs of the first `max_rows` rows, for one task.
    fn split_off(&mut self, max_rows: usize, row_loop: &RowLoop<'_>) -> Self {
        let rows = self.rows.start..self.rows.end.min(self.rows.start + max_rows);
        self.rows.start = rows.end;
        let row_count = rows.len();
        let elements = row_count * row_loop.columns;
        let quantized = self.quantized.each_mut().map(|output| {
            let QuantizedOutput { caster, codes, scales } = output.as_mut()?;
            let scale_bytes = match *caster {
                Caster::PerTensor { .. } => 0,
                Caster::Tiles { tile_rows, scale_row_bytes, .. } => row_count.div_ceil(tile_rows) * scale_row_bytes,
            };
            Some(QuantizedOutput { caster: *caster, codes: take(codes, elements), scales: take(scales, scale_bytes) })
        });
        Self {
            rows,
            dense: take(&mut self.dense, elements * row_loop.emit.dtype.size()),
            quantized,
            statistics: take(&mut self.statistics, row_count * row_loop.extras.statistics),
            sums: take(&mut self.sums, row_count.div_ceil(ROWS_PER_PARTIAL_SUM) * row_loop.sums_width),
        }
    }
}

pub struct RowLoop<'a> {
    isa: Isa,
    emit: &'a Emit,
    extras: Extras,
    source: Source<'a>,
    columns: usize,
    /// The length of a row of partial sums: the kernel's own, and then the column sums.
    pub sums_width: usize,
}

/// One thread's scratch memory.
struct Workspace<'a> {
    /// The computed rows of the current tile.
    row_buffer: &'a mut [f32],
    kernel_scratch: &'a mut [f32],
    tile_scales: &'a mut [f32],
}

impl<'a> RowLoop<'a> {
    pub fn new(isa: Isa, emit: &'a Emit, extras: Extras, source: Source<'a>, columns: usize) -> Self {
        let sums_width = extras.sums + if emit.column_sums { columns } else { 0 };
        Self { isa, emit, extras, source, columns, sums_width }
    }

    /// Writes `outputs` on all threads. Returns the amax, if that was asked for.
    pub fn run(&self, cpu: Cpu<'_>, mut outputs: Outputs<'_>) -> Result<f32> {
        let rows = outputs.rows.len();
        let buffered_rows = outputs.buffered_rows();
        // A tile's cast prefetches the next tile, which helps only if the same thread goes on to that.
        let tiles_per_task =
            if buffered_rows > 1 { rows / buffered_rows / (MIN_TASKS_PER_THREAD * cpu.device.threads()) } else { 1 };
        let rows_per_task = buffered_rows.max(ROWS_PER_PARTIAL_SUM) * tiles_per_task.max(1);
        let tasks = (0..rows.div_ceil(rows_per_task)).map(|_| outputs.split_off(rows_per_task, self));

        let row_buffer_len = match self.source {
            Source::Stored(_) => 0,
            Source::Computed { .. } => buffered_rows.min(rows) * self.columns,
        };
        let tile_scales_len =
            if self.emit.cast.as_ref().is_some_and(Cast::has_block_scales) { self.columns } else { 0 };
        let lengths = [row_buffer_len, self.extras.scratch, tile_scales_len];
        let scratch_len = if rows == 0 { 0 } else { scratch_length(&lengths) };

        let amax = AtomicU32::new(0);
        cpu.for_each_with_scratch(rows * self.columns, scratch_len, tasks, |outputs, scratch| {
            let [row_buffer, kernel_scratch, tile_scales] = split_scratch(scratch, lengths);
            let task_amax = self.run_task(outputs, Workspace { row_buffer, kernel_scratch, tile_scales });
            // Floats that are not negative have the order of their bits.
            amax.fetch_max(task_amax.to_bits(), Ordering::Relaxed);
        })?;
        Ok(f32::from_bits(amax.into_inner()))
    }

    fn run_task(&self, mut outputs: Outputs<'_>, workspace: Workspace<'_>) -> f32 {
        let Self { isa, emit, extras, columns, .. } = *self;
        let Workspace { row_buffer, kernel_scratch, tile_scales } = workspace;
        let buffered_rows = outputs.buffered_rows();
        let mut amax = 0f32;
        outputs.sums.fill(0.0);
        for (row_in_task, row) in outputs.rows.clone().enumerate() {
            let dense = take(&mut outputs.dense, columns * emit.dtype.size());
            let partial_sums = &mut outputs.sums[row_in_task / ROWS_PER_PARTIAL_SUM * self.sums_width..];
            let (sums, column_sums) = partial_sums[..self.sums_width].split_at_mut(extras.sums);

            // Get the row and store it. `buffered` is the tallest tile's rows so far, and ends with this one.
            let buffered_len = (row_in_task % buffered_rows + 1) * columns;
            let row_end = (row + 1) * columns;
            let buffered: &[f32];
            let next_row: PrefetchStream;
            match self.source {
                Source::Stored(matrix) => {
                    if emit.dense {
                        store(isa, emit.dtype, &matrix[row_end - columns..row_end], dense);
                    }
                    buffered = &matrix[row_end - buffered_len..row_end];
                    next_row = PrefetchStream::after(buffered);
                }
                Source::Computed { kernel, prefetched_input } => {
                    let statistics = take(&mut outputs.statistics, extras.statistics);
                    let computes_in_output = emit.dense && emit.dtype == DType::F32 && buffered_rows == 1;
                    if computes_in_output {
                        let values = cast_slice_mut(dense);
                        kernel(Row { index: row, values, scratch: kernel_scratch, statistics, sums });
                        buffered = values;
                    } else {
                        let values = &mut row_buffer[buffered_len - columns..buffered_len];
                        kernel(Row { index: row, values, scratch: kernel_scratch, statistics, sums });
                        if emit.dense {
                            store(isa, emit.dtype, values, dense);
                        }
                        if emit.cast.is_some() || emit.amax || emit.column_sums {
                            round_to(isa, emit.dtype, values);
                        }
                        buffered = &row_buffer[..buffered_len];
                    }
                    next_row =
                        prefetched_input.map_or(PrefetchStream::idle(buffered), |input| input.prefetch_stream(row_end));
                }
            }
            let values = &buffered[buffered_len - columns..];

            // Cast the row, or the row of tiles that it completes.
            let mut row_amax = None;
            let is_last_row = row + 1 == outputs.rows.end;
            for QuantizedOutput { caster, codes, scales } in outputs.quantized.iter_mut().flatten() {
                match *caster {
                    Caster::PerTensor { codec, scale } => {
                        row_amax = Some(cast_row(isa, codec, values, scale, take(codes, columns), next_row));
                    }
                    Caster::Tiles { caster, tile_rows, scale_row_bytes } => {
                        let ready_rows = row_in_task % tile_rows + 1;
                        if ready_rows == tile_rows || is_last_row {
                            let ready = &buffered[buffered_len - ready_rows * columns..];
                            let codes = take(codes, ready.len());
                            caster.cast(ready, codes, take(scales, scale_row_bytes), tile_scales, next_row);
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
