// What both passes of the multistage attention share: its tiles in shared memory, a warp's products, and the store.
//
// The structure is FlashAttention-2's, on mma.sync. A warp has one or two "row tiles" of 16 resident tokens. With two,
// each fragment that it reads from shared memory serves twice as many MMAs, but it needs twice the registers.
#pragma once
#include "attention_masks.cuh"
#include "attention_soft_cap.cuh"
#include "fp8.cuh"
#include "swizzled_tile.cuh"

template <Type TYPE_, int HEAD_DIM_, int WARPS, bool IS_CAPPED_ = false>
struct KernelShape {
    static constexpr Type TYPE = TYPE_;
    // A smaller head is padded with zeros.
    static constexpr int HEAD_DIM = HEAD_DIM_;
    static constexpr bool IS_CAPPED = IS_CAPPED_;
    static constexpr int THREADS = 32 * WARPS;
    static constexpr int ROW_TILES = RESIDENT_ROWS / 16 / WARPS;
    // A tile in shared memory has a row for each token.
    static constexpr int ROW_BYTES = 2 * HEAD_DIM;

    // The shuffle tells the assembler that all lanes have the same value.
    DEVICE static int first_row_tile() { return __shfl_sync(ALL_LANES, threadIdx.x / 32 * ROW_TILES, 0); }
};

// Copies one head of an input into tiles of ROWS tokens, one after another. What lies outside becomes zero.
template <class Shape, int ROWS>
struct HeadCopier {
    static constexpr int THREADS_PER_ROW = 8;
    // How far apart a thread's chunks are.
    static constexpr int ROW_STEP = Shape::THREADS / THREADS_PER_ROW;
    static constexpr int BYTE_STEP = THREADS_PER_ROW * CHUNK_BYTES;

    // Of this thread's first chunk.
    const u8* source;
    u32 offset_in_tile;
    u32 token_bytes;
    // From that chunk to the end of the tokens, and to the end of the head.
    int rows_left;
    int bytes_left;

    // It takes the positions from `start` up to `end`.
    DEVICE HeadCopier(const Heads& heads, int head, int head_dim, const Sequence& sequence, int start, int end)
        : token_bytes(in_register(2 * heads.token_stride * sequence.stride)) {
        const u32 row = threadIdx.x / THREADS_PER_ROW;
        const u32 chunk = threadIdx.x % THREADS_PER_ROW;
        source = heads.values.as<u8>() + 2 * heads.index(sequence.token(start + row), head) + chunk * CHUNK_BYTES;
        offset_in_tile = in_register(swizzled_offset<Shape::ROW_BYTES>(row, chunk));
        rows_left = end - start - row;
        bytes_left = 2 * head_dim - chunk * CHUNK_BYTES;
    }

    DEVICE void copy_next(u32 tile) {
        UNROLLED_FOR(i, ROWS / ROW_STEP) {
            UNROLLED_FOR(j, Shape::ROW_BYTES / BYTE_STEP) {
                cp_async_or_zero(tile + offset_in_tile + i * ROW_STEP * Shape::ROW_BYTES + j * BYTE_STEP,
                                 source + j * BYTE_STEP, i * ROW_STEP < rows_left && j * BYTE_STEP < bytes_left);
            }
            source += u64(token_bytes) * ROW_STEP;
        }
        rows_left -= ROWS;
    }
};

// A warp's rows of a resident tile, as the A operand of S or dP. They are read once if IS_IN_REGISTERS, and otherwise
// for each product.
template <class Shape, bool IS_IN_REGISTERS>
struct ResidentOperand {
    static constexpr int K_STEPS = Shape::HEAD_DIM / 16;
    FragmentLoader<Shape::ROW_BYTES, K_MAJOR, A_SIDE> loader;
    u32 tile;
    Fragment fragments[Shape::ROW_TILES][K_STEPS];

    // The tile must have arrived.
    DEVICE void prepare() {
        if (IS_IN_REGISTERS)
            UNROLLED_FOR(i, Shape::ROW_TILES)
                UNROLLED_FOR(k_step, K_STEPS) fragments[i][k_step] = loader.load(tile, i, k_step);
    }

    DEVICE Fragment at(int i, int k_step) const {
        return IS_IN_REGISTERS ? fragments[i][k_step] : loader.load(tile, i, k_step);
    }
};

// A warp's two kinds of product with a streamed tile. Each row tile's results are a run of the 16 x 8 tiles of
// `mma_sync`.
template <class Shape, int STREAMED_ROWS>
struct WarpProducts {
    static constexpr int ROW_TILES = Shape::ROW_TILES;
    using Scores = float[ROW_TILES][STREAMED_ROWS / 2];
    // The same in 16 bits. They are then already in the layout of an A operand.
    using RoundedScores = u32[ROW_TILES][STREAMED_ROWS / 4];
    using Result = float[ROW_TILES][Shape::HEAD_DIM / 2];

    FragmentLoader<Shape::ROW_BYTES, K_MAJOR, B_SIDE> along_head{0, 0};
    FragmentLoader<Shape::ROW_BYTES, MN_MAJOR, B_SIDE> along_tokens{0, 0};

    // Adds a product to 16 columns, from the `j`th 16 on.
    DEVICE static void multiply(float* sums, int j, const Fragment& a, const Fragment& b) {
        UNROLLED_FOR(half, 2)
            mma_sync<Shape::TYPE>(*reinterpret_cast<float (*)[4]>(sums + 8 * j + 4 * half), a, b, half);
    }

    // scores = resident · streamedᵀ, which gives S or dP.
    template <class Resident>
    DEVICE void compute_scores(Scores& scores, const Resident& resident, u32 streamed) const {
        UNROLLED_FOR(i, ROW_TILES)
            UNROLLED_FOR(e, STREAMED_ROWS / 2) scores[i][e] = 0;
        UNROLLED_FOR(k_step, Shape::HEAD_DIM / 16) {
            Fragment a[ROW_TILES];
            UNROLLED_FOR(i, ROW_TILES) a[i] = resident.at(i, k_step);
            UNROLLED_FOR(j, STREAMED_ROWS / 16) {
                const Fragment b = along_head.load(streamed, j, k_step);
                UNROLLED_FOR(i, ROW_TILES) multiply(scores[i], j, a[i], b);
            }
        }
    }

    DEVICE static void round(RoundedScores& rounded, const Scores& scores) {
        UNROLLED_FOR(i, ROW_TILES)
            UNROLLED_FOR(pair, STREAMED_ROWS / 4)
                rounded[i][pair] = narrow(scores[i][2 * pair], scores[i][2 * pair + 1], Shape::TYPE);
    }

    // Zeroes one row tile's scores for which `WarpMasks::dropout_bits` has set a bit.
    DEVICE static void drop(u32 (&rounded)[STREAMED_ROWS / 4], u32 dropped_bits) {
        UNROLLED_FOR(e, STREAMED_ROWS / 2)
            if (dropped_bits >> e & 1) rounded[e / 2] &= e % 2 ? 0xffff : 0xffff0000;
    }

    // result += weights · streamed, where the weights are P or dS.
    DEVICE void add_weighted(Result& result, const RoundedScores& weights, u32 streamed) const {
        UNROLLED_FOR(k_step, STREAMED_ROWS / 16)
            UNROLLED_FOR(j, Shape::HEAD_DIM / 16) {
                const Fragment b = along_tokens.load(streamed, j, k_step);
                UNROLLED_FOR(i, ROW_TILES) {
                    const u32* pairs = weights[i] + 4 * k_step;
                    multiply(result[i], j, {{{pairs[0], pairs[1]}, {pairs[2], pairs[3]}}}, b);
                }
            }
    }
};

// The same value, but the compiler takes it to change. So what a rare branch makes of it stays in that branch, and
// does not hold registers throughout the main loop.
DEVICE int unhoisted(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// This block's share, worked out again from its place. That frees the registers of all that the main loop does not
// need.
template <class Block>
DEVICE Block recomputed(const Block& block) {
    auto place = block.place;
    place.sample = unhoisted(place.sample);
    return {block.params, block.index, block.order, place};
}

// The masks of all of a warp's row tiles. A tile that none of them changes costs two comparisons.
template <int ROW_TILES, bool ARE_KEYS_RESIDENT, int STREAMED_ROWS>
struct RowTileMasks {
    const BlockShare<ARE_KEYS_RESIDENT, STREAMED_ROWS> block;
    const int first_row_tile;
    const int first_unchanged = at(ROW_TILES - 1).first_unchanged;
    const int last_unchanged = min(at(0).last_unchanged, at(ROW_TILES - 1).last_unchanged);

    DEVICE WarpMasks<ARE_KEYS_RESIDENT, STREAMED_ROWS> at(int i) const {
        return {block, unhoisted(first_row_tile) + i};
    }

    DEVICE void apply(float (&scores)[ROW_TILES][STREAMED_ROWS / 2], int query_head, int start) const {
        if (first_unchanged <= start && start <= last_unchanged) return;
        UNROLLED_FOR(i, ROW_TILES) at(i).apply(scores[i], unhoisted(query_head), start);
    }

    DEVICE bool has_dropout() const { return u32(block.params.dropout.threshold); }
    DEVICE u32 dropout_bits(int i, int query_head, int start) const {
        return at(i).dropout_bits(unhoisted(query_head), start);
    }
};

// Scales one row tile of a result and stores it. So that each lane stores 16 bytes at a time, it passes through its own
// rows of `staging`, a resident tile that the warp has finished with.
template <class Shape, bool ARE_KEYS_RESIDENT, int STREAMED_ROWS>
DEVICE void store_row_tile(const BlockShare<ARE_KEYS_RESIDENT, STREAMED_ROWS>& block, int row_tile,
                           const Heads& destination, int head_dim, const float (&values)[Shape::HEAD_DIM / 2],
                           const float (&row_scales)[2], u32 staging) {
    constexpr int CHUNKS_PER_ROW = Shape::ROW_BYTES / CHUNK_BYTES;
    const u32 lane = threadIdx.x % 32;
    auto chunk_address = [&](u32 row, u32 chunk) {
        return staging + 16 * row_tile * Shape::ROW_BYTES + swizzled_offset<Shape::ROW_BYTES>(row, chunk);
    };
    UNROLLED_FOR(chunk, CHUNKS_PER_ROW)
        UNROLLED_FOR(h, 2) {
            const float* pair = values + 4 * chunk + 2 * h;
            in_shared<u32>(chunk_address(lane / 4, chunk) + 8 * h * Shape::ROW_BYTES + lane % 4 * 4) =
                narrow(pair[0] * row_scales[h], pair[1] * row_scales[h], Shape::TYPE);
        }
    __syncwarp();

    constexpr int ROW_STEP = 32 / CHUNKS_PER_ROW;
    const Sequence& sequence = block.resident();
    const u32 chunk = lane % CHUNKS_PER_ROW;
    const int first_position = block.resident_start + 16 * row_tile;
    const int rows = 8 * chunk < head_dim ? min(16, block.resident_length - first_position) : 0;
    int row = lane / CHUNKS_PER_ROW;
    u16* target = destination.values.as<u16>() +
                  destination.index(sequence.token(first_position + row), block.resident_head) + 8 * chunk;
    ROLLED for (; row < rows; row += ROW_STEP, target += ROW_STEP * sequence.stride * destination.token_stride)
        __stwb(reinterpret_cast<uint4*>(target), load_shared_chunk(chunk_address(row, chunk)));
}
