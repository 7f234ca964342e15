// A persistent, warp-specialized GEMM for sm_90a.
//
// A tile is 128 rows by one or two subtiles of 128 columns, and each consumer warpgroup takes 64 of its rows. A stage
// holds one k-block, which is 128 bytes along k. In the producer warpgroup, one thread issues the TMA loads, and the
// other three warps load the block scales if there are any.
//
// Shared memory holds, in order: the stages, the epilogue's buffers, each stage's block scales, and the barriers.
// src/kernels/gemm/cuda/tiling.rs computes its size.
#include "gemm_hopper.cuh"

// A stage is made of slabs, each 128 along m or n by one k-block. Slab 0 is A's, and then B has one for each subtile.
constexpr int SLAB_BYTES = 128 * ROW_BYTES;
constexpr int SLAB_SCALE_BYTES = 128 * 4;
constexpr int SCALE_WARPS = PRODUCER_WARPS - 1;

template <int SUBTILES>
struct PersistentGemm {
    static constexpr int SLABS = 1 + SUBTILES;
    static constexpr int STAGE_BYTES = SLABS * SLAB_BYTES;
    static constexpr int STAGE_SCALE_BYTES = SLABS * SLAB_SCALE_BYTES;

    const HopperGemm& params;
    const u32 shared_memory = swizzle_aligned_memory();
    Pipeline pipeline{scales_address(has_block_scales() ? params.stages : 0), u32(params.stages)};

    DEVICE bool has_block_scales() const { return params.accumulation == FP8_BLOCK_SCALED; }

    // In the current stage.
    DEVICE u32 slab_address(int slab) const { return shared_memory + pipeline.stage * STAGE_BYTES + slab * SLAB_BYTES; }
    DEVICE u32 epilogue_address() const { return shared_memory + u32(params.stages) * STAGE_BYTES; }
    DEVICE u32 scales_address(u32 stage) const {
        return epilogue_address() + CONSUMER_WARPS * WarpEpilogue::SHARED_BYTES + stage * STAGE_SCALE_BYTES;
    }

    // A k-block is 64 values of 16 bits, or 128 of FP8.
    DEVICE int log2_block_k() const { return params.accumulation == HALF_PRECISION ? 6 : 7; }

    DEVICE int k_blocks() const {
        const int count = (int(params.gemm.k) - 1 >> log2_block_k()) + 1;
        __builtin_assume(count > 0);
        return count;
    }

    // Where a slab starts along m or n. The linear half of a gated activation lies `emit.columns` after its gates.
    DEVICE int slab_mn(TileOrigin<int> origin, int slab) const {
        return slab == 0 ? origin.m
                         : origin.n + (slab - 1) * (params.is_gated() ? int(params.emit.columns) : SUBTILE_N);
    }

    // The tile scheduler: calls `body(origin)` for each tile of this block.
    template <class Body>
    DEVICE void for_each_tile(Body body) const {
        constexpr u32 GROUP_M = 16;
        // In columns of the output after the activation.
        const u32 tile_n = params.is_gated() ? SUBTILE_N : SUBTILES * SUBTILE_N;
        const u32 m_tiles = (u32(params.gemm.m) + TILE_M - 1) / TILE_M;
        const u32 n_tiles = (u32(params.emit.columns) + tile_n - 1) / tile_n;
        ROLLED for (u32 index = blockIdx.x; index < m_tiles * n_tiles; index += gridDim.x) {
            const auto tile = rasterize(index, m_tiles, n_tiles, GROUP_M);
            body(TileOrigin<int>{int(tile.m * TILE_M), int(tile.n * tile_n)});
        }
    }

    DEVICE void produce_operands() {
        for_each_tile([&](TileOrigin<int> origin) {
            ROLLED for (int k = 0; k < int(params.gemm.k); k += 1 << log2_block_k(), pipeline.advance()) {
                pipeline.wait_until_empty();
                pipeline.full_barrier().arrive_and_expect_tx(STAGE_BYTES);
                UNROLLED_FOR(slab, SLABS) {
                    const TensorMap& map = slab == 0 ? params.a_map : params.b_map;
                    const GemmInput& operand = slab == 0 ? params.gemm.a : params.gemm.b;
                    const int mn = slab_mn(origin, slab);
                    // The map of an MN-major FP8 operand is that of a transposed copy, which is K-major.
                    if (params.accumulation != HALF_PRECISION || operand.is_k_major) {
                        tma_load(slab_address(slab), map, pipeline.full_barrier(), k, mn);
                    } else {
                        UNROLLED_FOR(panel, 2)
                            tma_load(slab_address(slab) + panel * SLAB_BYTES / 2, map, pipeline.full_barrier(),
                                     mn + 64 * panel, k);
                    }
                }
            }
        });
    }

    // Stores one scale for each of a slab's 128 along mn. The three warps take the k-blocks in turns, which hides the
    // latency of their loads, and needs at least as many stages. A warp loads whenever its `turn` is zero.
    DEVICE void produce_scales(int turn) {
        const int lane = threadIdx.x % 32;
        for_each_tile([&](TileOrigin<int> origin) {
            ROLLED for (int k_block = 0; k_block < k_blocks();
                        ++k_block, turn = (turn + 1) % SCALE_WARPS, pipeline.advance()) {
                if (turn != 0) continue;
                float scales[SLABS][4];
                UNROLLED_FOR(slab, SLABS) {
                    const GemmInput& operand = slab == 0 ? params.gemm.a : params.gemm.b;
                    const u32 last_mn = (slab == 0 ? params.gemm.m : params.gemm.n) - 1;
                    const u32 stride = operand.matrix.scales_per_row;
                    UNROLLED_FOR(i, 4) {
                        const u32 mn = min(slab_mn(origin, slab) + 32 * i + lane, last_mn);
                        const u32 mn_block = mn >> (operand.has_2d_block_scales() ? 7 : 0);
                        scales[slab][i] =
                            operand.matrix.scales.as<float>()[operand.is_k_major ? mn_block * stride + k_block
                                                                                 : k_block * stride + mn_block];
                    }
                }
                pipeline.wait_until_empty();
                UNROLLED_FOR(i, 4 * SLABS)
                    store_shared(scales_address(pipeline.stage) + 4 * (32 * i + lane), scales[i / 4][i % 4]);
                pipeline.full_barrier().sync_warp_and_arrive();
            }
        });
    }

    // Issues the wgmmas of the current stage for one subtile.
    template <Type A, Type B, Major A_MAJOR, Major B_MAJOR>
    DEVICE void issue_subtile(float (&sums)[64], int warpgroup, int subtile, bool should_accumulate) const {
        const SharedOperand<A_MAJOR> a{slab_address(0) + warpgroup * SLAB_BYTES / 2, SLAB_BYTES / 2};
        const SharedOperand<B_MAJOR> b{slab_address(1 + subtile), SLAB_BYTES / 2};
        UNROLLED_FOR(k_step, 4) wgmma_ss<A, B>(sums, a, b, k_step, should_accumulate || k_step > 0);
    }

    // The main loop in which the tensor cores keep the sums. It releases a stage while the next one's wgmmas run.
    template <Type A, Type B, Major A_MAJOR, Major B_MAJOR>
    DEVICE void mainloop(float (&sums)[SUBTILES][64], int warpgroup) {
        constexpr bool should_accumulate = true;
        Mbarrier previous_empty_barrier{};
        ROLLED for (int k_block = 0; k_block < k_blocks(); ++k_block, pipeline.advance()) {
            pipeline.wait_until_full();
            if (k_block == 0)
                UNROLLED_FOR(subtile, SUBTILES) fence_registers(sums[subtile]);
            wgmma_fence();
            UNROLLED_FOR(subtile, SUBTILES)
                issue_subtile<A, B, A_MAJOR, B_MAJOR>(sums[subtile], warpgroup, subtile, should_accumulate);
            wgmma_commit();
            wgmma_wait<1>();
            if (k_block != 0) previous_empty_barrier.arrive_after_wgmma();
            previous_empty_barrier = pipeline.empty_barrier();
        }
        wgmma_wait<0>(sums[0], sums[SUBTILES - 1]);
        previous_empty_barrier.arrive_after_wgmma();
    }

    // FP8 tensor cores keep few bits of a sum, so this main loop promotes each k-block's partial sums to the f32 total.
    template <Type A, Type B, Accumulation ACCUMULATION>
    DEVICE void promoting_mainloop(float (&sums)[SUBTILES][64], int warp) {
        constexpr bool should_accumulate = false;
        const int lane = reread_lane();
        float partial[64];
        ROLLED for (int k_block = 0; k_block < k_blocks(); ++k_block, pipeline.advance()) {
            pipeline.wait_until_full();
            UNROLLED_FOR(subtile, SUBTILES) {
                wgmma_fence(partial);
                issue_subtile<A, B, K_MAJOR, K_MAJOR>(partial, warp / 4, subtile, should_accumulate);
                wgmma_commit();

                const u32 a_scales_address = scales_address(pipeline.stage) + 4 * (16 * warp + lane / 4);
                const u32 b_scales_address = scales_address(pipeline.stage) + SLAB_SCALE_BYTES * (1 + subtile);
                float a_scales[2] = {1, 1};
                if (ACCUMULATION == FP8_BLOCK_SCALED)
                    UNROLLED_FOR(h, 2) a_scales[h] = load_shared(a_scales_address + 32 * h);
                wgmma_wait<0>(partial);

                if (ACCUMULATION == FP8_PROMOTED) {
                    if (subtile == SUBTILES - 1) pipeline.empty_barrier().arrive_after_wgmma();
                    UNROLLED_FOR(i, 64) sums[subtile][i] += partial[i];
                } else if (params.gemm.b.has_2d_block_scales()) {
                    const float b_scale = load_shared(b_scales_address);
                    UNROLLED_FOR(i, 64)
                        sums[subtile][i] = fmaf(partial[i], a_scales[i / 2 % 2] * b_scale, sums[subtile][i]);
                } else {
                    UNROLLED_FOR(j, 16) {
                        const float2 b_scales = load_shared_pair(b_scales_address + 32 * j + lane % 4 * 8);
                        UNROLLED_FOR(e, 4) {
                            float& sum = sums[subtile][4 * j + e];
                            sum = fmaf(partial[4 * j + e] * a_scales[e / 2], e % 2 ? b_scales.y : b_scales.x, sum);
                        }
                    }
                }
            }
            if (ACCUMULATION == FP8_BLOCK_SCALED) pipeline.empty_barrier().sync_warp_and_arrive();
        }
    }

    // Picks the main loop of fprop, dgrad or wgrad.
    template <Type TYPE>
    DEVICE void multiply_16_bit(float (&sums)[SUBTILES][64], int warp) {
        if (params.gemm.b.is_k_major) mainloop<TYPE, TYPE, K_MAJOR, K_MAJOR>(sums, warp / 4);
        else if (params.gemm.a.is_k_major) mainloop<TYPE, TYPE, K_MAJOR, MN_MAJOR>(sums, warp / 4);
        else mainloop<TYPE, TYPE, MN_MAJOR, MN_MAJOR>(sums, warp / 4);
    }

    template <Type A, Type B>
    DEVICE void multiply_fp8(float (&sums)[SUBTILES][64], int warp) {
        if (params.accumulation == FP8_FAST_ACCUM) mainloop<A, B, K_MAJOR, K_MAJOR>(sums, warp / 4);
        else if (params.accumulation == FP8_PROMOTED) promoting_mainloop<A, B, FP8_PROMOTED>(sums, warp);
        else promoting_mainloop<A, B, FP8_BLOCK_SCALED>(sums, warp);
    }

    // `warp` counts from the first consumer warp.
    DEVICE void consume(int warp) {
        const Matrix& a = params.gemm.a.matrix;
        const Matrix& b = params.gemm.b.matrix;
        const bool has_tensor_scales = params.accumulation == FP8_FAST_ACCUM || params.accumulation == FP8_PROMOTED;
        // One thread of the grid writes the cast's inverse scale.
        WarpEpilogue epilogue{params, epilogue_address() + warp * WarpEpilogue::SHARED_BYTES,
                              Emitter(params.emit, warp == 0 && threadIdx.x % 32 == 0 && blockIdx.x == 0)};
        for_each_tile([&](TileOrigin<int> origin) {
            float sums[SUBTILES][64]{};
            const int a_type = a.values.dtype;
            const int b_type = b.values.dtype;
            if (a_type == BF16) multiply_16_bit<BF16>(sums, warp);
            else if (a_type == F16) multiply_16_bit<F16>(sums, warp);
            else if (a_type == E4M3 && b_type == E4M3) multiply_fp8<E4M3, E4M3>(sums, warp);
            else if (a_type == E4M3) multiply_fp8<E4M3, E5M2>(sums, warp);
            else if (b_type == E4M3) multiply_fp8<E5M2, E4M3>(sums, warp);
            else multiply_fp8<E5M2, E5M2>(sums, warp);

            const float a_scale = has_tensor_scales ? a.scale_at(0) : 1;
            const float b_scale = has_tensor_scales ? b.scale_at(0) : 1;
            epilogue.store_tile(sums, a_scale, b_scale, origin.m + 16 * warp, origin.n);
        });
        epilogue.finish();
    }

    DEVICE void run() {
        if (threadIdx.x == 0) {
            // A stage is filled by the TMA thread, and by one of the scale warps if there are block scales.
            pipeline.init_barriers(has_block_scales() ? 2 : 1);
            fence_proxy_async();
        }
        __syncthreads();
        if (const int warp = uniform_warp_index(); warp >= PRODUCER_WARPS) {
            warpgroup_reg_alloc<224>();
            consume(warp - PRODUCER_WARPS);
        } else {
            warpgroup_reg_dealloc<56>();
            if (threadIdx.x == 0) produce_operands();
            else if (has_block_scales() && warp > 0) produce_scales(warp - 1);
        }
    }
};

// All types and layouts share one kernel per tile width, because each copy of the epilogue takes seconds to compile.
HIGH_REGISTER_KERNEL(HOPPER_THREADS, tiles_128, HopperGemm) { PersistentGemm<1>{params}.run(); }
HIGH_REGISTER_KERNEL(HOPPER_THREADS, tiles_256, HopperGemm) { PersistentGemm<2>{params}.run(); }
