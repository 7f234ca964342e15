// Mixture-of-experts routing: the top-k choice, the sort by expert, the balancing loss, and permuting tokens.
//
// A slot is one of a token's top_k choices, numbered token * top_k + k. A sorted row is a slot's place after the sort.
#include "emit.cuh"

// The results of the router's forward pass.
struct RouterChoices {
    // [tokens, expert_count]
    Array probabilities;
    // [tokens, top_k]
    Array experts;
    Array weights;
    i64 tokens;
    i64 expert_count;
    i64 top_k;
    // Whether a token's weights are divided by their sum.
    bool is_normalized;
};

struct RouterForward {
    Array logits;
    RouterChoices choices;
};

// A thread takes a token.
KERNEL(256, choose, RouterForward) {
    const RouterChoices& out = params.choices;
    const i64 token = thread_in_grid();
    const i64 row = token * out.expert_count;
    const i64 first_slot = token * out.top_k;
    if (token >= out.tokens) return;

    float max_logit = -LARGEST_F32;
    float sum_exp = 0;
    ROLLED for (int e = 0; e < out.expert_count; ++e)
        max_logit = fmaxf(max_logit, params.logits.get(row + e));
    ROLLED for (int e = 0; e < out.expert_count; ++e)
        sum_exp += expf(params.logits.get(row + e) - max_logit);
    ROLLED for (int e = 0; e < out.expert_count; ++e)
        out.probabilities.set(row + e, expf(params.logits.get(row + e) - max_logit) / sum_exp);

    // Each round picks the best expert that ranks after the previous pick. Ties go to the lower number.
    float chosen_probability = 0;
    float previous_logit = infinity();
    int previous = -1;
    ROLLED for (int k = 0; k < out.top_k; ++k) {
        int best = -1;
        float best_logit = 0;
        ROLLED for (int e = 0; e < out.expert_count; ++e) {
            // This ranks NaN last.
            float logit = fmaxf(params.logits.get(row + e), -infinity());
            bool is_available = logit < previous_logit || (logit == previous_logit && e > previous);
            if (is_available && (best < 0 || logit > best_logit)) {
                best = e;
                best_logit = logit;
            }
        }
        out.experts.as<int>()[first_slot + k] = best;
        previous = best;
        previous_logit = best_logit;
        chosen_probability += out.probabilities.get(row + best);
    }

    ROLLED for (int k = 0; k < out.top_k; ++k) {
        float probability = out.probabilities.get(row + out.experts.as<int>()[first_slot + k]);
        out.weights.set(first_slot + k, probability / (out.is_normalized ? chosen_probability : 1));
    }
}

struct RouterBackward {
    RouterChoices choices;
    // Both are optional.
    Array grad_probabilities;
    Array grad_weights;
    // Zero if all tokens share one row of `grad_probabilities`.
    i64 grad_probabilities_stride;
    Array grad_logits;
};

// A thread takes a token. Normalised weights are a softmax over the chosen experts alone.
KERNEL(256, choose_backward, RouterBackward) {
    const RouterChoices& saved = params.choices;
    const i64 token = thread_in_grid();
    const i64 row = token * saved.expert_count;
    const i64 first_slot = token * saved.top_k;
    if (token >= saved.tokens) return;
    auto grad_probability = [&](int e) {
        return params.grad_probabilities ? params.grad_probabilities.get(token * params.grad_probabilities_stride + e)
                                         : 0;
    };
    const int weight_count = params.grad_weights ? saved.top_k : 0;

    // The backward pass of a softmax subtracts the dot product of its output and that output's gradient.
    float probabilities_dot = 0;
    float weights_dot = 0;
    ROLLED for (int e = 0; e < saved.expert_count; ++e)
        probabilities_dot += saved.probabilities.get(row + e) * grad_probability(e);
    ROLLED for (int k = 0; k < weight_count; ++k)
        weights_dot += saved.weights.get(first_slot + k) * params.grad_weights.get(first_slot + k);

    ROLLED for (int e = 0; e < saved.expert_count; ++e)
        params.grad_logits.set(row + e, saved.probabilities.get(row + e) * (grad_probability(e) - probabilities_dot -
                                                                            (saved.is_normalized ? 0 : weights_dot)));
    ROLLED for (int k = 0; k < weight_count; ++k)
        params.grad_logits.as<float>()[row + saved.experts.as<int>()[first_slot + k]] +=
            saved.weights.get(first_slot + k) *
            (params.grad_weights.get(first_slot + k) - (saved.is_normalized ? weights_dot : 0));
}

struct SortByExpert {
    // Each slot's expert.
    Array experts;
    // The results: where each expert's sorted rows start, how many it has, and the permutation in both directions.
    Array offsets;
    Array tokens_per_expert;
    Array row_to_slot;
    Array slot_to_row;
    i64 slot_count;
    i64 expert_count;
    Fault fault;

    // An invalid expert counts as the first, so that every sorted row is in range.
    DEVICE int expert_of(i64 slot) const {
        int expert = experts.as<int>()[slot];
        if (expert >= 0 && expert < expert_count) return expert;
        fault.raise(Fault::INDEX, expert, slot, expert_count);
        return 0;
    }
};

// A stable counting sort, in which a warp takes an expert.
KERNEL(256, sort, SortByExpert) {
    const i64 expert = thread_in_grid() / 32;
    const int lane = threadIdx.x % 32;
    if (expert >= params.expert_count) return;
    int start = 0;
    ROLLED for (i64 slot = lane; slot < params.slot_count; slot += 32)
        start += params.expert_of(slot) < expert;
    start = lanes_sum(start);

    int end = start;
    ROLLED for (i64 slot = lane; slot - lane < params.slot_count; slot += 32) {
        const bool is_match = slot < params.slot_count && params.expert_of(slot) == expert;
        const u32 matches = __ballot_sync(ALL_LANES, is_match);
        const int row = end + __popc(matches & ((1u << lane) - 1));
        if (is_match) {
            params.row_to_slot.as<int>()[row] = slot;
            params.slot_to_row.as<int>()[slot] = row;
        }
        end += __popc(matches);
    }

    if (lane != 0) return;
    if (expert == 0) params.offsets.as<int>()[0] = 0;
    params.offsets.as<int>()[expert + 1] = end;
    params.tokens_per_expert.set(expert, end - start);
}

// The auxiliary load-balancing loss.
struct BalancingLoss {
    Array tokens_per_expert;
    // Each expert's probability, summed over the tokens.
    Array probability_sums;
    Array loss;
    // Receives the loss's derivative in each expert's probability, which is the same for all tokens.
    Array grad_probabilities;
    i64 expert_count;
    i64 top_k;
};

KERNEL(32, balance, BalancingLoss) {
    float slots = 0;
    float loss = 0;
    ROLLED for (int e = 0; e < params.expert_count; ++e)
        slots += params.tokens_per_expert.get(e);
    slots = fmaxf(slots, 1);
    ROLLED for (int e = 0; e < params.expert_count; ++e) {
        float derivative = params.tokens_per_expert.get(e) / slots * float(params.expert_count * params.top_k) / slots;
        params.grad_probabilities.set(e, derivative);
        loss += derivative * params.probability_sums.get(e);
    }
    params.loss.set(0, loss);
}

DEVICE float weight_or_one(const Array& weights, i64 slot) { return weights ? weights.get(slot) : 1; }

// Each sorted row becomes its token's row, times its slot's weight if there are weights.
struct Permute {
    Emit emit;
    Array tokens;
    Array row_to_slot;
    Array weights;
    i64 top_k;
};

KERNEL(TILE_THREADS, spread, Permute) {
    emit_tile<ONLY_DENSE>(params.emit, [&](i64 row, i64 column, int count) {
        const u32 slot = params.row_to_slot.as<int>()[row];
        Quad quad = params.tokens.load(slot / u32(params.top_k) * params.emit.columns + column, count);
        UNROLLED_FOR(i, 4) quad.at[i] *= weight_or_one(params.weights, slot);
        return quad;
    });
}

// Each token becomes the sum of its slots' sorted rows, times their weights if there are weights.
struct Unpermute {
    Emit emit;
    Array sorted_rows;
    Array slot_to_row;
    Array weights;
    i64 top_k;
};

KERNEL(TILE_THREADS, combine, Unpermute) {
    emit_tile<ONLY_DENSE>(params.emit, [&](i64 token, i64 column, int count) {
        Quad sum{};
        ROLLED for (i64 slot = token * params.top_k; slot < (token + 1) * params.top_k; ++slot) {
            Quad term =
                params.sorted_rows.load(params.slot_to_row.as<int>()[slot] * params.emit.columns + column, count);
            UNROLLED_FOR(i, 4) sum.at[i] += weight_or_one(params.weights, slot) * term.at[i];
        }
        return sum;
    });
}

// For each slot, the dot product of its token's row and its sorted row. That is the gradient of its weight.
struct SlotDots {
    Array tokens;
    Array sorted_rows;
    Array slot_to_row;
    Array output;
    i64 slot_count;
    i64 columns;
    i64 top_k;
};

// A warp takes a slot.
KERNEL(256, dots, SlotDots) {
    const i64 slot = thread_in_grid() / 32;
    if (slot >= params.slot_count) return;
    const i64 token = slot / params.top_k;
    const i64 row = params.slot_to_row.as<int>()[slot];
    float sum = 0;
    ROLLED for (i64 column = threadIdx.x % 32 * 4; column < params.columns; column += 128) {
        const int count = count_within(params.columns - column, 4);
        Quad x = params.tokens.load(token * params.columns + column, count);
        Quad y = params.sorted_rows.load(row * params.columns + column, count);
        UNROLLED_FOR(i, 4) sum += x.at[i] * y.at[i];
    }
    sum = lanes_sum(sum);
    if (threadIdx.x % 32 == 0) params.output.set(slot, sum);
}
