#include "fp8.cuh"
#include "reductions.cuh"

// In the backward pass, `loss` and `log_sum_exp` hold their gradients.
struct CrossEntropy {
    Array logits, targets, statistics, loss, log_sum_exp;
    union {
        Array gradient, statistics_of_runs;
    };
    // The logits are a run of all classes.
    i64 rows, classes, first_class, all_classes, runs, ignore_index;
    Fault fault;

    DEVICE void finish(i64 row, float largest, float sum, float of_target) const {
        statistics.as<float4>()[row] = {largest, sum, of_target, 0};
        log_sum_exp.as<float>()[row] = largest + logf(sum);
        loss.as<float>()[row] = targets.as<int>()[row] == ignore_index ? 0 : largest - of_target + logf(sum);
    }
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
    i64 target = a.targets.as<int>()[row], column = target - a.first_class;
    bool is_bad = target != a.ignore_index && (target < 0 || target >= a.all_classes);
    if (is_bad) a.fault.raise(Fault::TARGET, target, row, a.all_classes);
    float of_target = column >= 0 && column < classes ? a.logits.get(row * classes + column) : 0;
    a.finish(row, largest, sum, is_bad ? not_a_number() : of_target);
}

// A thread takes a row.
KERNEL(256, merge, CrossEntropy) {
    i64 row = thread_in_grid();
    if (row >= a.rows) return;
    const float4* runs = a.statistics_of_runs.as<float4>() + row;
    float largest = -LARGEST_F32, sum = 0, of_target = 0;
    ROLLED for (i64 run = 0; run < a.runs; ++run)
        largest = fmaxf(largest, runs[run * a.rows].x);
    ROLLED for (i64 run = 0; run < a.runs; ++run) {
        float4 own = runs[run * a.rows];
        sum += own.y * expf(own.x - largest), of_target += own.z;
    }
    a.finish(row, largest, sum, of_target);
}

KERNEL(256, backward, CrossEntropy) {
    i64 row = thread_in_grid() / 32;
    if (row >= a.rows) return;
    i64 target = a.targets.as<int>()[row];
    float from_loss = target == a.ignore_index ? 0 : a.loss.as<float>()[row],
          from_sum = a.log_sum_exp ? a.log_sum_exp.as<float>()[row] : 0;
    // The logits of padding may be anything, NaN included.
    bool is_padding = target == a.ignore_index && from_sum == 0;
    float4 statistics = a.statistics.as<float4>()[row];
    ROLLED for (i64 column = threadIdx.x % 32 * 4; column < a.classes; column += 128) {
        int count = clamped(a.classes - column, 4);
        Quad x = a.logits.load(row * a.classes + column, is_padding ? 0 : count);
        if (!is_padding)
            EACH(i, 4)
                x.at[i] = expf(x.at[i] - statistics.x) * ((from_loss + from_sum) / statistics.y) -
                          (a.first_class + column + i == target ? from_loss : 0);
        a.gradient.store(row * a.classes + column, count, x);
    }
}
