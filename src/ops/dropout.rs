//! Dropout and drop path, with the residual that usually follows.

use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::kernels::dropout::{self, Mask};
use crate::kernels::embedding::check_indices;
use crate::kernels::quantize::Emit;
use crate::kernels::random::Key;
use crate::kernels::tokens::ShardPositions;
use crate::tensor::{DType, Shape, Tensor};
use crate::train::{Context, Layer, Layout, Module, Scope, Visitor};

const NAME: &str = "Dropout";

/// Zeroes elements, or whole samples, at random in training, and scales up the rest.
///
/// A mask depends on the seed, this value's path, the step, the micro-batch, the call and the element's global index.
/// The number of ranks does not change it. Probabilities count in steps of 2⁻¹⁶.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let dropout = Dropout::new(Scope::new(&device, 0), 0.5)?;
/// let ones = Tensor::full(&device, &[8, 2, 16], DType::F32, 1.0)?;
/// let (output, _) = Autocast::new(&device, None)?.step(&dropout, |cx| dropout.forward(cx, &ones))?;
/// assert!(output.to_f32()?.iter().all(|value| [0.0, 2.0].contains(value)));
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Dropout {
    key: Key,
    probability: f32,
    /// The probability of dropping a whole sample.
    path_probability: f32,
    parallel: Parallel,
}

/// What [`Dropout`] saves for backward: the mask's key, not the mask.
#[derive(Clone, Debug)]
pub struct DropoutSaved {
    /// Absent if nothing was dropped.
    mask: Option<Mask>,
    shape: Shape,
    dtype: DType,
}

crate::impl_visit_tensors!(DropoutSaved { mask, shape: _, dtype: _ });

impl Dropout {
    /// Drops each element with `probability`.
    pub fn new(scope: Scope, probability: f32) -> Result<Self> {
        let probability = Self::check_probability(NAME, "the probability", probability)?;
        Ok(Self { key: scope.rng_key("dropout"), probability, path_probability: 0.0, parallel: Parallel::default() })
    }

    /// Also drops each sample, or packed document, with `probability`.
    pub fn drop_path(self, probability: f32) -> Result<Self> {
        Ok(Self { path_probability: Self::check_probability(NAME, "the drop path rate", probability)?, ..self })
    }

    /// How the input is sharded. As part of a linear's epilogue, it follows that linear instead.
    pub fn parallel(self, parallel: Parallel) -> Self {
        Self { parallel, ..self }
    }

    /// `residual + dropout(input)` in one pass. The residual's gradient is the output's.
    pub fn forward_add(&self, cx: &Context, input: &Tensor, residual: &Tensor) -> Result<(Tensor, DropoutSaved)> {
        self.apply(cx, input, Some(residual))
    }

    fn apply(&self, cx: &Context, input: &Tensor, residual: Option<&Tensor>) -> Result<(Tensor, DropoutSaved)> {
        cx.attempt(NAME, || {
            let device = cx.device();
            let shape = *input.shape();
            let dtype = input.dtype();
            input.check_float(NAME, "the input", device)?;
            if let Some(residual) = residual {
                residual.check(NAME, "the residual", device, &shape, dtype)?;
            }

            let first_column = 0;
            let mask = self.mask(cx, &shape, first_column, || shard_positions(cx, NAME, &self.parallel, &shape))?;
            let output = match (&mask, residual) {
                (Some(mask), _) => dropout::apply(device, mask, input, residual, &Emit::dense(dtype))?.into_dense()?,
                (None, Some(residual)) => super::add(input, residual)?,
                (None, None) => input.clone(),
            };
            Ok((output, DropoutSaved { mask, shape, dtype }))
        })
    }

    /// The next mask for a tensor of `shape`, unless nothing is to be dropped.
    ///
    /// `first_column` and `positions` say where the tensor lies among all ranks' features and tokens. The second may
    /// need a collective, so it is called only if there is a mask.
    pub(crate) fn mask(
        &self,
        cx: &Context,
        shape: &Shape,
        first_column: usize,
        positions: impl FnOnce() -> Result<ShardPositions>,
    ) -> Result<Option<Mask>> {
        let &Self { probability, path_probability, .. } = self;
        let drops_anything = probability > 0.0 || path_probability > 0.0;
        if !drops_anything {
            return Ok(None);
        }
        let Some(philox) = cx.next_philox_state(self.key) else { return Ok(None) };

        let batch = cx.batch();
        let documents = if batch.layout == Layout::Packed { batch.cu_seqlens.clone() } else { None };
        if let Some(cu_seqlens) = &documents {
            check_indices(NAME, "cu_seqlens", cx.device(), cu_seqlens)?;
        }
        let tokens = batch.tokens(shape, positions()?);
        Ok(Some(Mask { philox, probability, path_probability, tokens, first_column, documents }))
    }

    pub(crate) fn check_probability(operation: &str, name: &str, probability: f32) -> Result<f32> {
        ensure!(
            (0.0..1.0).contains(&probability),
            Config,
            operation,
            "{name} is {probability}; use at least 0 and less than 1"
        );
        Ok(probability)
    }
}

/// The global positions of this rank's shard, of `shape`, of an activation between modules.
pub(crate) fn shard_positions(
    cx: &Context,
    operation: &str,
    parallel: &Parallel,
    shape: &Shape,
) -> Result<ShardPositions> {
    if let Some(position) = cx.batch().first_position {
        return Ok(ShardPositions::starting_at(position));
    }
    let context_group = parallel.context();
    if !parallel.shards_sequence() && context_group.size() == 1 {
        return Ok(ShardPositions::default());
    }
    let mut length = cx.batch().layout.sequence_length(operation, shape)?;
    let mut start_in_context_shard = 0;
    if parallel.shards_sequence() {
        length = cx.gathered_length(operation, parallel, length)?;
        start_in_context_shard = parallel.group().shard(length).start;
    }
    if context_group.size() > 1 {
        length = cx.global_length(operation, parallel, length)?;
    }
    Ok(ShardPositions::of_ranges(&parallel.context_ranges(length)).skip(start_in_context_shard))
}

impl Module for Dropout {
    fn visit(&self, _: &mut Visitor) {}
}

impl Layer for Dropout {
    type Saved = DropoutSaved;

    fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
        crate::VisitTensors::visit_tensors(saved, visit);
    }

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, DropoutSaved)> {
        self.apply(cx, input, None)
    }

    fn backward(&self, cx: &Context, saved: DropoutSaved, gradient: &Tensor) -> Result<Tensor> {
        cx.attempt(NAME, || {
            gradient.check(NAME, "the gradient", cx.device(), &saved.shape, saved.dtype)?;
            let Some(mask) = &saved.mask else { return Ok(gradient.clone()) };
            dropout::apply(cx.device(), mask, gradient, None, &Emit::dense(saved.dtype))?.into_dense()
        })
    }
}
