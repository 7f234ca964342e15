//! The quantiser that a linear hands to the kernel that produces one of its operands.

use std::fmt;

use super::{Fp8Quantizer, Recipe, Role, ScalingState};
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
    fp8: Option<Fp8Quantizer>,
    keeps_dense: bool,
}

impl fmt::Debug for Quantizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recipe = self.fp8.as_ref().map(|fp8| fp8.recipe);
        f.debug_struct("Quantizer").field("recipe", &recipe).field("keeps_dense", &self.keeps_dense).finish()
    }
}

impl Quantizer {
    pub(crate) fn new(fp8: Option<Fp8Quantizer>) -> Self {
        Self { fp8, keeps_dense: false }
    }

    /// A quantiser that casts nothing.
    pub fn none() -> Self {
        Self::default()
    }

    /// Casts as a linear with no amax history would cast its operand `role`. It writes both the row-wise and the
    /// column-wise copy, and records no amax.
    pub fn standalone(recipe: Recipe, role: Role) -> Result<Self> {
        let state = ScalingState::new(String::new(), role, Default::default(), Default::default());
        Ok(Self::new(Some(Fp8Quantizer::new(recipe.check()?, state))))
    }

    /// Takes the random numbers of stochastic rounding from `seed`. A [standalone](Self::standalone) quantiser has none
    /// otherwise, and rounds to nearest.
    pub fn seeded(mut self, seed: u64) -> Self {
        if let Some(fp8) = &mut self.fp8 {
            fp8.random_numbers = Some(RandomNumbers::new(Key(seed)));
        }
        self
    }

    /// Whether it casts at all.
    pub(crate) fn casts(&self) -> bool {
        self.fp8.is_some()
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
    /// `without_fp8` is what the kernel would be asked for if nothing were cast.
    pub(crate) fn cast_output_of(
        &self,
        device: &Device,
        without_fp8: Emit,
        mut kernel: impl FnMut(&Emit) -> Result<Emitted>,
    ) -> Result<Emitted> {
        match &self.fp8 {
            Some(fp8) => fp8.cast_output_of(device, without_fp8, self.keeps_dense, &mut kernel),
            None => kernel(&without_fp8),
        }
    }

    /// `operand` if this quantiser cast it, and otherwise a new cast of its high-precision values.
    pub(crate) fn quantize_if_needed(&self, operation: &str, operand: Operand) -> Result<Operand> {
        if self.fp8.as_ref().is_some_and(|fp8| fp8.has_cast(&operand)) {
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
        let Some(fp8) = &self.fp8 else { return Ok(weight.into()) };
        ensure!(fp8.state.role() == Role::Weight, State, "quantize", "{} is no weight", fp8.state.path());
        if let Some(cached) = fp8.cached_weight(version) {
            fp8.record(cached.amax.as_ref());
            return Ok(cached.operand);
        }
        fp8.drop_cached_weight();
        let emitted = self.emit(weight)?;
        fp8.cache_weight(version, &emitted.operand, emitted.amax);
        Ok(emitted.operand)
    }
}
