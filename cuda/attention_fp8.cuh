// The cast of attention's probabilities to E4M3, which src/kernels/attention/fp8.rs defines.
#pragma once
#include "array.cuh"

// What `exp(score - largest)` is multiplied by before its cast. The product is exp(score) times a power of two.
DEVICE float probability_scale(float largest) {
    const float exponent = fminf(fmaxf(largest * LOG2_E, -0x1p22f), 0x1p22f);
    return exp2_approx(8 + (exponent - ceilf(exponent)));
}
