//! The shapes that modules run on, and the costs of the parts that they are made of.
//!
//! Sizes are reckoned in f64, which is exact below 2⁵³ and cannot overflow.

use super::{Cost, calls};
use crate::comm::{Traffic, split};
use crate::error::{Result, ensure};
use crate::fp8::{CurrentScaling, Recipe, Role};
use crate::tensor::DType;

const NAME: &str = "Workload";

/// One micro-batch, with its precision and the ranks that share it. They replace those of a builder's `Parallel`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Workload {
    pub(crate) sequence: usize,
    pub(crate) samples: usize,
    pub(crate) dtype: DType,
    pub(crate) recipe: Option<Recipe>,
    pub(crate) ranks: usize,
    pub(crate) shards_sequence: bool,
    pub(crate) is_packed: bool,
    transposes: bool,
}

/// What a linear shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharding {
    Replicated,
    /// The output features.
    Column,
    /// The input features.
    Row,
}

#[derive(Clone, Debug)]
pub struct LinearShape {
    pub inputs: usize,
    /// The runs of output features that are sharded separately.
    pub outputs: Vec<usize>,
    pub sharding: Sharding,
    pub bias: bool,
    /// Whether the input is gathered before its cast.
    pub returns_input: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Copies {
    Rowwise,
    Columnwise,
    Both,
}

impl Workload {
    /// `samples` sequences of `sequence` tokens, in float32 on one rank.
    pub fn new(sequence: usize, samples: usize) -> Self {
        Self {
            sequence,
            samples,
            dtype: DType::F32,
            recipe: None,
            ranks: 1,
            shards_sequence: false,
            is_packed: false,
            transposes: false,
        }
    }

    /// The type of parameters and activations.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The FP8 recipe, or none.
    pub fn recipe(self, recipe: impl Into<Option<Recipe>>) -> Self {
        Self { recipe: recipe.into(), ..self }
    }

    /// As under [`Parallel::tensor`](crate::comm::Parallel::tensor).
    pub fn tensor_parallel(self, ranks: usize) -> Self {
        Self { ranks, shards_sequence: false, ..self }
    }

    /// As under [`Parallel::sequence`](crate::comm::Parallel::sequence).
    pub fn sequence_parallel(self, ranks: usize) -> Self {
        Self { ranks, shards_sequence: ranks > 1, ..self }
    }

    /// Whether the samples lie end to end, so that the ranks share out all their tokens. Default: no.
    pub fn packed(self, is_packed: bool) -> Self {
        Self { is_packed, ..self }
    }

    /// Whether weights and gradients with one scale get a transposed FP8 copy too, as on GPUs from Ada on. Default: no.
    pub fn transposed_copies(self, transposes: bool) -> Self {
        Self { transposes, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { sequence, samples, dtype, ranks, .. } = *self;
        ensure!(dtype.is_float(), DType, NAME, "the dtype is {dtype}; use float32, bfloat16 or float16");
        ensure!((1..=1 << 20).contains(&ranks), Config, NAME, "there are {ranks} ranks; use 1 to {}", 1 << 20);
        ensure!(
            sequence.checked_mul(samples).is_some(),
            Shape,
            NAME,
            "{samples} sequences times {sequence} tokens overflows"
        );
        self.recipe.map(Recipe::check).transpose().map(drop)
    }

    pub(crate) fn tokens(&self) -> f64 {
        self.sequence as f64 * self.samples as f64
    }

    pub(crate) fn tokens_of(&self, rank: usize) -> f64 {
        match (self.shards_sequence, self.is_packed) {
            (false, _) => self.tokens(),
            (true, true) => split(self.sequence * self.samples, self.ranks, rank).len() as f64,
            (true, false) => split(self.sequence, self.ranks, rank).len() as f64 * self.samples as f64,
        }
    }

    /// The first rank's share of `size`, which no other's exceeds.
    pub(crate) fn share(&self, size: usize) -> f64 {
        size.div_ceil(self.ranks) as f64
    }

    /// The bytes of `columns` features of all tokens.
    pub(crate) fn whole(&self, columns: f64) -> f64 {
        self.tokens() * columns * self.dtype.size() as f64
    }

    /// The bytes of an activation between modules.
    pub(crate) fn between(&self, columns: usize) -> f64 {
        self.tokens_of(0) * columns as f64 * self.dtype.size() as f64
    }

    /// The bytes of a GEMM's operand, with the scales of its tiles.
    fn operand(&self, [rows, columns]: [f64; 2], copies: Copies) -> f64 {
        let (tile, scale_bytes) = match self.recipe {
            None => return rows * columns * self.dtype.size() as f64,
            Some(Recipe::Delayed(_) | Recipe::Current(_)) => return rows * columns,
            Some(Recipe::Block { .. }) => (128.0, 4.0),
            Some(Recipe::Mxfp8 { .. }) => (32.0, 1.0),
        };
        let copy = |along: f64, across: f64| across * (along + (along / tile).ceil() * scale_bytes);
        match copies {
            Copies::Rowwise => copy(columns, rows),
            Copies::Columnwise => copy(rows, columns),
            Copies::Both => copy(columns, rows) + copy(rows, columns),
        }
    }

    /// Likewise once every rank's tokens are joined. Tiles restart at each.
    fn gathered(&self, columns: f64, copies: Copies) -> f64 {
        let longer = (if self.is_packed { self.sequence * self.samples } else { self.sequence }) % self.ranks;
        let [first, last] = [0, self.ranks - 1].map(|rank| self.operand([self.tokens_of(rank), columns], copies));
        longer as f64 * first + (self.ranks - longer) as f64 * last
    }

    /// The cast that a weight or a gradient gets for both its products.
    fn cast(&self, shape: [f64; 2], role: Role) -> f64 {
        match self.recipe {
            None => 0.0,
            Some(Recipe::Block { .. }) if role == Role::Weight => {
                shape[0] * shape[1] + 4.0 * shape.iter().map(|size| (size / 128.0).ceil()).product::<f64>()
            }
            Some(Recipe::Delayed(_) | Recipe::Current(_)) if self.transposes => 2.0 * shape[0] * shape[1],
            Some(_) => self.operand(shape, Copies::Both),
        }
    }

    /// `count` values, whose gradients the ranks may have to sum.
    pub(crate) fn parameter(&self, count: f64, is_summed: bool) -> Cost {
        Cost {
            parameters: count as u64,
            parameter_bytes: (count * self.dtype.size() as f64) as u64,
            summed: if is_summed && self.ranks > 1 { count as u64 } else { 0 },
            largest_parameter: count as u64,
            ..Cost::default()
        }
    }

    /// The sum over ranks of `columns` features of all tokens.
    pub(crate) fn reduction(&self, columns: f64) -> Traffic {
        let call = calls(1, self.whole(columns));
        match (self.ranks, self.shards_sequence) {
            (1, _) => Traffic::default(),
            (_, true) => Traffic { reduce_scatter: call, ..Traffic::default() },
            (_, false) => Traffic { all_reduce: call, ..Traffic::default() },
        }
    }

    /// The all-gather of a sharded sequence.
    pub(crate) fn gather(&self, bytes: f64) -> Traffic {
        Traffic { all_gather: if self.shards_sequence { calls(1, bytes) } else { calls(0, 0.0) }, ..Traffic::default() }
    }

    /// The all-reduce that current scaling makes for an operand.
    fn amax(&self, is_sharded: bool, is_gathered: bool) -> Traffic {
        let reduces = matches!(self.recipe, Some(Recipe::Current(CurrentScaling { local_amax, .. })) if is_gathered || !local_amax);
        let count = u64::from(reduces && is_sharded && self.ranks > 1);
        Traffic { all_reduce: calls(count, 4.0 * count as f64), ..Traffic::default() }
    }

    pub(crate) fn linear(&self, shape: &LinearShape) -> Cost {
        let sharding = if self.ranks > 1 { shape.sharding } else { Sharding::Replicated };
        let by_sequence = self.shards_sequence;
        let size = |size: usize, sharded_by| if sharding == sharded_by { self.share(size) } else { size as f64 };
        let inputs = size(shape.inputs, Sharding::Row);
        let outputs = shape.outputs.iter().map(|&run| size(run, Sharding::Column)).sum::<f64>();
        let tokens = |is_whole: bool| if is_whole { self.tokens() } else { self.tokens_of(0) };
        let input = [tokens(sharding == Sharding::Row), inputs];
        let output = [tokens(sharding == Sharding::Column), outputs];
        let dense = |[rows, columns]: [f64; 2]| rows * columns * self.dtype.size() as f64;

        let for_input = self.gather(self.whole(inputs));
        let for_gradient = self.gather(self.gathered(outputs, Copies::Both));
        let (forward_traffic, backward_traffic, received) = match sharding {
            Sharding::Replicated if shape.returns_input => {
                (for_input + self.amax(by_sequence, false), self.amax(by_sequence, false) + self.reduction(inputs), 0.0)
            }
            Sharding::Replicated => (self.amax(by_sequence, false), self.amax(by_sequence, false), 0.0),
            Sharding::Column => {
                let [cast, kept] =
                    [Copies::Rowwise, Copies::Columnwise].map(|copies| self.gather(self.gathered(inputs, copies)));
                let forward = if shape.returns_input { for_input } else { self.amax(by_sequence, true) + cast };
                (
                    forward,
                    self.amax(true, false) + kept + self.reduction(inputs),
                    kept.all_gather.bytes as f64 + self.whole(inputs),
                )
            }
            Sharding::Row => (
                self.amax(true, false) + self.reduction(outputs),
                self.amax(by_sequence, true) + for_gradient,
                for_gradient.all_gather.bytes as f64,
            ),
        };
        let forward_flops = 2.0 * tokens(sharding != Sharding::Replicated) * inputs * outputs;
        let passing = dense(output) + self.cast(output, Role::Gradient) + received + dense(input);
        let scales = if matches!(self.recipe, Some(Recipe::Delayed(_))) { 3 } else { 0 };
        let products = Cost {
            forward_flops,
            backward_flops: 2.0 * forward_flops,
            cast_bytes: self.cast([outputs, inputs], Role::Weight) as u64,
            forward_traffic,
            backward_traffic,
            scales,
            shared_scales: if self.ranks > 1 { scales } else { 0 },
            measured_weights: self.amax(sharding != Sharding::Replicated, false).all_reduce.calls,
            ..Cost::of_activations(self.operand(input, Copies::Columnwise), passing)
        };
        let weight = self.parameter(inputs * outputs, by_sequence && sharding == Sharding::Replicated);
        let bias = self.parameter(if shape.bias { outputs } else { 0.0 }, by_sequence && sharding != Sharding::Column);
        weight.then(bias).then(products)
    }

    /// Linears that the ranks share out, and that each get the same number of rows.
    pub(crate) fn grouped_linear(&self, groups: usize, sizes: [usize; 2], bias: bool, rows_per_token: usize) -> Cost {
        let [inputs, outputs] = sizes.map(|size| size as f64);
        let own = self.share(groups);
        let rows = self.tokens() * rows_per_token as f64 * own / groups as f64;
        let rows = if self.shards_sequence || self.ranks == 1 { rows } else { self.tokens() * rows_per_token as f64 };
        let passing = rows * (inputs + outputs) * self.dtype.size() as f64 + self.cast([rows, outputs], Role::Gradient);
        let scales = if matches!(self.recipe, Some(Recipe::Delayed(_))) { 3 * groups as u64 } else { 0 };
        self.parameter(own * outputs * (inputs + f64::from(bias)), false).then(Cost {
            forward_flops: 2.0 * rows * inputs * outputs,
            backward_flops: 4.0 * rows * inputs * outputs,
            cast_bytes: (own * self.transposed_copies(false).cast([outputs, inputs], Role::Weight)) as u64,
            scales,
            shared_scales: if self.ranks > 1 { scales } else { 0 },
            ..Cost::of_activations(self.operand([rows, inputs], Copies::Columnwise), passing)
        })
    }

    /// A norm between modules, with this many vectors of parameters.
    pub(crate) fn norm(&self, size: usize, vectors: usize) -> Cost {
        let activations = Cost::of_activations(self.between(size) + 8.0 * self.tokens_of(0), 2.0 * self.between(size));
        self.parameter(size as f64 * vectors as f64, self.shards_sequence).then(activations)
    }

    /// The activation between a column-parallel and a row-parallel linear.
    pub(crate) fn activation(&self, inner: usize, is_gated: bool) -> Cost {
        let after = self.share(inner);
        let before = self.share(inner) * if is_gated { 2.0 } else { 1.0 };
        // Current scaling sees a whole gradient before it casts.
        let dense = if matches!(self.recipe, None | Some(Recipe::Current(_))) { self.whole(before) } else { 0.0 };
        let gradients = self.whole(after) + dense + self.cast([self.tokens(), before], Role::Gradient);
        Cost::of_activations(self.whole(before), gradients)
    }

    /// For query and key/value heads over all ranks. A query sees up to `reach` keys behind and ahead of its own.
    pub(crate) fn attention(&self, [heads, groups]: [usize; 2], channels: usize, reach: [Option<usize>; 2]) -> Cost {
        let length = self.sequence as f64;
        let [queries, keys] = [heads, groups].map(|count| self.share(count) * channels as f64);
        let on_one_side = |reach: Option<usize>| {
            let reach = reach.map_or(length, |reach| reach as f64).min(length);
            reach * length - reach * (reach + 1.0) / 2.0
        };
        let scores = self.samples as f64 * (length + reach.map(on_one_side).iter().sum::<f64>());
        let tensors = self.whole(2.0 * (queries + keys));
        Cost {
            forward_flops: 4.0 * scores * queries,
            backward_flops: 8.0 * scores * queries,
            ..Cost::of_activations(tensors + 8.0 * self.tokens() * self.share(heads), tensors)
        }
    }
}
