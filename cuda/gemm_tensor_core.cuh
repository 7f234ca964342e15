// A multistage GEMM on mma.sync, for 16-bit and FP8 operands that are K-major or MN-major.
//
// A block of 2 x 4 warps takes 128 x 128 outputs, and each warp 64 x 32 of them. A stage holds 64 bytes along k, which
// is two k-steps of mma.sync. The build for sm_89 multiplies FP8 natively. The other widens it to f16 in registers,
// which is exact.
#pragma once
#include "gemm.cuh"
#include "tensor_core.cuh"

constexpr int MMA_TILE_SIZE = 128;
constexpr int MMA_STAGES = 3;
constexpr int STAGE_K_BYTES = 64;
constexpr int CHUNKS_PER_TILE = MMA_TILE_SIZE * STAGE_K_BYTES / 16;
constexpr bool HAS_NATIVE_FP8 = __CUDA_ARCH__ >= 890;

enum InputFormat { FLOAT16, BFLOAT16, FP8_PER_TENSOR, FP8_BLOCK_SCALED };

// A tile of A, and then one of B.
using MmaStage = uint4[2][CHUNKS_PER_TILE];

// How one operand's tile lies in shared memory: in the orientation of global memory, with its chunks swizzled.
template <int ELEMENT_BYTES, Major MAJOR>
struct OperandTile {
    static constexpr bool IS_K_MAJOR = MAJOR == K_MAJOR;
    static constexpr int CHUNKS_PER_ROW = (IS_K_MAJOR ? STAGE_K_BYTES : MMA_TILE_SIZE * ELEMENT_BYTES) / 16;
    // ldmatrix transposes bytes only in pairs. That leaves the even mn in one half of a fragment, and the odd in the
    // other.
    static constexpr bool IS_INTERLEAVED = ELEMENT_BYTES == 1 && !IS_K_MAJOR;

    // The swizzle gives different banks to the eight rows that ldmatrix reads together.
    DEVICE static int chunk_index(int row, int chunk) {
        const int swizzle = IS_K_MAJOR ? row >> 1 & 3 : IS_INTERLEAVED ? (row & 1) | (row >> 1 & 6) : row & 7;
        return row * CHUNKS_PER_ROW + (chunk ^ swizzle);
    }

    // Starts copying the tile from global memory. What lies outside the matrix becomes zero.
    DEVICE static void copy(uint4* tile, const Matrix& matrix, i64 mn_start, i64 k_start) {
        UNROLLED_FOR(pass, CHUNKS_PER_TILE / 256) {
            const int index = threadIdx.x + 256 * pass;
            const int row_in_tile = index / CHUNKS_PER_ROW;
            const int chunk = index % CHUNKS_PER_ROW;
            const i64 row = (IS_K_MAJOR ? mn_start : k_start) + row_in_tile;
            const i64 byte = (IS_K_MAJOR ? k_start : mn_start) * ELEMENT_BYTES + 16 * chunk;
            const int valid_bytes = row < matrix.rows ? count_within(matrix.columns * ELEMENT_BYTES - byte, 16) : 0;
            copy_chunk(tile + chunk_index(row_in_tile, chunk),
                       matrix.values.as<u8>() + (valid_bytes ? row * matrix.columns * ELEMENT_BYTES + byte : 0),
                       valid_bytes);
        }
    }

    // Loads 16 along mn from `mn` on, by the `k_step`th 32 bytes along k.
    DEVICE static Fragment load_fragment(const uint4* tile, int mn, int k_step) {
        const int lane = threadIdx.x % 32;
        const int row = lane % 8;
        const int mn_half = lane / 8 % 2;
        const int k_half = lane / 16;
        if (IS_K_MAJOR) return ldmatrix_x4<false>(tile + chunk_index(mn + 8 * mn_half + row, 2 * k_step + k_half));
        if (ELEMENT_BYTES == 2)
            return ldmatrix_x4<true>(tile + chunk_index(16 * k_step + 8 * k_half + row, mn / 8 + mn_half));

        // Each register gets two k by two mn. The permutation sorts two such registers into four k of one mn each.
        Fragment fragment = ldmatrix_x4<true>(
            tile + chunk_index(32 * k_step + 16 * k_half + row / 2 * 4 + 2 * mn_half + row % 2, mn / 16));
        UNROLLED_FOR(half, 2) {
            const u32 first = fragment.registers[half][0];
            const u32 second = fragment.registers[half][1];
            fragment.registers[half][0] = __byte_perm(first, second, 0x6420);
            fragment.registers[half][1] = __byte_perm(first, second, 0x7531);
        }
        return fragment;
    }

    // Which of a fragment's 16 along mn is the `index`th of that half.
    DEVICE static int mn_in_fragment(int mn_half, int index) {
        return IS_INTERLEAVED ? 2 * index + mn_half : 8 * mn_half + index;
    }

    // A scale's block is 1, 32 or 128 long on each axis, so shifts can divide. Along k it is never 1, so one scale
    // serves a whole k-step. The host refuses an axis that is too long for 32 bits.
    DEVICE static float block_scale(const Matrix& matrix, i64 mn, i64 k) {
        const u32 row = min(IS_K_MAJOR ? mn : k, matrix.rows - 1);
        const u32 column = min(IS_K_MAJOR ? k : mn, matrix.columns - 1);
        return matrix.scale_at(i64(row >> __popc(matrix.tile_rows - 1)) * matrix.scales_per_row +
                               (column >> __popc(matrix.tile_columns - 1)));
    }
};

// Half of the k of an FP8 fragment, as f16. This reorders k, but alike in A and B.
DEVICE Fragment widen_to_f16(const Fragment& fp8, int k_half, Codec codec) {
    Fragment f16;
    UNROLLED_FOR(mn_half, 2) {
        f16.registers[0][mn_half] = codec.to_halves(__byte_perm(fp8.registers[k_half][mn_half], 0, 0x1404));
        f16.registers[1][mn_half] = codec.to_halves(__byte_perm(fp8.registers[k_half][mn_half], 0, 0x3424));
    }
    return f16;
}

// Adds one k-step of FP8 to 16 x 32 outputs.
DEVICE void mma_fp8(float (&sums)[4][4], const Fragment& a, const Fragment (&b)[2], Codec a_codec, Codec b_codec) {
    if constexpr (!HAS_NATIVE_FP8) {
        UNROLLED_FOR(k_half, 2)
            UNROLLED_FOR(j, 4)
                mma_sync<F16>(sums[j], widen_to_f16(a, k_half, a_codec), widen_to_f16(b[j / 2], k_half, b_codec),
                              j % 2);
    } else if (a_codec.e4m3) {
        if (b_codec.e4m3)
            UNROLLED_FOR(j, 4) mma_sync<E4M3, E4M3>(sums[j], a, b[j / 2], j % 2);
        else
            UNROLLED_FOR(j, 4) mma_sync<E4M3, E5M2>(sums[j], a, b[j / 2], j % 2);
    } else {
        if (b_codec.e4m3)
            UNROLLED_FOR(j, 4) mma_sync<E5M2, E4M3>(sums[j], a, b[j / 2], j % 2);
        else
            UNROLLED_FOR(j, 4) mma_sync<E5M2, E5M2>(sums[j], a, b[j / 2], j % 2);
    }
}

// Computes the tile of D at `origin`.
template <InputFormat FORMAT, Major A_MAJOR, Major B_MAJOR>
DEVICE void mma_gemm(const Gemm& gemm, const TileOrigin<i64> origin, MmaStage* stages) {
    constexpr bool IS_FP8 = FORMAT == FP8_PER_TENSOR || FORMAT == FP8_BLOCK_SCALED;
    constexpr int ELEMENT_BYTES = IS_FP8 ? 1 : 2;
    constexpr int STAGE_K = STAGE_K_BYTES / ELEMENT_BYTES;
    using ATile = OperandTile<ELEMENT_BYTES, A_MAJOR>;
    using BTile = OperandTile<ELEMENT_BYTES, B_MAJOR>;

    const Matrix& a = gemm.a.matrix;
    const Matrix& b = gemm.b.matrix;
    const Codec a_codec(a.values.dtype);
    const Codec b_codec(b.values.dtype);
    // Widening E4M3 to f16 leaves it too small by a power of two, which this makes up for.
    const float widening_scale = IS_FP8 && !HAS_NATIVE_FP8 ? a_codec.halves_factor() * b_codec.halves_factor() : 1;

    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    const int warp_m = warp / 4 * 64;
    const int warp_n = warp % 4 * 32;
    // `sums[i][j][element]` is in row 16 * i + row_of(element) of the warp's outputs, and in column_of(j, element).
    auto row_of = [&](int element) { return ATile::mn_in_fragment(element / 2, lane / 4); };
    auto column_of = [&](int j, int element) {
        return j / 2 * 16 + BTile::mn_in_fragment(j % 2, lane % 4 * 2 + element % 2);
    };

    // The main loop. The copies run MMA_STAGES - 1 stages ahead of the multiplications.
    float sums[4][4][4]{};
    int stage = 0;
    ROLLED for (i64 copy_k = 0; copy_k < gemm.k + (MMA_STAGES - 1) * STAGE_K; copy_k += STAGE_K) {
        cp_async_wait<MMA_STAGES - 2>();
        __syncthreads();
        if (copy_k < gemm.k) {
            ATile::copy(stages[stage][0], a, origin.m, copy_k);
            BTile::copy(stages[stage][1], b, origin.n, copy_k);
        }
        cp_async_commit();

        // The next stage is the oldest. It is multiplied here, and refilled in the next iteration.
        stage = (stage + 1) % MMA_STAGES;
        i64 k = copy_k - (MMA_STAGES - 1) * STAGE_K;
        if (k < 0 || origin.m + warp_m >= gemm.m || origin.n + warp_n >= gemm.n) continue;
        ROLLED for (int k_step = 0; k_step < 2 && k < gemm.k; ++k_step, k += STAGE_K / 2) {
            Fragment b_fragments[2];
            float b_scales[4][2];
            UNROLLED_FOR(j, 2) b_fragments[j] = BTile::load_fragment(stages[stage][1], warp_n + 16 * j, k_step);
            if (FORMAT == FP8_BLOCK_SCALED)
                UNROLLED_FOR(j, 4)
                    UNROLLED_FOR(e, 2) b_scales[j][e] = BTile::block_scale(b, origin.n + warp_n + column_of(j, e), k);
            UNROLLED_FOR(i, 4) {
                const Fragment a_fragment = ATile::load_fragment(stages[stage][0], warp_m + 16 * i, k_step);
                if constexpr (!IS_FP8) {
                    UNROLLED_FOR(j, 4)
                        mma_sync<FORMAT == FLOAT16 ? F16 : BF16>(sums[i][j], a_fragment, b_fragments[j / 2], j % 2);
                } else if constexpr (FORMAT == FP8_PER_TENSOR && !HAS_NATIVE_FP8) {
                    mma_fp8(sums[i], a_fragment, b_fragments, a_codec, b_codec);
                } else {
                    // FP8 tensor cores keep few bits of their sum, so each k-step is promoted to the f32 total.
                    float partial[4][4]{};
                    float a_scales[2];
                    mma_fp8(partial, a_fragment, b_fragments, a_codec, b_codec);
                    if (FORMAT == FP8_BLOCK_SCALED)
                        UNROLLED_FOR(h, 2)
                            a_scales[h] = ATile::block_scale(a, origin.m + warp_m + 16 * i + row_of(2 * h), k);
                    UNROLLED_FOR(j, 4)
                        UNROLLED_FOR(e, 4)
                            sums[i][j][e] += FORMAT == FP8_BLOCK_SCALED
                                                 ? partial[j][e] * widening_scale * a_scales[e / 2] * b_scales[j][e % 2]
                                                 : partial[j][e];
                }
            }
        }
    }

    // The epilogue. Each warp passes its sums, 32 rows at a time, through a piece of the stages' memory, so that a lane
    // ends up with four consecutive values of one row.
    __syncthreads();
    // The stride keeps the rows that are written together on different banks.
    constexpr int STAGING_STRIDE = BTile::IS_INTERLEAVED && !ATile::IS_INTERLEAVED ? 48 : 40;
    auto staging = reinterpret_cast<float (*)[32][STAGING_STRIDE]>(stages)[warp];
    const float a_scale = FORMAT == FP8_PER_TENSOR ? widening_scale * a.scale_at(0) : 1;
    const float b_scale = FORMAT == FP8_PER_TENSOR ? b.scale_at(0) : 1;
    ROLLED for (int m_half = 0; m_half < 2 && origin.m + warp_m + 32 * m_half < gemm.m && origin.n + warp_n < gemm.n;
                ++m_half) {
        UNROLLED_FOR(i, 2)
            UNROLLED_FOR(h, 2) {
                auto sum = [&](int j, int e) { return m_half ? sums[2 + i][j][2 * h + e] : sums[i][j][2 * h + e]; };
                auto address = [&](int j) { return shared_address(&staging[16 * i + row_of(2 * h)][column_of(j, 0)]); };
                if (BTile::IS_INTERLEAVED)
                    UNROLLED_FOR(j, 2)
                        store_shared(address(2 * j),
                                     {sum(2 * j, 0), sum(2 * j + 1, 0), sum(2 * j, 1), sum(2 * j + 1, 1)});
                else
                    UNROLLED_FOR(j, 4) store_shared(address(j), sum(j, 0), sum(j, 1));
            }
        __syncwarp();
        ROLLED for (int row = lane / 8; row < 32; row += 4) {
            const float4 values = reinterpret_cast<float4&>(staging[row][lane % 8 * 4]);
            Quad quad{{values.x, values.y, values.z, values.w}};
            UNROLLED_FOR(e, 4) quad.at[e] = __fmul_rn(quad.at[e] * a_scale, b_scale);
            gemm.store_with_epilogue(origin.m + warp_m + 32 * m_half + row, origin.n + warp_n + lane % 8 * 4, 4, quad);
        }
        __syncwarp();
    }
}

// ALL_GEMM_KERNELS expands `GEMM_KERNEL(name, format, a_major, b_major)`, which the including file defines, for each
// kernel of this build. The build for sm_89 holds only those for FP8.
#define LINEAR_GEMM_KERNELS(name, format)                         \
    GEMM_KERNEL(name##_forward, format, K_MAJOR, K_MAJOR)         \
    GEMM_KERNEL(name##_input_gradient, format, K_MAJOR, MN_MAJOR) \
    GEMM_KERNEL(name##_weight_gradient, format, MN_MAJOR, MN_MAJOR)
#define FP8_GEMM_KERNELS LINEAR_GEMM_KERNELS(fp8, FP8_PER_TENSOR) LINEAR_GEMM_KERNELS(fp8_tiles, FP8_BLOCK_SCALED)
#if __CUDA_ARCH__ < 890
#define ALL_GEMM_KERNELS FP8_GEMM_KERNELS LINEAR_GEMM_KERNELS(f16, FLOAT16) LINEAR_GEMM_KERNELS(bf16, BFLOAT16)
#else
#define ALL_GEMM_KERNELS FP8_GEMM_KERNELS
#endif
