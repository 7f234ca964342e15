//! Casting one operand under one recipe.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use super::state::{WeightCast, is_same_basis};
use super::{AmaxLog, CurrentScaling, FirstScale, Health, Recipe, Role, ScalingState};
use crate::comm::{Group, Reduction};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::kernels::quantize::{self, Cast, Emit, Emitted, Scaling};
use crate::tensor::{DType, Operand, Tensor};

/// Tells a producer how its consumer wants a tensor, so that the cast joins the pass that computes it.
///
/// Get one from [`crate::modules::Linear::input_quantizer`] for each call. The default leaves the tensor as it is.
#[derive(Clone, Default)]
#[must_use]
pub struct Quantizer {
    fp8: Option<Use>,
    keeps_dense: bool,
}

/// One use of one operand.
#[derive(Clone)]
pub(crate) struct Use {
    pub recipe: Recipe,
    pub state: ScalingState,
    /// Where a training step collects amaxes.
    pub log: Option<Arc<AmaxLog>>,
    pub health: Option<Health>,
    /// The ranks that each hold a shard of the tensor.
    pub sharded_over: Group,
    /// The context-parallel ranks, which hold its other tokens.
    pub context: Group,
    /// Whether the shards' codes will be joined.
    pub gathered: bool,
    pub rowwise: bool,
    pub columnwise: bool,
}

impl fmt::Debug for Quantizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recipe = self.fp8.as_ref().map(|fp8| fp8.recipe);
        f.debug_struct("Quantizer").field("recipe", &recipe).field("keeps_dense", &self.keeps_dense).finish()
    }
}

impl Quantizer {
    pub(crate) fn of(fp8: Option<Use>) -> Self {
        Self { fp8: fp8.filter(|fp8| fp8.rowwise || fp8.columnwise), keeps_dense: false }
    }

    /// No cast.
    pub fn none() -> Self {
        Self::default()
    }

    /// Casts as a linear with no history casts its operand `role`, in both directions, and records nothing.
    pub fn standalone(recipe: Recipe, role: Role) -> Result<Self> {
        let recipe = recipe.check()?;
        let state = ScalingState::new(String::new(), role, Default::default());
        Ok(Self::of(Some(Use::alone(recipe, state))))
    }

    /// Also keeps the values in high precision.
    pub fn keeping_dense(self) -> Self {
        Self { keeps_dense: true, ..self }
    }

    /// Casts a finished tensor.
    pub fn quantize(&self, input: &Tensor) -> Result<Operand> {
        input.check_float("quantize", "the input", input.device())?;
        Ok(self.emit(input, false)?.operand)
    }

    pub(crate) fn emit(&self, input: &Tensor, column_sums: bool) -> Result<Emitted> {
        self.produce(input.device(), input.dtype(), column_sums, |emit| quantize::quantize(input.device(), input, emit))
    }

    /// Runs `kernel` with the outputs that this quantiser needs, and does whatever it could not do in the same pass.
    pub(crate) fn produce(
        &self,
        device: &Device,
        dtype: DType,
        column_sums: bool,
        kernel: impl FnOnce(&Emit) -> Result<Emitted>,
    ) -> Result<Emitted> {
        let dense = Emit { column_sums, ..Emit::dense(dtype) };
        let Some(fp8) = &self.fp8 else { return kernel(&dense) };
        let keeps_dense = self.keeps_dense || fp8.health.is_some();
        let mut emitted = match fp8.known_scaling() {
            Some(scaling) => {
                let amax = matches!(fp8.recipe, Recipe::Delayed(_));
                kernel(&Emit { dense: keeps_dense, cast: Some(fp8.cast(scaling)), amax, ..dense })?
            }
            None => Self::cast_measured(fp8, device, keeps_dense, kernel(&Emit { amax: true, ..dense })?)?,
        };
        if let Some(quantized) = &mut emitted.operand.quantized {
            (quantized.origin, quantized.accumulates_fast) = (fp8.origin(), fp8.recipe.accumulates_fast());
        }
        if let Some(health) = &fp8.health {
            health.observe(fp8.state.path(), &emitted.operand)?;
            emitted.operand.dense.take_if(|_| !self.keeps_dense);
        }
        fp8.record(emitted.amax.as_ref());
        Ok(emitted)
    }

    fn cast_measured(fp8: &Use, device: &Device, keeps_dense: bool, measured: Emitted) -> Result<Emitted> {
        let mut amax = measured.amax.expect("an amax was asked for");
        let is_shared = !matches!(fp8.recipe, Recipe::Current(CurrentScaling { local_amax: true, .. }));
        if fp8.gathered || is_shared {
            amax = fp8.sharded_over.all_reduce(&amax, Reduction::Max)?.wait()?;
        }
        if is_shared {
            amax = fp8.context.all_reduce(&amax, Reduction::Max)?.wait()?;
        }
        let dense = measured.operand.into_dense()?;
        let emit = Emit {
            dense: keeps_dense,
            cast: Some(fp8.cast(fp8.per_tensor(Some(amax.clone())))),
            ..Emit::dense(dense.dtype())
        };
        Ok(Emitted {
            operand: quantize::quantize(device, &dense, &emit)?.operand,
            amax: Some(amax),
            column_sums: measured.column_sums,
        })
    }

    /// `operand` as this quantiser would have made it: itself, or a new cast of its dense form.
    pub(crate) fn adopt(&self, operation: &str, operand: Operand) -> Result<Operand> {
        if self.fp8.as_ref().is_some_and(|fp8| fp8.made(&operand)) {
            return Ok(Operand { dense: None, ..operand });
        }
        let dense = operand.dense.ok_or_else(|| {
            error!(
                State,
                operation,
                "the FP8 input was cast for another use; take input_quantizer from this linear with this context"
            )
        })?;
        self.quantize(&dense)
    }

    /// Casts `weight`, unless its state still holds the cast of this `version`.
    pub(crate) fn weight(&self, weight: &Tensor, version: u64) -> Result<Operand> {
        let Some(fp8) = &self.fp8 else { return Ok(weight.into()) };
        ensure!(fp8.state.role() == Role::Weight, State, "quantize", "{} is no weight", fp8.state.path());
        let cast = || self.emit(weight, false).map(|emitted| (emitted.operand, emitted.amax));
        fp8.cached(version, |amax| fp8.record(amax), cast)
    }
}

impl Use {
    /// In both directions, on one rank, and recording nothing.
    pub fn alone(recipe: Recipe, state: ScalingState) -> Self {
        let (sharded_over, context) = Default::default();
        Self {
            recipe,
            state,
            log: None,
            health: None,
            sharded_over,
            context,
            gathered: false,
            rowwise: true,
            columnwise: true,
        }
    }

    /// The weight's last cast if that still holds, whose amax goes to `record`, or else a new one.
    pub(super) fn cached(
        &self,
        version: u64,
        record: impl FnOnce(Option<&Tensor>),
        cast: impl FnOnce() -> Result<(Operand, Option<Tensor>)>,
    ) -> Result<Operand> {
        let basis = if matches!(self.recipe, Recipe::Delayed(_)) { self.state.basis() } else { None };
        let same_scale = |cast: &WeightCast| is_same_basis(cast.basis.as_ref(), basis.as_ref());
        let is_current = |cast: &WeightCast| {
            (cast.version, cast.recipe) == (version, self.recipe) && same_scale(cast) && self.made(&cast.operand)
        };
        if let Some(cast) = self.state.weight_cast().filter(|cast| self.health.is_none() && is_current(cast)) {
            record(cast.amax.as_ref());
            return Ok(cast.operand);
        }
        self.state.keep_weight_cast(None);
        let (operand, amax) = cast()?;
        self.state.keep_weight_cast(Some(WeightCast {
            version,
            recipe: self.recipe,
            basis,
            operand: operand.clone(),
            amax,
        }));
        Ok(operand)
    }

    /// The scaling, unless it waits for the tensor's own amax.
    pub(super) fn known_scaling(&self) -> Option<Scaling> {
        match self.recipe {
            Recipe::Delayed(settings) => {
                let basis = self.state.basis();
                (basis.is_some() || settings.first_scale == FirstScale::One).then(|| self.per_tensor(basis))
            }
            Recipe::Current(_) => None,
            Recipe::Block { .. } => Some(Scaling::Block { square: self.state.role() == Role::Weight }),
            Recipe::Mxfp8 { .. } => Some(Scaling::Mx),
        }
    }

    fn dtype(&self) -> DType {
        self.recipe.format().dtype(self.state.role())
    }

    pub(super) fn per_tensor(&self, amax: Option<Tensor>) -> Scaling {
        let margin = if let Recipe::Delayed(settings) = self.recipe { settings.margin } else { 0 };
        Scaling::PerTensor { amax, limit: self.dtype().fp8_max().expect("an FP8 type") * 0.5f32.powi(margin) }
    }

    pub(super) fn cast(&self, scaling: Scaling) -> Cast {
        let [by_row, by_column] = scaling.layouts();
        let shared = by_row == by_column;
        // An input is saved until the backward pass, so a second copy would double the memory that it holds.
        let may_transpose = self.columnwise && !self.gathered && self.state.role() != Role::Input;
        Cast {
            may_transpose,
            fp8: self.dtype(),
            scaling,
            rowwise: self.rowwise || shared,
            columnwise: self.columnwise || shared,
        }
    }

    pub(super) fn origin(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.state.id(), self.recipe))
    }

    fn made(&self, operand: &Operand) -> bool {
        operand.quantized().is_some_and(|fp8| {
            fp8.origin == self.origin()
                && (fp8.rowwise.is_some() || !self.rowwise)
                && (fp8.columnwise.is_some() || !self.columnwise)
        })
    }

    pub(super) fn record(&self, amax: Option<&Tensor>) {
        if let (Recipe::Delayed(settings), Some(log), Some(amax)) = (self.recipe, &self.log, amax) {
            log.record(&self.state, settings, amax.clone());
        }
    }
}
