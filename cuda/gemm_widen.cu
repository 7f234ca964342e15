// Widens both FP8 operands of a GEMM to bf16, for tensor cores that cannot take them as they are.
//
// It applies block scales, which is exact because they are powers of two. A per-tensor scale is left to the GEMM.
#include "groups.cuh"

// As in src/kernels/gemm/cuda/widen.rs. A block takes a square tile, and a thread eight columns of some of its rows.
constexpr int WIDEN_TILE = 128;
constexpr int THREAD_COLUMNS = 8;
constexpr int THREADS_PER_ROW = WIDEN_TILE / THREAD_COLUMNS;

struct WidenedOperand {
    // Its rows must be 8-byte aligned.
    Matrix input;
    Array output;
    // Blocks of scales restart at each of these.
    RowParts parts;
};

struct Widen {
    WidenedOperand operands[2];
};

// blockIdx.y selects the operand.
KERNEL(256, widen_fp8, Widen) {
    const WidenedOperand& operand = params.operands[blockIdx.y];
    const u32 columns = operand.input.columns;
    const u32 tiles_per_row = (columns + WIDEN_TILE - 1) / WIDEN_TILE;
    const u32 column = blockIdx.x % tiles_per_row * WIDEN_TILE + threadIdx.x % THREADS_PER_ROW * THREAD_COLUMNS;
    const auto [group, first_row] = operand.parts.find_tile(blockIdx.x / tiles_per_row, WIDEN_TILE);
    if (column >= columns || group.start >= operand.input.rows || group.length == 0) return;

    const Matrix input = group.slice(operand.input);
    const Array output = shifted(operand.output, group.start * columns);
    const Codec codec(input.values.dtype);
    const u32 end_row = min(u32(group.length), first_row + WIDEN_TILE);
    ROLLED for (u32 row = first_row + threadIdx.x / THREADS_PER_ROW; row < end_row; row += 256 / THREADS_PER_ROW) {
        const i64 index = i64(row) * columns + column;
        const uint2 codes = *reinterpret_cast<const uint2*>(input.values.as<u8>() + index);
        float values[THREAD_COLUMNS];
        UNROLLED_FOR(pair, THREAD_COLUMNS / 2) {
            const u32 halves =
                codec.to_halves(__byte_perm(pair < 2 ? codes.x : codes.y, 0, pair % 2 ? 0x3424 : 0x1404));
            UNROLLED_FOR(i, 2) values[2 * pair + i] = widen(halves >> 16 * i, F16) * codec.halves_factor();
        }

        // A block of scales is 1, 32 or 128 long on each axis, so shifts can divide.
        const i64 scale_index =
            (row >> __popc(input.tile_rows - 1)) * input.scales_per_row + (column >> __popc(input.tile_columns - 1));
        if (input.tile_columns == 1) {
            UNROLLED_FOR(i, THREAD_COLUMNS) values[i] *= input.scale_at(scale_index + i);
        } else if (input.tile_columns > 1) {
            const float scale = input.scale_at(scale_index);
            UNROLLED_FOR(i, THREAD_COLUMNS) values[i] *= scale;
        }
        auto pair = [&](int i) { return narrow(values[2 * i], values[2 * i + 1], BF16); };
        __stwb(reinterpret_cast<uint4*>(output.as<u16>() + index), {pair(0), pair(1), pair(2), pair(3)});
    }
}
