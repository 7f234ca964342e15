// A block's 128 x 128 tile, and the casts that need all of it: those with a scale per tile, and the transposed one.
#pragma once
#include "fp8.cuh"
#include "reductions.cuh"

constexpr int TILE_THREADS = 256, TILE = 128, WARP_ROWS = TILE / (TILE_THREADS / 32);

// A thread takes four columns of its warp's rows.
struct TilePlace {
    i64 band, first_row, column;
    int count;

    DEVICE explicit TilePlace(i64 columns, u32 block = blockIdx.x) {
        u32 across = max(u32((columns + TILE - 1) / TILE), 1u);
        band = block / across;
        first_row = band * TILE + threadIdx.x / 32 * WARP_ROWS;
        column = i64(block % across) * TILE + threadIdx.x % 32 * 4;
        count = clamped(columns - column, 4);
    }
};

template <class T>
DEVICE T* tile_memory() {
    extern __shared__ float4 shared[];
    return reinterpret_cast<T*>(shared);
}

// A thread's own values, which wait in shared memory between being measured and being cast.
struct HeldValues {
    int type;

    DEVICE void put(int row, Quad q) const {
        int slot = row * TILE_THREADS + threadIdx.x;
        if (type == F32) tile_memory<float4>()[slot] = {q.at[0], q.at[1], q.at[2], q.at[3]};
        else put_packed(row, {narrow(q.at[0], q.at[1], type), narrow(q.at[2], q.at[3], type)});
    }

    DEVICE static void put_packed(int row, uint2 pairs) {
        tile_memory<uint2>()[row * TILE_THREADS + threadIdx.x] = pairs;
    }

    DEVICE Quad get(int row) const {
        int slot = row * TILE_THREADS + threadIdx.x;
        if (type == F32) {
            float4 all = tile_memory<float4>()[slot];
            return {{all.x, all.y, all.z, all.w}};
        }
        uint2 all = tile_memory<uint2>()[slot];
        return {{widen(all.x, type), widen(all.x >> 16, type), widen(all.y, type), widen(all.y >> 16, type)}};
    }
};

// The tile's codes on their way to a transposed copy, whose rows are padded with zeros to a multiple of 16.
struct HeldCodes {
    // Turning each warp's rows by four words keeps both the writes and the reads off each other's banks.
    DEVICE static u32& word(int warp, int row, int quad) {
        return tile_memory<u32>()[(warp * WARP_ROWS + row) * 32 + (quad + 4 * warp) % 32];
    }

    DEVICE static void put(int row, u32 codes) { word(threadIdx.x / 32, row, threadIdx.x % 32) = codes; }

    DEVICE static void store_transposed(Array to, i64 rows, i64 columns, const TilePlace& at) {
        __syncthreads();
        const int group = threadIdx.x % 8, quad = threadIdx.x / 8;
        const i64 row = at.band * TILE + WARP_ROWS * group, column = at.column / TILE * TILE + 4 * quad;
        u32 lines[4][4];
        EACH(r, 4) {
            u32 w[4];
            EACH(i, 4) w[i] = word(group, 4 * r + i, quad);
            EACH(half, 2) {
                const u32 choice = half ? 0x7362 : 0x5140, low = __byte_perm(w[0], w[1], choice),
                          high = __byte_perm(w[2], w[3], choice);
                lines[2 * half][r] = __byte_perm(low, high, 0x5410),
                          lines[2 * half + 1][r] = __byte_perm(low, high, 0x7632);
            }
        }
        EACH(i, 4)
            if (row < rows && column + i < columns)
                __stwb(reinterpret_cast<uint4*>(to.as<u8>() + (column + i) * ((rows + 15) / 16 * 16) + row),
                       {lines[i][0], lines[i][1], lines[i][2], lines[i][3]});
    }
};

// The scale for a tile's amax. The tile's first thread also stores its inverse.
DEVICE float tile_scale(const Matrix& to, float amax, i64 row, i64 column) {
    const Codec codec(to.values.type);
    bool stores =
        row < to.rows && column < to.columns && !(row & (to.tile_rows - 1)) && !(column & (to.tile_columns - 1));
    i64 index = (row >> __popc(to.tile_rows - 1)) * to.scales_per_row + (column >> __popc(to.tile_columns - 1));
    if (to.scales.type == E8M0) {
        u32 inverse = __float_as_uint(amax * (codec.e4m3 ? 1 / 448.0f : 1 / 57344.0f));
        u32 byte = inverse > 0x400000 ? (inverse + 0x7fffff) >> 23 : 0;
        if (stores) to.scales.as<u8>()[index] = byte;
        return byte < 255 ? __uint_as_float((254 - byte) << 23) : not_a_number();
    }
    float scale =
        amax > 0 ? __uint_as_float(__float_as_uint(fminf(codec.largest() / amax, LARGEST_F32)) & 0x7f800000) : 1;
    if (stores) to.scales.as<float>()[index] = 1 / scale;
    return scale;
}

// Of two copies, at most one has tiles that are taller than a row.
DEVICE void cast_tiles(const Matrix& to, const TilePlace& at, HeldValues held) {
    __shared__ float4 by_warp[TILE_THREADS];
    auto raise = [&](Quad& largest, Quad values) {
        EACH(i, 4)
            largest.at[i] =
                fmaxf(largest.at[i], finite_magnitude(values.at[i], to.scales.type == E8M0 ? infinity() : 0));
    };
    auto across_columns = [&](Quad quad) {
        float own = fmaxf(fmaxf(quad.at[0], quad.at[1]), fmaxf(quad.at[2], quad.at[3]));
        return to.tile_columns == 32 ? lanes_max<8>(own) : lanes_max(own);
    };
    Quad scales{};
    if (to.tile_rows > 1) {
        Quad largest{};
        ROLLED for (int r = 0; r < WARP_ROWS; ++r)
            raise(largest, held.get(r));
        by_warp[threadIdx.x] = {largest.at[0], largest.at[1], largest.at[2], largest.at[3]};
        __syncthreads();
        ROLLED for (int step = 1; step < to.tile_rows / WARP_ROWS; ++step) {
            float4 other = by_warp[threadIdx.x ^ 32 * step];
            raise(largest, {{other.x, other.y, other.z, other.w}});
        }
        float square = across_columns(largest);
        EACH(i, 4)
            scales.at[i] = tile_scale(to, to.tile_columns > 1 ? square : largest.at[i], at.first_row, at.column + i);
    }
    ROLLED for (int r = 0; r < WARP_ROWS && at.first_row + r < to.rows; ++r) {
        Quad values = held.get(r), largest{};
        if (to.tile_rows == 1) {
            raise(largest, values);
            float scale = tile_scale(to, across_columns(largest), at.first_row + r, at.column);
            scales = {{scale, scale, scale, scale}};
        }
        to.values.store_bytes((at.first_row + r) * to.columns + at.column, at.count,
                              Codec(to.values.type).encode(values, scales));
    }
}
