// Mixture-of-experts routing: the top-k choice, the sort by expert, the balancing loss, and permuting tokens.
//
// A slot is one of a token's top_k choices, numbered token * top_k + k. A sorted row is a slot's place after the sort.
#include "emit.cuh"

// As in src/kernels/routing/mod.rs.
constexpr float SUM_EPSILON = 1e-20f;

// The results of the router's forward pass.
struct RouterChoices {
    // [tokens, expert_count]: the scores divided by their sum, and one minus each score if it is a sigmoid.
    Array probabilities;
    Array sigmoid_complements;
    // [tokens, top_k]
    Array experts;
    Array weights;
    i64 tokens;
    i64 expert_count;
    i64 top_k;
    // What the weights are multiplied by, after they are divided by their sum if `is_normalized`.
    float scaling_factor;
    bool is_normalized;
};

struct RouterForward {
    Array logits;
    // Optional. It is added to the scores for the choice alone.
    Array selection_bias;
    // [tokens, groups] of scratch memory. It is absent without a group limit, and both counts are then one.
    Array group_scores;
    i64 groups;
    i64 top_groups;
    // Whether the experts are ranked by their biased scores, and not by their logits.
    bool ranks_by_score;
    RouterChoices choices;
};

// A place in a falling order of values. Ties go to the lower index. By default it comes before all others.
struct Rank {
    float value = infinity();
    int index = -1;

    // This ranks NaN last.
    DEVICE static Rank of(float value, int index) { return {fmaxf(value, -infinity()), index}; }

    DEVICE bool is_before(Rank other) const {
        return value > other.value || (value == other.value && index < other.index);
    }

    // The next place among the values at 0..count.
    template <class ValueAt>
    DEVICE Rank next(int count, ValueAt value_at) const {
        Rank best;
        ROLLED for (int i = 0; i < count; ++i) {
            const Rank candidate = of(value_at(i), i);
            if (is_before(candidate) && (best.index < 0 || candidate.is_before(best))) best = candidate;
        }
        return best;
    }
};

// Writes one token's scores in the place of its probabilities. Returns what divides them to give those.
DEVICE float store_scores(const RouterForward& params, i64 row) {
    const RouterChoices& out = params.choices;
    float* scores = out.probabilities.as<float>() + row;
    float sum = 0;
    if (out.sigmoid_complements) {
        ROLLED for (int e = 0; e < out.expert_count; ++e) {
            const float logit = params.logits.get(row + e);
            scores[e] = 1 / (1 + expf(-logit));
            out.sigmoid_complements.as<float>()[row + e] = 1 / (1 + expf(logit));
            sum += scores[e];
        }
        return sum + SUM_EPSILON;
    }

    float max_logit = -LARGEST_F32;
    ROLLED for (int e = 0; e < out.expert_count; ++e)
        max_logit = fmaxf(max_logit, params.logits.get(row + e));
    ROLLED for (int e = 0; e < out.expert_count; ++e)
        sum += expf(params.logits.get(row + e) - max_logit);
    ROLLED for (int e = 0; e < out.expert_count; ++e)
        scores[e] = expf(params.logits.get(row + e) - max_logit) / sum;
    return 1;
}

// A thread takes a token.
KERNEL(256, choose, RouterForward) {
    const RouterChoices& out = params.choices;
    const i64 token = thread_in_grid();
    if (token >= out.tokens) return;
    const i64 row = token * out.expert_count;
    float* scores = out.probabilities.as<float>() + row;
    int* experts = out.experts.as<int>() + token * out.top_k;
    const float score_sum = store_scores(params, row);
    auto biased_score = [&](int e) {
        return scores[e] + (params.selection_bias ? params.selection_bias.as<float>()[e] : 0);
    };

    // Score each group by its two best experts, and find the last group that is chosen.
    const u32 group_size = u32(out.expert_count) / u32(params.groups);
    float* group_scores = params.group_scores.as<float>() + token * params.groups;
    Rank last_group;
    if (params.group_scores) {
        ROLLED for (int group = 0; group < params.groups; ++group) {
            auto score_in_group = [&](int i) { return biased_score(group * group_size + i); };
            const Rank best = Rank{}.next(group_size, score_in_group);
            group_scores[group] = best.value + (group_size > 1 ? best.next(group_size, score_in_group).value : 0);
        }
        ROLLED for (int i = 0; i < params.top_groups; ++i)
            last_group = last_group.next(params.groups, [&](int group) { return group_scores[group]; });
    }

    auto rank_value = [&](int e) {
        const int group = e / group_size;
        if (params.group_scores && last_group.is_before(Rank::of(group_scores[group], group))) return -infinity();
        return params.ranks_by_score ? biased_score(e) : params.logits.get(row + e);
    };
    Rank chosen;
    float chosen_sum = 0;
    ROLLED for (int k = 0; k < out.top_k; ++k) {
        chosen = chosen.next(out.expert_count, rank_value);
        experts[k] = chosen.index;
        chosen_sum += scores[chosen.index];
    }

    const float divisor = out.is_normalized ? chosen_sum + SUM_EPSILON : 1;
    ROLLED for (int k = 0; k < out.top_k; ++k)
        out.weights.as<float>()[token * out.top_k + k] = scores[experts[k]] / divisor * out.scaling_factor;
    if (out.sigmoid_complements) {
        ROLLED for (int e = 0; e < out.expert_count; ++e)
            scores[e] /= score_sum;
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

// A thread takes a token. It finds the gradient of each score's logarithm. Under a softmax that logarithm is the logit
// less a term that all experts share, and under a sigmoid its derivative is one minus the score.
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

    // The backward pass of a division by a sum subtracts the dot product of its output and that output's gradient.
    // Normalised weights are divided by the chosen scores' sum, and a softmax's others by that of all.
    float probabilities_dot = 0;
    float weights_dot = 0;
    ROLLED for (int e = 0; e < saved.expert_count; ++e)
        probabilities_dot += saved.probabilities.get(row + e) * grad_probability(e);
    ROLLED for (int k = 0; k < weight_count; ++k)
        weights_dot += saved.weights.get(first_slot + k) * params.grad_weights.get(first_slot + k);

    const float dot_for_every_expert = saved.is_normalized || saved.sigmoid_complements ? 0 : weights_dot;
    const float dot_for_chosen_experts = saved.is_normalized ? weights_dot / saved.scaling_factor : 0;

    float* grad_logits = params.grad_logits.as<float>() + row;
    ROLLED for (int e = 0; e < saved.expert_count; ++e)
        grad_logits[e] =
            saved.probabilities.get(row + e) * (grad_probability(e) - probabilities_dot - dot_for_every_expert);
    ROLLED for (int k = 0; k < weight_count; ++k)
        grad_logits[saved.experts.as<int>()[first_slot + k]] +=
            saved.weights.get(first_slot + k) * (params.grad_weights.get(first_slot + k) - dot_for_chosen_experts);
    if (saved.sigmoid_complements) {
        ROLLED for (int e = 0; e < saved.expert_count; ++e)
            grad_logits[e] *= saved.sigmoid_complements.as<float>()[row + e];
    }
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

// The selection bias's change in loss-free balancing.
struct SelectionBiasChange {
    Array tokens_per_expert;
    Array change;
    i64 expert_count;
    float rate;
};

KERNEL(32, rebalance, SelectionBiasChange) {
    const float* counts = params.tokens_per_expert.as<float>();
    // The sum is exact in integers, so an even load changes nothing however many tokens there are.
    i64 total = 0;
    ROLLED for (int e = 0; e < params.expert_count; ++e)
        total += i64(counts[e]);
    ROLLED for (int e = 0; e < params.expert_count; ++e) {
        const i64 excess = i64(counts[e]) * params.expert_count - total;
        params.change.as<float>()[e] = excess < 0 ? params.rate : excess > 0 ? -params.rate : 0;
    }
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
