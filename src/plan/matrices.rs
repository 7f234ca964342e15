//! What a module's matrices cost once data-parallel ranks shard them. Vectors always stay whole.

use super::{Cost, Matrix, Workload};
use crate::fp8::{Role, has_whole_tiles};
use crate::kernels::adamw::MomentType;
use crate::tensor::Usage;

/// How the passes read a matrix.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WeightUse {
    /// Only the forward pass does.
    Table,
    /// Both do, as FP8 codes where the recipe allows.
    Linear,
    /// Both do, in high precision. It is this many experts' weights, end to end.
    Experts(f64),
}

/// One gather of a weight.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Gathers {
    pub calls: f64,
    pub bytes: f64,
}

/// The gathers of one matrix at an end of a module.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct EndMatrix {
    /// The gather that is spared if its forward and its backward use follow each other. The two must be the same.
    pub shared_gather: Gathers,
}

/// Sums over matrices. A shard is that of the first rank, which is the largest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct MatrixCosts {
    /// Fused ones count as one, since they share their collectives.
    pub count: f64,
    pub elements: f64,
    pub rows: f64,
    pub shard_elements: f64,
    pub largest_elements: f64,
    /// What both moments of the shards take in FP8.
    pub fp8_moment_bytes: f64,
    /// The parameters, which 1-bit Adam compresses one by one, and the bytes of their signs and magnitudes.
    pub parameter_count: f64,
    pub one_bit_bytes: f64,
    pub forward_gathers: Gathers,
    pub backward_gathers: Gathers,
    /// The gathers of a recomputed forward pass, which serve its backward pass too.
    pub replay_gathers: Gathers,
    pub largest_gather_bytes: f64,
    /// Those whose amax the shards must measure together before they are cast.
    pub measured_count: f64,
    pub first: Option<EndMatrix>,
    pub last: Option<EndMatrix>,
}

impl Gathers {
    pub fn plus(self, other: Self, times: f64) -> Self {
        Self { calls: self.calls + times * other.calls, bytes: self.bytes + times * other.bytes }
    }
}

impl MatrixCosts {
    pub fn then(self, next: Self) -> Self {
        Self {
            forward_gathers: self.forward_gathers.plus(next.forward_gathers, 1.0),
            backward_gathers: self.backward_gathers.plus(next.backward_gathers, 1.0),
            replay_gathers: self.replay_gathers.plus(next.replay_gathers, 1.0),
            largest_elements: self.largest_elements.max(next.largest_elements),
            largest_gather_bytes: self.largest_gather_bytes.max(next.largest_gather_bytes),
            measured_count: self.measured_count + next.measured_count,
            first: self.first.or(next.first),
            last: next.last.or(self.last),
            count: self.count + next.count,
            elements: self.elements + next.elements,
            rows: self.rows + next.rows,
            shard_elements: self.shard_elements + next.shard_elements,
            fp8_moment_bytes: self.fp8_moment_bytes + next.fp8_moment_bytes,
            parameter_count: self.parameter_count + next.parameter_count,
            one_bit_bytes: self.one_bit_bytes + next.one_bit_bytes,
        }
    }

    /// Only their gathers, for a weight whose state is counted with the module that it is tied to.
    pub fn without_state(self) -> Self {
        let Self { forward_gathers, backward_gathers, largest_elements, largest_gather_bytes, first, last, .. } = self;
        Self {
            forward_gathers,
            backward_gathers,
            largest_elements,
            largest_gather_bytes,
            first,
            last,
            ..Self::default()
        }
    }

    /// With other gathers in the backward pass, which follow none of the forward pass's.
    pub fn with_backward_gathers(self, backward_gathers: Gathers) -> Self {
        let unshared = self.first.map(|_| EndMatrix::default());
        Self { backward_gathers, first: unshared, last: unshared, ..self }
    }
}

impl Workload {
    /// A matrix of parameters. `is_summed` says whether the tensor-parallel ranks must sum its gradient.
    pub(crate) fn matrix(&self, matrix: Matrix, weight_use: WeightUse, is_summed: bool) -> Cost {
        let Matrix { rows, columns } = matrix;
        let elements = rows * columns;
        let shard_rows = (rows / self.shard_ranks as f64).ceil();
        let gather = |usage| {
            let is_cast = weight_use == WeightUse::Linear && self.gathers_codes(rows, usage);
            let bytes =
                if is_cast { self.operand_bytes(Role::Weight, matrix, usage) } else { self.dense_bytes(matrix) };
            Gathers { calls: 1.0, bytes }
        };
        let forward_gathers = gather(Usage::ROWWISE);
        let backward_gathers =
            if weight_use == WeightUse::Table { Gathers::default() } else { gather(Usage::COLUMNWISE) };
        let cast = self.cast_description(Role::Weight).filter(|_| weight_use == WeightUse::Linear);
        let is_same_gather = weight_use != WeightUse::Table && cast.is_none_or(|cast| cast.format.has_one_copy());
        let end = Some(EndMatrix { shared_gather: if is_same_gather { forward_gathers } else { Gathers::default() } });

        let matrices = MatrixCosts {
            count: 1.0,
            elements,
            rows,
            shard_elements: shard_rows * columns,
            largest_elements: elements,
            fp8_moment_bytes: MomentType::Fp8.bytes(shard_rows, columns),
            parameter_count: if let WeightUse::Experts(count) = weight_use { count } else { 1.0 },
            one_bit_bytes: rows * ((columns / 8.0).ceil() + 4.0),
            forward_gathers,
            backward_gathers,
            replay_gathers: gather(Usage::BOTH),
            largest_gather_bytes: forward_gathers.bytes.max(backward_gathers.bytes),
            measured_count: f64::from(
                cast.is_some_and(|cast| cast.measures_first()) && self.gathers_codes(rows, Usage::BOTH),
            ),
            first: end,
            last: end,
        };
        let summed = self.parameter(if self.shards_gradients { matrices.shard_elements } else { elements }, is_summed);
        Cost { matrices, summed_gradient_elements: summed.summed_gradient_elements, ..self.parameter(elements, false) }
    }

    /// Whether the shards of a weight of `rows` are cast before their gather.
    pub(crate) fn gathers_codes(&self, rows: f64, usage: Usage) -> bool {
        let cast = self.cast_description(Role::Weight);
        self.shard_ranks > 1
            && cast.is_some_and(|cast| has_whole_tiles(&cast.format.layouts(usage), rows as usize, self.shard_ranks))
    }
}
