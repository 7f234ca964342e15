//! Activation functions outside a linear's epilogue.

use crate::error::Result;
use crate::fp8::Quantizer;
use crate::kernels::activation::{self as kernel, Activation};
use crate::kernels::quantize::Emit;
use crate::tensor::{Operand, Tensor};

/// Applies `activation`, and casts for its consumer in the same pass.
pub fn activation(activation: Activation, input: &Tensor, next: &Quantizer) -> Result<Operand> {
    let device = input.device();
    input.check_float("activation", "the input", device)?;
    let emitted = next
        .cast_output_of(device, Emit::dense(input.dtype()), |emit| kernel::forward(device, activation, input, emit))?;
    Ok(emitted.operand)
}

/// The gradient of [`activation`]'s input.
pub fn activation_backward(activation: Activation, input: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    input.check_float("activation", "the input", input.device())?;
    kernel::backward(input.device(), activation, input, gradient, &Emit::dense(input.dtype()))?.into_dense()
}
