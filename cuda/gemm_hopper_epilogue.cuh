// The epilogue warps of the sm_90a GEMM. They load what the consumers add to a tile, and do all that follows its
// rounding, while the consumers multiply the next one.
//
// Half a warp takes one row of a subtile at a time, and each lane one chunk of eight values. The warps take pairs of
// rows in turns. A lane thus meets the same chunks of the output tile in every step, and needs no barrier between them.
#pragma once
#include "chunk.cuh"
#include "gemm_hopper.cuh"

// Rounding a sum of two such values to f32 first, as separate kernels do, gives the same bits.
template <Type TYPE>
DEVICE uint4 add_chunks(uint4 left, uint4 right) {
    auto add = [](u32 pair, u32 other) {
        if (TYPE == BF16) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
        else asm("add.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
        return pair;
    };
    return {add(left.x, right.x), add(left.y, right.y), add(left.z, right.z), add(left.w, right.w)};
}

// Like `cp_async_chunk` for a whole chunk, under a predicate, so that it needs no branch.
DEVICE void cp_async_chunk_if(bool condition, u32 destination, const u8* source) {
    asm volatile(
        "{.reg .pred copies; setp.ne.u32 copies, %2, 0; @copies cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(
            destination),
        "l"(__cvta_generic_to_global(source)), "r"(u32(condition))
        : "memory");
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

    // Calls `body(index, address)` for each chunk, with its places in the emitted tensors and in the output tile.
    template <class Body>
    DEVICE void for_each_chunk(Chunks chunks, Body body) const {
        i64 index = chunks.row * params.emit.columns + chunks.column;
        const i64 step = row_step() * params.emit.columns;
        const u32 shared_step = address_step();
        ROLLED for (int i = 0; i < chunks.count; ++i, index += step, chunks.address += shared_step)
            body(index, chunks.address);
    }

    // Also gives `body` the chunk at the same place in `other`, which is a matrix like D. Those come through shared
    // memory, which keeps several in flight without holding registers.
    template <class Body>
    DEVICE void for_each_chunk_with(Chunks chunks, Array other, Body body) const {
        constexpr u32 SLOT_BYTES = 32 * 16;
        const u32 first_slot = memory.prefetched(warp) + 16 * reread_lane();
        const i64 step_bytes = 2 * row_step() * params.gemm.n;
        const u8* source = other.as<u8>() + 2 * (chunks.row * params.gemm.n + chunks.column);
        int requested = 0;
        auto next_slot = [&] { return first_slot + u32(requested) % PREFETCHED_CHUNKS * SLOT_BYTES; };
        auto request = [&](u32 slot) {
            cp_async_chunk_if(requested < chunks.count, slot, source);
            cp_async_commit();
            source += step_bytes;
            ++requested;
        };
        UNROLLED_FOR(i, PREFETCHED_CHUNKS) request(next_slot());
        for_each_chunk(chunks, [&](i64 index, u32 address) {
            const u32 slot = next_slot();
            cp_async_wait<PREFETCHED_CHUNKS - 1>();
            const uint4 other_chunk = load_shared_chunk(slot);
            request(slot);
            body(index, address, other_chunk);
        });
    }

    template <Type TYPE>
    DEVICE void add_residual_and_emit(Chunks chunks) {
        if (!params.gemm.residual)
            return for_each_chunk(
                chunks, [&](i64 index, u32 address) { emit_chunk<TYPE>(emitter, index, load_shared_chunk(address)); });
        for_each_chunk_with(chunks, params.gemm.residual, [&](i64 index, u32 address, uint4 residual) {
            emit_chunk<TYPE>(emitter, index, add_chunks<TYPE>(load_shared_chunk(address), residual));
        });
    }

    template <Type TYPE>
    DEVICE void activate_and_emit(Chunks chunks) {
        const Formula& activation = params.activation;
        for_each_chunk(chunks, [&](i64 index, u32 address) {
            ChunkValues values = widen_chunk<TYPE>(load_shared_chunk(address));
            activation.with_constant_curve([&](int curve) {
                UNROLLED_FOR(i, 8) values.at[i] = activation.at(curve, values.at[i]).x;
            });
            if (SUBTILES == 2 && params.is_gated()) {
                const ChunkValues linears = widen_chunk<TYPE>(load_shared_chunk(address + 2 * SUBTILE_N));
                UNROLLED_FOR(i, 8) values.at[i] *= activation.factor(linears.at[i]);
            }
            emit_chunk<TYPE>(emitter, index, narrow_chunk<TYPE>(values));
        });
    }

    template <Type TYPE>
    DEVICE void differentiate_and_emit(Chunks chunks, int tile_row) {
        const Formula& activation = params.activation;
        ChunkValues sums{};
        for_each_chunk_with(chunks, params.preactivation, [&](i64 index, u32 address, uint4 preactivation) {
            ChunkValues values = widen_chunk<TYPE>(preactivation);
            activation.with_constant_curve([&](int curve) {
                UNROLLED_FOR(i, 8) values.at[i] = activation.at(curve, values.at[i]).y;
            });
            const ChunkValues gradients = widen_chunk<TYPE>(load_shared_chunk(address));
            UNROLLED_FOR(i, 8) values.at[i] *= gradients.at[i];
            const uint4 chunk = narrow_chunk<TYPE>(values);
            values = widen_chunk<TYPE>(chunk);
            UNROLLED_FOR(i, 8) sums.at[i] += values.at[i];
            emit_chunk<TYPE>(emitter, index, chunk);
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
        if (chunks.column < int(params.gemm.n) && tile_row * TILE_M < int(params.gemm.m))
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
        for_each_tile<SUBTILES>(params, [&](const Tile& tile) INLINED {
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
