use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::words;
use crate::tensor::{DType, Tensor};

pub fn census(cuda: Cuda<'_>, values: &Tensor, restored: &Tensor, limit: f32) -> Result<Tensor> {
    let elements = values.shape().elements();
    let launch = Launch::grid_stride("census", "census", elements.div_ceil(4));
    let rows = Tensor::empty(cuda.device, &[launch.blocks[0], 4], DType::F32)?;
    launch.run(cuda, words![values, restored, rows, elements, limit]).map(|()| rows)
}
