//! Products of batches of matrices, by the rules of `torch.matmul`.

use crate::error::{Result, ensure, error};
use crate::kernels::elementwise::{broadcast_shape, sum_to};
use crate::kernels::gemm::{GemmKind, batched};
use crate::tensor::{DType, Shape, Tensor};

const NAME: &str = "batched_matmul";

/// The operands as the kernel takes them, with at least two axes each.
struct Product {
    /// `[.., m, k]`
    a: Tensor,
    /// `[.., k, n]`
    b: Tensor,
    /// `[.., m, n]`
    kernel_shape: Shape,
    /// The same elements, as the caller sees them.
    result_shape: Shape,
}

impl Product {
    fn new(a: &Tensor, b: &Tensor) -> Result<Self> {
        a.check_float(NAME, "the first operand", a.device())?;
        b.check(NAME, "the second operand", a.device(), b.shape(), a.dtype())?;
        let shapes = || format!("the shapes are {} and {}", a.shape(), b.shape());
        let (a_batch, a_matrix) = a.shape().split_at(a.shape().len().saturating_sub(2));
        let (b_batch, b_matrix) = b.shape().split_at(b.shape().len().saturating_sub(2));
        let fits = !a_matrix.is_empty() && a_matrix.last() == b_matrix.first();
        ensure!(fits, Shape, NAME, "{}; use [.., m, k] and [.., k, n]", shapes());
        let batch = broadcast_shape(NAME, &Shape::new(a_batch)?, &Shape::new(b_batch)?)
            .map_err(|_| error!(Shape, NAME, "{}, whose leading axes do not broadcast", shapes()))?;

        // A vector has no axis for `m` or `n`, and then neither has the result.
        let m_axis = &a_matrix[..a_matrix.len() - 1];
        let n_axis = &b_matrix[1..];
        let result_shape = Shape::new(&[&batch[..], m_axis, n_axis].concat())?;
        let m: usize = m_axis.iter().product();
        let n: usize = n_axis.iter().product();
        let k = b_matrix[0];

        if b_batch.iter().all(|&size| size == 1) {
            // One tall product is faster, and its backward pass needs no gradient of `b` for each matrix of `a`.
            let rows = a.shape().rows();
            let kernel_shape = Shape::new(&[rows, n])?;
            return Ok(Self { a: a.reshape(&[rows, k])?, b: b.reshape(&[k, n])?, kernel_shape, result_shape });
        }
        let kernel_shape = Shape::new(&[&batch[..], &[m, n]].concat())?;
        Ok(Self { a: a.reshape(&[a_batch, &[m, k]].concat())?, b: b.clone(), kernel_shape, result_shape })
    }
}

/// `a · b` for `[.., m, k]` and `[.., k, n]` of one dtype, summed in f32. The leading axes broadcast.
///
/// As in `torch.matmul`, a vector counts as one row of `a` or one column of `b`, and the result lacks that axis.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let rows = Tensor::from_slice(&device, &[2, 1, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let columns = ops::transpose(&rows, 1, 2)?;
/// assert_eq!(ops::batched_matmul(&rows, &columns)?.to_f32()?, [5.0, 25.0]);
/// # Ok::<(), ottava::Error>(())
/// ```
pub fn batched_matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let product = Product::new(a, b)?;
    // `b` is stored as `[k, n]`, like the weight in a linear's dgrad.
    batched::gemm(a.device(), GemmKind::Dgrad, &product.a, &product.b, a.dtype())?.reshape(&product.result_shape)
}

/// The gradients of [`batched_matmul`]'s operands.
pub fn batched_matmul_backward(a: &Tensor, b: &Tensor, gradient: &Tensor) -> Result<(Tensor, Tensor)> {
    let device = a.device();
    let product = Product::new(a, b)?;
    gradient.check(NAME, "the gradient", device, &product.result_shape, a.dtype())?;
    let gradient = gradient.reshape(&product.kernel_shape)?;

    let matrix_count = |shape: &Shape| shape.outer_size(shape.len() - 2);
    let gradient_of = |operand: &Tensor, kind, left: &Tensor, right: &Tensor| {
        // Terms that are summed stay in f32, so that the result is rounded only once.
        let is_repeated = matrix_count(operand.shape()) != matrix_count(gradient.shape());
        let terms = batched::gemm(device, kind, left, right, if is_repeated { DType::F32 } else { a.dtype() })?;
        sum_to(device, &terms, operand.shape(), a.dtype())
    };
    Ok((
        gradient_of(&product.a, GemmKind::Fprop, &gradient, &product.b)?.reshape(a.shape())?,
        gradient_of(&product.b, GemmKind::Wgrad, &product.a, &gradient)?.reshape(b.shape())?,
    ))
}
