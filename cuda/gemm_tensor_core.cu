// The portable tensor-core GEMM, as one kernel for each input format and each of fprop, dgrad and wgrad.
#include "gemm_tensor_core.cuh"

#define GEMM_KERNEL(name, format, a_major, b_major)                                             \
    HIGH_REGISTER_KERNEL(256, name, Gemm) {                                                     \
        __shared__ MmaStage stages[MMA_STAGES];                                                 \
        mma_gemm<format, a_major, b_major>(params, params.block_origin(MMA_TILE_SIZE), stages); \
    }

ALL_GEMM_KERNELS
