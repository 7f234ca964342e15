//! Batched GEMM: many products of one size, as in `torch.matmul`.
//!
//! The operands are dense. Their last two axes hold the matrices, and their leading axes broadcast. A GPU runs all
//! products in one launch, and a CPU's threads share them out. A row's bits depend on neither `m` nor the batch.

use super::{GemmKind, GemmOperand, Problem, Storage, cpu, cuda};
use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::broadcast::Broadcast;
use crate::kernels::elementwise::broadcast_shape;
use crate::tensor::{DType, Operand, Shape, Tensor};

/// A tensor as a batch of matrices.
pub(super) struct Matrices<'a> {
    tensor: &'a Tensor,
    matrix_shape: Shape,
    /// Which matrix each product takes.
    pub of_product: Broadcast,
}

impl<'a> Matrices<'a> {
    fn new(tensor: &'a Tensor, batch_shape: &Shape) -> Result<Self> {
        let matrix_shape = Shape::new(&tensor.shape()[tensor.shape().len() - 2..])?;
        Ok(Self { tensor, matrix_shape, of_product: Broadcast::new(&batch_axes(tensor)?, batch_shape)? })
    }

    fn matrix(&self, product: usize) -> Tensor {
        self.tensor.view(self.of_product.offset(product) * self.matrix_shape.elements(), self.matrix_shape)
    }
}

/// The products of one batched GEMM. None of their sizes is zero.
pub(super) struct Batch<'a> {
    pub first: Problem<'a>,
    pub count: usize,
    pub a: Matrices<'a>,
    pub b: Matrices<'a>,
}

impl Batch<'_> {
    /// Calls `work` with the product at `index`.
    pub fn with_product(&self, index: usize, work: impl FnOnce(Problem<'_>)) {
        let a = self.a.matrix(index);
        let b = self.b.matrix(index);
        work(Problem {
            a: GemmOperand { storage: Storage::Dense(&a), ..self.first.a },
            b: GemmOperand { storage: Storage::Dense(&b), ..self.first.b },
            ..self.first
        });
    }
}

fn batch_axes(tensor: &Tensor) -> Result<Shape> {
    Shape::new(&tensor.shape()[..tensor.shape().len() - 2])
}

/// The products as `[batch.., m, n]` in `dtype`. `kind` says how the matrices of `a` and `b` are stored.
pub fn gemm(device: &Device, kind: GemmKind, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
    let batch_shape = broadcast_shape("gemm", &batch_axes(a)?, &batch_axes(b)?)?;
    let a = Matrices::new(a, &batch_shape)?;
    let b = Matrices::new(b, &batch_shape)?;
    let m = a.matrix_shape[if kind == GemmKind::Wgrad { 1 } else { 0 }];
    let n = b.matrix_shape[if kind == GemmKind::Fprop { 0 } else { 1 }];
    let shape = [&batch_shape[..], &[m, n]].concat();
    if a.tensor.shape().elements() == 0 || b.tensor.shape().elements() == 0 {
        return Tensor::zeros(device, &shape, dtype);
    }

    let first_a = Operand::from(a.matrix(0));
    let first_b = Operand::from(b.matrix(0));
    let batch = Batch { first: Problem::new(kind, &first_a, &first_b)?, count: batch_shape.elements(), a, b };
    let mut output = Tensor::empty(device, &shape, dtype)?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::batched::gemm(cpu, &batch, &mut output)?,
        Backend::Cuda(cuda) => cuda::batched::gemm(cuda, &batch, &output)?,
    }
    Ok(output)
}
