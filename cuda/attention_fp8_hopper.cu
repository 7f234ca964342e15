// Attention's forward pass in FP8 on sm_90a. src/kernels/attention/fp8.rs defines what it computes.
//
// FP8 wgmma takes only K-major operands, so a first kernel transposes V. It also keeps just 13 bits of a sum, so each
// tile's P · V starts from zero and is then added to the output in f32.
//
// Shared memory holds, in order: Q, the stages of K, the stages of Vᵀ, the output on its way out, and the barriers.
#include "attention_fp8.cuh"
#include "attention_hopper_softmax.cuh"
#include "attention_hopper_store.cuh"
#include "attention_masks.cuh"

// As in src/kernels/attention/cuda/hopper_fp8.rs. A row of Vᵀ's tile is ROW_BYTES long.
constexpr int FP8_STREAMED_ROWS = 128;
constexpr int FP8_STAGES = 3;

struct TransposeValues {
    // Its `value` holds codes.
    Attention attention;
    // [heads, tiles, head_dim, FP8_STREAMED_ROWS]. Each sequence starts a new tile, and zeros fill its last.
    Array output;
    i64 tiles_per_head;
};

struct Fp8Attention {
    // Its inputs are codes, and its `value_map` is over the output of `transpose_values`.
    HopperAttention hopper;
    // What the codes of each input are multiplied by.
    Array query_scale;
    Array key_scale;
    Array value_scale;
    i64 tiles_per_head;
};

// A lane holds the scores of the keys 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16, with t = lane % 4. As wgmma's A operand
// those count as k = 4t to 4t + 3. So the keys of Vᵀ take that order, and the probabilities stay in their lanes.
DEVICE constexpr int key_at(int k) { return k / 4 * 2 + k % 2 + k / 2 % 2 * 8; }

// A block takes a tile of keys, and a thread four channels of 16 keys.
KERNEL(256, transpose_values, TransposeValues) {
    const Attention& attention = params.attention;
    const BlockShare</*ARE_KEYS_RESIDENT=*/true, FP8_STREAMED_ROWS> block{attention, blockIdx.x, FIRST_TOKENS_FIRST};
    const int channel = threadIdx.x % 32 * 4;
    if (block.is_empty() || channel >= attention.head_dim_v) return;

    const int first_key = threadIdx.x / 32 * 16;
    const u8* head = attention.value.values.as<u8>() + attention.value.column(block.resident_head) + channel;
    u32 words[4][4]{};
    UNROLLED_FOR(k, 16)
        if (const int position = block.resident_start + first_key + key_at(k); position < block.keys.length) {
            const u32 codes =
                *reinterpret_cast<const u32*>(head + block.keys.token(position) * attention.value.token_stride);
            UNROLLED_FOR(i, 4) words[i][k / 4] |= (codes >> 8 * i & 0xff) << k % 4 * 8;
        }

    const i64 tile = block.resident_head * params.tiles_per_head + block.resident_start / FP8_STREAMED_ROWS +
                     first_tile_of(attention.kv_layout, block.sample, block.keys, FP8_STREAMED_ROWS);
    u8* rows = params.output.as<u8>() + (tile * attention.head_dim_v + channel) * FP8_STREAMED_ROWS + first_key;
    UNROLLED_FOR(i, 4)
        __stwb(reinterpret_cast<uint4*>(rows + i * FP8_STREAMED_ROWS),
               {words[i][0], words[i][1], words[i][2], words[i][3]});
}

// Four E4M3 codes, the first in the lowest byte.
DEVICE u32 pack_e4m3(float first, float second, float third, float fourth) {
    u16 low;
    u16 high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(second), "f"(first));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(fourth), "f"(third));
    return u32(high) << 16 | low;
}

template <Type TYPE, int HEAD_DIM>
struct Fp8ForwardKernel {
    using Block = AttentionBlock</*ARE_KEYS_RESIDENT=*/false, FP8_STREAMED_ROWS>;
    // Every tile of codes has rows of 128 bytes, which `HeadTile` counts as one panel. With a head dimension of 64, the
    // second half of a row of Q or K is loaded but not read.
    using CodesTile = HeadTile<FP8_STREAMED_ROWS, PANEL_COLUMNS>;
    using OutputTile = HeadTile<RESIDENT_ROWS, HEAD_DIM>;

    const Fp8Attention& fp8_params;
    const Block block{fp8_params.hopper, blockIdx.x, LAST_TOKENS_FIRST};
    const Attention& params = block.params;
    const CodesTile q_tile{swizzle_aligned_memory()};
    const OutputTile output_tile{q_tile.next(1 + 2 * FP8_STAGES).address};
    const Mbarrier q_loaded{output_tile.next().address};
    Pipeline pipeline{q_loaded.address + 8, FP8_STAGES};

    DEVICE CodesTile k_tile() const { return q_tile.next(1 + pipeline.stage); }
    DEVICE CodesTile v_tile() const { return q_tile.next(1 + FP8_STAGES + pipeline.stage); }

    DEVICE void produce() {
        block.load(q_tile, {block.query(block.resident_head)}, block.resident_start, q_loaded);
        const int kv_head = block.resident_head / block.query_heads_per_kv_head;
        const InputHead key = block.key(kv_head);
        const int first_tile = kv_head * fp8_params.tiles_per_head +
                               first_tile_of(params.kv_layout, block.sample, block.keys, FP8_STREAMED_ROWS);
        ROLLED for (int start = block.streamed_begin; start < block.streamed_end; start += FP8_STREAMED_ROWS) {
            pipeline.wait_until_empty();
            if (elect_one()) {
                const Mbarrier barrier = pipeline.full_barrier();
                barrier.arrive_and_expect_tx(CodesTile::BYTES + HEAD_DIM * ROW_BYTES);
                key.load_by_tma(k_tile(), start, barrier);
                const int first_row = (first_tile + start / FP8_STREAMED_ROWS) * HEAD_DIM;
                tma_load(v_tile().address, fp8_params.hopper.value_map, barrier, 0, first_row);
            }
            pipeline.advance();
        }
    }

    // The softmax applies the scales of Q and K together with its own. It needs a product that is neither zero nor
    // infinite, and beyond these bounds the scores are all zero or overflow anyway.
    DEVICE float score_scale() const {
        const float scale = *fp8_params.query_scale.as<float>() * *fp8_params.key_scale.as<float>();
        return fminf(fmaxf(scale * params.softmax_scale, 1e-30f), 1e30f);
    }

    DEVICE void consume(int warp) {
        const WarpMasks<false, FP8_STREAMED_ROWS> masks{block, warp};
        const ResultStore<TYPE, HEAD_DIM, Block> result{block, output_tile, warp};
        OnlineSoftmax softmax(score_scale(), params.sinks ? params.sinks.get(block.resident_head) : -infinity());
        float output[HEAD_DIM / 2]{};

        q_loaded.wait(0);
        ROLLED for (int start = block.streamed_begin; start < block.streamed_end; start += FP8_STREAMED_ROWS) {
            float scores[FP8_STREAMED_ROWS / 2];
            pipeline.wait_until_full();
            wgmma_fence(scores);
            UNROLLED_FOR(k_step, HEAD_DIM / 32)
                wgmma_ss<E4M3, E4M3>(scores, q_tile.k_major(warp / 4 * 64), k_tile().k_major(), k_step, k_step > 0);
            wgmma_commit();
            wgmma_wait<0>(scores);

            masks.apply(scores, block.resident_head, start);
            softmax.add_tile(scores);
            float scales[2];
            UNROLLED_FOR(h, 2) scales[h] = probability_scale(softmax.row_max[h] * softmax.scale);
            UNROLLED_FOR(i, FP8_STREAMED_ROWS / 2) scores[i] *= scales[i / 2 % 2];
            if (masks.has_dropout()) {
                const u64 dropped_bits = masks.dropout_bits(block.resident_head, start);
                UNROLLED_FOR(i, FP8_STREAMED_ROWS / 2) scores[i] *= dropped_bits >> i & 1 ? 0.0f : 1.0f;
            }
            u32 probabilities[FP8_STREAMED_ROWS / 8];
            UNROLLED_FOR(i, FP8_STREAMED_ROWS / 8) {
                const float* p = scores + i / 2 * 8 + i % 2 * 2;
                probabilities[i] = pack_e4m3(p[0], p[1], p[4], p[5]);
            }

            float product[HEAD_DIM / 2];
            wgmma_fence(product, probabilities);
            wgmma_rs_e4m3(product, probabilities, v_tile().k_major());
            wgmma_commit();
            wgmma_wait<0>(product, probabilities);
            pipeline.empty_barrier().arrive_after_wgmma();
            pipeline.advance();
            UNROLLED_FOR(h, 2) scales[h] = reciprocal(scales[h]);
            UNROLLED_FOR(i, HEAD_DIM / 2)
                output[i] = fmaf(product[i], scales[i / 2 % 2], output[i] * softmax.correction[i / 2 % 2]);
        }

        float row_scales[2];
        softmax.finish(block, masks.warp_row, row_scales);
        UNROLLED_FOR(h, 2) row_scales[h] *= *fp8_params.value_scale.as<float>();
        result.store(params.output, output, row_scales);
    }

    DEVICE void run() {
        store_inverse_scale(block.hopper_params.emit);
        if (block.is_empty()) return;
        auto init_barriers = [&] {
            q_loaded.init(1);
            pipeline.init_barriers(1);
        };
        auto produce_in_first_warp = [&](int warp) {
            if (warp == 0) produce();
        };
        specialize_warps(init_barriers, produce_in_first_warp, [&](int warp) { consume(warp); });
    }
};

#define FP8_FORWARD_KERNEL(name, dtype, head_dim)                            \
    HIGH_REGISTER_KERNEL(HOPPER_THREADS, fp8_outputs_##name, Fp8Attention) { \
        Fp8ForwardKernel<dtype, head_dim>{params}.run();                     \
    }
FOR_EACH_TYPE_AND_HEAD_DIM(FP8_FORWARD_KERNEL)
