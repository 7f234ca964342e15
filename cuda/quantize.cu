#include "emit.cuh"

struct Convert {
    Emit emit;
    Matrix input;
    // The row of scales for each row, where tiles restart.
    Array scale_rows;
};

KERNEL(EMIT_THREADS, convert, Convert) {
    emit_tile(a.emit, [&](i64 row, i64 column, int count) {
        return a.input.load(row, a.scale_rows ? a.scale_rows.as<int>()[row] : row / max(a.input.tile_rows, 1ll), column,
                            count);
    });
}

struct CastTiles {
    Array input;
    Matrix output;
};

// Each thread keeps its 16 rows in registers between measuring and casting them.
KERNEL(EMIT_THREADS, cast_tiles, CastTiles) {
    constexpr int ROWS = TILE_ROWS / 8;
    __shared__ float4 by_warp[8][32];
    const Matrix& to = a.output;
    const Codec codec(to.values.type);
    const TilePlace at(to.columns);
    const bool mx = to.scales.type == E8M0;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const i64 first_row = at.band * TILE_ROWS + warp * ROWS;

    auto magnitude = [&](float value) { return finite_magnitude(value, mx ? infinity() : 0); };
    auto across_columns = [&](Quad quad) {
        float own = fmaxf(fmaxf(quad.at[0], quad.at[1]), fmaxf(quad.at[2], quad.at[3]));
        return to.tile_columns == 32 ? lanes_max<8>(own) : lanes_max(own);
    };
    // The first thread of a tile also stores its inverse scale.
    auto scale_for = [&](float amax, i64 row, i64 column) {
        bool stores =
            row < to.rows && column < to.columns && !(row & (to.tile_rows - 1)) && !(column & (to.tile_columns - 1));
        i64 index = (row >> __popc(to.tile_rows - 1)) * to.scales_per_row + (column >> __popc(to.tile_columns - 1));
        if (mx) {
            u32 inverse = __float_as_uint(amax * (codec.e4m3 ? 1 / 448.0f : 1 / 57344.0f));
            u32 byte = inverse > 0x400000 ? (inverse + 0x7fffff) >> 23 : 0;
            if (stores) to.scales.as<u8>()[index] = byte;
            return byte < 255 ? __uint_as_float((254 - byte) << 23) : not_a_number();
        }
        float scale =
            amax > 0 ? __uint_as_float(__float_as_uint(fminf(codec.largest() / amax, LARGEST_F32)) & 0x7f800000) : 1;
        if (stores) to.scales.as<float>()[index] = 1 / scale;
        return scale;
    };

    Quad values[ROWS], largest{}, scales;
    EACH(r, ROWS) {
        values[r] = a.input.load((first_row + r) * to.columns + at.column, first_row + r < to.rows ? at.count : 0);
        EACH(i, 4) largest.at[i] = fmaxf(largest.at[i], magnitude(values[r].at[i]));
    }
    if (to.tile_rows > 1) {
        by_warp[warp][lane] = {largest.at[0], largest.at[1], largest.at[2], largest.at[3]};
        __syncthreads();
        for (int step = 1; step < to.tile_rows / ROWS; ++step) {
            float4 other = by_warp[warp ^ step][lane];
            largest = {{fmaxf(largest.at[0], other.x), fmaxf(largest.at[1], other.y), fmaxf(largest.at[2], other.z),
                        fmaxf(largest.at[3], other.w)}};
        }
        float square = across_columns(largest);
        EACH(i, 4) scales.at[i] = scale_for(to.tile_columns > 1 ? square : largest.at[i], first_row, at.column + i);
    }
    EACH(r, ROWS) {
        if (to.tile_rows == 1) {
            EACH(i, 4) largest.at[i] = magnitude(values[r].at[i]);
            float scale = scale_for(across_columns(largest), first_row + r, at.column);
            scales = {{scale, scale, scale, scale}};
        }
        if (first_row + r < to.rows)
            to.values.store_bytes((first_row + r) * to.columns + at.column, at.count, codec.encode(values[r], scales));
    }
}
