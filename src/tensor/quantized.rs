//! Quantised tensors with a copy for each direction of a GEMM, and the operands that hold them.

use std::sync::Arc;

use super::{CompressedTensor, DType, Recomputation, ScaledCodes, Shape, Tensor};
use crate::error::{Result, error};

/// Which copies of a quantised tensor are wanted, as in Transformer Engine's `set_usage`.
///
/// Fprop reads the input and the weight row-wise. Dgrad reads the output's gradient row-wise and the weight
/// column-wise. Wgrad reads the output's gradient and the input column-wise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Usage {
    pub rowwise: bool,
    pub columnwise: bool,
}

impl Usage {
    pub const ROWWISE: Self = Self { rowwise: true, columnwise: false };
    pub const COLUMNWISE: Self = Self { rowwise: false, columnwise: true };
    pub const BOTH: Self = Self { rowwise: true, columnwise: true };
}

/// A tensor cast to FP8 or FP4 for the GEMMs that will read it.
///
/// With one scale per tensor, or square tiles, both copies are the same bytes. Other tiles follow the axis that a GEMM
/// sums over, so each direction has a cast of its own.
#[derive(Debug)]
pub struct QuantizedTensor {
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) rowwise: Option<ScaledCodes>,
    pub(crate) columnwise: Option<ScaledCodes>,
    /// Identifies the quantiser that cast it. A linear takes only its own quantiser's codes, since its other ranks
    /// might not share the scale of any others.
    pub(crate) origin: u64,
    /// Whether the recipe lets an fprop GEMM with this weight accumulate wholly in the tensor cores.
    pub(crate) accumulates_fast: bool,
}

// A derived `clone` would be inlined into each of its many callers, which slows the build.
impl Clone for QuantizedTensor {
    #[inline(never)]
    fn clone(&self) -> Self {
        Self { rowwise: self.rowwise.clone(), columnwise: self.columnwise.clone(), ..*self }
    }
}

impl QuantizedTensor {
    /// The shape of the tensor that was cast.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The type of the tensor that was cast.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The copy for a GEMM whose k axis runs along the rows, as that of fprop does.
    pub fn rowwise(&self) -> Option<&ScaledCodes> {
        self.rowwise.as_ref()
    }

    /// The copy for a GEMM whose k axis runs down the columns. Only a backward pass needs one.
    pub fn columnwise(&self) -> Option<&ScaledCodes> {
        self.columnwise.as_ref()
    }

    /// Whether both copies are present and are the same bytes.
    fn has_shared_copy(&self) -> bool {
        self.rowwise().zip(self.columnwise()).is_some_and(|(rowwise, columnwise)| rowwise.layout == columnwise.layout)
    }

    /// The row-wise and then the column-wise copy. A shared copy appears once.
    pub(crate) fn distinct_copies(&self) -> impl Iterator<Item = &ScaledCodes> {
        self.rowwise.iter().chain(self.columnwise.as_ref().filter(|_| !self.has_shared_copy()))
    }

    /// A tensor of `shape` from the same quantiser, with `replace` of each of [`Self::distinct_copies`], in their
    /// order.
    pub(crate) fn map_copies(
        &self,
        shape: Shape,
        mut replace: impl FnMut(&ScaledCodes) -> Result<ScaledCodes>,
    ) -> Result<Self> {
        let rowwise = self.rowwise.as_ref().map(&mut replace).transpose()?;
        let columnwise =
            if self.has_shared_copy() { rowwise.clone() } else { self.columnwise.as_ref().map(replace).transpose()? };
        Ok(Self { shape, rowwise, columnwise, ..*self })
    }
}

/// What a producer hands to a GEMM: a tensor in high precision, in FP8, or both.
#[derive(Debug)]
pub struct Operand {
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) dense: Option<Tensor>,
    /// Behind a pointer, as it would be most of an operand's size, and operands are moved often.
    pub(crate) quantized: Option<Box<QuantizedTensor>>,
    /// A frozen weight that exists only in compressed form.
    pub(crate) compressed: Option<Arc<CompressedTensor>>,
    /// Present if the producer of the values saves enough to compute them again.
    pub(crate) recomputation: Option<Recomputation>,
}

// A derived `clone` would be inlined into each of its many callers, which slows the build.
impl Clone for Operand {
    #[inline(never)]
    fn clone(&self) -> Self {
        Self {
            dense: self.dense.clone(),
            quantized: self.quantized.clone(),
            compressed: self.compressed.clone(),
            recomputation: self.recomputation.clone(),
            ..*self
        }
    }
}

impl Operand {
    pub(crate) fn of_compressed(weight: Arc<CompressedTensor>, dtype: DType) -> Self {
        Self { shape: weight.shape, dtype, dense: None, quantized: None, compressed: Some(weight), recomputation: None }
    }

    /// The shape.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The type of the values before any cast.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The values in high precision, if they were kept.
    pub fn dense(&self) -> Option<&Tensor> {
        self.dense.as_ref()
    }

    /// The values in FP8, if they were cast.
    pub fn quantized(&self) -> Option<&QuantizedTensor> {
        self.quantized.as_deref()
    }

    /// The values in high precision. It is an error if a quantiser left only FP8.
    pub fn into_dense(self) -> Result<Tensor> {
        self.dense.ok_or_else(|| error!(State, "operand", "only the FP8 form was kept; use Quantizer::keeping_dense"))
    }

    /// Only the quantised copies in `usage`. An operand that was not cast stays as it is.
    pub(crate) fn with_usage(&self, usage: Usage) -> Self {
        let Some(quantized) = self.quantized() else { return self.clone() };
        let rowwise = if usage.rowwise { quantized.rowwise.clone() } else { None };
        let columnwise = if usage.columnwise { quantized.columnwise.clone() } else { None };
        QuantizedTensor { rowwise, columnwise, ..*quantized }.into()
    }

    /// This FP8 operand for wgrad alone, holding nothing but its column-wise scales and the `transposed` codes.
    pub(crate) fn with_only_transposed(&self, transposed: Tensor) -> Result<Self> {
        let quantized = self.quantized.as_deref().expect("only FP8 codes are transposed");
        let fp8 = quantized.columnwise().or(quantized.rowwise()).expect("a cast has a copy");
        let codes = transposed.view(0, Shape::new(&[0, fp8.codes.shape.columns()])?);
        let columnwise = ScaledCodes { codes, transposed: Some(transposed), ..fp8.clone() };
        Ok(QuantizedTensor { rowwise: None, columnwise: Some(columnwise), ..*quantized }.into())
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self {
            shape: tensor.shape,
            dtype: tensor.dtype,
            dense: Some(tensor),
            quantized: None,
            compressed: None,
            recomputation: None,
        }
    }
}

impl From<&Tensor> for Operand {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

impl From<&Self> for Operand {
    fn from(operand: &Self) -> Self {
        operand.clone()
    }
}

impl From<QuantizedTensor> for Operand {
    fn from(tensor: QuantizedTensor) -> Self {
        Self {
            shape: tensor.shape,
            dtype: tensor.dtype,
            dense: None,
            quantized: Some(Box::new(tensor)),
            compressed: None,
            recomputation: None,
        }
    }
}
