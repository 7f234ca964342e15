//! The choice among the portable kernels, which depends only on the operands and the GPU.

use super::Call;
use crate::device::{Cuda, Launch};
use crate::error::{Result, error};
use crate::kernels::compress::cuda::compressed;
use crate::kernels::cuda::{MATRIX_WORDS, dense_matrix, fp8_matrix, words};
use crate::kernels::gemm::{Epilogue, Factor, Problem, Stored};
use crate::kernels::groups::Groups;
use crate::kernels::quantize::dequantize;
use crate::tensor::{DType, ScaleLayout, Tensor};

pub const FEW_ROWS: usize = 4;
/// The capabilities whose `mma.sync` has FP8 tensor cores behind it. The others would widen to f16 anyway.
pub const NATIVE_FP8: [u32; 3] = [89, 120, 121];

impl Factor<'_> {
    fn words(self) -> Vec<u64> {
        match self.stored {
            Stored::Dense(tensor) => words![dense_matrix(tensor), self.rowwise],
            Stored::Fp8(codes) => words![fp8_matrix(codes), self.rowwise],
            // Its kernel takes it as an argument of its own.
            Stored::Compressed(_) => vec![0; MATRIX_WORDS + 1],
        }
    }
}

impl Call<'_> {
    pub(super) fn product_name(self) -> &'static str {
        match (self.problem.left.rowwise, self.problem.right.rowwise) {
            (_, true) => "forward",
            (true, _) => "input_gradient",
            _ => "weight_gradient",
        }
    }

    pub(super) fn run_portable(self, output: &mut Tensor) -> Result<()> {
        let Self { cuda, problem: Problem { left, right, rows, columns, .. }, .. } = self;
        // Tiles that restart do not line up with the steps of depth. Their scales are powers of two, so bf16 holds the values.
        if let (Stored::Fp8(a), Stored::Fp8(b)) = (left.stored, right.stored)
            && (a.restarts.is_some() || b.restarts.is_some())
        {
            let a = dequantize(cuda.device, a, DType::BF16)?;
            let b = dequantize(cuda.device, b, DType::BF16)?;
            let left = Factor { stored: Stored::Dense(&a), ..left };
            let right = Factor { stored: Stored::Dense(&b), ..right };
            return Call { problem: Problem { left, right, ..self.problem }, ..self }.run_portable(output);
        }
        let on_tensor_cores = self.tensor_core_kernel()?;
        let tiles = |size: usize| rows.div_ceil(size) * columns.div_ceil(size);
        let weights = if let Stored::Compressed(weights) = right.stored { compressed(weights) } else { Vec::new() };
        let launch = match &on_tensor_cores {
            _ if !weights.is_empty() => Launch::warp_per_item("gemm", "few_rows_compressed", columns),
            _ if right.rowwise && rows <= FEW_ROWS => Launch::warp_per_item("gemm", "few_rows", columns),
            None => Launch::new("gemm", "exact", tiles(64)),
            Some((kernel, target)) => Launch { target: *target, ..Launch::new("gemm_tensor_core", kernel, tiles(128)) },
        };
        launch.run(cuda, words![self.words(Some(output)), weights])
    }

    /// Its name and the target of its build, unless the operands need exact products.
    fn tensor_core_kernel(self) -> Result<Option<(String, u32)>> {
        let family = match (self.problem.left.stored, self.problem.right.stored) {
            (Stored::Fp8(a), Stored::Fp8(_)) => {
                Some(if a.layout == ScaleLayout::PerTensor { "fp8" } else { "fp8_tiles" })
            }
            (Stored::Dense(a), Stored::Dense(b)) if a.dtype() == b.dtype() => {
                [(DType::BF16, "bf16"), (DType::F16, "f16")]
                    .into_iter()
                    .find(|each| each.0 == a.dtype())
                    .map(|each| each.1)
            }
            (_, Stored::Compressed(_)) => None,
            _ => return Err(error!(DType, "gemm", "the operands must both be FP8, or have one dtype")),
        };
        Ok(family.map(|family| {
            let native = family.starts_with("fp8") && NATIVE_FP8.contains(&self.cuda.gpu.capability);
            (format!("{family}_{}", self.product_name()), if native { 89 } else { 80 })
        }))
    }

    /// As a `Gemm`.
    pub(super) fn words(self, output: Option<&Tensor>) -> Vec<u64> {
        let Self { problem: Problem { left, right, rows, columns, depth, .. }, epilogue, accumulate, .. } = self;
        let added = words![output.filter(|_| accumulate), epilogue.accumulate, epilogue.bias, epilogue.residual];
        words![left.words(), right.words(), rows, columns, depth, output, added]
    }
}

/// `problem` has the sizes of one group, but for the one that varies.
pub(in crate::kernels::gemm) fn grouped(
    cuda: Cuda<'_>,
    problem: Problem<'_>,
    groups: &Groups,
    bias: Option<&Tensor>,
    output: &Tensor,
    accumulate: bool,
) -> Result<()> {
    let call = Call { cuda, problem, epilogue: Epilogue { bias, ..Default::default() }, accumulate };
    let (kernel, target, size) =
        call.tensor_core_kernel()?.map_or(("exact".to_owned(), 80, 64), |(name, target)| (name, target, 128));
    let bands = if problem.left.rowwise { groups.bands(size) } else { groups.count() * problem.rows.div_ceil(size) };
    let launch = Launch::new("gemm_grouped", &kernel, bands * problem.columns.div_ceil(size));
    Launch { target, ..launch }.run(cuda, words![call.words(Some(output)), groups.words(cuda)])
}
