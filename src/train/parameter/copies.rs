//! Summing the gradients of key/value heads that are replicated on several tensor-parallel ranks.
//!
//! Each copy gets only the gradient from its own rank's query heads. After the sum all copies have the same bits, so
//! that their weights stay equal.

use std::ops::Range;

use crate::comm::{Group, Reduction};
use crate::error::Result;
use crate::kernels::{copy, reduce};
use crate::tensor::{Shape, SliceMut, Tensor};
use crate::train::placement::Copies;

/// Elements of a flattened tensor, of which other ranks have copies.
pub(super) struct CopiedElements<'a> {
    pub tensor: &'a mut Tensor,
    pub ranges: Vec<Range<usize>>,
}

/// Replaces the `elements` by their sums over the ranks with a copy, in one collective of `group`.
///
/// Those ranks have no communicator of their own. So this is an all-to-all in which the others are sent nothing.
pub(super) fn sum_over_copies(group: &Group, copies: &Copies, elements: Vec<CopiedElements<'_>>) -> Result<()> {
    let mut pieces = Vec::new();
    for CopiedElements { tensor, ranges } in &elements {
        for range in ranges {
            pieces.push(tensor.view(range.start, Shape::new(&[range.len()])?));
        }
    }
    let Some(first) = pieces.first() else { return Ok(()) };
    let device = &first.device().clone();
    let local = copy::concatenate(device, 0, &pieces.iter().collect::<Vec<_>>())?;
    drop(pieces);

    let holders = copies.holders();
    let nothing = local.leading_rows(0..0)?;
    let for_rank = |rank| if holders.contains(&rank) { local.clone() } else { nothing.clone() };
    let received = group.all_to_all((0..group.size()).map(for_rank).collect())?.wait()?;
    let terms: Vec<_> = received[holders].iter().collect();
    for term in &terms {
        term.check("finish", "another rank's key/value gradient", device, local.shape(), local.dtype())?;
    }
    let sums = reduce::reduce_tensors(device, Reduction::Sum, &terms, None)?;

    let mut offset = 0;
    for CopiedElements { tensor, ranges } in elements {
        for range in ranges {
            let sum = sums.leading_rows(offset..offset + range.len())?;
            offset += range.len();
            copy::assign(device, SliceMut { tensor, elements: range }, Some(&sum))?;
        }
    }
    Ok(())
}
