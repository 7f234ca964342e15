//! Expert parallelism's token dispatcher: the all-to-all that takes each permuted row to the rank that holds its expert
//! (dispatch), and the one that brings the expert's output back (combine).

use std::ops::Range;

use crate::comm::{Group, split};
use crate::error::{Result, ensure};
use crate::kernels::copy;
use crate::ops::{self, Permutation};
use crate::tensor::Tensor;

const NAME: &str = "expert parallelism";

/// The row counts of one forward pass, which its backward pass uses too.
///
/// On one rank nothing moves, so the counts are empty and are never copied to the host.
#[derive(Clone, Debug)]
pub(super) struct TokenDispatcher {
    /// Where each local expert's rows start in the result of [`Self::dispatch`], and then their total, in `I32`.
    pub expert_offsets: Tensor,
    /// How many rows this rank sends to each rank.
    send_counts: Vec<usize>,
    /// `receive_counts[rank][expert]` is how many rows come from `rank` for that local expert.
    receive_counts: Vec<Vec<usize>>,
}

/// The rows that one rank sends to one local expert.
struct Chunk {
    source_rank: usize,
    rows: usize,
}

impl TokenDispatcher {
    /// Exchanges the row counts of `permutation` among the ranks of `group`, which shard the experts.
    pub fn new(group: &Group, permutation: &Permutation) -> Result<Self> {
        let offsets = permutation.offsets();
        let ranks = group.size();
        if ranks == 1 {
            return Ok(Self { expert_offsets: offsets.clone(), send_counts: Vec::new(), receive_counts: Vec::new() });
        }

        let rows_per_expert: Vec<_> =
            offsets.to_vec::<i32>()?.windows(2).map(|bounds| (bounds[1] - bounds[0]) as usize).collect();
        let experts = rows_per_expert.len();
        let send_counts = (0..ranks).map(|rank| rows_per_expert[split(experts, ranks, rank)].iter().sum()).collect();

        let local_experts = group.shard(experts);
        let counts_by_rank = group.all_gather_object(&format!("the rows of {experts} experts"), &rows_per_expert)?;
        let receive_counts: Vec<_> = counts_by_rank
            .iter()
            .map(|counts| counts.get(local_experts.clone()).unwrap_or_default().to_vec())
            .collect();
        let total: usize = receive_counts.iter().flatten().sum();
        ensure!(i32::try_from(total).is_ok(), Shape, NAME, "{total} rows come to one rank; the limit is {}", i32::MAX);

        let mut expert_offsets = vec![0];
        for expert in 0..local_experts.len() {
            let rows: i32 = receive_counts.iter().map(|counts| counts[expert] as i32).sum();
            expert_offsets.push(expert_offsets[expert] + rows);
        }
        let expert_offsets = Tensor::from_slice(offsets.device(), &[expert_offsets.len()], &expert_offsets)?;
        Ok(Self { expert_offsets, send_counts, receive_counts })
    }

    /// The received chunks in the order that the experts read them: by expert, and then by source rank.
    fn chunks_by_expert(&self) -> impl Iterator<Item = Chunk> {
        let local_experts = self.receive_counts[0].len();
        (0..local_experts).flat_map(move |expert| {
            let chunk = move |(source_rank, counts): (usize, &Vec<usize>)| Chunk { source_rank, rows: counts[expert] };
            self.receive_counts.iter().enumerate().map(chunk)
        })
    }

    /// Sends this rank's rows, which are sorted by expert, and returns the rows of all ranks for the local experts.
    pub fn dispatch(&self, group: &Group, permuted: Tensor) -> Result<Tensor> {
        if group.size() == 1 {
            return Ok(permuted);
        }
        let mut cursor = 0;
        let mut to_send = Vec::with_capacity(group.size());
        for &count in &self.send_counts {
            to_send.push(permuted.leading_rows(next_rows(&mut cursor, count))?);
        }

        let received = group.all_to_all(to_send)?.wait()?;
        for (tensor, counts) in received.iter().zip(&self.receive_counts) {
            let shape = [counts.iter().sum(), permuted.shape().columns()];
            tensor.check(NAME, "another rank's part", permuted.device(), &shape, permuted.dtype())?;
        }

        // The rows arrive grouped by rank, but the grouped GEMM needs them grouped by expert.
        let mut cursors = vec![0; group.size()];
        let mut slices = Vec::new();
        for Chunk { source_rank, rows } in self.chunks_by_expert() {
            slices.push((&received[source_rank], next_rows(&mut cursors[source_rank], rows)));
        }
        copy::join(permuted.device(), 0, &slices)
    }

    /// The inverse of [`Self::dispatch`]: sends each row back to the rank and the position that it came from.
    pub fn combine(&self, group: &Group, dispatched: Tensor) -> Result<Tensor> {
        if group.size() == 1 {
            return Ok(dispatched);
        }
        let mut cursor = 0;
        let mut slices_by_rank = vec![Vec::new(); group.size()];
        for Chunk { source_rank, rows } in self.chunks_by_expert() {
            slices_by_rank[source_rank].push((&dispatched, next_rows(&mut cursor, rows)));
        }
        let to_send =
            slices_by_rank.iter().map(|slices| copy::join(dispatched.device(), 0, slices)).collect::<Result<_>>()?;

        let received = group.all_to_all(to_send)?.wait()?;
        ops::concatenate(&received, 0)
    }
}

/// The `count` rows from `cursor` on. It moves the cursor past them.
fn next_rows(cursor: &mut usize, count: usize) -> Range<usize> {
    let start = *cursor;
    *cursor += count;
    start..*cursor
}
