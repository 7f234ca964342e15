// A persistent, warp-specialized GEMM for sm_90a, plain or grouped.
//
// A tile is 128 rows by one or two subtiles of 128 columns, and each consumer warpgroup takes 64 of its rows. A stage
// holds one k-block, which is 128 bytes along k. In the producer warpgroup, one warp issues the TMA loads. The other
// three are the epilogue warps, unless two of them must load block scales.
//
// The blocks that take the wide tiles come in clusters of two, which share their loads of B if the argument says so.
#include "gemm_hopper_consumer.cuh"
#include "gemm_hopper_epilogue.cuh"
#include "gemm_hopper_producer.cuh"

template <int SUBTILES>
DEVICE void run_spare_warp(const HopperGemm& params, int warp) {
    const int scale_warp = warp - params.epilogue_warps();
    if (scale_warp < 0) EpilogueWarp<SUBTILES>{params, warp}.run();
    else if (SUBTILES == 1 && params.accumulation == MXFP8) produce_scales<1, u8>(params, scale_warp);
    else produce_scales<SUBTILES, float>(params, scale_warp);
}

template <int SUBTILES>
DEVICE void persistent_gemm(const HopperGemm& params) {
    if (threadIdx.x == 0) {
        const GemmSharedMemory<SUBTILES> memory;
        // A stage is filled by the TMA warp, and by one of the scale warps if there are block scales.
        memory.operand_pipeline().init_barriers(params.has_block_scales() ? 2 : 1,
                                                CONSUMER_WARPS << multicasts<SUBTILES>(params));
        memory.output_pipeline().init_barriers(params.epilogue_warps());
        fence_proxy_async();
    }
    if (SUBTILES == 2) cluster_sync();
    else __syncthreads();
    if (const int warp = uniform_warp_index(); warp >= PRODUCER_WARPS) {
        warpgroup_reg_alloc<224>();
        GemmConsumer<SUBTILES>{params, warp - PRODUCER_WARPS}.run();
    } else {
        warpgroup_reg_dealloc<56>();
        if (warp == 0) produce_operands<SUBTILES>(params);
        else run_spare_warp<SUBTILES>(params, warp - 1);
    }
}

// All types and layouts share one kernel per tile width, because each copy of the epilogue takes seconds to compile.
HIGH_REGISTER_KERNEL(HOPPER_THREADS, tiles_128, HopperGemm) { persistent_gemm<1>(params); }
HIGH_REGISTER_KERNEL(HOPPER_THREADS, __cluster_dims__(2) tiles_256, HopperGemm) { persistent_gemm<2>(params); }

struct TransposeGroups {
    // FP8 codes as [groups.rows, columns], with rows of whole chunks.
    Array input;
    // The same as [columns, 128 * row_tiles]. Each group starts at its first row tile, and zeros fill its last.
    Array output;
    i64 columns;
    i64 row_tiles;
    // Without offsets, they all have the same length.
    Groups groups;

    // The group that has this row tile, or an empty one if the row tile is spare.
    DEVICE Group group_with(int row_tile) const {
        if (groups.offsets) return groups.with_row_tile(row_tile, 128);
        const int length = u32(groups.rows) / u32(groups.count);
        ROLLED for (int index = groups.count - 1;; --index) {
            const Group group{index, index * length, length};
            if (group.first_row_tile(128) <= row_tile) return group;
        }
    }
};

// Makes an MN-major FP8 operand of a grouped GEMM K-major, such that no k-block holds rows of two groups. Each block
// takes one slab.
KERNEL(128, transpose_groups, TransposeGroups) {
    const int row_tile = blockIdx.x % u32(params.row_tiles);
    const int column = blockIdx.x / u32(params.row_tiles) * 128;
    const Group group = params.group_with(row_tile);
    const int row = (row_tile - group.first_row_tile(128)) * 128;
    if (row >= group.length || group.length == 0) return;

    const u32 slab = swizzle_aligned_memory();
    const int warp = threadIdx.x / 32;
    const int valid_columns = params.columns - column;
    copy_rows_padded(slab, params.input.as<u8>() + (group.start + row) * params.columns + column, params.columns,
                     32 * warp, 32, group.length - row, valid_columns);
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    const i64 row_bytes = 128 * params.row_tiles;
    TransposedSlab{params.output.as<u8>() + column * row_bytes + 128 * row_tile, row_bytes, 128, valid_columns}
        .store_quarter(slab, warp);
}
