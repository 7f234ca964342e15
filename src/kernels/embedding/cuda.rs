use super::Held;
use crate::device::{Cuda, Launch};
use crate::error::{Result, ensure};
use crate::kernels::cuda::words;
use crate::tensor::{DType, Tensor};

pub fn gather(cuda: Cuda<'_>, (table, held): (&Tensor, Held), indices: &Tensor, output: &Tensor) -> Result<()> {
    let tokens = indices.shape().elements();
    let bytes = table.shape().columns() * table.dtype().size();
    Launch::warp_per_item("embedding", "gather", tokens).run(
        cuda,
        words![table, indices, output, None::<Tensor>, table.shape().rows(), held.first, held.all, tokens, bytes, cuda],
    )
}

pub fn scatter_add(cuda: Cuda<'_>, (table, held): (&mut Tensor, Held), indices: &Tensor, rows: &Tensor) -> Result<()> {
    let tokens = indices.shape().elements();
    let shape = *table.shape();
    ensure!(i32::try_from(tokens).is_ok(), Shape, "embedding", "{tokens} tokens; the limit on a GPU is {}", i32::MAX);
    table.make_unique()?;
    let links = Tensor::empty(cuda.device, &[tokens, 2], DType::I32)?;
    let arguments =
        words![*table, indices, rows, links, shape.rows(), held.first, held.all, tokens, shape.columns(), cuda];
    Launch::thread_per_item("embedding", "link", tokens).run(cuda, arguments.clone())?;
    Launch::warp_per_item("embedding", "scatter_add", tokens).run(cuda, arguments)
}
