// The consumer warps of the sm_90a GEMM: the main loops, and the steps of the epilogue that come before the rounding.
#pragma once
#include "gemm_hopper.cuh"

template <int SUBTILES>
struct GemmConsumer {
    using Memory = GemmSharedMemory<SUBTILES>;
    using Tile = GemmTile<SUBTILES>;
    static constexpr int TILE_N = SUBTILES * SUBTILE_N;
    // One lane's part of its warp's 16 rows of a tile, in the layout of accumulators.
    static constexpr int SUM_COUNT = TILE_N / 2;
    using Sums = float[SUM_COUNT];

    const HopperGemm& params;
    // It counts from the first consumer warp.
    const int warp;
    const Memory memory{};
    Pipeline pipeline = memory.operand_pipeline();
    Pipeline output_pipeline = memory.output_pipeline();
    // The lanes that release a stage do so in one block each: this one, and the other that reads the same B.
    const bool releases_stages = reread_lane() <= multicasts<SUBTILES>(params);
    const u32 released_barriers =
        SUBTILES == 1 ? pipeline.barriers : address_in_block(pipeline.barriers, (blockIdx.x ^ reread_lane()) % 2);

    // This warpgroup's 64 rows of A in the current stage.
    template <Major MAJOR>
    DEVICE SharedOperand<MAJOR> a_operand() const {
        return {memory.slab(0, 0) + warp / 4 * SLAB_BYTES / 2, SLAB_BYTES / 2,
                pipeline.stage * (Memory::STAGE_BYTES / 16)};
    }

    // B from this subtile on.
    template <Major MAJOR>
    DEVICE SharedOperand<MAJOR> b_operand(int subtile) const {
        return {memory.slab(0, 1), SLAB_BYTES / 2,
                pipeline.stage * (Memory::STAGE_BYTES / 16) + subtile * SLAB_BYTES / 16};
    }

    // The warp's lanes must be in step, as they are after a `wgmma_wait`.
    DEVICE void release(u32 stage) const {
        const Mbarrier barrier = Pipeline{released_barriers, Memory::STAGES, stage}.empty_barrier();
        if (SUBTILES == 1) barrier.arrive_after_wgmma();
        else if (releases_stages) arrive_in_cluster(barrier);
    }

    // The main loop in which the tensor cores keep the sums. It releases a stage while the next one's wgmmas run.
    template <Type A, Type B, Major A_MAJOR, Major B_MAJOR>
    DEVICE void mainloop(Sums& sums, int k_blocks) {
        auto issue_stage = [&] {
            constexpr bool should_accumulate = true;
            UNROLLED_FOR(k_step, K_STEPS)
                wgmma_ss<A, B>(sums, a_operand<A_MAJOR>(), b_operand<B_MAJOR>(0), k_step, should_accumulate);
            wgmma_commit();
        };
        pipeline.wait_until_full();
        wgmma_fence(sums);
        issue_stage();
        ROLLED for (int k_block = 1; k_block < k_blocks; ++k_block) {
            const u32 previous_stage = pipeline.stage;
            pipeline.advance();
            pipeline.wait_until_full();
            // Redundant: only wgmmas of one shape have used the sums since the last fence, but ptxas expects one here.
            wgmma_fence();
            issue_stage();
            wgmma_wait<1>();
            release(previous_stage);
        }
        wgmma_wait<0>(sums);
        release(pipeline.stage);
        pipeline.advance();
    }

    // Issues the wgmmas that make `partial` the sum of `STEPS` k-steps of one subtile.
    template <Type A, Type B, int STEPS>
    DEVICE void start_partial_sums(float (&partial)[64], int subtile, int first_step) const {
        SharedOperand<K_MAJOR> a = a_operand<K_MAJOR>();
        SharedOperand<K_MAJOR> b = b_operand<K_MAJOR>(subtile);
        a.offset_chunks += 2 * first_step;
        b.offset_chunks += 2 * first_step;
        wgmma_fence(partial);
        UNROLLED_FOR(k_step, STEPS) wgmma_ss<A, B>(partial, a, b, k_step, k_step > 0);
        wgmma_commit();
    }

    // FP8 tensor cores keep few bits of a sum, so this main loop promotes each k-block's partial sums to the f32 total.
    // Meanwhile the tensor cores work for the other warpgroup.
    template <Type A, Type B>
    DEVICE void promoting_mainloop(Sums& sums, int k_blocks) {
        float partial[64];
        ROLLED for (int k_block = 0; k_block < k_blocks; ++k_block, pipeline.advance()) {
            pipeline.wait_until_full();
            UNROLLED_FOR(subtile, SUBTILES) {
                start_partial_sums<A, B, K_STEPS>(partial, subtile, 0);
                wgmma_wait<0>(partial);
                if (subtile == SUBTILES - 1) release(pipeline.stage);
                UNROLLED_FOR(i, 64) sums[64 * subtile + i] += partial[i];
            }
        }
    }

    // The same for scales that change after every `STEPS` k-steps. B has one for each `B_BLOCK_N` columns.
    template <Type A, Type B, int STEPS, int B_BLOCK_N>
    DEVICE void block_scaled_mainloop(Sums& sums, int k_blocks) {
        const u32 lane = reread_lane();
        const u32 a_scales_offset = 4 * (16 * warp + lane / 4);
        const u32 b_scales_offset = B_BLOCK_N == 1 ? 16 * (lane % 4) : 0;
        float partial[64];
        ROLLED for (int k_block = 0; k_block < k_blocks; ++k_block, pipeline.advance()) {
            pipeline.wait_until_full();
            ROLLED for (int block = 0; block < K_STEPS / STEPS; ++block) {
                float a_scales[2];
                UNROLLED_FOR(subtile, SUBTILES) {
                    start_partial_sums<A, B, STEPS>(partial, subtile, block * STEPS);
                    const u32 a_address = memory.scales(pipeline.stage, block, 0) + a_scales_offset;
                    const u32 b_address = memory.scales(pipeline.stage, block, 1 + subtile) + b_scales_offset;
                    if (subtile == 0)
                        UNROLLED_FOR(h, 2) a_scales[h] = load_shared(a_address + 32 * h);

                    float* const total = sums + 64 * subtile;
                    if constexpr (B_BLOCK_N == SUBTILE_N) {
                        const float b_scale = load_shared(b_address);
                        wgmma_wait<0>(partial);
                        UNROLLED_FOR(i, 64) total[i] = fmaf(partial[i], a_scales[i / 2 % 2] * b_scale, total[i]);
                    } else {
                        wgmma_wait<0>(partial);
                        UNROLLED_FOR(j, 8) {
                            const uint4 chunk = load_shared_chunk(b_address + 64 * j);
                            const u32 b_scales[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
                            UNROLLED_FOR(e, 8) {
                                const float b_scale = __uint_as_float(b_scales[e / 4 * 2 + e % 2]);
                                total[8 * j + e] =
                                    fmaf(partial[8 * j + e], a_scales[e / 2 % 2] * b_scale, total[8 * j + e]);
                            }
                        }
                    }
                }
            }
            // Only these read scales after their last `wgmma_wait`.
            if (B_BLOCK_N == 1) __syncwarp();
            release(pipeline.stage);
        }
    }

    // Picks the main loop of fprop, dgrad or wgrad.
    template <Type TYPE>
    DEVICE void multiply_16_bit(Sums& sums, int k_blocks) {
        if (params.gemm.b.is_k_major) mainloop<TYPE, TYPE, K_MAJOR, K_MAJOR>(sums, k_blocks);
        else if (params.gemm.a.is_k_major) mainloop<TYPE, TYPE, K_MAJOR, MN_MAJOR>(sums, k_blocks);
        else mainloop<TYPE, TYPE, MN_MAJOR, MN_MAJOR>(sums, k_blocks);
    }

    template <Type A, Type B>
    DEVICE void multiply_fp8(Sums& sums, int k_blocks) {
        const int accumulation = params.accumulation;
        if (accumulation == FP8_FAST_ACCUM) mainloop<A, B, K_MAJOR, K_MAJOR>(sums, k_blocks);
        else if (accumulation == FP8_PROMOTED) promoting_mainloop<A, B>(sums, k_blocks);
        else if (SUBTILES == 1 && accumulation == MXFP8) block_scaled_mainloop<A, B, 1, 1>(sums, k_blocks);
        else if (params.gemm.b.has_2d_block_scales()) block_scaled_mainloop<A, B, K_STEPS, SUBTILE_N>(sums, k_blocks);
        else block_scaled_mainloop<A, B, K_STEPS, 1>(sums, k_blocks);
    }

    DEVICE void multiply(Sums& sums, int k_blocks) {
        const int a_type = params.gemm.a.matrix.values.dtype;
        const int b_type = params.gemm.b.matrix.values.dtype;
        if (a_type == BF16) multiply_16_bit<BF16>(sums, k_blocks);
        else if (a_type == F16) multiply_16_bit<F16>(sums, k_blocks);
        else if (a_type == E4M3 && b_type == E4M3) multiply_fp8<E4M3, E4M3>(sums, k_blocks);
        else if (a_type == E4M3) multiply_fp8<E4M3, E5M2>(sums, k_blocks);
        else if (b_type == E4M3) multiply_fp8<E5M2, E4M3>(sums, k_blocks);
        else multiply_fp8<E5M2, E5M2>(sums, k_blocks);
    }

    DEVICE void scale(Sums& sums) const {
        ROLLED for (int index = 0; index < 2; ++index) {
            const float factor = load_shared(memory.factor(index));
            if (factor != 1)
                UNROLLED_FOR(i, SUM_COUNT) sums[i] = __fmul_rn(sums[i], factor);
        }
    }

    DEVICE void add_bias(Sums& sums) const {
        const u32 address = memory.bias(reread_lane() % 4 * 2);
        UNROLLED_FOR(j, TILE_N / 8) {
            const float2 bias = load_shared_pair(address + 32 * j);
            UNROLLED_FOR(e, 4) sums[4 * j + e] += e % 2 ? bias.y : bias.x;
        }
    }

    // The address that this lane gives to ldmatrix or stmatrix, for the first 16 columns of its warp's output.
    DEVICE u32 output_address() const {
        const int lane = reread_lane();
        return memory.output(16 * warp + lane % 16, lane / 16 * 8);
    }

    // Adds what the epilogue warps have loaded into the output tile.
    template <Type TYPE>
    DEVICE void add_staged_addend(Sums& sums) const {
        const u32 address = output_address();
        UNROLLED_FOR(j, TILE_N / 16) {
            const Fragment pairs = ldmatrix_x4<false>(address + 32 * j);
            UNROLLED_FOR(e, 8) sums[8 * j + e] += widen(pairs.registers[e / 4][e / 2 % 2] >> e % 2 * 16, TYPE);
        }
    }

    template <Type TYPE>
    DEVICE void round_into_output_tile(const Sums& sums) const {
        const u32 address = output_address();
        UNROLLED_FOR(j, TILE_N / 16) stmatrix_16x16(address + 32 * j, sums + 8 * j, TYPE);
    }

    // Where one of a lane's two rows lies in an f32 matrix like D.
    struct F32Row {
        // Of its first pair.
        i64 index;
        // The groups of eight columns that lie inside the matrix. Since n is a multiple of 8, none lies across its
        // edge.
        int valid_groups;
    };

    DEVICE F32Row f32_row(const Tile& tile, TileOrigin<int> origin, int half) const {
        const int lane = reread_lane();
        const int row = origin.m + 16 * warp + 8 * half + lane / 4;
        return {(tile.first_output_row() + row) * params.gemm.n + origin.n + lane % 4 * 2,
                row < tile.m() ? (int(params.gemm.n) - origin.n) / 8 : 0};
    }

    DEVICE void add_f32(Sums& sums, Array addend, const F32Row (&rows)[2]) const {
        UNROLLED_FOR(half, 2) {
            const auto* source = reinterpret_cast<float2*>(addend.as<float>() + rows[half].index);
            // All of a row's loads are in flight together.
            float2 pairs[TILE_N / 8];
            UNROLLED_FOR(j, TILE_N / 8) pairs[j] = j < rows[half].valid_groups ? source[4 * j] : float2{};
            UNROLLED_FOR(j, TILE_N / 8) {
                sums[4 * j + 2 * half] += pairs[j].x;
                sums[4 * j + 2 * half + 1] += pairs[j].y;
            }
        }
    }

    // An f32 tile would not fit into shared memory, so it goes from the registers to D.
    DEVICE void finish_in_f32(Sums& sums, const Tile& tile) const {
        const TileOrigin<int> origin = tile.origin();
        const F32Row rows[2] = {f32_row(tile, origin, 0), f32_row(tile, origin, 1)};
        ROLLED for (int step = 0; step < 2; ++step) {
            if (const Array addend = step == 0 ? params.addend() : params.gemm.residual) add_f32(sums, addend, rows);
            if (step == 0 && params.gemm.bias) add_bias(sums);
        }
        UNROLLED_FOR(half, 2) {
            auto* destination = reinterpret_cast<float2*>(params.gemm.d.as<float>() + rows[half].index);
            UNROLLED_FOR(j, TILE_N / 8)
                if (j < rows[half].valid_groups)
                    __stwb(destination + 4 * j, {sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]});
        }
    }

    DEVICE void finish_in_16_bits(Sums& sums) const {
        const bool is_bf16 = params.emit.dtype == BF16;
        if (params.addend()) {
            if (is_bf16) add_staged_addend<BF16>(sums);
            else add_staged_addend<F16>(sums);
        }
        if (params.gemm.bias) add_bias(sums);
        if (is_bf16) round_into_output_tile<BF16>(sums);
        else round_into_output_tile<F16>(sums);
    }

    DEVICE void run() {
        for_each_tile<SUBTILES>(params, [&](const Tile& tile) INLINED {
            Sums sums{};
            // An empty group's wgrad has none.
            if (const int k_blocks = tile.k_blocks(); k_blocks > 0) multiply(sums, k_blocks);

            output_pipeline.wait_until_full();
            scale(sums);
            if (params.emit.dtype == F32) finish_in_f32(sums, tile);
            else finish_in_16_bits(sums);
            output_pipeline.empty_barrier().sync_warp_and_arrive();
            output_pipeline.advance();
        });
    }
};
