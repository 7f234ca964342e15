// The multistage attention's forward pass. A tile of V loads during Q · Kᵀ, and the next tile of K during P · V.
//
// Shared memory holds, in order: Q, a tile of K and a tile of V.
#pragma once
#include "attention_multistage.cuh"

// As in src/kernels/attention/cuda/multistage.rs.
constexpr int STREAMED_ROWS = 64;

using Block = BlockShare</*ARE_KEYS_RESIDENT=*/false, STREAMED_ROWS>;

// The running softmax of one row tile. A thread has two rows, each of which it shares with three other lanes.
struct OnlineSoftmax {
    // The largest score so far, without the softmax scale. It starts finite, so that a masked score minus it is not
    // NaN.
    float row_max[2];
    // This lane's part of the sum of exponentials.
    float row_sum[2];

    // It starts as if the sink were the first key. One lane of each row counts that, and passes on a NaN.
    DEVICE void start(float sink, float softmax_scale) {
        UNROLLED_FOR(h, 2) {
            row_max[h] = fmaxf(sink * reciprocal(softmax_scale), -LARGEST_F32);
            row_sum[h] = sink != -infinity() && threadIdx.x % 4 == 0 ? (sink == sink ? 1 : sink) : 0;
        }
    }

    // Turns `scores` into unnormalized probabilities. Returns, for each row, what brings the earlier tiles' output to
    // the new maximum.
    DEVICE float2 exponentiate(float (&scores)[STREAMED_ROWS / 2], float scale_log2) {
        const float old_max[2] = {row_max[0], row_max[1]};
        UNROLLED_FOR(e, STREAMED_ROWS / 2) row_max[e / 2 % 2] = fmaxf(row_max[e / 2 % 2], scores[e]);
        float offsets[2];
        bool is_large[2];
        UNROLLED_FOR(h, 2) {
            row_max[h] = lanes_max<4>(row_max[h]);
            offsets[h] = row_max[h] * scale_log2;
            is_large[h] = fabsf(offsets[h]) > LARGEST_FOLDED_SCORE * LOG2_E;
        }
        if (__any_sync(ALL_LANES, is_large[0] || is_large[1])) {
            UNROLLED_FOR(e, STREAMED_ROWS / 2) scores[e] -= is_large[e / 2 % 2] ? row_max[e / 2 % 2] : 0;
            UNROLLED_FOR(h, 2) offsets[h] = is_large[h] ? 0 : offsets[h];
        }

        float corrections[2];
        UNROLLED_FOR(h, 2) {
            corrections[h] = exp2_approx((old_max[h] - row_max[h]) * scale_log2);
            row_sum[h] *= corrections[h];
        }
        UNROLLED_FOR(e, STREAMED_ROWS / 2) {
            scores[e] = exp2_approx(fmaf(scores[e], scale_log2, -offsets[e / 2 % 2]));
            row_sum[e / 2 % 2] += scores[e];
        }
        return {corrections[0], corrections[1]};
    }
};

// Stores one row tile of O, and its statistics.
template <class Shape>
DEVICE void store_output(const Block& block, int row_tile, const OnlineSoftmax& softmax,
                         const float (&output)[Shape::HEAD_DIM / 2], u32 staging) {
    const Attention& params = block.params;
    float row_scales[2];
    UNROLLED_FOR(h, 2) {
        const int row = block.resident_start + 16 * row_tile + threadIdx.x % 32 / 4 + 8 * h;
        const float sum = lanes_sum<4>(softmax.row_sum[h]);
        const float inverse_sum = sum == 0 ? 0 : reciprocal(sum);
        row_scales[h] = inverse_sum * params.dropout.keep_scale;
        if (row < block.resident_length && threadIdx.x % 4 == 0) {
            const float max_score = fmaxf(__fmul_rn(softmax.row_max[h], params.softmax_scale), -LARGEST_F32);
            const i64 index = params.first_statistic(block.queries, block.sample, block.resident_head) + row;
            params.softmax_stats.as<float2>()[index] = {max_score, inverse_sum};
        }
    }
    store_row_tile<Shape>(block, row_tile, params.output, params.head_dim_v, output, row_scales, staging);
}

template <class Shape>
DEVICE void attention_forward(const Attention& params) {
    using Products = WarpProducts<Shape, STREAMED_ROWS>;
    constexpr int ROW_TILES = Shape::ROW_TILES;
    extern __shared__ __align__(128) u8 tiles[];
    const u32 q_tile = shared_address(tiles);
    const u32 k_tile = q_tile + RESIDENT_ROWS * Shape::ROW_BYTES;
    const u32 v_tile = k_tile + STREAMED_ROWS * Shape::ROW_BYTES;

    // Under a causal mask the last queries have the most work, so their blocks start first.
    const Block block{params, blockIdx.x, LAST_TOKENS_FIRST};
    if (block.is_empty()) return;
    const int head = block.resident_head;
    const int first_key = block.first_key_tile();
    auto kv_copier = [&](const Heads& heads, int head_dim) {
        return HeadCopier<Shape, STREAMED_ROWS>(heads, head / block.query_heads_per_kv_head, head_dim, block.keys,
                                                first_key, block.streamed_end);
    };
    HeadCopier<Shape, RESIDENT_ROWS>(params.query, head, params.head_dim_qk, block.queries, block.resident_start,
                                     block.resident_length)
        .copy_next(q_tile);
    auto k_copier = kv_copier(params.key, params.head_dim_qk);
    auto v_copier = kv_copier(params.value, params.head_dim_v);
    k_copier.copy_next(k_tile);
    cp_async_commit();

    const int first_row_tile = Shape::first_row_tile();
    const RowTileMasks<ROW_TILES, /*ARE_KEYS_RESIDENT=*/false, STREAMED_ROWS> masks{block, first_row_tile};
    const float scale_log2 = params.softmax_scale * LOG2_E;
    const Products products;
    // Two row tiles of a wide head leave no registers for Q.
    constexpr bool IS_Q_IN_REGISTERS = ROW_TILES * Shape::HEAD_DIM <= 128;
    ResidentOperand<Shape, IS_Q_IN_REGISTERS> q{{0, u32(16 * first_row_tile)}, q_tile};
    OnlineSoftmax softmax[ROW_TILES];
    UNROLLED_FOR(i, ROW_TILES)
        softmax[i].start(params.sinks ? params.sinks.get(head) : -infinity(), params.softmax_scale);
    typename Products::Result output{};
    cp_async_wait<0>();
    __syncthreads();
    q.prepare();
    // If no tile is streamed, nothing else comes between those reads and the store's writes to the same rows.
    if (IS_Q_IN_REGISTERS) __syncwarp();

    ROLLED for (int start = first_key; start < block.streamed_end; start += STREAMED_ROWS) {
        v_copier.copy_next(v_tile);
        cp_async_commit();

        typename Products::Scores scores;
        products.compute_scores(scores, q, k_tile);
        if constexpr (Shape::IS_CAPPED)
            UNROLLED_FOR(i, ROW_TILES) SoftCap{params}.apply(scores[i]);
        masks.apply(scores, head, start);
        UNROLLED_FOR(i, ROW_TILES) {
            const float2 corrections = softmax[i].exponentiate(scores[i], scale_log2);
            UNROLLED_FOR(e, Shape::HEAD_DIM / 2) output[i][e] *= e / 2 % 2 ? corrections.y : corrections.x;
        }
        typename Products::RoundedScores probabilities;
        products.round(probabilities, scores);
        // Dropout's scale is left to the end.
        if (masks.has_dropout())
            UNROLLED_FOR(i, ROW_TILES) products.drop(probabilities[i], masks.dropout_bits(i, head, start));

        // After this, V has arrived and every warp has read K.
        cp_async_wait<0>();
        __syncthreads();
        k_copier.copy_next(k_tile);
        cp_async_commit();
        products.add_weighted(output, probabilities, v_tile);
        // After this, the next K has arrived and every warp has read V.
        cp_async_wait<0>();
        __syncthreads();
    }

    const auto block_again = recomputed(block);
    UNROLLED_FOR(i, ROW_TILES) store_output<Shape>(block_again, first_row_tile + i, softmax[i], output[i], q_tile);
}
