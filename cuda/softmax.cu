// The softmax of each row or its logarithm, and their gradients. A block takes a row.
#include "block_row.cuh"

struct SoftmaxForward {
    Array input;
    Array output;
    i64 columns;
    bool is_logarithmic;
};

KERNEL(256, softmax, SoftmaxForward) {
    const i64 first = blockIdx.x * params.columns;
    float largest = -infinity();
    for_each_quad(params.columns, [&](i64 column, int count) {
        const Quad x = params.input.load(first + column, count);
        UNROLLED_FOR(i, 4) largest = i < count ? fmaxf(largest, x.at[i]) : largest;
    });
    largest = block_max(largest);

    float sum = 0;
    for_each_quad(params.columns, [&](i64 column, int count) {
        const Quad x = params.input.load(first + column, count);
        UNROLLED_FOR(i, 4) sum += i < count ? expf(x.at[i] - largest) : 0;
    });
    sum = block_sum(sum);

    const float log_sum = logf(sum);
    const float inverse_sum = 1 / sum;
    for_each_quad(params.columns, [&](i64 column, int count) {
        Quad x = params.input.load(first + column, count);
        UNROLLED_FOR(i, 4)
            x.at[i] = params.is_logarithmic ? x.at[i] - largest - log_sum : expf(x.at[i] - largest) * inverse_sum;
        params.output.store(first + column, count, x);
    });
}

struct SoftmaxBackward {
    Array output;
    Array grad_output;
    Array grad_input;
    i64 columns;
    bool is_logarithmic;
};

KERNEL(256, softmax_backward, SoftmaxBackward) {
    const i64 first = blockIdx.x * params.columns;
    float sum = 0;
    for_each_quad(params.columns, [&](i64 column, int count) {
        const Quad dy = params.grad_output.load(first + column, count);
        const Quad y = params.is_logarithmic ? Quad{{1, 1, 1, 1}} : params.output.load(first + column, count);
        UNROLLED_FOR(i, 4) sum = fmaf(dy.at[i], y.at[i], sum);
    });
    sum = block_sum(sum);

    for_each_quad(params.columns, [&](i64 column, int count) {
        const Quad dy = params.grad_output.load(first + column, count);
        const Quad y = params.output.load(first + column, count);
        Quad dx;
        UNROLLED_FOR(i, 4)
            dx.at[i] = params.is_logarithmic ? dy.at[i] - expf(y.at[i]) * sum : y.at[i] * (dy.at[i] - sum);
        params.grad_input.store(first + column, count, dx);
    });
}
