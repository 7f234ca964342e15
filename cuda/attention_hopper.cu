// Attention's forward pass on sm_90a. As in FlashAttention-3, each tile's softmax overlaps the previous tile's P · V.
//
// Shared memory holds, in order: Q, the stages of K, the stages of V, and the barriers.
#include "attention_hopper.cuh"
#include "attention_hopper_store.cuh"
#include "attention_masks.cuh"

// As in src/kernels/attention/cuda/hopper.rs.
constexpr int STREAMED_ROWS = 128;
constexpr int STAGES = 2;

// The online softmax of a thread's two rows, each of which it shares with three other lanes.
struct OnlineSoftmax {
    float scale;
    // The largest score so far, without the softmax scale. It starts finite, so that a masked score minus it is not
    // NaN.
    float row_max[2];
    // This lane's part of the sum of exponentials.
    float row_sum[2];
    // What brings the earlier tiles' output to the latest maximum.
    float correction[2];

    // It starts as if the sink were the first key. One lane of each row counts it, and passes on a NaN.
    DEVICE OnlineSoftmax(float softmax_scale, float sink) : scale(softmax_scale) {
        UNROLLED_FOR(h, 2) {
            row_max[h] = fmaxf(sink * reciprocal(scale), -LARGEST_F32);
            row_sum[h] = sink != -infinity() && threadIdx.x % 4 == 0 ? (sink == sink ? 1 : sink) : 0;
        }
    }

    // Turns a tile of `scores` into unnormalized probabilities.
    DEVICE void add_tile(float (&scores)[STREAMED_ROWS / 2]) {
        const float scale_log2 = scale * LOG2_E;
        const float old_max[2] = {row_max[0], row_max[1]};
        float shift[2];
        bool is_huge[2];
        UNROLLED_FOR(i, STREAMED_ROWS / 2) row_max[i / 2 % 2] = fmaxf(row_max[i / 2 % 2], scores[i]);
        UNROLLED_FOR(h, 2) {
            row_max[h] = lanes_max<4>(row_max[h]);
            correction[h] = exp2_approx((old_max[h] - row_max[h]) * scale_log2);
            row_sum[h] *= correction[h];
            shift[h] = -row_max[h] * scale_log2;
            is_huge[h] = fabsf(shift[h]) > LARGEST_FOLDED_SCORE * LOG2_E;
        }
        if (__any_sync(ALL_LANES, is_huge[0] || is_huge[1])) {
            UNROLLED_FOR(i, STREAMED_ROWS / 2) scores[i] -= is_huge[i / 2 % 2] ? row_max[i / 2 % 2] : 0;
            UNROLLED_FOR(h, 2) shift[h] = is_huge[h] ? 0 : shift[h];
        }
        UNROLLED_FOR(i, STREAMED_ROWS / 2) {
            scores[i] = exp2_approx(fmaf(scores[i], scale_log2, shift[i / 2 % 2]));
            row_sum[i / 2 % 2] += scores[i];
        }
    }

    // The `softmax_stats` of one of the two rows.
    DEVICE float2 finish(int h) const {
        const float sum = lanes_sum<4>(row_sum[h]);
        return {fmaxf(__fmul_rn(row_max[h], scale), -LARGEST_F32), sum == 0 ? 0 : reciprocal(sum)};
    }
};

template <Type TYPE, int HEAD_DIM, bool IS_CAPPED>
struct ForwardKernel {
    using Block = AttentionBlock</*ARE_KEYS_RESIDENT=*/false, STREAMED_ROWS>;
    using Tile = HeadTile<STREAMED_ROWS, HEAD_DIM>;

    const Block block;
    const Attention& params = block.params;
    const Tile q_tile{swizzle_aligned_memory()};
    const Mbarrier q_loaded{q_tile.next(1 + 2 * STAGES).address};
    // A tile of K is released one iteration before its tile of V, so each has a pipeline of its own.
    Pipeline k_pipeline{q_loaded.address + 8, STAGES};
    Pipeline v_pipeline{k_pipeline.barriers + 16 * STAGES, STAGES};

    DEVICE Tile k_tile() const { return q_tile.next(1 + k_pipeline.stage); }
    DEVICE Tile v_tile() const { return q_tile.next(1 + STAGES + v_pipeline.stage); }

    DEVICE void produce() {
        block.load(q_tile, {block.query(block.resident_head)}, block.resident_start, q_loaded);
        const InputHead key = block.key(block.resident_head / block.query_heads_per_kv_head);
        const InputHead value = block.value(block.resident_head / block.query_heads_per_kv_head);
        auto load_stage = [&](Pipeline& pipeline, Tile tile, InputHead input, int start) {
            pipeline.wait_until_empty();
            block.load_within_document(tile, {input}, start, pipeline.full_barrier());
            pipeline.advance();
        };
        const int first_key = block.first_key_tile();
        if (first_key >= block.streamed_end) return;
        // V runs one tile behind K, which is the order in which the consumers need them.
        ROLLED for (int start = first_key; start < block.streamed_end + STREAMED_ROWS; start += STREAMED_ROWS) {
            if (start < block.streamed_end) load_stage(k_pipeline, k_tile(), key, start);
            if (start > first_key) load_stage(v_pipeline, v_tile(), value, start - STREAMED_ROWS);
        }
    }

    DEVICE void consume(int warp) {
        const WarpMasks<false, STREAMED_ROWS> masks{block, warp};
        const ResultStore<TYPE, HEAD_DIM, Block> result{block, q_tile, warp};
        OnlineSoftmax softmax(params.softmax_scale, params.sinks ? params.sinks.get(block.resident_head) : -infinity());
        float output[HEAD_DIM / 2]{};
        float scores[STREAMED_ROWS / 2];
        u32 probabilities[STREAMED_ROWS / 4];

        // Dropout's scale is left to the end.
        auto release_k_and_softmax = [&](int start) {
            k_pipeline.empty_barrier().arrive_after_wgmma();
            k_pipeline.advance();
            if constexpr (IS_CAPPED) SoftCap{params}.apply(scores);
            masks.apply(scores, block.resident_head, start);
            softmax.add_tile(scores);
            if (!masks.has_dropout()) return;
            const u64 dropped_bits = masks.dropout_bits(block.resident_head, start);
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

        const int first_key = block.first_key_tile();
        q_loaded.wait(0);
        if (first_key < block.streamed_end) {
            // The first tile's scores have no P · V to overlap with.
            k_pipeline.wait_until_full();
            wgmma_fence(scores);
            issue_score_gemm<TYPE>(scores, q_tile, k_tile(), warp);
            wgmma_wait<0>(scores);
            release_k_and_softmax(first_key);
            round_to_pairs(probabilities, scores, TYPE);

            ROLLED for (int start = first_key + STREAMED_ROWS; start < block.streamed_end; start += STREAMED_ROWS) {
                k_pipeline.wait_until_full();
                v_pipeline.wait_until_full();
                wgmma_fence(scores, output, probabilities);
                issue_score_gemm<TYPE>(scores, q_tile, k_tile(), warp);
                issue_pv();
                wgmma_wait<1>(scores);
                release_k_and_softmax(start);
                wait_for_pv_and_release_v();
                UNROLLED_FOR(i, HEAD_DIM / 2) output[i] *= softmax.correction[i / 2 % 2];
                round_to_pairs(probabilities, scores, TYPE);
            }

            // The last tile's P · V.
            v_pipeline.wait_until_full();
            wgmma_fence(output, probabilities);
            issue_pv();
            wait_for_pv_and_release_v();
        }

        const int lane = reread_lane();
        const i64 first_statistic = params.first_statistic(block.queries, block.sample, block.resident_head);
        float row_scales[2];
        UNROLLED_FOR(h, 2) {
            const float2 stats = softmax.finish(h);
            row_scales[h] = stats.y * params.dropout.keep_scale;
            const int row = masks.warp_row + lane / 4 + 8 * h;
            if (row < block.resident_length && lane % 4 == 0)
                params.softmax_stats.as<float2>()[first_statistic + row] = stats;
        }
        result.store(params.output, output, row_scales);
    }

    DEVICE void run() {
        store_inverse_scale(block.hopper_params.emit);
        if (block.is_empty()) return;
        auto init_barriers = [&] {
            q_loaded.init(1);
            k_pipeline.init_barriers(1);
            v_pipeline.init_barriers(1);
        };
        auto produce_in_first_warp = [&](int warp) {
            if (warp == 0) produce();
        };
        specialize_warps(init_barriers, produce_in_first_warp, [&](int warp) { consume(warp); });
    }
};

// Under a causal mask the last queries have the most work, so their blocks start first.
#define FORWARD_KERNEL(name, dtype, head_dim, is_capped)                                          \
    HIGH_REGISTER_KERNEL(HOPPER_THREADS, outputs_##name, HopperAttention) {                       \
        ForwardKernel<dtype, head_dim, is_capped>{{params, blockIdx.x, LAST_TOKENS_FIRST}}.run(); \
    }
FOR_EACH_VARIANT(FORWARD_KERNEL)
