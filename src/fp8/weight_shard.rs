//! Casting a data-parallel rank's rows of a weight, so that the gathered codes are those of the whole weight's cast.

use super::state::is_same_scale_amax;
use super::{RecipeQuantizer, all_gather};
use crate::comm::{Group, Pending, Reduction};
use crate::error::Result;
use crate::kernels::quantize::{self, Emit, Emitted};
use crate::tensor::{Operand, ScaleLayout, Tensor, Usage};

/// How the shards of one weight are cast before their gather.
#[derive(Clone)]
pub(crate) struct ShardCast(RecipeQuantizer);

/// A weight whose codes are on their way.
pub(crate) struct GatheringCodes {
    pub codes: Pending<Operand>,
    /// That of this rank's rows, if the recipe keeps a history. The end of the step takes the ranks' maximum.
    pub amax: Option<Tensor>,
}

impl RecipeQuantizer {
    /// The cast that writes the copies in `usage` for a weight of `rows` that `group` shards. There is none if the
    /// weight must be gathered in high precision and cast whole.
    pub fn for_shards(&self, group: &Group, rows: usize, usage: Usage) -> Option<ShardCast> {
        let format = self.description().format;
        let is_exact = has_whole_tiles(&format.layouts(usage), rows, group.size());
        // The health report compares the codes with the values, which only a whole cast has side by side.
        let is_possible = group.size() > 1 && is_exact && self.health.is_none();
        let usage = if format.has_one_copy() { Usage::BOTH } else { usage };
        is_possible.then(|| ShardCast(Self { usage, amax_log: None, is_gathered: true, ..self.clone() }))
    }
}

/// Whether no tile of `layouts` lies in two of the shards of `rows` on `ranks`.
pub(crate) fn has_whole_tiles(layouts: &[ScaleLayout], rows: usize, ranks: usize) -> bool {
    let mut starts = (0..ranks).map(|rank| crate::comm::split(rows, ranks, rank).start).filter(|&start| start < rows);
    starts.all(|start| {
        layouts.iter().all(|layout| match *layout {
            ScaleLayout::PerTensor => true,
            ScaleLayout::Tiles { rows: tile_rows, .. } => start.is_multiple_of(tile_rows),
        })
    })
}

impl ShardCast {
    /// Whether the scale comes from the amax of the whole weight, which the ranks must then measure first.
    pub fn needs_amax(&self) -> bool {
        self.0.known_scaling().is_none()
    }

    /// The amax that sets the scale, given that of all rows on this tensor-parallel rank.
    pub fn share_amax(&self, amax: Tensor) -> Result<Tensor> {
        let is_gathered_across_tensor_ranks = false;
        if !self.0.description().shares_amax(is_gathered_across_tensor_ranks) {
            return Ok(amax);
        }
        self.0.tensor_group.all_reduce(&amax, Reduction::Max)?.wait()
    }

    /// Casts `shard`, and starts to gather all `rows`. `amax` is from [`Self::share_amax`], if one is needed.
    pub fn start(&self, group: &Group, shard: &Tensor, rows: usize, amax: Option<Tensor>) -> Result<GatheringCodes> {
        let Self(quantizer) = self;
        let scaling = quantizer.known_scaling().unwrap_or_else(|| quantizer.per_tensor_scaling(amax));
        let cast = quantizer.cast(scaling);
        let mut emitted = if quantizer.description().history().is_some() {
            let emit = Emit { dense: false, cast: Some(cast), amax: true, ..Emit::dense(shard.dtype()) };
            quantize::quantize(shard.device(), shard, &emit)?
        } else {
            Emitted { operand: quantize::cast(shard.device(), shard, cast)?.into(), amax: None, column_sums: None }
        };
        quantizer.label(&mut emitted.operand);

        let codes = all_gather(group, &emitted.operand, 0, rows)?.map(|mut whole| {
            // No tile was cut, so the GEMM need not know of the shards.
            let copies = whole.quantized.iter_mut().flat_map(|cast| [&mut cast.rowwise, &mut cast.columnwise]);
            copies.flatten().for_each(|copy| copy.shard_rows = None);
            Ok(whole)
        });
        Ok(GatheringCodes { codes, amax: emitted.amax })
    }

    /// The amax from the history that sets the scale at present.
    pub fn amax_from_history(&self) -> Option<Tensor> {
        self.0.state.scale_amax()
    }

    /// Whether [`Self::amax_from_history`] is still `earlier`.
    pub fn has_scale_of(&self, earlier: Option<&Tensor>) -> bool {
        is_same_scale_amax(self.amax_from_history().as_ref(), earlier)
    }

    /// Whether both take the same amax.
    pub fn scales_like(&self, other: &Self) -> bool {
        self.0.origin() == other.0.origin()
    }
}

impl PartialEq for ShardCast {
    fn eq(&self, other: &Self) -> bool {
        self.scales_like(other) && self.0.usage == other.0.usage
    }
}
