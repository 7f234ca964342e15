// Computes FlashAttention's D, the dot product of O and dO, for the backward kernels that do not compute it themselves.
#include "attention.cuh"
#include "reductions.cuh"

// As in src/kernels/attention/cuda/mod.rs. Together these lanes read whole sectors of a query's head.
constexpr int LANES_PER_QUERY = 8;

// The sum runs over the columns in order, from lane to lane, as does the portable kernel's sum of dP in f32. So D
// cancels exactly against the dP of a key that has all the probability.
KERNEL(256, delta, Attention) {
    const SequenceLayout& layout = params.query_layout;
    const int lane = threadIdx.x % LANES_PER_QUERY;
    // The queries are taken in the order of their statistics.
    const i64 stats_index = thread_in_grid() / LANES_PER_QUERY;
    const i64 head = stats_index / params.query_tokens;
    const i64 query = stats_index % params.query_tokens;
    const i64 token = query / layout.length * layout.sample_stride + query % layout.length * layout.position_stride;
    const i64 row_start = params.output.index(token, head);
    // The lanes past the last query still take part in the shuffles.
    const int head_dim = head < layout.heads ? params.head_dim_v : 0;

    float dot = 0;
    ROLLED for (int start = 0; start < params.head_dim_v; start += 4 * LANES_PER_QUERY) {
        const int column = start + 4 * lane;
        const int count = count_within(head_dim - column, 4);
        const Quad output = params.output.values.load(row_start + column, count);
        const Quad grad_output = params.grad_output.values.load(row_start + column, count);
        UNROLLED_FOR(turn, LANES_PER_QUERY) {
            UNROLLED_FOR(i, 4) dot = fmaf(output.at[i], grad_output.at[i], dot);
            dot = __shfl_sync(ALL_LANES, dot, turn, LANES_PER_QUERY);
        }
    }
    if (head < layout.heads && lane == 0) params.store_delta(stats_index, token, head, dot);
}
