use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::words;
use crate::tensor::Tensor;

fn run(cuda: Cuda<'_>, kernel: &str, [table, indices, rows]: [&Tensor; 3], columns: usize) -> Result<()> {
    let tokens = indices.shape().elements();
    Launch::warp_per_item("embedding", kernel, tokens)
        .run(cuda, words![table, indices, rows, table.shape().rows(), tokens, columns, cuda])
}

pub fn gather(cuda: Cuda<'_>, table: &Tensor, indices: &Tensor, output: &Tensor) -> Result<()> {
    run(cuda, "gather", [table, indices, output], table.shape().columns() * table.dtype().size())
}

pub fn scatter_add(cuda: Cuda<'_>, table: &mut Tensor, indices: &Tensor, rows: &Tensor) -> Result<()> {
    table.make_unique()?;
    run(cuda, "scatter_add", [table, indices, rows], table.shape().columns())
}
