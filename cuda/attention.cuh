// The attention problem, and the rules that make a score from a product.
#pragma once
#include "tokens.cuh"

// The queries' side or the keys'.
struct Side {
    // Packed, `length` is all tokens.
    i64 length, heads, position_stride, sample_stride;
    Array offsets;
};

// The tokens of one sample or document.
struct Run {
    i64 first, stride;
    int length;

    // Offsets that are not a division of the tokens give an empty run, and a fault.
    DEVICE Run(const Side& side, i64 sample, i64 samples, Fault fault)
        : first(sample * side.sample_stride), stride(side.position_stride), length(side.length) {
        if (!side.offsets) return;
        i64 end = side.offsets.as<int>()[sample + 1];
        first = side.offsets.as<int>()[sample];
        bool valid = 0 <= first && first <= end && end <= side.length && (sample > 0 || first == 0) &&
                     (sample + 1 < samples || end == side.length);
        length = valid ? end - first : 0;
        if (!valid) fault.raise(Fault::OFFSETS, end, sample + 1, side.length);
    }

    DEVICE i64 token(int position) const { return first + position * stride; }
};

// A tensor that broadcasts to [batch, heads, queries, keys].
struct PerScore {
    Array values;
    i64 strides[4];

    DEVICE i64 index(i64 sample, i64 head, int query, int key) const {
        return sample * strides[0] + head * strides[1] + query * strides[2] + key * strides[3];
    }
};

struct Attention {
    Side queries, keys;
    i64 samples, channels, value_channels, bottom_right, behind, ahead;
    Real scale, bias_factor;
    Array query, key, value, output, statistics, slopes, sinks;
    PerScore masks[2], bias;
    Draw draw;
    Chance dropout;
    i64 first_sample, first_head, all_heads;
    Fault fault;
    // The backward pass. A query's mean is its output times the output's gradient.
    Array gradient, means, sink_terms, query_gradient, key_gradient, value_gradient;
    PerScore bias_gradient;

    DEVICE bool is_masked(i64 sample, i64 head, int q, int k) const {
        bool masked = false;
        EACH(i, 2) masked |= masks[i].values && masks[i].values.as<u8>()[masks[i].index(sample, head, q, k)];
        return masked;
    }

    DEVICE bool is_dropped(i64 sample, i64 head, int q, int k) const {
        return draw.decision(q, k / 8, (first_sample + sample) * all_heads + first_head + head, draw.read_step(),
                             k % 8) < dropout.threshold;
    }
};
