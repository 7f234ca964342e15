// The multistage attention's backward pass. One kernel computes dQ with resident queries, and another dK and dV with
// resident keys. Neither needs atomics, so no sum depends on the blocks' order.
//
// S comes from the "qk" tiles, of which one holds Q and the other K. Likewise dP comes from dO and V in the "dov"
// tiles. Shared memory holds, in order: the two resident tiles, and two stages. Each has the two streamed tiles, and
// the statistics of the queries if those are streamed.
#include "attention_multistage.cuh"

// What the forward pass saved of one query, and its D. They are all zero past the sequence's end.
struct SavedStatistics {
    float2 softmax;
    float delta;

    template <class Block>
    DEVICE static SavedStatistics load(const Block& block, i64 first_index, int position) {
        if (position >= block.queries.length) return {};
        const i64 index = first_index + position;
        return {block.params.softmax_stats.template as<float2>()[index],
                block.params.delta.template as<float>()[index]};
    }
};

// The same in the form that the main loop takes: P = 2^(S * softmax_scale * log2(e) - offset).
struct QueryStatistics {
    float offset;
    float delta;
    // The largest score if it is too large to be part of `offset`, and otherwise zero.
    float large_max;

    DEVICE static QueryStatistics from(SavedStatistics saved) {
        const auto [max_score, inverse_sum] = saved.softmax;
        const bool is_large = fabsf(max_score) > LARGEST_FOLDED_SCORE;
        return {fmaf(is_large ? 0 : max_score, LOG2_E, -__log2f(inverse_sum)), saved.delta, is_large ? max_score : 0};
    }
};

// This lane's part of a query's D, which is the dot product of O and dO. Four lanes share the query.
template <class Shape>
DEVICE float partial_delta(const Attention& params, i64 token, int head) {
    const uint4* output = reinterpret_cast<uint4*>(params.output.values.as<u16>() + params.output.index(token, head));
    const uint4* grad_output =
        reinterpret_cast<uint4*>(params.grad_output.values.as<u16>() + params.grad_output.index(token, head));
    float dot = 0;
    UNROLLED_FOR(i, Shape::HEAD_DIM / 32) {
        const int chunk = 4 * i + threadIdx.x % 4;
        const bool is_inside = 8 * chunk < params.head_dim_v;
        const uint4 left = is_inside ? output[chunk] : uint4{};
        const uint4 right = is_inside ? grad_output[chunk] : uint4{};
        UNROLLED_FOR(e, 8) {
            auto element = [&](const uint4& pairs) { return widen((&pairs.x)[e / 2] >> e % 2 * 16, Shape::TYPE); };
            dot = fmaf(element(left), element(right), dot);
        }
    }
    return dot;
}

// The statistics of a warp's resident queries. `at` gives those of `scores[i][e]`.
template <class Shape>
struct ResidentStatistics {
    QueryStatistics rows[Shape::ROW_TILES][2];
    bool is_any_large = false;

    // This also computes D, and stores it for the kernel of dK and dV.
    template <class Block>
    DEVICE void load(const Block& block, int first_row_tile) {
        const Attention& params = block.params;
        const i64 first_index = params.first_statistic(block.queries, block.sample, block.resident_head);
        auto position = [&](int i, int h) {
            return block.resident_start + 16 * (first_row_tile + i) + 8 * h + int(threadIdx.x % 32 / 4);
        };
        // All loads come before the stores, so that their latencies overlap. A row past the end repeats the last.
        UNROLLED_FOR(i, Shape::ROW_TILES)
            UNROLLED_FOR(h, 2) {
                const int query = min(position(i, h), block.queries.length - 1);
                const float delta =
                    lanes_sum<4>(partial_delta<Shape>(params, block.queries.token(query), block.resident_head));
                rows[i][h] = QueryStatistics::from({params.softmax_stats.as<float2>()[first_index + query], delta});
                is_any_large |= rows[i][h].large_max != 0;
            }
        is_any_large = __any_sync(ALL_LANES, is_any_large);
        UNROLLED_FOR(i, Shape::ROW_TILES)
            UNROLLED_FOR(h, 2)
                if (const int query = position(i, h); query < block.queries.length && threadIdx.x % 4 == 0)
                    params.store_delta(first_index + query, block.queries.token(query), block.resident_head,
                                       rows[i][h].delta);
    }

    DEVICE QueryStatistics at(int i, int e) const { return rows[i][e / 2 % 2]; }
    DEVICE bool has_large_max() const { return is_any_large; }
};

// The statistics of one tile of streamed queries, in shared memory. Their order lets a lane read the offsets and deltas
// of its two neighbouring columns at once.
template <int STREAMED_ROWS>
struct StreamedStatistics {
    // Each of these warps publishes 32 queries, and a flag that says whether any has a large maximum.
    static constexpr int WARPS = STREAMED_ROWS / 32;
    static constexpr u32 LARGE_MAXIMA = STREAMED_ROWS * sizeof(float2);
    static constexpr u32 FLAGS = LARGE_MAXIMA + STREAMED_ROWS * sizeof(float);
    // Rounded up, so that the next stage starts on the first bank.
    static constexpr u32 BYTES = 16 * STREAMED_ROWS;
    u32 address;

    DEVICE void publish(SavedStatistics saved) const {
        const QueryStatistics statistics = QueryStatistics::from(saved);
        store_shared(address + threadIdx.x * sizeof(float2), statistics.offset, statistics.delta);
        in_shared<float>(address + LARGE_MAXIMA + threadIdx.x * sizeof(float)) = statistics.large_max;
        const bool is_any_large = __any_sync(ALL_LANES, statistics.large_max != 0);
        if (threadIdx.x % 32 == 0) in_shared<u8>(address + FLAGS + threadIdx.x / 32) = is_any_large;
    }

    DEVICE QueryStatistics at(int, int e) const {
        const u32 pair = e / 4 * 4 + threadIdx.x % 4;
        const float4 values = in_shared<float4>(address + pair * sizeof(float4));
        const float2 maxima = in_shared<float2>(address + LARGE_MAXIMA + pair * sizeof(float2));
        return e % 2 ? QueryStatistics{values.z, values.w, maxima.y} : QueryStatistics{values.x, values.y, maxima.x};
    }

    DEVICE bool has_large_max() const {
        return WARPS == 1 ? in_shared<u8>(address + FLAGS) : in_shared<u16>(address + FLAGS);
    }
};

template <class Shape, bool ARE_KEYS_RESIDENT, int STREAMED_ROWS>
struct BackwardKernel {
    using Block = BlockShare<ARE_KEYS_RESIDENT, STREAMED_ROWS>;
    using Statistics = StreamedStatistics<STREAMED_ROWS>;
    using Products = WarpProducts<Shape, STREAMED_ROWS>;
    using Scores = typename Products::Scores;
    using RoundedScores = typename Products::RoundedScores;
    // dK and dV together may leave no registers for K and V.
    static constexpr bool ARE_RESIDENT_IN_REGISTERS = !ARE_KEYS_RESIDENT || Shape::HEAD_DIM == 64;
    using Resident = ResidentOperand<Shape, ARE_RESIDENT_IN_REGISTERS>;
    static constexpr int ROW_TILES = Shape::ROW_TILES;
    static constexpr u32 RESIDENT_BYTES = RESIDENT_ROWS * Shape::ROW_BYTES;
    static constexpr u32 STREAMED_BYTES = STREAMED_ROWS * Shape::ROW_BYTES;
    static constexpr u32 STAGE_BYTES = 2 * STREAMED_BYTES + Statistics::BYTES;

    const Attention& params;
    const u32 memory;
    // Under a causal mask the first keys and the last queries have the most work, so their blocks start first.
    const Block block{params, blockIdx.x, ARE_KEYS_RESIDENT ? FIRST_TOKENS_FIRST : LAST_TOKENS_FIRST};
    const int first_row_tile = Shape::first_row_tile();
    const RowTileMasks<ROW_TILES, ARE_KEYS_RESIDENT, STREAMED_ROWS> masks{block, first_row_tile};
    const Products products{};
    Resident resident_qk{{0, u32(16 * first_row_tile)}, memory};
    Resident resident_dov{resident_qk.loader, memory + RESIDENT_BYTES};
    typename Products::Result dq_or_dk{};
    typename Products::Result dv{};

    // A stage goes by its offset in bytes.
    DEVICE u32 streamed_qk(u32 stage) const { return memory + 2 * RESIDENT_BYTES + stage; }
    DEVICE u32 streamed_dov(u32 stage) const { return streamed_qk(stage) + STREAMED_BYTES; }
    DEVICE Statistics streamed_statistics(u32 stage) const { return {streamed_dov(stage) + STREAMED_BYTES}; }

    // Whether the window shows any of the tile at `start` to any of this warp's rows.
    DEVICE bool is_visible(int start) const {
        const int first_row = block.resident_start + 16 * first_row_tile;
        return first_row < block.resident_length && first_row + block.min_offset < start + STREAMED_ROWS &&
               start < first_row + 16 * ROW_TILES + block.max_offset;
    }

    // Turns S into P, in place.
    template <class TileStatistics>
    DEVICE void exponentiate(Scores& scores, const TileStatistics& statistics) const {
        if (statistics.has_large_max()) {
            const float inverse_scale = reciprocal(params.softmax_scale);
            UNROLLED_FOR(i, ROW_TILES)
                UNROLLED_FOR(e, STREAMED_ROWS / 2)
                    if (const float max_score = statistics.at(i, e).large_max; max_score != 0)
                        scores[i][e] = (__fmul_rn(scores[i][e], params.softmax_scale) - max_score) * inverse_scale;
        }
        const float scale_log2 = params.softmax_scale * LOG2_E;
        UNROLLED_FOR(i, ROW_TILES)
            UNROLLED_FOR(e, STREAMED_ROWS / 2)
                scores[i][e] = exp2_approx(fmaf(scores[i][e], scale_log2, -statistics.at(i, e).offset));
    }

    // Either dQ += dS · K, or dV += Pᵀ · dO and dK += dSᵀ · Q, for the streamed tile at `start`.
    template <class TileStatistics>
    DEVICE void add_tile(u32 stage, const TileStatistics& statistics, int query_head, int start) {
        const bool has_dropout = masks.has_dropout();
        u32 dropped_bits[ROW_TILES];
        if (has_dropout)
            UNROLLED_FOR(i, ROW_TILES) dropped_bits[i] = masks.dropout_bits(i, query_head, start);

        Scores p;
        Scores ds;
        products.compute_scores(p, resident_qk, streamed_qk(stage));
        auto to_probabilities = [&] {
            masks.apply(p, query_head, start);
            exponentiate(p, statistics);
        };
        if constexpr (!Shape::IS_CAPPED) to_probabilities();
        products.compute_scores(ds, resident_dov, streamed_dov(stage));

        // dS = P * (dP - D), with dP after dropout.
        if (has_dropout)
            UNROLLED_FOR(i, ROW_TILES)
                UNROLLED_FOR(e, STREAMED_ROWS / 2)
                    ds[i][e] *= dropped_bits[i] >> e & 1 ? 0.0f : params.dropout.keep_scale.value;
        if constexpr (Shape::IS_CAPPED) {
            // The cap's derivative goes into dS before P takes the tanh's place, so it needs no registers of its own.
            const SoftCap cap{params};
            UNROLLED_FOR(i, ROW_TILES) {
                cap.take_tanh(p[i]);
                UNROLLED_FOR(e, STREAMED_ROWS / 2)
                    ds[i][e] = cap.derivative(p[i][e]) * (ds[i][e] - statistics.at(i, e).delta);
                cap.scale_tanh(p[i]);
            }
            to_probabilities();
            UNROLLED_FOR(i, ROW_TILES)
                UNROLLED_FOR(e, STREAMED_ROWS / 2) ds[i][e] *= p[i][e];
        } else {
            UNROLLED_FOR(i, ROW_TILES)
                UNROLLED_FOR(e, STREAMED_ROWS / 2) ds[i][e] = p[i][e] * (ds[i][e] - statistics.at(i, e).delta);
        }
        RoundedScores rounded_ds;
        RoundedScores rounded_p;
        products.round(rounded_ds, ds);
        products.round(rounded_p, p);
        products.add_weighted(dq_or_dk, rounded_ds, streamed_qk(stage));

        // dV needs P after dropout. Dropout's scale is left to the store.
        if constexpr (ARE_KEYS_RESIDENT) {
            if (has_dropout)
                UNROLLED_FOR(i, ROW_TILES) products.drop(rounded_p[i], dropped_bits[i]);
            products.add_weighted(dv, rounded_p, streamed_dov(stage));
        }
    }

    template <int ROWS>
    struct Copiers {
        HeadCopier<Shape, ROWS> qk;
        HeadCopier<Shape, ROWS> dov;

        DEVICE void copy_next(u32 qk_tile) {
            qk.copy_next(qk_tile);
            dov.copy_next(qk_tile + ROWS * Shape::ROW_BYTES);
        }
    };

    // For K and V if IS_KV, and otherwise for Q and dO.
    template <int ROWS, bool IS_KV>
    DEVICE Copiers<ROWS> copiers(const Block& share, int head, int start, int end) const {
        const Sequence& sequence = IS_KV ? share.keys : share.queries;
        return {{IS_KV ? params.key : params.query, head, int(params.head_dim_qk), sequence, start, end},
                {IS_KV ? params.value : params.grad_output, head, int(params.head_dim_v), sequence, start, end}};
    }

    // Adds all streamed tiles of one query head. Each loads while the one before is multiplied.
    DEVICE void add_head(int query_head) {
        const Block block_again = ARE_KEYS_RESIDENT ? recomputed(block) : block;
        auto streamed = copiers<STREAMED_ROWS, !ARE_KEYS_RESIDENT>(
            block_again, ARE_KEYS_RESIDENT ? query_head : query_head / block.query_heads_per_kv_head,
            block.streamed_begin, block.streamed_end);
        // The first warps fetch the statistics of streamed queries.
        const bool has_statistics = ARE_KEYS_RESIDENT && first_row_tile < Statistics::WARPS * ROW_TILES;
        const i64 first_statistic = params.first_statistic(block_again.queries, block_again.sample, query_head);
        SavedStatistics fetched;
        auto start_loading = [&](u32 stage, int start) {
            streamed.copy_next(streamed_qk(stage));
            cp_async_commit();
            if (has_statistics) fetched = SavedStatistics::load(block, first_statistic, start + threadIdx.x);
        };
        // After this, that stage has arrived and every warp has read the other.
        auto finish_loading = [&](u32 stage) {
            if (has_statistics) streamed_statistics(stage).publish(fetched);
            cp_async_wait<0>();
            __syncthreads();
        };

        u32 stage = 0;
        start_loading(stage, block.streamed_begin);
        ResidentStatistics<Shape> resident_statistics;
        if (!ARE_KEYS_RESIDENT) resident_statistics.load(block, first_row_tile);
        finish_loading(stage);
        resident_qk.prepare();
        resident_dov.prepare();
        // If no tile is streamed, nothing else comes between those reads and the store's writes to the same rows.
        if (ARE_RESIDENT_IN_REGISTERS) __syncwarp();

        ROLLED for (int start = block.streamed_begin; start < block.streamed_end; start += STREAMED_ROWS) {
            const u32 next_stage = stage ^ STAGE_BYTES;
            start_loading(next_stage, start + STREAMED_ROWS);
            if (is_visible(start)) {
                if constexpr (ARE_KEYS_RESIDENT) add_tile(stage, streamed_statistics(stage), query_head, start);
                else add_tile(stage, resident_statistics, query_head, start);
            }
            finish_loading(next_stage);
            stage = next_stage;
        }
    }

    DEVICE void store_results() const {
        const auto block_again = recomputed(block);
        const float scale = params.softmax_scale;
        const float keep_scale = params.dropout.keep_scale;
        UNROLLED_FOR(i, ROW_TILES) {
            store_row_tile<Shape>(block_again, first_row_tile + i,
                                  ARE_KEYS_RESIDENT ? params.grad_key : params.grad_query, params.head_dim_qk,
                                  dq_or_dk[i], {scale, scale}, resident_qk.tile);
            if (ARE_KEYS_RESIDENT) {
                store_row_tile<Shape>(block_again, first_row_tile + i, params.grad_value, params.head_dim_v, dv[i],
                                      {keep_scale, keep_scale}, resident_dov.tile);
            }
        }
    }

    DEVICE void run() {
        if (block.is_empty()) return;
        copiers<RESIDENT_ROWS, ARE_KEYS_RESIDENT>(block, block.resident_head, block.resident_start,
                                                  block.resident_length)
            .copy_next(resident_qk.tile);
        // dK and dV sum over all query heads that share their head.
        const int query_heads = ARE_KEYS_RESIDENT ? block.query_heads_per_kv_head : 1;
        ROLLED for (int head = 0; head < query_heads; ++head)
            add_head(block.resident_head * query_heads + head);
        store_results();
    }
};

// Each kernel is named for its resident tokens. The last arguments are those of its KernelShape.
#define BACKWARD_KERNEL(name, are_keys_resident, streamed_rows, dtype, head_dim, warps, is_capped)    \
    HIGH_REGISTER_KERNEL(32 * warps, multistage_##name, Attention) {                                  \
        extern __shared__ __align__(128) u8 tiles[];                                                  \
        using Shape = KernelShape<dtype, head_dim, warps, is_capped>;                                 \
        BackwardKernel<Shape, are_keys_resident, streamed_rows>{params, shared_address(tiles)}.run(); \
    }
// The sizes are as in src/kernels/attention/cuda/multistage.rs. Each is what the registers have space for.
#define BACKWARD_KERNELS(name, dtype)                                      \
    BACKWARD_KERNEL(queries_##name##_64, false, 32, dtype, 64, 4, false)   \
    BACKWARD_KERNEL(queries_##name##_128, false, 32, dtype, 128, 8, false) \
    BACKWARD_KERNEL(keys_##name##_64, true, 64, dtype, 64, 8, false)       \
    BACKWARD_KERNEL(keys_##name##_128, true, 32, dtype, 128, 8, false)
#define CAPPED_BACKWARD_KERNELS(name, dtype)                                     \
    BACKWARD_KERNEL(queries_##name##_128_capped, false, 32, dtype, 128, 8, true) \
    BACKWARD_KERNEL(keys_##name##_128_capped, true, 32, dtype, 128, 8, true)

BACKWARD_KERNELS(bfloat16, BF16)
BACKWARD_KERNELS(float16, F16)
CAPPED_BACKWARD_KERNELS(bfloat16, BF16)
CAPPED_BACKWARD_KERNELS(float16, F16)
