// Attention's backward pass on sm_90a. One kernel owns queries and another keys, so no sum depends on the blocks'
// order.
//
// The weights are computed while the products for their slopes run.
#include "attention_hopper.cuh"

constexpr int STREAMED = 64, STAGES = 4, STATISTICS_WARPS = 3;

// What a query brings from the forward pass. Its mean is its output times the output's gradient.
struct Statistics {
    float largest, inverse, mean;
};

template <Type TYPE, int WIDTH, bool OWNS_KEYS>
struct Backward {
    using Own = Tile<OWNED, WIDTH>;
    using Other = Tile<STREAMED, WIDTH>;
    static constexpr int STATISTICS_BYTES = 4 * STREAMED;

    const Block<OWNS_KEYS, STREAMED> block;
    const Attention& a = block.a;
    // The first of each side gives the scores, and the second their weights' slopes.
    const Own left{swizzle_aligned_memory()}, second_left{left.address + Own::BYTES};
    const Barrier has_own{statistics(STAGES)};
    Ring ring{has_own.address + 8, STAGES};

    DEVICE Other right(int which) const {
        return {left.address + 2 * Own::BYTES + (2 * ring.stage + which) * Other::BYTES};
    }
    DEVICE u32 statistics(u32 stage) const {
        return left.address + 2 * Own::BYTES + 2 * STAGES * Other::BYTES + 3 * stage * STATISTICS_BYTES;
    }

    // `work(head, start)` gets the queries' head.
    template <class Work>
    DEVICE void each_tile(Work work) {
        const int first = block.own_head * (OWNS_KEYS ? block.per_group : 1);
        ROLLED for (int head = first; head < first + (OWNS_KEYS ? block.per_group : 1); ++head) ROLLED
            for (int start = block.begin; start < block.end; start += STREAMED, ring.advance()) work(head, start);
    }

    DEVICE Statistics statistics_of(int head, int position) const {
        if (position >= block.queries.length) return {};
        const i64 index = block.queries.token(position) * a.queries.heads + head;
        const float2 both = a.statistics.as<float2>()[index];
        return {both.x, both.y, a.means.as<float>()[index]};
    }

    DEVICE void load_operands() {
        const HopperAttention& maps = block.all;
        if (threadIdx.x == 0) {
            has_own.arrive_expecting(2 * Own::BYTES);
            block.load(left, OWNS_KEYS ? maps.key : maps.query, OWNS_KEYS, block.own_head, block.first, has_own);
            block.load(second_left, OWNS_KEYS ? maps.value : maps.gradient, OWNS_KEYS, block.own_head, block.first,
                       has_own);
        }
        each_tile([&](int head, int start) {
            if (OWNS_KEYS)
                block.stream(ring, right(0), {Source{maps.query, a.query}, {maps.gradient, a.gradient}}, head, start);
            else
                block.stream(ring, right(0), {Source{maps.key, a.key}, {maps.value, a.value}}, head / block.per_group,
                             start);
        });
    }

    // Three warps take the tiles in turns, which hides the wait for memory.
    DEVICE void load_statistics(int turn) {
        const int lane = threadIdx.x % 32;
        each_tile([&](int head, int start) {
            if (turn = (turn + 1) % STATISTICS_WARPS; turn) return;
            const Statistics first = statistics_of(head, start + 2 * lane),
                             second = statistics_of(head, start + 2 * lane + 1);
            ring.wait_until_free();
            const u32 to = statistics(ring.stage) + 8 * lane;
            store_shared(to, first.largest, second.largest);
            store_shared(to + STATISTICS_BYTES, first.inverse, second.inverse);
            store_shared(to + 2 * STATISTICS_BYTES, first.mean, second.mean);
            ring.full().arrive_for_warp();
        });
    }

    DEVICE void consume(int warp) {
        const int lane = threadIdx.x % 32;
        Statistics own[2]{};
        if (!OWNS_KEYS)
            EACH(h, 2) own[h] = statistics_of(block.own_head, block.first + 16 * warp + lane / 4 + 8 * h);
        // Of the queries of the `pair`th two scores.
        auto statistic = [&](int which, int pair) {
            if (OWNS_KEYS)
                return load_shared_pair(statistics(ring.stage) + which * STATISTICS_BYTES + pair / 2 * 32 +
                                        lane % 4 * 8);
            const float value = which == 0   ? own[pair % 2].largest
                                : which == 1 ? own[pair % 2].inverse
                                             : own[pair % 2].mean;
            return float2{value, value};
        };
        float gradient[WIDTH / 2]{}, of_values[OWNS_KEYS ? WIDTH / 2 : 1]{};
        has_own.wait(0);
        each_tile([&](int head, int start) {
            const u32 dropped = a.dropout.threshold ? block.dropped(warp, head, start) : 0;
            float scores[STREAMED / 2], slopes[STREAMED / 2];
            u32 weights[STREAMED / 4], of_scores[STREAMED / 4];
            ring.wait_until_full();
            begin_products(scores, slopes);
            start_scores<TYPE>(scores, left, right(0), warp);
            start_scores<TYPE>(slopes, second_left, right(1), warp);
            wait_for_products<1>(scores);
            block.hide(scores, warp, head, start);
            EACH(j, STREAMED / 8) {
                float2 largest, inverse;
                EACH(e, 4) {
                    if (OWNS_KEYS ? e == 0 : e % 2 == 0)
                        largest = statistic(0, 2 * j + e / 2), inverse = statistic(1, 2 * j + e / 2);
                    const float below = __fmul_rn(scores[4 * j + e], a.scale) - (e % 2 ? largest.y : largest.x);
                    scores[4 * j + e] = power_of_two(below * LOG2_E) * (e % 2 ? inverse.y : inverse.x);
                }
            }
            wait_for_products<0>(slopes);
            if (a.dropout.threshold)
                EACH(i, STREAMED / 2) slopes[i] *= dropped >> i & 1 ? 0.0f : a.dropout.kept.value;
            EACH(j, STREAMED / 8) {
                float2 mean;
                EACH(i, 2) {
                    const int pair = 2 * j + i, at = 2 * pair;
                    if (!OWNS_KEYS || i == 0) mean = statistic(2, pair);
                    of_scores[pair] =
                        narrow(scores[at] * (slopes[at] - mean.x), scores[at + 1] * (slopes[at + 1] - mean.y), TYPE);
                    weights[pair] = narrow(scores[at], scores[at + 1], TYPE);
                }
            }
            if constexpr (OWNS_KEYS) {
                if (a.dropout.threshold)
                    EACH(i, STREAMED / 2)
                        if (dropped >> i & 1) weights[i / 2] &= i % 2 ? 0xffff : 0xffff0000;
                pin(weights), pin(of_values);
            }
            begin_products(gradient, of_scores);
            if constexpr (OWNS_KEYS) start_products<TYPE>(of_values, weights, right(1).by_depth());
            start_products<TYPE>(gradient, of_scores, right(0).by_depth());
            commit_products();
            wait_for_products<0>(gradient, of_values);
            // Redundant: the lanes have just met, and the statistics that they read went into the products. It spells
            // that order out for racecheck.
            if (OWNS_KEYS) __syncwarp();
            ring.free().arrive_after_products();
        });
        block.template store<TYPE>(OWNS_KEYS ? a.key_gradient : a.query_gradient, gradient, {a.scale, a.scale}, left,
                                   warp);
        if constexpr (OWNS_KEYS)
            block.template store<TYPE>(a.value_gradient, of_values, {a.dropout.kept, a.dropout.kept}, second_left,
                                       warp);
    }

    DEVICE void run() {
        if (block.first >= block.own_length) return;
        if (threadIdx.x == 0) has_own.expect(1), ring.set_up(1 + OWNS_KEYS), fence_for_tma();
        __syncthreads();
        if (const int warp = warp_in_block(); warp >= 4) {
            take_registers<232>();
            consume(warp - 4);
        } else {
            give_up_registers<40>();
            if (warp == 0) load_operands();
            else if (OWNS_KEYS) load_statistics(warp - 1);
        }
    }
};

#define BACKWARD(name, type, width)                                                                           \
    WIDE_KERNEL(HOPPER_THREADS, queries_##name, HopperAttention) { Backward<type, width, false>{{a}}.run(); } \
    WIDE_KERNEL(HOPPER_THREADS, keys_##name, HopperAttention) { Backward<type, width, true>{{a}}.run(); }
EACH_HEAD(BACKWARD)
