//! Our kernel for sm_90a, which can also take the activation and the next cast.

use super::Call;
use super::portable::FEW_ROWS;
use super::tiling::{Tiling, WIDTHS};
use crate::device::{GemmKernel, HOPPER, Launch, TensorMap, Verdict};
use crate::error::Result;
use crate::kernels::activation::cuda::FORMULA_WORDS;
use crate::kernels::cuda::{padded, suits_tma, with_maps, words};
use crate::kernels::gemm::{Epilogue, GemmOperand, Multiplied, Problem, activate_and_cast};
use crate::kernels::probe;
use crate::kernels::quantize::cuda::prepare;
use crate::kernels::quantize::{Cast, Emit, Emitted, Scaling};
use crate::tensor::{DType, ScaleLayout, Tensor};

/// Ragged in rows and depth. One block takes all of its tiles, and so goes round the stages more than once. Gates need
/// this many columns.
const PROBE: [usize; 3] = [136, 256, 4 * 128 + 16];

/// In the order of `enum Kind`.
#[derive(Clone, Copy, PartialEq)]
enum Summing {
    HalfPrecision,
    Fast,
    Promoted,
    Blocks,
}

impl GemmOperand<'_> {
    /// Whether it has block scales, if the kernel can read it.
    fn form_on_hopper(self) -> Option<bool> {
        let Some(fp8) = self.codes() else {
            return (matches!(self.tensor().dtype(), DType::BF16 | DType::F16) && suits_tma(self.tensor()))
                .then_some(false);
        };
        // A transposed copy is aligned.
        let is_readable = fp8.restarts.is_none() && (!self.is_k_major || suits_tma(&fp8.codes));
        let ScaleLayout::Tiles { rows, columns } = fp8.layout else { return is_readable.then_some(false) };
        let tile = if self.is_k_major { [rows, columns] } else { [columns, rows] };
        (is_readable && matches!(tile, [1 | 128, 128]) && fp8.scales.dtype() == DType::F32).then_some(true)
    }
}

impl Call<'_> {
    pub(super) fn suits_hopper(self, output: &Tensor) -> bool {
        let Problem { a: left, b: right, m: rows, n: columns, k: depth, .. } = self.problem;
        let Epilogue { accumulate: addend, bias, residual, .. } = self.epilogue;
        let dtypes = [left, right].map(|factor| factor.tensor().dtype());
        let form = left.form_on_hopper();
        self.cuda.gpu.capability == HOPPER
            && (rows > FEW_ROWS || !right.is_k_major)
            && (1..1 << 30).contains(&depth)
            && columns.is_multiple_of(8)
            && form.is_some()
            && form == right.form_on_hopper()
            && (dtypes[0] == dtypes[1] || left.codes().and(right.codes()).is_some())
            && [Some(output), addend, bias, residual].into_iter().flatten().all(suits_tma)
    }

    fn is_gated(self) -> bool {
        self.epilogue.activation.is_some_and(|activation| activation.is_gated())
    }

    /// Whether there is an activation or a cast, and the kernel can do all of `emit`.
    pub(super) fn can_fuse(self, emit: &Emit) -> bool {
        let Epilogue { activation, residual, .. } = self.epilogue;
        let multiple = if self.is_gated() { 256 } else { 8 << usize::from(emit.cast.is_some()) };
        (activation.is_some() || emit.cast.is_some() || emit.amax)
            && activation.and(residual).is_none()
            && emit.dtype != DType::F32
            && !(emit.column_sums || emit.cast.as_ref().is_some_and(Cast::has_tiles))
            && self.problem.n.is_multiple_of(multiple)
    }

    fn best_width(self) -> usize {
        let size = [self.problem.m, self.problem.n];
        if self.is_gated() { WIDTHS[1] } else { Tiling::best_width(size, self.cuda.gpu.processors) }
    }

    fn summing(self) -> Summing {
        match (self.problem.a.codes(), self.problem.a.form_on_hopper()) {
            (None, _) => Summing::HalfPrecision,
            (_, Some(true)) => Summing::Blocks,
            _ if self.problem.has_fast_accum => Summing::Fast,
            _ => Summing::Promoted,
        }
    }

    /// Runs the product into `output`, whose memory no one else has, and what follows it into the results of `emit`.
    pub(super) fn run_hopper(self, output: &Tensor, emit: &Emit) -> Result<Multiplied> {
        self.run_tiled(self.tiling(self.best_width(), self.cuda.gpu.processors), output, emit)
    }

    fn tiling(self, width: usize, processors: usize) -> Tiling {
        Tiling::new([self.problem.m, self.problem.n], width, self.summing() == Summing::Blocks, processors)
    }

    fn run_tiled(self, tiling: Tiling, output: &Tensor, emit: &Emit) -> Result<Multiplied> {
        let Self { cuda, problem, .. } = self;
        let activation = self.epilogue.activation;
        let shape = activation.map_or(Ok(*output.shape()), |activation| activation.output_shape(output.shape()))?;
        let (mut emitted, to_emit) =
            prepare(cuda, &shape, &Emit { dense: emit.dense && activation.is_some(), ..emit.clone() }, false)?;
        let map = |tensor: Option<&Tensor>, boxed| {
            tensor.map_or(Ok(TensorMap::default()), |tensor| {
                let sizes = [tensor.shape().columns(), tensor.shape().rows(), 1];
                cuda.gpu.tensor_map(tensor.address(), tensor.dtype().size(), sizes, boxed)
            })
        };
        let operands = [problem.a.for_tensor_cores(cuda)?, problem.b.for_tensor_cores(cuda)?];
        let [left, right] = operands
            .each_ref()
            .map(|(tensor, rowwise)| map(Some(tensor), [128 / tensor.dtype().size(), 64 << usize::from(*rowwise)]));
        let stored = Some(output).filter(|_| emit.dense || activation.is_some());
        let codes = emitted.operand.quantized().and_then(|fp8| fp8.rowwise().or(fp8.columnwise()));
        let [of_product, of_activation, of_codes] =
            [stored.filter(|_| emit.dtype != DType::F32), emitted.operand.dense(), codes.map(|fp8| &fp8.codes)]
                .map(|to| map(to, [64, 16]));
        let formula = padded(activation.map_or(Vec::new(), |activation| words![true, activation]), 1 + FORMULA_WORDS);
        let maps = [left?, right?, of_product?, of_activation?, of_codes?];
        Launch::on_hopper("gemm_hopper", &format!("tiles_{}", tiling.width), tiling.blocks, tiling.shared_bytes).run(
            cuda,
            with_maps(&maps, words![self.words(stored), to_emit, formula, self.summing() as usize, tiling.stages]),
        )?;
        if activation.is_none() {
            emitted.operand.dense = stored.cloned();
        }
        Ok(Multiplied { emitted, preactivation: activation.map(|_| output.clone()) })
    }

    /// Probes this kind of product at the width that it would take, and with all that `emit` could ask for.
    pub(super) fn hopper_verdict(self, kind: &str, emit: &Emit) -> Result<Verdict> {
        let width = self.best_width();
        let tiles = self.problem.b.codes().map(|fp8| fp8.layout);
        let cast =
            emit.cast.clone().map(|cast| Cast { scaling: Scaling::PerTensor { amax: None, limit: 1.0 }, ..cast });
        let fp8 = cast.as_ref().map(|cast| cast.fp8);
        let activation = self.epilogue.activation;
        let name = format!("hopper {kind}, {width} wide, scales {tiles:?}, then {activation:?} and {fp8:?}");
        let emit = Emit { amax: emit.dtype != DType::F32, cast, ..Emit::dense(emit.dtype) };
        self.cuda.gpu.verdict(GemmKernel::Hopper, &name, || {
            self.probe(PROBE, emit.dtype, |call, [mut expected, found]| {
                call.run_portable(&mut expected)?;
                let expected = named_results(activate_and_cast(expected, call.epilogue, &emit)?);
                let found = named_results(call.run_tiled(call.tiling(width, 1), &found, &emit)?);
                let mut pairs = found.zip(expected);
                pairs.try_for_each(|((name, found), (_, expected))| probe::compare_bits(name, &found, &expected))
            })
        })
    }
}

/// In the order in which they are computed, so that the first wrong one is the cause of the others.
fn named_results(multiplied: Multiplied) -> impl Iterator<Item = (&'static str, Tensor)> {
    let Multiplied { emitted: Emitted { operand, amax, .. }, preactivation } = multiplied;
    let codes = operand.quantized().and_then(|fp8| fp8.rowwise().or(fp8.columnwise())).map(|fp8| fp8.codes.clone());
    let all = [("preactivation", preactivation), ("output", operand.dense), ("code", codes), ("amax", amax)];
    all.into_iter().filter_map(|(name, tensor)| Some((name, tensor?)))
}
