//! Launches `cuda/cast_statistics.cu`.

use super::RESULT_COLUMNS;
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::kernel_argument;
use crate::tensor::{DType, Tensor};

kernel_argument! {
    struct CastStatistics {
        values: Array,
        restored: Array,
        partial_results: Array,
        elements: usize,
        limit: f32,
    }
}

pub fn cast_statistics(cuda: Cuda<'_>, values: &Tensor, restored: &Tensor, limit: f32) -> Result<Tensor> {
    let elements = values.shape().elements();
    let launch = Launch::grid_stride("cast_statistics", "census", elements.div_ceil(4));
    let partial_results = Tensor::empty(cuda.device, &[launch.blocks_x, RESULT_COLUMNS], DType::F32)?;
    let arguments = CastStatistics {
        values: values.into(),
        restored: restored.into(),
        partial_results: Array::from(&partial_results),
        elements,
        limit,
    };
    cuda.launch(launch, &arguments)?;
    Ok(partial_results)
}
