//! Casting a matrix whose groups of rows, one for each expert, each have a scaling state of their own.

use std::ops::Range;

use super::{Quantizer, RecipeQuantizer};
use crate::error::Result;
use crate::kernels::groups::Groups;
use crate::kernels::quantize::{Scaling, fp4, grouped};
use crate::kernels::{copy, scales};
use crate::tensor::{DType, Operand, QuantizedTensor, Shape, Tensor};

/// Casts one operand of a grouped linear, in one pass.
pub(crate) struct GroupedQuantizer {
    /// One for each group of every rank. They differ only in their scaling state.
    pub quantizers: Vec<RecipeQuantizer>,
    /// The indices of this rank's groups. There is at least one.
    pub local_groups: Range<usize>,
}

struct GroupedCast {
    operand: Operand,
    /// The amaxes for the histories: one for each local group, and then a zero if other ranks have groups too.
    amaxes: Option<Tensor>,
}

impl GroupedQuantizer {
    pub fn quantize(&self, input: &Tensor, groups: &Groups) -> Result<Operand> {
        Ok(self.cast(input, groups)?.operand)
    }

    /// Casts `weights`, unless the cache still holds the cast of this `version` of them.
    pub fn weights(&self, weights: &Tensor, groups: &Groups, version: Option<u64>) -> Result<Operand> {
        // All local weights are cast together, so the first group's state caches the result.
        let first = &self.local_quantizers()[0];
        if let Some(cached) = first.cached_weight(version) {
            self.record(cached.amax.as_ref());
            return Ok(cached.operand);
        }
        first.drop_cached_weight();
        let cast = self.cast(weights, groups)?;
        first.cache_weight(version, &cast.operand, cast.amaxes);
        Ok(cast.operand)
    }

    fn local_quantizers(&self) -> &[RecipeQuantizer] {
        &self.quantizers[self.local_groups.clone()]
    }

    fn cast(&self, input: &Tensor, groups: &Groups) -> Result<GroupedCast> {
        let device = input.device();
        let first = &self.local_quantizers()[0];
        if first.health.is_some() {
            self.report_health(input, groups)?;
        }

        let description = first.description();
        let mut cast = first.cast(Scaling::PerBlock);
        if !description.format.has_blocks() {
            cast.scaling = first.per_tensor_scaling(Some(self.scale_amaxes(input, groups)?));
        } else if description.measures_first() {
            cast.scaling = first.per_tensor_scaling(Some(fp4::measure(device, input, Some(groups), &cast)?));
        }
        let mut amaxes = match description.history() {
            Some(_) => Some(Tensor::zeros(device, &[groups.count()], DType::F32)?),
            None => None,
        };
        let codes = grouped::cast(device, input, groups, &cast, amaxes.as_mut())?;

        let has_remote_groups = self.local_groups.len() < self.quantizers.len();
        if has_remote_groups && let Some(local_amaxes) = &amaxes {
            let zero = Tensor::zeros(device, &[1], DType::F32)?;
            amaxes = Some(copy::concatenate(device, 0, &[local_amaxes, &zero])?);
        }
        self.record(amaxes.as_ref());
        Ok(GroupedCast { operand: QuantizedTensor { origin: first.origin(), ..codes }.into(), amaxes })
    }

    /// Casts each group once more on its own, because the grouped kernel keeps no values to compare the codes with.
    fn report_health(&self, input: &Tensor, groups: &Groups) -> Result<()> {
        for (quantizer, group) in self.local_quantizers().iter().zip(groups.to_host()?) {
            let unrecorded = RecipeQuantizer { amax_log: None, ..quantizer.clone() };
            Quantizer::new(Some(unrecorded)).quantize(&input.leading_rows(group.rows)?)?;
        }
        Ok(())
    }

    /// The amax that each local group takes its scale from: that of its history, or else one measured here.
    fn scale_amaxes(&self, input: &Tensor, groups: &Groups) -> Result<Tensor> {
        let device = input.device();
        let known: Vec<_> = self.local_quantizers().iter().map(RecipeQuantizer::known_scaling).collect();
        let needs_measuring = known.iter().any(Option::is_none);
        let measured = if needs_measuring { Some(grouped::measure(device, input, groups)?) } else { None };

        let mut amaxes = Vec::new();
        for (index, scaling) in known.into_iter().enumerate() {
            amaxes.push(match scaling {
                Some(Scaling::PerTensor { amax, .. }) => amax,
                _ => measured.as_ref().map(|measured| measured.view(index, Shape::SCALAR)),
            });
        }
        // Each list has at most one scalar, so this only packs them into a vector, with zero for a missing one.
        let lists: Vec<_> = amaxes.iter().map(Option::as_slice).collect();
        scales::reduce_amaxes(device, &lists)
    }

    /// Records zero for the groups of other ranks, so that all ranks update the same states at the end of the step.
    fn record(&self, amaxes: Option<&Tensor>) {
        let Some(amaxes) = amaxes else { return };
        let zero_index = self.local_groups.len();
        for (group, quantizer) in self.quantizers.iter().enumerate() {
            let index = if self.local_groups.contains(&group) { group - self.local_groups.start } else { zero_index };
            quantizer.record(Some(&amaxes.view(index, Shape::SCALAR)));
        }
    }
}
