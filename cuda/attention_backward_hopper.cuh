// What the kernels of attention's backward pass on sm_90a share: their tiles, and the way from those to P and dS.
//
// S comes from the "qk" tiles, of which one holds Q and the other K. Likewise dP comes from dO and V in the "dov"
// tiles. Shared memory starts with the two resident tiles, and each stage's two streamed tiles.
#pragma once
#include "attention_hopper.cuh"
#include "attention_hopper_store.cuh"
#include "attention_masks.cuh"

// What the softmax's gradient needs to know of a query.
enum Statistic {
    // The largest score if that is too large to be part of the shift, and otherwise zero.
    HUGE_MAX,
    // P = exp2((score - HUGE_MAX) * log2(e) + SHIFT)
    SHIFT,
    // FlashAttention's D.
    DELTA,
    STATISTIC_COUNT
};

struct QueryStats {
    float at[STATISTIC_COUNT];

    // From a query's `softmax_stats`. If those are zero, as past a sequence's end, all its probabilities are.
    DEVICE static QueryStats of(float2 softmax_stats, float delta) {
        const auto [max_score, inverse_sum] = softmax_stats;
        float shift;
        asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(shift) : "f"(inverse_sum));
        if (fabsf(max_score) <= LARGEST_FOLDED_SCORE) return {{0, fmaf(-max_score, LOG2_E, shift), delta}};
        // A query that sees no key has the lowest maximum, but no score to subtract it from.
        return {{inverse_sum == 0 ? 0 : max_score, shift, delta}};
    }
};

// One statistic for each of eight consecutive scores of a thread, which lie in two rows and four columns.
struct ScoreStats {
    float at[8];
};

template <Type TYPE, int HEAD_DIM, bool IS_CAPPED, bool ARE_KEYS_RESIDENT, int STREAMED_ROWS, int STAGES>
struct BackwardPass {
    using Block = AttentionBlock<ARE_KEYS_RESIDENT, STREAMED_ROWS>;
    using Masks = WarpMasks<ARE_KEYS_RESIDENT, STREAMED_ROWS>;
    using Store = ResultStore<TYPE, HEAD_DIM, Block>;
    using ResidentTile = HeadTile<RESIDENT_ROWS, HEAD_DIM>;
    using StreamedTile = HeadTile<STREAMED_ROWS, HEAD_DIM>;
    static constexpr int SCORES = STREAMED_ROWS / 2;
    static constexpr int TILE_BYTES = 2 * ResidentTile::BYTES + 2 * STAGES * StreamedTile::BYTES;

    // A thread's P after dropout but without its scale, and its dS, as A operands of wgmma.
    struct ScoreOperands {
        u32 p[SCORES / 2];
        u32 ds[SCORES / 2];
    };

    const Block block;
    // The shared memory that the kernel keeps for itself, between the tiles and the barriers.
    const u32 own_bytes;
    const Attention& params = block.params;
    const ResidentTile resident_qk{swizzle_aligned_memory()};
    const ResidentTile resident_dov = resident_qk.next();
    const u32 own_memory = resident_qk.address + TILE_BYTES;
    const Mbarrier resident_loaded{own_memory + own_bytes};
    Pipeline pipeline{resident_loaded.address + 16, STAGES};

    DEVICE StreamedTile streamed_qk() const {
        return StreamedTile{resident_qk.next(2).address}.next(2 * pipeline.stage);
    }
    DEVICE StreamedTile streamed_dov() const { return streamed_qk().next(); }

    // Calls `body(start)` for each streamed tile of one head.
    template <class Body>
    DEVICE void for_each_tile(Body body) {
        ROLLED for (int start = block.streamed_begin; start < block.streamed_end; start += STREAMED_ROWS) {
            body(start);
            pipeline.advance();
        }
    }

    // The whole warp must call it.
    DEVICE void load_streamed_head(InputHead qk, InputHead dov) {
        for_each_tile([&](int start) {
            pipeline.wait_until_empty();
            block.load_within_document(streamed_qk(), {qk, dov}, start, pipeline.full_barrier());
        });
    }

    // Waits for the current stage, and computes P and dS from it. P, or under a soft cap the tanh, is
    // computed while the wgmmas of dP run.
    //
    // `stats.of_scores(statistic, group)` gives the ScoreStats of the `group`th eight scores, and
    // `stats.has_huge_max()` whether any of the warp's has a HUGE_MAX.
    template <class Stats>
    DEVICE void compute_scores(ScoreOperands& operands, const Masks& masks, const Stats& stats, int query_head,
                               int start) const {
        const u64 dropped_bits = masks.has_dropout() ? masks.dropout_bits(query_head, start) : 0;
        float scores[SCORES];
        float dp[SCORES];
        pipeline.wait_until_full();
        wgmma_fence(scores, dp);
        issue_score_gemm<TYPE>(scores, resident_qk, streamed_qk(), masks.row_tile);
        issue_score_gemm<TYPE>(dp, resident_dov, streamed_dov(), masks.row_tile);

        // Turns S into P, in place.
        auto to_probabilities = [&] {
            masks.apply(scores, query_head, start);
            if (stats.has_huge_max()) {
                const float inverse_scale = reciprocal(params.softmax_scale);
                for_each_score(stats, HUGE_MAX, [&](int i, float huge_max) {
                    // The maximum was rounded in the same way, so it cancels exactly.
                    if (huge_max != 0)
                        scores[i] = (__fmul_rn(scores[i], params.softmax_scale) - huge_max) * inverse_scale;
                });
            }
            const float scale_log2 = params.softmax_scale * LOG2_E;
            for_each_score(stats, SHIFT,
                           [&](int i, float shift) { scores[i] = exp2_approx(fmaf(scores[i], scale_log2, shift)); });
        };
        const SoftCap cap{params};
        wgmma_wait<1>(scores);
        if constexpr (IS_CAPPED) cap.take_tanh(scores);
        else to_probabilities();

        // dS = P * (dP - D)
        wgmma_wait<0>(dp);
        if (masks.has_dropout())
            UNROLLED_FOR(i, SCORES) dp[i] *= dropped_bits >> i & 1 ? 0.0f : params.dropout.keep_scale.value;
        if constexpr (IS_CAPPED) {
            // The cap's derivative goes into dS before P takes the tanh's place, so it needs no registers of its own.
            for_each_score(stats, DELTA,
                           [&](int i, float delta) { dp[i] = cap.derivative(scores[i]) * (dp[i] - delta); });
            cap.scale_tanh(scores);
            to_probabilities();
            UNROLLED_FOR(i, SCORES) dp[i] *= scores[i];
        } else {
            for_each_score(stats, DELTA, [&](int i, float delta) { dp[i] = scores[i] * (dp[i] - delta); });
        }
        round_to_pairs(operands.ds, dp, TYPE);

        // Only dV needs P.
        if (!ARE_KEYS_RESIDENT) return;
        round_to_pairs(operands.p, scores, TYPE);
        if (masks.has_dropout())
            UNROLLED_FOR(i, SCORES)
                if (dropped_bits >> i & 1) operands.p[i / 2] &= i % 2 ? 0xffff : 0xffff0000;
    }

    // Calls `body(i, value)` with one statistic of each score's query.
    template <class Stats, class Body>
    DEVICE static void for_each_score(const Stats& stats, Statistic statistic, Body body) {
        UNROLLED_FOR(group, SCORES / 8) {
            const ScoreStats values = stats.of_scores(statistic, group);
            UNROLLED_FOR(i, 8) body(8 * group + i, values.at[i]);
        }
    }
};

// The statistics of a tile of streamed queries, in shared memory. Each has an array of floats, and a flag follows them.
template <int ROWS>
struct StreamedStats {
    static constexpr int FLAG_OFFSET = STATISTIC_COUNT * ROWS * 4;
    static constexpr int BYTES = FLAG_OFFSET + 16;
    u32 address;

    // A warp stores them, with every 32nd query in each lane.
    DEVICE void store(const QueryStats (&stats)[ROWS / 32]) const {
        const u32 lane = threadIdx.x % 32;
        // Of each 16 queries, the four whose scores one thread has become neighbours.
        const u32 place = lane / 16 * 16 + lane / 2 % 4 * 4 + lane / 8 % 2 * 2 + lane % 2;
        bool has_huge_max = false;
        UNROLLED_FOR(i, ROWS / 32) {
            UNROLLED_FOR(statistic, STATISTIC_COUNT)
                store_shared(address + 4 * (statistic * ROWS + 32 * i + place), stats[i].at[statistic]);
            has_huge_max |= stats[i].at[HUGE_MAX] != 0;
        }
        has_huge_max = __any_sync(ALL_LANES, has_huge_max);
        if (lane == 0) store_shared(address + FLAG_OFFSET, has_huge_max ? 1 : 0);
    }

    DEVICE bool has_huge_max() const { return __any_sync(ALL_LANES, load_shared(address + FLAG_OFFSET) != 0); }

    // The queries are columns, so both of the thread's rows have the same statistics.
    DEVICE ScoreStats of_scores(Statistic statistic, int group) const {
        const uint4 words = load_shared_chunk(address + threadIdx.x % 4 * 16 + 4 * (statistic * ROWS + 16 * group));
        const u32 columns[] = {words.x, words.y, words.z, words.w};
        ScoreStats values;
        UNROLLED_FOR(i, 8) values.at[i] = __uint_as_float(columns[i / 4 * 2 + i % 2]);
        return values;
    }
};

// As in src/kernels/attention/cuda/hopper.rs: as many as there are registers for, beside dK and dV.
template <int HEAD_DIM>
constexpr int STREAMED_QUERIES = 64 * 128 / HEAD_DIM;

// Computes dK and dV, with resident keys. They sum over all query heads that share their head.
//
// After the tiles, shared memory holds EXTRA_BYTES for the caller, and each stage's statistics.
template <Type TYPE, int HEAD_DIM, bool IS_CAPPED, int STAGES, int EXTRA_BYTES = 0>
struct KeysPass
    : BackwardPass<TYPE, HEAD_DIM, IS_CAPPED, /*ARE_KEYS_RESIDENT=*/true, STREAMED_QUERIES<HEAD_DIM>, STAGES> {
    static constexpr int ROWS = STREAMED_QUERIES<HEAD_DIM>;
    // The last producer warps copy the statistics. They take the tiles in turns, which hides the latency of their
    // loads.
    static constexpr int STATS_WARPS = 2;
    static constexpr int FIRST_STATS_WARP = PRODUCER_WARPS - STATS_WARPS;
    using Base = BackwardPass<TYPE, HEAD_DIM, IS_CAPPED, true, ROWS, STAGES>;
    using Stats = StreamedStats<ROWS>;
    using Base::block;
    using Base::params;
    using Base::pipeline;

    float dk[HEAD_DIM / 2]{};
    float dv[HEAD_DIM / 2]{};

    DEVICE KeysPass(const HopperAttention& hopper_params, u32 block_index, BlockOrder order)
        : Base{{hopper_params, block_index, order}, EXTRA_BYTES + STAGES * Stats::BYTES} {}

    DEVICE Stats stats() const { return {this->own_memory + EXTRA_BYTES + pipeline.stage * Stats::BYTES}; }

    DEVICE void init_barriers() const {
        this->resident_loaded.init(1);
        // A stage is filled by the first warp, and by one of those that copy statistics.
        pipeline.init_barriers(2);
    }

    template <class Body>
    DEVICE void for_each_query_head(Body body) const {
        const int first_head = block.resident_head * block.query_heads_per_kv_head;
        ROLLED for (int head = first_head; head < first_head + int(block.query_heads_per_kv_head); ++head)
            body(head);
    }

    DEVICE void load_queries() {
        for_each_query_head([&](int head) { this->load_streamed_head(block.query(head), block.grad_output(head)); });
    }

    DEVICE void copy_stats(int warp) {
        const int lane = threadIdx.x % 32;
        // The warp copies whenever this is zero.
        u32 turn = warp - FIRST_STATS_WARP;
        for_each_query_head([&](int head) {
            const i64 first_statistic = params.first_statistic(block.queries, block.sample, head);
            this->for_each_tile([&](int start) {
                turn = (turn + 1) % STATS_WARPS;
                if (turn != 0) return;
                const float2* softmax_stats =
                    params.softmax_stats.template as<float2>() + first_statistic + start + lane;
                const float* deltas = params.delta.template as<float>() + first_statistic + start + lane;
                float2 saved[ROWS / 32]{};
                float delta[ROWS / 32]{};
                UNROLLED_FOR(i, ROWS / 32)
                    if (start + lane + 32 * i < block.queries.length) {
                        saved[i] = softmax_stats[32 * i];
                        delta[i] = deltas[32 * i];
                    }
                QueryStats prepared[ROWS / 32];
                UNROLLED_FOR(i, ROWS / 32) prepared[i] = QueryStats::of(saved[i], delta[i]);
                pipeline.wait_until_empty();
                stats().store(prepared);
                pipeline.full_barrier().sync_warp_and_arrive();
            });
        });
    }

    // Calls `multiply(operands)` for each tile, which must call the next two functions. Then stores dK and dV.
    template <class Multiply>
    DEVICE void consume(int warp, Multiply multiply) {
        const typename Base::Masks masks{block, warp};
        // Each warp's wgmmas read only its own rows of V.
        const typename Base::Store result{block, this->resident_dov, warp};
        this->resident_loaded.wait(0);
        for_each_query_head([&](int head) {
            this->for_each_tile([&](int start) {
                typename Base::ScoreOperands operands;
                this->compute_scores(operands, masks, stats(), head, start);
                multiply(operands);
            });
        });

        result.store(params.grad_value, dv, {params.dropout.keep_scale, params.dropout.keep_scale});
        __syncwarp();
        result.store(params.grad_key, dk, {params.softmax_scale, params.softmax_scale});
    }

    // Issues and commits dV += Pᵀ · dO and dK += dSᵀ · Q.
    DEVICE void issue_dk_and_dv(typename Base::ScoreOperands& operands) {
        wgmma_fence(dk, dv, operands.p, operands.ds);
        wgmma_rs<TYPE>(dv, operands.p, this->streamed_dov().mn_major());
        wgmma_rs<TYPE>(dk, operands.ds, this->streamed_qk().mn_major());
        wgmma_commit();
    }

    // LATER_GROUPS of wgmmas have been committed since.
    template <int LATER_GROUPS>
    DEVICE void wait_for_dk_and_dv_and_release_stage(typename Base::ScoreOperands& operands) {
        wgmma_wait<LATER_GROUPS>(dk, dv, operands.p, operands.ds);
        // Redundant: the lanes have just met, and the statistics that they read went into the wgmmas. It spells that
        // order out for racecheck.
        __syncwarp();
        pipeline.empty_barrier().arrive_after_wgmma();
    }
};
