// The running sums of each row, from either end. A block takes a row.
#include "block_row.cuh"

struct CumulativeSum {
    Array input;
    Array output;
    i64 columns;
    // Whether the sums start at the last column.
    bool is_reversed;
};

KERNEL(256, cumsum, CumulativeSum) {
    const i64 first = blockIdx.x * params.columns;
    const i64 quads = (params.columns + 3) / 4;
    auto in_order = [&](Quad q) { return params.is_reversed ? Quad{{q.at[3], q.at[2], q.at[1], q.at[0]}} : q; };
    // In f32, its rounding errors would add up along a long row.
    double carry = 0;
    ROLLED for (i64 first_step = 0; first_step < quads; first_step += blockDim.x) {
        const i64 step = first_step + threadIdx.x;
        const i64 column = 4 * (params.is_reversed ? quads - 1 - step : step);
        const int count = step < quads ? count_within(params.columns - column, 4) : 0;
        Quad sums = in_order(params.input.load(first + column, count));
        UNROLLED_FOR(i, 3) sums.at[i + 1] += sums.at[i];
        const PrefixSum<float> prefix = block_prefix_sum(sums.at[3]);
        UNROLLED_FOR(i, 4) sums.at[i] += float(carry + prefix.before);
        params.output.store(first + column, count, in_order(sums));
        carry += prefix.total;
    }
}
