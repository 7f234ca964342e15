// The softmax of both forward kernels for sm_90a.
#pragma once
#include "attention_hopper.cuh"

// The online softmax of a thread's two rows, each of which it shares with three other lanes.
struct OnlineSoftmax {
    float scale;
    // The largest score so far, without the softmax scale. It starts finite, so that a masked score minus it is not
    // NaN.
    float row_max[2];
    // This lane's part of the sum of exponentials.
    float row_sum[2];
    // What brings the earlier tiles' output to the latest maximum.
    float correction[2];

    // It starts as if the sink were the first key. One lane of each row counts it, and passes on a NaN.
    DEVICE OnlineSoftmax(float softmax_scale, float sink) : scale(softmax_scale) {
        UNROLLED_FOR(h, 2) {
            row_max[h] = fmaxf(sink * reciprocal(scale), -LARGEST_F32);
            row_sum[h] = sink != -infinity() && threadIdx.x % 4 == 0 ? (sink == sink ? 1 : sink) : 0;
        }
    }

    // Turns a tile of `scores` into unnormalized probabilities.
    template <int SCORES>
    DEVICE void add_tile(float (&scores)[SCORES]) {
        const float scale_log2 = scale * LOG2_E;
        const float old_max[2] = {row_max[0], row_max[1]};
        float shift[2];
        bool is_huge[2];
        UNROLLED_FOR(i, SCORES) row_max[i / 2 % 2] = fmaxf(row_max[i / 2 % 2], scores[i]);
        UNROLLED_FOR(h, 2) {
            row_max[h] = lanes_max<4>(row_max[h]);
            correction[h] = exp2_approx((old_max[h] - row_max[h]) * scale_log2);
            row_sum[h] *= correction[h];
            shift[h] = -row_max[h] * scale_log2;
            is_huge[h] = fabsf(shift[h]) > LARGEST_FOLDED_SCORE * LOG2_E;
        }
        if (__any_sync(ALL_LANES, is_huge[0] || is_huge[1])) {
            UNROLLED_FOR(i, SCORES) scores[i] -= is_huge[i / 2 % 2] ? row_max[i / 2 % 2] : 0;
            UNROLLED_FOR(h, 2) shift[h] = is_huge[h] ? 0 : shift[h];
        }
        UNROLLED_FOR(i, SCORES) {
            scores[i] = exp2_approx(fmaf(scores[i], scale_log2, shift[i / 2 % 2]));
            row_sum[i / 2 % 2] += scores[i];
        }
    }

    // Stores the `softmax_stats` of the warp's rows, which start at `warp_row`. `row_scales` gets what each of this
    // thread's two rows of the output must be multiplied by, dropout's scale included.
    template <class Block>
    DEVICE void finish(const Block& block, int warp_row, float (&row_scales)[2]) const {
        const Attention& params = block.params;
        const int lane = reread_lane();
        const i64 first_statistic = params.first_statistic(block.queries, block.sample, block.resident_head);
        UNROLLED_FOR(h, 2) {
            const float sum = lanes_sum<4>(row_sum[h]);
            const float2 stats{fmaxf(__fmul_rn(row_max[h], scale), -LARGEST_F32), sum == 0 ? 0 : reciprocal(sum)};
            row_scales[h] = stats.y * params.dropout.keep_scale;
            const int row = warp_row + lane / 4 + 8 * h;
            if (row < block.resident_length && lane % 4 == 0)
                params.softmax_stats.as<float2>()[first_statistic + row] = stats;
        }
    }
};
