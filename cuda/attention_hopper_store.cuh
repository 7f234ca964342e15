// How the attention kernels for sm_90a store a result: as 16-bit values, as FP8 with the amax, and as column sums.
#pragma once
#include "attention_hopper.cuh"
#include "chunk.cuh"

// Stores the inverse of the cast's scale. Every thread of the grid must call it.
DEVICE void store_inverse_scale(const Emit& emit) {
    if (blockIdx.x == 0 && threadIdx.x == 0) Emitter(emit, /*is_leader=*/true);
}

// Stores one warp's 16 rows of a block's results.
//
// So that each lane moves 16 bytes at a time, they pass through the warp's own rows of `staging`. A lane then has the
// same chunk of several rows.
template <Type TYPE, int HEAD_DIM, class Block>
struct ResultStore {
    static constexpr int CHUNKS_PER_ROW = HEAD_DIM / 8;
    static constexpr int ROWS_PER_STEP = 32 / CHUNKS_PER_ROW;
    static constexpr int STEPS = 16 / ROWS_PER_STEP;

    const Block& block;
    // A tile whose rows of this warp nothing will read any more.
    const HeadTile<RESIDENT_ROWS, HEAD_DIM> staging;
    // It counts from the first consumer warp.
    const int warp;
    const Emit& emit = block.hopper_params.emit;
    // Its scale comes from global memory, so construct this before the main loop.
    const Emitter fresh_emitter{emit, /*is_leader=*/false};

    // Multiplies each of the thread's two rows of `values` by its scale. All consumer warps must call it.
    DEVICE void store(const Heads& result, float (&values)[HEAD_DIM / 2], const float (&row_scales)[2]) const {
        u32 pairs[HEAD_DIM / 4];
        UNROLLED_FOR(i, HEAD_DIM / 2) values[i] *= row_scales[i / 2 % 2];
        round_to_pairs(pairs, values, TYPE);
        staging.store_rows(warp, pairs);
        __syncwarp();

        const u32 lane = reread_lane();
        const u32 first_row = 16 * warp + lane / CHUNKS_PER_ROW;
        const int rows_left = block.resident_length - block.resident_start - first_row;
        auto is_inside = [&](int step) { return step * ROWS_PER_STEP < rows_left; };
        auto staged_chunk = [&](int step) {
            return load_shared_chunk(staging.chunk_address(first_row + step * ROWS_PER_STEP, lane % CHUNKS_PER_ROW));
        };
        uint4 chunks[STEPS]{};
        UNROLLED_FOR(step, STEPS)
            if (is_inside(step)) chunks[step] = staged_chunk(step);

        const i64 column = result.column(block.resident_head) + lane % CHUNKS_PER_ROW * 8;
        const i64 first_index = block.resident().token(block.resident_start + first_row) * result.token_stride + column;
        const i64 step_stride = ROWS_PER_STEP * block.resident().stride * result.token_stride;
        // Stores the lane's part of each of its rows, of which the first starts at `address`.
        auto store_rows = [&](auto* address, auto(&parts)[STEPS]) {
            UNROLLED_FOR(step, STEPS) {
                if (is_inside(step)) __stwb(reinterpret_cast<decltype(&parts[0])>(address), parts[step]);
                address += step_stride;
            }
        };
        if (result.values) store_rows(result.values.as<u16>() + first_index, chunks);

        if (emit.codes || emit.amax) {
            uint4 largest = chunks[0];
            UNROLLED_FOR(step, STEPS - 1) largest = max_magnitudes<TYPE>(largest, chunks[step + 1]);
            const u32 amaxes = pair_of_amaxes<TYPE>(largest);
            Emitter emitter = fresh_emitter;
            if (non_finite_flags<TYPE>(amaxes)) {
                ROLLED for (int step = 0; step < STEPS && is_inside(step); ++step)
                    emit_chunk<TYPE>(emitter, first_index + step * step_stride, staged_chunk(step));
            } else {
                emitter.amax = larger_of_pair<TYPE>(amaxes);
                if (emit.codes) {
                    uint2 codes[STEPS];
                    auto encode_as = [&](Type fp8) {
                        UNROLLED_FOR(step, STEPS)
                            codes[step] =
                                encode_chunk<TYPE>(chunks[step], eight_times(emitter.scale), fp8, /*is_finite=*/true);
                    };
                    if (emit.codes.dtype == E4M3) encode_as(E4M3);
                    else encode_as(E5M2);
                    store_rows(emit.codes.as<u8>() + first_index, codes);
                }
            }
            // Magnitudes order as their bits do, and an integer maximum gives the same result in any order.
            const u32 warp_amax = __reduce_max_sync(ALL_LANES, __float_as_uint(emitter.amax));
            if (emit.amax && lane == 0) atomicMax(emit.amax.as<u32>(), warp_amax);
        }

        if (emit.partial_sums) store_column_sums(chunks, column);
    }

    // The block's tokens make one row of the partial sums. `column` is that of this lane's chunks.
    DEVICE void store_column_sums(const uint4 (&chunks)[STEPS], i64 column) const {
        __shared__ float4 warp_sums[CONSUMER_WARPS][32];
        const u32 lane = reread_lane();
        ChunkValues sums = widen_chunk<TYPE>(chunks[0]);
        UNROLLED_FOR(step, STEPS - 1) {
            const ChunkValues terms = widen_chunk<TYPE>(chunks[step + 1]);
            UNROLLED_FOR(i, 8) sums.at[i] += terms.at[i];
        }
        // Of the lanes with the same chunk, every second one goes on with its first four sums, and the others with the
        // rest.
        const bool has_second_half = lane / CHUNKS_PER_ROW % 2;
        float half[4];
        UNROLLED_FOR(i, 4) {
            const float received =
                __shfl_xor_sync(ALL_LANES, has_second_half ? sums.at[i] : sums.at[4 + i], CHUNKS_PER_ROW);
            half[i] = (has_second_half ? sums.at[4 + i] : sums.at[i]) + received;
            if (ROWS_PER_STEP == 4) half[i] += __shfl_xor_sync(ALL_LANES, half[i], 2 * CHUNKS_PER_ROW);
        }

        // Redundant: for a kernel's first result. For a second, it keeps a warp from overwriting what is still read.
        sync_consumer_warps();
        warp_sums[warp][lane] = {half[0], half[1], half[2], half[3]};
        sync_consumer_warps();
        if (warp != 0 || lane >= 2 * CHUNKS_PER_ROW) return;
        float4 total{};
        UNROLLED_FOR(other, CONSUMER_WARPS) {
            const float4 part = warp_sums[other][lane];
            total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
        }
        // Keys have column sums only if they are the same tokens as the queries.
        const i64 row = block.first_query_tile(RESIDENT_ROWS) + block.resident_start / RESIDENT_ROWS;
        float* address = emit.partial_sums.as<float>() + row * emit.columns + column + 4 * has_second_half;
        __stwb(reinterpret_cast<float4*>(address), total);
    }
};
