//! How the request for batch invariance reaches the kernels: on the device handle that every one of them is given.
//!
//! A tensor keeps the handle that it was made with, so operations that take no context follow their operands.

use super::{Device, GemmKernel, Handle};
use crate::error::{Result, ensure};

impl Device {
    /// This handle with or without the request. Everything else stays shared with `self`.
    pub(crate) fn with_batch_invariance(&self, is_batch_invariant: bool) -> Self {
        Self(Handle { is_batch_invariant, ..self.0.clone() })
    }

    /// Whether a forward kernel must sum each token's results in an order that no other token can change. Neither its
    /// choice nor its tiling may then depend on the number of rows, unless all choices give the same bits.
    pub(crate) fn is_batch_invariant(&self) -> bool {
        self.0.is_batch_invariant
    }

    /// Fails if the pinned GEMM kernel cannot be batch-invariant.
    pub(crate) fn check_batch_invariance(&self) -> Result<()> {
        let pinned = self.gemm_selection().and_then(|selection| selection.pinned);
        ensure!(
            pinned != Some(GemmKernel::CublasLt),
            Config,
            "batch invariance",
            "cublaslt is pinned, and it picks its order of summation by the number of rows; pin another GEMM kernel, \
             or none"
        );
        Ok(())
    }
}
