// A block's 128 x 128 tile, and the casts that need all of it: those with block scales, and the transposed one.
#pragma once
#include "fp8.cuh"
#include "reductions.cuh"

constexpr int TILE_THREADS = 256;
constexpr int TILE = 128;
// The consecutive rows of the tile that one warp takes.
constexpr int WARP_ROWS = TILE / (TILE_THREADS / 32);

// A thread's part of its block's tile: four columns of its warp's rows. Tiles are numbered in row-major order.
struct TilePosition {
    // Which row of tiles the block is in.
    i64 tile_row;
    i64 first_row;
    i64 column;
    // How many of the four columns lie inside the matrix.
    int count;

    DEVICE explicit TilePosition(i64 columns, u32 block = blockIdx.x) {
        u32 tiles_per_row = max(u32((columns + TILE - 1) / TILE), 1u);
        tile_row = block / tiles_per_row;
        first_row = tile_row * TILE + threadIdx.x / 32 * WARP_ROWS;
        column = i64(block % tiles_per_row) * TILE + threadIdx.x % 32 * 4;
        count = count_within(columns - column, 4);
    }

    // The tile's.
    DEVICE i64 first_column() const { return column - threadIdx.x % 32 * 4; }
};

template <class T>
DEVICE T* tile_memory() {
    extern __shared__ float4 shared[];
    return reinterpret_cast<T*>(shared);
}

// A thread's own values, which wait in shared memory until their block scales are known. Rows count within the warp.
struct StagedValues {
    int dtype;

    DEVICE void put(int row, Quad q) const {
        int slot = row * TILE_THREADS + threadIdx.x;
        if (dtype == F32) tile_memory<float4>()[slot] = {q.at[0], q.at[1], q.at[2], q.at[3]};
        else tile_memory<uint2>()[slot] = {narrow(q.at[0], q.at[1], dtype), narrow(q.at[2], q.at[3], dtype)};
    }

    DEVICE Quad get(int row) const {
        int slot = row * TILE_THREADS + threadIdx.x;
        if (dtype == F32) {
            float4 vector = tile_memory<float4>()[slot];
            return {{vector.x, vector.y, vector.z, vector.w}};
        }
        uint2 pairs = tile_memory<uint2>()[slot];
        return {
            {widen(pairs.x, dtype), widen(pairs.x >> 16, dtype), widen(pairs.y, dtype), widen(pairs.y >> 16, dtype)}};
    }
};

// The tile's codes in shared memory, on their way to a transposed copy. That copy's rows are padded with zeros to a
// multiple of 16.
struct StagedCodes {
    u32* words = tile_memory<u32>();

    // Rotating each warp's rows by four words avoids bank conflicts in both the writes and the reads.
    DEVICE u32& word(u32 warp, u32 row, u32 quad) const {
        return words[(warp * WARP_ROWS + row) * 32 + (quad + 4 * warp) % 32];
    }

    DEVICE void put(int row, u32 codes) const { word(threadIdx.x / 32, row, threadIdx.x % 32) = codes; }

    // A thread turns four columns of one warp's 16 rows into four stores of 16 bytes.
    DEVICE void store_transposed(Array to, i64 rows, i64 columns, i64 tile_row, i64 first_column) const {
        __syncthreads();
        const int source_warp = threadIdx.x % 8;
        const int quad = threadIdx.x / 8;
        const i64 row = tile_row * TILE + WARP_ROWS * source_warp;
        const i64 column = first_column + 4 * quad;
        u32 transposed[4][4];
        UNROLLED_FOR(r, 4) {
            // A 4 x 4 block of bytes is transposed in two rounds of byte permutations.
            u32 block[4];
            UNROLLED_FOR(i, 4) block[i] = word(source_warp, 4 * r + i, quad);
            UNROLLED_FOR(half, 2) {
                const u32 selector = half ? 0x7362 : 0x5140;
                const u32 low = __byte_perm(block[0], block[1], selector);
                const u32 high = __byte_perm(block[2], block[3], selector);
                transposed[2 * half][r] = __byte_perm(low, high, 0x5410);
                transposed[2 * half + 1][r] = __byte_perm(low, high, 0x7632);
            }
        }
        UNROLLED_FOR(i, 4)
            if (row < rows && column + i < columns)
                __stwb(reinterpret_cast<uint4*>(to.as<u8>() + (column + i) * ((rows + 15) / 16 * 16) + row),
                       {transposed[i][0], transposed[i][1], transposed[i][2], transposed[i][3]});
    }
};

// The power-of-two scale for a scaling block's amax.
struct BlockScale {
    // What the values are multiplied by.
    float factor;
    // Its inverse, as an E8M0 or an f32.
    u32 stored_bits;

    DEVICE BlockScale(const Matrix& to, float amax) {
        constexpr u32 ONE = 0x3f800000;
        constexpr u32 TWO_TO_127 = 0x7f000000;
        constexpr u32 TWO_TO_MINUS_127 = 0x400000;
        const Codec codec(to.values.dtype);
        if (to.scales.dtype == E8M0) {
            // The inverse scale is rounded up to a power of two.
            const u32 inverse = __float_as_uint(amax * (codec.e4m3 ? 1 / 448.0f : 1 / 57344.0f));
            stored_bits = inverse > TWO_TO_MINUS_127 ? (inverse + 0x7fffff) >> 23 : 0;
            factor = stored_bits < 255 ? __uint_as_float(TWO_TO_127 - (stored_bits << 23)) : not_a_number();
        } else {
            // The difference of two floats' bits has the exponent of their quotient. Clearing the mantissa rounds down.
            const u32 quotient = __float_as_uint(codec.largest()) + ONE - __float_as_uint(amax);
            const u32 bits = amax > 0 ? min(quotient, TWO_TO_127) & 0x7f800000 : ONE;
            factor = __uint_as_float(bits);
            stored_bits = max(TWO_TO_127 - bits, TWO_TO_MINUS_127);
        }
    }

    DEVICE void store(const Matrix& to, i64 index) const {
        if (to.scales.dtype == E8M0) to.scales.as<u8>()[index] = stored_bits;
        else to.scales.as<u32>()[index] = stored_bits;
    }
};

// The factor for the element at this position. The thread with its block's first element also stores the inverse.
DEVICE float block_scale(const Matrix& to, float amax, i64 row, i64 column) {
    const BlockScale scale(to, amax);
    // A scaling block's sizes are powers of two, so masks and shifts replace divisions.
    if (row < to.rows && column < to.columns && !(row & (to.tile_rows - 1)) && !(column & (to.tile_columns - 1)))
        scale.store(to,
                    (row >> __popc(to.tile_rows - 1)) * to.scales_per_row + (column >> __popc(to.tile_columns - 1)));
    return scale.factor;
}

// Casts the staged tile with block scales. Of a kernel's two copies, at most one may have blocks that are taller than
// a row, since no barrier guards a second use of `warp_amaxes`.
DEVICE void cast_with_block_scales(const Matrix& to, const TilePosition& position, StagedValues staged) {
    __shared__ float4 warp_amaxes[TILE_THREADS];
    // Under MXFP8 a value that is not finite makes its block's scale NaN. Other recipes leave it out of the amax.
    auto update_amaxes = [&](Quad& amaxes, Quad values) {
        UNROLLED_FOR(i, 4)
            amaxes.at[i] =
                fmaxf(amaxes.at[i], finite_magnitude(values.at[i], to.scales.dtype == E8M0 ? infinity() : 0));
    };
    auto max_over_block_columns = [&](Quad quad) {
        float thread_max = fmaxf(fmaxf(quad.at[0], quad.at[1]), fmaxf(quad.at[2], quad.at[3]));
        return to.tile_columns == 32 ? lanes_max<8>(thread_max) : lanes_max(thread_max);
    };

    // A block that is taller than a row spans several warps, and its scale serves all of this thread's rows.
    Quad scales{};
    if (to.tile_rows > 1) {
        Quad amaxes{};
        ROLLED for (int r = 0; r < WARP_ROWS; ++r)
            update_amaxes(amaxes, staged.get(r));
        warp_amaxes[threadIdx.x] = {amaxes.at[0], amaxes.at[1], amaxes.at[2], amaxes.at[3]};
        __syncthreads();
        ROLLED for (int step = 1; step < to.tile_rows / WARP_ROWS; ++step) {
            float4 other = warp_amaxes[threadIdx.x ^ 32 * step];
            update_amaxes(amaxes, {{other.x, other.y, other.z, other.w}});
        }
        float square_amax = max_over_block_columns(amaxes);
        UNROLLED_FOR(i, 4)
            scales.at[i] = block_scale(to, to.tile_columns > 1 ? square_amax : amaxes.at[i], position.first_row,
                                       position.column + i);
    }

    ROLLED for (int r = 0; r < WARP_ROWS && position.first_row + r < to.rows; ++r) {
        Quad values = staged.get(r);
        if (to.tile_rows == 1) {
            Quad amaxes{};
            update_amaxes(amaxes, values);
            float scale = block_scale(to, max_over_block_columns(amaxes), position.first_row + r, position.column);
            scales = {{scale, scale, scale, scale}};
        }
        to.values.store_bytes((position.first_row + r) * to.columns + position.column, position.count,
                              Codec(to.values.dtype).encode(values, scales));
    }
}
