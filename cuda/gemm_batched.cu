// Batched GEMM: many products of one size in one launch. Each block computes one tile of a plain GEMM.
#include "broadcast.cuh"
#include "gemm_exact.cuh"
#include "gemm_tensor_core.cuh"
#include "groups.cuh"

struct BatchedGemm {
    // The first product. The other matrices follow its own in memory.
    Gemm first;
    i64 count;
    // Which matrices each product takes.
    Broadcast a_matrices;
    Broadcast b_matrices;

    DEVICE Gemm product(i64 index) const {
        Gemm gemm = first;
        gemm.a.matrix.values = shifted(first.a.matrix.values, a_matrices.offset(index) * first.m * first.k);
        gemm.b.matrix.values = shifted(first.b.matrix.values, b_matrices.offset(index) * first.k * first.n);
        gemm.d = shifted(first.d, index * first.m * first.n);
        return gemm;
    }

    // Calls `compute_tile(gemm, origin)` with this block's product and tile.
    template <class ComputeTile>
    DEVICE void with_block_tile(int tile_size, ComputeTile compute_tile) const {
        const u32 n_tiles = (first.n + tile_size - 1) / tile_size;
        const u32 tiles = (first.m + tile_size - 1) / tile_size * n_tiles;
        const u32 tile = blockIdx.x % tiles;
        compute_tile(product(blockIdx.x / tiles),
                     TileOrigin<i64>{i64(tile / n_tiles) * tile_size, i64(tile % n_tiles) * tile_size});
    }
};

// For matrices that would leave most of a tile empty. A thread takes one element of the output.
KERNEL(256, batched_small, BatchedGemm) {
    const i64 m = params.first.m;
    const i64 n = params.first.n;
    const i64 k = params.first.k;
    ROLLED for (i64 index = thread_in_grid(); index < params.count * m * n; index += threads_in_grid()) {
        const Gemm gemm = params.product(index / n / m);
        const i64 row = index / n % m;
        const i64 column = index % n;
        float sum = 0;
        ROLLED for (i64 step = 0; step < k; ++step) {
            const float a = gemm.a.matrix.values.get(gemm.a.is_k_major ? row * k + step : step * m + row);
            const float b = gemm.b.matrix.values.get(gemm.b.is_k_major ? column * k + step : step * n + column);
            sum = fmaf(a, b, sum);
        }
        params.first.d.set(index, sum);
    }
}

HIGH_REGISTER_KERNEL(256, exact, BatchedGemm) {
    params.with_block_tile(SIMT_TILE_SIZE, [](const Gemm& gemm, TileOrigin<i64> origin) { simt_gemm(gemm, origin); });
}

#define GEMM_KERNEL(name, format, a_major, b_major)                                           \
    HIGH_REGISTER_KERNEL(256, name, BatchedGemm) {                                            \
        __shared__ MmaStage stages[MMA_STAGES];                                               \
        params.with_block_tile(MMA_TILE_SIZE, [&](const Gemm& gemm, TileOrigin<i64> origin) { \
            mma_gemm<format, a_major, b_major>(gemm, origin, stages);                         \
        });                                                                                   \
    }

LINEAR_GEMM_KERNELS(f16, FLOAT16)
LINEAR_GEMM_KERNELS(bf16, BFLOAT16)
