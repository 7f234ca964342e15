//! Carrying out a cast description: finding the scale, sharing the amax among ranks, and caching a weight's cast.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use super::description::{AmaxSource, CastDescription};
use super::state::{WeightCast, is_same_scale_amax};
use super::{AmaxLog, FirstScale, Health, Recipe, Role, ScalingState};
use crate::comm::{Group, Reduction, split};
use crate::device::Device;
use crate::error::Result;
use crate::kernels::quantize::fp4::{self, RandomNumbers};
use crate::kernels::quantize::{self, Cast, Emit, Emitted, Scaling};
use crate::tensor::{Operand, RowForm, Shape, ShardRows, Tensor, Usage};

/// How sequence parallelism divides an activation.
#[derive(Clone, Copy)]
pub(crate) struct SequenceShards {
    pub axis: usize,
    pub ranks: usize,
}

impl SequenceShards {
    /// The shards' rows in a tensor of `shape` with all tokens. One without the axis has none; its linear refuses it.
    fn rows_in(self, shape: &Shape) -> Option<ShardRows> {
        let &length = shape.leading().get(self.axis)?;
        let lengths: Vec<_> = (0..self.ranks).map(|rank| split(length, self.ranks, rank).len()).collect();
        Some(ShardRows::new(shape, self.axis, &lengths))
    }
}

/// Casts one operand of one linear, in one pass.
#[derive(Clone)]
pub(crate) struct RecipeQuantizer {
    pub recipe: Recipe,
    pub state: ScalingState,
    /// The copies that the GEMMs will read.
    pub usage: Usage,
    /// Where a training step collects amaxes.
    pub amax_log: Option<Arc<AmaxLog>>,
    pub health: Option<Health>,
    /// The tensor-parallel ranks that each hold a shard of the tensor.
    pub tensor_group: Group,
    /// The context-parallel ranks, which hold its other tokens.
    pub context_group: Group,
    /// Whether the shards' codes will be all-gathered.
    pub is_gathered: bool,
    /// Present if this operand has all tokens, and wgrad's other one is gathered from shards.
    pub wgrad_shards: Option<SequenceShards>,
    /// For stochastic rounding.
    pub random_numbers: Option<RandomNumbers>,
}

impl RecipeQuantizer {
    /// A quantiser for both copies of a tensor that is whole on this rank. It records no amax.
    pub fn new(recipe: Recipe, state: ScalingState) -> Self {
        Self {
            recipe,
            state,
            usage: Usage::BOTH,
            amax_log: None,
            health: None,
            tensor_group: Group::default(),
            context_group: Group::default(),
            is_gathered: false,
            wgrad_shards: None,
            random_numbers: None,
        }
    }

    pub(super) fn description(&self) -> CastDescription {
        self.recipe.cast_description(self.state.role())
    }

    /// Runs `kernel` and casts its result. `without_cast` is what the kernel would be asked for without FP8.
    pub(super) fn cast_output_of(
        &self,
        device: &Device,
        without_cast: Emit,
        keeps_dense: bool,
        kernel: &mut dyn FnMut(&Emit) -> Result<Emitted>,
    ) -> Result<Emitted> {
        // The health report compares the codes with the values.
        let needs_dense = keeps_dense || self.health.is_some();
        let mut emitted = match self.known_scaling() {
            _ if !self.description().can_be_fused() => self.cast_to_fp4(device, kernel(&without_cast)?, needs_dense)?,
            Some(scaling) => {
                let needs_amax = self.description().history().is_some();
                kernel(&Emit { dense: needs_dense, cast: Some(self.cast(scaling)), amax: needs_amax, ..without_cast })?
            }
            None => {
                let measured = kernel(&Emit { amax: true, ..without_cast })?;
                self.cast_measured(device, measured, needs_dense)?
            }
        };
        self.label(&mut emitted.operand);
        if let Some(health) = &self.health {
            health.observe(self, &emitted.operand)?;
            if !keeps_dense {
                emitted.operand.dense = None;
            }
        }
        self.record(emitted.amax.as_ref());
        Ok(emitted)
    }

    /// Marks a kernel's cast as this quantiser's.
    pub(super) fn label(&self, operand: &mut Operand) {
        if let Some(quantized) = &mut operand.quantized {
            quantized.origin = self.origin();
            quantized.accumulates_fast = self.recipe.accumulates_fast();
        }
    }

    /// The second pass of a cast whose scale comes from the amax that the first pass has `measured`.
    fn cast_measured(&self, device: &Device, measured: Emitted, needs_dense: bool) -> Result<Emitted> {
        let amax = self.share_amax(measured.amax.expect("an amax was asked for"))?;
        let dense = measured.operand.into_dense()?;
        let cast = self.cast(self.per_tensor_scaling(Some(amax.clone())));
        let emit = Emit { dense: needs_dense, cast: Some(cast), ..Emit::dense(dense.dtype()) };
        let operand = quantize::quantize(device, &dense, &emit)?.operand;
        Ok(Emitted { operand, amax: Some(amax), column_sums: measured.column_sums })
    }

    /// Casts the dense values that a kernel has `computed`.
    fn cast_to_fp4(&self, device: &Device, computed: Emitted, needs_dense: bool) -> Result<Emitted> {
        let dense = computed.operand.into_dense()?;
        let wgrad_shards = self.wgrad_shards.and_then(|shards| shards.rows_in(dense.shape()));
        let mut cast = Cast { wgrad_shards, ..self.cast(Scaling::PerBlock) };
        if self.description().measures_first() {
            let amaxes = self.share_amax(fp4::measure(device, &dense, None, &cast)?)?;
            cast.scaling = self.per_tensor_scaling(Some(amaxes));
        }
        let quantized = quantize::cast(device, &dense, cast)?;
        Ok(Emitted { operand: Operand { dense: needs_dense.then_some(dense), ..quantized.into() }, ..computed })
    }

    /// The largest `amax` of the ranks that must cast with one scale.
    fn share_amax(&self, mut amax: Tensor) -> Result<Tensor> {
        let description = self.description();
        if description.shares_amax(self.is_gathered) {
            amax = self.tensor_group.all_reduce(&amax, Reduction::Max)?.wait()?;
        }
        // Codes are never gathered across context-parallel ranks.
        let is_gathered_across_context = false;
        if description.shares_amax(is_gathered_across_context) {
            amax = self.context_group.all_reduce(&amax, Reduction::Max)?.wait()?;
        }
        Ok(amax)
    }

    /// How a kernel finds its scales, or nothing if the tensor's own amax must be measured first.
    pub(super) fn known_scaling(&self) -> Option<Scaling> {
        match self.description().amax {
            AmaxSource::History(settings) => match self.state.scale_amax() {
                None if settings.first_scale == FirstScale::Measured => None,
                amax => Some(self.per_tensor_scaling(amax)),
            },
            AmaxSource::Tensor { .. } => None,
            AmaxSource::Block => Some(Scaling::PerBlock),
        }
    }

    pub(super) fn per_tensor_scaling(&self, amax: Option<Tensor>) -> Scaling {
        Scaling::PerTensor { amax, target_max: self.description().target_max() }
    }

    /// The request that a kernel is given.
    pub(super) fn cast(&self, scaling: Scaling) -> Cast {
        let format = self.description().format;
        // Scaling blocks that restart at each shard keep wgrad from the kernels that read transposed copies, unless the
        // shards are padded to whole blocks.
        let has_unpadded_blocks = format.has_blocks() && format.columnwise_rows == RowForm::Unchanged;
        let is_for_gathered_blocks =
            self.state.role() == Role::Input && has_unpadded_blocks && self.wgrad_shards.is_some();
        let may_transpose = self.usage.columnwise && !self.is_gathered && !is_for_gathered_blocks;
        let usage = if format.has_one_copy() { Usage::BOTH } else { self.usage };
        Cast { may_transpose, random_numbers: self.random_numbers.clone(), ..Cast::new(format, scaling, usage) }
    }

    /// Identifies the linear, the operand and the recipe. See [`crate::tensor::QuantizedTensor`].
    pub(super) fn origin(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.state.id(), self.recipe))
    }

    /// Whether `operand` holds this quantiser's cast, with every copy that its usage asks for.
    pub(super) fn has_cast(&self, operand: &Operand) -> bool {
        let Some(quantized) = operand.quantized() else { return false };
        let lacks_rowwise = self.usage.rowwise && quantized.rowwise.is_none();
        let lacks_columnwise = self.usage.columnwise && quantized.columnwise.is_none();
        quantized.origin == self.origin() && !lacks_rowwise && !lacks_columnwise
    }

    /// Hands `amax` to the training step, whose end appends it to the history.
    pub fn record(&self, amax: Option<&Tensor>) {
        if let Some(settings) = self.description().history()
            && let Some(log) = &self.amax_log
            && let Some(amax) = amax
        {
            log.record(&self.state, settings, amax.clone());
        }
    }

    /// The weight's last cast, if casting this `version` of it again would give the same bytes.
    pub(super) fn cached_weight(&self, version: Option<u64>) -> Option<WeightCast> {
        if self.health.is_some() {
            // The health report must see every cast.
            return None;
        }
        let cached = self.state.weight_cast()?;
        let is_current = Some(cached.version) == version
            && cached.recipe == self.recipe
            && is_same_scale_amax(cached.scale_amax.as_ref(), self.amax_from_history().as_ref())
            && self.has_cast(&cached.operand);
        is_current.then_some(cached)
    }

    /// Frees the outdated cast, so that it and the next one are never in memory together.
    pub(super) fn drop_cached_weight(&self) {
        self.state.set_weight_cast(None);
    }

    /// A weight without a `version` is not cached.
    pub(super) fn cache_weight(&self, version: Option<u64>, operand: &Operand, amax: Option<Tensor>) {
        let Some(version) = version else { return };
        let scale_amax = self.amax_from_history();
        let cast = WeightCast { version, recipe: self.recipe, scale_amax, operand: operand.clone(), amax };
        self.state.set_weight_cast(Some(cast));
    }

    fn amax_from_history(&self) -> Option<Tensor> {
        if self.description().history().is_some() { self.state.scale_amax() } else { None }
    }
}
