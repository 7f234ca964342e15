#include "emit.cuh"

// In the backward pass, `loss` and `log_sum_exp` hold their gradients.
struct CrossEntropy {
    Emit emit;
    Array logits, targets, statistics, loss, log_sum_exp;
    i64 ignore_index;
    Fault fault;
};

// A warp reads a row once, and rescales its sum whenever the largest logit grows.
KERNEL(EMIT_THREADS, forward, CrossEntropy) {
    i64 row = thread_in_grid() / 32, classes = a.emit.columns;
    if (row >= a.emit.rows) return;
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

KERNEL(EMIT_THREADS, backward, CrossEntropy) {
    emit_tile(a.emit, [&](i64 row, i64 column, int count) {
        i64 target = a.targets.as<int>()[row];
        float from_loss = target == a.ignore_index ? 0 : a.loss.as<float>()[row],
              from_sum = a.log_sum_exp ? a.log_sum_exp.as<float>()[row] : 0;
        // The logits of padding may be anything, NaN included.
        if (target == a.ignore_index && from_sum == 0) return Quad{};
        float2 statistics = a.statistics.as<float2>()[row];
        Quad x = a.logits.load(row * a.emit.columns + column, count);
        EACH(i, 4)
            x.at[i] = expf(x.at[i] - statistics.x) * ((from_loss + from_sum) / statistics.y) -
                      (column + i == target ? from_loss : 0);
        return x;
    });
}
