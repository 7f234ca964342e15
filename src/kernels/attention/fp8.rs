//! Attention's forward pass in FP8.
//!
//! Each tensor that holds the query, the key or the value is cast to E4M3, with the largest power of two that keeps its
//! amax in range. Such a scale changes only which values underflow. So the ranks need not share an amax, and the codes'
//! values are exact in any dtype. The exception is a value within 3% of the dtype's largest, which rounds to infinity.
//!
//! The scores and the softmax's sum are in f32. Before P · V, `exp(score)` is rounded to E4M3 too, with the power of
//! two that puts the row's largest so far between 128 and 256. Again only underflow depends on that scale, so all
//! kernels round alike, whatever their tiles.
//!
//! The backward pass is the usual one, on the values of the codes and with probabilities that are not rounded.

use super::{ForwardOutputs, Problem, cuda};
use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::heads::Heads;
use crate::kernels::quantize::{self, BlockShape, CastFormat, Emit, ScaleType, Scaling};
use crate::tensor::{DType, ScaleLayout, ScaledCodes, Tensor};

/// A [`Problem`] whose inputs have been cast.
#[derive(Clone, Debug)]
pub struct Fp8Problem {
    /// Its query, key and value hold codes.
    pub(super) on_codes: Problem,
    /// What the codes of each of its input tensors are multiplied by.
    pub(super) scales: Vec<Tensor>,
    /// That of the inputs before their cast, and of the output.
    pub(super) dtype: DType,
}

crate::impl_visit_tensors!(Fp8Problem { on_codes, scales, dtype: _ });

impl Fp8Problem {
    pub fn cast(device: &Device, problem: &Problem) -> Result<Self> {
        let casts = problem.input_tensors().map(|tensor| cast(device, tensor)).collect::<Result<Vec<_>>>()?;
        let (codes, scales): (Vec<_>, _) = casts.into_iter().map(|cast| (cast.codes, cast.scales)).unzip();
        Ok(Self { on_codes: problem.with_input_tensors(&codes)?, scales, dtype: problem.query.dtype() })
    }

    /// The same computation for the kernels that read no FP8, which include every backward kernel.
    pub fn widened(&self, device: &Device) -> Result<Problem> {
        let widen = |(codes, scale): (&Tensor, &Tensor)| {
            let cast = ScaledCodes::unchecked(codes.clone(), scale.clone(), ScaleLayout::PerTensor);
            quantize::dequantize(device, &cast, self.dtype)
        };
        let values = self.on_codes.input_tensors().zip(&self.scales).map(widen).collect::<Result<Vec<_>>>()?;
        Ok(Problem { has_fp8_probabilities: true, ..self.on_codes.with_input_tensors(&values)? })
    }

    /// Like [`super::forward`].
    pub fn forward(&self, device: &Device, emit: &Emit) -> Result<ForwardOutputs> {
        if let Backend::Cuda(cuda) = device.backend()
            && let Some(outputs) = cuda::try_forward_on_codes(cuda, self, emit)?
        {
            return Ok(outputs);
        }
        super::forward(device, &self.widened(device)?, emit)
    }
}

impl Problem {
    /// This problem with `tensors` in the place of its [input tensors](Self::input_tensors).
    fn with_input_tensors(&self, tensors: &[Tensor]) -> Result<Self> {
        let [query, key, value] = self.for_each_input(tensors);
        Ok(Self {
            query: Heads::select(query, self.query.selection)?,
            key: Heads::select(key, self.key.selection)?,
            value: Heads::select(value, self.value.selection)?,
            ..self.clone()
        })
    }
}

/// `tensor` in E4M3, with one scale that is a power of two.
fn cast(device: &Device, tensor: &Tensor) -> Result<ScaledCodes> {
    // A row of all of a token's channels fills the cast's tiles better than a row of one head does.
    let shape = tensor.shape();
    let (tokens, heads) = shape.split_at(shape.len().saturating_sub(2));
    let matrix = tensor.reshape(&[tokens.iter().product(), heads.iter().product()])?;
    let amax = quantize::quantize(device, &matrix, &Emit { amax: true, ..Emit::dense(tensor.dtype()) })?.amax;

    // Block scaling finds the power of two for an amax. Taking its inverse to one then gives it to the whole tensor.
    let one_block = amax.expect("an amax was asked for").reshape(&[1, 1])?;
    let by_block = CastFormat::new(DType::E4M3, BlockShape::Vector(128), ScaleType::PowerOfTwo);
    let inverse_scale = quantize::cast_rowwise(device, &one_block, by_block, Scaling::PerBlock)?.scales;
    let per_tensor = CastFormat::new(DType::E4M3, BlockShape::Tensor, ScaleType::F32);
    let scaling = Scaling::PerTensor { amax: Some(inverse_scale), target_max: 1.0 };
    let cast = quantize::cast_rowwise(device, &matrix, per_tensor, scaling)?;
    Ok(ScaledCodes::unchecked(cast.codes.reshape(shape)?, cast.scales, ScaleLayout::PerTensor))
}

/// The values that attention's `output` has after a cast like that of its inputs.
pub fn round_output(device: &Device, output: &Tensor) -> Result<Tensor> {
    let matrix = output.reshape(&[output.shape().rows(), 1, output.shape().columns()])?;
    let cast = cast(device, &matrix)?;
    quantize::dequantize(device, &cast, output.dtype())?.reshape(output.shape())
}
