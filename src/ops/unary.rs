//! Functions of one tensor, element by element. Each backward takes the input, not the output.

use crate::error::{Result, ensure};
use crate::kernels::pointwise::{self, Function, Unary};
use crate::tensor::Tensor;

/// Checks the constants that `function` holds.
fn check_constants(name: &str, function: Unary) -> Result<()> {
    match function {
        Unary::Pow(exponent) => {
            ensure!(exponent.is_finite(), Config, name, "the exponent is {exponent}; use a finite one");
        }
        Unary::Clamp { min, max } => {
            ensure!(min <= max, Config, name, "the bounds are {min} and {max}; use a min that is at most the max");
        }
        Unary::SoftCap(cap) => {
            let is_valid = cap > 0.0 && cap.is_normal();
            ensure!(is_valid, Config, name, "the cap is {cap:?}; use a finite one of at least {:e}", f32::MIN_POSITIVE);
        }
        _ => {}
    }
    Ok(())
}

fn forward(name: &str, function: Unary, input: &Tensor) -> Result<Tensor> {
    check_constants(name, function)?;
    input.check_float(name, "the input", input.device())?;
    pointwise::apply(input.device(), Function::Forward(function), &[input], input.shape(), input.dtype())
}

fn backward(name: &str, function: Unary, input: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    check_constants(name, function)?;
    input.check_float(name, "the input", input.device())?;
    gradient.check(name, "the gradient", input.device(), input.shape(), input.dtype())?;
    pointwise::apply(input.device(), Function::Backward(function), &[input, gradient], input.shape(), input.dtype())
}

/// Declares each function that takes no constant, and its backward.
macro_rules! functions {
    ($($(#[$documentation:meta])+ $name:ident, $backward:ident: $function:ident;)+) => {$(
        $(#[$documentation])+
        pub fn $name(input: &Tensor) -> Result<Tensor> {
            forward(stringify!($name), Unary::$function, input)
        }

        #[doc = concat!("The gradient of [`", stringify!($name), "`]'s input.")]
        pub fn $backward(input: &Tensor, gradient: &Tensor) -> Result<Tensor> {
            backward(stringify!($name), Unary::$function, input, gradient)
        }
    )+};
}

functions! {
    /// The hyperbolic tangent.
    tanh, tanh_backward: Tanh;
    /// `1 / (1 + exp(-input))`
    sigmoid, sigmoid_backward: Sigmoid;
    /// e to the power of `input`.
    exp, exp_backward: Exp;
    /// The natural logarithm. It is -∞ at zero, and NaN below.
    log, log_backward: Log;
    /// The square root. It is NaN below zero.
    sqrt, sqrt_backward: Sqrt;
    /// `1 / sqrt(input)`
    rsqrt, rsqrt_backward: Rsqrt;
    /// The absolute value. Its slope at zero is zero.
    abs, abs_backward: Abs;
    /// The sine of an angle in radians, of any size.
    sin, sin_backward: Sin;
    /// The cosine of an angle in radians, of any size.
    cos, cos_backward: Cos;
}

/// `input` to a finite power. A negative input gives NaN unless the exponent is whole.
pub fn pow(input: &Tensor, exponent: f32) -> Result<Tensor> {
    forward("pow", Unary::Pow(exponent), input)
}

/// The gradient of [`pow`]'s input.
pub fn pow_backward(input: &Tensor, exponent: f32, gradient: &Tensor) -> Result<Tensor> {
    backward("pow", Unary::Pow(exponent), input, gradient)
}

/// `input + addend`. The input's gradient is the result's.
pub fn add_scalar(input: &Tensor, addend: f32) -> Result<Tensor> {
    forward("add_scalar", Unary::AddScalar(addend), input)
}

/// `input` limited to `min..=max`. A bound may be infinite, and NaN stays NaN.
pub fn clamp(input: &Tensor, min: f32, max: f32) -> Result<Tensor> {
    forward("clamp", Unary::Clamp { min, max }, input)
}

/// The gradient of [`clamp`]'s input. It passes where the input is within the bounds or on one.
pub fn clamp_backward(input: &Tensor, min: f32, max: f32, gradient: &Tensor) -> Result<Tensor> {
    backward("clamp", Unary::Clamp { min, max }, input, gradient)
}

/// `cap * tanh(input / cap)` in one pass, for a positive cap. Gemma 2 bounds its logits so.
pub fn soft_cap(input: &Tensor, cap: f32) -> Result<Tensor> {
    forward("soft_cap", Unary::SoftCap(cap), input)
}

/// The gradient of [`soft_cap`]'s input.
pub fn soft_cap_backward(input: &Tensor, cap: f32, gradient: &Tensor) -> Result<Tensor> {
    backward("soft_cap", Unary::SoftCap(cap), input, gradient)
}
