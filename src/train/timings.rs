//! The time that each module takes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::device::Device;
use crate::error::Result;
use crate::sync::lock;

/// Collects what the modules of a [timed](super::Context::timed) context take. Cloning shares it.
#[derive(Clone, Debug, Default)]
pub struct Timings(Arc<Mutex<HashMap<String, Duration>>>);

impl Timings {
    /// Each module's total since the last call, longest first. A module's time includes its parts'.
    pub fn take(&self) -> Vec<(String, Duration)> {
        let mut totals: Vec<_> = lock(&self.0).drain().collect();
        totals
            .sort_by(|(name, time), (other_name, other_time)| other_time.cmp(time).then_with(|| name.cmp(other_name)));
        totals
    }

    /// Adds the time of `work` to the total of `name`. It waits for the device before and after.
    pub(super) fn measure<T>(&self, device: &Device, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        device.synchronize()?;
        let start = Instant::now();
        let result = work()?;
        device.synchronize()?;
        *lock(&self.0).entry(name.to_owned()).or_default() += start.elapsed();
        Ok(result)
    }
}
