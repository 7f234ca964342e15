// What a kernel that produces rows writes in the same pass: dense values, per-tensor FP8, the amax and column sums.
#pragma once
#include "fp8.cuh"
#include "reductions.cuh"

constexpr int EMIT_THREADS = 256, TILE_ROWS = 128, TILE_COLUMNS = 128;

struct Emit {
    i64 rows, columns, type;
    Array dense, codes, inverse_scale, basis;
    Real limit;
    // The amax starts at zero. The sums have a row for each tile's rows.
    Array amax, partial_sums;
};

// One thread's side of an Emit.
struct Emitter {
    const Emit& to;
    float scale = 1, amax = 0;

    DEVICE explicit Emitter(const Emit& emit) : to(emit) {
        float basis = to.basis ? *to.basis.as<float>() : 0;
        if (basis > 0) scale = fminf(fmaxf(to.limit / basis, SMALLEST_NORMAL_F32), LARGEST_F32);
        if (to.codes && thread_in_grid() == 0) *to.inverse_scale.as<float>() = 1 / scale;
    }

    // Returns the values as they were rounded.
    DEVICE Quad put(i64 row, i64 column, int count, Quad quad) {
        i64 index = row * to.columns + column;
        EACH(i, 4) {
            quad.at[i] = i < count ? rounded(quad.at[i], to.type) : 0;
            amax = fmaxf(amax, finite_magnitude(quad.at[i], 0));
        }
        if (to.dense) to.dense.store(index, count, quad);
        if (to.codes)
            to.codes.store_bytes(index, count, Codec(to.codes.type).encode(quad, {{scale, scale, scale, scale}}));
        return quad;
    }

    // The bits of magnitudes order as they do, and an integer maximum is the same in any order.
    DEVICE void finish() {
        if (!to.amax) return;
        amax = block_max(amax);
        if (threadIdx.x == 0) atomicMax(to.amax.as<u32>(), __float_as_uint(amax));
    }
};

// This thread's place in its block's tile. A warp takes whole rows of the tile.
struct TilePlace {
    i64 band, column;
    int count;

    DEVICE explicit TilePlace(i64 columns) {
        u32 across = max(u32((columns + TILE_COLUMNS - 1) / TILE_COLUMNS), 1u);
        band = blockIdx.x / across;
        column = i64(blockIdx.x % across) * TILE_COLUMNS + threadIdx.x % 32 * 4;
        count = clamped(columns - column, 4);
    }
};

// Emits one tile per block of each of PARTS equal runs of the columns. `produce(row, column, count, quads)` fills them.
template <int PARTS, class Produce>
DEVICE void emit_parts(const Emit& emit, Produce produce) {
    Emitter emitter(emit);
    i64 width = emit.columns / PARTS;
    TilePlace at(width);
    Quad quads[PARTS], sums[PARTS]{};
    i64 end = at.count ? min(emit.rows, (at.band + 1) * TILE_ROWS) : 0;
    ROLLED for (i64 row = at.band * TILE_ROWS + threadIdx.x / 32; row < end; row += EMIT_THREADS / 32) {
        produce(row, at.column, at.count, quads);
        EACH(part, PARTS) {
            Quad quad = emitter.put(row, part * width + at.column, at.count, quads[part]);
            EACH(i, 4) sums[part].at[i] += quad.at[i];
        }
    }
    emitter.finish();
    if (emit.partial_sums)
        EACH(part, PARTS) {
            EACH(i, 4) sums[part].at[i] = across_warps(sums[part].at[i], Add{});
            if (threadIdx.x < 32)
                emit.partial_sums.store(at.band * emit.columns + part * width + at.column, at.count, sums[part]);
        }
}

// Emits `produce(row, column, count)` for one tile per block.
template <class Produce>
DEVICE void emit_tile(const Emit& emit, Produce produce) {
    emit_parts<1>(emit, [&](i64 row, i64 column, int count, Quad* quads) { *quads = produce(row, column, count); });
}
