//! The quantiser that a linear hands to the kernel that produces one of its operands.

use std::fmt;

use super::{Recipe, RecipeQuantizer, Role, ScalingState};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::kernels::quantize::fp4::RandomNumbers;
use crate::kernels::quantize::{self, Emit, Emitted};
use crate::kernels::random::Key;
use crate::tensor::{Operand, Tensor};

/// Tells a producer how its consumer wants a tensor, so that the cast joins the pass that computes it.
///
/// Get one from [`crate::modules::Linear::input_quantizer`] for each call. The default leaves the tensor as it is.
#[derive(Clone, Default)]
#[must_use]
pub struct Quantizer {
    /// Absent when the consumer runs in high precision.
    by_recipe: Option<RecipeQuantizer>,
    keeps_dense: bool,
}

impl fmt::Debug for Quantizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recipe = self.by_recipe.as_ref().map(|by_recipe| by_recipe.recipe);
        f.debug_struct("Quantizer").field("recipe", &recipe).field("keeps_dense", &self.keeps_dense).finish()
    }
}

impl Quantizer {
    pub(crate) fn new(by_recipe: Option<RecipeQuantizer>) -> Self {
        Self { by_recipe, keeps_dense: false }
    }

    /// A quantiser that casts nothing.
    pub fn none() -> Self {
        Self::default()
    }

    /// Casts as a linear with no amax history would cast its operand `role`. It writes both the row-wise and the
    /// column-wise copy, and records no amax.
    pub fn standalone(recipe: Recipe, role: Role) -> Result<Self> {
        let state = ScalingState::new(String::new(), role, Default::default(), Default::default());
        Ok(Self::new(Some(RecipeQuantizer::new(recipe.check()?, state))))
    }

    /// Takes the random numbers of stochastic rounding from `seed`. A [standalone](Self::standalone) quantiser has none
    /// otherwise, and rounds to nearest.
    pub fn seeded(mut self, seed: u64) -> Self {
        if let Some(by_recipe) = &mut self.by_recipe {
            by_recipe.random_numbers = Some(RandomNumbers::new(Key(seed)));
        }
        self
    }

    /// Whether it casts at all.
    pub(crate) fn casts(&self) -> bool {
        self.by_recipe.is_some()
    }

    /// Also keeps the values in high precision.
    pub fn keeping_dense(self) -> Self {
        Self { keeps_dense: true, ..self }
    }

    /// Casts a finished tensor.
    pub fn quantize(&self, input: &Tensor) -> Result<Operand> {
        input.check_float("quantize", "the input", input.device())?;
        Ok(self.emit(input)?.operand)
    }

    fn emit(&self, input: &Tensor) -> Result<Emitted> {
        let device = input.device();
        self.cast_output_of(device, Emit::dense(input.dtype()), |emit| quantize::quantize(device, input, emit))
    }

    /// Runs `kernel`, and asks it for the cast in the same pass if the scale is known by then. Otherwise the cast
    /// follows.
    ///
    /// `without_cast` is what the kernel would be asked for if nothing were cast.
    pub(crate) fn cast_output_of(
        &self,
        device: &Device,
        without_cast: Emit,
        mut kernel: impl FnMut(&Emit) -> Result<Emitted>,
    ) -> Result<Emitted> {
        match &self.by_recipe {
            Some(by_recipe) => by_recipe.cast_output_of(device, without_cast, self.keeps_dense, &mut kernel),
            None => kernel(&without_cast),
        }
    }

    /// `operand` if this quantiser cast it, and otherwise a new cast of its high-precision values.
    pub(crate) fn quantize_if_needed(&self, operation: &str, operand: Operand) -> Result<Operand> {
        if self.by_recipe.as_ref().is_some_and(|by_recipe| by_recipe.has_cast(&operand)) {
            return Ok(Operand { dense: None, ..operand });
        }
        let Some(dense) = operand.dense else {
            return Err(error!(
                State,
                operation,
                "the FP8 input was cast for another use; take input_quantizer from this linear with this context"
            ));
        };
        self.quantize(&dense)
    }

    /// Casts `weight`, unless the cache still holds the cast of this `version` of it.
    pub(crate) fn weight(&self, weight: &Tensor, version: Option<u64>) -> Result<Operand> {
        let Some(by_recipe) = &self.by_recipe else { return Ok(weight.into()) };
        ensure!(by_recipe.state.role() == Role::Weight, State, "quantize", "{} is no weight", by_recipe.state.path());
        if let Some(cached) = by_recipe.cached_weight(version) {
            by_recipe.record(cached.amax.as_ref());
            return Ok(cached.operand);
        }
        by_recipe.drop_cached_weight();
        let emitted = self.emit(weight)?;
        by_recipe.cache_weight(version, &emitted.operand, emitted.amax);
        Ok(emitted.operand)
    }
}
