// Counts the values that an FP8 cast clipped or flushed to zero, and those that are not finite.
#include "reductions.cuh"

struct CastStatistics {
    Array values;
    // The same values after a cast to FP8 and back.
    Array restored;
    // [blocks, 4]: each block's amax and its three counts.
    Array partial_results;
    i64 elements;
    // The largest magnitude that the cast does not clip.
    float limit;
};

KERNEL(256, census, CastStatistics) {
    float amax = 0;
    float clipped = 0;
    float flushed = 0;
    float not_finite = 0;
    ROLLED for (i64 index = 4 * thread_in_grid(); index < params.elements; index += 4 * threads_in_grid()) {
        int count = count_within(params.elements - index, 4);
        Quad values = params.values.load(index, count);
        Quad restored = params.restored.load(index, count);
        UNROLLED_FOR(i, 4) {
            float magnitude = fabsf(values.at[i]);
            float finite = magnitude < infinity() ? magnitude : 0;
            amax = fmaxf(amax, finite);
            clipped += finite > params.limit;
            flushed += finite > 0 && restored.at[i] == 0;
            not_finite += !(magnitude < infinity());
        }
    }
    Quad results = {{block_max(amax), block_sum(clipped), block_sum(flushed), block_sum(not_finite)}};
    if (threadIdx.x == 0) params.partial_results.store(4 * blockIdx.x, 4, results);
}
