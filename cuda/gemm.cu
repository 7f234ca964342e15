// GEMMs without tensor cores: exact in f32, and bound by memory for few rows.
#include "compressed.cuh"
#include "gemm_exact.cuh"
#include "reductions.cuh"

constexpr int FEW_ROWS = 4;

KERNEL(256, exact, Gemm) { exact_gemm(a, a.corner(EXACT_SIZE)); }

// Both factors are row-wise. A warp reads one line of the right one, once.
template <class Weights>
DEVICE void multiply_few_rows(const Gemm& a, const Weights& right) {
    i64 column = thread_in_grid() / 32;
    if (column >= a.columns) return;
    int lane = threadIdx.x % 32;
    float sums[FEW_ROWS]{}, own = 0;
    ROLLED for (i64 depth = 4 * lane; depth < a.depth; depth += 128) {
        int count = clamped(a.depth - depth, 4);
        Quad weights = right.load(column, depth, count);
        EACH(row, FEW_ROWS)
            if (row < a.rows) {
                Quad inputs = a.left.matrix.load(row, depth, count);
                EACH(i, 4) sums[row] = fmaf(inputs.at[i], weights.at[i], sums[row]);
            }
    }
    EACH(row, FEW_ROWS) {
        float sum = lanes_sum(sums[row]);
        own = lane == row ? sum : own;
    }
    a.finish(lane, column, 1, {{own, 0, 0, 0}});
}

KERNEL(256, few_rows, Gemm) { multiply_few_rows(a, a.right.matrix); }

struct CompressedGemm {
    Gemm gemm;
    Compressed weights;
};

KERNEL(256, few_rows_compressed, CompressedGemm) { multiply_few_rows(a.gemm, a.weights); }
