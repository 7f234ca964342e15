//! What a device can do at best, measured now. Benchmarks give their rates as shares of these.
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

/// Long enough to hide the cost of starting.
const LEAST_TIME: Duration = Duration::from_millis(10);
const TRIES: usize = 3;

/// The best rate of `work`, which does an amount that grows with its argument, and returns it.
fn best_rate(device: &Device, work: impl Fn(usize) -> Result<Option<f64>>) -> Result<Option<f64>> {
    let mut rounds = 1;
    let mut rates = Vec::new();
    while rates.len() < TRIES {
        device.synchronize()?;
        let start = Instant::now();
        let Some(amount) = work(rounds)? else { return Ok(None) };
        device.synchronize()?;
        match start.elapsed() {
            time if time >= LEAST_TIME => rates.push(amount / time.as_secs_f64()),
            _ => rounds *= 2,
        }
    }
    Ok(rates.into_iter().reduce(f64::max))
}

/// Floating-point operations per second on operands of `dtype`, with a multiply-add counted as two.
///
/// A CPU without bf16 dot products computes every type in f32. There is no figure for FP8 from sm_89 on, nor for 16-bit types from sm_90 on.
pub fn flops(device: &Device, dtype: DType) -> Result<Option<f64>> {
    ensure!(
        dtype.is_float() || dtype.fp8_max().is_some(),
        DType,
        "flops",
        "{dtype} is not multiplied; use a floating-point type"
    );
    best_rate(device, |rounds| Ok(peak::spin(device, dtype, rounds)?.map(|products| 2.0 * products)))
}

/// The bytes per second that a copy of about `bytes` reads and writes together. A small one stays in the caches.
///
/// On a GPU it is the better of our kernel and the driver's copy.
pub fn copy_bandwidth(device: &Device, bytes: usize) -> Result<f64> {
    const COLUMNS: usize = 4096;
    let source = Tensor::zeros(device, &[bytes.div_ceil(4 * COLUMNS).max(1), COLUMNS], DType::F32)?;
    let rate = |copy: &dyn Fn() -> Result<()>| {
        let copies = |rounds| {
            (0..rounds).try_for_each(|_| copy()).map(|()| Some(2.0 * (source.byte_len() as f64) * rounds as f64))
        };
        copy().and_then(|()| best_rate(device, copies)).map(Option::unwrap_or_default)
    };
    let ours = rate(&|| copy::narrow(device, &source, 1, 0..COLUMNS).map(drop))?;
    let Backend::Cuda(cuda) = device.backend() else { return Ok(ours) };
    let target = Tensor::empty(device, source.shape(), DType::F32)?;
    Ok(ours.max(rate(&|| cuda.gpu.copy(target.address(), cuda.gpu, source.address(), source.byte_len()))?))
}
