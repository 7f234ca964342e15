//! All-gathers that move FP8 or FP4 codes, together with the scales of each shard's blocks.

use std::ops::Range;
use std::sync::Arc;

use crate::comm::{Divided, Group, Pending};
use crate::error::Result;
use crate::kernels::copy;
use crate::tensor::{Operand, QuantizedTensor, RowForm, ScaleLayout, ScaledCodes, Shape, ShardRows, Tensor};

/// Joins the ranks' shards along `axis`, which is not the last and has `length` in all, with one collective.
pub(crate) fn all_gather(group: &Group, shard: &Operand, axis: usize, length: usize) -> Result<Pending<Operand>> {
    let Some(shard) = shard.quantized().cloned() else {
        let pending = group.all_gather(&shard.clone().into_dense()?, axis, length)?;
        return Ok(pending.map(|gathered| Ok(gathered.into())));
    };
    let gather = CodesGather::new(&shard.shape, axis, group.shard_lengths(length))?;
    let parts = gather.parts_of(&shard)?;
    Ok(group.all_gather_together(parts)?.map(move |parts| gather.assemble_copies(shard, parts)))
}

/// What [`all_gather`] returns, from the `shards` of all ranks in rank order. They have the same copies.
pub(crate) fn join_shards(shards: &[Operand], axis: usize) -> Result<Operand> {
    let join = |axis, tensors: Vec<&Tensor>| copy::concatenate(tensors[0].device(), axis, &tensors);
    let Some(first) = shards[0].quantized() else {
        return Ok(join(axis, shards.iter().filter_map(Operand::dense).collect())?.into());
    };
    let gather = CodesGather::new(&first.shape, axis, shards.iter().map(|shard| shard.shape[axis]).collect())?;
    let by_rank = shards.iter().filter_map(Operand::quantized).map(|shard| gather.parts_of(shard));
    let by_rank = by_rank.collect::<Result<Vec<_>>>()?;
    let join_part =
        |index: usize| join(by_rank[0][index].axis, by_rank.iter().map(|parts| &parts[index].tensor).collect());
    gather.assemble_copies(first.clone(), (0..by_rank[0].len()).map(join_part).collect::<Result<_>>()?)
}

/// How the ranks' shards of one quantised tensor fit together.
struct CodesGather {
    axis: usize,
    /// Each rank's length along `axis`.
    lengths: Vec<usize>,
    gathered_shape: Shape,
    shard_rows: Arc<ShardRows>,
}

impl CodesGather {
    fn new(shard_shape: &Shape, axis: usize, lengths: Vec<usize>) -> Result<Self> {
        let gathered_shape = shard_shape.with(axis, lengths.iter().sum())?;
        let shard_rows = ShardRows::new(&gathered_shape, axis, &lengths);
        Ok(Self { axis, lengths, gathered_shape, shard_rows: Arc::new(shard_rows) })
    }

    /// The tensors that must travel for all copies of `shard`.
    fn parts_of(&self, shard: &QuantizedTensor) -> Result<Vec<Divided>> {
        let mut parts = Vec::new();
        for copy in shard.distinct_copies() {
            self.push_parts(copy, &mut parts)?;
        }
        Ok(parts)
    }

    /// Builds the gathered tensor from the results of [`Self::parts_of`] the `local` shard.
    fn assemble_copies(&self, local: QuantizedTensor, parts: Vec<Tensor>) -> Result<Operand> {
        let mut parts = parts.into_iter();
        Ok(local.map_copies(self.gathered_shape, |copy| self.assemble(copy, &mut parts))?.into())
    }

    /// Adds the tensors that must travel for one copy: its codes, and then its scales unless all ranks have the same.
    fn push_parts(&self, local: &ScaledCodes, parts: &mut Vec<Divided>) -> Result<()> {
        let tensor = local.codes.clone();
        parts.push(match local.padded_tile_rows() {
            Some(tile_rows) => {
                let lengths = self.shard_rows.lengths().map(|rows| rows.next_multiple_of(tile_rows)).collect();
                Divided { tensor, axis: 0, lengths }
            }
            None => Divided { tensor, axis: self.axis, lengths: self.lengths.clone() },
        });
        match local.layout {
            ScaleLayout::PerTensor => {}
            // Each row has its own scales, so they are joined exactly as the codes are.
            ScaleLayout::Tiles { rows: 1, .. } => {
                let shape = local.codes.shape().with_columns(local.scales.shape().columns())?;
                let tensor = local.scales.reshape(&shape)?;
                parts.push(Divided { tensor, axis: self.axis, lengths: self.lengths.clone() });
            }
            // A taller tile never spans two shards, so the shards' scales are stacked in rank order.
            ScaleLayout::Tiles { rows: tile_rows, .. } => {
                let lengths = self.shard_rows.lengths().map(|rows| rows.div_ceil(tile_rows)).collect();
                parts.push(Divided { tensor: local.scales.clone(), axis: 0, lengths });
            }
        }
        Ok(())
    }

    /// Builds one gathered copy from the results of what [`Self::push_parts`] added for `local`.
    fn assemble(&self, local: &ScaledCodes, parts: &mut impl Iterator<Item = Tensor>) -> Result<ScaledCodes> {
        let mut next_part = || parts.next().expect("the group gives one result for each part");
        let codes = next_part();
        Ok(match local.layout {
            ScaleLayout::PerTensor => local.with_rows(codes, local.scales.clone()),
            ScaleLayout::Tiles { rows: 1, .. } => {
                let scales = next_part().reshape(&local.layout.scales_shape(&self.gathered_shape))?;
                local.with_rows(codes, scales)
            }
            ScaleLayout::Tiles { .. } => {
                let shard_rows = (local.row_form == RowForm::Unchanged).then(|| Arc::clone(&self.shard_rows));
                ScaledCodes { shard_rows, ..local.with_rows(codes, next_part()) }
            }
        })
    }
}

/// Copies `range` of `axis` out of an operand's column-wise codes. With block scales it gives nothing, since the range
/// may cut through blocks.
pub(crate) fn slice_if_per_tensor(operand: &Operand, axis: usize, range: Range<usize>) -> Result<Option<Operand>> {
    let Some(quantized) = operand.quantized() else { return Ok(None) };
    let Some(columnwise) = quantized.columnwise() else { return Ok(None) };
    if columnwise.layout != ScaleLayout::PerTensor {
        return Ok(None);
    }
    let codes = copy::narrow(columnwise.codes.device(), &columnwise.codes, axis, range)?;
    let shape = *codes.shape();
    let columnwise = columnwise.with_rows(codes, columnwise.scales.clone());
    Ok(Some(QuantizedTensor { shape, rowwise: None, columnwise: Some(columnwise), ..*quantized }.into()))
}
