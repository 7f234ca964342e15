// What a kernel that produces rows writes in the same pass: dense values, FP8, the amax and column sums.
#pragma once
#include "swizzled_scales.cuh"
#include "tile.cuh"

// Each output is absent unless it was asked for.
struct Emit {
    i64 rows;
    i64 columns;
    // Values are rounded to this type before anything else is made of them.
    i64 dtype;
    Array dense;
    // FP8 codes with a per-tensor scale.
    Array codes;
    // Those codes as [columns, rows]. The aligned kernels can also write the column-wise block-scaled ones here.
    Array transposed;
    // Receives one over that scale.
    Array inverse_scale;
    // These two are inputs: scale = target_max / scale_amax. The scale is one if that amax is absent or zero.
    Array scale_amax;
    Real target_max;
    // The copies with block scales, the row-wise one first.
    // Only kernels that work in tiles write these, or the transposed codes.
    Matrix block_scaled[2];
    // Receives the amax of the values themselves. It must start at zero.
    Array amax;
    // One row of column sums for each row of tiles. Added up, they are a bias's gradient.
    Array partial_sums;
    // Under MXFP8, the scales of each of `block_scaled` once more, as swizzled_scales.cuh lays them out.
    Array swizzled_scales[2];
};

// Copies the scales that the block has stored for its tile to `emit.swizzled_scales`, where they are one tile too.
DEVICE void store_swizzled_scales(const Emit& emit, u32 first_row, u32 first_column) {
    constexpr u32 MX_BLOCK = TILE / SCALE_TILE_BLOCKS;
    if (!emit.swizzled_scales[0]) return;
    // Unchecked: it orders the block's accesses to global memory.
    __syncthreads();
    const int copy = threadIdx.x / SCALE_TILE_LINES;
    if (!emit.swizzled_scales[copy]) return;
    const Matrix& from = emit.block_scaled[copy];
    const bool is_rowwise = from.tile_rows == 1;
    const u32 line = (is_rowwise ? first_row : first_column) + threadIdx.x % SCALE_TILE_LINES;
    const u32 first_block = (is_rowwise ? first_column : first_row) / MX_BLOCK;
    const u32 blocks = ((is_rowwise ? from.columns : from.rows) + MX_BLOCK - 1) / MX_BLOCK;
    u32 bytes = 0;
    if (line < (is_rowwise ? from.rows : from.columns)) ROLLED
        for (u32 block = first_block; block < min(blocks, first_block + SCALE_TILE_BLOCKS); ++block) {
            const i64 index = is_rowwise ? line * from.scales_per_row + block : block * from.scales_per_row + line;
            bytes |= u32(from.scales.as<u8>()[index]) << 8 * (block - first_block);
        }
    *reinterpret_cast<u32*>(emit.swizzled_scales[copy].as<u8>() + swizzled_scale_index(line, first_block, blocks)) =
        bytes;
}

// Writes one thread's values to the outputs of an Emit, and tracks their amax.
struct Emitter {
    const Emit& to;
    float scale = 1;
    float amax = 0;
    // The codes of the last quad that was put.
    u32 codes = 0;

    // Exactly one thread must be the leader, which stores the inverse scale.
    DEVICE explicit Emitter(const Emit& emit, bool is_leader = thread_in_grid() == 0) : to(emit) {
        float scale_amax = to.scale_amax ? *to.scale_amax.as<float>() : 0;
        if (scale_amax > 0) scale = fminf(fmaxf(to.target_max / scale_amax, SMALLEST_NORMAL_F32), LARGEST_F32);
        if (to.codes && is_leader) *to.inverse_scale.as<float>() = 1 / scale;
    }

    // Returns the values as they were rounded.
    DEVICE Quad put(i64 row, i64 column, int count, Quad quad) {
        i64 index = row * to.columns + column;
        UNROLLED_FOR(i, 4) {
            quad.at[i] = i < count ? rounded(quad.at[i], to.dtype) : 0;
            amax = fmaxf(amax, finite_magnitude(quad.at[i], 0));
        }
        if (to.dense) to.dense.store(index, count, quad);
        if (to.codes) {
            codes = Codec(to.codes.dtype).encode(quad, {{scale, scale, scale, scale}});
            to.codes.store_bytes(index, count, codes);
        }
        return quad;
    }

    // Magnitudes order as their bits do, and an integer atomic maximum gives the same result in any order.
    DEVICE void finish() {
        if (!to.amax) return;
        amax = block_max(amax);
        if (threadIdx.x == 0) atomicMax(to.amax.as<u32>(), __float_as_uint(amax));
    }
};

// The outputs that a kernel supports in addition to dense values. No code is compiled for the others.
enum Outputs { ONLY_DENSE = 0, CAST = 1, TRANSPOSED_CAST = 2, COLUMN_SUMS = 4, EVERY_OUTPUT = 7 };

// Writes the outputs that need the whole tile, once its rows are staged in shared memory.
template <int PARTS, int OUTPUTS = EVERY_OUTPUT>
DEVICE void finish_tile(Emitter& emitter, const TilePosition& position, StagedValues staged, Quad* sums) {
    const Emit& emit = emitter.to;
    ROLLED for (int copy = 0; PARTS == 1 && OUTPUTS & CAST && copy < 2 && emit.block_scaled[copy].values; ++copy)
        cast_with_block_scales(emit.block_scaled[copy], position, staged);
    if (PARTS == 1 && OUTPUTS & CAST) store_swizzled_scales(emit, position.tile_row * TILE, position.first_column());
    if (PARTS == 1 && OUTPUTS & TRANSPOSED_CAST && emit.transposed)
        StagedCodes{}.store_transposed(emit.transposed, emit.rows, emit.columns, position.tile_row,
                                       position.first_column());
    if (OUTPUTS & CAST) emitter.finish();
    if (OUTPUTS & COLUMN_SUMS && emit.partial_sums)
        UNROLLED_FOR(part, PARTS) {
            UNROLLED_FOR(i, 4) sums[part].at[i] = reduce_across_warps(sums[part].at[i], Add{});
            if (threadIdx.x < 32)
                emit.partial_sums.store(
                    position.tile_row * emit.columns + part * (emit.columns / PARTS) + position.column, position.count,
                    sums[part]);
        }
}

// Cuts the columns into PARTS equal parts, and has each thread block emit the same tile of every part.
// SwiGLU's backward pass has two: the gradients of the gate and of the linear half. Block scales and transposed codes
// need a whole tile in shared memory, which is where `staged` and StagedCodes put it, so only one part can have those.
// `produce(row, column, count, quads)` fills in one quad for each part.
template <int PARTS, int OUTPUTS = EVERY_OUTPUT, class Produce>
DEVICE void emit_parts(const Emit& emit, Produce produce, u32 block = blockIdx.x) {
    Emitter emitter(emit, block == 0 && threadIdx.x == 0);
    i64 width = emit.columns / PARTS;
    TilePosition position(width, block);
    Quad quads[PARTS];
    Quad sums[PARTS]{};
    const StagedValues staged{int(emit.dtype)};
    const bool has_block_scales = PARTS == 1 && OUTPUTS & CAST && emit.block_scaled[0].values;
    const bool wants_transposed = PARTS == 1 && OUTPUTS & TRANSPOSED_CAST && emit.transposed;
    ROLLED for (int r = 0; r < WARP_ROWS; ++r) {
        // Rows outside the matrix are staged as zeros.
        quads[0] = {};
        emitter.codes = 0;
        if (i64 row = position.first_row + r; position.count && row < emit.rows) {
            produce(row, position.column, position.count, quads);
            UNROLLED_FOR(part, PARTS) {
                quads[part] = emitter.put(row, part * width + position.column, position.count, quads[part]);
                UNROLLED_FOR(i, 4) sums[part].at[i] += quads[part].at[i];
            }
        }
        if (has_block_scales) staged.put(r, quads[0]);
        if (wants_transposed) StagedCodes{}.put(r, emitter.codes);
    }
    finish_tile<PARTS, OUTPUTS>(emitter, position, staged, sums);
}

// Emits `produce(row, column, count)` for one tile per block.
template <int OUTPUTS = EVERY_OUTPUT, class Produce>
DEVICE void emit_tile(const Emit& emit, Produce produce) {
    emit_parts<1, OUTPUTS>(emit,
                           [&](i64 row, i64 column, int count, Quad* quads) { *quads = produce(row, column, count); });
}
