//! Bringing rows that are sorted by expert to the ranks that hold those experts, and back.

use std::ops::Range;

use crate::comm::{Group, split};
use crate::error::{Result, ensure};
use crate::kernels::copy;
use crate::ops::{self, Permutation};
use crate::tensor::Tensor;

const NAME: &str = "expert parallelism";

/// The counts of one forward pass. A lone rank needs none, so its host never sees them.
#[derive(Debug)]
pub(super) struct Exchange {
    /// Of the rows that arrive, for this rank's experts.
    pub offsets: Tensor,
    /// The rows that go to each rank.
    leaving: Vec<usize>,
    /// For each rank, those that come from it for each of this rank's experts.
    arriving: Vec<Vec<usize>>,
}

impl Exchange {
    pub fn new(group: &Group, permutation: &Permutation) -> Result<Self> {
        let offsets = permutation.offsets();
        let ranks = group.size();
        if ranks == 1 {
            return Ok(Self { offsets: offsets.clone(), leaving: Vec::new(), arriving: Vec::new() });
        }
        let counts: Vec<_> = offsets.to_vec::<i32>()?.windows(2).map(|pair| (pair[1] - pair[0]) as usize).collect();
        let all = group.exchange_values(&format!("the rows of {} experts", counts.len()), &counts)?;
        let own = group.shard(counts.len());
        let arriving: Vec<_> = all.iter().map(|counts| counts.get(own.clone()).unwrap_or_default().to_vec()).collect();
        let total: usize = arriving.iter().flatten().sum();
        ensure!(i32::try_from(total).is_ok(), Shape, NAME, "{total} rows come to one rank; the limit is {}", i32::MAX);
        let mut ends = vec![0];
        (0..own.len()).for_each(|expert| {
            ends.push(ends[expert] + arriving.iter().map(|counts| counts[expert] as i32).sum::<i32>())
        });
        let leaving = (0..ranks).map(|rank| counts[split(counts.len(), ranks, rank)].iter().sum()).collect();
        Ok(Self { offsets: Tensor::from_slice(offsets.device(), &[ends.len()], &ends)?, leaving, arriving })
    }

    /// Each run of one rank's rows for one expert, in the order of the experts: the rank, and how many.
    fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.arriving[0].len())
            .flat_map(|expert| self.arriving.iter().map(move |counts| counts[expert]).enumerate())
    }

    /// The rows of all ranks for this one's experts.
    pub fn dispatch(&self, group: &Group, sorted: Tensor) -> Result<Tensor> {
        if group.size() == 1 {
            return Ok(sorted);
        }
        let mut end = 0;
        let parts =
            self.leaving.iter().map(|&count| sorted.leading_rows(advance(&mut end, count))).collect::<Result<_>>()?;
        let received = group.all_to_all(parts)?.wait()?;
        let mut ends = vec![0; group.size()];
        for (part, counts) in received.iter().zip(&self.arriving) {
            part.check(
                NAME,
                "another rank's part",
                sorted.device(),
                &[counts.iter().sum(), sorted.shape()[1]],
                sorted.dtype(),
            )?;
        }
        let pieces: Vec<_> =
            self.runs().map(|(rank, count)| (&received[rank], advance(&mut ends[rank], count))).collect();
        copy::join(sorted.device(), 0, &pieces)
    }

    /// The reverse of [`Self::dispatch`].
    pub fn collect(&self, group: &Group, rows: Tensor) -> Result<Tensor> {
        if group.size() == 1 {
            return Ok(rows);
        }
        let mut end = 0;
        let mut by_rank = vec![Vec::new(); group.size()];
        self.runs().for_each(|(rank, count)| by_rank[rank].push((&rows, advance(&mut end, count))));
        let parts = by_rank.iter().map(|pieces| copy::join(rows.device(), 0, pieces)).collect::<Result<_>>()?;
        ops::concatenate(&group.all_to_all(parts)?.wait()?, 0)
    }
}

fn advance(end: &mut usize, count: usize) -> Range<usize> {
    *end += count;
    *end - count..*end
}
