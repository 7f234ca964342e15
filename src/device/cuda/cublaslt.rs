//! Bindings to cuBLASLt, which is loaded at run time. The constants and layouts are those of `cublasLt.h`.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{from_ref, null_mut, without_provenance};
use std::sync::{LazyLock, Mutex};

use super::library::{LibrarySpec, functions};
use super::{Gpu, driver};
use crate::device::Lifetime;
use crate::device::{Buffer, HOPPER};
use crate::error::{Result, ensure, error};
use crate::sync::lock;

/// Any of the library's opaque objects.
type Handle = *mut c_void;
/// An address on the GPU.
type Address = u64;
/// A `cublasLtMatmulAlgo_t`.
type Algorithm = [u64; 8];

const NAME: &str = "cuBLASLt";
/// 12.1.0, the first release with FP8 on both Ada and Hopper.
const MIN_VERSION: usize = 12_01_00;
/// What the heuristic assumes of every matrix's address, in bytes.
pub(crate) const ADDRESS_ALIGNMENT: u64 = 256;

// The header's constants, without their prefixes `CUBLAS_` and `CUBLASLT_`.
const STATUS_SUCCESS: u32 = 0;
const STATUS_NOT_SUPPORTED: u32 = 15;
const COMPUTE_32F: u32 = 68;
const MATMUL_DESC_POINTER_MODE: u32 = 2;
const MATMUL_DESC_TRANSA: u32 = 3;
const MATMUL_DESC_TRANSB: u32 = 4;
const MATMUL_DESC_EPILOGUE: u32 = 7;
const MATMUL_DESC_BIAS_POINTER: u32 = 8;
const MATMUL_DESC_A_SCALE_POINTER: u32 = 17;
const MATMUL_DESC_B_SCALE_POINTER: u32 = 18;
const MATMUL_DESC_FAST_ACCUM: u32 = 25;
const MATMUL_DESC_A_SCALE_MODE: u32 = 31;
const MATMUL_DESC_B_SCALE_MODE: u32 = 32;
const POINTER_MODE_DEVICE: u32 = 1;
const EPILOGUE_BIAS: u32 = 4;
const MATMUL_PREF_MAX_WORKSPACE_BYTES: u32 = 1;
const MATMUL_PREF_REDUCTION_SCHEME_MASK: u32 = 3;
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;

/// A `cudaDataType`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum DataType {
    F32 = 0,
    F16 = 2,
    Bf16 = 14,
    E4M3 = 28,
    E5M2 = 29,
    /// Layouts count its values, of which a byte holds two.
    E2M1 = 33,
}

/// A `cublasLtMatmulMatrixScale_t`: how many values share a scale, and its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScaleMode {
    Scalar = 0,
    Vec16E4M3 = 1,
    Vec32E8M0 = 2,
    Vec128F32 = 4,
    Block128x128F32 = 5,
}

/// A `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
#[derive(Default)]
struct HeuristicResult {
    algorithm: Algorithm,
    workspace_bytes: usize,
    state: u32,
    waves: f32,
    reserved: [i32; 4],
}

functions! {
    cublasLtGetVersion() -> usize;
    cublasLtCreate(*mut Handle) -> u32;
    cublasLtMatrixLayoutCreate(*mut Handle, u32, u64, u64, i64) -> u32;
    cublasLtMatrixLayoutDestroy(Handle) -> u32;
    cublasLtMatmulDescCreate(*mut Handle, u32, u32) -> u32;
    cublasLtMatmulDescDestroy(Handle) -> u32;
    cublasLtMatmulDescSetAttribute(Handle, u32, *const c_void, usize) -> u32;
    cublasLtMatmulPreferenceCreate(*mut Handle) -> u32;
    cublasLtMatmulPreferenceSetAttribute(Handle, u32, *const c_void, usize) -> u32;
    cublasLtMatmulAlgoGetHeuristic(
        Handle, Handle, Handle, Handle, Handle, Handle, Handle, i32, *mut HeuristicResult, *mut i32
    ) -> u32;
    cublasLtMatmul(
        Handle, Handle, *const f32, Address, Handle, Address, Handle, *const f32, Address, Handle, Address, Handle,
        *const Algorithm, Address, usize, Handle
    ) -> u32;
}

static FUNCTIONS: LazyLock<Result<Functions>> = LazyLock::new(load_library);

fn load_library() -> Result<Functions> {
    let names = ["libcublasLt.so.13", "cublasLt64_13.dll", "libcublasLt.so.12", "cublasLt64_12.dll"];
    let names_of_version_12 = &names[2..];
    // A library of a later major version than the driver loads, but cannot run.
    let driver_major = driver()?.major;
    let (files, description) = if driver_major <= 12 {
        (names_of_version_12, "libcublasLt 12, which a driver for CUDA 12 needs,")
    } else {
        (&names[..], "libcublasLt 12 or 13")
    };
    LibrarySpec { name: NAME, description, files, wheel: "cublas" }.load(|library| {
        let functions = Functions::load(library)?;
        // SAFETY: it takes no arguments.
        let version = unsafe { (functions.cublasLtGetVersion)() };
        if version < MIN_VERSION {
            return Err(format!("version {version} is too old; use 12.1 or later"));
        }
        Ok(functions)
    })
}

/// Calls a function of the library, and turns a failing status into an error that names it.
macro_rules! call {
    ($functions:expr, $name:ident($($argument:expr),*)) => {
        match ($functions.$name)($($argument),*) {
            STATUS_SUCCESS => Ok(()),
            status => Err(error!(Device, stringify!($name), "it failed with status {status}")),
        }
    };
}

/// A column-major matrix whose leading dimension is its number of rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct MatrixLayout {
    pub data_type: DataType,
    pub rows: usize,
    pub columns: usize,
}

/// The A or B of a [`Matmul`].
pub(crate) struct MatmulInput {
    pub address: Address,
    /// As it is stored, before any transposition.
    pub layout: MatrixLayout,
    pub is_transposed: bool,
    /// For FP8 and FP4, the scales that dequantize it. They must be aligned to 16 bytes.
    pub scale: Option<Address>,
    pub scale_mode: ScaleMode,
}

/// Where the GPU holds the f32 factors of the product and of C.
#[derive(Clone, Copy)]
pub(crate) struct DeviceFactors {
    pub alpha: Address,
    pub beta: Address,
}

/// `D = op(A) op(B) + C + bias`.
pub(crate) struct Matmul {
    pub a: MatmulInput,
    pub b: MatmulInput,
    /// It has the layout of D, and may be D itself.
    pub c: Option<Address>,
    pub d: Address,
    pub d_layout: MatrixLayout,
    pub bias: Option<Address>,
    /// Without these, alpha is one, and so is beta if there is a C.
    pub factors: Option<DeviceFactors>,
    /// Whether FP8 partial sums may stay in the tensor cores, without periodic promotion to f32.
    pub has_fast_accum: bool,
}

/// What the heuristic's choice of an algorithm depends on.
#[derive(PartialEq, Eq, Hash)]
struct AlgorithmKey {
    a_layout: MatrixLayout,
    b_layout: MatrixLayout,
    d_layout: MatrixLayout,
    is_a_transposed: bool,
    is_b_transposed: bool,
    scale_modes: [ScaleMode; 2],
    has_bias: bool,
    has_fast_accum: bool,
}

impl From<&Matmul> for AlgorithmKey {
    fn from(matmul: &Matmul) -> Self {
        Self {
            a_layout: matmul.a.layout,
            b_layout: matmul.b.layout,
            d_layout: matmul.d_layout,
            is_a_transposed: matmul.a.is_transposed,
            is_b_transposed: matmul.b.is_transposed,
            scale_modes: [matmul.a.scale_mode, matmul.b.scale_mode],
            has_bias: matmul.bias.is_some(),
            has_fast_accum: matmul.has_fast_accum,
        }
    }
}

/// A descriptor that is destroyed when it is dropped.
struct Descriptor {
    handle: Handle,
    destroy: unsafe extern "C" fn(Handle) -> u32,
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it was created once, and queued work keeps no pointer to it.
        unsafe { (self.destroy)(self.handle) };
    }
}

/// The descriptors of one [`Matmul`]. C shares that of D.
struct MatmulDescriptors {
    operation: Descriptor,
    a: Descriptor,
    b: Descriptor,
    d: Descriptor,
}

/// The library's handle on one GPU, with its workspace and its cache of algorithms.
pub(crate) struct CublasLt {
    pub version: usize,
    functions: &'static Functions,
    handle: Handle,
    preference: Handle,
    workspace: Buffer,
    workspace_bytes: usize,
    /// `None` records that the library has no algorithm.
    algorithms: Mutex<HashMap<AlgorithmKey, Option<Algorithm>>>,
}

impl Gpu {
    /// The library, or why it cannot be used.
    pub fn cublaslt(&'static self) -> Result<&'static CublasLt> {
        self.cublaslt.get_or_init(|| CublasLt::open(self)).as_ref().map_err(Clone::clone)
    }
}

impl CublasLt {
    fn open(gpu: &'static Gpu) -> Result<Self> {
        let functions = FUNCTIONS.as_ref().map_err(Clone::clone)?;
        let workspace_bytes: usize = if gpu.capability >= HOPPER { 32 << 20 } else { 4 << 20 };
        gpu.make_current()?;

        // SAFETY: it takes no arguments.
        let version = unsafe { (functions.cublasLtGetVersion)() };
        let mut handle = null_mut();
        let mut preference = null_mut();
        // SAFETY: the results go to live variables.
        unsafe {
            call!(functions, cublasLtCreate(&mut handle))?;
            call!(functions, cublasLtMatmulPreferenceCreate(&mut preference))?;
        }

        // SAFETY: the library copies the bytes, and each attribute has the type that the header gives it.
        let set_preference = |attribute, value: &[u8]| unsafe {
            call!(
                functions,
                cublasLtMatmulPreferenceSetAttribute(preference, attribute, value.as_ptr().cast(), value.len())
            )
        };
        set_preference(MATMUL_PREF_MAX_WORKSPACE_BYTES, &(workspace_bytes as u64).to_ne_bytes())?;
        // With this scheme, the partial sums of a split-K algorithm are added in f32 and in a fixed order.
        set_preference(MATMUL_PREF_REDUCTION_SCHEME_MASK, &REDUCTION_SCHEME_COMPUTE_TYPE.to_ne_bytes())?;

        let workspace = gpu.pool.allocate(Some(gpu), workspace_bytes, Lifetime::Long)?;
        Ok(Self { version, functions, handle, preference, workspace, workspace_bytes, algorithms: Mutex::default() })
    }

    fn describe_layout(&self, layout: MatrixLayout) -> Result<Descriptor> {
        let data_type = layout.data_type as u32;
        let rows = layout.rows as u64;
        let columns = layout.columns as u64;
        let leading_dimension = layout.rows as i64;
        let mut handle = null_mut();
        // SAFETY: the result goes to a live variable.
        unsafe {
            call!(self.functions, cublasLtMatrixLayoutCreate(&mut handle, data_type, rows, columns, leading_dimension))
        }?;
        Ok(Descriptor { handle, destroy: self.functions.cublasLtMatrixLayoutDestroy })
    }

    fn describe_operation(&self, matmul: &Matmul) -> Result<Descriptor> {
        let scale_type = DataType::F32 as u32;
        let mut handle = null_mut();
        // SAFETY: the result goes to a live variable.
        unsafe { call!(self.functions, cublasLtMatmulDescCreate(&mut handle, COMPUTE_32F, scale_type)) }?;
        let operation = Descriptor { handle, destroy: self.functions.cublasLtMatmulDescDestroy };

        // SAFETY: the library copies the bytes, and checks their number.
        let set = |attribute, value: &[u8]| unsafe {
            call!(self.functions, cublasLtMatmulDescSetAttribute(handle, attribute, value.as_ptr().cast(), value.len()))
        };
        // `CUBLAS_OP_N` is zero, and `CUBLAS_OP_T` is one.
        set(MATMUL_DESC_TRANSA, &u32::from(matmul.a.is_transposed).to_ne_bytes())?;
        set(MATMUL_DESC_TRANSB, &u32::from(matmul.b.is_transposed).to_ne_bytes())?;
        if let Some(scale) = matmul.a.scale {
            set(MATMUL_DESC_A_SCALE_POINTER, &scale.to_ne_bytes())?;
        }
        if let Some(scale) = matmul.b.scale {
            set(MATMUL_DESC_B_SCALE_POINTER, &scale.to_ne_bytes())?;
        }
        // Releases before 12.8 do not know these two attributes.
        if matmul.a.scale_mode != ScaleMode::Scalar {
            set(MATMUL_DESC_A_SCALE_MODE, &(matmul.a.scale_mode as u32).to_ne_bytes())?;
            set(MATMUL_DESC_B_SCALE_MODE, &(matmul.b.scale_mode as u32).to_ne_bytes())?;
        }
        if matmul.factors.is_some() {
            set(MATMUL_DESC_POINTER_MODE, &POINTER_MODE_DEVICE.to_ne_bytes())?;
        }
        if matmul.has_fast_accum {
            set(MATMUL_DESC_FAST_ACCUM, &[1])?;
        }
        if let Some(bias) = matmul.bias {
            set(MATMUL_DESC_EPILOGUE, &EPILOGUE_BIAS.to_ne_bytes())?;
            set(MATMUL_DESC_BIAS_POINTER, &bias.to_ne_bytes())?;
        }
        Ok(operation)
    }

    /// The heuristic's first choice, if it has one.
    fn find_algorithm(&self, descriptors: &MatmulDescriptors) -> Result<Option<Algorithm>> {
        let MatmulDescriptors { operation, a, b, d } = descriptors;
        let requested_count = 1;
        let mut best = HeuristicResult::default();
        let mut found_count = 0;
        // SAFETY: the descriptors are live, and there is space for the one result that is requested.
        let status = unsafe {
            (self.functions.cublasLtMatmulAlgoGetHeuristic)(
                self.handle,
                operation.handle,
                a.handle,
                b.handle,
                d.handle,
                d.handle,
                self.preference,
                requested_count,
                &mut best,
                &mut found_count,
            )
        };
        ensure!(
            matches!(status, STATUS_SUCCESS | STATUS_NOT_SUPPORTED),
            Device,
            NAME,
            "the heuristic failed with status {status}"
        );
        let is_usable = status == STATUS_SUCCESS && found_count > 0 && best.state == STATUS_SUCCESS;
        Ok(is_usable.then_some(best.algorithm))
    }

    /// Queues the GEMM on the GPU's stream and returns `true`, unless the library has no kernel for it.
    pub fn try_matmul(&self, gpu: &Gpu, matmul: &Matmul) -> Result<bool> {
        gpu.make_current()?;
        let stream = gpu.current_stream()?;
        let descriptors = MatmulDescriptors {
            operation: self.describe_operation(matmul)?,
            a: self.describe_layout(matmul.a.layout)?,
            b: self.describe_layout(matmul.b.layout)?,
            d: self.describe_layout(matmul.d_layout)?,
        };

        // The lock is held through the launch, so that two threads' kernels cannot take turns in the workspace.
        let mut algorithms = lock(&self.algorithms);
        let key = AlgorithmKey::from(matmul);
        let algorithm = match algorithms.get(&key) {
            Some(&cached) => cached,
            None => *algorithms.entry(key).or_insert(self.find_algorithm(&descriptors)?),
        };
        let Some(algorithm) = algorithm else { return Ok(false) };

        let on_host: [f32; 2] = [1.0, if matmul.c.is_some() { 1.0 } else { 0.0 }];
        let [alpha, beta] = match matmul.factors {
            Some(DeviceFactors { alpha, beta }) => [alpha, beta].map(|address| without_provenance(address as usize)),
            None => on_host.each_ref().map(from_ref),
        };
        // SAFETY: the only host memory is the descriptors, the algorithm and `on_host`, which outlive the call.
        let status = unsafe {
            (self.functions.cublasLtMatmul)(
                self.handle,
                descriptors.operation.handle,
                alpha,
                matmul.a.address,
                descriptors.a.handle,
                matmul.b.address,
                descriptors.b.handle,
                beta,
                matmul.c.unwrap_or(matmul.d),
                descriptors.d.handle,
                matmul.d,
                descriptors.d.handle,
                from_ref(&algorithm),
                self.workspace.address(),
                self.workspace_bytes,
                stream.cast(),
            )
        };
        // The heuristic sees neither the addresses nor beta, so its choice can still be refused.
        ensure!(
            matches!(status, STATUS_SUCCESS | STATUS_NOT_SUPPORTED),
            Device,
            NAME,
            "a product failed with status {status}"
        );
        Ok(status == STATUS_SUCCESS)
    }
}
