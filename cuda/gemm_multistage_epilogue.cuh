// The multistage GEMM's epilogue. It has the results of `Gemm::store_with_epilogue`, for rows that are 16-byte aligned.
//
// A warp passes its sums through shared memory, 16 rows at a time. Each lane then has eight consecutive columns of
// four rows, so it moves 16 bytes at once, and looks at each addend and type once for 32 values.
#pragma once
#include "gemm_multistage.cuh"

constexpr int LANE_ROWS = 4;
constexpr int LANE_COLUMNS = 8;
// A lane's rows are this far apart.
constexpr int LANE_ROW_STEP = 4;

// A staged row has the first four of each eight columns in one half, and the last four in the other. With the padding,
// that puts what a warp reads or writes together on different banks.
constexpr int STAGED_HALF_BYTES = (WARP_MN / 2 + 4) * sizeof(float);
constexpr int STAGED_ROW_BYTES = 2 * STAGED_HALF_BYTES;

// A lane's values, and how many of its rows lie inside D.
struct LaneOutputs {
    float at[LANE_ROWS][LANE_COLUMNS];
    int rows_left;

    DEVICE bool has_row(int row) const { return row * LANE_ROW_STEP < rows_left; }

    // Adds the values of `TYPE` from `index` on, whose rows are `stride` apart.
    template <Type TYPE>
    DEVICE void add(Array addend, i64 index, u32 stride) {
        constexpr int CHUNKS = TYPE == F32 ? 2 : 1;
        // All loads come first, so that their latencies overlap.
        uint4 chunks[LANE_ROWS][CHUNKS]{};
        UNROLLED_FOR(row, LANE_ROWS)
            UNROLLED_FOR(i, CHUNKS)
                if (has_row(row)) chunks[row][i] = chunks_at<CHUNKS>(addend, index, row, stride)[i];
        UNROLLED_FOR(row, LANE_ROWS)
            UNROLLED_FOR(column, LANE_COLUMNS) {
                const u32* words = reinterpret_cast<const u32*>(chunks[row]);
                at[row][column] +=
                    TYPE == F32 ? __uint_as_float(words[column]) : widen(words[column / 2] >> column % 2 * 16, TYPE);
            }
    }

    template <Type TYPE>
    DEVICE void round() {
        UNROLLED_FOR(row, LANE_ROWS)
            UNROLLED_FOR(pair, LANE_COLUMNS / 2) {
                const u32 bits = narrow(at[row][2 * pair], at[row][2 * pair + 1], TYPE);
                UNROLLED_FOR(i, 2) at[row][2 * pair + i] = widen(bits >> 16 * i, TYPE);
            }
    }

    template <Type TYPE>
    DEVICE void store(Array d, i64 index, u32 stride) const {
        constexpr int CHUNKS = TYPE == F32 ? 2 : 1;
        UNROLLED_FOR(row, LANE_ROWS)
            UNROLLED_FOR(i, CHUNKS) {
                auto word = [&](int w) {
                    return TYPE == F32 ? __float_as_uint(at[row][4 * i + w])
                                       : narrow(at[row][2 * w], at[row][2 * w + 1], TYPE);
                };
                const uint4 chunk{word(0), word(1), word(2), word(3)};
                if (has_row(row)) __stwb(chunks_at<CHUNKS>(d, index, row, stride) + i, chunk);
            }
    }

    // Where a row starts, in a tensor whose eight elements take `CHUNKS` chunks.
    template <int CHUNKS>
    DEVICE static uint4* chunks_at(Array array, i64 index, int row, u32 stride) {
        constexpr int ELEMENT_BYTES = CHUNKS * CHUNK_BYTES / LANE_COLUMNS;
        return reinterpret_cast<uint4*>(array.as<u8>() + index * ELEMENT_BYTES +
                                        u64(stride) * (row * LANE_ROW_STEP * ELEMENT_BYTES));
    }
};

// The per-tensor scale of this group's part of an operand, or one if it has none.
DEVICE float per_tensor_scale(const Matrix& matrix, i64 group_index) {
    return matrix.scales && matrix.tile_rows == 0 ? matrix.scale_at(group_index) : 1;
}

// Scales the sums, adds the addends and stores D. `memory` must be free.
template <class Tile>
DEVICE void store_tile(const Gemm& gemm, const Tile& tile, const WarpSums& sums, u32 memory) {
    const u32 lane = threadIdx.x % 32;
    const u32 staging = memory + threadIdx.x / 32 * 16 * STAGED_ROW_BYTES;
    const u32 write_address = staging + lane / 4 * STAGED_ROW_BYTES + lane / 2 % 2 * STAGED_HALF_BYTES + lane % 2 * 8;
    const u32 read_address = staging + lane / 8 * STAGED_ROW_BYTES + lane % 8 * sizeof(float4);
    const int column = tile.origin.n + warp_origin().n + lane % 8 * LANE_COLUMNS;
    const float a_scale = per_tensor_scale(gemm.a.matrix, tile.group.index);
    const float b_scale = per_tensor_scale(gemm.b.matrix, tile.group.index);

    ROLLED for (int pass = 0; pass < WARP_MN / 16; ++pass) {
        // Registers have no dynamic index.
        UNROLLED_FOR(i, WARP_MN / 16)
            if (i == pass)
                UNROLLED_FOR(j, WARP_MN / 8)
                    UNROLLED_FOR(h, 2)
                        store_shared(write_address + 8 * h * STAGED_ROW_BYTES + j * sizeof(float4), sums[i][j][2 * h],
                                     sums[i][j][2 * h + 1]);
        __syncwarp();
        const int row = tile.origin.m + warp_origin().m + 16 * pass + lane / 8;
        LaneOutputs outputs;
        outputs.rows_left = column < tile.n ? tile.m - row : 0;
        UNROLLED_FOR(r, LANE_ROWS)
            UNROLLED_FOR(half, 2) {
                const float4 staged =
                    in_shared<float4>(read_address + r * LANE_ROW_STEP * STAGED_ROW_BYTES + half * STAGED_HALF_BYTES);
                const Quad quad{{staged.x, staged.y, staged.z, staged.w}};
                UNROLLED_FOR(e, 4) outputs.at[r][4 * half + e] = __fmul_rn(quad.at[e] * a_scale, b_scale);
            }
        __syncwarp();

        const i64 index = (tile.first_output_row() + row) * tile.n + column;
        ROLLED for (int which = 0; which < ADDEND_COUNT; ++which) {
            const Array addend = gemm.addend_at(which);
            if (!addend) continue;
            if (which == RESIDUAL && gemm.d.dtype == BF16) outputs.round<BF16>();
            if (which == RESIDUAL && gemm.d.dtype == F16) outputs.round<F16>();
            const i64 addend_index = which == BIAS ? tile.group.index * tile.n + column : index;
            const u32 stride = which == BIAS ? 0 : tile.n;
            if (addend.dtype == F32) outputs.add<F32>(addend, addend_index, stride);
            else if (addend.dtype == BF16) outputs.add<BF16>(addend, addend_index, stride);
            else outputs.add<F16>(addend, addend_index, stride);
        }
        if (gemm.d.dtype == F32) outputs.store<F32>(gemm.d, index, tile.n);
        else if (gemm.d.dtype == BF16) outputs.store<BF16>(gemm.d, index, tile.n);
        else outputs.store<F16>(gemm.d, index, tile.n);
    }
}
