// The multistage GEMM on mma.sync, for large GEMMs whose operands are aligned and ready for the tensor cores.
//
// The build for sm_80 takes 16-bit operands, which may be K-major or MN-major. The build for sm_89 takes K-major FP8.
// Each kernel runs both plain and grouped GEMMs.
#include "gemm_multistage_epilogue.cuh"
#include "gemm_multistage_scales.cuh"

// As in src/kernels/gemm/cuda/multistage.rs. Ada's shared memory takes four stages, or three and their scales.
template <Summation SUMMATION>
constexpr int STAGES = SUMMATION == IN_TENSOR_CORES || SUMMATION == PROMOTED ? 4 : 3;

// A warp's operands for one k-step.
struct WarpFragments {
    Fragment a[WARP_MN / 16];
    Fragment b[WARP_MN / 16];

    template <class Ring>
    DEVICE void load(const Ring& ring, u32 stage, int k_step) {
        UNROLLED_FOR(i, WARP_MN / 16) a[i] = ring.a.load(stage, i, k_step);
        UNROLLED_FOR(j, WARP_MN / 16) b[j] = ring.b.load(stage, j, k_step);
    }

    template <Type A, Type B>
    DEVICE void multiply(WarpSums& sums) const {
        UNROLLED_FOR(j, WARP_MN / 8)
            UNROLLED_FOR(i, WARP_MN / 16) mma_sync<A, B>(sums[i][j], a[i], b[j / 2], j % 2);
    }
};

// The main loop that leaves the sums in the tensor cores. Each k-step's fragments load while the one before is
// multiplied.
template <Type A, Type B, Major A_MAJOR, Major B_MAJOR, class Tile>
DEVICE void accumulating_loop(const MultistageGemm& params, const Tile& tile, u32 memory, WarpSums& sums) {
    constexpr int RING_STAGES = STAGES<IN_TENSOR_CORES>;
    StageRing<A == BF16 || A == F16 ? 2 : 1, A_MAJOR, B_MAJOR, RING_STAGES> ring(params, tile, memory);
    ROLLED for (u32 stage = 0; stage < RING_STAGES * STAGE_BYTES; stage += STAGE_BYTES)
        ring.fill(stage);
    cp_async_wait<RING_STAGES - 1>();
    __syncthreads();

    u32 stage = 0;
    WarpFragments first;
    WarpFragments second;
    first.load(ring, stage, 0);
    ROLLED for (int k_left = tile.k; k_left > 0; k_left -= ring.STAGE_K) {
        second.load(ring, stage, 1);
        first.multiply<A, B>(sums);

        // After this, every warp has read this stage, and the next has arrived.
        cp_async_wait<RING_STAGES - 2>();
        __syncthreads();
        const u32 next_stage = ring.after(stage);
        first.load(ring, next_stage, 0);
        ring.fill(stage);
        second.multiply<A, B>(sums);
        stage = next_stage;
    }
}

// Adds one stage to the sums. Both k-steps of a 16 x 8 tile are multiplied together, so that they can share the work
// of scaling.
template <Type A, Type B, Summation SUMMATION, class Ring>
DEVICE void promote_stage(const Ring& ring, u32 stage, const BlockScales<SUMMATION>& scales, int warp_columns,
                          WarpSums& sums) {
    Fragment a[WARP_MN / 16][K_STEPS];
    StageScales<SUMMATION> row_scales[WARP_MN / 16][2];
    UNROLLED_FOR(i, WARP_MN / 16) {
        UNROLLED_FOR(k_step, K_STEPS) a[i][k_step] = ring.a.load(stage, i, k_step);
        UNROLLED_FOR(h, 2) row_scales[i][h] = scales.of_row(16 * i + 8 * h);
    }

    Fragment b[K_STEPS];
    UNROLLED_FOR(j, WARP_MN / 8) {
        // Besides skipping columns outside D, the branch keeps the assembler from starting more MMAs than it has
        // registers for.
        if (j > 0 && j % 2 == 0 && 8 * j >= warp_columns) return;
        if (j % 2 == 0)
            UNROLLED_FOR(k_step, K_STEPS) b[k_step] = ring.b.load(stage, j / 2, k_step);
        const auto column_scales = scales.of_columns(8 * j);
        UNROLLED_FOR(i, WARP_MN / 16) {
            float partial[K_STEPS][4]{};
            UNROLLED_FOR(k_step, K_STEPS) mma_sync<A, B>(partial[k_step], a[i][k_step], b[k_step], j % 2);
            UNROLLED_FOR(e, 4) {
                sums[i][j][e] = promoted(sums[i][j][e], {partial[0][e], partial[1][e]}, row_scales[i][e / 2],
                                         column_scales.at[e % 2]);
            }
        }
    }
}

// The main loop that promotes each k-step.
template <Type A, Type B, Summation SUMMATION, class Tile>
DEVICE void promoting_loop(const MultistageGemm& params, const Tile& tile, u32 memory, WarpSums& sums) {
    constexpr int RING_STAGES = STAGES<SUMMATION>;
    StageRing<1, K_MAJOR, K_MAJOR, RING_STAGES> ring(params, tile, memory);
    u32 free_stage = 0;
    ROLLED for (; free_stage < (RING_STAGES - 1) * STAGE_BYTES; free_stage += STAGE_BYTES)
        ring.fill(free_stage);
    BlockScales<SUMMATION> scales(params.gemm, tile, memory + RING_STAGES * STAGE_BYTES);
    scales.fetch(0);
    // The shuffle tells the assembler that all lanes branch alike.
    const int warp_columns = __shfl_sync(~0u, tile.n - tile.origin.n - warp_origin().n, 0);

    ROLLED for (int k = 0; k < tile.k; k += ring.STAGE_K) {
        scales.publish();
        // After this, every warp has read the stage before, and this one has arrived with its scales.
        cp_async_wait<RING_STAGES - 2>();
        __syncthreads();
        scales.fetch(k + ring.STAGE_K);
        ring.fill(free_stage);
        const u32 stage = ring.after(free_stage);
        promote_stage<A, B>(ring, stage, scales, warp_columns, sums);
        free_stage = stage;
    }
}

template <Type A, Type B, Summation SUMMATION, Major A_MAJOR, Major B_MAJOR>
DEVICE void multistage_gemm(const MultistageGemm& params) {
    extern __shared__ __align__(128) u8 stages[];
    const u32 memory = shared_address(stages);
    // The groups of a wgrad start anywhere along k, so its operands are never transposed.
    const BlockTile<A_MAJOR == MN_MAJOR> tile(params);
    if (tile.is_spare()) return;

    WarpSums sums{};
    if constexpr (SUMMATION == IN_TENSOR_CORES) accumulating_loop<A, B, A_MAJOR, B_MAJOR>(params, tile, memory, sums);
    else promoting_loop<A, B, SUMMATION>(params, tile, memory, sums);

    // The epilogue takes over the stages, to which the copies past the end of k are still writing zeros.
    cp_async_wait<0>();
    __syncthreads();
    store_tile(params.gemm, tile, sums, memory);
}

#define MULTISTAGE_KERNEL(name, ...) \
    HIGH_REGISTER_KERNEL(BLOCK_THREADS, multistage_##name, MultistageGemm) { multistage_gemm<__VA_ARGS__>(params); }

#if __CUDA_ARCH__ < 890
#define LINEAR_KERNELS(name, type)                                                           \
    MULTISTAGE_KERNEL(name##_forward, type, type, IN_TENSOR_CORES, K_MAJOR, K_MAJOR)         \
    MULTISTAGE_KERNEL(name##_input_gradient, type, type, IN_TENSOR_CORES, K_MAJOR, MN_MAJOR) \
    MULTISTAGE_KERNEL(name##_weight_gradient, type, type, IN_TENSOR_CORES, MN_MAJOR, MN_MAJOR)

LINEAR_KERNELS(bf16, BF16)
LINEAR_KERNELS(f16, F16)
#else
#define FP8_KERNELS(name, a, b)                                                 \
    MULTISTAGE_KERNEL(name##_promoted, a, b, PROMOTED, K_MAJOR, K_MAJOR)        \
    MULTISTAGE_KERNEL(name##_block_2d, a, b, BLOCK_SCALED_2D, K_MAJOR, K_MAJOR) \
    MULTISTAGE_KERNEL(name##_block_1d, a, b, BLOCK_SCALED_1D, K_MAJOR, K_MAJOR) \
    MULTISTAGE_KERNEL(name##_mx, a, b, MX_SCALED, K_MAJOR, K_MAJOR)

// No recipe multiplies E4M3 by E5M2.
FP8_KERNELS(e4m3_e4m3, E4M3, E4M3)
FP8_KERNELS(e5m2_e4m3, E5M2, E4M3)
FP8_KERNELS(e5m2_e5m2, E5M2, E5M2)
// Only fprop accumulates fast, and its operands have one type.
MULTISTAGE_KERNEL(e4m3_e4m3_fast, E4M3, E4M3, IN_TENSOR_CORES, K_MAJOR, K_MAJOR)
MULTISTAGE_KERNEL(e5m2_e5m2_fast, E5M2, E5M2, IN_TENSOR_CORES, K_MAJOR, K_MAJOR)
#endif
