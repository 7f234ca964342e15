//! The choice among the portable kernels, which depends only on the operands and the GPU.

use super::Call;
use crate::device::{Cuda, Launch};
use crate::error::{Result, error};
use crate::kernels::compress::cuda::compressed;
use crate::kernels::cuda::{MATRIX_WORDS, dense_matrix, fp8_matrix, words};
use crate::kernels::gemm::{Epilogue, GemmOperand, OutputMode, Problem, Storage};
use crate::kernels::groups::Groups;
use crate::kernels::quantize::dequantize;
use crate::tensor::{DType, ScaleLayout, Tensor};

pub const FEW_ROWS: usize = 4;
/// The capabilities whose `mma.sync` has FP8 tensor cores behind it. The others would widen to f16 anyway.
pub const NATIVE_FP8: [u32; 3] = [89, 120, 121];

impl GemmOperand<'_> {
    fn words(self) -> Vec<u64> {
        match self.storage {
            Storage::Dense(tensor) => words![dense_matrix(tensor), self.is_k_major],
            Storage::Fp8(codes) => words![fp8_matrix(codes), self.is_k_major],
            // Its kernel takes it as an argument of its own.
            Storage::Compressed(_) => vec![0; MATRIX_WORDS + 1],
        }
    }
}

impl Call<'_> {
    pub(super) fn product_name(self) -> &'static str {
        match (self.problem.a.is_k_major, self.problem.b.is_k_major) {
            (_, true) => "forward",
            (true, _) => "input_gradient",
            _ => "weight_gradient",
        }
    }

    pub(super) fn run_portable(self, output: &mut Tensor) -> Result<()> {
        let Self { cuda, problem: Problem { a: left, b: right, m: rows, n: columns, .. }, .. } = self;
        // Tiles that restart do not line up with the steps of depth. Their scales are powers of two, so bf16 holds the values.
        if let (Storage::Fp8(a), Storage::Fp8(b)) = (left.storage, right.storage)
            && (a.restarts.is_some() || b.restarts.is_some())
        {
            let a = dequantize(cuda.device, a, DType::BF16)?;
            let b = dequantize(cuda.device, b, DType::BF16)?;
            let left = GemmOperand { storage: Storage::Dense(&a), ..left };
            let right = GemmOperand { storage: Storage::Dense(&b), ..right };
            return Call { problem: Problem { a: left, b: right, ..self.problem }, ..self }.run_portable(output);
        }
        let on_tensor_cores = self.tensor_core_kernel()?;
        let tiles = |size: usize| rows.div_ceil(size) * columns.div_ceil(size);
        let weights = if let Storage::Compressed(weights) = right.storage { compressed(weights) } else { Vec::new() };
        let launch = match &on_tensor_cores {
            _ if !weights.is_empty() => Launch::warp_per_item("gemm", "few_rows_compressed", columns),
            _ if right.is_k_major && rows <= FEW_ROWS => Launch::warp_per_item("gemm", "few_rows", columns),
            None => Launch::new("gemm", "exact", tiles(64)),
            Some((kernel, target)) => Launch { target: *target, ..Launch::new("gemm_tensor_core", kernel, tiles(128)) },
        };
        launch.run(cuda, words![self.words(Some(output)), weights])
    }

    /// Its name and the target of its build, unless the operands need exact products.
    fn tensor_core_kernel(self) -> Result<Option<(String, u32)>> {
        let family = match (self.problem.a.storage, self.problem.b.storage) {
            (Storage::Fp8(a), Storage::Fp8(_)) => {
                Some(if a.layout == ScaleLayout::PerTensor { "fp8" } else { "fp8_tiles" })
            }
            (Storage::Dense(a), Storage::Dense(b)) if a.dtype() == b.dtype() => {
                [(DType::BF16, "bf16"), (DType::F16, "f16")]
                    .into_iter()
                    .find(|each| each.0 == a.dtype())
                    .map(|each| each.1)
            }
            (_, Storage::Compressed(_)) => None,
            _ => return Err(error!(DType, "gemm", "the operands must both be FP8, or have one dtype")),
        };
        Ok(family.map(|family| {
            let native = family.starts_with("fp8") && NATIVE_FP8.contains(&self.cuda.gpu.capability);
            (format!("{family}_{}", self.product_name()), if native { 89 } else { 80 })
        }))
    }

    /// As a `Gemm`.
    pub(super) fn words(self, output: Option<&Tensor>) -> Vec<u64> {
        let Self {
            problem: Problem { a: left, b: right, m: rows, n: columns, k: depth, .. },
            epilogue,
            accumulate,
            ..
        } = self;
        let added = words![output.filter(|_| accumulate), epilogue.accumulate, epilogue.bias, epilogue.residual];
        words![left.words(), right.words(), rows, columns, depth, output, added]
    }
}

/// `problem` has the sizes of one group, but for the one that varies.
pub(in crate::kernels::gemm) fn grouped_gemm(
    cuda: Cuda<'_>,
    problem: Problem<'_>,
    groups: &Groups,
    bias: Option<&Tensor>,
    output: &Tensor,
    mode: OutputMode,
) -> Result<()> {
    let call = Call {
        cuda,
        problem,
        epilogue: Epilogue { bias, ..Default::default() },
        accumulate: mode == OutputMode::Accumulate,
    };
    let (kernel, target, size) =
        call.tensor_core_kernel()?.map_or(("exact".to_owned(), 80, 64), |(name, target)| (name, target, 128));
    let bands = if problem.a.is_k_major { groups.bands(size) } else { groups.count() * problem.m.div_ceil(size) };
    let launch = Launch::new("gemm_grouped", &kernel, bands * problem.n.div_ceil(size));
    Launch { target, ..launch }.run(cuda, words![call.words(Some(output)), groups.words(cuda)])
}
