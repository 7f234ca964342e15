//! A GPU's power and temperature, through NVML. Without that library there are no readings.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use ottava::Device;

use super::report::Metric;

const INTERVAL: Duration = Duration::from_millis(100);

/// The highest watts and degrees Celsius, each NaN if it could not be read.
pub type Readings = [f64; 2];

pub struct Sensors(Option<(Sender<()>, JoinHandle<Option<Readings>>)>);

impl Sensors {
    pub fn start(device: &Device) -> Self {
        let Some(uuid) = device.card_uuid() else { return Self(None) };
        let (stop, stopped) = channel();
        let watch = move || {
            // The name without a version comes only with a toolkit.
            let nvml = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().or_else(|_| Nvml::init()).ok()?;
            let gpu = nvml.device_by_uuid(uuid).ok()?;
            let mut highest = [f64::NAN; 2];
            loop {
                let now =
                    [gpu.power_usage().map(|milliwatts| milliwatts / 1000), gpu.temperature(TemperatureSensor::Gpu)];
                highest = std::array::from_fn(|index| {
                    now[index].as_ref().map_or(f64::NAN, |&now| now.into()).max(highest[index])
                });
                if stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    return Some(highest);
                }
            }
        };
        Self(std::thread::Builder::new().spawn(watch).ok().map(|thread| (stop, thread)))
    }

    pub fn stop(self) -> Readings {
        let read = |(stop, thread): (Sender<()>, JoinHandle<_>)| {
            drop(stop);
            thread.join().ok().flatten()
        };
        self.0.and_then(read).unwrap_or([f64::NAN; 2])
    }

    pub fn metrics(by_rank: &[Readings]) -> Vec<Metric> {
        let named = by_rank.iter().enumerate().flat_map(|(rank, &own)| {
            ["gpu_power", "gpu_temperature"].into_iter().zip(own).map(move |each| (rank, each))
        });
        named
            .filter(|(_, (_, value))| !value.is_nan())
            .map(|(rank, (name, value))| Metric::new(format!("{name}:{rank}"), value))
            .collect()
    }
}
