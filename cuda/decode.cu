// A block takes one head of one new token. Its warps take the cached tokens in turns, each with a softmax of its own.
#include "fp8.cuh"
#include "reductions.cuh"

constexpr int MOST_LOOKUPS = 96, WARPS = 8, QUADS = 2;

struct Decode {
    Array output;
    i64 first_row, heads, groups, channels, value_channels;
    Real scale;
    struct {
        char *query, *keys, *values;
        i64 tokens;
    } lookups[MOST_LOOKUPS];
};

KERNEL(32 * WARPS, attend, Decode) {
    const u32 row = blockIdx.x / u32(a.heads), head = blockIdx.x % u32(a.heads), lane = threadIdx.x % 32;
    const u32 group = head / (u32(a.heads) / u32(a.groups));
    const auto& lookup = a.lookups[row];
    auto load = [&](char* data, i64 line, i64 channels, int quad) {
        int column = 128 * quad + 4 * lane;
        return Array{data, a.output.type}.load(line * channels + column, clamped(channels - column, 4));
    };
    Quad query[QUADS], sums[QUADS]{};
    EACH(q, QUADS) query[q] = load(lookup.query, head, a.channels, q);
    float largest = -LARGEST_F32, total = 0;
    ROLLED for (i64 token = threadIdx.x / 32; token < lookup.tokens; token += WARPS) {
        float score = 0;
        Quad values[QUADS];
        EACH(q, QUADS) {
            Quad key = load(lookup.keys, token * a.groups + group, a.channels, q);
            values[q] = load(lookup.values, token * a.groups + group, a.value_channels, q);
            EACH(i, 4) score = fmaf(query[q].at[i], key.at[i], score);
        }
        score = lanes_sum(score) * a.scale;
        float before = largest;
        largest = fmaxf(largest, score);
        float decay = expf(before - largest), weight = expf(score - largest);
        total = total * decay + weight;
        EACH(q, QUADS)
            EACH(i, 4) sums[q].at[i] = fmaf(weight, values[q].at[i], sums[q].at[i] * decay);
    }
    float decay = expf(largest - across_warps(largest, Max{})), share = decay / across_warps(total * decay, Add{});
    EACH(q, QUADS) {
        int column = 128 * q + 4 * lane;
        if (128 * q >= a.value_channels) break;
        EACH(i, 4) sums[q].at[i] = across_warps(sums[q].at[i] * share, Add{});
        if (threadIdx.x < 32)
            a.output.store(((a.first_row + row) * a.heads + head) * a.value_channels + column,
                           clamped(a.value_channels - column, 4), sums[q]);
    }
}
