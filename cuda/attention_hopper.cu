// Attention's forward pass on sm_90a. As in FlashAttention-3, each tile's softmax overlaps the previous tile's P · V.
//
// Shared memory holds, in order: Q, the stages of K, the stages of V, and the barriers.
#include "attention_hopper_softmax.cuh"
#include "attention_hopper_store.cuh"
#include "attention_masks.cuh"

// As in src/kernels/attention/cuda/hopper.rs.
constexpr int STREAMED_ROWS = 128;
constexpr int STAGES = 2;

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

        float row_scales[2];
        softmax.finish(block, masks.warp_row, row_scales);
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
