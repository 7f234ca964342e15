// Softmax cross-entropy of each row, over a whole vocabulary or one rank's shard of it.
#include "fp8.cuh"
#include "reductions.cuh"

// The columns of a row that one warp takes. A chunk of a large vocabulary has too few rows to fill a GPU by itself.
constexpr i64 SEGMENT_COLUMNS = 4096;

// The part of the logits that this warp takes. It is empty for the grid's spare warps.
struct RowSegment {
    i64 row;
    i64 first_column;
    i64 end_column;

    DEVICE RowSegment(i64 rows, i64 columns) {
        i64 warp = thread_in_grid() / 32;
        row = warp % rows;
        first_column = warp / rows * SEGMENT_COLUMNS;
        end_column = min(columns, first_column + SEGMENT_COLUMNS);
    }

    DEVICE bool is_empty() const { return first_column >= end_column; }
};

// What the backward pass, and the merge of shards, need to know of a row.
struct alignas(16) SoftmaxStatistics {
    float max_logit;
    // The sum of exp(logit - max_logit).
    float sum_exp;
    // Zero if another shard has the target.
    float target_logit;
    // This shard's part of the mean over all classes.
    float mean_logit;

    DEVICE float log_sum_exp() const { return max_logit + logf(sum_exp); }
};

struct CrossEntropyTargets {
    // An I32 for each row.
    Array classes;
    // If nothing is ignored, this is a number that no I32 equals.
    i64 ignore_index;
    i64 total_classes;
    Real label_smoothing;
    Real z_loss;

    DEVICE i64 at(i64 row) const { return classes.as<int>()[row]; }

    DEVICE float loss(i64 row, SoftmaxStatistics softmax) const {
        if (at(row) == ignore_index) return 0;
        float loss = softmax.max_logit - softmax.target_logit + logf(softmax.sum_exp);
        // A term that is turned off must not be computed, since zero times infinity is NaN.
        if (label_smoothing > 0) {
            float uniform_loss = softmax.max_logit - softmax.mean_logit + logf(softmax.sum_exp);
            loss = (1 - label_smoothing) * loss + label_smoothing * uniform_loss;
        }
        if (z_loss > 0) loss += z_loss * softmax.log_sum_exp() * softmax.log_sum_exp();
        return loss;
    }
};

struct CrossEntropyOutputs {
    // These two are absent if the rows have several segments, whose statistics are then [segments, rows].
    Array loss;
    Array log_sum_exp;
    Array statistics;

    DEVICE void write(i64 row, const CrossEntropyTargets& targets, SoftmaxStatistics softmax) const {
        statistics.as<SoftmaxStatistics>()[row] = softmax;
        if (!loss) return;
        log_sum_exp.as<float>()[row] = softmax.log_sum_exp();
        loss.as<float>()[row] = targets.loss(row, softmax);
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
    Fault fault;
};

// A warp reads a segment once, with an online softmax: each lane rescales its sum whenever its largest logit grows.
KERNEL(256, forward, CrossEntropyForward) {
    const RowSegment segment(params.rows, params.columns);
    if (segment.is_empty()) return;
    const i64 row = segment.row;
    float lane_max = -LARGEST_F32;
    float sum_exp = 0;
    float logit_sum = 0;
    ROLLED for (i64 column = segment.first_column + threadIdx.x % 32 * 4; column < segment.end_column; column += 128) {
        int count = count_within(segment.end_column - column, 4);
        Quad x = params.logits.load(row * params.columns + column, count);
        float previous_max = lane_max;
        UNROLLED_FOR(i, 4) lane_max = i < count ? fmaxf(lane_max, x.at[i]) : lane_max;
        sum_exp *= expf(previous_max - lane_max);
        UNROLLED_FOR(i, 4) sum_exp += i < count ? expf(x.at[i] - lane_max) : 0;
        logit_sum += (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]);
    }
    float max_logit = lanes_max(lane_max);
    sum_exp = lanes_sum(sum_exp * expf(lane_max - max_logit));
    logit_sum = lanes_sum(logit_sum);
    if (threadIdx.x % 32) return;

    const i64 total_classes = params.targets.total_classes;
    i64 target = params.targets.at(row);
    i64 target_column = target - params.first_class;
    bool has_target = target_column >= segment.first_column && target_column < segment.end_column;
    float target_logit = has_target ? params.logits.get(row * params.columns + target_column) : 0;
    if (target != params.targets.ignore_index && (target < 0 || target >= total_classes)) {
        params.fault.raise(Fault::TARGET, target, row, total_classes);
        target_logit = not_a_number();
    }
    float mean_logit = params.targets.label_smoothing > 0 ? logit_sum / total_classes : 0;
    params.outputs.write(thread_in_grid() / 32, params.targets, {max_logit, sum_exp, target_logit, mean_logit});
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
    float mean_logit = 0;
    ROLLED for (i64 index = 0; index < params.shards; ++index)
        max_logit = fmaxf(max_logit, shards[index * params.rows].max_logit);
    ROLLED for (i64 index = 0; index < params.shards; ++index) {
        SoftmaxStatistics shard = shards[index * params.rows];
        sum_exp += shard.sum_exp * expf(shard.max_logit - max_logit);
        target_logit += shard.target_logit;
        mean_logit += shard.mean_logit;
    }
    params.outputs.write(row, params.targets, {max_logit, sum_exp, target_logit, mean_logit});
}

struct CrossEntropyBackward {
    Array logits;
    CrossEntropyTargets targets;
    Array statistics;
    Array grad_loss;
    // Optional.
    Array grad_log_sum_exp;
    // It may be the logits' own memory.
    Array grad_logits;
    i64 rows;
    i64 columns;
    i64 first_class;
};

// A warp takes a segment.
KERNEL(256, backward, CrossEntropyBackward) {
    const RowSegment segment(params.rows, params.columns);
    if (segment.is_empty()) return;
    const i64 row = segment.row;
    const CrossEntropyTargets& targets = params.targets;
    i64 target = targets.at(row);
    float grad_loss = target == targets.ignore_index ? 0 : params.grad_loss.as<float>()[row];
    float grad_log_sum_exp = params.grad_log_sum_exp ? params.grad_log_sum_exp.as<float>()[row] : 0;
    // The logits of padding may be anything, NaN included.
    bool is_padding = target == targets.ignore_index && grad_log_sum_exp == 0;
    SoftmaxStatistics saved = params.statistics.as<SoftmaxStatistics>()[row];
    if (targets.z_loss > 0) grad_log_sum_exp += grad_loss * 2 * targets.z_loss * saved.log_sum_exp();
    float factor = (grad_loss + grad_log_sum_exp) / saved.sum_exp;
    float uniform_term = grad_loss * targets.label_smoothing / targets.total_classes;
    float target_term = grad_loss * (1 - targets.label_smoothing);
    ROLLED for (i64 column = segment.first_column + threadIdx.x % 32 * 4; column < segment.end_column; column += 128) {
        int count = count_within(segment.end_column - column, 4);
        Quad x = params.logits.load(row * params.columns + column, is_padding ? 0 : count);
        if (!is_padding)
            UNROLLED_FOR(i, 4)
                x.at[i] = expf(x.at[i] - saved.max_logit) * factor - uniform_term -
                          (params.first_class + column + i == target ? target_term : 0);
        params.grad_logits.store(row * params.columns + column, count, x);
    }
}
