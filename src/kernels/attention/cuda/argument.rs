//! The argument of every attention kernel. `cuda/attention.cuh` describes its fields.

use super::Side;
use crate::device::Cuda;
use crate::kernels::attention::{Chunk, Problem};
use crate::kernels::cuda::args::{self, Array, Real};
use crate::kernels::cuda::{kernel_argument, padded_array};
use crate::kernels::heads::Heads;
use crate::kernels::tokens::Layout;
use crate::tensor::Tensor;

/// A side of the window that is longer than any sequence, and that cannot overflow the kernels' 32-bit positions.
const UNLIMITED_WINDOW: usize = 1 << 29;

kernel_argument! {
    pub struct SequenceLayout {
        length: usize,
        pub heads: usize,
        position_stride: usize,
        sample_stride: usize,
        cu_seqlens: Array,
        positions_before: usize,
        positions_after: usize,
    }

    #[derive(Default)]
    pub struct ScoreBroadcast {
        values: Array,
        strides: [usize; 4],
    }

    pub struct Attention {
        pub query_layout: SequenceLayout,
        pub kv_layout: SequenceLayout,
        pub samples: usize,
        pub query_tokens: usize,
        pub head_dim_qk: usize,
        pub head_dim_v: usize,
        pub is_bottom_right: i64,
        pub window_left: usize,
        pub window_right: usize,
        pub softmax_scale: Real,
        pub bias_scale: f32,
        pub soft_cap: f32,

        pub query: args::Heads,
        pub key: args::Heads,
        pub value: args::Heads,
        pub output: args::Heads,
        pub softmax_stats: Array,

        pub alibi_slopes: Array,
        pub sinks: Array,
        pub masks: [ScoreBroadcast; 2],
        pub bias: ScoreBroadcast,

        pub dropout_rng: args::PhiloxState,
        pub dropout: args::DropoutRate,
        pub first_global_sample: usize,
        pub first_global_head: usize,
        pub global_heads: usize,

        pub fault: args::Fault,

        pub grad_output: args::Heads,
        pub delta: Array,
        pub grad_sinks_per_query: Array,
        pub grad_query: args::Heads,
        pub grad_key: args::Heads,
        pub grad_value: args::Heads,
        pub grad_bias: ScoreBroadcast,

        pub has_fp8_probabilities: i64,
    }
}

impl Attention {
    /// Leaves the fields of the backward pass absent.
    pub fn for_forward(cuda: Cuda<'_>, problem: &Problem, output: Array, softmax_stats: &Tensor) -> Self {
        let limited = |side: Option<usize>| side.unwrap_or(usize::MAX).min(UNLIMITED_WINDOW);
        let bias = problem.bias.as_ref();
        let dropout = problem.dropout.as_ref();
        Self {
            query_layout: problem.sequence_layout(Side::Queries),
            kv_layout: problem.sequence_layout(Side::Keys),
            samples: problem.samples(),
            query_tokens: problem.query_tokens(),
            head_dim_qk: problem.head_dim_qk(),
            head_dim_v: problem.head_dim_v(),
            has_fp8_probabilities: problem.has_fp8_probabilities.into(),
            is_bottom_right: problem.is_bottom_right.into(),
            window_left: limited(problem.window.left),
            window_right: limited(problem.window.right),
            softmax_scale: problem.softmax_scale.into(),
            bias_scale: bias.map_or(0.0, |bias| bias.scale),
            soft_cap: problem.soft_cap.unwrap_or(0.0),

            query: laid_out_like(&problem.query, Array::from(&problem.query.tensor)),
            key: laid_out_like(&problem.key, Array::from(&problem.key.tensor)),
            value: laid_out_like(&problem.value, Array::from(&problem.value.tensor)),
            output: problem.laid_out_like_output(output),
            softmax_stats: softmax_stats.into(),

            alibi_slopes: problem.alibi_slopes.as_ref().into(),
            sinks: problem.sinks.as_ref().into(),
            masks: [
                problem.score_broadcast(problem.mask.as_ref()),
                problem.score_broadcast(problem.query_padding.as_ref()),
            ],
            bias: problem.score_broadcast(bias.map(|bias| &bias.values)),

            dropout_rng: dropout.map(|dropout| args::PhiloxState::from(&dropout.philox)).unwrap_or_default(),
            dropout: args::DropoutRate::from_probability(dropout.map_or(0.0, |dropout| dropout.probability)),
            first_global_sample: dropout.map_or(0, |dropout| dropout.first_global_sample),
            first_global_head: dropout.map_or(0, |dropout| dropout.first_global_head),
            global_heads: dropout.map_or(0, |dropout| dropout.global_heads),

            fault: cuda.into(),

            grad_output: args::Heads::default(),
            delta: Array::NONE,
            grad_sinks_per_query: Array::NONE,
            grad_query: args::Heads::default(),
            grad_key: args::Heads::default(),
            grad_value: args::Heads::default(),
            grad_bias: ScoreBroadcast::default(),
        }
    }
}

/// The heads of `values` that lie where `heads` do in their tensor.
pub fn laid_out_like(heads: &Heads, values: Array) -> args::Heads {
    args::Heads::new(values, heads.selection, heads.shape().columns())
}

impl Problem {
    pub(super) fn laid_out_like_output(&self, values: Array) -> args::Heads {
        args::Heads::new(values, self.output_selection(), self.head_dim_v())
    }

    fn sequence_layout(&self, side: Side) -> SequenceLayout {
        let length = self.length_of(side);
        let is_sequence_first = self.layout == Layout::SequenceFirst;
        let Chunk { positions_before, positions_after } = match side {
            Side::Queries => self.query_chunk,
            Side::Keys => self.kv_chunk,
        };
        SequenceLayout {
            length,
            heads: self.heads_of(side),
            position_stride: if is_sequence_first { self.samples() } else { 1 },
            sample_stride: if is_sequence_first { 1 } else { length },
            cu_seqlens: self.cu_seqlens(side).into(),
            positions_before,
            positions_after,
        }
    }

    /// `tensor`, if there is one, with the strides that broadcast it to [`Self::scores_shape`].
    pub(super) fn score_broadcast(&self, tensor: Option<&Tensor>) -> ScoreBroadcast {
        let Some(tensor) = tensor else { return ScoreBroadcast::default() };
        let scores_shape = self.scores_shape();
        let strides = tensor.shape().broadcast_strides(&scores_shape).unwrap_or_default();
        ScoreBroadcast { values: tensor.into(), strides: padded_array(strides.into_iter().take(scores_shape.len())) }
    }
}
