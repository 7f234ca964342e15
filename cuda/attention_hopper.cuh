// What all attention kernels for sm_90a share: their argument, and a block's loads.
//
// A block has 128 resident tokens of one head, and each consumer warp computes 16 of their rows. attention.cuh defines
// the terms. Scores are held in the layout of accumulators (see `wgmma_ss`), with a column for each streamed token.
#pragma once
#include "attention_block.cuh"
#include "attention_soft_cap.cuh"
#include "emit.cuh"
#include "hopper.cuh"

// The columns of a TMA box, as in src/kernels/attention/cuda/hopper.rs. Its rows are those of the tile that it fills.
constexpr int PANEL_COLUMNS = 64;

struct HopperAttention {
    TensorMap query_map;
    TensorMap key_map;
    TensorMap value_map;
    // Empty in the forward pass.
    TensorMap grad_output_map;
    // A result's `values` are absent if only its cast is wanted.
    Attention attention;
    // The cast, the amax and the column sums of the tensor that holds the kernel's results.
    Emit emit;
    // If so, a map's row holds one position of all samples. Otherwise each sample of a batch has a plane.
    i64 is_sequence_first;
};

// ROWS tokens of one head in shared memory, as one panel for each 64 of HEAD_DIM.
template <int ROWS, int HEAD_DIM>
struct HeadTile {
    static constexpr int PANEL_BYTES = ROWS * ROW_BYTES;
    static constexpr int BYTES = HEAD_DIM / PANEL_COLUMNS * PANEL_BYTES;
    u32 address;

    // The tile that lies this many tiles further on.
    DEVICE HeadTile next(u32 tiles = 1) const { return {address + tiles * BYTES}; }

    // The `chunk`th 16 bytes of a row.
    DEVICE u32 chunk_address(u32 row, u32 chunk) const {
        return address + chunk / 8 * PANEL_BYTES + row * ROW_BYTES + 16 * (chunk % 8 ^ row % 8);
    }

    // As an operand whose k is the head dimension, from this row on.
    DEVICE SharedOperand<K_MAJOR> k_major(int first_row = 0) const {
        return {address + first_row * ROW_BYTES, PANEL_BYTES};
    }
    // As an operand whose k runs over the tokens, from this panel on.
    DEVICE SharedOperand<MN_MAJOR> mn_major(int first_panel = 0) const {
        return {address + first_panel * PANEL_BYTES, PANEL_BYTES};
    }

    // Stores a warp's 16 rows, which are pairs of 16-bit values in the layout of accumulators.
    DEVICE void store_rows(int warp, const u32 (&pairs)[HEAD_DIM / 4]) const {
        const u32 first_address = fragment_row_address(address + 16 * warp * ROW_BYTES, 0);
        UNROLLED_FOR(i, HEAD_DIM / 16)
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                             (first_address ^ 32 * (i % 4)) + i / 4 * PANEL_BYTES),
                         "r"(pairs[4 * i]), "r"(pairs[4 * i + 1]), "r"(pairs[4 * i + 2]), "r"(pairs[4 * i + 3])
                         : "memory");
    }
};

// One head of one sequence of an input, in both forms in which it may be read.
struct InputHead {
    const TensorMap& map;
    const Heads& heads;
    // Where the head starts in the map. Only packed documents start past its first row.
    int column;
    int first_row;
    int plane;
    int length;

    // Starts TMA on the tokens from `start` on.
    template <int ROWS, int HEAD_DIM>
    DEVICE void load_by_tma(HeadTile<ROWS, HEAD_DIM> tile, int start, Mbarrier barrier) const {
        UNROLLED_FOR(panel, HEAD_DIM / PANEL_COLUMNS)
            tma_load(tile.address + panel * tile.PANEL_BYTES, map, barrier, column + panel * PANEL_COLUMNS,
                     first_row + start, plane);
    }

    // Starts cp.async on them, with zeros past the end of their packed document.
    template <int ROWS, int HEAD_DIM>
    DEVICE void load_with_zero_fill(HeadTile<ROWS, HEAD_DIM> tile, int start) const {
        constexpr int CHUNKS_PER_ROW = HEAD_DIM / 8;
        const u32 lane = reread_lane();
        const u32 chunk = lane % CHUNKS_PER_ROW;
        const u16* source = heads.values.as<u16>() + (first_row + start) * heads.token_stride + column + 8 * chunk;
        ROLLED for (int row = lane / CHUNKS_PER_ROW; row < ROWS; row += 32 / CHUNKS_PER_ROW) {
            const bool is_inside = start + row < length;
            cp_async_chunk(tile.chunk_address(row, chunk),
                           reinterpret_cast<const u8*>(source + (is_inside ? row * heads.token_stride : 0)),
                           is_inside ? 16 : 0);
        }
    }
};

// A block's share, and its loads.
template <bool ARE_KEYS_RESIDENT, int STREAMED_ROWS>
struct AttentionBlock : BlockShare<ARE_KEYS_RESIDENT, STREAMED_ROWS> {
    using Share = BlockShare<ARE_KEYS_RESIDENT, STREAMED_ROWS>;
    using Share::is_packed;
    using Share::keys;
    using Share::params;
    using Share::queries;
    using Share::sample;
    const HopperAttention& hopper_params;

    DEVICE AttentionBlock(const HopperAttention& hopper_params, u32 index, BlockOrder order)
        : Share{hopper_params.attention, index, order}, hopper_params(hopper_params) {}

    DEVICE InputHead input(const TensorMap& map, const Heads& heads, const Sequence& sequence, int head) const {
        const bool has_planes = !hopper_params.is_sequence_first && !is_packed();
        const int sample_column = hopper_params.is_sequence_first ? sample * int(heads.token_stride) : 0;
        return {map,
                heads,
                sample_column + int(heads.column(head)),
                is_packed() ? int(sequence.first_token) : 0,
                has_planes ? sample : 0,
                sequence.length};
    }
    DEVICE InputHead query(int head) const { return input(hopper_params.query_map, params.query, queries, head); }
    DEVICE InputHead key(int head) const { return input(hopper_params.key_map, params.key, keys, head); }
    DEVICE InputHead value(int head) const { return input(hopper_params.value_map, params.value, keys, head); }
    DEVICE InputHead grad_output(int head) const {
        return input(hopper_params.grad_output_map, params.grad_output, queries, head);
    }

    // Fills a tile for each input, from `first_tile` on, and arrives once at `barrier`. The whole warp must call it.
    template <int ROWS, int HEAD_DIM, int COUNT>
    DEVICE void load(HeadTile<ROWS, HEAD_DIM> first_tile, const InputHead (&inputs)[COUNT], int start,
                     Mbarrier barrier) const {
        if (elect_one()) {
            barrier.arrive_and_expect_tx(COUNT * first_tile.BYTES);
            UNROLLED_FOR(i, COUNT) inputs[i].load_by_tma(first_tile.next(i), start, barrier);
        }
    }

    // The same for tiles whose tokens are summed over.
    //
    // TMA would fill up a packed document's last tile with the next document's tokens. Their probability is zero, but
    // zero times NaN is NaN, so that tile is loaded by cp.async instead.
    template <int ROWS, int HEAD_DIM, int COUNT>
    DEVICE void load_within_document(HeadTile<ROWS, HEAD_DIM> first_tile, const InputHead (&inputs)[COUNT], int start,
                                     Mbarrier barrier) const {
        if (start + ROWS <= inputs[0].length || !is_packed()) return load(first_tile, inputs, start, barrier);
        UNROLLED_FOR(i, COUNT) inputs[i].load_with_zero_fill(first_tile.next(i), start);
        cp_async_commit();
        cp_async_wait<0>();
        fence_proxy_async();
        barrier.sync_warp_and_arrive();
    }
};

// Has one thread call `init_barriers()`. Then each producer warp calls `produce(warp)` and each consumer warp
// `consume(warp)`, where both count from zero.
template <class InitBarriers, class Produce, class Consume>
DEVICE void specialize_warps(InitBarriers init_barriers, Produce produce, Consume consume) {
    if (threadIdx.x == 0) {
        init_barriers();
        fence_proxy_async();
    }
    __syncthreads();
    if (const int warp = uniform_warp_index(); warp >= PRODUCER_WARPS) {
        warpgroup_reg_alloc<232>();
        consume(warp - PRODUCER_WARPS);
    } else {
        warpgroup_reg_dealloc<40>();
        produce(warp);
    }
}

// Like __syncthreads, for the warps that compute rows.
DEVICE void sync_consumer_warps() { asm volatile("bar.sync 1, %0;" ::"n"(32 * CONSUMER_WARPS) : "memory"); }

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

// Expands `DEFINE(name, type, head_dim, is_capped)` for those, and for the ones that also have kernels with a soft cap.
#define FOR_EACH_VARIANT(DEFINE)                 \
    DEFINE(bfloat16_64, BF16, 64, false)         \
    DEFINE(bfloat16_128, BF16, 128, false)       \
    DEFINE(float16_64, F16, 64, false)           \
    DEFINE(float16_128, F16, 128, false)         \
    DEFINE(bfloat16_128_capped, BF16, 128, true) \
    DEFINE(float16_128_capped, F16, 128, true)
