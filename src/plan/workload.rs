//! The shapes that modules run on, and the costs of the parts that they are made of.
//!
//! Sizes are reckoned in f64, which is exact below 2⁵³ and cannot overflow.

use super::{Cost, calls};
use crate::comm::{ContextExchange, Traffic, split};
use crate::error::{Result, ensure};
use crate::fp8::{CastDescription, Recipe, Role};
use crate::kernels::attention::SlidingWindow;
use crate::kernels::quantize::BlockShape;
use crate::tensor::{DType, RowForm, Usage};

const NAME: &str = "Workload";

/// One micro-batch, with its precision and the ranks that share it. Those ranks replace a builder's `Parallel`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Workload {
    /// The tokens in each sequence.
    pub(crate) sequence: usize,
    /// The sequences in the micro-batch.
    pub(crate) samples: usize,
    pub(crate) dtype: DType,
    pub(crate) recipe: Option<Recipe>,
    /// The size of the tensor-parallel group.
    pub(crate) ranks: usize,
    pub(crate) shards_sequence: bool,
    pub(crate) has_overlap: bool,
    pub(crate) context_ranks: usize,
    pub(crate) context_exchange: ContextExchange,
    /// The data-parallel ranks that share one copy of the optimiser's state.
    pub(crate) shard_ranks: usize,
    pub(crate) shards_gradients: bool,
    pub(crate) has_f32_gradients: bool,
    pub(crate) is_on_gpu: bool,
    pub(crate) is_packed: bool,
    pub(crate) has_transposed_copies: bool,
}

/// The size of one rank's operand. The rows may be an average, and so need not be whole.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub rows: f64,
    pub columns: f64,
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
            has_overlap: false,
            context_ranks: 1,
            context_exchange: ContextExchange::AllToAll,
            shard_ranks: 1,
            shards_gradients: false,
            has_f32_gradients: false,
            is_on_gpu: false,
            is_packed: false,
            has_transposed_copies: false,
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

    /// As under [`Parallel::with_overlap`](crate::comm::Parallel::with_overlap). The ranks then send each other their
    /// shards, and a cost has the first rank's sends. Default: no.
    pub fn overlap(self, has_overlap: bool) -> Self {
        Self { has_overlap, ..self }
    }

    /// Whether the samples lie end to end, so that the ranks share out all their tokens. Default: no.
    pub fn packed(self, is_packed: bool) -> Self {
        Self { is_packed, ..self }
    }

    /// Whether weights and gradients get a transposed FP8 copy too, as on GPUs from Ada on. Default: no.
    pub fn transposed_copies(self, has_transposed_copies: bool) -> Self {
        Self { has_transposed_copies, ..self }
    }

    /// Whether 16-bit parameters have [float32 gradients](crate::train::Scope::with_f32_gradients). Default: no.
    pub fn f32_gradients(self, has_f32_gradients: bool) -> Self {
        Self { has_f32_gradients, ..self }
    }

    /// Whether the ranks are GPUs, whose gathers take their memory as soon as they start. Default: no.
    pub fn on_gpu(self, is_on_gpu: bool) -> Self {
        Self { is_on_gpu, ..self }
    }

    /// It must be packed.
    pub(crate) fn context_parallel(self, context_ranks: usize, context_exchange: ContextExchange) -> Self {
        Self { context_ranks, context_exchange, ..self }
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
        if let Some(recipe) = self.recipe {
            recipe.check()?;
        }
        Ok(())
    }

    /// The tokens of the first context-parallel rank.
    pub(crate) fn tokens(&self) -> f64 {
        self.token_count() as f64
    }

    fn token_count(&self) -> usize {
        (self.sequence * self.samples).div_ceil(self.context_ranks)
    }

    /// The tokens that `rank` holds between modules.
    pub(crate) fn local_tokens(&self, rank: usize) -> f64 {
        if !self.shards_sequence {
            self.tokens()
        } else if self.is_packed {
            split(self.token_count(), self.ranks, rank).len() as f64
        } else {
            split(self.sequence, self.ranks, rank).len() as f64 * self.samples as f64
        }
    }

    /// The first rank's shard of `size`, which is the largest.
    pub(crate) fn largest_shard(&self, size: usize) -> f64 {
        size.div_ceil(self.ranks) as f64
    }

    /// The bytes of `columns` features of all tokens.
    pub(crate) fn full_activation_bytes(&self, columns: f64) -> f64 {
        self.tokens() * columns * self.dtype.size() as f64
    }

    /// The bytes of `columns` features of the first rank's tokens, which is what it holds between modules.
    pub(crate) fn local_activation_bytes(&self, columns: usize) -> f64 {
        self.local_tokens(0) * columns as f64 * self.dtype.size() as f64
    }

    /// How the recipe casts a linear's operand `role`, if there is a recipe.
    pub(crate) fn cast_description(&self, role: Role) -> Option<CastDescription> {
        self.recipe.map(|recipe| recipe.cast_description(role))
    }

    /// How many of a linear's three operands keep an amax history.
    pub(crate) fn histories_per_linear(&self) -> u64 {
        let has_history = |role: &Role| self.cast_description(*role).is_some_and(|cast| cast.history().is_some());
        [Role::Input, Role::Weight, Role::Gradient].into_iter().filter(has_history).count() as u64
    }

    pub(crate) fn dense_bytes(&self, matrix: Matrix) -> f64 {
        matrix.rows * matrix.columns * self.dtype.size() as f64
    }

    /// The bytes of a GEMM's operand: of the copies in `usage` with their block scales, or of its values if it is not
    /// cast.
    pub(crate) fn operand_bytes(&self, role: Role, matrix: Matrix, usage: Usage) -> f64 {
        let Some(CastDescription { format, .. }) = self.cast_description(role) else { return self.dense_bytes(matrix) };
        let Matrix { rows, columns } = matrix;
        let row_bytes = if format.is_fp4() { (columns / 2.0).ceil() } else { columns };
        let scale_bytes = format.scale.dtype().size() as f64;
        let blocks = |size: f64, block_size: usize| (size / block_size as f64).ceil();
        match format.block {
            BlockShape::Tensor => rows * row_bytes,
            BlockShape::Square(side) => rows * row_bytes + blocks(rows, side) * blocks(columns, side) * scale_bytes,
            BlockShape::Vector(length) => {
                let is_padded = format.columnwise_rows != RowForm::Unchanged;
                let columnwise_rows = if is_padded { blocks(rows, length) * length as f64 } else { rows };
                let rowwise_bytes = rows * (row_bytes + blocks(columns, length) * scale_bytes);
                let columnwise_bytes = columnwise_rows * row_bytes + blocks(rows, length) * columns * scale_bytes;
                let rowwise = if usage.rowwise { rowwise_bytes } else { 0.0 };
                let columnwise = if usage.columnwise { columnwise_bytes } else { 0.0 };
                rowwise + columnwise
            }
        }
    }

    /// [`Self::operand_bytes`] of all tokens, gathered from the ranks. Blocks restart at each shard.
    pub(crate) fn gathered_operand_bytes(&self, role: Role, columns: f64, usage: Usage) -> f64 {
        let shard_bytes = |rank| self.operand_bytes(role, Matrix { rows: self.local_tokens(rank), columns }, usage);
        // Where the ranks do not divide the length, the first ones each take one more.
        let sharded_length = if self.is_packed { self.token_count() } else { self.sequence };
        let longer_shards = sharded_length % self.ranks;
        let shorter_shards = self.ranks - longer_shards;
        longer_shards as f64 * shard_bytes(0) + shorter_shards as f64 * shard_bytes(self.ranks - 1)
    }

    /// The memory that the cast of a weight or a gradient adds. Two GEMMs read each, so it has both copies.
    pub(crate) fn cast_bytes(&self, role: Role, matrix: Matrix) -> f64 {
        let Some(cast) = self.cast_description(role) else { return 0.0 };
        let bytes = self.operand_bytes(role, matrix, Usage::BOTH);
        // Only the kernels for 16-bit types can transpose block-scaled FP8 as they cast it.
        let can_transpose = !cast.format.has_blocks() || cast.format.is_fp4() || self.dtype != DType::F32;
        let code_bytes = if cast.format.is_fp4() { 0.5 } else { 1.0 };
        if self.has_transposed_copies && can_transpose {
            bytes + matrix.rows * matrix.columns * code_bytes
        } else {
            bytes
        }
    }

    /// A parameter of `count` elements. `is_summed` says whether the tensor-parallel ranks must sum its gradient.
    pub(crate) fn parameter(&self, count: f64, is_summed: bool) -> Cost {
        Cost {
            parameters: count as u64,
            parameter_bytes: (count * self.dtype.size() as f64) as u64,
            summed_gradient_elements: if is_summed && self.ranks > 1 { count as u64 } else { 0 },
            largest_parameter: count as u64,
            ..Cost::default()
        }
    }

    /// The sum over ranks of `columns` features of all tokens.
    pub(crate) fn reduce_traffic(&self, columns: f64) -> Traffic {
        let call = calls(1, self.full_activation_bytes(columns));
        if self.ranks == 1 {
            Traffic::default()
        } else if self.shards_sequence {
            Traffic { reduce_scatter: call, ..Traffic::default() }
        } else {
            Traffic { all_reduce: call, ..Traffic::default() }
        }
    }

    /// [`Self::reduce_traffic`] of a linear's product. Under overlap, the first rank sends each other rank its shard.
    pub(crate) fn product_reduce_traffic(&self, columns: f64) -> Traffic {
        if !(self.has_overlap && self.shards_sequence) {
            return self.reduce_traffic(columns);
        }
        let sent = Matrix { rows: self.tokens() - self.local_tokens(0), columns };
        Traffic { send: calls(self.ranks as u64 - 1, self.dense_bytes(sent)), ..Traffic::default() }
    }

    /// The all-gather of a sharded sequence.
    pub(crate) fn all_gather_traffic(&self, bytes: f64) -> Traffic {
        Traffic { all_gather: if self.shards_sequence { calls(1, bytes) } else { calls(0, 0.0) }, ..Traffic::default() }
    }

    /// The all-gather of the context-parallel ranks' tokens.
    pub(crate) fn context_gather_traffic(&self, bytes: f64) -> Traffic {
        Traffic {
            all_gather: if self.context_ranks > 1 { calls(1, bytes) } else { calls(0, 0.0) },
            ..Traffic::default()
        }
    }

    /// The all-reduce among the context-parallel ranks of the amax of a linear's operand `role`.
    pub(crate) fn context_amax_traffic(&self, role: Role) -> Traffic {
        let is_gathered = false;
        if self.context_ranks > 1 { self.amax_traffic(role, is_gathered) } else { Traffic::default() }
    }

    /// The all-reduce that a sharded operand needs if each of its casts measures the amax first.
    pub(crate) fn amax_traffic(&self, role: Role, is_gathered: bool) -> Traffic {
        match self.cast_description(role) {
            Some(cast) if cast.measures_first() && cast.shares_amax(is_gathered) => {
                let bytes = cast.format.amax_count() * size_of::<f32>();
                Traffic { all_reduce: calls(1, bytes as f64), ..Traffic::default() }
            }
            _ => Traffic::default(),
        }
    }

    /// What the context-parallel ranks exchange around attention, and the memory of that.
    fn context_exchange(&self, query_features: f64, kv_features: f64) -> Cost {
        let steps = self.context_ranks as u64 - 1;
        let kv_bytes = self.full_activation_bytes(2.0 * kv_features);
        if steps == 0 {
            return Cost::default();
        }
        if self.context_exchange == ContextExchange::AllToAll {
            let all_to_all = calls(4, self.full_activation_bytes(2.0 * query_features) + kv_bytes);
            let traffic = Traffic { all_to_all, ..Traffic::default() };
            return Cost { forward_context_traffic: traffic, backward_context_traffic: traffic, ..Cost::default() };
        }
        let f32_bytes = |features: f64| 4.0 * self.tokens() * features;
        let sends = |bytes: f64| Traffic { send: calls(4 * steps, steps as f64 * bytes), ..Traffic::default() };
        Cost {
            forward_context_traffic: sends(kv_bytes),
            backward_context_traffic: sends(kv_bytes) + sends(f32_bytes(2.0 * kv_features)),
            // Two ranks' keys and values with their gradients, and the sums of the queries' gradient.
            ..Cost::from_activation_bytes(0.0, 2.0 * kv_bytes + f32_bytes(4.0 * kv_features + query_features))
        }
    }

    /// A norm between modules, with this many vectors of parameters.
    pub(crate) fn norm(&self, size: usize, vectors: usize) -> Cost {
        // It saves its input, and a mean and an inverse deviation in f32 for each token.
        let activations = Cost::from_activation_bytes(
            self.local_activation_bytes(size) + 8.0 * self.local_tokens(0),
            2.0 * self.local_activation_bytes(size),
        );
        self.parameter(size as f64 * vectors as f64, self.shards_sequence).then(activations)
    }

    /// The activation between a column-parallel and a row-parallel linear.
    pub(crate) fn activation(&self, inner: usize, is_gated: bool) -> Cost {
        let out_features = self.largest_shard(inner);
        let in_features = if is_gated { 2.0 * out_features } else { out_features };
        let grad_input = Matrix { rows: self.tokens(), columns: in_features };
        // The input's gradient exists in high precision unless its cast is fused into the backward kernel.
        // Delayed scaling cannot fuse it in the first step, which has no history.
        let is_cast_fused = self
            .cast_description(Role::Gradient)
            .is_some_and(|cast| cast.can_be_fused() && !cast.measures_first() && cast.history().is_none());
        let dense_grad_input = if is_cast_fused { 0.0 } else { self.dense_bytes(grad_input) };
        let temporary_bytes =
            self.full_activation_bytes(out_features) + dense_grad_input + self.cast_bytes(Role::Gradient, grad_input);
        Cost::from_activation_bytes(self.full_activation_bytes(in_features), temporary_bytes)
    }

    /// Attention itself. `heads` and `kv_heads` count those of all ranks.
    pub(crate) fn attention(&self, heads: usize, kv_heads: usize, head_dim: usize, window: SlidingWindow) -> Cost {
        let length = self.sequence as f64;
        let query_features = self.largest_shard(heads) * head_dim as f64;
        let kv_features = self.largest_shard(kv_heads) * head_dim as f64;
        let scores_on_side = |side: Option<usize>| {
            let side = side.map_or(length, |side| side as f64).min(length);
            side * length - side * (side + 1.0) / 2.0
        };
        let scores = self.samples as f64 * (length + (scores_on_side(window.left) + scores_on_side(window.right)))
            / self.context_ranks as f64;
        let exchange = self.context_exchange(query_features, kv_features);
        let qkv_and_output_bytes = self.full_activation_bytes(2.0 * (query_features + kv_features));
        Cost {
            forward_flops: 4.0 * scores * query_features,
            backward_flops: 8.0 * scores * query_features,
            forward_context_traffic: exchange.forward_context_traffic,
            backward_context_traffic: exchange.backward_context_traffic,
            ..Cost::from_activation_bytes(
                qkv_and_output_bytes + 8.0 * self.tokens() * self.largest_shard(heads),
                qkv_and_output_bytes + exchange.temporary_bytes as f64,
            )
        }
    }
}
