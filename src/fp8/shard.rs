//! One shard of an operand's tokens: cutting it out, and passing it between two ranks with its block scales.

use std::ops::Range;

use crate::comm::{Group, Pending};
use crate::error::Result;
use crate::kernels::copy;
use crate::tensor::{Operand, ScaleLayout, ScaledCodes, Shape, Tensor, Usage};

/// The tokens in `range` of `axis`, for a GEMM that reads `operand` row-wise.
pub(crate) fn slice_rowwise(operand: &Operand, axis: usize, range: Range<usize>) -> Result<Operand> {
    let slice = |tensor: &Tensor| copy::slice(tensor.device(), tensor, axis, range.clone());
    let operand = operand.with_usage(Usage::ROWWISE);
    let Some(quantized) = operand.quantized() else { return Ok(slice(&operand.into_dense()?)?.into()) };

    let shape = quantized.shape.with(axis, range.len())?;
    let slice_copy = |copy: &ScaledCodes| {
        let scales = match copy.layout {
            ScaleLayout::PerTensor => copy.scales.clone(),
            ScaleLayout::Tiles { rows, .. } => {
                assert_eq!(rows, 1, "only a weight's row-wise tiles span several rows");
                let by_token = copy.scales.reshape(&quantized.shape.with_columns(copy.scales.shape().columns())?)?;
                slice(&by_token)?.reshape(&copy.layout.scales_shape(&shape))?
            }
        };
        Ok(copy.with_rows(slice(&copy.codes)?, scales))
    };
    Ok(quantized.map_copies(shape, slice_copy)?.into())
}

/// A send to one rank, at the same time as a receive from another.
pub(crate) struct ShardTransfer<'a> {
    /// For errors.
    pub operation: &'a str,
    pub group: &'a Group,
    pub destination: usize,
    pub source: usize,
    pub received_shape: Shape,
}

impl ShardTransfer<'_> {
    /// Sends `shard`, and receives one that was cast in the same way. A per-tensor scale is the same on all ranks, so
    /// it does not travel.
    pub fn start(self, shard: &Operand) -> Result<Pending<Operand>> {
        let Self { operation, group, destination, source, received_shape: shape } = self;
        let mut sent = Vec::new();
        let mut expected_shapes = Vec::new();
        // The scales go first. If the ranks' recipes differ, the one that expects fewer tensors then gets a wrong one
        // and fails, instead of leaving the other to wait.
        let copies = || shard.quantized().into_iter().flat_map(|quantized| quantized.distinct_copies());
        for copy in copies().filter(|copy| copy.layout != ScaleLayout::PerTensor) {
            sent.push(&copy.scales);
            expected_shapes.push(copy.layout.scales_shape(&shape));
        }
        let scale_count = sent.len();
        for copy in copies() {
            sent.push(&copy.codes);
            expected_shapes.push(copy.codes_shape_for(&shape)?.to_vec());
        }
        sent.extend(shard.dense().filter(|_| shard.quantized().is_none()));
        expected_shapes.resize(sent.len(), shape.to_vec());

        let sends: Vec<_> = sent.iter().map(|&tensor| (destination, tensor)).collect();
        let received = group.transfer(sent[0].device(), &sends, &vec![source; sent.len()])?;

        let operation = operation.to_owned();
        let dtypes: Vec<_> = sent.iter().map(|tensor| tensor.dtype()).collect();
        let local = shard.quantized().cloned();
        Ok(received.map(move |mut tensors| {
            let what = format!("the shard from rank {source}");
            for ((tensor, shape), dtype) in tensors.iter().zip(expected_shapes).zip(dtypes) {
                tensor.check(&operation, &what, tensor.device(), &shape, dtype)?;
            }
            let Some(local) = local else { return Ok(tensors.remove(0).into()) };
            let mut codes = tensors.split_off(scale_count).into_iter();
            let mut scales = tensors.into_iter();
            let with_received = |copy: &ScaledCodes| {
                // Either all copies have block scales, or none has.
                let scales = scales.next().unwrap_or_else(|| copy.scales.clone());
                let codes = codes.next().expect("one came for each copy");
                Ok(copy.with_rows(codes, scales))
            };
            Ok(local.map_copies(shape, with_received)?.into())
        }))
    }
}
