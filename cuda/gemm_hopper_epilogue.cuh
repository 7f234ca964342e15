// The epilogue warps of the sm_90a GEMM. They load what the consumers add to a tile, and do all that follows its
// rounding, while the consumers multiply the next one.
//
// Half a warp takes one row of a subtile at a time, and each lane one chunk of eight values. The warps take pairs of
// rows in turns. A lane thus meets the same chunks of the output tile in every step, and needs no barrier between them.
#pragma once
#include "gemm_hopper.cuh"

// The values of one chunk, widened to f32.
struct ChunkValues {
    float at[8];
};

template <Type TYPE>
DEVICE ChunkValues widen_chunk(uint4 chunk) {
    const u32 pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    ChunkValues values;
    UNROLLED_FOR(i, 8) values.at[i] = widen(pairs[i / 2] >> i % 2 * 16, TYPE);
    return values;
}

template <Type TYPE>
DEVICE uint4 narrow_chunk(const ChunkValues& values) {
    auto pair = [&](int i) { return narrow(values.at[2 * i], values.at[2 * i + 1], TYPE); };
    return {pair(0), pair(1), pair(2), pair(3)};
}

DEVICE void store_chunk(Array to, i64 index, uint4 chunk) {
    __stwb(reinterpret_cast<uint4*>(to.as<u16>() + index), chunk);
}

// Four FP8 codes by the hardware's cast, which saturates infinity too.
template <Type TYPE>
DEVICE u32 saturated_codes(const float* values, float scale) {
    u16 pairs[2];
    UNROLLED_FOR(i, 2) {
        const float low = __fmul_rn(values[2 * i], scale);
        const float high = __fmul_rn(values[2 * i + 1], scale);
        if (TYPE == E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
        else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
    }
    u32 codes;
    asm("mov.b32 %0, {%1, %2};" : "=r"(codes) : "h"(pairs[0]), "h"(pairs[1]));
    return codes;
}

// Calls `body` with the activation's curve as a constant.
template <class Body>
DEVICE void dispatch_curve(const Formula& activation, Body body) {
    const int curve = activation.curve;
    if (curve == SWISH) body(SWISH);
    else if (curve == ERF) body(ERF);
    else if (curve == SIGMOID) body(SIGMOID);
    else body(curve == RELU ? RELU : SQUARED_RELU);
}

template <int SUBTILES>
struct EpilogueWarp {
    using Memory = GemmSharedMemory<SUBTILES>;
    using Tile = GemmTile<SUBTILES>;

    // One lane's chunks of a subtile, from the top down.
    struct Chunks {
        // Those that lie inside D.
        int count;
        // The first one's place in the output tile, and its row and column in D.
        u32 address;
        i64 row;
        int column;
    };

    const HopperGemm& params;
    // It counts from the first epilogue warp.
    const int warp;
    const Memory memory{};
    Pipeline output_pipeline = memory.output_pipeline();
    // One thread of the grid writes the cast's inverse scale.
    Emitter emitter{params.emit, warp == 0 && threadIdx.x % 32 == 0 && blockIdx.x == 0};

    // The first row of this lane in a tile, and from one of its rows to the next.
    DEVICE int first_row() const { return 2 * warp + reread_lane() / 16; }
    DEVICE int row_step() const { return 2 * params.epilogue_warps(); }
    DEVICE u32 address_step() const { return row_step() * Memory::OUTPUT_ROW_BYTES; }

    DEVICE Chunks chunks_of(const Tile& tile, TileOrigin<int> origin, int subtile) const {
        const int row = first_row();
        const int column_in_subtile = reread_lane() % 16 * 8;
        const int column = tile.slab_mn(origin, 1 + subtile) + column_in_subtile;
        // The gates of a gated activation end where its linear half begins.
        const int end_column = subtile == 0 ? params.emit.columns : params.gemm.n;
        const int rows = column < end_column ? max(min(tile.m() - origin.m, TILE_M) - row, 0) : 0;
        const int pairs_of_rows = (rows + 1) / 2;
        return {params.has_block_scales() ? pairs_of_rows : (pairs_of_rows + SPARE_WARPS - 1) / SPARE_WARPS,
                memory.output(row, subtile * SUBTILE_N + column_in_subtile), tile.first_output_row() + origin.m + row,
                column};
    }

    // The consumers multiply by one factor, unless the product of the two scales would leave the normal range.
    DEVICE void load_factors(const Tile& tile) const {
        const bool has_tensor_scales = params.accumulation == FP8_FAST_ACCUM || params.accumulation == FP8_PROMOTED;
        const float a_scale = has_tensor_scales ? params.gemm.a.matrix.scale_at(tile.group.index) : 1;
        const float b_scale = has_tensor_scales ? params.gemm.b.matrix.scale_at(tile.group.index) : 1;
        const float product = a_scale * b_scale;
        const bool is_normal = fabsf(product) >= SMALLEST_NORMAL_F32 && fabsf(product) <= LARGEST_F32;
        store_shared(memory.factor(0), is_normal ? product : a_scale, is_normal ? 1 : b_scale);
    }

    DEVICE void load_bias(const Tile& tile, TileOrigin<int> origin) const {
        ROLLED for (int i = 32 * warp + reread_lane(); i < SUBTILES * SUBTILE_N; i += 32 * params.epilogue_warps()) {
            const int column = tile.slab_mn(origin, 1 + i / SUBTILE_N) + i % SUBTILE_N;
            const i64 n = params.gemm.n;
            store_shared(memory.bias(i), column < n ? params.gemm.bias.get(tile.group.index * n + column) : 0);
        }
    }

    // Fills the output tile with the addend, and with zeros past the edges of D.
    DEVICE void load_addend(const Tile& tile, TileOrigin<int> origin) const {
        ROLLED for (int subtile = 0; subtile < SUBTILES; ++subtile) {
            Chunks chunks = chunks_of(tile, origin, subtile);
            const u8* source = params.addend().template as<u8>() + 2 * (chunks.row * params.gemm.n + chunks.column);
            ROLLED for (int row = first_row(); row < TILE_M; row += row_step()) {
                cp_async_chunk(chunks.address, source, chunks.count-- > 0 ? 16 : 0);
                chunks.address += address_step();
                source += 2 * row_step() * params.gemm.n;
            }
        }
        cp_async_commit();
        cp_async_wait<0>();
    }

    DEVICE void store_to_d(Chunks chunks) const {
        u16* destination = params.gemm.d.as<u16>() + chunks.row * params.gemm.n + chunks.column;
        const i64 step = row_step() * params.gemm.n;
        _Pragma("unroll 4") for (int i = 0; i < chunks.count; ++i, destination += step) {
            __stwb(reinterpret_cast<uint4*>(destination), load_shared_chunk(chunks.address));
            chunks.address += address_step();
        }
    }

    // Writes the outputs of `params.emit` for one chunk, and returns its values.
    template <Type TYPE>
    DEVICE ChunkValues emit_chunk(i64 index, uint4 chunk) {
        const Emit& emit = params.emit;
        if (emit.dense) store_chunk(emit.dense, index, chunk);
        const ChunkValues values = widen_chunk<TYPE>(chunk);
        if (!emit.codes && !emit.amax) return values;

        u32 codes[2];
        if (emit.codes.dtype == E4M3)
            UNROLLED_FOR(i, 2) codes[i] = saturated_codes<E4M3>(values.at + 4 * i, emitter.scale);
        else
            UNROLLED_FOR(i, 2) codes[i] = saturated_codes<E5M2>(values.at + 4 * i, emitter.scale);
        // This passes over a NaN.
        float amax = emitter.amax;
        UNROLLED_FOR(i, 8) amax = fmaxf(amax, fabsf(values.at[i]));
        if (__builtin_expect(amax == infinity(), false)) {
            // The amax leaves an infinity out. In both FP8 types, the code after the saturated one is right for it.
            amax = emitter.amax;
            uint4 remaining = chunk;
            u64 increments = 0;
            ROLLED for (int i = 0; i < 8; ++i) {
                const float magnitude = fabsf(widen(remaining.w >> 16, TYPE));
                amax = fmaxf(amax, finite_magnitude(magnitude, 0));
                increments = increments << 8 | (magnitude == infinity());
                remaining = {remaining.x << 16, __funnelshift_l(remaining.x, remaining.y, 16),
                             __funnelshift_l(remaining.y, remaining.z, 16),
                             __funnelshift_l(remaining.z, remaining.w, 16)};
            }
            codes[0] += u32(increments);
            codes[1] += u32(increments >> 32);
        }
        emitter.amax = amax;
        if (emit.codes) __stwb(reinterpret_cast<uint2*>(emit.codes.as<u8>() + index), {codes[0], codes[1]});
        return values;
    }

    // Calls `body(index, address, second)` for each chunk. `index` is its place in the emitted tensors, and `second` is
    // the chunk that `second_input` has there, if that is present. Those come through shared memory, which keeps
    // several in flight without holding registers.
    template <class Body>
    DEVICE void for_each_chunk(Chunks chunks, Array second_input, Body body) const {
        const i64 step = row_step() * params.emit.columns;
        i64 index = chunks.row * params.emit.columns + chunks.column;
        const u32 slots = memory.prefetched(warp) + 16 * reread_lane();
        auto slot = [&](u32 i) { return slots + i % PREFETCHED_CHUNKS * 32 * 16; };
        auto prefetch = [&](int i, i64 index) {
            if (i < chunks.count) cp_async_chunk(slot(i), second_input.as<u8>() + 2 * index, 16);
            cp_async_commit();
        };
        if (second_input)
            UNROLLED_FOR(i, PREFETCHED_CHUNKS) prefetch(i, index + i * step);
        ROLLED for (int i = 0; i < chunks.count; ++i, index += step, chunks.address += address_step()) {
            uint4 second{};
            if (second_input) {
                cp_async_wait<PREFETCHED_CHUNKS - 1>();
                second = load_shared_chunk(slot(i));
                prefetch(i + PREFETCHED_CHUNKS, index + PREFETCHED_CHUNKS * step);
            }
            body(index, chunks.address, second);
        }
    }

    template <Type TYPE>
    DEVICE void add_residual_and_emit(Chunks chunks) {
        for_each_chunk(chunks, params.gemm.residual, [&](i64 index, u32 address, uint4 residual) {
            uint4 chunk = load_shared_chunk(address);
            if (params.gemm.residual) {
                ChunkValues values = widen_chunk<TYPE>(chunk);
                const ChunkValues addends = widen_chunk<TYPE>(residual);
                UNROLLED_FOR(i, 8) values.at[i] += addends.at[i];
                chunk = narrow_chunk<TYPE>(values);
            }
            emit_chunk<TYPE>(index, chunk);
        });
    }

    template <Type TYPE>
    DEVICE void activate_and_emit(Chunks chunks) {
        const Formula& activation = params.activation;
        for_each_chunk(chunks, Array{}, [&](i64 index, u32 address, uint4) {
            ChunkValues values = widen_chunk<TYPE>(load_shared_chunk(address));
            dispatch_curve(activation, [&](int curve) {
                UNROLLED_FOR(i, 8) values.at[i] = activation.at(curve, values.at[i]).x;
            });
            if (SUBTILES == 2 && params.is_gated()) {
                const ChunkValues linears = widen_chunk<TYPE>(load_shared_chunk(address + 2 * SUBTILE_N));
                UNROLLED_FOR(i, 8) values.at[i] *= activation.factor(linears.at[i]);
            }
            emit_chunk<TYPE>(index, narrow_chunk<TYPE>(values));
        });
    }

    template <Type TYPE>
    DEVICE void differentiate_and_emit(Chunks chunks, int tile_row) {
        const Formula& activation = params.activation;
        ChunkValues sums{};
        for_each_chunk(chunks, params.preactivation, [&](i64 index, u32 address, uint4 preactivation) {
            ChunkValues values = widen_chunk<TYPE>(preactivation);
            dispatch_curve(activation, [&](int curve) {
                UNROLLED_FOR(i, 8) values.at[i] = activation.at(curve, values.at[i]).y;
            });
            const ChunkValues gradients = widen_chunk<TYPE>(load_shared_chunk(address));
            UNROLLED_FOR(i, 8) values.at[i] *= gradients.at[i];
            values = emit_chunk<TYPE>(index, narrow_chunk<TYPE>(values));
            UNROLLED_FOR(i, 8) sums.at[i] += values.at[i];
        });
        if (!params.emit.partial_sums) return;

        // Each half of the warp adds up and stores four of its lanes' eight columns.
        const bool is_second_half = reread_lane() >= 16;
        float totals[4];
        UNROLLED_FOR(i, 4) {
            const float kept = is_second_half ? sums.at[4 + i] : sums.at[i];
            totals[i] = kept + __shfl_xor_sync(ALL_LANES, is_second_half ? sums.at[i] : sums.at[4 + i], 16);
        }
        const i64 index = (tile_row * params.epilogue_warps() + warp) * params.gemm.n + chunks.column;
        if (chunks.column < int(params.gemm.n))
            __stwb(reinterpret_cast<float4*>(params.emit.partial_sums.as<float>() + index) + is_second_half,
                   {totals[0], totals[1], totals[2], totals[3]});
    }

    template <Type TYPE>
    DEVICE void emit_subtile(Chunks chunks, int tile_row) {
        if (params.epilogue == EMIT) add_residual_and_emit<TYPE>(chunks);
        else if (params.epilogue == ACTIVATION_FORWARD) activate_and_emit<TYPE>(chunks);
        else differentiate_and_emit<TYPE>(chunks, tile_row);
    }

    DEVICE void store_tile(const Tile& tile, TileOrigin<int> origin) {
        ROLLED for (int subtile = 0; subtile < SUBTILES; ++subtile) {
            const Chunks chunks = chunks_of(tile, origin, subtile);
            if (params.epilogue == STORE || params.epilogue == ACTIVATION_FORWARD) store_to_d(chunks);
            // The linear half of a gated activation is emitted with its gates.
            if (params.epilogue == STORE || (subtile == 1 && params.is_gated())) continue;
            if (params.emit.dtype == BF16) emit_subtile<BF16>(chunks, origin.m / TILE_M);
            else emit_subtile<F16>(chunks, origin.m / TILE_M);
        }
    }

    DEVICE void run() {
        const bool has_16_bit_output = params.emit.dtype != F32;
        for_each_tile<SUBTILES>(params, [&](const Tile& tile) {
            const TileOrigin<int> origin = tile.origin();
            if (warp == 0 && reread_lane() == 0) load_factors(tile);
            if (params.gemm.bias) load_bias(tile, origin);
            if (params.addend() && has_16_bit_output) load_addend(tile, origin);
            output_pipeline.full_barrier().sync_warp_and_arrive();

            output_pipeline.advance();
            output_pipeline.wait_until_empty();
            if (has_16_bit_output) store_tile(tile, origin);
        });
        const float amax = lanes_max(emitter.amax);
        if (params.emit.amax && reread_lane() == 0) atomicMax(params.emit.amax.as<u32>(), __float_as_uint(amax));
    }
};
