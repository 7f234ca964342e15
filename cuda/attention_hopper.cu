// Attention's forward pass on sm_90a. As in FlashAttention-3, each tile's softmax overlaps the previous tile's P · V.
//
// Shared memory holds, in order: Q, the stages of K, the stages of V, and the barriers.
#include "attention_hopper.cuh"

// As in src/kernels/attention/cuda/hopper.rs.
constexpr int STREAMED_ROWS = 128;
constexpr int STAGES = 2;

template <Type TYPE, int HEAD_DIM>
struct ForwardKernel : AttentionBlock</*ARE_KEYS_RESIDENT=*/false, STREAMED_ROWS> {
    using Tile = HeadTile<STREAMED_ROWS, HEAD_DIM>;

    const Tile q_tile{swizzle_aligned_memory()};
    const Mbarrier q_loaded{q_tile.address + (1 + 2 * STAGES) * Tile::BYTES};
    // A tile of K is released one iteration before its tile of V, so each has a pipeline of its own.
    Pipeline k_pipeline{q_loaded.address + 8, STAGES};
    Pipeline v_pipeline{k_pipeline.barriers + 16 * STAGES, STAGES};

    DEVICE Tile k_tile() const { return {q_tile.address + (1 + k_pipeline.stage) * Tile::BYTES}; }
    DEVICE Tile v_tile() const { return {q_tile.address + (1 + STAGES + v_pipeline.stage) * Tile::BYTES}; }

    DEVICE void produce() {
        if (threadIdx.x == 0) {
            q_loaded.arrive_and_expect_tx(Tile::BYTES);
            load_resident(q_tile, {hopper_params.query_map, params.query, resident_head}, q_loaded);
        }
        const int kv_head = resident_head / query_heads_per_kv_head;
        const InputHead key{hopper_params.key_map, params.key, kv_head};
        const InputHead value{hopper_params.value_map, params.value, kv_head};
        auto load_stage = [&](Pipeline& pipeline, Tile tile, InputHead input, int start) {
            load_streamed(pipeline, tile, {input}, start);
            pipeline.advance();
        };
        // V runs one tile behind K, which is the order in which the consumers need them.
        ROLLED for (int start = streamed_begin; streamed_begin < streamed_end && start < streamed_end + STREAMED_ROWS;
                    start += STREAMED_ROWS) {
            if (start < streamed_end) load_stage(k_pipeline, k_tile(), key, start);
            if (start > streamed_begin) load_stage(v_pipeline, v_tile(), value, start - STREAMED_ROWS);
        }
    }

    // `warp` counts from the first consumer warp. A thread has two rows, each of which it shares with three other
    // lanes.
    DEVICE void consume(int warp) {
        const int lane = threadIdx.x % 32;
        const float sink = params.sinks ? params.sinks.get(resident_head) : -infinity();
        const float scale_log2 = params.softmax_scale * LOG2_E;

        // The largest score so far, without the softmax scale. It starts finite, so that a masked score minus it is not
        // NaN.
        float row_max[2];
        // This lane's part of the sum of exponentials.
        float row_sum[2];
        // What brings the earlier tiles' output to the latest maximum.
        float correction[2];
        float output[HEAD_DIM / 2]{};
        float scores[STREAMED_ROWS / 2];
        u32 probabilities[STREAMED_ROWS / 4];
        // The softmax starts as if the sink were the first key. One lane of each row counts it, and passes on a NaN.
        UNROLLED_FOR(h, 2) {
            row_max[h] = fmaxf(sink * reciprocal(params.softmax_scale), -LARGEST_F32);
            row_sum[h] = sink != -infinity() && lane % 4 == 0 ? (sink == sink ? 1 : sink) : 0;
        }

        // Turns `scores` into unnormalized probabilities. Dropout's scale is left to the end.
        auto release_k_and_softmax = [&](int start) {
            k_pipeline.empty_barrier().arrive_after_wgmma();
            k_pipeline.advance();
            apply_alibi_and_masks(scores, warp, resident_head, start);

            const float old_max[2] = {row_max[0], row_max[1]};
            UNROLLED_FOR(i, STREAMED_ROWS / 2) row_max[i / 2 % 2] = fmaxf(row_max[i / 2 % 2], scores[i]);
            UNROLLED_FOR(h, 2) {
                row_max[h] = lanes_max<4>(row_max[h]);
                correction[h] = exp2_approx((old_max[h] - row_max[h]) * scale_log2);
                row_sum[h] *= correction[h];
            }
            UNROLLED_FOR(i, STREAMED_ROWS / 2) {
                scores[i] = exp2_approx((scores[i] - row_max[i / 2 % 2]) * scale_log2);
                row_sum[i / 2 % 2] += scores[i];
            }

            if (!params.dropout.threshold) return;
            const u64 dropped_bits = dropout_bits(warp, resident_head, start);
            UNROLLED_FOR(i, STREAMED_ROWS / 2) scores[i] *= dropped_bits >> i & 1 ? 0.0f : 1.0f;
        };
        auto issue_pv = [&] {
            wgmma_rs<TYPE>(output, probabilities, v_tile().mn_major());
            wgmma_commit();
        };
        auto wait_for_pv_and_release_v = [&] {
            wgmma_wait<0>(output, probabilities);
            v_pipeline.empty_barrier().arrive_after_wgmma();
            v_pipeline.advance();
        };

        q_loaded.wait(0);
        if (streamed_begin < streamed_end) {
            // The first tile's scores have no P · V to overlap with.
            k_pipeline.wait_until_full();
            wgmma_fence(scores);
            issue_score_gemm<TYPE>(scores, q_tile, k_tile(), warp);
            wgmma_wait<0>(scores);
            release_k_and_softmax(streamed_begin);
            round_to_pairs(probabilities, scores, TYPE);

            ROLLED for (int start = streamed_begin + STREAMED_ROWS; start < streamed_end; start += STREAMED_ROWS) {
                k_pipeline.wait_until_full();
                v_pipeline.wait_until_full();
                wgmma_fence(scores, output, probabilities);
                issue_score_gemm<TYPE>(scores, q_tile, k_tile(), warp);
                issue_pv();
                wgmma_wait<1>(scores);
                release_k_and_softmax(start);
                wait_for_pv_and_release_v();
                UNROLLED_FOR(i, HEAD_DIM / 2) output[i] *= correction[i / 2 % 2];
                round_to_pairs(probabilities, scores, TYPE);
            }

            // The last tile's P · V.
            v_pipeline.wait_until_full();
            wgmma_fence(output, probabilities);
            issue_pv();
            wait_for_pv_and_release_v();
        }

        float row_scales[2];
        UNROLLED_FOR(h, 2) {
            const float sum = lanes_sum<4>(row_sum[h]);
            const float inverse_sum = sum == 0 ? 0 : reciprocal(sum);
            row_scales[h] = inverse_sum * params.dropout.keep_scale;
            const int row = resident_start + 16 * warp + lane / 4 + 8 * h;
            if (row < resident_length && lane % 4 == 0) {
                const float max_score = fmaxf(__fmul_rn(row_max[h], params.softmax_scale), -LARGEST_F32);
                params.softmax_stats.as<float2>()[params.first_statistic(queries, sample, resident_head) + row] = {
                    max_score, inverse_sum};
            }
        }
        store_result<TYPE>(params.output, output, row_scales, q_tile, warp);
    }

    DEVICE void run() {
        if (resident_start >= resident_length) return;
        if (threadIdx.x == 0) {
            q_loaded.init(1);
            k_pipeline.init_barriers(1);
            v_pipeline.init_barriers(1);
            fence_proxy_async();
        }
        __syncthreads();
        if (const int warp = uniform_warp_index(); warp >= PRODUCER_WARPS) {
            warpgroup_reg_alloc<232>();
            consume(warp - PRODUCER_WARPS);
        } else {
            warpgroup_reg_dealloc<40>();
            if (warp == 0) produce();
        }
    }
};

#define FORWARD_KERNEL(name, dtype, head_dim)                               \
    HIGH_REGISTER_KERNEL(HOPPER_THREADS, outputs_##name, HopperAttention) { \
        ForwardKernel<dtype, head_dim>{{params}}.run();                     \
    }
FOR_EACH_TYPE_AND_HEAD_DIM(FORWARD_KERNEL)
