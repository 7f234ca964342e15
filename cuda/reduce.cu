#include "reductions.cuh"

struct SumAxis {
    Array input, output;
    i64 length, inner;
    Real factor;
};

// A block takes 32 columns of one outer index, or all its threads take the only column.
KERNEL(256, sum_axis, SumAxis) {
    u32 lanes = a.inner == 1 ? 1 : 32, across = (a.inner + 31) / 32;
    i64 outer = blockIdx.x / across, column = i64(blockIdx.x % across) * 32 + threadIdx.x % lanes;
    float sum = 0;
    ROLLED for (i64 row = threadIdx.x / lanes; row < a.length && column < a.inner; row += 256 / lanes) {
        sum += a.input.get((outer * a.length + row) * a.inner + column);
    }
    sum = across_warps(lanes == 1 ? lanes_sum(sum) : sum, Add{});
    if (threadIdx.x < lanes && column < a.inner) a.output.set(outer * a.inner + column, sum * a.factor);
}

constexpr int MOST_INPUTS = 8;

// `output = so_far` combined with `run` elements from `start` of every `period` of each input.
struct Across {
    Array so_far, output;
    i64 periods, period, start, run, maximum, count;
    Array inputs[MOST_INPUTS];
};

KERNEL(256, across, Across) {
    const i64 quads = (a.run + 3) / 4;
    ROLLED for (i64 index = thread_in_grid(); index < a.periods * quads; index += threads_in_grid()) {
        const i64 outer = index / quads, within = index % quads * 4, to = outer * a.run + within;
        const int count = clamped(a.run - within, 4);
        Quad total = a.so_far.load(to, a.so_far ? count : 0);
        ROLLED for (int input = 0; input < a.count; ++input) {
            Quad next = a.inputs[input].load(outer * a.period + a.start + within, count);
            EACH(i, 4) {
                float old = total.at[i], value = next.at[i];
                total.at[i] = !input && !a.so_far             ? value
                              : !a.maximum                    ? old + value
                              : value > old || value != value ? value
                                                              : old;
            }
        }
        a.output.store(to, count, total);
    }
}

// Each block adds to its own f64 of `totals`.
struct Squares {
    Array input, totals;
    i64 elements;
};

KERNEL(256, add_squares, Squares) {
    double sum = 0;
    ROLLED for (i64 index = 4 * thread_in_grid(); index < a.elements; index += 4 * threads_in_grid()) {
        Quad quad = a.input.load(index, clamped(a.elements - index, 4));
        EACH(i, 4) sum += double(quad.at[i]) * quad.at[i];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) a.totals.as<double>()[blockIdx.x] += sum;
}

struct Root {
    Array totals, output;
    i64 count;
};

KERNEL(256, root_of_sum, Root) {
    double sum = 0;
    ROLLED for (i64 index = threadIdx.x; index < a.count; index += 256)
        sum += a.totals.as<double>()[index];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *a.output.as<float>() = sqrt(sum);
}

struct Clipping {
    Array norm, output;
    Real limit;
};

KERNEL(1, clipping_factor, Clipping) {
    float norm = *a.norm.as<float>();
    *a.output.as<float>() = norm > a.limit && norm < infinity() ? a.limit / norm : 1;
}
