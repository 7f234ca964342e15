//! The time that each module takes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::sync::lock;

/// Collects what the modules of a [timed](super::Context::timed) context take. Cloning shares it.
#[derive(Clone, Debug, Default)]
pub struct Timings(Arc<Mutex<HashMap<String, Duration>>>);

impl Timings {
    /// Each module's total since the last call, longest first. A module's time includes its parts'.
    pub fn take(&self) -> Vec<(String, Duration)> {
        let mut totals: Vec<_> = lock(&self.0).drain().collect();
        totals.sort_unstable_by(|(name, time), (other_name, other_time)| {
            other_time.cmp(time).then_with(|| name.cmp(other_name))
        });
        totals
    }

    /// Adds `time` to the total of the module called `name`.
    pub(super) fn add(&self, name: &str, time: Duration) {
        *lock(&self.0).entry(name.to_owned()).or_default() += time;
    }
}
