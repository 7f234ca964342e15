#include "gemm_tensor_core.cuh"

#define GEMM(name, ...)                               \
    WIDE_KERNEL(256, name, Gemm) {                    \
        __shared__ uint4 stages[STAGES][2][CHUNKS];   \
        gemm<__VA_ARGS__>(a, a.corner(SIZE), stages); \
    }

ALL_PRODUCTS
