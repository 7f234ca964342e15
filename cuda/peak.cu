// Multiply-adds that touch no memory, to measure the peak of the CUDA cores and of the tensor cores.
#include "array.cuh"

// Independent accumulators per thread, which hide the latency of each multiply-add.
constexpr int CHAINS = 8;

struct PeakLoop {
    Array sink;
    i64 rounds;
    float factor;

    // Keeps the compiler from removing the loop. No sum is negative, so it never stores.
    DEVICE void keep(float sum) const {
        if (sum < 0) *sink.as<float>() = sum;
    }
};

KERNEL(256, plain, PeakLoop) {
    float sums[CHAINS];
    float total = 0;
    UNROLLED_FOR(i, CHAINS) sums[i] = threadIdx.x + i;
    _Pragma("unroll 16") for (int round = 0; round < int(params.rounds); ++round) {
        UNROLLED_FOR(i, CHAINS) sums[i] = fmaf(sums[i], params.factor, params.factor);
    }
    UNROLLED_FOR(i, CHAINS) total += sums[i];
    params.keep(total);
}

KERNEL(256, tensor_cores, PeakLoop) {
    const u32 pair = narrow(params.factor, params.factor, F16);
    float sums[CHAINS][4] = {};
    float total = 0;
    ROLLED for (int round = 0; round < int(params.rounds); ++round) {
        UNROLLED_FOR(i, CHAINS) {
            asm volatile(
                "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, "
                "{%0,%1,%2,%3};"
                : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
                : "r"(pair));
        }
    }
    UNROLLED_FOR(i, CHAINS) total += sums[i][0];
    params.keep(total);
}
