//! Launches `cuda/quantize_fp4.cu`, which describes the arguments' fields.

use super::cuda_widen::transposed_row_bytes;
use super::{NVFP4_MAX, Problem, RandomNumbers, RowIdentity};
use crate::device::{Cuda, Launch};
use crate::error::{Result, ensure};
use crate::kernels::cuda::args::{self, Array};
use crate::kernels::cuda::kernel_argument;
use crate::kernels::gemm_rule;
use crate::kernels::groups::Groups;
use crate::kernels::quantize::scale_layouts::SwizzledSize;
use crate::kernels::quantize::{self, BlockShape, CastFormat, ScaleType, Scaling};
use crate::tensor::{DType, RowForm, ScaledCodes, Tensor};

const FILE: &str = "quantize_fp4";
/// The tile that one block takes.
const TILE_ROWS: usize = 64;
const TILE_COLUMNS: usize = 128;
const MAX_COLUMN_RANGES: usize = 32;
/// The kernels hold rows and columns in 32 bits.
const MAX_SIZE: usize = 1 << 30;

kernel_argument! {
    struct RowShards {
        count: usize,
        repeats: usize,
        long_count: usize,
        long_rows: usize,
        short_rows: usize,
    }

    struct Fp4Input {
        values: Array,
        columns: usize,
        groups: args::Groups,
        shards: RowShards,
        block_length: usize,
    }

    struct MeasureFp4 {
        input: Fp4Input,
        amaxes: Array,
        hadamard_amaxes: Array,
    }

    #[derive(Default)]
    struct Fp4Pass {
        is_wanted: i64,
        codes: Array,
        scales: Array,
        transposed: Array,
        transposed_row_bytes: usize,
        swizzled_scales: Array,
        blocks_per_line: usize,
        amaxes: Array,
        tensor_scales: Array,
        is_padded: i64,
        has_hadamard: i64,
    }

    #[derive(Default)]
    struct RandomBytes {
        is_used: i64,
        philox: args::PhiloxState,
        tokens: args::Tokens,
        first_group: usize,
        range_ends: [i64; MAX_COLUMN_RANGES],
        range_shifts: [i64; MAX_COLUMN_RANGES],
    }

    struct CastFp4 {
        input: Fp4Input,
        rowwise: Fp4Pass,
        columnwise: Fp4Pass,
        scale_dtype: i64,
        rounds_scales_down: i64,
        has_square_tiles: i64,
        random: RandomBytes,
    }
}

impl Problem<'_> {
    fn argument(self, cuda: Cuda<'_>) -> Result<Fp4Input> {
        let shape = self.input.shape();
        let fits = shape.rows().max(shape.columns()) <= MAX_SIZE;
        ensure!(fits, Shape, "quantize", "the shape is {shape}; a GPU casts up to {MAX_SIZE} rows and columns to FP4");
        let all_rows = [shape.rows()];
        let rows = self.shards().map_or(&all_rows[..], |shards| &shards.consecutive_rows);
        let shards = RowShards {
            count: rows.len(),
            repeats: self.shards().map_or(1, |shards| shards.repeats),
            long_count: rows.iter().take_while(|&&count| count == rows[0]).count(),
            long_rows: rows[0],
            short_rows: rows[rows.len() - 1],
        };
        Ok(Fp4Input {
            values: self.input.into(),
            columns: shape.columns(),
            groups: Groups::optional_argument(self.groups, cuda),
            shards,
            block_length: self.block_length(),
        })
    }

    fn launch(self, kernel: &str) -> Launch<'_> {
        Launch::new(FILE, kernel, self.row_tiles(TILE_ROWS) * self.input.shape().columns().div_ceil(TILE_COLUMNS))
    }

    /// The pass that writes the codes and scales of `copy`.
    fn pass_for(self, copy: &ScaledCodes) -> Result<Fp4Pass> {
        Ok(Fp4Pass {
            is_wanted: 1,
            codes: Array::from(&copy.codes),
            scales: Array::from(&copy.scales),
            amaxes: self.amaxes_for(copy.row_form)?.as_ref().into(),
            tensor_scales: copy.tensor_scale.as_ref().into(),
            is_padded: (copy.row_form != RowForm::Unchanged).into(),
            has_hadamard: (copy.row_form == RowForm::Hadamard).into(),
            ..Fp4Pass::default()
        })
    }
}

impl RandomBytes {
    fn new(numbers: &RandomNumbers) -> Result<Self> {
        let range_count = numbers.column_ranges.len();
        ensure!(
            range_count <= MAX_COLUMN_RANGES,
            Config,
            "quantize",
            "the linear has {range_count} segments; stochastic rounding on a GPU takes up to {MAX_COLUMN_RANGES}"
        );
        let mut random = Self {
            is_used: 1,
            philox: args::PhiloxState { key: numbers.key.0, step: numbers.step.as_ref().into() },
            range_ends: [i64::MAX; MAX_COLUMN_RANGES],
            ..Self::default()
        };
        match numbers.rows {
            RowIdentity::Tokens(tokens) => random.tokens = tokens.into(),
            RowIdentity::InGroup { first_group } => random.first_group = first_group,
        }
        let mut local_column = 0;
        for (index, range) in numbers.column_ranges.iter().enumerate() {
            random.range_shifts[index] = range.start as i64 - local_column;
            local_column += range.len() as i64;
            random.range_ends[index] = local_column;
        }
        Ok(random)
    }
}

pub fn measure(cuda: Cuda<'_>, problem: Problem<'_>, amaxes: &Tensor) -> Result<()> {
    let group_count = problem.group_count();
    let hadamard_amaxes =
        problem.needs_hadamard().then(|| amaxes.leading_rows(group_count..2 * group_count)).transpose()?;
    let arguments = MeasureFp4 {
        input: problem.argument(cuda)?,
        amaxes: amaxes.into(),
        hadamard_amaxes: hadamard_amaxes.as_ref().into(),
    };
    cuda.launch(problem.launch("measure_fp4"), &arguments)
}

/// Writes `copies`. If the GPU multiplies FP4, they also get their swizzled scales and their transposed codes.
pub fn cast(cuda: Cuda<'_>, problem: Problem<'_>, copies: &mut [ScaledCodes]) -> Result<()> {
    let cast = problem.cast;
    let format = cast.format;
    let shape = problem.input.shape();
    let block_length = problem.block_length();
    let is_for_tensor_cores = problem.groups.is_none() && gemm_rule::reads_swizzled_scales(cuda, format);
    let swizzle = |pass: &mut Fp4Pass, lines: usize, k: usize| -> Result<Option<Tensor>> {
        let size = SwizzledSize { lines, blocks: k.div_ceil(block_length) };
        let scales = size.allocate_with_zero_padding(cuda.device, format.scale.dtype())?;
        pass.swizzled_scales = Array::from(&scales);
        pass.blocks_per_line = size.blocks;
        Ok(Some(scales))
    };

    let mut rowwise = Fp4Pass::default();
    if cast.usage.rowwise || format.has_one_copy() {
        let copy = &mut copies[0];
        rowwise = problem.pass_for(copy)?;
        if is_for_tensor_cores {
            copy.swizzled_scales.rowwise = swizzle(&mut rowwise, shape.rows(), shape.columns())?;
        }
    }

    let mut columnwise = Fp4Pass::default();
    if let Some(copy) = copies.last_mut().filter(|_| cast.usage.columnwise) {
        let wants_transposed = is_for_tensor_cores && cast.may_transpose;
        if !format.has_one_copy() {
            columnwise = problem.pass_for(copy)?;
        } else if wants_transposed {
            // The other pass writes the shared copy, and this one gives the same values once more.
            columnwise = Fp4Pass { is_wanted: 1, amaxes: rowwise.amaxes, ..Fp4Pass::default() };
        }
        if wants_transposed {
            let rows = copy.codes.shape().rows();
            copy.swizzled_scales.columnwise = swizzle(&mut columnwise, shape.columns(), rows)?;
            // The kernel may leave the second half of a row's last 16 bytes unwritten.
            let allocate = if rows.is_multiple_of(32) { Tensor::empty } else { Tensor::zeros };
            let transposed = allocate(cuda.device, &[shape.columns(), transposed_row_bytes(rows)], DType::E2M1X2)?;
            columnwise.transposed = Array::from(&transposed);
            columnwise.transposed_row_bytes = transposed_row_bytes(rows);
            copy.transposed = Some(transposed);
        }
    }

    let arguments = CastFp4 {
        input: problem.argument(cuda)?,
        rowwise,
        columnwise,
        scale_dtype: format.scale.dtype() as i64,
        rounds_scales_down: (format.scale == ScaleType::E8M0RoundedDown).into(),
        has_square_tiles: format.has_one_copy().into(),
        random: problem.random_numbers().map(RandomBytes::new).transpose()?.unwrap_or_default(),
    };
    if shape.elements() > 0 {
        return cuda.launch(problem.launch("cast_fp4"), &arguments);
    }

    // A shard without tokens has no tile to write its tensor scales, but a gathered tensor takes them from it.
    for copy in copies.iter_mut().filter(|_| problem.groups.is_none()) {
        if let Some(amax) = problem.amaxes_for(copy.row_form)? {
            let scaling = Scaling::PerTensor { amax: Some(amax.clone()), target_max: NVFP4_MAX };
            let per_tensor = CastFormat::new(DType::E4M3, BlockShape::Tensor, ScaleType::F32);
            copy.tensor_scale = Some(quantize::cast_rowwise(cuda.device, &amax, per_tensor, scaling)?.scales);
        }
    }
    Ok(())
}
