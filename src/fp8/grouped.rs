//! Casting a matrix whose groups of rows each have a scaling state of their own.

use std::ops::Range;

use super::{Quantizer, Recipe, Use};
use crate::error::Result;
use crate::kernels::groups::Groups;
use crate::kernels::quantize::{Scaling, grouped};
use crate::kernels::{copy, scales};
use crate::tensor::{DType, Operand, QuantizedTensor, Shape, Tensor};

/// One use of one operand of a grouped linear, under one recipe.
pub(crate) struct GroupedUse {
    /// For the groups of all ranks.
    pub uses: Vec<Use>,
    /// Those of this rank, which has at least one.
    pub own: Range<usize>,
}

impl GroupedUse {
    pub fn quantize(&self, input: &Tensor, groups: &Groups) -> Result<Operand> {
        Ok(self.cast(input, groups)?.0)
    }

    /// The first group's state keeps the cast of all.
    pub fn weights(&self, weights: &Tensor, groups: &Groups, version: u64) -> Result<Operand> {
        self.uses[self.own.start].cached(version, |amaxes| self.record(amaxes), || self.cast(weights, groups))
    }

    /// With the amaxes to record: one for each of this rank's groups, and a zero if there are others.
    fn cast(&self, input: &Tensor, groups: &Groups) -> Result<(Operand, Option<Tensor>)> {
        let device = input.device();
        let own = &self.uses[self.own.clone()];
        if own[0].health.is_some() {
            for (usage, run) in own.iter().zip(groups.runs()?) {
                Quantizer::of(Some(Use { log: None, ..usage.clone() })).quantize(&input.leading_rows(run.rows)?)?;
            }
        }
        let known: Vec<_> = own.iter().map(Use::known_scaling).collect();
        let measured =
            known.iter().any(Option::is_none).then(|| grouped::measure(device, input, groups)).transpose()?;
        let scaling = match &known[0] {
            Some(tiles @ (Scaling::Block { .. } | Scaling::Mx)) => tiles.clone(),
            _ => {
                let basis = |(index, known): (usize, &Option<Scaling>)| match known {
                    Some(Scaling::PerTensor { amax, .. }) => amax.clone(),
                    _ => measured.as_ref().map(|all| all.view(index, Shape::SCALAR)),
                };
                let bases: Vec<_> = known.iter().enumerate().map(basis).collect();
                own[0].per_tensor(Some(scales::largest_of_each(
                    device,
                    &bases.iter().map(Option::as_slice).collect::<Vec<_>>(),
                )?))
            }
        };
        let records = matches!(own[0].recipe, Recipe::Delayed(_));
        let (codes, amaxes) = grouped::cast(device, input, groups, &own[0].cast(scaling), records)?;
        let with_zero = |amaxes| copy::concatenate(device, 0, &[&amaxes, &Tensor::zeros(device, &[1], DType::F32)?]);
        let amaxes = if self.own.len() < self.uses.len() { amaxes.map(with_zero).transpose()? } else { amaxes };
        self.record(amaxes.as_ref());
        Ok((QuantizedTensor { origin: own[0].origin(), ..codes }.into(), amaxes))
    }

    /// Other ranks' groups get zero, so that all ranks update the same states.
    fn record(&self, amaxes: Option<&Tensor>) {
        for (index, usage) in self.uses.iter().enumerate() {
            let at = if self.own.contains(&index) { index - self.own.start } else { self.own.len() };
            usage.record(amaxes.map(|all| all.view(at, Shape::SCALAR)).as_ref());
        }
    }
}
