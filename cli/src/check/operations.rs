//! The workloads of the operations that users compose their own blocks from.

use ottava::Result;
use ottava::ops::Comparison;
use ottava::prelude::*;

use super::workloads::Setup;

/// The functions that work element by element, and their gradients.
pub fn functions(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let x = &setup.random("x", &[5, 67])?;
    let row = &setup.random("row", &[67])?;
    let gradient = &setup.random("gradient", x.shape())?;
    let positive = &ops::add_scalar(&ops::abs(x)?, 0.5)?;
    let angles = &ops::scale(x, 1024.0)?;
    let (grad_dividend, grad_divisor) = ops::divide_backward(row, positive, gradient)?;
    let (grad_larger, _) = ops::maximum_backward(x, row, gradient)?;
    Ok(vec![
        ops::tanh(x)?,
        ops::tanh_backward(x, gradient)?,
        ops::sigmoid(x)?,
        ops::sigmoid_backward(x, gradient)?,
        ops::exp(x)?,
        ops::log(positive)?,
        ops::sqrt(positive)?,
        ops::rsqrt_backward(positive, gradient)?,
        ops::sin(angles)?,
        ops::cos(angles)?,
        ops::pow(positive, 1.7)?,
        ops::clamp(x, -0.5, 1.0)?,
        ops::soft_cap(x, 1.5)?,
        ops::soft_cap_backward(x, 1.5, gradient)?,
        ops::divide(row, positive)?,
        ops::maximum(x, row)?,
        ops::minimum(x, row)?,
        ops::where_(&ops::compare(x, Comparison::Less, row)?, gradient, row)?,
        grad_dividend,
        grad_divisor,
        grad_larger,
    ])
}

/// Softmaxes, running sums and the top k, on rows that take one warp and on rows that take a whole block.
pub fn along_axis(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (shape, axis, k) in [([37, 3], 0, 5), ([2, 1301], 1, 70)] {
        let x = &setup.random("x", &shape)?;
        let gradient = &setup.random("gradient", &shape)?;
        let probabilities = ops::softmax(x, axis)?;
        let logarithms = ops::log_softmax(x, axis)?;
        let best = ops::top_k(x, k, axis)?;
        results.extend([
            ops::softmax_backward(&probabilities, gradient, axis)?,
            ops::log_softmax_backward(&logarithms, gradient, axis)?,
            ops::cumsum(x, axis)?,
            ops::cumsum_backward(gradient, axis)?,
            ops::take_along_axis_backward(&best.values, &best.indices, &shape, axis)?,
            probabilities,
            logarithms,
            best.values,
        ]);
    }
    Ok(results)
}

/// Products that take a tile each, and ones so small that they share a block.
pub fn batched_gemm(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (m, n, k) in [(37, 40, 35), (3, 5, 4)] {
        let a = setup.random("a", &[2, m, k])?;
        let b = setup.random("b", &[2, k, n])?;
        let (grad_a, grad_b) = ops::batched_matmul_backward(&a, &b, &setup.random("gradient", &[2, m, n])?)?;
        results.extend([ops::batched_matmul(&a, &b)?, grad_a, grad_b]);
    }
    Ok(results)
}
