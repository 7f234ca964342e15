// The warps of the sm_90a GEMM that fill the stages: one with the operands, and two with any block scales.
#pragma once
#include "gemm_hopper.cuh"
#include "gemm_hopper_transpose.cuh"

// The majors are those of the operands in shared memory, where FP8 is always K-major.
template <int SUBTILES, Major A_MAJOR, Major B_MAJOR>
struct OperandProducer {
    using Memory = GemmSharedMemory<SUBTILES>;
    using Tile = GemmTile<SUBTILES>;
    static constexpr int SLABS = Memory::SLABS;
    // An MN-major slab is two panels, each 64 along m or n by 64 along k.
    static constexpr int PANEL_SIZE = 64;
    static constexpr int PANEL_BYTES = SLAB_BYTES / 2;

    // Where a slab of the first k-block starts in its tensor map.
    struct SlabStart {
        int mn;
        int k;
    };

    const HopperGemm& params;
    const Memory memory{};
    Pipeline pipeline = memory.operand_pipeline();

    DEVICE static constexpr bool is_k_major(int slab) { return (slab == 0 ? A_MAJOR : B_MAJOR) == K_MAJOR; }
    DEVICE const GemmInput& operand(int slab) const { return slab == 0 ? params.gemm.a : params.gemm.b; }

    DEVICE SlabStart slab_start(const Tile& tile, TileOrigin<int> origin, int slab) const {
        const Group rows = tile.operand_rows(slab);
        const int mn = tile.slab_mn(origin, slab);
        if (!is_k_major(slab)) return {mn, int(rows.start)};
        if (operand(slab).is_k_major) return {int(rows.start) + mn, 0};
        // In a transposed copy, `transpose_groups` has given each group whole k-blocks.
        return {mn, int(rows.first_row_tile(128)) * 128};
    }

    // Calls `load(address, column, row)` for each TMA box of a slab in the current stage.
    template <Major MAJOR, class Load>
    DEVICE void for_each_box(int slab, SlabStart start, int k, Load load) const {
        const u32 address = memory.slab(pipeline.stage, slab);
        if constexpr (MAJOR == K_MAJOR) load(address, start.k + k, start.mn);
        else
            UNROLLED_FOR(panel, 2) load(address + panel * PANEL_BYTES, start.mn + panel * PANEL_SIZE, start.k + k);
    }

    DEVICE void load_a(SlabStart start, int k) const {
        for_each_box<A_MAJOR>(0, start, k, [&](u32 address, int column, int row) {
            tma_load(address, params.a_map, pipeline.full_barrier(), column, row);
        });
    }

    DEVICE void load_b(const SlabStart (&starts)[SLABS], int k) const {
        if (multicasts<SUBTILES>(params)) {
            const bool is_second_block = blockIdx.x % 2;
            const SlabStart start{is_second_block ? starts[SUBTILES].mn : starts[1].mn, starts[1].k};
            return for_each_box<B_MAJOR>(1 + is_second_block, start, k, [&](u32 address, int column, int row) {
                tma_load_multicast(address, params.b_map, pipeline.full_barrier(), column, row);
            });
        }
        UNROLLED_FOR(subtile, SUBTILES)
            for_each_box<B_MAJOR>(1 + subtile, starts[1 + subtile], k, [&](u32 address, int column, int row) {
                tma_load(address, params.b_map, pipeline.full_barrier(), column, row);
            });
    }

    DEVICE void load_k_blocks(const SlabStart (&starts)[SLABS], int first, int end) {
        const int block_k = 1 << params.log2_block_k();
        ROLLED for (int k = first * block_k; k < end * block_k; k += block_k, pipeline.advance()) {
            pipeline.wait_until_empty();
            if (!elect_one()) continue;
            pipeline.full_barrier().arrive_and_expect_tx(Memory::STAGE_BYTES);
            load_a(starts[0], k);
            load_b(starts, k);
        }
    }

    // The last k-block of a group, where TMA would go on into the next group's rows of an MN-major operand. Zeros in
    // the other operand would not be enough to keep a NaN there out of the sums.
    DEVICE void load_ragged_k_block(const SlabStart (&starts)[SLABS], int k, int valid_k) {
        pipeline.wait_until_empty();
        UNROLLED_FOR(slab, SLABS) {
            if (is_k_major(slab)) continue;
            const Matrix& matrix = operand(slab).matrix;
            ROLLED for (int panel = 0; panel < 2; ++panel) {
                const int mn = starts[slab].mn + panel * PANEL_SIZE;
                const u16* source = matrix.values.as<u16>() + (starts[slab].k + k) * matrix.columns + mn;
                copy_rows_padded(memory.slab(pipeline.stage, slab) + panel * PANEL_BYTES,
                                 reinterpret_cast<const u8*>(source), 2 * matrix.columns, 0, PANEL_SIZE, valid_k,
                                 2 * (int(matrix.columns) - mn));
            }
        }
        cp_async_commit();
        cp_async_wait<0>();
        fence_proxy_async();
        __syncwarp();
        if (reread_lane() == 0) {
            pipeline.full_barrier().arrive_and_expect_tx(is_k_major(0) ? SLAB_BYTES : 0);
            if (is_k_major(0)) load_a(starts[0], k);
        }
        pipeline.advance();
    }

    // Writes the transpose of A's slab of `k_block`, which was loaded `stages_ago`. Only this warp refills that slab,
    // so the consumers need not know.
    DEVICE void transpose_a(int first_row, int k_block, u32 stages_ago) const {
        Pipeline loaded = pipeline;
        if (loaded.stage < stages_ago) {
            loaded.stage += Memory::STAGES;
            loaded.parity ^= 1;
        }
        loaded.stage -= stages_ago;
        loaded.wait_until_full();

        const i64 row_bytes = (params.gemm.m + 15) / 16 * 16;
        const int k = 128 * k_block;
        const TransposedSlab transposed{params.transposed_a.as<u8>() + k * row_bytes + first_row, row_bytes,
                                        int(params.gemm.m) - first_row, int(params.gemm.k) - k};
        ROLLED for (int quarter = 0; quarter < 4; ++quarter)
            transposed.store_quarter(memory.slab(loaded.stage, 0), quarter);
        __syncwarp();
    }

    DEVICE void load_tile(const Tile& tile) {
        const TileOrigin<int> origin = tile.origin();
        const int k_blocks = tile.k_blocks();
        SlabStart starts[SLABS];
        UNROLLED_FOR(slab, SLABS) starts[slab] = slab_start(tile, origin, slab);

        if constexpr (B_MAJOR == MN_MAJOR) {
            const int ragged_k = params.groups.offsets ? tile.k() % PANEL_SIZE : 0;
            load_k_blocks(starts, 0, ragged_k ? k_blocks - 1 : k_blocks);
            if (ragged_k) load_ragged_k_block(starts, tile.k() - ragged_k, ragged_k);
        } else {
            // The tiles of one row all load the same A, and take turns at transposing its k-blocks.
            int transposed = params.transposed_a ? origin.n >> tile.log2_width() : k_blocks;
            ROLLED for (int loaded = 0;; transposed += tile.n_tiles()) {
                // By the time that the k-block after it has a free stage, it has usually arrived.
                const int end = min(transposed + 2, k_blocks);
                load_k_blocks(starts, loaded, end);
                loaded = end;
                if (transposed >= k_blocks) break;
                transpose_a(origin.m, transposed, loaded - transposed);
            }
        }
    }

    DEVICE void run() {
        for_each_tile<SUBTILES>(params, [&](const Tile& tile) INLINED { load_tile(tile); });
        // The block must outlive the arrivals of the other block's consumers at its barriers.
        if (multicasts<SUBTILES>(params)) ROLLED
            for (int stage = 0; stage < Memory::STAGES; ++stage, pipeline.advance()) pipeline.wait_until_empty();
    }
};

template <int SUBTILES>
DEVICE void produce_operands(const HopperGemm& params) {
    if (params.accumulation != HALF_PRECISION || params.gemm.b.is_k_major)
        OperandProducer<SUBTILES, K_MAJOR, K_MAJOR>{params}.run();
    else if (params.gemm.a.is_k_major) OperandProducer<SUBTILES, K_MAJOR, MN_MAJOR>{params}.run();
    else OperandProducer<SUBTILES, MN_MAJOR, MN_MAJOR>{params}.run();
}

// Reads the four of a slab's scales that belong in this lane's chunk of `GemmSharedMemory::scales`.
template <class Scale>
struct SlabScales {
    const u8* scales;
    // In bytes: where each of the four has its first block along k, and from one such block to the next.
    u32 offsets[4];
    u32 k_stride;

    // Past the operand's edge, it reads the last scales again.
    DEVICE void locate(const Gemm& gemm, int slab, Group rows, int first_mn) {
        const GemmInput& operand = slab == 0 ? gemm.a : gemm.b;
        const Matrix matrix = rows.slice(operand.matrix);
        const u32 row_bytes = matrix.scales_per_row * sizeof(Scale);
        const int last_mn = (operand.is_k_major ? matrix.rows : matrix.columns) - 1;
        const int lane = reread_lane();
        scales = matrix.scales.as<u8>();
        k_stride = operand.is_k_major ? sizeof(Scale) : row_bytes;
        UNROLLED_FOR(i, 4) {
            const int mn_in_slab = slab == 0 ? 4 * lane + i : lane / 4 * 16 + i / 2 * 8 + lane % 4 * 2 + i % 2;
            const u32 mn = min(first_mn + mn_in_slab, last_mn);
            const u32 mn_block = mn >> (operand.has_2d_block_scales() ? 7 : 0);
            offsets[i] = mn_block * (operand.is_k_major ? row_bytes : sizeof(Scale));
        }
    }

    DEVICE Quad load(u32 block_along_k) const {
        const u8* const block_scales = scales + block_along_k * k_stride;
        Quad quad;
        UNROLLED_FOR(i, 4) {
            const Scale scale = *reinterpret_cast<const Scale*>(block_scales + offsets[i]);
            quad.at[i] = sizeof(Scale) == 1 ? from_e8m0(scale) : scale;
        }
        return quad;
    }
};

// Stores one f32 scale for each of a slab's 128 along m or n. The scale warps take the k-blocks in turns, which hides
// the latency of their loads, and needs at least as many stages. A warp loads whenever its `turn` is zero.
//
// `Scale` is u8 for the E8M0 scales of MXFP8, and otherwise float.
template <int SUBTILES, class Scale>
DEVICE void produce_scales(const HopperGemm& params, int turn) {
    constexpr int SLABS = 1 + SUBTILES;
    constexpr int BLOCKS_PER_STAGE = sizeof(Scale) == 1 ? K_STEPS : 1;
    const GemmSharedMemory<SUBTILES> memory;
    Pipeline pipeline = memory.operand_pipeline();
    for_each_tile<SUBTILES>(params, [&](const GemmTile<SUBTILES>& tile) INLINED {
        const TileOrigin<int> origin = tile.origin();
        SlabScales<Scale> slabs[SLABS];
        UNROLLED_FOR(slab, SLABS)
            slabs[slab].locate(params.gemm, slab, tile.operand_rows(slab), tile.slab_mn(origin, slab));
        const int last_block = (tile.k() - 1) / (128 / BLOCKS_PER_STAGE);
        const int k_blocks = tile.k_blocks();
        ROLLED for (int k_block = 0; k_block < k_blocks;
                    ++k_block, turn = (turn + 1) % SCALE_WARPS, pipeline.advance()) {
            if (turn != 0) continue;
            ROLLED for (int block = 0; block < BLOCKS_PER_STAGE; ++block) {
                const int block_along_k = min(k_block * BLOCKS_PER_STAGE + block, last_block);
                Quad scales[SLABS];
                UNROLLED_FOR(slab, SLABS) scales[slab] = slabs[slab].load(block_along_k);
                if (block == 0) pipeline.wait_until_empty();
                UNROLLED_FOR(slab, SLABS)
                    store_shared(memory.scales(pipeline.stage, block, slab) + 16 * (threadIdx.x % 32), scales[slab]);
            }
            pipeline.full_barrier().sync_warp_and_arrive();
        }
    });
}
