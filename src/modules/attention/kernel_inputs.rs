//! Attention's inputs as its forward kernel reads them, which is also how they are saved for backward.

use crate::device::Device;
use crate::error::Result;
use crate::fp8::Fp8Attention;
use crate::kernels::attention::fp8::Fp8Problem;
use crate::kernels::attention::{self as kernel, ForwardOutputs, Problem};
use crate::kernels::quantize::Emit;
use crate::tensor::{Tensor, VisitTensors};

#[derive(Clone, Debug)]
pub enum KernelInputs {
    HighPrecision(Problem),
    Fp8(Fp8Problem),
}

impl KernelInputs {
    pub fn new(device: &Device, problem: Problem, fp8: Fp8Attention) -> Result<Self> {
        match fp8 {
            Fp8Attention::Off => Ok(Self::HighPrecision(problem)),
            Fp8Attention::DotProduct | Fp8Attention::Multihead => Fp8Problem::cast(device, &problem).map(Self::Fp8),
        }
    }

    pub fn forward(&self, device: &Device, emit: &Emit) -> Result<ForwardOutputs> {
        match self {
            Self::HighPrecision(problem) => kernel::forward(device, problem, emit),
            Self::Fp8(problem) => problem.forward(device, emit),
        }
    }

    /// For the backward pass and for ring attention, which read no FP8.
    pub fn in_high_precision(&self, device: &Device) -> Result<Problem> {
        match self {
            Self::HighPrecision(problem) => Ok(problem.clone()),
            Self::Fp8(problem) => problem.widened(device),
        }
    }
}

impl VisitTensors for KernelInputs {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        match self {
            Self::HighPrecision(problem) => problem.visit_tensors(visit),
            Self::Fp8(problem) => problem.visit_tensors(visit),
        }
    }
}
