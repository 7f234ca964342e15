//! Samples a GPU's power and temperature through NVML. Without that library there are no readings.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use ottava::Device;

use super::measurement::Metric;

const SAMPLING_INTERVAL: Duration = Duration::from_millis(100);

/// The highest values that were sampled. Each is NaN if it could not be read.
#[derive(Clone, Copy)]
pub struct PeakReadings {
    pub watts: f64,
    pub celsius: f64,
}

impl PeakReadings {
    pub const UNKNOWN: Self = Self { watts: f64::NAN, celsius: f64::NAN };

    /// The readings that are known, named for `rank`.
    pub fn metrics(self, rank: usize) -> Vec<Metric> {
        let mut metrics = vec![
            Metric::new(format!("gpu_power:{rank}"), self.watts),
            Metric::new(format!("gpu_temperature:{rank}"), self.celsius),
        ];
        metrics.retain(|metric| !metric.value.is_nan());
        metrics
    }
}

/// A thread that samples one GPU.
pub struct GpuMonitor {
    /// Nothing is ever sent: dropping it ends the thread.
    stop_signal: Sender<()>,
    thread: JoinHandle<Option<PeakReadings>>,
}

impl GpuMonitor {
    /// Returns `None` if `device` is no GPU, or if the thread cannot start.
    pub fn start(device: &Device) -> Option<Self> {
        let uuid = device.card_uuid()?;
        let (stop_signal, stop_receiver) = channel();
        let thread = std::thread::Builder::new().spawn(move || sample_until_stopped(uuid, &stop_receiver)).ok()?;
        Some(Self { stop_signal, thread })
    }

    pub fn stop(self) -> Option<PeakReadings> {
        drop(self.stop_signal);
        self.thread.join().ok()?
    }
}

fn sample_until_stopped(uuid: String, stop_receiver: &Receiver<()>) -> Option<PeakReadings> {
    // On Linux the crate's default is the name without a version, which only the CUDA toolkit installs.
    let nvml = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().or_else(|_| Nvml::init()).ok()?;
    let gpu = nvml.device_by_uuid(uuid).ok()?;
    let mut peak = PeakReadings::UNKNOWN;
    loop {
        if let Ok(milliwatts) = gpu.power_usage() {
            peak.watts = peak.watts.max((milliwatts / 1000).into());
        }
        if let Ok(celsius) = gpu.temperature(TemperatureSensor::Gpu) {
            peak.celsius = peak.celsius.max(celsius.into());
        }
        if stop_receiver.recv_timeout(SAMPLING_INTERVAL) != Err(RecvTimeoutError::Timeout) {
            return Some(peak);
        }
    }
}
