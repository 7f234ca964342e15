// What a kernel that produces rows writes in the same pass: dense values, FP8, the amax and column sums.
#pragma once
#include "tile.cuh"

struct Emit {
    i64 rows, columns, type;
    Array dense, codes, transposed, inverse_scale, basis;
    Real limit;
    // Copies with a scale per tile. Only `emit_tile` writes these, or the transposed codes.
    Matrix tiled[2];
    // The amax starts at zero. The sums have a row for each tile's rows.
    Array amax, partial_sums;
};

// One thread's side of an Emit.
struct Emitter {
    const Emit& to;
    float scale = 1, amax = 0;
    // Of the last quad.
    u32 codes = 0;

    // One thread of the grid leads.
    DEVICE explicit Emitter(const Emit& emit, bool leads = thread_in_grid() == 0) : to(emit) {
        float basis = to.basis ? *to.basis.as<float>() : 0;
        if (basis > 0) scale = fminf(fmaxf(to.limit / basis, SMALLEST_NORMAL_F32), LARGEST_F32);
        if (to.codes && leads) *to.inverse_scale.as<float>() = 1 / scale;
    }

    // Returns the values as they were rounded.
    DEVICE Quad put(i64 row, i64 column, int count, Quad quad) {
        i64 index = row * to.columns + column;
        EACH(i, 4) {
            quad.at[i] = i < count ? rounded(quad.at[i], to.type) : 0;
            amax = fmaxf(amax, finite_magnitude(quad.at[i], 0));
        }
        if (to.dense) to.dense.store(index, count, quad);
        if (to.codes) {
            codes = Codec(to.codes.type).encode(quad, {{scale, scale, scale, scale}});
            to.codes.store_bytes(index, count, codes);
        }
        return quad;
    }

    // The bits of magnitudes order as they do, and an integer maximum is the same in any order.
    DEVICE void finish() {
        if (!to.amax) return;
        amax = block_max(amax);
        if (threadIdx.x == 0) atomicMax(to.amax.as<u32>(), __float_as_uint(amax));
    }
};

// What a kernel's launcher may ask for beside dense values. The kernel has no code for the rest.
enum Outputs { ONLY_DENSE = 0, CAST = 1, TRANSPOSED_CAST = 2, COLUMN_SUMS = 4, EVERY_OUTPUT = 7 };

// What needs the whole tile, once its rows are held.
template <int PARTS, int OUTPUTS = EVERY_OUTPUT>
DEVICE void finish_tile(Emitter& emitter, const TilePlace& at, HeldValues held, Quad* sums) {
    const Emit& emit = emitter.to;
    ROLLED for (int copy = 0; PARTS == 1 && OUTPUTS & CAST && copy < 2 && emit.tiled[copy].values; ++copy)
        cast_tiles(emit.tiled[copy], at, held);
    if (PARTS == 1 && OUTPUTS & TRANSPOSED_CAST && emit.transposed)
        HeldCodes::store_transposed(emit.transposed, emit.rows, emit.columns, at);
    if (OUTPUTS & CAST) emitter.finish();
    if (OUTPUTS & COLUMN_SUMS && emit.partial_sums)
        EACH(part, PARTS) {
            EACH(i, 4) sums[part].at[i] = across_warps(sums[part].at[i], Add{});
            if (threadIdx.x < 32)
                emit.partial_sums.store(at.band * emit.columns + part * (emit.columns / PARTS) + at.column, at.count,
                                        sums[part]);
        }
}

// Emits one tile per block of each of PARTS equal runs of the columns. `produce(row, column, count, quads)` fills them.
template <int PARTS, int OUTPUTS = EVERY_OUTPUT, class Produce>
DEVICE void emit_parts(const Emit& emit, Produce produce, u32 block = blockIdx.x) {
    Emitter emitter(emit, block == 0 && threadIdx.x == 0);
    i64 width = emit.columns / PARTS;
    TilePlace at(width, block);
    Quad quads[PARTS], sums[PARTS]{};
    const HeldValues held{int(emit.type)};
    const bool has_tiles = PARTS == 1 && OUTPUTS & CAST && emit.tiled[0].values;
    const bool transposes = PARTS == 1 && OUTPUTS & TRANSPOSED_CAST && emit.transposed;
    ROLLED for (int r = 0; r < WARP_ROWS; ++r) {
        quads[0] = {}, emitter.codes = 0;
        if (i64 row = at.first_row + r; at.count && row < emit.rows) {
            produce(row, at.column, at.count, quads);
            EACH(part, PARTS) {
                quads[part] = emitter.put(row, part * width + at.column, at.count, quads[part]);
                EACH(i, 4) sums[part].at[i] += quads[part].at[i];
            }
        }
        if (has_tiles) held.put(r, quads[0]);
        if (transposes) HeldCodes::put(r, emitter.codes);
    }
    finish_tile<PARTS, OUTPUTS>(emitter, at, held, sums);
}

// Emits `produce(row, column, count)` for one tile per block.
template <int OUTPUTS = EVERY_OUTPUT, class Produce>
DEVICE void emit_tile(const Emit& emit, Produce produce) {
    emit_parts<1, OUTPUTS>(emit,
                           [&](i64 row, i64 column, int count, Quad* quads) { *quads = produce(row, column, count); });
}
