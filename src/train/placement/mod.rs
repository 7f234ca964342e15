//! How a parameter is sharded or replicated over the ranks, and whether they must sum its gradient.

mod replicated_heads;

use std::ops::Range;

use crate::comm::{Divided, Group, Parallel, split};
use crate::error::{Result, ensure};
use crate::kernels::copy;
use crate::tensor::{Shape, Tensor};
pub(crate) use replicated_heads::{HeadRows, ReplicatedHeads};

/// How a parameter lies along one axis of the mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Spread {
    /// Every rank holds all of it, and computes the whole gradient.
    Replicated,
    /// Every rank holds all of it, and computes a part of the gradient. The end of a step sums those.
    Summed,
    /// Each rank holds its [`split`] of this axis of the parameter. If an attention module has fewer key/value heads
    /// than ranks, several ranks hold the rows of each such head, and the end of a step sums their gradients.
    Sharded(usize),
    /// This rank holds all of it, such as an expert's weight, and the others have no rows.
    Owned(usize),
}

impl Spread {
    /// The axis of the parameter that is divided among the ranks, if any.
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
    /// Only for groups of more than one rank.
    spreads: Vec<(Group, Spread)>,
    segments: Vec<Segment>,
    /// If present, it decides which rows each rank holds, instead of the segments.
    replicated_heads: Option<ReplicatedHeads>,
}

/// The ranks that hold the same rows of a sharded parameter.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Copies {
    /// The group that shards the rows.
    pub group: Group,
    pub count: usize,
}

impl Copies {
    /// The ranks of the group that have the same copy as this one, itself included.
    pub fn holders(&self) -> Range<usize> {
        let first = self.group.rank() / self.count * self.count;
        first..first + self.count
    }
}

/// Consecutive elements of this rank's flattened shard.
pub(crate) struct LocalElements {
    pub range: Range<usize>,
    /// Whether other ranks have [`Copies`] of them.
    pub is_copied: bool,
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

    /// Replicates some of the rows, which must be sharded, on several ranks.
    pub(crate) fn with_replicated_heads(self, replicated_heads: Option<ReplicatedHeads>) -> Self {
        Self { replicated_heads, ..self }
    }

    /// The ranks that have copies of some of this rank's rows, if any do.
    pub(crate) fn copies(&self) -> Option<Copies> {
        let count = self.replicated_heads.as_ref()?.copies;
        Some(Copies { group: self.group_dividing(0)?.clone(), count })
    }

    /// Divides this rank's shard, of `shape`, into what is its alone and what has [`Self::copies`].
    pub(crate) fn local_elements(&self, shape: &Shape) -> Vec<LocalElements> {
        let Some((heads, group)) = self.replicated_heads.as_ref().zip(self.group_dividing(0)) else {
            return vec![LocalElements { range: 0..shape.elements(), is_copied: false }];
        };
        let mut elements = Vec::new();
        let mut start = 0;
        for part in heads.local_parts(group.size()) {
            let end = start + part.rows * shape.inner_size(0);
            elements.push(LocalElements { range: start..end, is_copied: part.is_replicated });
            start = end;
        }
        elements
    }

    /// The spread over `group`.
    pub fn spread(&self, group: &Group) -> Spread {
        self.spreads().find(|&(other, _)| other == group).map_or(Spread::Replicated, |(_, spread)| spread)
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
    pub(crate) fn is_equivalent_to(&self, other: &Self) -> bool {
        let has_same_spreads =
            self.groups().chain(other.groups()).all(|group| self.spread(group) == other.spread(group));
        // Segments matter only where they decide which rows a rank holds.
        let has_sharded_rows = self.group_dividing(0).is_some();
        let has_same_rows =
            self.segment_rows().eq(other.segment_rows()) && self.replicated_heads == other.replicated_heads;
        has_same_spreads && (!has_sharded_rows || has_same_rows)
    }

    /// Fails if it does not fit the parameter at `path`.
    pub(super) fn check(&self, path: &str, global_shape: &Shape) -> Result<()> {
        for (group, spread) in self.spreads() {
            if let Spread::Owned(owner) = spread {
                let ranks = group.size();
                ensure!(owner < ranks, Config, path, "it is {spread:?}, but the group has {ranks} ranks");
            }
            if let Some(axis) = spread.divided_axis() {
                global_shape.size_of(path, axis)?;
                let is_only_group = self.group_dividing(axis) == Some(group);
                ensure!(is_only_group, Config, path, "axis {axis} is sharded over two groups");
            }
        }

        if let Some((heads, group)) = self.replicated_heads.as_ref().zip(self.group_dividing(0)) {
            // An adapter's site hands this placement to code that may put it on another shape or group.
            let fits =
                global_shape.first() == Some(&heads.rows()) && group.size().is_multiple_of(heads.blocks * heads.copies);
            ensure!(
                fits,
                Config,
                path,
                "the placement is for {} rows of attention heads, not {global_shape} on {group:?}",
                heads.rows()
            );
        }

        let rows = self.segment_rows().fold(0, usize::saturating_add);
        ensure!(
            self.segments.is_empty() || global_shape.first() == Some(&rows),
            Config,
            path,
            "the segments have {rows} rows, but the shape is {global_shape}"
        );
        Ok(())
    }

    /// The global indices on `axis`, of `length`, that this rank holds. There is one range for each segment, or for
    /// each part of [`ReplicatedHeads`].
    pub(crate) fn local_ranges(&self, axis: usize, length: usize) -> Vec<Range<usize>> {
        let rank = self.group_dividing(axis).map_or(0, Group::rank);
        self.ranges_of_rank(axis, length, rank)
    }

    /// The shape of this rank's shard.
    pub(super) fn local_shape(&self, global_shape: &Shape) -> Result<Shape> {
        let local_length = |(axis, &length)| total_length(&self.local_ranges(axis, length));
        Shape::new(&global_shape.iter().enumerate().map(local_length).collect::<Vec<_>>())
    }

    /// This rank's shard of `global`.
    pub(crate) fn shard(&self, global: &Tensor) -> Result<Tensor> {
        let mut tensor = global.clone();
        for (axis, &length) in global.shape().iter().enumerate() {
            if self.group_dividing(axis).is_some() {
                let pieces: Vec<_> =
                    self.local_ranges(axis, length).into_iter().map(|range| (&tensor, range)).collect();
                tensor = copy::join(tensor.device(), axis, &pieces)?;
            }
        }
        Ok(tensor)
    }

    /// The inverse of [`Self::shard`]. Every rank must call it with its own shard.
    pub(super) fn gather(&self, local: &Tensor, global_shape: &Shape) -> Result<Tensor> {
        let mut tensor = local.clone();
        for (axis, &length) in global_shape.iter().enumerate() {
            let Some(group) = self.group_dividing(axis) else { continue };
            let ranges_by_rank: Vec<_> =
                (0..group.size()).map(|rank| self.ranges_of_rank(axis, length, rank)).collect();
            let lengths = ranges_by_rank.iter().map(|ranges| total_length(ranges)).collect();
            let gathered = group.all_gather_together(vec![Divided { tensor, axis, lengths }])?.wait()?.swap_remove(0);

            // The all-gather orders the pieces by rank and then by segment, but the parameter has them the other way.
            let mut pieces = Vec::new();
            let mut offset = 0;
            for global_range in ranges_by_rank.into_iter().flatten() {
                let gathered_range = offset..offset + global_range.len();
                offset = gathered_range.end;
                pieces.push((global_range, gathered_range));
            }
            pieces.sort_by_key(|(global_range, _)| global_range.start);
            // Of a replicated head, the first rank's copy is kept.
            pieces.dedup_by_key(|(global_range, _)| global_range.clone());
            let ordered: Vec<_> = pieces.into_iter().map(|(_, gathered_range)| (&gathered, gathered_range)).collect();
            tensor = copy::join(gathered.device(), axis, &ordered)?;
        }
        Ok(tensor)
    }

    /// The group whose ranks divide `axis` of the parameter among them.
    fn group_dividing(&self, axis: usize) -> Option<&Group> {
        self.spreads().find(|(_, spread)| spread.divided_axis() == Some(axis)).map(|(group, _)| group)
    }

    fn segment_rows(&self) -> impl Iterator<Item = usize> {
        self.segments.iter().map(|segment| segment.rows)
    }

    /// [`Self::local_ranges`] for any `rank` of the group that divides `axis`.
    fn ranges_of_rank(&self, axis: usize, length: usize, rank: usize) -> Vec<Range<usize>> {
        let group = self.group_dividing(axis);
        if axis == 0
            && let Some((heads, group)) = self.replicated_heads.as_ref().zip(group)
        {
            return heads.ranges_of_rank(group.size(), rank);
        }
        let is_segmented = axis == 0 && !self.segments.is_empty();
        let segment_lengths = if is_segmented { self.segment_rows().collect() } else { vec![length] };

        let mut ranges = Vec::with_capacity(segment_lengths.len());
        let mut segment_start = 0;
        for segment_length in segment_lengths {
            let shard = match group.map(|group| self.spread(group)) {
                Some(Spread::Owned(owner)) if owner == rank => 0..segment_length,
                Some(Spread::Owned(_)) => 0..0,
                _ => split(segment_length, group.map_or(1, Group::size), rank),
            };
            ranges.push(segment_start + shard.start..segment_start + shard.end);
            segment_start += segment_length;
        }
        ranges
    }
}

fn total_length(ranges: &[Range<usize>]) -> usize {
    ranges.iter().map(Range::len).sum()
}
