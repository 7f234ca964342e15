//! Allocates the Hopper GEMM's results, and fills in its argument.

use super::OperandFormat;
use super::tiling::Tiling;
use crate::device::{Cuda, HOPPER, Launch, TensorMap, TensorMapSizes, TmaBox};
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array};
use crate::kernels::cuda::kernel_argument;
use crate::kernels::gemm::cuda::{Gemm, GemmCall, TensorCoreOperand};
use crate::kernels::gemm::{GemmOperand, GemmOutput};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cuda::{PreparedEmit, allocate_transposed, prepare};
use crate::tensor::{DType, Tensor};

const FILE: &str = "gemm_hopper";
/// Enough for either tile width, as `GemmSharedMemory` in `cuda/gemm_hopper.cuh` asserts.
const SHARED_BYTES: usize = 222 << 10;
/// Each writes a row of column sums for each row of tiles.
const EPILOGUE_WARPS: usize = 3;
/// A slab of an operand has this many rows of this many bytes.
const SLAB_SIZE: usize = 128;
/// What a slab's address in shared memory must be a multiple of.
const SLAB_ALIGNMENT: usize = 1024;

// `cuda/gemm_hopper.cuh` and `cuda/gemm_hopper.cu` describe the fields.
kernel_argument! {
    struct HopperGemm {
        a_map: TensorMap,
        b_map: TensorMap,
        gemm: Gemm,
        groups: args::Groups,
        emit: args::Emit,
        epilogue: i64,
        activation: args::Formula,
        preactivation: Array,
        transposed_a: Array,
        accumulation: i64,
        multicasts: i64,
    }

    struct TransposeGroups {
        input: Array,
        output: Array,
        columns: usize,
        row_tiles: usize,
        groups: args::Groups,
    }
}

/// How the main loop accumulates. The variants are in the order of CUDA's `enum Accumulation`.
enum Accumulation {
    HalfPrecision,
    Fp8FastAccum,
    Fp8Promoted,
    Fp8BlockScaled,
    Mxfp8,
}

/// What follows the rounding. The variants are in the order of CUDA's `enum EpilogueKind`.
enum EpilogueKind {
    Store,
    Emit,
    ActivationForward,
    ActivationBackward,
}

impl GemmCall<'_> {
    fn accumulation(self) -> Accumulation {
        match self.problem.a.hopper_format() {
            Some(OperandFormat::Mxfp8) => Accumulation::Mxfp8,
            Some(OperandFormat::Fp8BlockScaled) => Accumulation::Fp8BlockScaled,
            Some(OperandFormat::Fp8PerTensor) if self.problem.has_fast_accum => Accumulation::Fp8FastAccum,
            Some(OperandFormat::Fp8PerTensor) => Accumulation::Fp8Promoted,
            Some(OperandFormat::HalfPrecision) | None => Accumulation::HalfPrecision,
        }
    }

    fn epilogue_kind(self, emit: &Emit) -> EpilogueKind {
        if self.epilogue.activation.is_some() {
            EpilogueKind::ActivationForward
        } else if self.epilogue.activation_backward.is_some() {
            EpilogueKind::ActivationBackward
        } else if self.epilogue.residual.is_some() || emit.cast.is_some() || emit.amax {
            EpilogueKind::Emit
        } else {
            EpilogueKind::Store
        }
    }

    pub(super) fn launch_hopper(
        self,
        tiling: Tiling,
        sm_count: usize,
        output: &Tensor,
        emit: &Emit,
    ) -> Result<GemmOutput> {
        let Self { cuda, problem, epilogue, .. } = self;
        let PreparedEmit { emitted, outputs } = self.prepare_results(output, emit)?;
        let transposed_a = self.codes_to_transpose().map(|fp8| allocate_transposed(&fp8.codes)).transpose()?;

        let groups = self.groups_argument();
        let weight_rows = problem.b.elements().shape().rows();
        let weights = args::Groups { offsets: Array::NONE, rows: weight_rows, ..groups };
        let a = self.for_hopper(problem.a, groups)?;
        let b = self.for_hopper(problem.b, if problem.a.is_k_major { weights } else { groups })?;

        let activation = epilogue.activation.or(epilogue.activation_backward.map(|step| step.activation));
        let arguments = HopperGemm {
            a_map: operand_map(cuda, &a)?,
            b_map: operand_map(cuda, &b)?,
            gemm: self.argument(Some(output)),
            groups,
            emit: outputs,
            epilogue: self.epilogue_kind(emit) as i64,
            activation: activation.map(args::Formula::from).unwrap_or_default(),
            preactivation: epilogue.activation_backward.map(|step| step.preactivation).into(),
            transposed_a: transposed_a.as_ref().into(),
            accumulation: self.accumulation() as i64,
            multicasts: tiling.multicasts.into(),
        };
        let kernel = format!("tiles_{}", tiling.tile_n);
        let blocks = self.tiled_output().blocks(tiling, sm_count);
        cuda.launch(Launch::on_hopper(FILE, &kernel, blocks, SHARED_BYTES), &arguments)?;
        Ok(GemmOutput { emitted, preactivation: epilogue.activation.map(|_| output.clone()), transposed_a })
    }

    /// With an activation, `output` is its input and the dense result is a new tensor. Otherwise it is that result.
    fn prepare_results(self, output: &Tensor, emit: &Emit) -> Result<PreparedEmit> {
        let wants_transposed = false;
        if let Some(activation) = self.epilogue.activation {
            return prepare(self.cuda, &activation.output_shape(output.shape())?, emit, wants_transposed);
        }
        let cast_and_amax = Emit { dense: false, column_sums: false, ..emit.clone() };
        let mut prepared = prepare(self.cuda, output.shape(), &cast_and_amax, wants_transposed)?;
        if emit.dense {
            prepared.outputs.dense = output.into();
            prepared.emitted.operand.dense = Some(output.clone());
        }
        if emit.column_sums {
            let shape = [self.tiled_output().m_tiles * EPILOGUE_WARPS, self.problem.n];
            let partial_sums = Tensor::empty(self.cuda.device, &shape, DType::F32)?;
            prepared.outputs.partial_sums = (&partial_sums).into();
            prepared.emitted.column_sums = Some(partial_sums);
        }
        Ok(prepared)
    }

    /// A plain GEMM is one group.
    fn groups_argument(self) -> args::Groups {
        let problem = self.problem;
        let rows = if problem.a.is_k_major { problem.m } else { problem.k };
        let whole = args::Groups { offsets: Array::NONE, count: 1, rows, fault: self.cuda.into() };
        problem.groups.map_or(whole, |groups| groups.argument(self.cuda))
    }

    /// `groups` divide the operand's rows. They need a transpose of their own, in which each has whole k-blocks.
    fn for_hopper(self, operand: GemmOperand<'_>, groups: args::Groups) -> Result<TensorCoreOperand> {
        let cuda = self.cuda;
        if self.problem.groups.is_none() || operand.scaled_codes().is_none() || operand.is_k_major {
            return operand.for_tensor_cores(cuda);
        }
        let codes = operand.elements();
        let columns = codes.shape().columns();
        let row_tiles = groups.rows / SLAB_SIZE + groups.count;
        let transposed = Tensor::empty(cuda.device, &[columns, row_tiles * SLAB_SIZE], codes.dtype())?;
        let launch = Launch {
            target: HOPPER,
            threads: 128,
            shared_bytes: SLAB_SIZE * SLAB_SIZE + SLAB_ALIGNMENT,
            ..Launch::new(FILE, "transpose_groups", row_tiles * columns.div_ceil(SLAB_SIZE))
        };
        let output = Array::from(&transposed);
        cuda.launch(launch, &TransposeGroups { input: codes.into(), output, columns, row_tiles, groups })?;
        Ok(TensorCoreOperand { elements: transposed, is_k_major: true })
    }
}

/// A box is 128 bytes wide. It has 128 rows along `m` or `n` if the operand is K-major, and else 64 along `k`.
fn operand_map(cuda: Cuda<'_>, operand: &TensorCoreOperand) -> Result<TensorMap> {
    let tensor = &operand.elements;
    let element_size = tensor.dtype().size();
    let sizes = TensorMapSizes { columns: tensor.shape().columns(), rows: tensor.shape().rows(), planes: 1 };
    let rows = if operand.is_k_major { SLAB_SIZE } else { SLAB_SIZE / 2 };
    cuda.gpu.tensor_map(tensor.address(), element_size, sizes, TmaBox { columns: SLAB_SIZE / element_size, rows })
}
