//! The arithmetic of `ops` on variables: element-wise functions, reductions and products.

use super::Var;
use crate::error::Result;
use crate::fp8::Quantizer;
use crate::modules::Activation;
use crate::ops::{self, Comparison};
use crate::tensor::{DType, Tensor};

/// Defines methods whose backward function takes the input, the method's other arguments and the gradient.
macro_rules! functions_of_one {
    ($($name:ident($($argument:ident: $type:ty),*), $backward:ident;)+) => {$(
        #[doc = concat!("[`ops::", stringify!($name), "`]")]
        pub fn $name(&self $(, $argument: $type)*) -> Result<Self> {
            let input = self.value().clone();
            let output = ops::$name(&input $(, $argument)*)?;
            self.unary(stringify!($name), output, move |gradient| ops::$backward(&input, $($argument,)* gradient))
        }
    )+};
}

/// Defines methods whose backward function takes both operands and the gradient.
macro_rules! functions_of_two {
    ($($name:ident, $backward:ident;)+) => {$(
        #[doc = concat!("[`ops::", stringify!($name), "`]")]
        pub fn $name(&self, other: impl Into<Self>) -> Result<Self> {
            let other = other.into();
            let a = self.value().clone();
            let b = other.value().clone();
            let output = ops::$name(&a, &b)?;
            self.binary(stringify!($name), &other, output, move |gradient| ops::$backward(&a, &b, gradient))
        }
    )+};
}

impl Var {
    functions_of_one! {
        tanh(), tanh_backward;
        sigmoid(), sigmoid_backward;
        exp(), exp_backward;
        log(), log_backward;
        sqrt(), sqrt_backward;
        rsqrt(), rsqrt_backward;
        abs(), abs_backward;
        sin(), sin_backward;
        cos(), cos_backward;
        pow(exponent: f32), pow_backward;
        clamp(min: f32, max: f32), clamp_backward;
        soft_cap(cap: f32), soft_cap_backward;
    }

    functions_of_two! {
        multiply, multiply_backward;
        divide, divide_backward;
        maximum, maximum_backward;
        minimum, minimum_backward;
        batched_matmul, batched_matmul_backward;
    }

    /// [`ops::add`]
    pub fn add(&self, other: impl Into<Self>) -> Result<Self> {
        let other = other.into();
        let a_shape = *self.shape();
        let b_shape = *other.shape();
        self.binary("add", &other, ops::add(self.value(), other.value())?, move |gradient| {
            Ok((ops::add_backward(gradient, &a_shape)?, ops::add_backward(gradient, &b_shape)?))
        })
    }

    /// [`ops::subtract`]
    pub fn subtract(&self, other: impl Into<Self>) -> Result<Self> {
        let other = other.into();
        let a_shape = *self.shape();
        let b_shape = *other.shape();
        let output = ops::subtract(self.value(), other.value())?;
        self.binary("subtract", &other, output, move |gradient| ops::subtract_backward(gradient, &a_shape, &b_shape))
    }

    /// [`ops::matmul`]: `self · weightᵀ` for a `weight` of `[n, k]`, like PyTorch's `linear`.
    pub fn linear(&self, weight: impl Into<Self>) -> Result<Self> {
        let weight = weight.into();
        let input = self.value().clone();
        let weight_values = weight.value().clone();
        let output = ops::matmul(&input, &weight_values)?;
        self.binary("linear", &weight, output, move |gradient| ops::matmul_backward(input, weight_values, gradient))
    }

    /// [`ops::add_scalar`]
    pub fn add_scalar(&self, addend: f32) -> Result<Self> {
        self.unary("add_scalar", ops::add_scalar(self.value(), addend)?, |gradient| Ok(gradient.clone()))
    }

    /// [`ops::scale`]
    pub fn scale(&self, factor: f32) -> Result<Self> {
        self.unary("scale", ops::scale(self.value(), factor)?, move |gradient| ops::scale_backward(gradient, factor))
    }

    /// [`ops::cast`]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        let input_dtype = self.dtype();
        self.unary("cast", ops::cast(self.value(), dtype)?, move |gradient| ops::cast_backward(gradient, input_dtype))
    }

    /// [`ops::activation`], without a cast.
    pub fn activation(&self, activation: Activation) -> Result<Self> {
        let input = self.value().clone();
        let output = ops::activation(activation, &input, &Quantizer::none())?.into_dense()?;
        self.unary("activation", output, move |gradient| ops::activation_backward(activation, &input, gradient))
    }

    /// [`ops::compare`]. The result is a `Bool` tensor, which has no gradient.
    pub fn compare(&self, comparison: Comparison, other: impl Into<Self>) -> Result<Tensor> {
        ops::compare(self.value(), comparison, other.into().value())
    }

    /// [`ops::where_`]: this variable where `condition` is true, and `other` elsewhere.
    pub fn where_(&self, condition: &Tensor, other: impl Into<Self>) -> Result<Self> {
        let other = other.into();
        let condition = condition.clone();
        let true_shape = *self.shape();
        let false_shape = *other.shape();
        let output = ops::where_(&condition, self.value(), other.value())?;
        self.binary("where", &other, output, move |gradient| {
            ops::where_backward(&condition, gradient, &true_shape, &false_shape)
        })
    }

    /// [`ops::sum`]
    pub fn sum(&self, axis: impl Into<Option<usize>>) -> Result<Self> {
        let axis = axis.into();
        let shape = *self.shape();
        self.unary("sum", ops::sum(self.value(), axis)?, move |gradient| ops::sum_backward(gradient, &shape, axis))
    }

    /// [`ops::mean`]
    pub fn mean(&self, axis: impl Into<Option<usize>>) -> Result<Self> {
        let axis = axis.into();
        let shape = *self.shape();
        self.unary("mean", ops::mean(self.value(), axis)?, move |gradient| ops::mean_backward(gradient, &shape, axis))
    }

    /// [`ops::cumsum`]
    pub fn cumsum(&self, axis: usize) -> Result<Self> {
        self.unary("cumsum", ops::cumsum(self.value(), axis)?, move |gradient| ops::cumsum_backward(gradient, axis))
    }

    /// [`ops::softmax`]
    pub fn softmax(&self, axis: usize) -> Result<Self> {
        let output = ops::softmax(self.value(), axis)?;
        self.unary("softmax", output.clone(), move |gradient| ops::softmax_backward(&output, gradient, axis))
    }

    /// [`ops::log_softmax`]
    pub fn log_softmax(&self, axis: usize) -> Result<Self> {
        let output = ops::log_softmax(self.value(), axis)?;
        self.unary("log_softmax", output.clone(), move |gradient| ops::log_softmax_backward(&output, gradient, axis))
    }
}
