// Choosing experts, sorting tokens by them, and moving rows there and back. A slot is one of a token's choices.
#include "emit.cuh"

// In the backward pass, `logits` takes their gradient.
struct Choose {
    Array logits, probabilities, experts, weights, of_probabilities, of_weights;
    i64 tokens, count, top_k, normalizes, stride_of_probabilities;
};

// A thread takes a token.
KERNEL(256, choose, Choose) {
    const i64 token = thread_in_grid(), row = token * a.count, slots = token * a.top_k;
    if (token >= a.tokens) return;
    float largest = -LARGEST_F32, sum = 0, chosen = 0, last_key = infinity();
    ROLLED for (int e = 0; e < a.count; ++e)
        largest = fmaxf(largest, a.logits.get(row + e));
    ROLLED for (int e = 0; e < a.count; ++e)
        sum += expf(a.logits.get(row + e) - largest);
    ROLLED for (int e = 0; e < a.count; ++e)
        a.probabilities.set(row + e, expf(a.logits.get(row + e) - largest) / sum);
    int last = -1;
    ROLLED for (int slot = 0; slot < a.top_k; ++slot) {
        int best = -1;
        float best_key = 0;
        ROLLED for (int e = 0; e < a.count; ++e) {
            // NaN comes last.
            float key = fmaxf(a.logits.get(row + e), -infinity());
            bool is_left = key < last_key || (key == last_key && e > last);
            if (is_left && (best < 0 || key > best_key)) best = e, best_key = key;
        }
        a.experts.as<int>()[slots + slot] = last = best, last_key = best_key;
        chosen += a.probabilities.get(row + best);
    }
    ROLLED for (int slot = 0; slot < a.top_k; ++slot)
        a.weights.set(slots + slot,
                      a.probabilities.get(row + a.experts.as<int>()[slots + slot]) / (a.normalizes ? chosen : 1));
}

KERNEL(256, choose_backward, Choose) {
    const i64 token = thread_in_grid(), row = token * a.count, slots = token * a.top_k;
    if (token >= a.tokens) return;
    auto given = [&](int e) {
        return a.of_probabilities ? a.of_probabilities.get(token * a.stride_of_probabilities + e) : 0;
    };
    const int chosen = a.of_weights ? a.top_k : 0;
    float of_all = 0, of_chosen = 0;
    ROLLED for (int e = 0; e < a.count; ++e)
        of_all += a.probabilities.get(row + e) * given(e);
    ROLLED for (int slot = 0; slot < chosen; ++slot)
        of_chosen += a.weights.get(slots + slot) * a.of_weights.get(slots + slot);
    ROLLED for (int e = 0; e < a.count; ++e)
        a.logits.set(row + e, a.probabilities.get(row + e) * (given(e) - of_all - (a.normalizes ? 0 : of_chosen)));
    ROLLED for (int slot = 0; slot < chosen; ++slot)
        a.logits.as<float>()[row + a.experts.as<int>()[slots + slot]] +=
            a.weights.get(slots + slot) * (a.of_weights.get(slots + slot) - (a.normalizes ? of_chosen : 0));
}

struct Sort {
    Array experts, offsets, counts, slots, places;
    i64 length, count;
    Fault fault;

    // A bad one counts as the first, so that every place is in range.
    DEVICE int expert(i64 slot) const {
        int own = experts.as<int>()[slot];
        if (own >= 0 && own < count) return own;
        fault.raise(Fault::INDEX, own, slot, count);
        return 0;
    }
};

// A warp takes an expert.
KERNEL(256, sort, Sort) {
    const i64 own = thread_in_grid() / 32;
    const int lane = threadIdx.x % 32;
    if (own >= a.count) return;
    int start = 0;
    ROLLED for (i64 slot = lane; slot < a.length; slot += 32)
        start += a.expert(slot) < own;
    int end = start = lanes_sum(start);
    ROLLED for (i64 slot = lane; slot - lane < a.length; slot += 32) {
        const bool is_own = slot < a.length && a.expert(slot) == own;
        const u32 votes = __ballot_sync(ALL_LANES, is_own);
        const int place = end + __popc(votes & ((1u << lane) - 1));
        if (is_own) a.slots.as<int>()[place] = slot, a.places.as<int>()[slot] = place;
        end += __popc(votes);
    }
    if (lane) return;
    if (own == 0) a.offsets.as<int>()[0] = 0;
    a.offsets.as<int>()[own + 1] = end, a.counts.set(own, end - start);
}

struct Balance {
    Array counts, sums, loss, slopes;
    i64 count, top_k;
};

KERNEL(32, balance, Balance) {
    float slots = 0, loss = 0;
    ROLLED for (int e = 0; e < a.count; ++e)
        slots += a.counts.get(e);
    slots = fmaxf(slots, 1);
    ROLLED for (int e = 0; e < a.count; ++e) {
        float slope = a.counts.get(e) / slots * float(a.count * a.top_k) / slots;
        a.slopes.set(e, slope), loss += slope * a.sums.get(e);
    }
    a.loss.set(0, loss);
}

// `order` holds each sorted row's slot to spread, and each slot's place to combine.
struct Move {
    Emit emit;
    Array input, order, weights;
    i64 top_k;

    DEVICE float weight(i64 slot) const { return weights ? weights.get(slot) : 1; }
};

KERNEL(TILE_THREADS, spread, Move) {
    emit_tile<ONLY_DENSE>(a.emit, [&](i64 row, i64 column, int count) {
        const u32 slot = a.order.as<int>()[row];
        Quad quad = a.input.load(slot / u32(a.top_k) * a.emit.columns + column, count);
        EACH(i, 4) quad.at[i] *= a.weight(slot);
        return quad;
    });
}

KERNEL(TILE_THREADS, combine, Move) {
    emit_tile<ONLY_DENSE>(a.emit, [&](i64 token, i64 column, int count) {
        Quad sum{};
        ROLLED for (i64 slot = token * a.top_k; slot < (token + 1) * a.top_k; ++slot) {
            Quad term = a.input.load(a.order.as<int>()[slot] * a.emit.columns + column, count);
            EACH(i, 4) sum.at[i] += a.weight(slot) * term.at[i];
        }
        return sum;
    });
}

struct Dots {
    Array tokens, rows, places, dots;
    i64 length, columns, top_k;
};

// A warp takes a slot.
KERNEL(256, dots, Dots) {
    const i64 slot = thread_in_grid() / 32;
    if (slot >= a.length) return;
    const i64 token = slot / a.top_k, place = a.places.as<int>()[slot];
    float sum = 0;
    ROLLED for (i64 column = threadIdx.x % 32 * 4; column < a.columns; column += 128) {
        const int count = clamped(a.columns - column, 4);
        Quad x = a.tokens.load(token * a.columns + column, count), y = a.rows.load(place * a.columns + column, count);
        EACH(i, 4) sum += x.at[i] * y.at[i];
    }
    sum = lanes_sum(sum);
    if (threadIdx.x % 32 == 0) a.dots.set(slot, sum);
}
