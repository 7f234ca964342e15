// Grouped GEMM: the GEMMs of many linears in one launch. Each block finds its group, and computes one tile of a plain
// GEMM.
//
// In fprop and dgrad the groups divide m, and each has a weight of its own. In wgrad they divide k, and each has an
// output of its own.
#include "gemm_exact.cuh"
#include "gemm_tensor_core.cuh"
#include "groups.cuh"

struct GroupedGemm {
    // Its tensors hold all groups. The size that the groups divide is their total, and the other two are one group's.
    Gemm stacked;
    Groups groups;

    // Calls `compute_tile(gemm, origin)` with this block's group and tile, unless the block is a spare one.
    template <class ComputeTile>
    DEVICE void with_block_tile(int tile_size, bool is_wgrad, ComputeTile compute_tile) const {
        const u32 n_tiles = (stacked.n + tile_size - 1) / tile_size;
        const u32 m_tiles = (stacked.m + tile_size - 1) / tile_size;
        // At first this counts through all groups. Below it becomes the index within this block's group.
        i64 m_tile = blockIdx.x / n_tiles;
        const Group group = is_wgrad ? groups.at(m_tile / m_tiles) : groups.with_row_tile(m_tile, tile_size);
        if (!is_wgrad && group.length == 0) return;

        Gemm gemm = stacked;
        gemm.a.matrix = group.slice(stacked.a.matrix);
        if (is_wgrad) {
            gemm.b.matrix = group.slice(stacked.b.matrix);
            gemm.k = group.length;
            m_tile %= m_tiles;
            gemm.d = shifted(stacked.d, group.index * stacked.m * stacked.n);
            gemm.previous_d = shifted(stacked.previous_d, group.index * stacked.m * stacked.n);
        } else {
            const i64 weight_rows = stacked.b.is_k_major ? stacked.n : stacked.k;
            gemm.b.matrix = Group{group.index, group.index * weight_rows, weight_rows}.slice(stacked.b.matrix);
            gemm.m = group.length;
            m_tile -= group.first_row_tile(tile_size);
            gemm.d = shifted(stacked.d, group.start * stacked.n);
            gemm.bias = shifted(stacked.bias, group.index * stacked.n);
        }
        compute_tile(gemm, TileOrigin<i64>{m_tile * tile_size, i64(blockIdx.x % n_tiles) * tile_size});
    }
};

// The build for sm_89 holds only the FP8 kernels.
#if __CUDA_ARCH__ < 890
HIGH_REGISTER_KERNEL(256, exact, GroupedGemm) {
    const bool is_wgrad = !params.stacked.a.is_k_major;
    params.with_block_tile(SIMT_TILE_SIZE, is_wgrad,
                           [](const Gemm& gemm, TileOrigin<i64> origin) { simt_gemm(gemm, origin); });
}
#endif

#define GEMM_KERNEL(name, format, a_major, b_major)                                                     \
    HIGH_REGISTER_KERNEL(256, name, GroupedGemm) {                                                      \
        __shared__ MmaStage stages[MMA_STAGES];                                                         \
        constexpr bool is_wgrad = a_major == MN_MAJOR;                                                  \
        params.with_block_tile(MMA_TILE_SIZE, is_wgrad, [&](const Gemm& gemm, TileOrigin<i64> origin) { \
            mma_gemm<format, a_major, b_major>(gemm, origin, stages);                                   \
        });                                                                                             \
    }

ALL_GEMM_KERNELS
