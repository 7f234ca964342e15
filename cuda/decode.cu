// Attention of one new token per sequence. Each sequence's length is read on the GPU, so a graph can replay it.
//
// A long cache is cut into splits, as in Flash-Decoding. A block takes one head and one split. Its warps take turns
// at the split's tokens, each with an online softmax of its own.
#include "fp8.cuh"
#include "reductions.cuh"

constexpr int MAX_SEQUENCES = 128;
constexpr int WARPS = 8;
// A lane holds this many quads of a head, so a head has at most 256 channels.
constexpr int QUADS = 2;
// A warp starts the loads of this many tokens before it uses the first.
constexpr int TOKENS_IN_FLIGHT = 4;

// One sequence's [capacity, kv_heads, channels], in the output's type.
struct KvCache {
    char* keys;
    char* values;
};

struct DecodeAttention {
    // The new tokens, as [sequences, heads or kv_heads, channels].
    Array query;
    Array key;
    Array value;
    // For each sequence, the number of tokens before the new one.
    Array positions;
    Array output;
    // Present with several splits. Each has its weighted sum of values, its largest score and its total weight.
    Array split_results;
    // The sequence that `caches[0]` belongs to.
    i64 first_sequence;
    i64 heads;
    i64 kv_heads;
    i64 channels;
    i64 value_channels;
    // How many earlier tokens the new one sees.
    i64 window;
    i64 splits;
    float scale;
    KvCache caches[MAX_SEQUENCES];
};

KERNEL(32 * WARPS, attend, DecodeAttention) {
    const u32 head = blockIdx.x % u32(params.heads);
    const u32 lane = threadIdx.x % 32;
    const u32 heads_per_kv_head = u32(params.heads) / u32(params.kv_heads);
    const KvCache& cache = params.caches[blockIdx.x / u32(params.heads)];
    const i64 sequence = params.first_sequence + blockIdx.x / u32(params.heads);
    const i64 kv_head = head / heads_per_kv_head;
    const i64 query_row = sequence * params.heads + head;
    const Array keys{cache.keys, params.output.dtype};
    const Array values{cache.values, params.output.dtype};

    const int newest = params.positions.as<int>()[sequence];
    const int oldest = max(0, newest - int(params.window));
    const int split_length = (newest - oldest) / int(params.splits) + 1;
    const int begin = oldest + blockIdx.y * split_length;
    const int end = min(begin + split_length, newest + 1);
    auto count = [&](i64 channels, int quad) { return count_within(channels - 128 * quad - 4 * lane, 4); };
    auto load = [&](Array from, i64 row, i64 channels, int quad) {
        return from.load(row * channels + 128 * quad + 4 * lane, count(channels, quad));
    };

    // No block reads the new token from the cache, so one can write it there meanwhile.
    if (head % heads_per_kv_head == 0 && blockIdx.y == 0 && threadIdx.x < 32 * 2 * QUADS) {
        const int quad = threadIdx.x / 64;
        const int is_key = threadIdx.x / 32 % 2;
        const i64 channels = is_key ? params.channels : params.value_channels;
        Array{is_key ? keys.data : values.data, keys.dtype}.store(
            (newest * params.kv_heads + kv_head) * channels + 128 * quad + 4 * lane, count(channels, quad),
            load(is_key ? params.key : params.value, sequence * params.kv_heads + kv_head, channels, quad));
    }

    Quad query[QUADS];
    Quad sums[QUADS]{};
    UNROLLED_FOR(q, QUADS) query[q] = load(params.query, query_row, params.channels, q);
    float max_score = -LARGEST_F32;
    float total_weight = 0;
    ROLLED for (int first = begin + threadIdx.x / 32 * TOKENS_IN_FLIGHT; first < end;
                first += WARPS * TOKENS_IN_FLIGHT) {
        Quad key[TOKENS_IN_FLIGHT][QUADS]{};
        Quad value[TOKENS_IN_FLIGHT][QUADS]{};
        UNROLLED_FOR(t, TOKENS_IN_FLIGHT) {
            const bool is_new = first + t == newest;
            const i64 row = (is_new ? sequence : first + t) * params.kv_heads + kv_head;
            UNROLLED_FOR(q, QUADS)
                if (first + t < end && 128 * q < max(params.channels, params.value_channels)) {
                    key[t][q] = load({is_new ? params.key.data : keys.data, keys.dtype}, row, params.channels, q);
                    value[t][q] =
                        load({is_new ? params.value.data : values.data, keys.dtype}, row, params.value_channels, q);
                }
        }
        UNROLLED_FOR(t, TOKENS_IN_FLIGHT) {
            float score = 0;
            float previous_max = max_score;
            UNROLLED_FOR(q, QUADS)
                UNROLLED_FOR(i, 4) score = fmaf(query[q].at[i], key[t][q].at[i], score);
            score = lanes_sum(score) * params.scale;
            if (first + t >= end) break;
            max_score = fmaxf(max_score, score);
            float rescale = expf(previous_max - max_score);
            float weight = expf(score - max_score);
            total_weight = total_weight * rescale + weight;
            UNROLLED_FOR(q, QUADS)
                UNROLLED_FOR(i, 4) sums[q].at[i] = fmaf(weight, value[t][q].at[i], sums[q].at[i] * rescale);
        }
    }

    // The warps' softmaxes are merged. With several splits, `join_shares` does the final division.
    const float block_max_score = reduce_across_warps(max_score, Max{});
    const float rescale = expf(max_score - block_max_score);
    total_weight = reduce_across_warps(total_weight * rescale, Add{});
    const i64 first = params.split_results ? (query_row * params.splits + blockIdx.y) * (params.value_channels + 2)
                                           : query_row * params.value_channels;
    UNROLLED_FOR(q, QUADS) {
        if (128 * q >= params.value_channels) break;
        UNROLLED_FOR(i, 4)
            sums[q].at[i] =
                reduce_across_warps(sums[q].at[i] * (params.split_results ? rescale : rescale / total_weight), Add{});
        if (threadIdx.x < 32)
            (params.split_results ? params.split_results : params.output)
                .store(first + 128 * q + 4 * lane, count(params.value_channels, q), sums[q]);
    }
    if (params.split_results && threadIdx.x < 2)
        params.split_results.set(first + params.value_channels + threadIdx.x,
                                 threadIdx.x ? total_weight : block_max_score);
}

struct MergeSplits {
    // [sequences * heads, splits, value_channels + 2], as `attend` wrote it.
    Array split_results;
    Array output;
    i64 first_sequence;
    i64 heads;
    i64 value_channels;
    i64 splits;
};

// A block takes one head, and a thread one channel.
KERNEL(128 * QUADS, join_shares, MergeSplits) {
    if (threadIdx.x >= params.value_channels) return;
    const i64 query_row = params.first_sequence * params.heads + blockIdx.x;
    const i64 stride = params.value_channels + 2;
    const float* results = params.split_results.as<float>() + query_row * params.splits * stride;
    float max_score = -LARGEST_F32;
    float total_weight = 0;
    float sum = 0;
    for (int split = 0; split < params.splits; ++split)
        max_score = fmaxf(max_score, results[split * stride + stride - 2]);
    for (int split = 0; split < params.splits; ++split, results += stride) {
        const float rescale = expf(results[stride - 2] - max_score);
        total_weight = fmaf(results[stride - 1], rescale, total_weight);
        sum = fmaf(results[threadIdx.x], rescale, sum);
    }
    params.output.set(query_row * params.value_channels + threadIdx.x, sum / total_weight);
}
