// Flash attention. A warp owns 16 rows of one result, and the other side's tokens stream past them in shared memory.
//
// The backward pass computes each of the three gradients in blocks of its own, so no sum depends on their order.
// Float32 takes the same route with plain multiply-adds in place of the tensor cores.
#include "attention.cuh"
#include "fp8.cuh"
#include "reductions.cuh"
#include "tensor_core.cuh"

enum Role { QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT, OUTPUT };

// Rows in shared memory. One more chunk than they need spreads them over the banks.
template <Type TYPE, int WIDTH>
struct Rows {
    static constexpr int BYTES = TYPE == F32 ? 4 : 2, STRIDE = WIDTH * BYTES + 16;
    u8* start;

    DEVICE Rows from(int row) const { return {start + row * STRIDE}; }
    DEVICE u8* at(int row, int column) const {
        // The f32 weights are written four rows at a time, which need every other row to get banks of their own.
        if (TYPE == F32 && WIDTH == 16) row = (row & ~7) | (row & 3) * 2 | (row >> 2 & 1);
        return start + row * STRIDE + column * BYTES;
    }
    DEVICE float value(int row, int column) const { return *reinterpret_cast<float*>(at(row, column)); }

    // Zeros follow the sequence, and the channels up to a multiple of 16.
    DEVICE void copy(int count, Array array, const Run& run, int position, i64 heads, i64 head, int channels) const {
        int chunks = (channels + 15) / 16 * BYTES;
        ROLLED for (int index = threadIdx.x; index < count * chunks; index += blockDim.x) {
            int row = index / chunks, byte = index % chunks * 16,
                valid = position + row < run.length ? clamped(channels * BYTES - byte, 16) : 0;
            copy_chunk(
                at(row, 0) + byte,
                array.as<u8>() + (valid ? (run.token(position + row) * heads + head) * channels * BYTES + byte : 0),
                valid);
        }
    }
};

// sums += 16 rows of `left` times `right`, whose rows are the result's columns unless it is `BY_DEPTH`.
template <bool BY_DEPTH, Type TYPE, int LEFT, int RIGHT, int TILES>
DEVICE void product(float (&sums)[TILES][4], Rows<TYPE, LEFT> left, Rows<TYPE, RIGHT> right, int columns, int depth) {
    int lane = threadIdx.x % 32;
    ROLLED for (int step = 0; step < depth; step += TYPE == F32 ? 1 : 16) {
        if constexpr (TYPE == F32) {
            float x[2] = {left.value(lane / 4, step), left.value(lane / 4 + 8, step)};
            EACH(j, TILES)
                if (j / 2 * 16 < columns)
                    EACH(e, 4) {
                        int column = 8 * j + lane % 4 * 2 + e % 2;
                        sums[j][e] = fmaf(x[e / 2], BY_DEPTH ? right.value(step, column) : right.value(column, step),
                                          sums[j][e]);
                    }
        } else {
            Fragment a = load_fragment<false>(left.at(lane % 16, step + lane / 16 * 8));
            EACH(j, TILES / 2)
                if (16 * j < columns) {
                    Fragment b =
                        BY_DEPTH
                            ? load_fragment<true>(right.at(step + lane / 16 * 8 + lane % 8, 16 * j + lane / 8 % 2 * 8))
                            : load_fragment<false>(right.at(16 * j + lane % 16, step + lane / 16 * 8));
                    EACH(half, 2) multiply<TYPE>(sums[2 * j + half], a, b, half);
                }
        }
    }
}

template <Type TYPE, int WIDTH, bool FORWARD>
DEVICE void attend(const Attention& a) {
    constexpr int STREAMED = TYPE == F32 ? 16 : 32, TILES = STREAMED / 8;
    extern __shared__ uint4 memory[];
    const Role role = FORWARD ? OUTPUT : Role(blockIdx.y);
    const bool owns_keys = role == KEY_GRADIENT || role == VALUE_GRADIENT, needs_slopes = role <= KEY_GRADIENT;
    const Side& side = owns_keys ? a.keys : a.queries;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, owned = blockDim.x / 2;
    const u32 blocks = (side.length + owned - 1) / owned, per_group = u32(a.queries.heads) / u32(a.keys.heads);
    if (blockIdx.x >= blocks * side.heads * a.samples) return;
    const i64 own_head = blockIdx.x / blocks % u32(side.heads), sample = blockIdx.x / blocks / u32(side.heads);
    const Run queries(a.queries, sample, a.samples, a.fault), keys(a.keys, sample, a.samples, a.fault);
    const Run own = owns_keys ? keys : queries, other = owns_keys ? queries : keys;
    const int first = blockIdx.x % blocks * owned, diagonal = a.bottom_right ? keys.length - queries.length : 0;
    if (first >= own.length) return;

    // The scores come from `left` and `right`, and the weights' slopes from `second_left` and `second_right`.
    const Rows<TYPE, WIDTH> left{reinterpret_cast<u8*>(memory)}, right = left.from(owned),
                                                                 second_right = right.from(STREAMED);
    const Rows<TYPE, WIDTH> second_left = second_right.from(STREAMED);
    const Rows<TYPE, STREAMED> weights =
        Rows<TYPE, STREAMED>{second_left.from(FORWARD ? 0 : owned).start}.from(16 * warp);
    left.copy(owned, owns_keys ? a.key : a.query, own, first, side.heads, own_head, a.channels);
    if (needs_slopes)
        second_left.copy(owned, owns_keys ? a.value : a.gradient, own, first, side.heads, own_head, a.value_channels);

    const int channels = needs_slopes ? a.channels : a.value_channels, row = first + 16 * warp + lane / 4;
    const int begin = max(0, owns_keys ? first - diagonal - int(a.ahead) : first + diagonal - int(a.behind));
    const int end =
        min(other.length, owned + (owns_keys ? first - diagonal + int(a.behind) : first + diagonal + int(a.ahead)));
    const float sink = FORWARD && a.sinks ? a.sinks.get(own_head) : -infinity();
    // Finite before any key is seen, so that a hidden score less this is minus infinity and not NaN.
    float result[WIDTH / 8][4]{}, largest[2], total[2];
    EACH(h, 2) largest[h] = sink == -infinity() ? -LARGEST_F32 : sink, total[h] = sink != -infinity();

    ROLLED for (u32 member = 0; member < (owns_keys ? per_group : 1); ++member) {
        const i64 head = owns_keys ? own_head * per_group + member : own_head,
                  other_head = owns_keys ? head : u32(head) / per_group;
        const i64 other_heads = owns_keys ? a.queries.heads : a.keys.heads;
        const float slope = a.slopes ? a.slopes.as<float>()[head] : 0;
        ROLLED for (int start = begin; start < end; start += STREAMED) {
            __syncthreads();
            right.copy(STREAMED, owns_keys ? a.query : a.key, other, start, other_heads, other_head, a.channels);
            second_right.copy(STREAMED, owns_keys ? a.gradient : a.value, other, start, other_heads, other_head,
                              a.value_channels);
            commit_copies();
            wait_for_copies<0>();
            __syncthreads();
            if (first + 16 * warp >= own.length) continue;

            // A thread's scores are numbered 4 * tile + element.
            auto place = [&](int number) {
                int mine = row + number / 2 % 2 * 8, theirs = start + number / 4 * 8 + lane % 4 * 2 + number % 2;
                return owns_keys ? int2{theirs, mine} : int2{mine, theirs};
            };
            auto is_outside = [&](int2 at) {
                int ahead = at.y - at.x - diagonal;
                return at.x >= queries.length || at.y >= keys.length || ahead > int(a.ahead) || -ahead > int(a.behind);
            };
            u32 masked = 0, dropped = 0;
            if (a.masks[0].values || a.dropout.threshold) ROLLED
                for (int number = 0; number < 4 * TILES; ++number) {
                    int2 at = place(number);
                    if (is_outside(at)) continue;
                    masked |= a.is_masked(sample, head, at.x, at.y) << number;
                    dropped |= (a.dropout.threshold && a.is_dropped(sample, head, at.x, at.y)) << number;
                }
            auto kept = [&](int number) { return dropped >> number & 1 ? 0 : a.dropout.kept.value; };

            float scores[TILES][4]{}, slopes[TILES][4]{};
            product<false>(scores, left.from(16 * warp), right, STREAMED, a.channels);
            if (needs_slopes)
                product<false>(slopes, second_left.from(16 * warp), second_right, STREAMED, a.value_channels);
            EACH(j, TILES)
                EACH(e, 4) {
                    int2 at = place(4 * j + e);
                    bool hidden = is_outside(at) || masked >> (4 * j + e) & 1;
                    float score = __fmul_rn(scores[j][e], a.scale);
                    if (a.bias.values && !hidden)
                        score = fmaf(a.bias.values.get(a.bias.index(sample, head, at.x, at.y)), a.bias_factor, score);
                    scores[j][e] = hidden ? -infinity() : fmaf(-slope, abs(at.y - at.x - diagonal), score);
                    if (FORWARD || hidden) {
                        if (!FORWARD) scores[j][e] = 0;
                        continue;
                    }
                    i64 query = queries.token(at.x) * a.queries.heads + head;
                    float2 statistics = a.statistics.as<float2>()[query];
                    float weight = expf(scores[j][e] - statistics.x) * statistics.y;
                    scores[j][e] = weight * (needs_slopes ? slopes[j][e] * kept(4 * j + e) - a.means.as<float>()[query]
                                                          : kept(4 * j + e));
                    if (a.bias_gradient.values && role == QUERY_GRADIENT) {
                        a.bias_gradient.values.as<float>()[a.bias_gradient.index(sample, head, at.x, at.y)] =
                            scores[j][e] * a.bias_factor;
                    }
                }
            if (FORWARD)
                EACH(h, 2) {
                    float before = largest[h], sum = 0;
                    EACH(j, TILES) largest[h] = fmaxf(largest[h], fmaxf(scores[j][2 * h], scores[j][2 * h + 1]));
                    largest[h] = lanes_max<4>(largest[h]);
                    EACH(j, TILES)
                        EACH(e, 2) {
                            float weight = expf(scores[j][2 * h + e] - largest[h]);
                            sum += weight, scores[j][2 * h + e] = weight * kept(4 * j + 2 * h + e);
                        }
                    float decay = expf(before - largest[h]);
                    total[h] = total[h] * decay + lanes_sum<4>(sum);
                    EACH(j, WIDTH / 8)
                        EACH(e, 2) result[j][2 * h + e] *= decay;
                }
            EACH(j, TILES)
                EACH(h, 2) {
                    u8* pair = weights.at(lane / 4 + 8 * h, 8 * j + lane % 4 * 2);
                    if (TYPE == F32) *reinterpret_cast<float2*>(pair) = {scores[j][2 * h], scores[j][2 * h + 1]};
                    else *reinterpret_cast<u32*>(pair) = narrow(scores[j][2 * h], scores[j][2 * h + 1], TYPE);
                }
            __syncwarp();
            product<true>(result, weights, needs_slopes ? right : second_right, channels, STREAMED);
        }
    }
    // Copies that no tile waited for must not outlive the block.
    commit_copies();
    wait_for_copies<0>();

    const Array to{(FORWARD                  ? a.output
                    : role == QUERY_GRADIENT ? a.query_gradient
                    : role == KEY_GRADIENT   ? a.key_gradient
                                             : a.value_gradient)
                       .data,
                   TYPE};
    EACH(h, 2)
        if (row + 8 * h < own.length) {
            i64 index = own.token(row + 8 * h) * side.heads + own_head;
            float factor = FORWARD ? (total[h] == 0 ? 0 : 1 / total[h]) : needs_slopes ? a.scale.value : 1;
            if (FORWARD && lane % 4 == 0) a.statistics.as<float2>()[index] = {largest[h], factor};
            EACH(j, WIDTH / 8)
                EACH(e, 2) {
                    if (int column = 8 * j + lane % 4 * 2 + e; column < channels)
                        to.set(index * channels + column, result[j][2 * h + e] * factor);
                }
        }
}

// A thread sums in the order of `product`, so that in f32 a key with all the weight cancels against its mean exactly.
KERNEL(256, means, Attention) {
    i64 index = thread_in_grid(), first = index * a.value_channels;
    if (index >= a.queries.length * (a.queries.offsets ? 1 : a.samples) * a.queries.heads) return;
    float mean = 0;
    ROLLED for (int column = 0; column < a.value_channels; column += 4) {
        int count = clamped(a.value_channels - column, 4);
        Quad output = a.output.load(first + column, count), gradient = a.gradient.load(first + column, count);
        EACH(i, 4) mean = fmaf(output.at[i], gradient.at[i], mean);
    }
    a.means.as<float>()[index] = mean;
    float2 statistics = a.statistics.as<float2>()[index];
    if (a.sinks)
        a.sink_terms.as<float>()[index] =
            -expf(a.sinks.get(index % a.queries.heads) - statistics.x) * statistics.y * mean;
}

#define PASSES(name, type, width)                                                           \
    WIDE_KERNEL(128, forward_##name##_##width, Attention) { attend<type, width, true>(a); } \
    WIDE_KERNEL(128, backward_##name##_##width, Attention) { attend<type, width, false>(a); }
#define WIDTHS(name, type) PASSES(name, type, 64) PASSES(name, type, 128) PASSES(name, type, 256)

WIDTHS(float32, F32)
WIDTHS(bfloat16, BF16)
WIDTHS(float16, F16)
