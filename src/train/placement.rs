//! Which part of a parameter each rank holds.

use std::ops::Range;

use crate::comm::{Divided, Group, Parallel, split};
use crate::error::{Result, ensure};
use crate::kernels::copy;
use crate::tensor::{Shape, Tensor};

/// How a parameter lies along one axis of the mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Spread {
    /// Every rank holds all of it, and computes the whole gradient.
    Replicated,
    /// Every rank holds all of it, and computes a part of the gradient. The end of a step sums those.
    Summed,
    /// Each rank holds its [`split`] of this axis of the parameter.
    Sharded(usize),
    /// This rank holds all of it, such as an expert's weight, and the others have no rows.
    Owned(usize),
}

impl Spread {
    /// The axis of the parameter that the ranks share out.
    pub(crate) fn divided_axis(self) -> Option<usize> {
        match self {
            Self::Sharded(axis) => Some(axis),
            Self::Owned(_) => Some(0),
            Self::Replicated | Self::Summed => None,
        }
    }
}

/// Consecutive rows of a fused parameter, such as its keys. Each segment is sharded on its own.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// What the rows are.
    pub name: String,
    /// How many there are over all ranks.
    pub rows: usize,
}

/// A parameter's spread along each axis of the mesh, and its segments. By default it is replicated along all.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Placement {
    spreads: Vec<(Group, Spread)>,
    segments: Vec<Segment>,
}

impl Placement {
    /// For a parameter that every rank applies to the activations between modules, such as a norm's.
    pub fn beside(parallel: &Parallel) -> Self {
        Self::within(parallel, if parallel.shards_sequence() { Spread::Summed } else { Spread::Replicated })
    }

    /// `spread` over the tensor-parallel ranks, and summed over the context-parallel ones.
    pub fn within(parallel: &Parallel, spread: Spread) -> Self {
        Self::default().along(parallel.group(), spread).along(parallel.context(), Spread::Summed)
    }

    /// Sets the spread over `group`. Over a group of one, every spread is the same.
    pub fn along(mut self, group: &Group, spread: Spread) -> Self {
        self.spreads.retain(|(other, _)| other != group);
        if group.size() > 1 {
            self.spreads.push((group.clone(), spread));
        }
        self
    }

    /// Adds a segment after the earlier ones. Together they must cover axis 0.
    pub fn segment(mut self, name: &str, rows: usize) -> Self {
        self.segments.push(Segment { name: name.to_owned(), rows });
        self
    }

    /// The spread over `group`.
    pub fn spread(&self, group: &Group) -> Spread {
        self.spreads.iter().find(|(other, _)| other == group).map_or(Spread::Replicated, |entry| entry.1)
    }

    /// The segments of a fused parameter; none otherwise.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The groups of several ranks that were named, each with its spread.
    pub fn spreads(&self) -> impl Iterator<Item = (&Group, Spread)> {
        self.spreads.iter().map(|(group, spread)| (group, *spread))
    }

    /// The groups of [`Self::spreads`].
    pub(crate) fn groups(&self) -> impl Iterator<Item = &Group> {
        self.spreads().map(|(group, _)| group)
    }

    /// Whether both give each rank the same elements and treat their gradients alike.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let sharded_rows = self.sharding(0).is_some();
        self.spreads().chain(other.spreads()).all(|(group, _)| self.spread(group) == other.spread(group))
            && (!sharded_rows
                || self.segments.iter().map(|each| each.rows).eq(other.segments.iter().map(|each| each.rows)))
    }

    pub(super) fn check(&self, path: &str, global: &Shape) -> Result<()> {
        for (group, spread) in self.spreads() {
            let has_owner = !matches!(spread, Spread::Owned(rank) if rank >= group.size());
            ensure!(has_owner, Config, path, "it is {spread:?}, but the group has {} ranks", group.size());
            if let Some(axis) = spread.divided_axis() {
                global.size_of(path, axis)?;
                ensure!(self.sharding(axis) == Some(group), Config, path, "axis {axis} is sharded over two groups");
            }
        }
        let rows = self.segments.iter().fold(0usize, |rows, segment| rows.saturating_add(segment.rows));
        ensure!(
            self.segments.is_empty() || global.first() == Some(&rows),
            Config,
            path,
            "the segments have {rows} rows, but the shape is {global}"
        );
        Ok(())
    }

    fn sharding(&self, axis: usize) -> Option<&Group> {
        self.spreads().find(|(_, spread)| spread.divided_axis() == Some(axis)).map(|entry| entry.0)
    }

    /// The global indices on `axis`, of `length`, that `rank` of `ranks` holds of each segment.
    fn ranges_of(&self, axis: usize, length: usize, ranks: usize, rank: usize) -> Vec<Range<usize>> {
        let lengths = if axis == 0 && !self.segments.is_empty() {
            self.segments.iter().map(|each| each.rows).collect()
        } else {
            vec![length]
        };
        let mut end = 0;
        let part = |length| {
            let shard = match self.sharding(axis).map(|group| self.spread(group)) {
                Some(Spread::Owned(owner)) => 0..if rank == owner { length } else { 0 },
                _ => split(length, ranks, rank),
            };
            let start = end;
            end += length;
            start + shard.start..start + shard.end
        };
        lengths.into_iter().map(part).collect()
    }

    /// The global indices on `axis`, of `length`, that this rank holds.
    pub(crate) fn ranges(&self, axis: usize, length: usize) -> Vec<Range<usize>> {
        let (ranks, rank) = self.sharding(axis).map_or((1, 0), |group| (group.size(), group.rank()));
        self.ranges_of(axis, length, ranks, rank)
    }

    pub(super) fn local_shape(&self, global: &Shape) -> Result<Shape> {
        let local = |(axis, &length)| self.ranges(axis, length).iter().map(Range::len).sum();
        Shape::new(&global.iter().enumerate().map(local).collect::<Vec<_>>())
    }

    pub(crate) fn shard(&self, global: &Tensor) -> Result<Tensor> {
        (0..global.shape().len()).filter(|&axis| self.sharding(axis).is_some()).try_fold(
            global.clone(),
            |tensor, axis| {
                let pieces: Vec<_> =
                    self.ranges(axis, tensor.shape()[axis]).into_iter().map(|range| (&tensor, range)).collect();
                copy::join(tensor.device(), axis, &pieces)
            },
        )
    }

    pub(super) fn gather(&self, local: &Tensor, global: &Shape) -> Result<Tensor> {
        let mut tensor = local.clone();
        for (axis, &length) in global.iter().enumerate() {
            let Some(group) = self.sharding(axis) else { continue };
            let by_rank: Vec<_> =
                (0..group.size()).map(|rank| self.ranges_of(axis, length, group.size(), rank)).collect();
            let lengths = by_rank.iter().map(|ranges| ranges.iter().map(Range::len).sum()).collect();
            let joined = group.all_gather_together(vec![Divided { tensor, axis, lengths }])?.wait()?.swap_remove(0);
            let mut pieces = Vec::new();
            let mut end = 0;
            for range in by_rank.into_iter().flatten() {
                pieces.push((range.start, end..end + range.len()));
                end += range.len();
            }
            pieces.sort_by_key(|piece| piece.0);
            tensor = copy::join(
                joined.device(),
                axis,
                &pieces.into_iter().map(|piece| (&joined, piece.1)).collect::<Vec<_>>(),
            )?;
        }
        Ok(tensor)
    }
}
