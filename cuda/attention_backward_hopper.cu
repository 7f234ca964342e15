// Attention's backward pass on sm_90a. One kernel computes dQ with resident queries, and another dK and dV with
// resident keys. Neither needs atomics, so no sum depends on the blocks' order. In each, P is computed while the wgmmas
// of dP run.
//
// S comes from the "qk" tiles, of which one holds Q and the other K. Likewise dP comes from dO and V in the "dov"
// tiles. Shared memory holds, in order: the two resident tiles, each stage's two streamed tiles, each stage's
// statistics of the queries if those are streamed, and the barriers.
#include "attention_hopper.cuh"

// As in src/kernels/attention/cuda/hopper.rs.
constexpr int STREAMED_ROWS = 64;
constexpr int STAGES = 4;
constexpr int STATS_WARPS = PRODUCER_WARPS - 1;

// What the softmax's gradient needs to know of one query. See `softmax_stats` and `delta` in `Attention`.
struct QueryStats {
    float max_score;
    float inverse_sum;
    float delta;
};

// In a stage, each field of `QueryStats` has an array with one float for each streamed query.
enum Statistic { MAX_SCORE, INVERSE_SUM, DELTA, STATISTIC_COUNT };

template <Type TYPE, int HEAD_DIM, bool ARE_KEYS_RESIDENT>
struct BackwardKernel {
    using ResidentTile = HeadTile<RESIDENT_ROWS, HEAD_DIM>;
    using StreamedTile = HeadTile<STREAMED_ROWS, HEAD_DIM>;
    static constexpr int STATISTIC_BYTES = 4 * STREAMED_ROWS;

    const AttentionBlock<ARE_KEYS_RESIDENT, STREAMED_ROWS> block;
    const Attention& params = block.params;
    const ResidentTile resident_qk{swizzle_aligned_memory()};
    const ResidentTile resident_dov{resident_qk.address + ResidentTile::BYTES};
    const Mbarrier resident_loaded{stats_address(STAGES)};
    Pipeline pipeline{resident_loaded.address + 8, STAGES};

    DEVICE StreamedTile streamed_tile(int index_in_stage) const {
        return {resident_qk.address + 2 * ResidentTile::BYTES +
                (2 * pipeline.stage + index_in_stage) * StreamedTile::BYTES};
    }
    DEVICE StreamedTile streamed_qk() const { return streamed_tile(0); }
    DEVICE StreamedTile streamed_dov() const { return streamed_tile(1); }

    DEVICE u32 stats_address(u32 stage) const {
        return resident_qk.address + 2 * ResidentTile::BYTES + 2 * STAGES * StreamedTile::BYTES +
               STATISTIC_COUNT * stage * STATISTIC_BYTES;
    }

    // Calls `body(query_head, start)` for each streamed tile. dK and dV sum over all query heads that share their head.
    template <class Body>
    DEVICE void for_each_tile(Body body) {
        const int first_head = block.resident_head * (ARE_KEYS_RESIDENT ? block.query_heads_per_kv_head : 1);
        ROLLED for (int head = first_head; head < first_head + (ARE_KEYS_RESIDENT ? block.query_heads_per_kv_head : 1);
                    ++head) {
            ROLLED for (int start = block.streamed_begin; start < block.streamed_end; start += STREAMED_ROWS) {
                body(head, start);
                pipeline.advance();
            }
        }
    }

    DEVICE QueryStats load_query_stats(int head, int position) const {
        if (position >= block.queries.length) return {};
        const i64 index = params.first_statistic(block.queries, block.sample, head) + position;
        const auto [max_score, inverse_sum] = params.softmax_stats.as<float2>()[index];
        return {max_score, inverse_sum, params.delta.as<float>()[index]};
    }

    DEVICE void produce_operands() {
        const HopperAttention& maps = block.hopper_params;
        auto qk = [&](bool is_kv, int head) {
            return is_kv ? InputHead{maps.key_map, params.key, head} : InputHead{maps.query_map, params.query, head};
        };
        auto dov = [&](bool is_kv, int head) {
            return is_kv ? InputHead{maps.value_map, params.value, head}
                         : InputHead{maps.grad_output_map, params.grad_output, head};
        };
        if (threadIdx.x == 0) {
            resident_loaded.arrive_and_expect_tx(2 * ResidentTile::BYTES);
            block.load_resident(resident_qk, qk(ARE_KEYS_RESIDENT, block.resident_head), resident_loaded);
            block.load_resident(resident_dov, dov(ARE_KEYS_RESIDENT, block.resident_head), resident_loaded);
        }
        for_each_tile([&](int query_head, int start) {
            const int head = ARE_KEYS_RESIDENT ? query_head : query_head / block.query_heads_per_kv_head;
            block.load_streamed(pipeline, streamed_qk(), {qk(!ARE_KEYS_RESIDENT, head), dov(!ARE_KEYS_RESIDENT, head)},
                                start);
        });
    }

    // Copies the streamed queries' statistics to shared memory. The three warps take the tiles in turns, which hides
    // the latency of their loads. A warp loads whenever its `turn` is zero.
    DEVICE void produce_stats(int turn) {
        const int lane = threadIdx.x % 32;
        for_each_tile([&](int query_head, int start) {
            turn = (turn + 1) % STATS_WARPS;
            if (turn != 0) return;
            const QueryStats even = load_query_stats(query_head, start + 2 * lane);
            const QueryStats odd = load_query_stats(query_head, start + 2 * lane + 1);
            pipeline.wait_until_empty();
            const u32 address = stats_address(pipeline.stage) + 8 * lane;
            store_shared(address + MAX_SCORE * STATISTIC_BYTES, even.max_score, odd.max_score);
            store_shared(address + INVERSE_SUM * STATISTIC_BYTES, even.inverse_sum, odd.inverse_sum);
            store_shared(address + DELTA * STATISTIC_BYTES, even.delta, odd.delta);
            pipeline.full_barrier().sync_warp_and_arrive();
        });
    }

    // `warp` counts from the first consumer warp.
    DEVICE void consume(int warp) {
        const int lane = threadIdx.x % 32;
        // Resident queries keep their statistics in registers, for each of the thread's two rows.
        QueryStats row_stats[2]{};
        if (!ARE_KEYS_RESIDENT)
            UNROLLED_FOR(h, 2)
                row_stats[h] =
                    load_query_stats(block.resident_head, block.resident_start + 16 * warp + lane / 4 + 8 * h);
        // One statistic for `scores[2 * pair]` and for the score after it.
        auto statistic_pair = [&](Statistic statistic, int pair) {
            if (ARE_KEYS_RESIDENT) {
                return load_shared_pair(stats_address(pipeline.stage) + statistic * STATISTIC_BYTES + pair / 2 * 32 +
                                        lane % 4 * 8);
            }
            const QueryStats& stats = row_stats[pair % 2];
            const float value = statistic == MAX_SCORE     ? stats.max_score
                                : statistic == INVERSE_SUM ? stats.inverse_sum
                                                           : stats.delta;
            return float2{value, value};
        };

        float dq_or_dk[HEAD_DIM / 2]{};
        float dv[ARE_KEYS_RESIDENT ? HEAD_DIM / 2 : 1]{};
        resident_loaded.wait(0);
        for_each_tile([&](int query_head, int start) {
            const u32 dropped_bits = params.dropout.threshold ? block.dropout_bits(warp, query_head, start) : 0;
            float scores[STREAMED_ROWS / 2];
            float dp[STREAMED_ROWS / 2];
            u32 p_pairs[STREAMED_ROWS / 4];
            u32 ds_pairs[STREAMED_ROWS / 4];

            pipeline.wait_until_full();
            wgmma_fence(scores, dp);
            issue_score_gemm<TYPE>(scores, resident_qk, streamed_qk(), warp);
            issue_score_gemm<TYPE>(dp, resident_dov, streamed_dov(), warp);

            // Turn S into P, in place.
            wgmma_wait<1>(scores);
            block.apply_alibi_and_masks(scores, warp, query_head, start);
            UNROLLED_FOR(j, STREAMED_ROWS / 8) {
                float2 max_score;
                float2 inverse_sum;
                UNROLLED_FOR(e, 4) {
                    // Streamed queries are columns, so both of the thread's rows have the same statistics.
                    if (ARE_KEYS_RESIDENT ? e == 0 : e % 2 == 0) {
                        max_score = statistic_pair(MAX_SCORE, 2 * j + e / 2);
                        inverse_sum = statistic_pair(INVERSE_SUM, 2 * j + e / 2);
                    }
                    const float exponent =
                        __fmul_rn(scores[4 * j + e], params.softmax_scale) - (e % 2 ? max_score.y : max_score.x);
                    scores[4 * j + e] = exp2_approx(exponent * LOG2_E) * (e % 2 ? inverse_sum.y : inverse_sum.x);
                }
            }

            // dS = P * (dP - D)
            wgmma_wait<0>(dp);
            if (params.dropout.threshold)
                UNROLLED_FOR(i, STREAMED_ROWS / 2)
                    dp[i] *= dropped_bits >> i & 1 ? 0.0f : params.dropout.keep_scale.value;
            UNROLLED_FOR(j, STREAMED_ROWS / 8) {
                float2 delta;
                UNROLLED_FOR(h, 2) {
                    const int pair = 2 * j + h;
                    const int i = 2 * pair;
                    if (!ARE_KEYS_RESIDENT || h == 0) delta = statistic_pair(DELTA, pair);
                    ds_pairs[pair] = narrow(scores[i] * (dp[i] - delta.x), scores[i + 1] * (dp[i + 1] - delta.y), TYPE);
                    p_pairs[pair] = narrow(scores[i], scores[i + 1], TYPE);
                }
            }

            // dV needs P after dropout. Dropout's scale is left to the store.
            if constexpr (ARE_KEYS_RESIDENT) {
                if (params.dropout.threshold)
                    UNROLLED_FOR(i, STREAMED_ROWS / 2)
                        if (dropped_bits >> i & 1) p_pairs[i / 2] &= i % 2 ? 0xffff : 0xffff0000;
                fence_registers(p_pairs);
                fence_registers(dv);
            }

            // Either dQ += dS · K, or dV += Pᵀ · dO and dK += dSᵀ · Q.
            wgmma_fence(dq_or_dk, ds_pairs);
            if constexpr (ARE_KEYS_RESIDENT) wgmma_rs<TYPE>(dv, p_pairs, streamed_dov().mn_major());
            wgmma_rs<TYPE>(dq_or_dk, ds_pairs, streamed_qk().mn_major());
            wgmma_commit();
            wgmma_wait<0>(dq_or_dk, dv);
            // Redundant: the lanes have just met, and the statistics that they read went into the wgmmas. It spells
            // that order out for racecheck.
            if (ARE_KEYS_RESIDENT) __syncwarp();
            pipeline.empty_barrier().arrive_after_wgmma();
        });

        block.template store_result<TYPE>(ARE_KEYS_RESIDENT ? params.grad_key : params.grad_query, dq_or_dk,
                                          {params.softmax_scale, params.softmax_scale}, resident_qk, warp);
        if constexpr (ARE_KEYS_RESIDENT) {
            block.template store_result<TYPE>(
                params.grad_value, dv, {params.dropout.keep_scale, params.dropout.keep_scale}, resident_dov, warp);
        }
    }

    DEVICE void run() {
        if (block.resident_start >= block.resident_length) return;
        if (threadIdx.x == 0) {
            resident_loaded.init(1);
            // A stage is filled by the first warp, and by one of the statistics warps if the queries are streamed.
            pipeline.init_barriers(ARE_KEYS_RESIDENT ? 2 : 1);
            fence_proxy_async();
        }
        __syncthreads();
        if (const int warp = uniform_warp_index(); warp >= PRODUCER_WARPS) {
            warpgroup_reg_alloc<232>();
            consume(warp - PRODUCER_WARPS);
        } else {
            warpgroup_reg_dealloc<40>();
            if (warp == 0) produce_operands();
            else if (ARE_KEYS_RESIDENT) produce_stats(warp - 1);
        }
    }
};

// Each kernel is named for its resident tokens.
#define BACKWARD_KERNELS(name, dtype, head_dim)                             \
    HIGH_REGISTER_KERNEL(HOPPER_THREADS, queries_##name, HopperAttention) { \
        BackwardKernel<dtype, head_dim, false>{{params}}.run();             \
    }                                                                       \
    HIGH_REGISTER_KERNEL(HOPPER_THREADS, keys_##name, HopperAttention) {    \
        BackwardKernel<dtype, head_dim, true>{{params}}.run();              \
    }
FOR_EACH_TYPE_AND_HEAD_DIM(BACKWARD_KERNELS)
