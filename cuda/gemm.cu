// The GEMMs without tensor cores: one that is exact in f32, and one for the small m of decoding, which is bound by
// memory.
#include "compressed.cuh"
#include "gemm_exact.cuh"
#include "reductions.cuh"

// As in src/kernels/gemm/cuda/portable.rs.
constexpr int MAX_SMALL_M = 4;

KERNEL(256, exact, Gemm) { simt_gemm(params, params.block_origin(SIMT_TILE_SIZE)); }

// Both operands must be K-major. Each warp computes one column of D, and so reads one row of the weights, once.
template <class Weights>
DEVICE void small_m_gemm(const Gemm& gemm, const Weights& weights) {
    const i64 column = thread_in_grid() / 32;
    if (column >= gemm.n) return;
    const int lane = threadIdx.x % 32;

    float sums[MAX_SMALL_M]{};
    ROLLED for (i64 k = 4 * lane; k < gemm.k; k += 4 * 32) {
        const int count = count_within(gemm.k - k, 4);
        const Quad b = weights.load(column, k, count);
        UNROLLED_FOR(row, MAX_SMALL_M)
            if (row < gemm.m) {
                const Quad a = gemm.a.matrix.load(row, k, count);
                UNROLLED_FOR(i, 4) sums[row] = fmaf(a.at[i], b.at[i], sums[row]);
            }
    }

    // Lane i stores row i.
    float lane_output = 0;
    UNROLLED_FOR(row, MAX_SMALL_M) {
        const float sum = lanes_sum(sums[row]);
        lane_output = lane == row ? sum : lane_output;
    }
    gemm.store_with_epilogue(lane, column, 1, {{lane_output, 0, 0, 0}});
}

KERNEL(256, few_rows, Gemm) { small_m_gemm(params, params.b.matrix); }

// `weights` takes the place of `gemm.b`, which is empty.
struct CompressedGemm {
    Gemm gemm;
    Compressed weights;
};

KERNEL(256, few_rows_compressed, CompressedGemm) { small_m_gemm(params.gemm, params.weights); }
