// The argument of every attention kernel, and its masks and dropout. src/kernels/attention/mod.rs has the contract.
//
// The letters are FlashAttention's: S holds the scores, P the probabilities and O the output, and dX is the gradient of
// X. A block computes the result for a range of "resident" tokens, which it keeps in shared memory while the "streamed"
// tokens pass by in tiles. Queries are resident for O and dQ, and keys for dK and dV.
#pragma once
#include "heads.cuh"
#include "tokens.cuh"

// How the tokens of the queries, or of the keys and values, are laid out.
struct SequenceLayout {
    // The size of the sequence axis. If the tokens are packed, it spans all documents.
    i64 length;
    i64 heads;
    // In tokens.
    i64 position_stride;
    i64 sample_stride;
    // Absent unless the tokens are packed.
    Array cu_seqlens;
    // Ring attention passes one chunk of the sequence axis at a time. These count the positions on each side of it.
    i64 positions_before;
    i64 positions_after;

    // The position, in its whole sample or document, of the first of that one's tokens in the chunk.
    DEVICE int first_position(i64 sample) const {
        return cu_seqlens ? max(int(positions_before) - cu_seqlens.as<int>()[sample], 0) : int(positions_before);
    }

    // The length of a whole sample or document.
    DEVICE int whole_length(i64 sample) const {
        if (!cu_seqlens) return positions_before + length + positions_after;
        return cu_seqlens.as<int>()[sample + 1] - cu_seqlens.as<int>()[sample];
    }
};

// The tokens of one sample or document that lie in the chunk.
struct Sequence {
    i64 first_token;
    i64 stride;
    int length;
    bool is_valid = true;

    // If cu_seqlens do not divide the tokens among the documents, this raises a fault and the sequence is empty.
    DEVICE Sequence(const SequenceLayout& layout, i64 sample, i64 samples, Fault fault)
        : first_token(sample * layout.sample_stride), stride(layout.position_stride), length(layout.length) {
        if (!layout.cu_seqlens) return;
        const int start = layout.cu_seqlens.as<int>()[sample];
        const int end = layout.cu_seqlens.as<int>()[sample + 1];
        const int tokens = layout.positions_before + layout.length + layout.positions_after;
        is_valid = 0 <= start && start <= end && end <= tokens && (sample > 0 || start == 0) &&
                   (sample + 1 < samples || end == tokens);
        auto in_chunk = [&](int token) {
            return min(max(token, int(layout.positions_before)) - int(layout.positions_before), int(layout.length));
        };
        first_token = in_chunk(start);
        length = is_valid ? in_chunk(end) - in_chunk(start) : 0;
        if (!is_valid) fault.raise(Fault::OFFSETS, end, sample + 1, tokens);
    }

    DEVICE i64 token(int position) const { return first_token + position * stride; }
};

// A tensor that broadcasts to the scores' shape, [batch, heads, queries, keys].
struct ScoreBroadcast {
    Array values;
    // In elements. Zero along an axis that is broadcast.
    i64 strides[4];

    DEVICE i64 index(i64 sample, i64 head, int query, int key) const {
        return sample * strides[0] + head * strides[1] + query * strides[2] + key * strides[3];
    }
};

struct Attention {
    SequenceLayout query_layout;
    SequenceLayout kv_layout;
    // The batch size, or the number of packed documents.
    i64 samples;
    // The queries of all samples together.
    i64 query_tokens;
    i64 head_dim_qk;
    i64 head_dim_v;
    // Whether the diagonal joins the last query to the last key, and not the first to the first.
    i64 is_bottom_right;
    // How many keys a query sees on each side of the diagonal.
    i64 window_left;
    i64 window_right;
    Real softmax_scale;
    float bias_scale;
    // Unless it is zero, a scaled score s becomes soft_cap * tanh(s / soft_cap), before the bias, ALiBi and the masks.
    float soft_cap;

    // These three may lie in one tensor, and their gradients then do too.
    Heads query;
    Heads key;
    Heads value;
    Heads output;
    // Two floats for each query and head, in place of the log-sum-exp: the largest score, and the inverse of the sum of
    // exp(score - largest). `first_statistic` gives their order.
    Array softmax_stats;

    // Any of these may be absent. The second mask is used only with the first.
    Array alibi_slopes;
    Array sinks;
    ScoreBroadcast masks[2];
    ScoreBroadcast bias;

    // Without dropout its threshold is zero. It is keyed by the global indices of samples and heads.
    PhiloxState dropout_rng;
    DropoutRate dropout;
    i64 first_global_sample;
    i64 first_global_head;
    i64 global_heads;

    Fault fault;

    // The remaining fields are absent in the forward pass.
    Heads grad_output;
    // One float for each query and head, in the order of `softmax_stats`: FlashAttention's D, the dot product of O and
    // dO.
    Array delta;
    // [tokens, heads] floats. Their sum over the queries is the sinks' gradient.
    Array grad_sinks_per_query;
    Heads grad_query;
    Heads grad_key;
    Heads grad_value;
    // One float for each score.
    ScoreBroadcast grad_bias;

    // For the portable forward kernel: whether it rounds the probabilities to E4M3.
    i64 has_fp8_probabilities;

    // Query i of a sample's chunk has key i + diagonal on its diagonal.
    DEVICE int diagonal(i64 sample) const {
        const int shift = is_bottom_right ? kv_layout.whole_length(sample) - query_layout.whole_length(sample) : 0;
        return shift + query_layout.first_position(sample) - kv_layout.first_position(sample);
    }

    // The index in `softmax_stats` and `delta` of a sample's first query. Its other queries follow, in every layout, so
    // that a tile of queries reads whole sectors.
    DEVICE i64 first_statistic(const Sequence& queries, i64 sample, i64 head) const {
        return head * query_tokens + (query_layout.cu_seqlens ? queries.first_token : sample * query_layout.length);
    }

    // Stores a query's D, and what follows from it for the sink's gradient.
    DEVICE void store_delta(i64 stats_index, i64 token, i64 head, float dot) const {
        delta.as<float>()[stats_index] = dot;
        if (!sinks) return;
        // A sink's value is zero and so is its dP, which leaves dS = -P * D.
        const auto [max_score, inverse_sum] = softmax_stats.as<float2>()[stats_index];
        grad_sinks_per_query.as<float>()[token * query_layout.heads + head] =
            -expf(sinks.get(head) - max_score) * inverse_sum * dot;
    }

    DEVICE bool is_masked(i64 sample, i64 head, int q, int k) const {
        bool is_set = false;
        UNROLLED_FOR(i, 2) is_set |= masks[i].values && masks[i].values.as<u8>()[masks[i].index(sample, head, q, k)];
        return is_set;
    }

    // Where the forward pass starts, if its queries see at most the keys from `begin` up to `end`.
    //
    // Tiles are counted from the first key that is not padding. So a query meets the same tiles whichever queries share
    // its block, and however its sequence is padded. Dropout needs tiles that start at multiples of eight instead.
    DEVICE int first_key_tile(i64 sample, i64 head, int begin, int end, int tile_rows) const {
        const ScoreBroadcast& mask = masks[0];
        int padding = 0;
        if (mask.values && mask.strides[2] == 0 && !dropout.threshold) {
            const u8* flag = mask.values.as<u8>() + mask.index(sample, head, 0, 0);
            ROLLED for (; padding < end && *flag; flag += mask.strides[3])
                ++padding;
        }
        return padding + max(0, begin - padding) / tile_rows * tile_rows;
    }

    // One value of the random counter decides for eight consecutive keys.
    DEVICE bool is_dropped(i64 sample, i64 head, int q, int k) const {
        const i64 stream = (first_global_sample + sample) * global_heads + first_global_head + head;
        const u32 query = query_layout.first_position(sample) + q;
        const u32 key = kv_layout.first_position(sample) + k;
        return dropout_rng.decision(query, key / 8, stream, dropout_rng.read_step(), key % 8) < dropout.threshold;
    }
};
