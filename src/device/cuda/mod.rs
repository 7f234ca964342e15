//! NVIDIA GPUs, through a driver that is loaded at run time.
//!
//! All kernels on a GPU go down one stream, so a buffer can be used again as soon as the host lets go of it. NCCL has a
//! second, and keeps its buffers until the first has been made to wait for it.

pub(crate) mod cublaslt;
mod driver;
mod event;
mod foreign;
mod gpu;
pub(super) mod graph;
mod kernels;
mod library;
mod modules;
pub(crate) mod nccl;
mod probes;
mod tensor_map;

use std::sync::{Arc, Mutex};

use super::tuning::GemmChoice;
use super::{Buffer, Device, GemmKernel};
use crate::error::{Result, error};
use crate::sync::lock;
pub(super) use driver::driver;
pub use foreign::{ForeignBuffer, ForeignStream, Loan};
pub(crate) use gpu::Gpu;
pub(super) use gpu::GpuMemory;
pub(crate) use graph::Recording;
pub(crate) use kernels::Launch;
pub use probes::Rejection;
pub(crate) use probes::Verdict;
pub(crate) use tensor_map::TensorMap;

/// A device that is known to be a GPU.
#[derive(Clone, Copy)]
pub(crate) struct Cuda<'a> {
    pub device: &'a Device,
    pub gpu: &'static Gpu,
    /// Where kernels record the first bad value that they find in a tensor: its kind, value, position and limit.
    pub fault: &'a Buffer,
    pub gemm: &'a Mutex<GemmChoice>,
}

/// The only capability that runs sm_90a.
pub(crate) const HOPPER: u32 = 90;
pub(super) const FAULT_BYTES: usize = size_of::<[i64; 4]>();

/// The last word that was handed out of a cleared buffer.
type Zeros = Option<(Arc<Buffer>, usize)>;

impl Cuda<'_> {
    /// A buffer, and the offset of four zero bytes in it that no one else has been given.
    pub fn zeroed_word(self) -> Result<(Arc<Buffer>, usize)> {
        let mut of_graph = None;
        if !graph::swap_zeros(&mut of_graph) {
            return self.next_zero(&mut lock(&self.gpu.zeros));
        }
        let word = self.next_zero(&mut of_graph);
        graph::swap_zeros(&mut of_graph);
        word
    }

    fn next_zero(self, zeros: &mut Zeros) -> Result<(Arc<Buffer>, usize)> {
        const BYTES: usize = 4096;
        let next = match zeros.take() {
            Some((buffer, offset)) if offset + 4 < BYTES => (buffer, offset + 4),
            _ => {
                let buffer = self.device.allocate(BYTES)?;
                self.gpu.clear(buffer.address(), BYTES)?;
                (Arc::new(buffer), 0)
            }
        };
        Ok(zeros.insert(next).clone())
    }

    /// Whether the sm_90a kernels run on this GPU, and no pin rules them out.
    pub fn offers_hopper(self) -> bool {
        self.gpu.capability == HOPPER && lock(self.gemm).pinned != Some(GemmKernel::Portable)
    }

    /// Waits for all work, and fills `to` from `address`. It fails, once, if a kernel has found bad data.
    pub fn download(self, address: u64, to: &mut [u8]) -> Result<()> {
        let mut fault = [0i64; 4];
        self.gpu.download(self.fault.address(), bytemuck::cast_slice_mut(&mut fault))?;
        let [kind, value, position, limit] = fault;
        let cause = match kind {
            0 => return self.gpu.download(address, to),
            1 => format!("index {value} at position {position} is out of range; use 0..{limit}"),
            2 => format!("target {value} at position {position} is out of range; use 0..{limit} or ignore_index"),
            4 => format!("offset {value} at position {position} does not fit; offsets rise from 0 to {limit}"),
            _ => format!("cu_seqlens has {value} at position {position}; they must rise from 0 to the {limit} tokens"),
        };
        self.gpu.clear(self.fault.address(), FAULT_BYTES)?;
        Err(error!(Data, format!("an earlier kernel on {}", self.device), "{cause}"))
    }
}
