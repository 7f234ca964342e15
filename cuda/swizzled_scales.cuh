// The tiled layout in which cuBLASLt and our GEMM for sm_120a read block scales of one byte.
//
// It is the same whichever axis of the operand is contiguous. A "line" is a row of A or a column of B. A tile holds
// four consecutive scales of each of 128 lines, tiles are in row-major order, and zeros fill those at the edges.
#pragma once
#include "array.cuh"

// As in src/kernels/quantize/scale_layouts.rs.
constexpr int SCALE_TILE_LINES = 128;
constexpr int SCALE_TILE_BLOCKS = 4;
constexpr int SCALE_TILE_BYTES = SCALE_TILE_LINES * SCALE_TILE_BLOCKS;

// Where a line's four scales start in their tile.
DEVICE u32 offset_in_scale_tile(u32 line) { return line % 32 * 16 + line / 32 % 4 * 4; }

// Where the scale of a line's `block`th block lies, if each line has `blocks`.
DEVICE i64 swizzled_scale_index(u32 line, u32 block, u32 blocks) {
    const u32 tiles_per_row = (blocks + SCALE_TILE_BLOCKS - 1) / SCALE_TILE_BLOCKS;
    const i64 tile = i64(line / SCALE_TILE_LINES) * tiles_per_row + block / SCALE_TILE_BLOCKS;
    return tile * SCALE_TILE_BYTES + offset_in_scale_tile(line) + block % SCALE_TILE_BLOCKS;
}
