// Softmax cross-entropy of each row, over a whole vocabulary or one rank's shard of it.
#include "fp8.cuh"
#include "reductions.cuh"

// What the backward pass, and the merge of shards, need to know of a row.
struct alignas(16) SoftmaxStatistics {
    float max_logit;
    // The sum of exp(logit - max_logit).
    float sum_exp;
    // Zero if another shard has the target.
    float target_logit;
    float padding;
};

struct CrossEntropyTargets {
    // An I32 for each row.
    Array classes;
    // If nothing is ignored, this is a number that no I32 equals.
    i64 ignore_index;

    DEVICE i64 at(i64 row) const { return classes.as<int>()[row]; }
};

struct CrossEntropyOutputs {
    Array loss;
    Array log_sum_exp;
    Array statistics;

    DEVICE void write(i64 row, const CrossEntropyTargets& targets, float max_logit, float sum_exp,
                      float target_logit) const {
        statistics.as<float4>()[row] = {max_logit, sum_exp, target_logit, 0};
        log_sum_exp.as<float>()[row] = max_logit + logf(sum_exp);
        loss.as<float>()[row] = targets.at(row) == targets.ignore_index ? 0 : max_logit - target_logit + logf(sum_exp);
    }
};

struct CrossEntropyForward {
    // [rows, columns]: the logits of the classes from `first_class` on.
    Array logits;
    CrossEntropyTargets targets;
    CrossEntropyOutputs outputs;
    i64 rows;
    i64 columns;
    i64 first_class;
    i64 total_classes;
    Fault fault;
};

// A warp reads a row once, with an online softmax: each lane rescales its sum whenever its largest logit grows.
KERNEL(256, forward, CrossEntropyForward) {
    const i64 row = thread_in_grid() / 32;
    const i64 columns = params.columns;
    if (row >= params.rows) return;
    float lane_max = -LARGEST_F32;
    float sum_exp = 0;
    ROLLED for (i64 column = threadIdx.x % 32 * 4; column < columns; column += 128) {
        int count = count_within(columns - column, 4);
        Quad x = params.logits.load(row * columns + column, count);
        float previous_max = lane_max;
        UNROLLED_FOR(i, 4) lane_max = i < count ? fmaxf(lane_max, x.at[i]) : lane_max;
        sum_exp *= expf(previous_max - lane_max);
        UNROLLED_FOR(i, 4) sum_exp += i < count ? expf(x.at[i] - lane_max) : 0;
    }
    float max_logit = lanes_max(lane_max);
    sum_exp = lanes_sum(sum_exp * expf(lane_max - max_logit));
    if (threadIdx.x % 32) return;

    i64 target = params.targets.at(row);
    i64 target_column = target - params.first_class;
    bool is_invalid = target != params.targets.ignore_index && (target < 0 || target >= params.total_classes);
    if (is_invalid) params.fault.raise(Fault::TARGET, target, row, params.total_classes);
    float target_logit =
        target_column >= 0 && target_column < columns ? params.logits.get(row * columns + target_column) : 0;
    params.outputs.write(row, params.targets, max_logit, sum_exp, is_invalid ? not_a_number() : target_logit);
}

struct CrossEntropyMerge {
    // [shards, rows]
    Array shard_statistics;
    CrossEntropyTargets targets;
    CrossEntropyOutputs outputs;
    i64 rows;
    i64 shards;
};

// A thread takes a row.
KERNEL(256, merge, CrossEntropyMerge) {
    i64 row = thread_in_grid();
    if (row >= params.rows) return;
    const SoftmaxStatistics* shards = params.shard_statistics.as<SoftmaxStatistics>() + row;
    float max_logit = -LARGEST_F32;
    float sum_exp = 0;
    float target_logit = 0;
    ROLLED for (i64 index = 0; index < params.shards; ++index)
        max_logit = fmaxf(max_logit, shards[index * params.rows].max_logit);
    ROLLED for (i64 index = 0; index < params.shards; ++index) {
        SoftmaxStatistics shard = shards[index * params.rows];
        sum_exp += shard.sum_exp * expf(shard.max_logit - max_logit);
        target_logit += shard.target_logit;
    }
    params.outputs.write(row, params.targets, max_logit, sum_exp, target_logit);
}

struct CrossEntropyBackward {
    Array logits;
    CrossEntropyTargets targets;
    Array statistics;
    Array grad_loss;
    // Optional.
    Array grad_log_sum_exp;
    Array grad_logits;
    i64 rows;
    i64 columns;
    i64 first_class;
};

// A warp takes a row.
KERNEL(256, backward, CrossEntropyBackward) {
    i64 row = thread_in_grid() / 32;
    if (row >= params.rows) return;
    i64 target = params.targets.at(row);
    float grad_loss = target == params.targets.ignore_index ? 0 : params.grad_loss.as<float>()[row];
    float grad_log_sum_exp = params.grad_log_sum_exp ? params.grad_log_sum_exp.as<float>()[row] : 0;
    // The logits of padding may be anything, NaN included.
    bool is_padding = target == params.targets.ignore_index && grad_log_sum_exp == 0;
    SoftmaxStatistics saved = params.statistics.as<SoftmaxStatistics>()[row];
    ROLLED for (i64 column = threadIdx.x % 32 * 4; column < params.columns; column += 128) {
        int count = count_within(params.columns - column, 4);
        Quad x = params.logits.load(row * params.columns + column, is_padding ? 0 : count);
        if (!is_padding)
            UNROLLED_FOR(i, 4)
                x.at[i] = expf(x.at[i] - saved.max_logit) * ((grad_loss + grad_log_sum_exp) / saved.sum_exp) -
                          (params.first_class + column + i == target ? grad_loss : 0);
        params.grad_logits.store(row * params.columns + column, count, x);
    }
}
