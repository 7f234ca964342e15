//! A parameter's optimiser state, and the narrow types that its moments can be kept in.

use crate::device::Device;
use crate::error::Result;
use crate::kernels::elementwise::{self, Operation};
use crate::kernels::pointwise::{self, Function, Unary};
use crate::kernels::quantize::{self, BlockShape, CastFormat, Emit, ScaleType, Scaling};
use crate::tensor::{DType, ScaleLayout, ScaledCodes, Shape, Tensor};

/// The consecutive elements of a row that share a scale in FP8.
pub const BLOCK: usize = 128;
const LAYOUT: ScaleLayout = ScaleLayout::Tiles { rows: 1, columns: BLOCK };

/// How AdamW keeps the two moments of a matrix. Those of a vector stay in float32.
///
/// An update computes in float32, and rounds stochastically. Rounding to nearest would lose a change of 0.1%, which is
/// all that the second moment makes in one update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MomentType {
    /// 8 bytes for each weight.
    #[default]
    F32,
    /// 4 bytes for each weight.
    BF16,
    /// 2.06 bytes for each weight: E4M3, with a power of two as the scale of each 128 elements of a row. The second
    /// moment is kept as its square root, which needs half the range.
    Fp8,
}

/// A parameter's state, which the update changes in place.
#[derive(Clone)]
pub struct Moments {
    /// The first and second moments of the gradient.
    pub exp_avg: Moment,
    pub exp_avg_sq: Moment,
    /// The weights in f32, if the parameter is narrower.
    pub master: Option<Tensor>,
    /// An `I32` scalar: the updates that were not skipped.
    pub step: Tensor,
}

crate::impl_visit_tensors!(Moments { exp_avg, exp_avg_sq, master, step: _ });

/// One moment, in the type of a [`MomentType`].
#[derive(Clone)]
pub struct Moment {
    pub values: Tensor,
    /// For each row and block, if the values are FP8 codes.
    pub scales: Option<Tensor>,
}

crate::impl_visit_tensors!(Moment { values, scales });

impl MomentType {
    /// The type for a parameter of `shape`.
    pub(crate) fn for_shape(self, shape: &[usize]) -> Self {
        if shape.len() < 2 { Self::F32 } else { self }
    }

    /// The memory of both moments of `rows` by `columns` weights.
    pub(crate) fn bytes(self, rows: f64, columns: f64) -> f64 {
        let row_bytes = match self {
            Self::F32 => 4.0 * columns,
            Self::BF16 => 2.0 * columns,
            Self::Fp8 => columns + 4.0 * (columns / BLOCK as f64).ceil(),
        };
        2.0 * rows * row_bytes
    }
}

impl Moments {
    /// The state before the first update, without master weights.
    pub fn zeros(device: &Device, shape: &Shape, moment_type: MomentType) -> Result<Self> {
        let zeros = || -> Result<Moment> {
            Ok(match moment_type {
                MomentType::F32 => Tensor::zeros(device, shape, DType::F32)?.into(),
                MomentType::BF16 => Tensor::zeros(device, shape, DType::BF16)?.into(),
                MomentType::Fp8 => Moment {
                    values: Tensor::zeros(device, shape, DType::E4M3)?,
                    scales: Some(Tensor::zeros(device, &LAYOUT.scales_shape(shape), DType::F32)?),
                },
            })
        };
        Ok(Self {
            exp_avg: zeros()?,
            exp_avg_sq: zeros()?,
            master: None,
            step: Tensor::zeros(device, &[], DType::I32)?,
        })
    }

    /// The same state with its moments in f32. [`Self::narrowed`] undoes that exactly.
    pub fn widened(self) -> Result<Self> {
        let is_square_root = self.exp_avg_sq.scales.is_some();
        let mut exp_avg_sq = self.exp_avg_sq.to_f32()?;
        if is_square_root {
            exp_avg_sq = elementwise::binary(
                exp_avg_sq.device(),
                Operation::Multiply,
                &exp_avg_sq,
                &exp_avg_sq,
                exp_avg_sq.shape(),
                &Emit::dense(DType::F32),
            )?
            .into_dense()?;
        }
        Ok(Self { exp_avg: self.exp_avg.to_f32()?.into(), exp_avg_sq: exp_avg_sq.into(), ..self })
    }

    /// This f32 state with its moments rounded to the nearest in `moment_type`.
    pub fn narrowed(self, moment_type: MomentType) -> Result<Self> {
        let mut second = self.exp_avg_sq.values;
        if moment_type == MomentType::Fp8 {
            second = pointwise::apply(
                second.device(),
                Function::Forward(Unary::Sqrt),
                &[&second],
                second.shape(),
                DType::F32,
            )?;
        }
        let exp_avg = Moment::from_f32(&self.exp_avg.values, moment_type)?;
        Ok(Self { exp_avg, exp_avg_sq: Moment::from_f32(&second, moment_type)?, master: self.master, step: self.step })
    }
}

impl From<Tensor> for Moment {
    fn from(values: Tensor) -> Self {
        Self { values, scales: None }
    }
}

impl Moment {
    fn to_f32(&self) -> Result<Tensor> {
        let device = self.values.device();
        match &self.scales {
            Some(scales) => quantize::dequantize(
                device,
                &ScaledCodes::new(self.values.clone(), scales.clone(), LAYOUT)?,
                DType::F32,
            ),
            None => quantize::convert(device, &self.values, DType::F32),
        }
    }

    fn from_f32(values: &Tensor, moment_type: MomentType) -> Result<Self> {
        let device = values.device();
        match moment_type {
            MomentType::F32 => Ok(values.clone().into()),
            MomentType::BF16 => quantize::convert(device, values, DType::BF16).map(Self::from),
            MomentType::Fp8 => {
                let format = CastFormat::new(DType::E4M3, BlockShape::Vector(BLOCK), ScaleType::PowerOfTwo);
                let ScaledCodes { codes, scales, .. } =
                    quantize::cast_rowwise(device, values, format, Scaling::PerBlock)?;
                Ok(Self { values: codes, scales: Some(scales) })
            }
        }
    }
}
