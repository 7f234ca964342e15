//! Launches `cuda/embedding.cu`.

use super::TableShard;
use crate::device::{Cuda, Launch};
use crate::error::{Result, ensure};
use crate::kernels::cuda::args::{Array, Fault};
use crate::kernels::cuda::kernel_argument;
use crate::tensor::{DType, Tensor};

kernel_argument! {
    struct EmbeddingIndices {
        indices: Array,
        tokens: usize,
        first_row: usize,
        table_rows: usize,
        vocabulary_size: usize,
        fault: Fault,
    }

    struct EmbeddingGather {
        table: Array,
        lookup: EmbeddingIndices,
        output: Array,
        row_bytes: usize,
    }

    struct LinkTokens {
        indices: Array,
        links: Array,
        tokens: usize,
    }

    struct EmbeddingScatterAdd {
        table: Array,
        lookup: EmbeddingIndices,
        rows: Array,
        links: Array,
        columns: usize,
        padding_row: i64,
    }
}

impl EmbeddingIndices {
    fn new(cuda: Cuda<'_>, table: &Tensor, shard: TableShard, indices: &Tensor) -> Self {
        Self {
            indices: indices.into(),
            tokens: indices.shape().elements(),
            first_row: shard.first_row,
            table_rows: table.shape().rows(),
            vocabulary_size: shard.total_rows,
            fault: cuda.into(),
        }
    }
}

pub fn gather(cuda: Cuda<'_>, table: &Tensor, shard: TableShard, indices: &Tensor, output: &Tensor) -> Result<()> {
    let arguments = EmbeddingGather {
        table: table.into(),
        lookup: EmbeddingIndices::new(cuda, table, shard, indices),
        output: output.into(),
        row_bytes: table.shape().columns() * table.dtype().size(),
    };
    cuda.launch(Launch::warp_per_item("embedding", "gather", indices.shape().elements()), &arguments)
}

pub fn scatter_add(
    cuda: Cuda<'_>,
    table: &mut Tensor,
    shard: TableShard,
    indices: &Tensor,
    rows: &Tensor,
    padding_row: Option<usize>,
) -> Result<()> {
    let tokens = indices.shape().elements();
    ensure!(i32::try_from(tokens).is_ok(), Shape, "embedding", "{tokens} tokens; the limit on a GPU is {}", i32::MAX);
    table.make_unique()?;

    // The tokens with one index are first linked into a list, so that one warp can sum them in order.
    let links = Tensor::empty(cuda.device, &[tokens, 2], DType::I32)?;
    let arguments = LinkTokens { indices: indices.into(), links: Array::from(&links), tokens };
    cuda.launch(Launch::thread_per_item("embedding", "link", tokens), &arguments)?;

    let arguments = EmbeddingScatterAdd {
        table: Array::from(&*table),
        lookup: EmbeddingIndices::new(cuda, table, shard, indices),
        rows: rows.into(),
        links: Array::from(&links),
        columns: table.shape().columns(),
        padding_row: padding_row.map_or(-1, |row| row as i64),
    };
    cuda.launch(Launch::warp_per_item("embedding", "scatter_add", tokens), &arguments)
}
