// What both passes of the sm_90a attention share: a block's share of the work, its loads, masks and dropout, and its
// store.
//
// A block has 128 resident tokens of one head, and each consumer warp computes 16 of their rows. attention.cuh defines
// the terms. Scores are held in the layout of accumulators (see `wgmma_ss`), with a column for each streamed token.
#pragma once
#include "attention.cuh"
#include "fp8.cuh"
#include "hopper.cuh"
#include "reductions.cuh"

// Both are as in src/kernels/attention/cuda/hopper.rs.
constexpr int RESIDENT_ROWS = 128;
// The rows and the columns of a TMA box.
constexpr int BOX_SIZE = 64;

struct HopperAttention {
    TensorMap query_map;
    TensorMap key_map;
    TensorMap value_map;
    // Empty in the forward pass.
    TensorMap grad_output_map;
    Attention attention;
    // If so, a map's row holds one position of all samples. Otherwise each sample of a batch has a plane.
    i64 is_sequence_first;
};

// ROWS tokens of one head in shared memory, as one panel for each 64 of HEAD_DIM.
template <int ROWS, int HEAD_DIM>
struct HeadTile {
    static constexpr int PANEL_BYTES = ROWS * ROW_BYTES;
    static constexpr int BYTES = HEAD_DIM / BOX_SIZE * PANEL_BYTES;
    u32 address;

    // As an operand whose k is the head dimension, from this row on.
    DEVICE SharedOperand<K_MAJOR> k_major(int first_row = 0) const {
        return {address + first_row * ROW_BYTES, PANEL_BYTES};
    }
    // As an operand whose k runs over the tokens.
    DEVICE SharedOperand<MN_MAJOR> mn_major() const { return {address, PANEL_BYTES}; }
};

// One head of an input, in both forms in which it may be read.
struct InputHead {
    const TensorMap& map;
    const Heads& heads;
    // Where it starts in a token.
    int column;

    DEVICE InputHead(const TensorMap& map, const Heads& heads, int head)
        : map(map), heads(heads), column(heads.column(head)) {}
};

// One block's resident tokens, and the streamed tokens that they meet.
template <bool ARE_KEYS_RESIDENT, int STREAMED_ROWS>
struct AttentionBlock {
    const HopperAttention& hopper_params;
    const Attention& params = hopper_params.attention;

    const u32 resident_heads = (ARE_KEYS_RESIDENT ? params.kv_layout : params.query_layout).heads;
    const u32 query_heads_per_kv_head = u32(params.query_layout.heads) / u32(params.kv_layout.heads);
    const u32 blocks_per_head =
        (u32((ARE_KEYS_RESIDENT ? params.kv_layout : params.query_layout).length) + RESIDENT_ROWS - 1) / RESIDENT_ROWS;
    const int resident_head = blockIdx.x / blocks_per_head % resident_heads;
    const int sample = blockIdx.x / blocks_per_head / resident_heads;
    // Under a causal mask the first keys and the last queries have the most work, so their blocks start first.
    const int resident_start =
        (ARE_KEYS_RESIDENT ? blockIdx.x % blocks_per_head : blocks_per_head - 1 - blockIdx.x % blocks_per_head) *
        RESIDENT_ROWS;

    const Sequence queries{params.query_layout, sample, params.samples, params.fault};
    const Sequence keys{params.kv_layout, sample, params.samples, params.fault};
    const int resident_length = ARE_KEYS_RESIDENT ? keys.length : queries.length;
    const int streamed_length = ARE_KEYS_RESIDENT ? queries.length : keys.length;

    // The resident token at position p has the streamed one at p + diagonal on its diagonal. Its window holds those
    // from p + min_offset to p + max_offset, inclusive.
    const int diagonal = (params.is_bottom_right ? keys.length - queries.length : 0) * (ARE_KEYS_RESIDENT ? -1 : 1);
    const int min_offset = diagonal - int(ARE_KEYS_RESIDENT ? params.window_right : params.window_left);
    const int max_offset = diagonal + int(ARE_KEYS_RESIDENT ? params.window_left : params.window_right);
    // The streamed tokens that the block needs, from the start of a tile on.
    const int streamed_begin = max(0, resident_start + min_offset) / STREAMED_ROWS * STREAMED_ROWS;
    const int streamed_end = min(streamed_length, resident_start + RESIDENT_ROWS + max_offset);

    // Starts TMA on a tile of the resident side.
    template <int HEAD_DIM>
    DEVICE void load_resident(HeadTile<RESIDENT_ROWS, HEAD_DIM> tile, InputHead input, Mbarrier barrier) const {
        load_by_tma(tile, input, ARE_KEYS_RESIDENT, resident_start, barrier);
    }

    template <int ROWS, int HEAD_DIM>
    DEVICE void load_by_tma(HeadTile<ROWS, HEAD_DIM> tile, InputHead input, bool is_kv, int position,
                            Mbarrier barrier) const {
        const SequenceLayout& layout = is_kv ? params.kv_layout : params.query_layout;
        const int column =
            (hopper_params.is_sequence_first ? sample * int(input.heads.token_stride) : 0) + input.column;
        const int row = position + (layout.cu_seqlens ? int((is_kv ? keys : queries).first_token) : 0);
        const int plane = hopper_params.is_sequence_first || layout.cu_seqlens ? 0 : sample;
        UNROLLED_FOR(panel, HEAD_DIM / BOX_SIZE)
            UNROLLED_FOR(box, ROWS / BOX_SIZE)
                tma_load(tile.address + panel * tile.PANEL_BYTES + box * BOX_SIZE * ROW_BYTES, input.map, barrier,
                         column + panel * BOX_SIZE, row + box * BOX_SIZE, plane);
    }

    // Starts cp.async on the streamed tokens from `start` on, with zeros past the end of their packed document.
    template <int HEAD_DIM>
    DEVICE void load_with_zero_fill(HeadTile<STREAMED_ROWS, HEAD_DIM> tile, InputHead input, int start) const {
        constexpr int CHUNKS_PER_ROW = HEAD_DIM / 8;
        const int lane = threadIdx.x % 32;
        const int chunk = lane % CHUNKS_PER_ROW;
        const i64 token_bytes = 2 * input.heads.token_stride;
        const u8* source = input.heads.values.as<u8>() +
                           ((ARE_KEYS_RESIDENT ? queries : keys).first_token + start) * token_bytes + 2 * input.column +
                           16 * chunk;
        ROLLED for (int row = lane / CHUNKS_PER_ROW; row < STREAMED_ROWS; row += 32 / CHUNKS_PER_ROW) {
            const bool is_inside = start + row < streamed_length;
            cp_async_chunk(tile.address + chunk / 8 * tile.PANEL_BYTES + row * ROW_BYTES + 16 * (chunk % 8 ^ row % 8),
                           source + (is_inside ? row * token_bytes : 0), is_inside ? 16 : 0);
        }
    }

    // Fills the pipeline's current stage, which starts at `first_tile`, with a tile of each tensor. The whole warp must
    // call it.
    //
    // TMA would fill up a packed document's last tile with the next document's tokens. Their probability is zero, but
    // zero times NaN is NaN, so that tile is loaded by cp.async instead.
    template <int HEAD_DIM, int COUNT>
    DEVICE void load_streamed(const Pipeline& pipeline, HeadTile<STREAMED_ROWS, HEAD_DIM> first_tile,
                              const InputHead (&inputs)[COUNT], int start) const {
        auto tile = [&](int index) {
            return HeadTile<STREAMED_ROWS, HEAD_DIM>{first_tile.address + index * first_tile.BYTES};
        };
        pipeline.wait_until_empty();
        if (params.query_layout.cu_seqlens && start + STREAMED_ROWS > streamed_length) {
            UNROLLED_FOR(index, COUNT) load_with_zero_fill(tile(index), inputs[index], start);
            cp_async_commit();
            cp_async_wait<0>();
            fence_proxy_async();
            pipeline.full_barrier().sync_warp_and_arrive();
            return;
        }
        // Unchecked: a lane that fell a whole round behind the first would wait for a phase that has passed. The
        // interpreter keeps a warp's lanes in step.
        __syncwarp();
        if (threadIdx.x == 0) {
            pipeline.full_barrier().arrive_and_expect_tx(COUNT * first_tile.BYTES);
            UNROLLED_FOR(index, COUNT)
                load_by_tma(tile(index), inputs[index], !ARE_KEYS_RESIDENT, start, pipeline.full_barrier());
        }
    }

    // How many columns `scores[i]` lies after this thread's first score.
    DEVICE static constexpr int column_offset(int i) { return i / 4 * 8 + i % 2; }

    // Adds ALiBi to `scores`, which do not have the softmax scale yet. Then sets those to minus infinity that are
    // outside the sequences or the window, or that a mask hides.
    DEVICE void apply_alibi_and_masks(float (&scores)[STREAMED_ROWS / 2], int warp, int query_head, int start) const {
        const int lane = threadIdx.x % 32;
        const int warp_row = resident_start + 16 * warp;
        const int row = warp_row + lane / 4;
        const int column = start + lane % 4 * 2;
        if (params.alibi_slopes) {
            const float slope = params.alibi_slopes.as<float>()[query_head] * reciprocal(params.softmax_scale);
            const float distance = column - row - diagonal;
            UNROLLED_FOR(i, STREAMED_ROWS / 2)
                scores[i] = fmaf(-slope, fabsf(distance + (column_offset(i) - i / 2 % 2 * 8)), scores[i]);
        }

        // Only a tile that crosses an edge of the window or of a sequence needs a test for each score.
        if (start < warp_row + 15 + min_offset ||
            start + STREAMED_ROWS > min(streamed_length, warp_row + max_offset + 1) ||
            warp_row + 16 > resident_length) {
            UNROLLED_FOR(h, 2) {
                const int position = row + 8 * h;
                const int first_visible = position + min_offset - column;
                const int last_visible =
                    position < resident_length ? min(streamed_length - 1, position + max_offset) - column : -1;
                UNROLLED_FOR(i, STREAMED_ROWS / 2)
                    if (i / 2 % 2 == h && (column_offset(i) < first_visible || column_offset(i) > last_visible))
                        scores[i] = -infinity();
            }
        }

        if (!params.masks[0].values) return;
        u64 masked_bits = 0;
        ROLLED for (int i = 0; i < STREAMED_ROWS / 2; ++i) {
            const int resident_position = row + i / 2 % 2 * 8;
            const int streamed_position = column + column_offset(i);
            if (resident_position < resident_length && streamed_position < streamed_length) {
                const int query = ARE_KEYS_RESIDENT ? streamed_position : resident_position;
                const int key = ARE_KEYS_RESIDENT ? resident_position : streamed_position;
                masked_bits |= u64(params.is_masked(sample, query_head, query, key)) << i;
            }
        }
        UNROLLED_FOR(i, STREAMED_ROWS / 2)
            if (masked_bits >> i & 1) scores[i] = -infinity();
    }

    // Bit i is set if dropout removes `scores[i]`.
    //
    // One value of the random counter decides for eight keys, whose scores lie in different lanes. So each counter is
    // computed by one lane, and the lanes then exchange their decisions.
    DEVICE u64 dropout_bits(int warp, int query_head, int start) const {
        const u32 lane = threadIdx.x % 32;
        const u32 warp_row = resident_start + 16 * warp;
        const u32 step = params.dropout_rng.read_step();
        const u32 stream =
            (params.first_global_sample + sample) * params.global_heads + params.first_global_head + query_head;

        // One byte for each of this lane's counters.
        u64 decisions = 0;
        ROLLED for (u32 i = 0; i < STREAMED_ROWS / 16; ++i) {
            const u32 query = ARE_KEYS_RESIDENT ? start + 2 * lane + i % 2 : warp_row + lane / 4 + i % 2 * 8;
            const u32 key_group = ARE_KEYS_RESIDENT ? warp_row / 8 + i / 2 : start / 8 + i / 2 * 4 + lane % 4;
            const uint4 random = params.dropout_rng.words(query, key_group, stream, step);
            u32 byte = 0;
            UNROLLED_FOR(key, 8) byte |= u32(PhiloxState::decision(random, key) < u32(params.dropout.threshold)) << key;
            decisions |= u64(byte) << 8 * i;
        }

        u64 bits = 0;
        if constexpr (ARE_KEYS_RESIDENT) {
            UNROLLED_FOR(j, 8) {
                const u32 received = __shfl_sync(ALL_LANES, u32(decisions), 4 * j + lane % 4) >> lane / 4 & 0x01010101;
                // The multiplication moves bit 8n to bit 24 + n.
                bits |= u64(received * 0x01020408 >> 24 & 15) << 4 * j;
            }
        } else {
            UNROLLED_FOR(sender, 4) {
                const u64 received = __shfl_sync(ALL_LANES, decisions, (lane & ~3) + sender) >> lane % 4 * 2;
                UNROLLED_FOR(i, STREAMED_ROWS / 16)
                    bits |= (received >> 8 * i & 3) << (16 * (i / 2) + 4 * sender + i % 2 * 2);
            }
        }
        return bits;
    }

    // Scales a warp's 16 rows of a result and stores them. So that each lane stores 16 bytes at a time, they pass
    // through the warp's own rows of `staging`, a resident tile that it has finished with.
    template <Type TYPE, int HEAD_DIM>
    DEVICE void store_result(const Heads& destination, float (&values)[HEAD_DIM / 2], const float (&row_scales)[2],
                             HeadTile<RESIDENT_ROWS, HEAD_DIM> staging, int warp) const {
        const u32 lane = threadIdx.x % 32;
        const u32 warp_address = staging.address + 16 * warp * ROW_BYTES;
        UNROLLED_FOR(i, HEAD_DIM / 2) values[i] *= row_scales[i / 2 % 2];
        UNROLLED_FOR(panel, HEAD_DIM / BOX_SIZE)
            stmatrix_16x64(warp_address + panel * staging.PANEL_BYTES, values + 32 * panel, TYPE);
        __syncwarp();
        u16* head_start = destination.values.as<u16>() + destination.column(resident_head);
        ROLLED for (int row = lane / 8; row < min(16, resident_length - resident_start - 16 * warp); row += 4) {
            const i64 token = (ARE_KEYS_RESIDENT ? keys : queries).token(resident_start + 16 * warp + row);
            UNROLLED_FOR(panel, HEAD_DIM / BOX_SIZE) {
                uint4 chunk;
                asm volatile(
                    "ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                    : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
                    : "r"(warp_address + panel * staging.PANEL_BYTES + row * ROW_BYTES + 16 * (lane % 8 ^ row % 8))
                    : "memory");
                __stwb(reinterpret_cast<uint4*>(head_start + token * destination.token_stride + panel * BOX_SIZE) +
                           lane % 8,
                       chunk);
            }
        }
    }
};

// Issues and commits `d = resident · streamedᵀ` for the 64 rows of this warp's warpgroup. It gives S or dP.
template <Type TYPE, int HEAD_DIM, int STREAMED_ROWS>
DEVICE void issue_score_gemm(float (&d)[STREAMED_ROWS / 2], HeadTile<RESIDENT_ROWS, HEAD_DIM> resident,
                             HeadTile<STREAMED_ROWS, HEAD_DIM> streamed, int warp) {
    UNROLLED_FOR(k_step, HEAD_DIM / 16)
        wgmma_ss<TYPE, TYPE>(d, resident.k_major(warp / 4 * 64), streamed.k_major(), k_step, k_step > 0);
    wgmma_commit();
}

// Expands `DEFINE(name, type, head_dim)` for each type and head dimension that has kernels.
#define FOR_EACH_TYPE_AND_HEAD_DIM(DEFINE) \
    DEFINE(bfloat16_64, BF16, 64)          \
    DEFINE(bfloat16_128, BF16, 128) DEFINE(float16_64, F16, 64) DEFINE(float16_128, F16, 128)
