// The fast path of the kernels that work in 128 x 128 tiles: bf16 or f16 that is 16-byte aligned, in rows of whole
// chunks.
//
// A thread takes one chunk from each of eight consecutive rows, and half a warp a whole row of the tile. cp.async
// brings all of them to the thread's own slots in shared memory at once, so the loops over them need not be unrolled.
//
// Shared memory holds a buffer for each input. The results replace the first inputs, and the next buffer then serves as
// `TileScratch`. src/kernels/quantize/cuda.rs computes the size.
#pragma once
#include "chunk.cuh"
#include "tensor_core.cuh"

constexpr int THREAD_ROWS = 8;
constexpr int CHUNKS_PER_TILE_ROW = TILE / 8;
constexpr int TILE_WARPS = TILE_THREADS / 32;

// One tile of 16-bit values in shared memory. Each thread uses only its own slots, and so needs no barrier.
struct TileBuffer {
    int index;

    DEVICE uint4& operator[](int row) const {
        return tile_memory<uint4>()[(index * THREAD_ROWS + row) * TILE_THREADS + threadIdx.x];
    }
};

// What the threads of a block exchange.
struct TileScratch {
    float4 column_sums[TILE_WARPS][TILE / 4];
    uint4 column_amaxes[TILE_WARPS][CHUNKS_PER_TILE_ROW];
    // Present only if there is a transposed copy.
    u32 codes[TILE * TILE / 4];

    DEVICE static TileScratch& in_buffer(int index) {
        return *reinterpret_cast<TileScratch*>(tile_memory<uint4>() + index * THREAD_ROWS * TILE_THREADS);
    }
};

// A thread's part of its block's tile. Tiles are numbered in row-major order.
struct ChunkPosition {
    u32 tile_row;
    i64 first_row;
    i64 column;
    // How many of its chunks lie inside the matrix.
    int count;
    bool is_column_inside;

    DEVICE ChunkPosition(i64 rows, i64 columns) {
        const u32 tiles_per_row = max(u32((columns + TILE - 1) / TILE), 1u);
        tile_row = blockIdx.x / tiles_per_row;
        first_row = i64(tile_row) * TILE + threadIdx.x / CHUNKS_PER_TILE_ROW * THREAD_ROWS;
        column = i64(blockIdx.x % tiles_per_row) * TILE + threadIdx.x % CHUNKS_PER_TILE_ROW * 8;
        is_column_inside = column < columns;
        count = is_column_inside ? count_within(rows - first_row, THREAD_ROWS) : 0;
    }

    // Starts loading the thread's chunks, with zeros for those outside the matrix. `stride` counts elements.
    DEVICE void start_loading(TileBuffer buffer, Array from, i64 stride, i64 first_column = 0) const {
        const u8* source = from.as<u8>() + (count ? 2 * (first_row * stride + first_column + column) : 0);
        UNROLLED_FOR(row, THREAD_ROWS) {
            cp_async_chunk(shared_address(&buffer[row]), source, row < count ? 16 : 0);
            source += 2 * stride;
        }
    }
};

DEVICE void wait_for_loads() {
    cp_async_commit();
    cp_async_wait<0>();
}

// Writes every output of an Emit for one tile, whose chunks outside the matrix must be zeros.
template <Type TYPE>
struct AlignedTile {
    const Emit& emit;
    const ChunkPosition position;
    const TileBuffer values;
    TileScratch& scratch;
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;

    DEVICE i64 first_index() const { return position.first_row * emit.columns + position.column; }

    DEVICE void stage_for_transpose(int row, uint2 codes) const {
        u32& first_word = StagedCodes{scratch.codes}.word(warp, lane / 16 * THREAD_ROWS + row, lane % 16 * 2);
        reinterpret_cast<uint2&>(first_word) = codes;
    }

    // The dense values, the per-tensor codes and the amax.
    DEVICE void emit_chunks(Emitter& emitter) const {
        const bool should_stage = emit.codes && emit.transposed;
        i64 index = first_index();
        int row = 0;
        ROLLED for (; row < position.count; ++row, index += emit.columns) {
            const uint2 codes = emit_chunk<TYPE>(emitter, index, values[row]);
            if (should_stage) stage_for_transpose(row, codes);
        }
        ROLLED for (; row < THREAD_ROWS && should_stage; ++row)
            stage_for_transpose(row, {});
    }

    DEVICE void sum_columns() const {
        ChunkValues sums{};
        UNROLLED_FOR(row, THREAD_ROWS) {
            const ChunkValues terms = widen_chunk<TYPE>(values[row]);
            UNROLLED_FOR(i, 8) sums.at[i] += terms.at[i];
        }
        // Each half of the warp adds up four of its lanes' eight columns.
        const bool is_second_half = lane >= 16;
        float totals[4];
        UNROLLED_FOR(i, 4) {
            const float kept = is_second_half ? sums.at[4 + i] : sums.at[i];
            totals[i] = kept + __shfl_xor_sync(ALL_LANES, is_second_half ? sums.at[i] : sums.at[4 + i], 16);
        }
        scratch.column_sums[warp][lane] = {totals[0], totals[1], totals[2], totals[3]};
        __syncthreads();
        if (warp != 0 || !position.is_column_inside) return;
        UNROLLED_FOR(other, TILE_WARPS - 1) {
            const float4 terms = scratch.column_sums[other + 1][lane];
            totals[0] += terms.x;
            totals[1] += terms.y;
            totals[2] += terms.z;
            totals[3] += terms.w;
        }
        float* row = emit.partial_sums.as<float>() + position.tile_row * emit.columns;
        __stwb(reinterpret_cast<float4*>(row + position.column) + is_second_half,
               {totals[0], totals[1], totals[2], totals[3]});
    }

    // Under MXFP8 a value that is not finite makes its block's scale NaN. Other recipes leave it out of the amax.
    DEVICE static u32 non_finite_replacements(const Matrix& to) {
        return to.scales.dtype == E8M0 ? PAIR_OF_INFINITIES<TYPE> : 0;
    }

    // The maximum over the lanes whose chunks lie in the same scaling block of a row.
    DEVICE static float max_along_row(const Matrix& to, float amax) {
        amax = lanes_max<4>(amax);
        if (int(to.tile_columns) == 32) return amax;
        amax = fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, 4));
        return fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, 8));
    }

    // For scaling blocks that are one row tall.
    DEVICE void cast_rows(const Matrix& to) const {
        const int stored_rows = position.column & (to.tile_columns - 1) ? 0 : position.count;
        i64 scale_index = position.first_row * to.scales_per_row + (position.column >> __popc(to.tile_columns - 1));
        i64 index = first_index();
        ROLLED for (int row = 0; row < THREAD_ROWS; ++row, index += emit.columns, scale_index += to.scales_per_row) {
            const MeasuredChunk<TYPE> chunk(values[row], non_finite_replacements(to));
            const BlockScale scale(to, max_along_row(to, larger_of_pair<TYPE>(chunk.amaxes)));
            if (row < stored_rows) scale.store(to, scale_index);
            const bool is_finite = chunk.is_finite && scale.factor == scale.factor;
            const uint2 codes = encode_chunk<TYPE>(chunk.values, eight_times(scale.factor), to.values.dtype, is_finite);
            if (row < position.count) store_codes(to.values, index, codes);
        }
    }

    // For scaling blocks that span several warps. Only one copy may have such, since no barrier guards a second use of
    // the scratch memory.
    DEVICE void cast_columns(const Matrix& to) const {
        uint4 amaxes{};
        bool is_finite = true;
        ROLLED for (int row = 0; row < THREAD_ROWS; ++row) {
            const MeasuredChunk<TYPE> chunk(values[row], non_finite_replacements(to));
            amaxes = max_magnitudes<TYPE>(amaxes, chunk.for_amax);
            is_finite &= chunk.is_finite;
        }
        auto from_other_half = [](u32 pair) { return __shfl_xor_sync(ALL_LANES, pair, 16); };
        amaxes = max_magnitudes<TYPE>(amaxes, {from_other_half(amaxes.x), from_other_half(amaxes.y),
                                               from_other_half(amaxes.z), from_other_half(amaxes.w)});
        if (lane < 16) scratch.column_amaxes[warp][lane] = amaxes;
        __syncthreads();
        ROLLED for (int step = 1; step < int(to.tile_rows) / WARP_ROWS; ++step)
            amaxes = max_magnitudes<TYPE>(amaxes, scratch.column_amaxes[warp ^ step][lane % 16]);

        const ChunkValues scales = int(to.tile_columns) == 1 ? column_scales(to, amaxes) : square_scale(to, amaxes);
        is_finite &= !non_finite_flags<TYPE>(pair_of_amaxes<TYPE>(amaxes));
        i64 index = first_index();
        ROLLED for (int row = 0; row < THREAD_ROWS; ++row, index += emit.columns) {
            const uint2 codes = encode_chunk<TYPE>(values[row], scales, to.values.dtype, is_finite);
            if (row < position.count) store_codes(to.values, index, codes);
            if (emit.transposed) stage_for_transpose(row, row < position.count ? codes : uint2{});
        }
    }

    DEVICE bool starts_block(const Matrix& to) const {
        return position.count && !(position.first_row & (to.tile_rows - 1)) &&
               !(position.column & (to.tile_columns - 1));
    }

    DEVICE i64 first_scale_of_row(const Matrix& to) const {
        return (position.first_row >> __popc(to.tile_rows - 1)) * to.scales_per_row;
    }

    // These two also store the inverse scales. A square's scales are f32.
    DEVICE ChunkValues square_scale(const Matrix& to, uint4 amaxes) const {
        const BlockScale scale(to, max_along_row(to, larger_of_pair<TYPE>(pair_of_amaxes<TYPE>(amaxes))));
        if (starts_block(to)) scale.store(to, first_scale_of_row(to) + position.column / TILE);
        return eight_times(scale.factor);
    }

    DEVICE ChunkValues column_scales(const Matrix& to, uint4 amaxes) const {
        ChunkValues scales = widen_chunk<TYPE>(amaxes);
        u32 stored[8];
        UNROLLED_FOR(i, 8) {
            const BlockScale scale(to, fabsf(scales.at[i]));
            scales.at[i] = scale.factor;
            stored[i] = scale.stored_bits;
        }
        if (!starts_block(to)) return scales;
        const i64 index = first_scale_of_row(to) + position.column;
        if (to.scales.dtype == E8M0) {
            auto four_bytes = [&](int i) {
                return stored[i] | stored[i + 1] << 8 | stored[i + 2] << 16 | stored[i + 3] << 24;
            };
            store_codes(to.scales, index, {four_bytes(0), four_bytes(4)});
        } else {
            UNROLLED_FOR(i, 2)
                __stwb(reinterpret_cast<uint4*>(to.scales.as<u32>() + index) + i,
                       {stored[4 * i], stored[4 * i + 1], stored[4 * i + 2], stored[4 * i + 3]});
        }
        return scales;
    }

    // The caller must then finish `emitter`.
    DEVICE void write_outputs(Emitter& emitter) const {
        if (emit.dense || emit.codes || emit.amax) emit_chunks(emitter);
        ROLLED for (int copy = 0; copy < 2 && emit.block_scaled[copy].values; ++copy) {
            if (int(emit.block_scaled[copy].tile_rows) == 1) cast_rows(emit.block_scaled[copy]);
            else cast_columns(emit.block_scaled[copy]);
        }
#if __CUDA_ARCH__ >= 890
        store_swizzled_scales(emit, position.tile_row * TILE, position.column - lane % 16 * 8);
#endif
        if (emit.transposed) {
            // Unchecked: its barrier in the build for sm_80, whose GPUs never ask for a transposed copy.
            StagedCodes{scratch.codes}.store_transposed(emit.transposed, emit.rows, emit.columns, position.tile_row,
                                                        position.column - lane % 16 * 8);
        }
        if (emit.partial_sums) sum_columns();
    }
};

// Emits the results in the first `parts` buffers. Each is the same tile of one of that many equal ranges of the
// columns.
template <Type TYPE>
DEVICE void emit_buffers(const Emit& emit, ChunkPosition position, int parts = 1) {
    Emitter emitter(emit);
    ROLLED for (int part = 0; part < parts; ++part, position.column += emit.columns / 2) {
        // The scratch memory has held an input, or has served the part before.
        __syncthreads();
        AlignedTile<TYPE>{emit, position, {part}, TileScratch::in_buffer(parts)}.write_outputs(emitter);
    }
    emitter.finish();
}
