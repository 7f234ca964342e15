#include "fp8.cuh"
#include "reductions.cuh"

// In the backward pass, `loss` and `log_sum_exp` hold their gradients.
struct CrossEntropy {
    Array logits, targets, statistics, loss, log_sum_exp, gradient;
    i64 rows, classes, ignore_index;
    Fault fault;
};

// A warp reads a row once, and rescales its sum whenever the largest logit grows.
KERNEL(256, forward, CrossEntropy) {
    i64 row = thread_in_grid() / 32, classes = a.classes;
    if (row >= a.rows) return;
    float own = -LARGEST_F32, sum = 0;
    ROLLED for (i64 column = threadIdx.x % 32 * 4; column < classes; column += 128) {
        int count = clamped(classes - column, 4);
        Quad x = a.logits.load(row * classes + column, count);
        float before = own;
        EACH(i, 4) own = i < count ? fmaxf(own, x.at[i]) : own;
        sum *= expf(before - own);
        EACH(i, 4) sum += i < count ? expf(x.at[i] - own) : 0;
    }
    float largest = lanes_max(own);
    sum = lanes_sum(sum * expf(own - largest));
    if (threadIdx.x % 32) return;
    i64 target = a.targets.as<int>()[row];
    bool counts = target != a.ignore_index, valid = target >= 0 && target < classes;
    if (counts && !valid) a.fault.raise(Fault::TARGET, target, row, classes);
    a.statistics.as<float2>()[row] = {largest, sum};
    a.log_sum_exp.as<float>()[row] = largest + logf(sum);
    a.loss.as<float>()[row] = !counts ? 0
                              : valid ? largest - a.logits.get(row * classes + target) + logf(sum)
                                      : not_a_number();
}

KERNEL(256, backward, CrossEntropy) {
    i64 row = thread_in_grid() / 32;
    if (row >= a.rows) return;
    i64 target = a.targets.as<int>()[row];
    float from_loss = target == a.ignore_index ? 0 : a.loss.as<float>()[row],
          from_sum = a.log_sum_exp ? a.log_sum_exp.as<float>()[row] : 0;
    // The logits of padding may be anything, NaN included.
    bool is_padding = target == a.ignore_index && from_sum == 0;
    float2 statistics = a.statistics.as<float2>()[row];
    ROLLED for (i64 column = threadIdx.x % 32 * 4; column < a.classes; column += 128) {
        int count = clamped(a.classes - column, 4);
        Quad x = a.logits.load(row * a.classes + column, is_padding ? 0 : count);
        if (!is_padding)
            EACH(i, 4)
                x.at[i] = expf(x.at[i] - statistics.x) * ((from_loss + from_sum) / statistics.y) -
                          (column + i == target ? from_loss : 0);
        a.gradient.store(row * a.classes + column, count, x);
    }
}
