#include "reductions.cuh"

struct Census {
    Array values, restored, rows;
    i64 elements;
    Real limit;
};

KERNEL(256, census, Census) {
    float amax = 0, clipped = 0, flushed = 0, bad = 0;
    ROLLED for (i64 index = 4 * thread_in_grid(); index < a.elements; index += 4 * threads_in_grid()) {
        int count = clamped(a.elements - index, 4);
        Quad values = a.values.load(index, count), restored = a.restored.load(index, count);
        EACH(i, 4) {
            float size = fabsf(values.at[i]), finite = size < infinity() ? size : 0;
            amax = fmaxf(amax, finite);
            clipped += finite > a.limit;
            flushed += finite > 0 && restored.at[i] == 0;
            bad += !(size < infinity());
        }
    }
    Quad row = {{block_max(amax), block_sum(clipped), block_sum(flushed), block_sum(bad)}};
    if (threadIdx.x == 0) a.rows.store(4 * blockIdx.x, 4, row);
}
