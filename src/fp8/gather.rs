//! All-gathers that move FP8 bytes, with whatever scales belong to each shard.

use std::ops::Range;
use std::sync::Arc;

use crate::comm::{Divided, Group, Pending};
use crate::error::Result;
use crate::kernels::copy;
use crate::tensor::{Operand, QuantizedTensor, Restarts, ScaleLayout, ScaledCodes, Shape, Tensor};

/// Joins the ranks' shards of `axis`, which is not the last and has `length` in all, with one call.
pub(crate) fn all_gather(group: &Group, shard: &Operand, axis: usize, length: usize) -> Result<Pending<Operand>> {
    let Some(fp8) = shard.quantized.clone() else {
        return Ok(group.all_gather(&shard.clone().into_dense()?, axis, length)?.map(|whole| Ok(whole.into())));
    };
    let lengths = group.lengths(length);
    let shape = fp8.shape.with(axis, length)?;
    let one_copy = fp8.rowwise.iter().zip(&fp8.columnwise).any(|(a, b)| a.layout == b.layout);
    let copies = [fp8.rowwise.clone(), fp8.columnwise.clone().filter(|_| !one_copy)];
    let outer = shape.around(axis).0;
    let inner = shape.leading()[axis + 1..].iter().product::<usize>();
    let restarts = Arc::new(Restarts { outer, runs: lengths.iter().map(|length| length * inner).collect() });

    let mut parts = Vec::new();
    for copy in copies.iter().flatten() {
        parts.push(Divided { tensor: copy.codes.clone(), axis, lengths: lengths.clone() });
        match copy.layout {
            ScaleLayout::PerTensor => {}
            ScaleLayout::Tiles { rows: 1, .. } => {
                let tensor = copy.scales.reshape(&fp8.shape.with_columns(copy.scales.shape().columns())?)?;
                parts.push(Divided { tensor, axis, lengths: lengths.clone() });
            }
            ScaleLayout::Tiles { rows, .. } => {
                let lengths = restarts.runs.iter().map(|run| (outer * run).div_ceil(rows)).collect();
                parts.push(Divided { tensor: copy.scales.clone(), axis: 0, lengths });
            }
        }
    }
    Ok(group.all_gather_together(parts)?.map(move |gathered| {
        let mut gathered = gathered.into_iter();
        let [rowwise, columnwise] =
            copies.map(|copy| copy.map(|copy| rebuild(copy, &mut gathered, &shape, &restarts)).transpose());
        let rowwise = rowwise?;
        let columnwise = if one_copy { rowwise.clone() } else { columnwise? };
        Ok(QuantizedTensor { shape, rowwise, columnwise, ..fp8 }.into())
    }))
}

fn rebuild(
    local: ScaledCodes,
    gathered: &mut impl Iterator<Item = Tensor>,
    shape: &Shape,
    restarts: &Arc<Restarts>,
) -> Result<ScaledCodes> {
    let mut next = || gathered.next().expect("the group counted the results");
    let codes = next();
    Ok(match local.layout {
        ScaleLayout::PerTensor => ScaledCodes { codes, transposed: None, ..local },
        ScaleLayout::Tiles { rows: 1, .. } => {
            ScaledCodes { codes, scales: next().reshape(&local.layout.scales_shape(shape))?, ..local }
        }
        ScaleLayout::Tiles { .. } => {
            ScaledCodes { codes, scales: next(), restarts: Some(Arc::clone(restarts)), ..local }
        }
    })
}

/// A copy of `range` of `axis` of an operand, if it was cast with one scale.
pub(crate) fn narrow(whole: &Operand, axis: usize, range: Range<usize>) -> Result<Option<Operand>> {
    let Some((fp8, all)) = whole
        .quantized()
        .and_then(|fp8| Some((fp8, fp8.columnwise().filter(|all| all.layout == ScaleLayout::PerTensor)?)))
    else {
        return Ok(None);
    };
    let codes = copy::narrow(all.codes.device(), &all.codes, axis, range)?;
    Ok(Some(
        QuantizedTensor {
            shape: *codes.shape(),
            rowwise: None,
            columnwise: Some(ScaledCodes { codes, transposed: None, ..all.clone() }),
            ..*fp8
        }
        .into(),
    ))
}
