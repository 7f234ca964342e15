//! cuBLASLt, loaded at run time. Names, numbers and layouts are those of `cublasLt.h`.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};
use std::sync::{LazyLock, Mutex};

use super::library::{Wanted, functions};
use super::{Gpu, driver};
use crate::device::Buffer;
use crate::error::{Result, ensure, error};
use crate::sync::lock;

type Handle = *mut c_void;
type Address = u64;

const NAME: &str = "cuBLASLt";
/// The first release with FP8 on both Ada and Hopper.
const OLDEST_VERSION: usize = 12_01_00;
const NOT_SUPPORTED: u32 = 15;
const COMPUTE_32F: u32 = 68;
const R_32F: u32 = 0;
const TRANSPOSE: [u32; 2] = [3, 4];
const EPILOGUE: u32 = 7;
const EPILOGUE_BIAS: u32 = 4;
const BIAS_POINTER: u32 = 8;
const SCALE_POINTER: [u32; 2] = [17, 18];
const FAST_ACCUMULATION: u32 = 25;
const MAX_WORKSPACE_BYTES: u32 = 1;
const REDUCTION_SCHEME_MASK: u32 = 3;
/// Split sums meet in f32 and in a fixed order.
const REDUCTION_IN_COMPUTE_TYPE: u32 = 2;
/// What the heuristic assumes of every matrix's address.
pub(crate) const ALIGNMENT: u64 = 256;

#[repr(C)]
#[derive(Default)]
struct Heuristic {
    algorithm: [u64; 8],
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
    cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, i32, *mut Heuristic, *mut i32) -> u32;
    cublasLtMatmul(
        Handle, Handle, *const f32, Address, Handle, Address, Handle, *const f32, Address, Handle, Address, Handle,
        *const [u64; 8], Address, usize, Handle
    ) -> u32;
}

static FUNCTIONS: LazyLock<Result<Functions>> = LazyLock::new(|| {
    let names = ["libcublasLt.so.13", "cublasLt64_13.dll", "libcublasLt.so.12", "cublasLt64_12.dll"];
    // A library of a later major version than the driver loads, but cannot run.
    let (files, description) = match driver()?.version.0 {
        ..=12 => (&names[2..], "libcublasLt 12, which a driver for CUDA 12 needs,"),
        _ => (&names[..], "libcublasLt 12 or 13"),
    };
    Wanted { name: NAME, description, files, wheel: "cublas" }.load(|library| {
        let functions = Functions::of(library)?;
        // SAFETY: it takes no arguments.
        match unsafe { (functions.cublasLtGetVersion)() } {
            OLDEST_VERSION.. => Ok(functions),
            version => Err(format!("version {version} is too old; use 12.1 or later")),
        }
    })
});

macro_rules! call {
    ($functions:expr, $name:ident($($argument:expr),*)) => {
        match ($functions.$name)($($argument),*) {
            0 => Ok(()),
            status => Err(error!(Device, stringify!($name), "it failed with status {status}")),
        }
    };
}

/// A column-major matrix without gaps.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct MatrixLayout {
    /// A `cudaDataType`.
    pub data_type: u32,
    pub rows: usize,
    pub columns: usize,
}

/// `D = op(A) op(B) + C + bias`, where C is laid out as D.
pub(crate) struct Matmul {
    /// Of A, B and D.
    pub layouts: [MatrixLayout; 3],
    pub addresses: [Address; 3],
    pub transposes: [bool; 2],
    /// The f32 factors of FP8 codes. From 12.9.1 on, each must start on 16 bytes.
    pub scales: Option<[Address; 2]>,
    pub c: Option<Address>,
    pub bias: Option<Address>,
    /// Whether FP8 sums may stay in the tensor cores.
    pub is_fast: bool,
}

/// One GPU's use of the library.
pub(crate) struct CublasLt {
    pub version: usize,
    functions: &'static Functions,
    handle: Handle,
    preference: Handle,
    workspace: Buffer,
    workspace_bytes: usize,
    algorithms: Mutex<HashMap<Shapes, Option<[u64; 8]>>>,
}

type Shapes = ([MatrixLayout; 3], [bool; 2], [bool; 2]);

/// A descriptor, with the function that destroys it.
struct Owned(Handle, unsafe extern "C" fn(Handle) -> u32);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it was created once, and queued work keeps no pointer to it.
        unsafe { self.1(self.0) };
    }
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
        let mut handle = null_mut();
        let mut preference = null_mut();
        let workspace_bytes: usize = if gpu.capability >= 90 { 32 << 20 } else { 4 << 20 };
        gpu.enter()?;
        // SAFETY: results go to live variables, and each attribute has the type that the header gives it.
        unsafe {
            let version = (functions.cublasLtGetVersion)();
            call!(functions, cublasLtCreate(&mut handle))?;
            call!(functions, cublasLtMatmulPreferenceCreate(&mut preference))?;
            let set = |attribute, value: &[u8]| {
                call!(
                    functions,
                    cublasLtMatmulPreferenceSetAttribute(preference, attribute, value.as_ptr().cast(), value.len())
                )
            };
            set(MAX_WORKSPACE_BYTES, &(workspace_bytes as u64).to_ne_bytes())?;
            set(REDUCTION_SCHEME_MASK, &REDUCTION_IN_COMPUTE_TYPE.to_ne_bytes())?;
            let workspace = gpu.pool.allocate(Some(gpu), workspace_bytes)?;
            let algorithms = Mutex::default();
            Ok(Self { version, functions, handle, preference, workspace, workspace_bytes, algorithms })
        }
    }

    fn layout(&self, MatrixLayout { data_type, rows, columns }: MatrixLayout) -> Result<Owned> {
        let mut handle = null_mut();
        // SAFETY: the result goes to a live variable.
        unsafe {
            call!(
                self.functions,
                cublasLtMatrixLayoutCreate(&mut handle, data_type, rows as u64, columns as u64, rows as i64)
            )
        }
        .map(|()| Owned(handle, self.functions.cublasLtMatrixLayoutDestroy))
    }

    fn describe(&self, matmul: &Matmul) -> Result<Owned> {
        let mut handle = null_mut();
        // SAFETY: the result goes to a live variable.
        unsafe { call!(self.functions, cublasLtMatmulDescCreate(&mut handle, COMPUTE_32F, R_32F)) }?;
        let operation = Owned(handle, self.functions.cublasLtMatmulDescDestroy);
        // SAFETY: the library copies the bytes, and checks their number.
        let set = |attribute, value: &[u8]| unsafe {
            call!(self.functions, cublasLtMatmulDescSetAttribute(handle, attribute, value.as_ptr().cast(), value.len()))
        };
        for side in 0..2 {
            set(TRANSPOSE[side], &u32::from(matmul.transposes[side]).to_ne_bytes())?;
            matmul.scales.map_or(Ok(()), |scales| set(SCALE_POINTER[side], &scales[side].to_ne_bytes()))?;
        }
        if matmul.is_fast {
            set(FAST_ACCUMULATION, &[1])?;
        }
        if let Some(bias) = matmul.bias {
            set(EPILOGUE, &EPILOGUE_BIAS.to_ne_bytes())?;
            set(BIAS_POINTER, &bias.to_ne_bytes())?;
        }
        Ok(operation)
    }

    fn find_algorithm(&self, operation: Handle, [a, b, d]: [Handle; 3]) -> Result<Option<[u64; 8]>> {
        let mut best = Heuristic::default();
        let mut found = 0;
        let find = self.functions.cublasLtMatmulAlgoGetHeuristic;
        // SAFETY: the descriptors are live, and there is room for the one result that is asked for.
        let status = unsafe { find(self.handle, operation, a, b, d, d, self.preference, 1, &mut best, &mut found) };
        ensure!(matches!(status, 0 | NOT_SUPPORTED), Device, NAME, "the heuristic failed with status {status}");
        Ok((status == 0 && found > 0 && best.state == 0).then_some(best.algorithm))
    }

    /// Queues the product on the GPU's stream, unless the library has no kernel for it.
    pub fn run(&self, gpu: &Gpu, matmul: &Matmul) -> Result<bool> {
        let stream = gpu.enter().and_then(|()| gpu.working_stream())?;
        let operation = self.describe(matmul)?;
        let [a, b, d] = matmul.layouts.map(|layout| self.layout(layout));
        let a = a?;
        let b = b?;
        let d = d?;
        let key = (matmul.layouts, matmul.transposes, [matmul.bias.is_some(), matmul.is_fast]);
        // The lock also keeps two threads' kernels from taking turns in the workspace.
        let mut algorithms = lock(&self.algorithms);
        let algorithm = match algorithms.get(&key) {
            Some(&known) => known,
            None => *algorithms.entry(key).or_insert(self.find_algorithm(operation.0, [a.0, b.0, d.0])?),
        };
        let Some(algorithm) = algorithm else { return Ok(false) };
        let [at_a, at_b, at_d] = matmul.addresses;
        let beta = f32::from(matmul.c.is_some());
        // SAFETY: the only host memory is the descriptors, the algorithm and the two factors, which outlive the call.
        let status = unsafe {
            (self.functions.cublasLtMatmul)(
                self.handle,
                operation.0,
                &1.0,
                at_a,
                a.0,
                at_b,
                b.0,
                &beta,
                matmul.c.unwrap_or(at_d),
                d.0,
                at_d,
                d.0,
                from_ref(&algorithm),
                self.workspace.address(),
                self.workspace_bytes,
                stream.cast(),
            )
        };
        // The heuristic sees neither the addresses nor beta, so its choice can still be refused.
        ensure!(matches!(status, 0 | NOT_SUPPORTED), Device, NAME, "a product failed with status {status}");
        Ok(status == 0)
    }
}
