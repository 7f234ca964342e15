// The paged KV cache: appending tokens, gathering them, and attention of one new token per sequence. Each sequence's
// length and pages are read on the GPU, so a graph can replay a step.
//
// A long cache is cut into splits, as in Flash-Decoding. A block takes one head and one split. Its warps take turns
// at the split's tokens, each with an online softmax of its own.
#include "fp8.cuh"
#include "reductions.cuh"
#include "tile.cuh"

constexpr int PAGE_TOKENS = 16;
constexpr int WARPS = 8;
// A lane holds this many quads of a head, so a head has at most 256 channels.
constexpr int QUADS = 2;
// A warp starts the loads of this many tokens before it uses the first. They lie in one page.
constexpr int TOKENS_IN_FLIGHT = 4;
static_assert(PAGE_TOKENS % TOKENS_IN_FLIGHT == 0);

// The first channel of one of this lane's quads, and how many of its four a head has.
DEVICE int first_channel(int quad) { return 128 * quad + 4 * (threadIdx.x % 32); }
DEVICE int channel_count(i64 channels, int quad) { return count_within(channels - first_channel(quad), 4); }

DEVICE Quad load_quad(Array from, i64 row, i64 channels, int quad) {
    return from.load(row * channels + first_channel(quad), channel_count(channels, quad));
}

// Where a page holds one layer's keys, or its values, as [kv_heads, PAGE_TOKENS, channels]. Rows of E4M3 are followed
// by an E8M0 scale for each.
struct PageRegion {
    // In bytes.
    i64 offset;
    i64 dtype;
    i64 kv_heads;
    i64 channels;

    DEVICE Array rows(char* page) const { return {page + offset, dtype}; }
    DEVICE u8& scale(char* page, int row) const { return rows(page).as<u8>()[kv_heads * PAGE_TOKENS * channels + row]; }

    DEVICE Quad load(char* page, int row, int quad) const {
        if (dtype != E4M3) return load_quad(rows(page), row, channels, quad);
        const int count = channel_count(channels, quad);
        const u32 codes = rows(page).load_bytes(row * channels + first_channel(quad), count);
        const float factor = from_e8m0(scale(page, row));
        Quad values;
        UNROLLED_FOR(i, 4) values.at[i] = Codec(E4M3).decode(codes >> 8 * i) * factor;
        return values;
    }

    // A whole warp stores one row. For FP8 it casts the row as MXFP8 casts a block.
    DEVICE void store(char* page, int row, const Quad (&values)[QUADS]) const {
        if (dtype != E4M3) {
            UNROLLED_FOR(q, QUADS)
                rows(page).store(row * channels + first_channel(q), channel_count(channels, q), values[q]);
            return;
        }
        float amax = 0;
        UNROLLED_FOR(q, QUADS)
            UNROLLED_FOR(i, 4) amax = fmaxf(amax, finite_magnitude(values[q].at[i], infinity()));
        const BlockScale block_scale(Matrix{{nullptr, E4M3}, {nullptr, E8M0}}, lanes_max(amax));
        const float factor = block_scale.factor;
        UNROLLED_FOR(q, QUADS)
            rows(page).store_bytes(row * channels + first_channel(q), channel_count(channels, q),
                                   Codec(E4M3).encode(values[q], {{factor, factor, factor, factor}}));
        if (threadIdx.x % 32 == 0) scale(page, row) = block_scale.stored_bits;
    }
};

// The row of a page's region that holds one head of the token at `position`.
DEVICE int row_in_page(u32 kv_head, u32 position) { return kv_head * PAGE_TOKENS + position % PAGE_TOKENS; }

// One layer's view of the sequences of a pass.
struct KvPages {
    // The page tables of all sequences, end to end.
    Array addresses;
    // For each new token: where its sequence's page table starts, and its position in that sequence.
    Array first_pages;
    Array positions;
    PageRegion keys;
    PageRegion values;

    DEVICE char* const* table(i64 token) const { return addresses.as<char*>() + first_pages.as<int>()[token]; }
};

// In the two kernels below, a warp takes one head of one token. The second row of blocks takes the values.
DEVICE i64 head_of_warp() { return thread_in_grid() / 32; }

struct AppendToPages {
    KvPages pages;
    // The new tokens, as [tokens, kv_heads, channels].
    Array key;
    Array value;
    i64 tokens;
};

KERNEL(32 * WARPS, append_to_pages, AppendToPages) {
    const PageRegion region = blockIdx.y ? params.pages.values : params.pages.keys;
    const i64 token = head_of_warp() / region.kv_heads;
    if (token >= params.tokens) return;
    const u32 position = params.pages.positions.as<int>()[token];
    Quad row[QUADS];
    UNROLLED_FOR(q, QUADS)
        row[q] = load_quad(blockIdx.y ? params.value : params.key, head_of_warp(), region.channels, q);
    region.store(params.pages.table(token)[position / PAGE_TOKENS],
                 row_in_page(head_of_warp() - token * region.kv_heads, position), row);
}

struct GatherFromPages {
    KvPages pages;
    // The outputs, as [tokens, kv_heads, channels].
    Array key;
    Array value;
    i64 tokens;
    // One of the sequence's new tokens, which leads to its page table.
    i64 sequence_row;
    i64 first_position;
};

KERNEL(32 * WARPS, gather_from_pages, GatherFromPages) {
    const PageRegion region = blockIdx.y ? params.pages.values : params.pages.keys;
    const Array output = blockIdx.y ? params.value : params.key;
    const i64 token = head_of_warp() / region.kv_heads;
    if (token >= params.tokens) return;
    const u32 position = params.first_position + token;
    char* page = params.pages.table(params.sequence_row)[position / PAGE_TOKENS];
    const int row = row_in_page(head_of_warp() - token * region.kv_heads, position);
    UNROLLED_FOR(q, QUADS)
        output.store(head_of_warp() * region.channels + first_channel(q), channel_count(region.channels, q),
                     region.load(page, row, q));
}

struct DecodeAttention {
    KvPages pages;
    // Which of the new tokens attend here. They are in their pages already.
    Array decoding_rows;
    // [new tokens, heads, channels]
    Array query;
    // Each has one value per head, or is absent.
    Array alibi_slopes;
    Array sinks;
    Array output;
    // Present with several splits. Each has its weighted sum of values, its largest score and its total weight.
    Array split_results;
    i64 heads;
    // How many earlier tokens the new one sees.
    i64 window;
    i64 splits;
    float scale;
    // Zero for none.
    float soft_cap;
};

KERNEL(32 * WARPS, attend, DecodeAttention) {
    const PageRegion& keys = params.pages.keys;
    const PageRegion& values = params.pages.values;
    const u32 head = blockIdx.x % u32(params.heads);
    const u32 kv_head = head / (u32(params.heads) / u32(keys.kv_heads));
    const i64 token = params.decoding_rows.as<int>()[blockIdx.x / u32(params.heads)];
    const i64 query_row = token * params.heads + head;
    char* const* table = params.pages.table(token);
    const float slope = params.alibi_slopes ? params.alibi_slopes.get(head) : 0;

    const int newest = params.pages.positions.as<int>()[token];
    const int oldest = max(0, newest - int(params.window));
    const int split_length = (newest - oldest) / int(params.splits) + 1;
    const int begin = oldest + blockIdx.y * split_length;
    const int end = min(begin + split_length, newest + 1);

    Quad query[QUADS];
    Quad sums[QUADS]{};
    UNROLLED_FOR(q, QUADS) query[q] = load_quad(params.query, query_row, keys.channels, q);
    // A sink is a key whose value is zero. One warp of one split starts with it.
    const bool has_sink = params.sinks && blockIdx.y == 0 && threadIdx.x < 32;
    float max_score = has_sink ? fmaxf(params.sinks.get(head), -LARGEST_F32) : -LARGEST_F32;
    float total_weight = has_sink ? 1 : 0;
    ROLLED for (int first = (begin / TOKENS_IN_FLIGHT + threadIdx.x / 32) * TOKENS_IN_FLIGHT; first < end;
                first += WARPS * TOKENS_IN_FLIGHT) {
        char* page = table[first / PAGE_TOKENS];
        auto is_in_split = [&](int t) { return first + t >= begin && first + t < end; };
        Quad key[TOKENS_IN_FLIGHT][QUADS]{};
        Quad value[TOKENS_IN_FLIGHT][QUADS]{};
        UNROLLED_FOR(t, TOKENS_IN_FLIGHT)
            UNROLLED_FOR(q, QUADS)
                if (is_in_split(t) && 128 * q < max(keys.channels, values.channels)) {
                    key[t][q] = keys.load(page, row_in_page(kv_head, first + t), q);
                    value[t][q] = values.load(page, row_in_page(kv_head, first + t), q);
                }
        UNROLLED_FOR(t, TOKENS_IN_FLIGHT) {
            if (!is_in_split(t)) continue;
            float score = 0;
            UNROLLED_FOR(q, QUADS)
                UNROLLED_FOR(i, 4) score = fmaf(query[q].at[i], key[t][q].at[i], score);
            score = lanes_sum(score) * params.scale;
            if (params.soft_cap != 0) score = params.soft_cap * tanhf(score / params.soft_cap);
            score = fmaf(-slope, float(newest - first - t), score);

            const float previous_max = max_score;
            max_score = fmaxf(max_score, score);
            const float rescale = expf(previous_max - max_score);
            const float weight = expf(score - max_score);
            total_weight = total_weight * rescale + weight;
            UNROLLED_FOR(q, QUADS)
                UNROLLED_FOR(i, 4) sums[q].at[i] = fmaf(weight, value[t][q].at[i], sums[q].at[i] * rescale);
        }
    }

    // The warps' softmaxes are merged. With several splits, `join_shares` does the final division.
    const float block_max_score = reduce_across_warps(max_score, Max{});
    const float rescale = expf(max_score - block_max_score);
    total_weight = reduce_across_warps(total_weight * rescale, Add{});
    const i64 first = params.split_results ? (blockIdx.x * params.splits + blockIdx.y) * (values.channels + 2)
                                           : query_row * values.channels;
    UNROLLED_FOR(q, QUADS) {
        if (128 * q >= values.channels) break;
        UNROLLED_FOR(i, 4)
            sums[q].at[i] =
                reduce_across_warps(sums[q].at[i] * (params.split_results ? rescale : rescale / total_weight), Add{});
        if (threadIdx.x < 32)
            (params.split_results ? params.split_results : params.output)
                .store(first + first_channel(q), channel_count(values.channels, q), sums[q]);
    }
    if (params.split_results && threadIdx.x < 2)
        params.split_results.set(first + values.channels + threadIdx.x, threadIdx.x ? total_weight : block_max_score);
}

struct MergeSplits {
    // [decoding rows * heads, splits, value_channels + 2], as `attend` wrote it.
    Array split_results;
    Array decoding_rows;
    Array output;
    i64 heads;
    i64 value_channels;
    i64 splits;
};

// A block takes one head, and a thread one channel.
KERNEL(128 * QUADS, join_shares, MergeSplits) {
    if (threadIdx.x >= params.value_channels) return;
    const i64 token = params.decoding_rows.as<int>()[blockIdx.x / u32(params.heads)];
    const i64 query_row = token * params.heads + blockIdx.x % u32(params.heads);
    const i64 stride = params.value_channels + 2;
    const float* results = params.split_results.as<float>() + blockIdx.x * params.splits * stride;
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
