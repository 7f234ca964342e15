//! A stand-in for the part of cuBLASLt's API that a GEMM needs.
//!
//! It starts only if `PTX_SIM_CUBLASLT` is `right`; or `wrong`, which makes it ignore the bias and the scales; or
//! `picky`, which makes it refuse a GEMM with an odd number of columns that its heuristic accepted.

use anyhow::{Result, ensure};

use super::block_scales::ScaleMode;
use super::ffi::{Handle, Out, SUCCESS, Status, index_of, refuse};
use super::matmul::{Factor, Matmul, MatmulArguments, MatmulDescriptor, MatrixLayout};
use super::state::{Driver, with_driver, write_result};
use crate::global_memory::AccessKind;
use crate::gpu::Gpu;
use crate::minifloat::{BF16, E2M1, E4M3, E5M2, F16, F32};

// `cublasStatus_t`
const NOT_INITIALIZED: Status = 1;
const INVALID_VALUE: Status = 7;
const NOT_SUPPORTED: Status = 15;

// `cudaDataType_t`
const R_32F: u32 = 0;
const R_16F: u32 = 2;
const R_16BF: u32 = 14;
const R_8F_E4M3: u32 = 28;
const R_8F_E5M2: u32 = 29;
const R_4F_E2M1: u32 = 33;

/// A `cublasLtMatmulAlgo_t`.
type Algorithm = [u64; 8];

/// What the heuristic hands out, and the GEMM wants back.
const ALGORITHM: Algorithm = [0x5eed; 8];

/// A `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
struct HeuristicResult {
    algorithm: Algorithm,
    /// The workspace's size, the status, the count of waves and reserved words, all of which are zero here.
    _details: [u64; 4],
}

/// A `cublasLtMatmulPreference_t`. No preference changes what the stand-in does.
struct Preference;

fn mode() -> String {
    std::env::var("PTX_SIM_CUBLASLT").unwrap_or_default()
}

fn create<T>(handle: Out<'_, Box<T>>, value: T) -> Status {
    let Some(handle) = handle else { return INVALID_VALUE };
    handle.write(Box::new(value));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    130_100
}

/// A handle belongs to the current GPU, and has the number of its context.
#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(handle: Out<'_, Handle>) -> Status {
    if mode().is_empty() {
        return NOT_INITIALIZED;
    }
    write_result(handle, |driver| Ok(driver.current_ordinal()? + 1))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    layout: Out<'_, Box<MatrixLayout>>,
    data_type: u32,
    rows: usize,
    columns: usize,
    leading_dimension: usize,
) -> Status {
    let format = match data_type {
        R_32F => F32,
        R_16F => F16,
        R_16BF => BF16,
        R_8F_E4M3 => E4M3,
        R_8F_E5M2 => E5M2,
        R_4F_E2M1 => E2M1,
        _ => return INVALID_VALUE,
    };
    if leading_dimension < rows {
        return INVALID_VALUE;
    }
    create(layout, MatrixLayout { format, rows, columns, leading_dimension })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutDestroy(_layout: Box<MatrixLayout>) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(
    descriptor: Out<'_, Box<MatmulDescriptor>>,
    compute_type: u32,
    scale_type: u32,
) -> Status {
    const COMPUTE_32F: u32 = 68;
    if compute_type != COMPUTE_32F || scale_type != R_32F {
        return NOT_SUPPORTED;
    }
    create(descriptor, MatmulDescriptor::default())
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescDestroy(_descriptor: Box<MatmulDescriptor>) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulDescSetAttribute(
    descriptor: &mut MatmulDescriptor,
    attribute: u32,
    buffer: *const u8,
    size: usize,
) -> Status {
    const POINTER_MODE: u32 = 2;
    const TRANSA: u32 = 3;
    const TRANSB: u32 = 4;
    const EPILOGUE: u32 = 7;
    const BIAS_POINTER: u32 = 8;
    const A_SCALE_POINTER: u32 = 17;
    const B_SCALE_POINTER: u32 = 18;
    const FAST_ACCUM: u32 = 25;
    const A_SCALE_MODE: u32 = 31;
    const B_SCALE_MODE: u32 = 32;
    const POINTER_MODE_DEVICE: u64 = 1;
    const OP_T: u64 = 1;
    const EPILOGUE_BIAS: u64 = 4;

    let mut bytes = [0; 8];
    // SAFETY: the caller has `size` bytes there.
    unsafe { bytes.as_mut_ptr().copy_from(buffer, size.min(bytes.len())) };
    let value = u64::from_le_bytes(bytes);
    match (attribute, size) {
        (TRANSA, 4) => descriptor.is_a_transposed = value == OP_T,
        (TRANSB, 4) => descriptor.is_b_transposed = value == OP_T,
        (EPILOGUE, 4) => descriptor.has_bias_epilogue = value == EPILOGUE_BIAS,
        (BIAS_POINTER, 8) => descriptor.bias_address = Some(value),
        (A_SCALE_POINTER, 8) => descriptor.a_scale_address = Some(value),
        (B_SCALE_POINTER, 8) => descriptor.b_scale_address = Some(value),
        (A_SCALE_MODE | B_SCALE_MODE, 4) => {
            let Ok(mode) = ScaleMode::parse(value) else { return INVALID_VALUE };
            if attribute == A_SCALE_MODE {
                descriptor.a_scale_mode = mode;
            } else {
                descriptor.b_scale_mode = mode;
            }
        }
        (POINTER_MODE, 4) => descriptor.has_factors_on_device = value == POINTER_MODE_DEVICE,
        (FAST_ACCUM, 1) => descriptor.has_fast_accumulation = value == 1,
        _ => return INVALID_VALUE,
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceCreate(preference: Out<'_, Box<Preference>>) -> Status {
    create(preference, Preference)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceSetAttribute(
    _preference: &mut Preference,
    attribute: u32,
    _buffer: *const u8,
    size: usize,
) -> Status {
    const MAX_WORKSPACE_BYTES: u32 = 1;
    const REDUCTION_SCHEME_MASK: u32 = 3;
    match (attribute, size) {
        (MAX_WORKSPACE_BYTES, 8) | (REDUCTION_SCHEME_MASK, 4) => SUCCESS,
        _ => INVALID_VALUE,
    }
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: Handle, descriptor: &MatmulDescriptor,
    a: &MatrixLayout, b: &MatrixLayout, c: &MatrixLayout, d: &MatrixLayout,
    _preference: &Preference, _requested_count: i32, result: &mut HeuristicResult, returned_count: Out<'_, i32>,
) -> Status {
    let matmul = Matmul { descriptor: *descriptor, a: *a, b: *b, c: *c, d: *d };
    write_result(returned_count, |driver| {
        let gpu = driver.gpus.get(index_of(handle)).ok_or(NOT_INITIALIZED)?;
        matmul.check_supported(gpu.spec).map_err(|cause| refuse(NOT_SUPPORTED, cause))?;
        *result = HeuristicResult { algorithm: ALGORITHM, _details: [0; 4] };
        Ok(1)
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
unsafe extern "C" fn cublasLtMatmul(
    handle: Handle, descriptor: &MatmulDescriptor,
    alpha: *const f32, a_address: u64, a: &MatrixLayout, b_address: u64, b: &MatrixLayout,
    beta: *const f32, c_address: u64, c: &MatrixLayout, d_address: u64, d: &MatrixLayout,
    algorithm: &Algorithm, workspace_address: u64, workspace_bytes: usize, stream: Handle,
) -> Status {
    if mode() == "picky" && d.columns % 2 == 1 {
        return NOT_SUPPORTED;
    }
    let [alpha, beta] = [alpha, beta].map(|pointer| match descriptor.has_factors_on_device {
        true => Factor::At(pointer.addr() as u64),
        // SAFETY: in this mode the caller has an f32 there.
        false => Factor::Value(unsafe { *pointer }),
    });
    let call = MatmulCall {
        handle,
        matmul: Matmul { descriptor: *descriptor, a: *a, b: *b, c: *c, d: *d },
        arguments: MatmulArguments { alpha, beta, a_address, b_address, c_address, d_address },
        algorithm: *algorithm,
        workspace_address,
        workspace_bytes,
    };
    let work = move |driver: &mut Driver, stream| {
        let ordinal = driver.use_stream(stream)?;
        call.run(&mut driver.gpus[ordinal], ordinal).map_err(|cause| refuse(INVALID_VALUE, cause))?;
        let MatrixLayout { rows, columns, .. } = call.matmul.d;
        let mode = call.matmul.descriptor.a_scale_mode;
driver.log_with("cublaslt", format_args!(",\"scales\":\"{mode:?}\",\"rows\":{rows},\"columns\":{columns}"));
        Ok(())
    };
    with_driver(|driver| driver.submit(stream, work))
}

/// A copy of what `cublasLtMatmul` was given, which a graph can keep.
struct MatmulCall {
    handle: Handle,
    matmul: Matmul,
    arguments: MatmulArguments,
    algorithm: Algorithm,
    workspace_address: u64,
    workspace_bytes: usize,
}

impl MatmulCall {
    fn run(&self, gpu: &mut Gpu, ordinal: usize) -> Result<()> {
        self.matmul.check_supported(gpu.spec)?;
        ensure!(
            index_of(self.handle) == ordinal && self.algorithm == ALGORITHM,
            "the handle or the algorithm is another's"
        );
        let MatmulArguments { a_address, b_address, c_address, d_address, .. } = self.arguments;
        let addresses = [a_address, b_address, c_address, d_address, self.workspace_address];
        ensure!(addresses.iter().all(|address| address.is_multiple_of(256)), "an address is misaligned");
        // The real library may write the workspace, so two streams must not share one.
        gpu.global.region(self.workspace_address, self.workspace_bytes, AccessKind::Write)?;

        let mut matmul = self.matmul;
        if mode() == "wrong" {
            matmul.descriptor.bias_address = None;
            matmul.descriptor.a_scale_address = None;
            matmul.descriptor.b_scale_address = None;
            matmul.descriptor.a_scale_mode = ScaleMode::Scalar;
            matmul.descriptor.b_scale_mode = ScaleMode::Scalar;
        }
        matmul.run(gpu.spec, &mut gpu.global, self.arguments)
    }
}
