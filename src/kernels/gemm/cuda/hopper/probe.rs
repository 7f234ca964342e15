//! Compares the Hopper GEMM, and all that it fuses, with the portable GEMM and separate kernels.

use crate::device::{GemmKernel, ProbeResult};
use crate::error::Result;
use crate::kernels::gemm::cuda::GemmCall;
use crate::kernels::gemm::cuda::probe::ProbeSize;
use crate::kernels::gemm::{GemmOutput, activate_and_cast};
use crate::kernels::probe;
use crate::kernels::quantize::{self, Cast, Emit, Emitted, Scaling};
use crate::tensor::Tensor;

/// Like the probe's `n`, these end within a tile or a k-block. The probe gives its four tiles to one thread block or
/// cluster, so that the ring of shared-memory stages wraps around.
const PROBE_M: usize = 128 + 16;
const PROBE_K: usize = 4 * 128 + 16;
/// Column sums are added in another order than by a separate kernel. Each of the probe's is far below 2¹³.
const COLUMN_SUM_TOLERANCE: f32 = 1e-2;

impl GemmCall<'_> {
    /// Probes GEMMs of this signature with the tiling that this one would take.
    ///
    /// The probe writes the dense result, and all else that `emit` asks for. A cast has the scale one, and an amax.
    pub(in crate::kernels::gemm::cuda) fn probe_hopper(self, signature: &str, emit: &Emit) -> Result<ProbeResult> {
        let unit_scale = Scaling::PerTensor { amax: None, target_max: 1.0 };
        let cast = emit.cast.clone().map(|cast| Cast { scaling: unit_scale, ..cast });
        let amax = emit.amax || cast.is_some();
        let emit = Emit { dense: true, amax, cast, ..*emit };

        let tiling = self.tiling();
        let tile_n = tiling.tile_n;
        let size = ProbeSize { m: PROBE_M, n: tile_n + 16, k: PROBE_K };
        let multicast = if tiling.multicasts { " with multicast" } else { "" };
        let name =
            format!("hopper {signature}, {tile_n} wide{multicast}, {}", self.describe_scales_and_epilogue(&emit));
        self.cuda.gpu.probe_once(GemmKernel::Hopper, &name, || {
            self.with_probe_call(size, emit.dtype, |call, mut portable_output, hopper_output| {
                call.run(GemmKernel::Portable, &mut portable_output)?;
                let transposed_a = call.codes_to_transpose().map(|fp8| quantize::cuda::transposed(call.cuda, fp8));
                let transposed_a = transposed_a.transpose()?;
                let expected = GemmOutput { transposed_a, ..activate_and_cast(portable_output, call.epilogue, &emit)? };
                let sm_count = 1;
                let found = call.launch_hopper(tiling, sm_count, &hopper_output, &emit)?;
                compare(&found, &expected)
            })
        })
    }

    fn describe_scales_and_epilogue(self, emit: &Emit) -> String {
        let scale_layout = self.problem.b.scaled_codes().map(|fp8| fp8.layout);
        let activation = match self.epilogue.activation_backward {
            Some(step) => format!("the gradient of {:?}", step.activation),
            None => format!("{:?}", self.epilogue.activation),
        };
        let fp8_dtype = emit.cast.as_ref().map(|cast| cast.format.element);
        let mut description = format!("scales {scale_layout:?}, then {activation} and {fp8_dtype:?}");
        for (is_present, part) in [
            (self.epilogue.residual.is_some(), ", with a residual"),
            (emit.amax, ", with the amax"),
            (emit.column_sums, ", with column sums"),
            (self.codes_to_transpose().is_some(), ", transposing A"),
        ] {
            if is_present {
                description += part;
            }
        }
        description
    }
}

fn compare(found: &GemmOutput, expected: &GemmOutput) -> Result<()> {
    for ((name, found), (_, expected)) in exact_results(found).zip(exact_results(expected)) {
        probe::compare_bits(name, found, expected)?;
    }
    if let (Some(found), Some(expected)) = (&found.emitted.column_sums, &expected.emitted.column_sums) {
        probe::compare("column sum", &sum_of_rows(found)?, &sum_of_rows(expected)?, COLUMN_SUM_TOLERANCE)?;
    }
    Ok(())
}

/// The results that exist, in the order in which they are computed, so that the first wrong one is the cause of the
/// others.
fn exact_results(results: &GemmOutput) -> impl Iterator<Item = (&'static str, &Tensor)> {
    let GemmOutput { emitted: Emitted { operand, amax, .. }, preactivation, transposed_a } = results;
    // The rowwise and columnwise copies of a per-tensor cast share their codes.
    let fp8 = operand.quantized().and_then(|quantized| quantized.rowwise().or(quantized.columnwise()));
    let named = [
        ("transposed code", transposed_a.as_ref()),
        ("preactivation", preactivation.as_ref()),
        ("output", operand.dense()),
        ("code", fp8.map(|fp8| &fp8.codes)),
        ("amax", amax.as_ref()),
    ];
    named.into_iter().filter_map(|(name, tensor)| Some((name, tensor?)))
}

fn sum_of_rows(partial_sums: &Tensor) -> Result<Tensor> {
    let columns = partial_sums.shape().columns();
    let mut sums = vec![0.0; columns];
    for (index, value) in partial_sums.to_f32()?.into_iter().enumerate() {
        sums[index % columns] += value;
    }
    Tensor::from_slice(partial_sums.device(), &[columns], &sums)
}
