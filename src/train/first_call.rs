//! Doing something only once, such as a warning or a check that waits for the device.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Tells the first call of a module, or of any of its clones, from the later ones.
#[derive(Clone, Debug, Default)]
pub(crate) struct FirstCall {
    has_happened: Arc<AtomicBool>,
}

impl FirstCall {
    /// True only once.
    pub fn take(&self) -> bool {
        !self.has_happened.swap(true, Ordering::Relaxed)
    }
}
