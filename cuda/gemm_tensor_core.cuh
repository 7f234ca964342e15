// A pipelined GEMM on 16-bit and FP8 operands, each stored either way round.
//
// A block of 2 x 4 warps takes 128 x 128 outputs, and 64 bytes of depth per stage. Built for sm_89 it multiplies FP8
// natively. Otherwise it widens FP8 to f16 in registers, which is exact.
#pragma once
#include "gemm.cuh"
#include "tensor_core.cuh"

constexpr int SIZE = 128, STAGE_DEPTH_BYTES = 64, STAGES = 3, CHUNKS = SIZE * STAGE_DEPTH_BYTES / 16;
constexpr bool NATIVE_FP8 = __CUDA_ARCH__ >= 890;

enum Kind { HALVES, BRAIN_HALVES, FP8_PER_TENSOR, FP8_TILES };

// One operand's stage, in 16-byte chunks, as it lies in global memory.
template <int BYTES, bool ROWWISE>
struct Tile {
    static constexpr int CHUNKS_PER_ROW = (ROWWISE ? STAGE_DEPTH_BYTES : SIZE * BYTES) / 16;
    // Transposing bytes as pairs leaves a fragment with the even lines in one half and the odd ones in the other.
    static constexpr bool ALTERNATES = BYTES == 1 && !ROWWISE;

    // The eight rows that one fragment load reads together get different banks.
    DEVICE static int place(int row, int chunk) {
        return row * CHUNKS_PER_ROW + (chunk ^ (ROWWISE      ? row >> 1 & 3
                                                : ALTERNATES ? (row & 1) | (row >> 1 & 6)
                                                             : row & 7));
    }

    DEVICE static void copy(uint4* tile, const Matrix& matrix, i64 line, i64 depth) {
        EACH(turn, CHUNKS / 256) {
            int index = threadIdx.x + 256 * turn, down = index / CHUNKS_PER_ROW, chunk = index % CHUNKS_PER_ROW;
            i64 row = (ROWWISE ? line : depth) + down, byte = (ROWWISE ? depth : line) * BYTES + 16 * chunk;
            int valid = row < matrix.rows ? clamped(matrix.columns * BYTES - byte, 16) : 0;
            copy_chunk(tile + place(down, chunk),
                       matrix.values.as<u8>() + (valid ? row * matrix.columns * BYTES + byte : 0), valid);
        }
    }

    // 16 lines from `line` on, at the `step`th 32 bytes of depth.
    DEVICE static Fragment load(const uint4* tile, int line, int step) {
        int lane = threadIdx.x % 32, row = lane % 8, low = lane / 8 % 2, high = lane / 16;
        if (ROWWISE) return load_fragment<false>(tile + place(line + 8 * low + row, 2 * step + high));
        if (BYTES == 2) return load_fragment<true>(tile + place(16 * step + 8 * high + row, line / 8 + low));
        Fragment f =
            load_fragment<true>(tile + place(32 * step + 16 * high + row / 2 * 4 + 2 * low + row % 2, line / 16));
        EACH(half, 2) {
            u32 first = f.at[half][0], second = f.at[half][1];
            f.at[half][0] = __byte_perm(first, second, 0x6420), f.at[half][1] = __byte_perm(first, second, 0x7531);
        }
        return f;
    }

    DEVICE static int line_in_fragment(int half, int index) { return ALTERNATES ? 2 * index + half : 8 * half + index; }

    // Tiles are 1, 32 or 128 long. Along the depth they are never 1.
    DEVICE static float scale(const Matrix& matrix, i64 line, i64 depth) {
        i64 row = min(ROWWISE ? line : depth, matrix.rows - 1),
            column = min(ROWWISE ? depth : line, matrix.columns - 1);
        return matrix.scale_at((row >> __popc(matrix.tile_rows - 1)) * matrix.scales_per_row +
                               (column >> __popc(matrix.tile_columns - 1)));
    }
};

// One half of the depth of FP8 codes, as f16. Both operands reorder the depth alike.
DEVICE Fragment widened(const Fragment& codes, int half, Codec codec) {
    Fragment f;
    EACH(lines, 2) {
        f.at[0][lines] = codec.to_halves(__byte_perm(codes.at[half][lines], 0, 0x1404));
        f.at[1][lines] = codec.to_halves(__byte_perm(codes.at[half][lines], 0, 0x3424));
    }
    return f;
}

// Adds 16 x 32 outputs over 32 codes of depth.
DEVICE void multiply_codes(float (&sums)[4][4], const Fragment& a, const Fragment (&b)[2], Codec left, Codec right) {
    if constexpr (!NATIVE_FP8) {
        EACH(half, 2)
            EACH(j, 4) multiply<F16>(sums[j], widened(a, half, left), widened(b[j / 2], half, right), j % 2);
    } else if (left.e4m3) {
        if (right.e4m3)
            EACH(j, 4) multiply<E4M3, E4M3>(sums[j], a, b[j / 2], j % 2);
        else
            EACH(j, 4) multiply<E4M3, E5M2>(sums[j], a, b[j / 2], j % 2);
    } else {
        if (right.e4m3)
            EACH(j, 4) multiply<E5M2, E4M3>(sums[j], a, b[j / 2], j % 2);
        else
            EACH(j, 4) multiply<E5M2, E5M2>(sums[j], a, b[j / 2], j % 2);
    }
}

template <Kind KIND, bool LEFT_ROWWISE, bool RIGHT_ROWWISE>
DEVICE void gemm(const Gemm& a, const longlong2 corner, uint4 (*stages)[2][CHUNKS]) {
    constexpr int BYTES = KIND >= FP8_PER_TENSOR ? 1 : 2, STAGE_DEPTH = STAGE_DEPTH_BYTES / BYTES;
    using Left = Tile<BYTES, LEFT_ROWWISE>;
    using Right = Tile<BYTES, RIGHT_ROWWISE>;
    const Matrix &left = a.left.matrix, &right = a.right.matrix;
    const Codec left_codec(left.values.type), right_codec(right.values.type);
    const float widening = BYTES == 1 && !NATIVE_FP8 ? left_codec.halves_factor() * right_codec.halves_factor() : 1;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_row = warp / 4 * 64, first_column = warp % 4 * 32;
    auto row_of = [&](int element) { return Left::line_in_fragment(element / 2, lane / 4); };
    auto column_of = [&](int j, int element) {
        return j / 2 * 16 + Right::line_in_fragment(j % 2, lane % 4 * 2 + element % 2);
    };

    float sums[4][4][4]{};
    int writing = 0;
    ROLLED for (i64 ahead = 0; ahead < a.depth + (STAGES - 1) * STAGE_DEPTH; ahead += STAGE_DEPTH) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        if (ahead < a.depth) {
            Left::copy(stages[writing][0], left, corner.x, ahead);
            Right::copy(stages[writing][1], right, corner.y, ahead);
        }
        commit_copies();
        writing = (writing + 1) % STAGES;
        i64 depth = ahead - (STAGES - 1) * STAGE_DEPTH;
        if (depth < 0 || corner.x + first_row >= a.rows || corner.y + first_column >= a.columns) continue;
        ROLLED for (int step = 0; step < 2 && depth < a.depth; ++step, depth += STAGE_DEPTH / 2) {
            Fragment b[2];
            float of_columns[4][2];
            EACH(j, 2) b[j] = Right::load(stages[writing][1], first_column + 16 * j, step);
            if (KIND == FP8_TILES)
                EACH(j, 4)
                    EACH(e, 2) of_columns[j][e] = Right::scale(right, corner.y + first_column + column_of(j, e), depth);
            EACH(i, 4) {
                Fragment fragment = Left::load(stages[writing][0], first_row + 16 * i, step);
                if constexpr (BYTES == 2) {
                    EACH(j, 4) multiply<KIND == HALVES ? F16 : BF16>(sums[i][j], fragment, b[j / 2], j % 2);
                } else if constexpr (KIND == FP8_PER_TENSOR && !NATIVE_FP8) {
                    multiply_codes(sums[i], fragment, b, left_codec, right_codec);
                } else {
                    // FP8 tensor cores keep few bits of their sum, so each step's joins the total in f32.
                    float partial[4][4]{}, of_rows[2];
                    multiply_codes(partial, fragment, b, left_codec, right_codec);
                    if (KIND == FP8_TILES)
                        EACH(h, 2) of_rows[h] = Left::scale(left, corner.x + first_row + 16 * i + row_of(2 * h), depth);
                    EACH(j, 4)
                        EACH(e, 4)
                            sums[i][j][e] += KIND == FP8_TILES
                                                 ? partial[j][e] * widening * of_rows[e / 2] * of_columns[j][e % 2]
                                                 : partial[j][e];
                }
            }
        }
    }

    // Each warp turns its sums into quads of whole rows, through its own piece of the stages.
    __syncthreads();
    // The stride keeps the rows that are written together on different banks.
    auto patch = reinterpret_cast<float (*)[32][Right::ALTERNATES && !Left::ALTERNATES ? 48 : 40]>(stages)[warp];
    float factors[2] = {1, 1};
    if (KIND == FP8_PER_TENSOR) factors[0] = widening * left.scale_at(0), factors[1] = right.scale_at(0);
    ROLLED for (int half = 0;
                half < 2 && corner.x + first_row + 32 * half < a.rows && corner.y + first_column < a.columns; ++half) {
        EACH(i, 2)
            EACH(h, 2) {
                auto sum = [&](int j, int e) { return half ? sums[2 + i][j][2 * h + e] : sums[i][j][2 * h + e]; };
                auto at = [&](int j) { return shared_address(&patch[16 * i + row_of(2 * h)][column_of(j, 0)]); };
                if (Right::ALTERNATES)
                    EACH(j, 2)
                        store_shared(at(2 * j), {sum(2 * j, 0), sum(2 * j + 1, 0), sum(2 * j, 1), sum(2 * j + 1, 1)});
                else
                    EACH(j, 4) store_shared(at(j), sum(j, 0), sum(j, 1));
            }
        __syncwarp();
        ROLLED for (int row = lane / 8; row < 32; row += 4) {
            float4 all = reinterpret_cast<float4&>(patch[row][lane % 8 * 4]);
            Quad quad{{all.x, all.y, all.z, all.w}};
            EACH(e, 4) quad.at[e] = __fmul_rn(quad.at[e] * factors[0], factors[1]);
            a.finish(corner.x + first_row + 32 * half + row, corner.y + first_column + lane % 8 * 4, 4, quad);
        }
        __syncwarp();
    }
}

// Defines the kernel `GEMM(name, template arguments)` for each type and product of this build.
#define PRODUCTS(name, kind)                       \
    GEMM(name##_forward, kind, true, true)         \
    GEMM(name##_input_gradient, kind, true, false) \
    GEMM(name##_weight_gradient, kind, false, false)
#define FP8_PRODUCTS PRODUCTS(fp8, FP8_PER_TENSOR) PRODUCTS(fp8_tiles, FP8_TILES)
#if __CUDA_ARCH__ < 890
#define ALL_PRODUCTS FP8_PRODUCTS PRODUCTS(f16, HALVES) PRODUCTS(bf16, BRAIN_HALVES)
#else
#define ALL_PRODUCTS FP8_PRODUCTS
#endif
