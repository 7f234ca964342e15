// Attention's forward pass on sm_90a. One tile's softmax runs while the last tile's weights meet its values.
#include "attention_hopper.cuh"

constexpr int STREAMED = 128, STAGES = 2;

template <Type TYPE, int WIDTH>
struct Forward : Block<false, STREAMED> {
    using Rows = Tile<STREAMED, WIDTH>;
    const Rows query{swizzle_aligned_memory()};
    const Barrier has_query{query.address + (1 + 2 * STAGES) * Rows::BYTES};
    // Keys are done with a tile earlier than values, so each has a ring.
    Ring of_keys{has_query.address + 8, STAGES}, of_values{of_keys.barriers + 16 * STAGES, STAGES};

    DEVICE Rows key() const { return {query.address + (1 + of_keys.stage) * Rows::BYTES}; }
    DEVICE Rows value() const { return {query.address + (1 + STAGES + of_values.stage) * Rows::BYTES}; }

    DEVICE void produce() {
        if (threadIdx.x == 0) {
            has_query.arrive_expecting(Rows::BYTES);
            load(query, all.query, false, own_head, first, has_query);
        }
        auto fill = [&](Ring& ring, Rows to, Source source, int start) {
            stream(ring, to, {source}, own_head / per_group, start);
            ring.advance();
        };
        ROLLED for (int start = begin; begin < end && start < end + STREAMED; start += STREAMED) {
            if (start < end) fill(of_keys, key(), {all.key, a.key}, start);
            if (start > begin) fill(of_values, value(), {all.value, a.value}, start - STREAMED);
        }
    }

    DEVICE void consume(int warp) {
        const int lane = threadIdx.x % 32;
        const float sink = a.sinks ? a.sinks.get(own_head) : -infinity(), to_bits = a.scale * LOG2_E;
        // In units of products. It is finite before any key is seen, so that a hidden one less this is not NaN.
        float largest[2], total[2], decay[2], output[WIDTH / 2]{}, scores[STREAMED / 2];
        u32 weights[STREAMED / 4];
        EACH(h, 2) {
            largest[h] = fmaxf(sink * reciprocal(a.scale), -LARGEST_F32);
            total[h] = sink != -infinity() && lane % 4 == 0 ? (sink == sink ? 1 : sink) : 0;
        }
        auto softmax = [&](int start) {
            of_keys.free().arrive_after_products();
            of_keys.advance();
            hide(scores, warp, own_head, start);
            float before[2] = {largest[0], largest[1]};
            EACH(i, STREAMED / 2) largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], scores[i]);
            EACH(h, 2) {
                largest[h] = lanes_max<4>(largest[h]);
                total[h] *= decay[h] = power_of_two((before[h] - largest[h]) * to_bits);
            }
            EACH(i, STREAMED / 2)
                total[i / 2 % 2] += scores[i] = power_of_two((scores[i] - largest[i / 2 % 2]) * to_bits);
            if (!a.dropout.threshold) return;
            const u64 bits = dropped(warp, own_head, start);
            EACH(i, STREAMED / 2) scores[i] *= bits >> i & 1 ? 0.0f : 1.0f;
        };
        auto start_output = [&] {
            start_products<TYPE>(output, weights, value().by_depth());
            commit_products();
        };
        auto finish_output = [&] {
            wait_for_products<0>(output, weights);
            of_values.free().arrive_after_products();
            of_values.advance();
        };

        has_query.wait(0);
        if (begin < end) {
            of_keys.wait_until_full();
            begin_products(scores);
            start_scores<TYPE>(scores, query, key(), warp);
            wait_for_products<0>(scores);
            softmax(begin);
            narrow_all(weights, scores, TYPE);
            ROLLED for (int start = begin + STREAMED; start < end; start += STREAMED) {
                of_keys.wait_until_full();
                of_values.wait_until_full();
                begin_products(scores, output, weights);
                start_scores<TYPE>(scores, query, key(), warp);
                start_output();
                wait_for_products<1>(scores);
                softmax(start);
                finish_output();
                EACH(i, WIDTH / 2) output[i] *= decay[i / 2 % 2];
                narrow_all(weights, scores, TYPE);
            }
            of_values.wait_until_full();
            begin_products(output, weights);
            start_output();
            finish_output();
        }

        float factors[2];
        EACH(h, 2) {
            const float sum = lanes_sum<4>(total[h]), inverse = sum == 0 ? 0 : reciprocal(sum);
            factors[h] = inverse * a.dropout.kept;
            if (int row = first + 16 * warp + lane / 4 + 8 * h; row < own_length && lane % 4 == 0)
                a.statistics.as<float2>()[queries.token(row) * heads + own_head] = {
                    fmaxf(__fmul_rn(largest[h], a.scale), -LARGEST_F32), inverse};
        }
        store<TYPE>(a.output, output, factors, query, warp);
    }

    DEVICE void run() {
        if (first >= own_length) return;
        if (threadIdx.x == 0) has_query.expect(1), of_keys.set_up(1), of_values.set_up(1), fence_for_tma();
        __syncthreads();
        if (const int warp = warp_in_block(); warp >= 4) {
            take_registers<232>();
            consume(warp - 4);
        } else {
            give_up_registers<40>();
            if (warp == 0) produce();
        }
    }
};

#define FORWARD(name, type, width) \
    WIDE_KERNEL(HOPPER_THREADS, outputs_##name, HopperAttention) { Forward<type, width>{{a}}.run(); }
EACH_HEAD(FORWARD)
