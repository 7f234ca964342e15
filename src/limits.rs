//! Measuring a device's peak arithmetic rate and memory bandwidth. Benchmarks give their rates as fractions of these.
//!
//! ```
//! let device = ottava::Device::cpu()?;
//! assert!(ottava::limits::copy_bandwidth(&device, 1 << 20)? > 0.0);
//! # Ok::<(), ottava::Error>(())
//! ```

use std::time::{Duration, Instant};

use crate::device::{Backend, Device};
use crate::error::{Result, ensure};
use crate::kernels::{copy, peak};
use crate::tensor::{DType, Tensor};

/// A shorter measurement would be dominated by the cost of launching and waiting.
const MIN_MEASUREMENT_TIME: Duration = Duration::from_millis(10);
const MEASUREMENTS: usize = 3;

/// The best of several measurements of `run`, in units of work per second.
///
/// `run` takes a number of iterations, which is doubled until it lasts long enough. It returns the units of work that
/// it did, or `None` if this device cannot be measured so.
fn best_rate(device: &Device, run: impl Fn(usize) -> Result<Option<f64>>) -> Result<Option<f64>> {
    let mut iterations = 1;
    let mut rates = Vec::new();
    while rates.len() < MEASUREMENTS {
        device.synchronize()?;
        let start = Instant::now();
        let Some(units) = run(iterations)? else { return Ok(None) };
        device.synchronize()?;
        let elapsed = start.elapsed();

        if elapsed >= MIN_MEASUREMENT_TIME {
            rates.push(units / elapsed.as_secs_f64());
        } else {
            iterations *= 2;
        }
    }
    Ok(rates.into_iter().reduce(f64::max))
}

/// Floating-point operations per second on operands of `dtype`, with a multiply-add counted as two.
///
/// A CPU without bf16 dot products computes every type in f32. There is no figure for FP8 from sm_89 on, nor for 16-bit
/// types from sm_90 on.
pub fn flops(device: &Device, dtype: DType) -> Result<Option<f64>> {
    let is_floating_point = dtype.is_float() || dtype.fp8_max().is_some();
    ensure!(is_floating_point, DType, "flops", "{dtype} is not multiplied; use a floating-point type");
    best_rate(device, |iterations| {
        let multiply_adds = peak::run_multiply_adds(device, dtype, iterations)?;
        Ok(multiply_adds.map(|count| 2.0 * count))
    })
}

/// The bytes per second that a copy of about `bytes` reads and writes together. A small one stays in the caches.
///
/// On a GPU it is the better of our kernel and the driver's copy.
pub fn copy_bandwidth(device: &Device, bytes: usize) -> Result<f64> {
    const COLUMNS: usize = 4096;
    let rows = bytes.div_ceil(COLUMNS * size_of::<f32>()).max(1);
    let source = Tensor::zeros(device, &[rows, COLUMNS], DType::F32)?;
    let bytes = source.byte_len();

    let kernel_copy = || copy::narrow(device, &source, 1, 0..COLUMNS).map(drop);
    let kernel_bandwidth = bandwidth_of(device, bytes, &kernel_copy)?;
    let Backend::Cuda(cuda) = device.backend() else { return Ok(kernel_bandwidth) };

    let destination = Tensor::empty(device, source.shape(), DType::F32)?;
    let driver_copy = || cuda.gpu.copy(destination.address(), cuda.gpu, source.address(), bytes);
    Ok(kernel_bandwidth.max(bandwidth_of(device, bytes, &driver_copy)?))
}

/// The bandwidth of `copy`, which reads `bytes` and writes as many.
fn bandwidth_of(device: &Device, bytes: usize, copy: &dyn Fn() -> Result<()>) -> Result<f64> {
    // The first call may allocate or load a kernel, so it is not timed.
    copy()?;
    let rate = best_rate(device, |iterations| {
        for _ in 0..iterations {
            copy()?;
        }
        Ok(Some(2.0 * bytes as f64 * iterations as f64))
    })?;
    Ok(rate.unwrap_or_default())
}
