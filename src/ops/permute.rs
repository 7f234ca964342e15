//! Sorting tokens by the experts that they chose, and back.

use crate::error::{Result, ensure};
use crate::kernels::embedding::check_indices;
use crate::kernels::routing::{self, Sorted};
use crate::tensor::{DType, Shape, Tensor};

const NAME: &str = "Permutation";

/// An order of rows, one for each choice of each token: by expert, and otherwise as they came. It stays on the device.
#[derive(Clone, Debug)]
pub struct Permutation {
    pub(crate) sorted: Sorted,
    /// `[tokens.., top_k]`
    choices_shape: Shape,
}

impl Permutation {
    /// The largest number of experts.
    pub const MAX_EXPERTS: usize = 1 << 16;

    /// For `I32` choices of `[tokens.., top_k]` among `experts` experts. There may be up to `i32::MAX` of them.
    pub fn new(choices: &Tensor, experts: usize) -> Result<Self> {
        let shape = *choices.shape();
        let max_experts = Self::MAX_EXPERTS;
        check_indices(NAME, "the choices", choices.device(), choices)?;
        ensure!(
            (1..=max_experts).contains(&experts),
            Config,
            NAME,
            "there are {experts} experts; use 1 to {max_experts}"
        );
        let is_valid_shape = shape.last().is_some_and(|&top_k| top_k > 0) && i32::try_from(shape.elements()).is_ok();
        ensure!(
            is_valid_shape,
            Shape,
            NAME,
            "the choices have shape {shape}; use at least 1 per token, and at most {} in all",
            i32::MAX
        );
        Ok(Self { sorted: routing::sort(choices.device(), choices, experts)?, choices_shape: shape })
    }

    /// Where each expert's rows start, and then where the last one's end, in `I32`.
    pub fn offsets(&self) -> &Tensor {
        &self.sorted.offsets
    }

    /// Fails unless `tokens` has one row for each token.
    fn check_tokens(&self, operation: &str, tokens: &Tensor) -> Result<()> {
        self.check(operation, tokens, &self.choices_shape.with_columns(tokens.shape().columns())?)
    }

    /// Fails unless `rows` has one row for each choice.
    fn check_rows(&self, operation: &str, rows: &Tensor) -> Result<()> {
        self.check(operation, rows, &[self.choices_shape.elements(), rows.shape().columns()])
    }

    fn check(&self, operation: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
        tensor.check_float(operation, "the tensor", self.offsets().device())?;
        tensor.check(operation, "the tensor", tensor.device(), shape, tensor.dtype())
    }

    fn check_weights(&self, weights: &Tensor) -> Result<()> {
        weights.check("unpermute", "the tensor of weights", self.offsets().device(), &self.choices_shape, DType::F32)
    }

    /// Sums each token's rows, times their `weights` if there are any.
    fn unpermute(&self, rows: &Tensor, weights: Option<&Tensor>) -> Result<Tensor> {
        routing::unpermute(rows.device(), rows, &self.sorted, weights)?
            .reshape(&self.choices_shape.with_columns(rows.shape().columns())?)
    }
}

/// A matrix with a copy of a token's row for each of its choices, in the order of `permutation`.
pub fn permute(tokens: &Tensor, permutation: &Permutation) -> Result<Tensor> {
    permutation.check_tokens("permute", tokens)?;
    routing::permute(tokens.device(), tokens, &permutation.sorted, None)
}

/// The gradient of [`permute`]'s tokens.
pub fn permute_backward(gradient: &Tensor, permutation: &Permutation) -> Result<Tensor> {
    permutation.check_rows("permute", gradient)?;
    permutation.unpermute(gradient, None)
}

/// For each token, the sum of its rows times their f32 `weights`, which are shaped like the choices.
pub fn unpermute(rows: &Tensor, permutation: &Permutation, weights: &Tensor) -> Result<Tensor> {
    permutation.check_rows("unpermute", rows)?;
    permutation.check_weights(weights)?;
    permutation.unpermute(rows, Some(weights))
}

/// The gradients of [`unpermute`]'s rows and weights.
pub fn unpermute_backward(
    rows: &Tensor,
    permutation: &Permutation,
    weights: &Tensor,
    gradient: &Tensor,
) -> Result<(Tensor, Tensor)> {
    let device = rows.device();
    let sorted = &permutation.sorted;
    permutation.check_rows("unpermute", rows)?;
    permutation.check_weights(weights)?;
    let output_shape = permutation.choices_shape.with_columns(rows.shape().columns())?;
    gradient.check("unpermute", "the gradient", device, &output_shape, rows.dtype())?;

    let grad_weights = routing::slot_dots(device, gradient, rows, sorted)?.reshape(weights.shape())?;
    let grad_rows = routing::permute(device, gradient, sorted, Some(weights))?;
    Ok((grad_rows, grad_weights))
}
