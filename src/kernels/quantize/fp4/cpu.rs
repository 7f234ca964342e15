//! The CPU's casts to FP4. Each copy takes a pass of its own, in which a task widens one row of tiles at a time.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};

use super::{HADAMARD_SIGNS, HADAMARD_SIZE, NVFP4_MAX, Problem, RandomNumbers, RowIdentity, e2m1};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{
    F, Floats, Lanes, MAX_LANES, Span, U, dispatch, for_lanes, round_to, scratch_length, split_scratch, take,
};
use crate::kernels::quantize::ScaleType;
use crate::kernels::quantize::codec::{Codec, e8m0_rounded_up, inverse_of_e8m0, per_tensor_scale};
use crate::kernels::quantize::rows::{RowOfTiles, largest_finite};
use crate::kernels::random::cpu::{COUNTER_BYTES, fill_with_words};
use crate::kernels::tokens::TokenIndex;
use crate::tensor::{DType, RowForm, ScaleLayout, ScaledCodes};

/// A multiple of every tile's height.
const ROWS_PER_TASK: usize = 32;
/// Rows are padded to a multiple of this in scratch memory, which is a multiple of every tile's width.
const PADDED_COLUMNS: usize = 32;
/// The random bytes that the widest vectors make at once.
const RANDOM_BYTES_PER_STEP: usize = MAX_LANES * COUNTER_BYTES;

/// Rows at whose start the tiles restart: a group, a shard or the whole matrix.
#[derive(Clone, Copy)]
struct Part {
    group: usize,
    length: usize,
    /// From `first_row` of the input on, it has `consecutive_rows` of every `rows_per_turn`.
    first_row: usize,
    consecutive_rows: usize,
    rows_per_turn: usize,
    /// Its first row of scales.
    first_tile: usize,
}

impl Part {
    fn consecutive(group: usize, rows: Range<usize>, first_tile: usize) -> Self {
        let length = rows.len();
        Self { group, length, first_row: rows.start, consecutive_rows: length, rows_per_turn: length, first_tile }
    }

    fn input_row(self, index: usize) -> usize {
        self.first_row + index / self.consecutive_rows * self.rows_per_turn + index % self.consecutive_rows
    }

    /// The first row of each task.
    fn task_starts(self) -> impl Iterator<Item = usize> + Send {
        (0..self.length).step_by(ROWS_PER_TASK)
    }
}

/// The parts of a copy with these rows, whose tiles are `tile_rows` tall.
fn parts_of(problem: Problem<'_>, row_form: RowForm, tile_rows: usize) -> Result<Vec<Part>> {
    if let Some(groups) = problem.groups {
        let layout = ScaleLayout::Tiles { rows: tile_rows, columns: 1 };
        let groups = groups.to_host()?.into_iter();
        return Ok(groups
            .map(|group| Part::consecutive(group.index, group.rows.clone(), group.scale_rows(layout).start))
            .collect());
    }
    let Some(shards) = problem.shards().filter(|_| row_form != RowForm::Unchanged) else {
        return Ok(vec![Part::consecutive(0, 0..problem.input.shape().rows(), 0)]);
    };
    let rows_per_turn = shards.consecutive_rows.iter().sum();
    let mut parts = Vec::new();
    let mut first_row = 0;
    let mut first_tile = 0;
    for (&consecutive_rows, length) in shards.consecutive_rows.iter().zip(shards.lengths()) {
        parts.push(Part { group: 0, length, first_row, consecutive_rows, rows_per_turn, first_tile });
        first_row += consecutive_rows;
        first_tile += length.div_ceil(tile_rows);
    }
    Ok(parts)
}

/// Reads the input's rows as f32, padded with zeros to `stride`.
#[derive(Clone, Copy)]
struct RowReader<'a> {
    isa: Isa,
    floats: Floats<'a>,
    dtype: DType,
    columns: usize,
    stride: usize,
}

impl<'a> RowReader<'a> {
    fn new(isa: Isa, problem: Problem<'a>) -> Self {
        let input = problem.input;
        let columns = input.shape().columns();
        let stride = columns.next_multiple_of(PADDED_COLUMNS);
        Self { isa, floats: Floats::of(isa, input), dtype: input.dtype(), columns, stride }
    }

    /// Fills `to` with the rows of `part` from `first` on, and with zeros past its end.
    fn read(self, part: Part, first: usize, to: &mut [f32]) {
        for (index, row) in (first..).zip(to.chunks_mut(self.stride)) {
            let (values, padding) = row.split_at_mut(if index < part.length { self.columns } else { 0 });
            if !values.is_empty() {
                self.floats.read(part.input_row(index) * self.columns, values);
            }
            padding.fill(0.0);
        }
    }

    /// Takes each run of rows through the Hadamard transform.
    fn transform(self, rows: &mut [f32]) {
        let stride = self.stride;
        dispatch!(self.isa, |s| for run in rows.chunks_exact_mut(HADAMARD_SIZE * stride) {
            for_lanes!(s, stride, |at| transform_columns(at, run, stride));
        });
        if self.dtype == DType::BF16 {
            round_to(self.isa, DType::BF16, rows);
        }
    }
}

/// The fast Walsh-Hadamard transform of one vector's columns. The GPU adds in the same order.
#[inline(always)]
fn transform_columns<S: Lanes, const FULL: bool>(at: Span<S, FULL>, run: &mut [f32], stride: usize) {
    let mut values = [F::all(at.s, 0.0); HADAMARD_SIZE];
    for (row, value) in values.iter_mut().enumerate() {
        *value = at.load(&run[row * stride..]) * if HADAMARD_SIGNS >> row & 1 == 1 { -0.25 } else { 0.25 };
    }
    butterflies::<S, 1>(&mut values);
    butterflies::<S, 2>(&mut values);
    butterflies::<S, 4>(&mut values);
    butterflies::<S, 8>(&mut values);
    for (row, value) in values.into_iter().enumerate() {
        at.store(&mut run[row * stride..], value);
    }
}

#[inline(always)]
fn butterflies<S: Lanes, const DISTANCE: usize>(values: &mut [F<S>; HADAMARD_SIZE]) {
    for pair in 0..HADAMARD_SIZE / 2 {
        let low = pair / DISTANCE * 2 * DISTANCE + pair % DISTANCE;
        let [first, second] = [values[low], values[low + DISTANCE]];
        values[low] = first + second;
        values[low + DISTANCE] = first - second;
    }
}

pub fn measure(cpu: Cpu<'_>, problem: Problem<'_>, amaxes: &mut [f32]) -> Result<()> {
    let reader = RowReader::new(cpu.isa, problem);
    let parts = parts_of(problem, problem.cast.format.columnwise_rows, problem.block_length())?;
    if reader.columns == 0 {
        return Ok(());
    }
    let found: Vec<_> = amaxes.iter().map(|_| AtomicU32::new(0)).collect();
    // Floats that are not negative have the order of their bits.
    let raise = |index: usize, values: &[f32]| {
        found[index].fetch_max(largest_finite(cpu.isa, values).to_bits(), Ordering::Relaxed);
    };
    let tasks = parts.iter().flat_map(|&part| part.task_starts().map(move |first| (part, first)));
    let run_length = HADAMARD_SIZE * reader.stride;
    cpu.for_each_with_scratch(problem.input.shape().elements(), run_length, tasks, |(part, first), scratch| {
        let run = &mut scratch[..run_length];
        for first in (first..part.length.min(first + ROWS_PER_TASK)).step_by(HADAMARD_SIZE) {
            reader.read(part, first, run);
            raise(part.group, run);
            if problem.needs_hadamard() {
                reader.transform(run);
                raise(problem.group_count() + part.group, run);
            }
        }
    })?;
    for (amax, found) in amaxes.iter_mut().zip(found) {
        *amax = f32::from_bits(found.into_inner());
    }
    Ok(())
}

/// Writes one copy.
pub fn cast(cpu: Cpu<'_>, problem: Problem<'_>, copy: &mut ScaledCodes) -> Result<()> {
    let ScaleLayout::Tiles { rows: tile_rows, columns: tile_columns } = copy.layout else {
        unreachable!("FP4 always has blocks")
    };
    let parts = parts_of(problem, copy.row_form, tile_rows)?;
    let mut tensor_scales = vec![1.0; problem.group_count()];
    if let (Some(amaxes), Some(inverses)) = (problem.amaxes_for(copy.row_form)?, &mut copy.tensor_scale) {
        for ((scale, inverse), &amax) in tensor_scales.iter_mut().zip(inverses.host_mut::<f32>()?).zip(amaxes.host()) {
            *scale = per_tensor_scale(amax, NVFP4_MAX);
            *inverse = 1.0 / *scale;
        }
    }
    let caster = Caster {
        reader: RowReader::new(cpu.isa, problem),
        row_form: copy.row_form,
        tile_rows,
        tile_columns,
        scale_type: problem.cast.format.scale,
        tensor_scales,
        random_numbers: problem.random_numbers(),
    };
    if caster.reader.columns == 0 {
        return Ok(());
    }

    let tasks = caster.tasks(&parts, copy.codes.host_mut()?, copy.scales.host_mut()?);
    let lengths = caster.scratch_lengths();
    cpu.for_each_with_scratch(
        problem.input.shape().elements(),
        scratch_length(&lengths),
        tasks.into_iter(),
        |task, scratch| {
            caster.run_task(task, Scratch::new(scratch, lengths));
        },
    )
}

/// The rows of `part` from `first` on, and their share of the outputs.
struct Task<'a> {
    part: Part,
    first: usize,
    codes: &'a mut [u8],
    scales: &'a mut [u8],
}

/// One thread's scratch memory.
struct Scratch<'a> {
    /// One row of tiles.
    values: &'a mut [f32],
    /// Each tile's amax, and then what its values are multiplied by.
    factors: &'a mut [f32],
    /// One row's codes, before they are packed.
    codes: &'a mut [u8],
    /// One row's random bytes.
    random: &'a mut [u8],
    /// Philox's output for a range of global columns.
    random_words: &'a mut [f32],
}

impl<'a> Scratch<'a> {
    fn new(memory: &'a mut [f32], lengths: [usize; 5]) -> Self {
        let [values, factors, codes, random, random_words] = split_scratch(memory, lengths);
        Self { values, factors, codes: cast_slice_mut(codes), random: cast_slice_mut(random), random_words }
    }
}

/// What all tasks of one copy share.
struct Caster<'a> {
    reader: RowReader<'a>,
    row_form: RowForm,
    tile_rows: usize,
    tile_columns: usize,
    scale_type: ScaleType,
    /// NVFP4's `S` for each group.
    tensor_scales: Vec<f32>,
    random_numbers: Option<&'a RandomNumbers>,
}

impl Caster<'_> {
    fn row_bytes(&self) -> usize {
        self.reader.columns.div_ceil(2)
    }

    fn scales_per_row(&self) -> usize {
        self.reader.columns.div_ceil(self.tile_columns)
    }

    /// The floats in each field of a [`Scratch`].
    fn scratch_lengths(&self) -> [usize; 5] {
        let stride = self.reader.stride;
        let row_of_bytes = stride / size_of::<f32>();
        // A range of columns may start and end inside a step.
        let random_words = (stride + 2 * RANDOM_BYTES_PER_STEP) / size_of::<f32>();
        [self.tile_rows * stride, stride / self.tile_columns, row_of_bytes, row_of_bytes, random_words]
    }

    fn tasks<'b>(&self, parts: &[Part], mut codes: &'b mut [u8], mut scales: &'b mut [u8]) -> Vec<Task<'b>> {
        let is_padded = self.row_form != RowForm::Unchanged;
        let mut tasks = Vec::new();
        let mut next_tile = 0;
        for &part in parts {
            // There may be a spare tile between two groups.
            let spare_tiles = part.first_tile - next_tile;
            take(&mut scales, spare_tiles * self.scales_per_row());
            if is_padded {
                take(&mut codes, spare_tiles * self.tile_rows * self.row_bytes());
            }
            next_tile = part.first_tile + part.length.div_ceil(self.tile_rows);

            for first in part.task_starts() {
                let input_rows = ROWS_PER_TASK.min(part.length - first);
                let tiles = input_rows.div_ceil(self.tile_rows);
                let rows = if is_padded { tiles * self.tile_rows } else { input_rows };
                let codes = take(&mut codes, rows * self.row_bytes());
                tasks.push(Task { part, first, codes, scales: take(&mut scales, tiles * self.scales_per_row()) });
            }
        }
        tasks
    }

    fn run_task(&self, task: Task<'_>, mut scratch: Scratch<'_>) {
        let Task { part, first, codes, scales } = task;
        let tile_codes = codes.chunks_mut(self.tile_rows * self.row_bytes());
        for (tile, (codes, scales)) in tile_codes.zip(scales.chunks_mut(self.scales_per_row())).enumerate() {
            let first = first + tile * self.tile_rows;
            self.reader.read(part, first, scratch.values);
            if self.row_form == RowForm::Hadamard {
                self.reader.transform(scratch.values);
            }
            self.find_scales(self.tensor_scales[part.group], &mut scratch, scales);
            for (row, codes) in codes.chunks_mut(self.row_bytes()).enumerate() {
                if let Some(numbers) = self.random_numbers {
                    // A row of padding takes the numbers of the last real one.
                    self.draw(numbers, part, (first + row).min(part.length - 1), &mut scratch);
                }
                self.encode_row(row, &mut scratch, codes);
            }
        }
    }

    /// Stores the `scales` of the row of tiles in `scratch`, and leaves their factors there.
    fn find_scales(&self, tensor_scale: f32, scratch: &mut Scratch<'_>, scales: &mut [u8]) {
        let tiles = RowOfTiles { rows: scratch.values, columns: self.reader.stride, tile_columns: self.tile_columns };
        let factors = &mut *scratch.factors;
        dispatch!(self.reader.isa, |s| {
            tiles.measure::<_, true>(s, 0.0, factors);
            for_lanes!(s, scales.len(), |at| {
                let BlockScales { bytes, factor } = BlockScales::new(self.scale_type, tensor_scale, at.load(factors));
                at.write(scales, bytes.1, Lanes::narrow_u8);
                at.store(factors, factor);
            });
        });
    }

    /// Fills `scratch.random` for the row at `index` of `part`.
    fn draw(&self, numbers: &RandomNumbers, part: Part, index: usize, scratch: &mut Scratch<'_>) {
        let TokenIndex { sample, position } = match numbers.rows {
            RowIdentity::Tokens(tokens) => tokens.locate(part.input_row(index)),
            RowIdentity::InGroup { first_group } => TokenIndex { sample: first_group + part.group, position: index },
        };
        let step = numbers.step.as_ref().map_or(0, |step| step.host()[0]);
        let all_columns = numbers.column_ranges.is_empty().then_some(0..self.reader.columns);
        let mut random = &mut *scratch.random;
        for range in numbers.column_ranges.iter().cloned().chain(all_columns) {
            let offset = range.start % COUNTER_BYTES;
            let byte_count = (offset + range.len()).next_multiple_of(RANDOM_BYTES_PER_STEP);
            let words = &mut scratch.random_words[..byte_count / size_of::<f32>()];
            let counter = [(range.start / COUNTER_BYTES) as u32, position as u32, sample as u32, step];
            dispatch!(self.reader.isa, |s| fill_with_words(s, numbers.key, counter, words));
            take(&mut random, range.len()).copy_from_slice(&cast_slice(words)[offset..][..range.len()]);
        }
    }

    fn encode_row(&self, row: usize, scratch: &mut Scratch<'_>, packed: &mut [u8]) {
        let Scratch { values, factors, codes, random, .. } = scratch;
        let values = &values[row * self.reader.stride..][..self.reader.stride];
        let is_stochastic = self.random_numbers.is_some();
        let tile_shift = self.tile_columns.ilog2();
        // Transformer Engine's NVFP4 gives a negative zero the code of zero, and torchao's MXFP4 keeps its sign. Adding
        // zero does the first, and adding negative zero changes nothing.
        let zero = if self.scale_type == ScaleType::E4M3 { 0.0 } else { -0.0 };
        dispatch!(self.reader.isa, |s| {
            for_lanes!(s, values.len(), |at| {
                let factor =
                    if tile_shift == 0 { at.load(factors) } else { F::all(s, factors[at.start >> tile_shift]) };
                let random = if is_stochastic { Some(U(s, at.read(random, Lanes::widen_u8))) } else { None };
                at.write(codes, e2m1::encode(at.load(values) * factor + zero, random).1, Lanes::narrow_u8);
            });
            e2m1::pack(s, codes, packed);
        });
    }
}

/// The scales of one vector of blocks.
struct BlockScales<S: Lanes> {
    /// As they are stored.
    bytes: U<S>,
    /// What the blocks' values are multiplied by.
    factor: F<S>,
}

impl<S: Lanes> BlockScales<S> {
    #[inline(always)]
    fn new(scale_type: ScaleType, tensor_scale: f32, amaxes: F<S>) -> Self {
        const E4M3_NAN: u32 = 0x7f;
        const E8M0_NAN: u32 = 0xff;
        let s = amaxes.0;
        let is_finite = amaxes.lt(f32::INFINITY);
        if scale_type == ScaleType::E4M3 {
            let codec = Codec::of(DType::E4M3);
            let bytes = codec.encode_finite(amaxes, F::all(s, tensor_scale * (1.0 / e2m1::LARGEST)));
            let factor = (F::all(s, 1.0) / (codec.decode(bytes) * (1.0 / tensor_scale))).min(f32::MAX);
            return Self { bytes: is_finite.select_bits(bytes, E4M3_NAN), factor: is_finite.select(factor, f32::NAN) };
        }
        let bytes = if scale_type == ScaleType::E8M0RoundedDown {
            // The largest code has the exponent 2.
            (amaxes.bits() >> 23).max(2) - 2
        } else {
            e8m0_rounded_up(amaxes * (1.0 / e2m1::LARGEST))
        };
        let bytes = is_finite.select_bits(bytes, E8M0_NAN);
        Self { bytes, factor: inverse_of_e8m0(bytes) }
    }
}
