// Attention of one new token per sequence. Each sequence's length is read on the GPU, so a graph can replay it.
//
// A block takes one head and one share of the tokens. Its warps take those in turns, each with a softmax of its own.
#include "fp8.cuh"
#include "reductions.cuh"

constexpr int MOST_SEQUENCES = 128, WARPS = 8, QUADS = 2, TOGETHER = 4;

struct KvCache {
    char* keys;
    char* values;
};

struct Decode {
    // The new tokens' rows. Each one's position is the number of tokens before it.
    Array query, key, value, positions, output;
    // With several shares: for each its sums, and then its largest score and its total weight.
    Array partial;
    i64 first_row, heads, groups, channels, value_channels, behind, shares;
    Real scale;
    KvCache caches[MOST_SEQUENCES];
};

KERNEL(32 * WARPS, attend, Decode) {
    const u32 head = blockIdx.x % u32(a.heads), lane = threadIdx.x % 32, per_group = u32(a.heads) / u32(a.groups);
    const auto& cache = a.caches[blockIdx.x / u32(a.heads)];
    const i64 row = a.first_row + blockIdx.x / u32(a.heads), group = head / per_group, line = row * a.heads + head;
    const Array keys{cache.keys, a.output.type}, values{cache.values, a.output.type};
    const int newest = a.positions.as<int>()[row], oldest = max(0, newest - int(a.behind));
    const int share = (newest - oldest) / int(a.shares) + 1, begin = oldest + blockIdx.y * share,
              end = min(begin + share, newest + 1);
    auto count = [&](i64 channels, int quad) { return clamped(channels - 128 * quad - 4 * lane, 4); };
    auto load = [&](Array from, i64 line, i64 channels, int quad) {
        return from.load(line * channels + 128 * quad + 4 * lane, count(channels, quad));
    };
    // No block reads the new token from the cache, so one can write it there meanwhile.
    if (head % per_group == 0 && blockIdx.y == 0 && threadIdx.x < 32 * 2 * QUADS) {
        const int quad = threadIdx.x / 64, is_key = threadIdx.x / 32 % 2;
        const i64 channels = is_key ? a.channels : a.value_channels;
        Array{is_key ? keys.data : values.data, keys.type}.store(
            (newest * a.groups + group) * channels + 128 * quad + 4 * lane, count(channels, quad),
            load(is_key ? a.key : a.value, row * a.groups + group, channels, quad));
    }
    Quad query[QUADS], sums[QUADS]{};
    EACH(q, QUADS) query[q] = load(a.query, line, a.channels, q);
    float largest = -LARGEST_F32, total = 0;
    // Several tokens' loads are under way together.
    ROLLED for (int first = begin + threadIdx.x / 32 * TOGETHER; first < end; first += WARPS * TOGETHER) {
        Quad key[TOGETHER][QUADS]{}, value[TOGETHER][QUADS]{};
        EACH(t, TOGETHER) {
            const bool is_new = first + t == newest;
            const i64 at = (is_new ? row : first + t) * a.groups + group;
            EACH(q, QUADS)
                if (first + t < end && 128 * q < max(a.channels, a.value_channels)) {
                    key[t][q] = load({is_new ? a.key.data : keys.data, keys.type}, at, a.channels, q);
                    value[t][q] = load({is_new ? a.value.data : values.data, keys.type}, at, a.value_channels, q);
                }
        }
        EACH(t, TOGETHER) {
            float score = 0, before = largest;
            EACH(q, QUADS)
                EACH(i, 4) score = fmaf(query[q].at[i], key[t][q].at[i], score);
            score = lanes_sum(score) * a.scale;
            if (first + t >= end) break;
            largest = fmaxf(largest, score);
            float decay = expf(before - largest), weight = expf(score - largest);
            total = total * decay + weight;
            EACH(q, QUADS)
                EACH(i, 4) sums[q].at[i] = fmaf(weight, value[t][q].at[i], sums[q].at[i] * decay);
        }
    }
    const float of_block = across_warps(largest, Max{}), decay = expf(largest - of_block);
    total = across_warps(total * decay, Add{});
    const i64 first = a.partial ? (line * a.shares + blockIdx.y) * (a.value_channels + 2) : line * a.value_channels;
    EACH(q, QUADS) {
        if (128 * q >= a.value_channels) break;
        EACH(i, 4) sums[q].at[i] = across_warps(sums[q].at[i] * (a.partial ? decay : decay / total), Add{});
        if (threadIdx.x < 32)
            (a.partial ? a.partial : a.output).store(first + 128 * q + 4 * lane, count(a.value_channels, q), sums[q]);
    }
    if (a.partial && threadIdx.x < 2)
        a.partial.set(first + a.value_channels + threadIdx.x, threadIdx.x ? total : of_block);
}

// A block takes one head, and a thread one channel.
KERNEL(128 * QUADS, join_shares, Decode) {
    if (threadIdx.x >= a.value_channels) return;
    const i64 line = a.first_row * a.heads + blockIdx.x, stride = a.value_channels + 2;
    const float* shares = a.partial.as<float>() + line * a.shares * stride;
    float largest = -LARGEST_F32, total = 0, sum = 0;
    for (int share = 0; share < a.shares; ++share) largest = fmaxf(largest, shares[share * stride + stride - 2]);
    for (int share = 0; share < a.shares; ++share, shares += stride) {
        const float decay = expf(shares[stride - 2] - largest);
        total = fmaf(shares[stride - 1], decay, total), sum = fmaf(shares[threadIdx.x], decay, sum);
    }
    a.output.set(line * a.value_channels + threadIdx.x, sum / total);
}
